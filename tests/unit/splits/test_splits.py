import numpy as np
import pandas as pd
import pytest
from helpers import make_noise_table
from sklearn import model_selection as selection

import crossframe as cf


def compute_influence_matrix(table, **settings):
    """Return a mask [row, other row], true where the other row's outcome changes the row's encoding."""

    def encode_column(y):
        return cf.design(table.assign(y=y), "y", variables="x", coders="impact", smoothing=1, **settings).cross_frame[
            "x_impact"
        ]

    baseline = encode_column(table["y"])
    return np.transpose([encode_column(table["y"] + (table.index == row)) != baseline for row in table.index])


def test_time_blocks_train_on_strictly_earlier_times():
    day = np.random.default_rng(0).integers(9, size=60)
    influence = compute_influence_matrix(
        make_noise_table(60, 2).assign(when=pd.to_datetime(day, unit="D")), split="time", split_by="when"
    )
    assert not influence[day[:, None] <= day].any()
    assert influence[day == 8][:, day == 0].all()


def test_grouped_split_excludes_own_group():
    group = np.random.default_rng(0).integers(12, size=60)
    influence = compute_influence_matrix(make_noise_table(60, 2).assign(g=group), split="grouped", split_by="g")
    assert not influence[group[:, None] == group].any()
    assert influence.mean() > 0.7


@pytest.mark.parametrize(
    "splitter", [selection.KFold(3), selection.TimeSeriesSplit(3, gap=2, max_train_size=15), selection.LeaveOneOut()]
)
def test_scikit_learn_splitter_is_followed_exactly(splitter):
    expected = np.zeros((40, 40), bool)
    for train, test in splitter.split(np.arange(40)):
        expected[np.ix_(test, train)] = True
    assert (compute_influence_matrix(make_noise_table(40, 2), split=splitter, allow_leaks=True) == expected).all()


def test_stratified_folds_balance_rare_class():
    table = make_noise_table(100, 3).assign(y=np.arange(100) < 10)
    rate = {"rate": lambda name, x, y, weights: np.full(len(y), y.mean())}
    np.testing.assert_allclose(
        cf.design(table, "y", custom_coders=rate, center_custom=False).cross_frame["x_rate"], 0.1
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": "grouped", "split_by": "g"}, "'g' has 2 groups, too few for 5 folds"),
        ({"split": "time", "split_by": "g"}, "2 distinct times"),
        ({"split": "time", "split_by": "x"}, "no order in time"),
        ({"folds": 50}, "40 rows, too few"),
        ({"split": selection.ShuffleSplit(5, test_size=0.5, random_state=0)}, "overlap"),
        ({"split": selection.PredefinedSplit([0, 1, -1, -1] * 10)}, "never tests 20 rows"),
        ({"split": selection.GroupKFold()}, "cannot be used"),
    ],
)
def test_infeasible_split_raises(settings, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.design(make_noise_table(40, 3).assign(g=np.arange(40) % 2), "y", **settings)


def test_prequential_test_adds_at_most_ten_fits():
    sizes = []

    def record_training_size(name, x, y, weights):
        sizes.append(len(y))
        return np.zeros(len(y))

    cf.design(make_noise_table(400, 4), "y", folds=40, coders=[], custom_coders={"c": record_training_size})
    assert sorted({size for size in sizes if size < 390}) == list(range(40, 400, 40))
