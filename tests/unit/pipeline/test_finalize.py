"""The plan clips new rows to the cross-frame's range, and drops columns that would not generalize."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table, make_noise_table, make_panel_table

import crossframe as cf


def make_singleton_level_table(seed, streets=("paved",)):
    table = make_noise_table(403, 3, seed).assign(street=["gravel", *np.resize(streets, 402)])
    return table.assign(y=table["y"] - 9 * (table["street"] == "gravel"))


@pytest.mark.parametrize("settings", [{}, {"scale": True}])
@pytest.mark.parametrize("seed", range(3))
def test_singleton_level_is_clipped_to_cross_frame_range(seed, settings):
    result = cf.design(make_singleton_level_table(seed, ["paved", "paved", "brick"]), "y", **settings)
    prepared = result.plan.prepare(pd.DataFrame({"street": ["gravel", "unseen"], "x": "v1"}))
    cross_frame = result.cross_frame
    margin = 1.01 * cross_frame.std()
    assert prepared["street_impact"][0] < 0
    assert ((prepared >= cross_frame.min() - margin) & (prepared <= cross_frame.max() + margin)).all(axis=None)


def test_fixed_smoothing_disables_clipping():
    table = make_singleton_level_table(0)
    impact = cf.design(table, "y", smoothing=0).plan.prepare_record({"street": "gravel", "x": "v1"})["street_impact"]
    assert impact == pytest.approx(table["y"][0] - table["y"].mean())


@pytest.mark.parametrize(
    ("table", "column"),
    [
        (make_singleton_level_table(0), "street_deviation"),
        (make_singleton_level_table(0), "street_prevalence"),
        (make_panel_table().drop(columns="date"), "store_prevalence"),
    ],
)
def test_feature_that_varies_only_by_fold_is_dropped(table, column):
    result = cf.design(table, "y", coders=["impact", "deviation", "prevalence"])
    assert "only from fold to fold" in result.dropped[column]
    assert column not in [*result.plan.columns, *result.score_frame["variable"]]


def test_id_with_one_duplicate_is_dropped():
    result = cf.design(make_mixed_table().assign(ref=[f"r{max(row, 1)}" for row in range(600)]), "y")
    assert result.dropped["ref"].startswith("an ID")
    assert "ref" not in result.plan.required


def test_nearly_always_missing_column_is_dropped_unless_requested():
    table = make_mixed_table(3000).assign(new=lambda frame: frame["colour"].where(frame.index >= 2995))
    result = cf.design(table, "y")
    assert result.dropped["new"].startswith("nearly always missing: only 5 rows have a value")
    assert "new" not in result.plan.required
    assert "new_missing" in cf.design(table, "y", variables=["new", "shop"]).plan.columns


@pytest.mark.parametrize("row_count", [200, 60_000])
def test_serial_number_is_dropped_and_unique_measurement_is_retained(row_count):
    rng = np.random.default_rng(0)
    table = make_noise_table(row_count, 3).assign(
        row=rng.permutation(2 * row_count)[:row_count], cents=rng.integers(10**12, size=row_count)
    )
    result = cf.design(table, "y", coders=["clean"])
    assert (result.plan.columns, result.dropped["row"][:5]) == (["cents"], "an ID")
    assert cf.design(table, "y", variables=["row"], coders=["clean"]).plan.columns == ["row"]


def test_unseen_integer_is_interpolated_only_if_ordinal():
    rng = np.random.default_rng(0)
    age, code = rng.choice(np.arange(18, 80, 2), 3000), rng.integers(200, size=3000)
    table = pd.DataFrame({"age": age, "code": code, "y": age / 10 + rng.normal(size=200)[code]})
    table.loc[0, "age"] = 77
    result = cf.design(table, "y", coders=["impact"])
    prepared = result.plan.prepare(pd.DataFrame({"age": [30, 31, 32, 78, 90, None], "code": 200}))
    age_impacts = prepared["age_impact"]
    assert (age_impacts[1], age_impacts[4], age_impacts[5]) == pytest.approx(
        (age_impacts[[0, 2]].mean(), age_impacts[3], 0), abs=0.3
    )
    assert result.cross_frame.loc[0, "age_impact"] > 2
    assert not prepared["code_impact"].any()
