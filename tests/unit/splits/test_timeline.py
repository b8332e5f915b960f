"""Time column detection, and the encoding of time-dependent inputs."""

import numpy as np
import pytest
from helpers import make_noise_table, make_panel_table
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crossframe as cf


def compute_holdout_r2(table, **settings):
    train, holdout = table[: len(table) * 3 // 4], table[len(table) * 3 // 4 :]
    result = cf.design(train, "y", **settings)
    model = make_pipeline(StandardScaler(), RidgeCV()).fit(result.cross_frame, train["y"])
    return model.score(result.plan.prepare(holdout), holdout["y"])


def test_text_time_column_raises():
    with pytest.raises(cf.CrossframeError, match=r"'store' holds text such as 's0', so it has no order in time"):
        cf.design(make_panel_table(), "y", time="store")


def test_time_indices_are_dropped_and_periodic_inputs_encoded():
    table = make_panel_table().assign(
        month=lambda t: t["date"].dt.month,
        period=lambda t: t["date"].dt.strftime("P%m"),
        order=lambda t: 7000 * t.index,
        heat=lambda t: np.random.default_rng(1).normal(size=270)[t.index // 20],
    )
    result = cf.design(table.assign(y=table["y"] + 2 * table["heat"].abs()), "y")
    assert {name for name, reason in result.dropped.items() if "time index" in reason} == {
        "month",
        "period",
        "order",
        "date_month",
    }
    assert {"date_weekday_curve", "date_weekday_is_sunday", "heat_curve"} <= set(result.plan.columns)
    assert {"date_elapsed", "date_day"} <= set(result.split.uncoded)
    assert not {"date_elapsed_curve", "date_elapsed_impact", "date_day_curve"} & set(result.plan.columns)


def test_season_is_encoded_after_repeated_cycles():
    table = make_panel_table(n_days=1100, n_stores=4).assign(y=lambda t: t["y"] + 2 * np.sin(t["date"].dt.month / 2))
    assert "date_month_curve" in cf.design(table, "y").plan.columns


def test_stable_trend_is_extrapolated():
    table = make_panel_table(shock_sd=0.3).assign(y=lambda t: t["y"] + t.index / 500)
    assert compute_holdout_r2(table) > 0.6


def test_time_without_validated_trend_is_not_output():
    result = cf.design(make_panel_table(), "y")
    assert "time=False" in result.dropped["date_elapsed"]
    assert not {"date_elapsed", "date_trend"} & set(result.plan.columns)
    assert "date_elapsed" in cf.design(make_panel_table(), "y", variables=["date", "store"]).plan.columns


def test_prevalence_is_omitted_at_high_new_level_rate():
    table = make_panel_table().assign(visitor=lambda t: [f"v{row // 100}-{row % 10}" for row in t.index])
    table["store"] = table["store"].where(table.index % 7 > 0, "s0")
    columns = cf.design(table, "y").plan.columns
    assert {"visitor_impact", "store_prevalence"} <= set(columns)
    assert "visitor_prevalence" not in columns


def test_time_split_keeps_date_and_calibrated_encodings():
    table = make_panel_table(n_days=365, n_stores=30, shock_sd=0.3)
    result = cf.design(table, "y", split="time")
    assert result.plan.columns == cf.design(table, "y", split="time", split_by="date").plan.columns
    assert "date_weekday_is_sunday" in result.plan.columns
    assert not set(result.score_frame["coder"]) & {"prevalence", "deviation", "curve"}
    assert (result.cross_frame["store_impact"] == 0).mean() < 0.03
    blocks = result.cross_frame.assign(y=table["y"])[result.folds > 1].groupby(result.folds[result.folds > 1])
    slopes = blocks.apply(lambda block: np.polyfit(block["store_impact"], block["y"], 1)[0])
    np.testing.assert_allclose(slopes, 1, atol=0.25)
    assert compute_holdout_r2(table, split="time") > compute_holdout_r2(table) - 0.02


def test_time_split_requires_time_column():
    with pytest.raises(cf.CrossframeError, match="requires a time column"):
        cf.design(make_noise_table(100, 3), "y", split="time")
