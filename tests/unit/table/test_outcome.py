import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table, make_noise_table

import crossframe as cf


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, np.nan, np.inf, 3] * 150, "'y' is infinite in 150 of 600 rows, first in row 3, 7"),
        ([None] * 600, "No row has a known outcome"),
        (pd.Categorical([1, np.inf] * 300), "'y' is infinite in 300"),
        ([7] * 600, "'y' is '7' in every row"),
        ([*np.arange(599) / 7, "oops"], "'y' holds numbers, but also 'oops'"),
        ([1, 2, 3] * 199 + [1, 2, "oops"], "'y' holds numbers, but also 'oops'"),
        ([f"id{row}" for row in range(600)], "more than 200 distinct values"),
        ([1e300, 1, 2] * 200, "beyond the limit"),
    ],
)
def test_invalid_outcome_raises(y, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.design(make_mixed_table().assign(y=y), "y")


def test_integer_outcome_is_logged_as_numeric(caplog):
    with caplog.at_level("INFO", "crossframe"):
        cf.design(make_noise_table(60, 4).assign(y=np.arange(60) % 6 + 1), "y")
    assert "'y' as numeric" in caplog.text


@pytest.mark.parametrize("y", [["a"] * 59 + ["b"], ["a", "b"] * 29 + ["c", "d"]])
def test_class_with_fewer_rows_than_folds_gives_finite_output(y):
    assert np.isfinite(cf.design(make_mixed_table(60).assign(y=y), "y").cross_frame).all(axis=None)


def test_weights_are_applied_and_validated():
    table = pd.DataFrame({"x": list("aabbc"), "y": [0, 1, 1, 1, 0], "w": [9, 1, 5, 5, 0]})
    result = cf.design(table, "y", weights="w", kind="numeric", smoothing=0)
    assert result.plan.prepare_record({"x": "a"})["x_impact"] + 0.55 == pytest.approx(0.1)
    assert len(result.cross_frame) == 5
    for invalid_weights, message in (
        ([1, 1, -1, 1, 1], "'w' is negative"),
        ([1, None, 1, 1, 1], "missing"),
        (0, "weight of zero"),
    ):
        with pytest.raises(cf.CrossframeError, match=message):
            cf.design(table.assign(w=invalid_weights), "y", weights="w")


def test_large_outcome_offset_preserves_accuracy():
    table = make_mixed_table().assign(fold=np.arange(600) % 5, y=lambda frame: (frame["y"] * 64).round() / 64)
    unshifted, shifted = (
        cf.design(table.assign(y=table["y"] + offset), "y", split="given", split_by="fold") for offset in (0, 1e9)
    )
    np.testing.assert_allclose(shifted.cross_frame, unshifted.cross_frame, atol=1e-9)
    np.testing.assert_allclose(shifted.score_frame["significance"], unshifted.score_frame["significance"], rtol=1e-6)


@pytest.mark.parametrize(
    "split", [{"split": "given", "split_by": "fold"}, {"split": "leave_one_out", "allow_leaks": True}]
)
def test_outlier_does_not_affect_its_own_fold(split):
    table = make_mixed_table().assign(fold=np.arange(600) % 5)
    with_outlier = table.assign(y=table["y"].mask(table.index == 0, 1e15))
    before, after = (
        cf.design(frame, "y", variables=["shop", "size"], max_pairs=0, **split).cross_frame
        for frame in (table, with_outlier)
    )
    rows = table["fold"] == 0 if "split_by" in split else [0]
    assert before.loc[rows].equals(after.loc[rows])
