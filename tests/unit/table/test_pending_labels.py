"""Rows with pending or immature labels are left out of a design."""

import warnings
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import make_late_label_table, make_order_table

import crossframe as cf

COMPLETE = make_order_table(8, is_binary=True)
MATURE_ROWS = np.flatnonzero(COMPLETE["date"] <= COMPLETE["date"].max() - pd.Timedelta("60D"))


def design(table, **settings):
    return cf.design(table, "y", coders=["clean"], exclude=[name for name in ["known"] if name in table], **settings)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("null", {}),
        ("zero", {"label_delay": "60D"}),
        ("dropped", {"label_delay": timedelta(days=60)}),
        ("null", {"label_delay": "60D", "label_time": "known"}),
        *((form, {"label_time": "known"}) for form in ("null", "zero", "dropped")),
    ],
)
def test_cross_frame_has_only_mature_rows(form, settings):
    table = make_late_label_table(8, form)
    result = design(table.set_axis(table.index + 1000), **settings)
    # If pending rows are dropped, the last remaining row can be a few days early.
    tolerance = 60 if form == "dropped" else 0
    assert len(MATURE_ROWS) - tolerance <= len(result.cross_frame) <= len(MATURE_ROWS)
    assert result.cross_frame.index.tolist() == (MATURE_ROWS[: len(result.cross_frame)] + 1000).tolist()
    assert result.plan.training_rows == len(result.folds) == len(result.row_indices)


def test_result_equals_design_of_mature_rows_and_count_is_logged(caplog, tmp_path):
    with caplog.at_level("INFO", "crossframe"):
        result = cf.design(make_late_label_table(8, "zero"), "y", label_time="known", keep="y")
    pd.testing.assert_frame_equal(result.cross_frame, cf.design(COMPLETE.iloc[MATURE_ROWS], "y", keep="y").cross_frame)
    message = f"{len(COMPLETE) - len(MATURE_ROWS):,} of 3,200 rows are left out"
    result.report(tmp_path / "report.html")
    assert message in caplog.text
    assert message in (tmp_path / "report.html").read_text()
    assert "known" not in result.roles


@pytest.mark.parametrize(
    "convert", [lambda table: table, pl.from_pandas, lambda table: pl.from_pandas(table).to_arrow()]
)
@pytest.mark.parametrize("missing", [None, " "])
def test_scattered_missing_outcomes_leave_out_only_their_rows(convert, missing):
    is_missing = np.random.default_rng(0).random(len(COMPLETE)) < 0.2
    table = COMPLETE.assign(y=np.where(is_missing, missing, np.where(COMPLETE["y"], "yes", "no")))
    result = cf.design(convert(table), "y", coders=["clean"], keep="price")
    assert result.row_indices.tolist() == np.flatnonzero(~is_missing).tolist()
    assert np.asarray(result.cross_frame["price"]).tolist() == table["price"][~is_missing].tolist()


@pytest.mark.parametrize("gap", [slice(1600, 2000), slice(2400, 2800), slice(0, 800)])
def test_earlier_gap_in_outcomes_leaves_later_rows(gap):
    table = COMPLETE.copy()
    table.loc[table.index[gap], "y"] = np.nan
    assert len(design(table).cross_frame) == table["y"].count()


def test_gradually_arriving_labels_leave_unbiased_rate():
    table, rng = make_order_table(24, is_binary=True), np.random.default_rng(0)
    delays = rng.exponential(np.where(table["y"], 5, 40))
    is_pending = (table["date"].max() - table["date"]).dt.days < delays
    rows = design(table.assign(y=table["y"].mask(is_pending))).row_indices
    assert is_pending[rows[-1] - 400 : rows[-1]].mean() < 0.1
    assert len(rows) > 0.7 * len(table)


def test_placeholder_with_future_label_time_is_left_out():
    table = make_late_label_table(8, "zero")
    due = table.assign(known=table["known"].fillna(table["date"] + pd.Timedelta("60D")))
    assert design(due, label_time="known").row_indices.tolist() == MATURE_ROWS.tolist()


def test_labels_known_after_last_row_are_used():
    table = COMPLETE.assign(known=COMPLETE["date"] + pd.Timedelta("60D"))
    assert len(design(table, label_time="known").cross_frame) == len(table)


def test_sentinel_date_does_not_make_rows_mature():
    table = COMPLETE.assign(date=COMPLETE["date"].mask(COMPLETE.index == 5, pd.Timestamp("2099-12-31")))
    assert design(table, label_delay="60D").row_indices.tolist() == np.delete(MATURE_ROWS, 5).tolist()


def test_numeric_time_takes_numeric_delay():
    table = COMPLETE.assign(date=COMPLETE["date"].dt.day_of_year)
    assert design(table, time="date", label_delay=60).row_indices.tolist() == MATURE_ROWS.tolist()


def test_error_counts_rows_of_the_input():
    table = COMPLETE.assign(w=1.0)
    table.loc[:9, ["y", "w"]] = np.nan
    table.loc[20, "w"] = -1
    with pytest.raises(cf.CrossframeError, match="in 1 of 3,200 rows, first in row 21"):
        design(table, weights="w")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_delay": "soon"}, "give a non-negative duration"),
        ({"label_delay": "-3D"}, "give a non-negative duration"),
        ({"label_delay": 60}, "holds dates. Give a duration"),
        ({"label_delay": "900D"}, "No row is mature"),
        ({"label_delay": "1D", "time": False}, "needs a time column"),
        ({"label_delay": "1D", "variables": ["price"]}, "none was detected"),
        ({"label_time": "knwon"}, "no column 'knwon'"),
        ({"label_time": "price"}, "must both hold dates"),
        ({"label_time": "price", "variables": ["price"]}, "cannot also be an input"),
    ],
)
def test_invalid_label_settings_raise(settings, message):
    with pytest.raises(cf.CrossframeError, match=message):
        design(COMPLETE, **settings)


def test_encoder_refuses_pending_labels():
    table = make_late_label_table(4, "null")
    with pytest.raises(cf.CrossframeError, match="must return every row"):
        cf.CrossFrameEncoder().fit_transform(table[["store"]], table["y"])
    with pytest.raises(cf.CrossframeError, match="must return every row"):
        cf.CrossFrameEncoder(label_delay="60D")


@pytest.mark.parametrize("form", ["zero", "dropped"])
@pytest.mark.parametrize("kind", ["binary", "count"])
def test_runaway_rate_is_warned_of(form, kind):
    table = make_late_label_table(8, form)
    with pytest.warns(cf.CrossframeWarning, match="runs away in the last .* set label_delay"):
        design(table, kind=kind)
    with warnings.catch_warnings(action="error"):
        design(table, kind=kind, label_delay=0)


@pytest.mark.parametrize("amplitude", [0, 0.9])
def test_stable_or_seasonal_rate_is_not_warned_of(amplitude):
    rng, days = np.random.default_rng(0), np.repeat(np.arange(900), 20)
    rate = 0.2 * (1 + amplitude * np.cos(2 * np.pi * days / 200))
    table = pd.DataFrame({"date": pd.to_datetime(days, unit="D"), "x": rng.normal(size=len(days))})
    with warnings.catch_warnings(action="error"):
        assert len(design(table.assign(y=rng.random(len(days)) < rate)).cross_frame) == len(table)
