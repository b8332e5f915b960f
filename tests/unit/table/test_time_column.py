"""Detection of the time column from its values."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_panel_table

import crossframe as cf
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.schema_inference import infer_table_spec, parse_training_frame, scan_table

SNAPSHOT_TIME = pd.Timestamp("2026-01-01")


def detect_time(*partitions, **keywords):
    settings = cf.Settings(outcome="y", **keywords)
    frames = [parse_training_frame(FrameAdapter(partition), settings) for partition in partitions]
    time = infer_table_spec([scan_table(frame, settings) for frame in frames], settings).time
    return time and time.column


def draw_lags(table, max_days):
    return pd.to_timedelta(np.random.default_rng(1).integers(max_days, size=len(table)), "D")


def compute_age_days(table):
    return (SNAPSHOT_TIME - table["date"]).dt.days


def make_dated_table(dates):
    return pd.DataFrame({"date": dates, "y": np.random.default_rng(0).normal(size=len(dates))})


CASES = {
    "earlier_date": (lambda t: t.assign(joined=t["date"] - draw_lags(t, 3000)), "date"),
    "later_date": (lambda t: t.assign(due=t["date"] + draw_lags(t, 90)), "date"),
    "short_lag": (lambda t: t.assign(arrived=t["date"] + draw_lags(t, 3)), "date"),
    "constant_lag": (lambda t: t.assign(billed=t["date"] + pd.Timedelta(days=3)), "date"),
    "single_export": (lambda t: t.assign(at=SNAPSHOT_TIME + pd.to_timedelta(t.index, "s")), "date"),
    "backfill": (lambda t: t.assign(at=t["date"].clip(lower=pd.Timestamp("2025-09-01"))), "date"),
    "weekly_load": (lambda t: t.assign(loaded=t["date"].dt.ceil("7D")), "date"),
    "sentinel": (lambda t: t.assign(date=t["date"].mask(t.index < 9, pd.Timestamp("1900-01-01"))), "date"),
    "birth_dates": (lambda t: t.assign(date=t["date"] - draw_lags(t, 25_000)), None),
    "birth_name": (lambda t: t.rename(columns={"date": "date_of_birth"}), "date_of_birth"),
    "load_name": (lambda t: t.rename(columns={"date": "run"}).assign(due=t["date"] + draw_lags(t, 90)), "run"),
    "age_in_days": (lambda t: t.assign(age=compute_age_days(t)), None),
    "age_in_months": (lambda t: t.assign(age=compute_age_days(t) // 30), None),
    "age_until_churn": (lambda t: t.assign(age=compute_age_days(t) // np.where(t.index % 4, 7, 20)), None),
    "falling_price": (lambda t: t.assign(price=0.4 * compute_age_days(t)), "date"),
    "day_index": (lambda t: t.assign(day=-compute_age_days(t)), "date"),
    "mostly_missing": (lambda t: t.assign(date=t["date"].where(t.index % 2 == 0)), None),
}


@pytest.mark.parametrize(("change", "expected"), CASES.values(), ids=CASES)
def test_detection_ignores_order_and_partitioning(change, expected):
    table = change(make_panel_table())
    shuffled = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert detect_time(table) == expected
    assert detect_time(shuffled) == expected
    assert detect_time(table[:2700], table[2700:]) == expected
    assert detect_time(shuffled[:100], shuffled[100:]) == expected


@pytest.mark.parametrize("frequency", ["YS", "MS", "W", "B", "D"])
@pytest.mark.parametrize("rows_per_date", [1, 3])
def test_series_over_decades_is_time(frequency, rows_per_date):
    dates = pd.date_range("1960", "2020", freq=frequency).repeat(rows_per_date)
    assert detect_time(make_dated_table(dates).sample(frac=0.8, random_state=0)) == "date"


@pytest.mark.parametrize("row_count", [200, 20_000, 200_000])
def test_sorted_birth_dates_are_not_time(row_count):
    dates = (SNAPSHOT_TIME - draw_lags(range(row_count), 25_000)).sort_values()
    assert detect_time(make_dated_table(dates)) is None


@pytest.mark.parametrize(
    ("change", "settings", "expected"),
    [
        (lambda t: t, {}, "date"),
        (lambda t: t, {"time": False}, None),
        (lambda t: t.assign(date=t["date"].dt.day_of_year), {"time": "date"}, "date"),
        (lambda t: t.assign(age=compute_age_days(t)), {"time": "date"}, "date"),
        (lambda t: t, {"time": "date", "exclude": "date"}, "date"),
    ],
)
def test_time_setting_overrides_detection(change, settings, expected):
    split = cf.design(change(make_panel_table()), "y", coders=["impact"], **settings).split
    assert split.time == expected
    assert split.name == ("periods" if expected else "stratified")
