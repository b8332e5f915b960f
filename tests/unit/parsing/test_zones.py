"""Calendar parts come from each value's local time, and a value with no zone is in the plan's zone."""

from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest
from databases import DIALECTS, run_plan_in_database

import crossframe as cf


def get_date_parts(timestamps):
    return {
        "when_month": timestamps.month,
        "when_day": timestamps.day,
        "when_weekday": timestamps.day_of_week,
        "when_hour": timestamps.hour,
    }


def design_plan(values):
    return cf.design(pd.DataFrame({"when": values}), coders=["date"]).plan


def make_timestamps(zone):
    return pd.date_range("2023-01-01", periods=3000, freq="247min", tz=zone)


def prepare_values(plan, values):
    """Return the prepared frame, after checking that records give the same values."""
    prepared = plan.prepare(pd.DataFrame({"when": values}))
    pd.testing.assert_frame_equal(pd.DataFrame([plan.prepare_record({"when": value}) for value in values]), prepared)
    return prepared


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Australia/Lord_Howe", "Asia/Kathmandu", "-03:30"])
def test_values_with_no_zone_are_in_plan_zone(zone, tmp_path):
    timestamps = make_timestamps(zone)
    design_plan(timestamps).save(tmp_path / "plan.json")
    plan, expected = cf.load_plan(tmp_path / "plan.json"), pd.DataFrame(get_date_parts(timestamps), dtype=float)
    aware, naive = (prepare_values(plan, values) for values in (timestamps, timestamps.tz_localize(None)))
    pd.testing.assert_frame_equal(aware[expected.columns], expected)
    pd.testing.assert_frame_equal(naive[expected.columns], expected)
    assert (naive["when_elapsed"] != aware["when_elapsed"]).sum() <= 1  # The hour that is repeated in autumn.


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("has_zone", [False, True])
def test_sql_gives_local_time(dialect, has_zone, tmp_path):
    plan, timestamps = (
        design_plan(make_timestamps("America/Denver")),
        make_timestamps("America/Denver")[::7].as_unit("us"),
    )
    rows = pa.table({"when": timestamps if has_zone else timestamps.tz_localize(None)})
    prepared = run_plan_in_database(dialect, plan, rows, tmp_path).astype(float)
    pd.testing.assert_frame_equal(prepared, plan.prepare(rows.to_pandas()))
    assert prepared["when_hour"].tolist() == timestamps.hour.tolist()


@pytest.mark.parametrize(
    ("training_values", "value"),
    [
        (make_timestamps("America/Denver"), "2023-03-10 09:00"),
        (make_timestamps("America/Denver"), pd.Timestamp("2023-03-10 09:00")),
        (make_timestamps("America/Denver"), pd.Timestamp("2023-03-10 09:00", tz="Asia/Tokyo")),
        (make_timestamps(None), pd.Timestamp("2023-03-10 09:00", tz="America/Denver")),
        (make_timestamps(None), "2023-03-10T09:00:00-07:00"),
        (make_timestamps("+02:00").astype(str), "2023-03-10 09:00:00+01:00"),
    ],
    ids=range(6),
)
def test_hour_is_that_of_local_time(training_values, value):
    assert prepare_values(design_plan(training_values), [value]).loc[0, ["when_day", "when_hour"]].tolist() == [10, 9]


def test_offsets_still_order_instants():
    plan = design_plan(make_timestamps("+02:00").astype(str))
    values = ["2023-03-10 09:00:00+01:00", "2023-03-10 10:00:00+02:00", "2023-03-10 09:00:00+02:00"]
    first, same, earlier = prepare_values(plan, values)["when_elapsed"]
    assert first == same > earlier


def test_no_zone_is_guessed_from_offsets(tmp_path):
    design_plan(make_timestamps("Europe/Berlin").astype(str)).save(tmp_path / "plan.json")
    assert not any(region in (tmp_path / "plan.json").read_text() for region in ("Africa/", "Europe/"))


def test_zone_abbreviations_are_warned_about():
    texts = [f"2023-01-{day:02} 12:00 {zone}" for day in range(1, 29) for zone in ("EST", "PST")]
    with pytest.warns(cf.CrossframeWarning, match="'when'.*56.*EST"):
        design_plan(texts)


def test_plan_saved_without_local_time_converts_to_its_zone(tmp_path):
    design_plan(make_timestamps("America/Denver")).save(path := tmp_path / "plan.json")
    plan = cf.load_plan(path)
    released_plan = replace(plan, inputs=[replace(item, local_time=False) for item in plan.inputs])
    assert prepare_values(released_plan, ["2023-01-10 09:00"])["when_hour"].tolist() == [2]


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Europe/Berlin", "+05:30", "UTC"])
def test_text_with_utc_offsets_keeps_local_time(zone, tmp_path):
    timestamps = pd.date_range("2024-01-05 20:00", periods=900, freq="11h", tz=zone)
    text = pd.DataFrame({"when": [timestamp.isoformat() for timestamp in timestamps], "n": 1})
    text.to_csv(tmp_path / "table.csv", index=False)
    for table in (text, cf.read_table(tmp_path / "table.csv")):
        cross_frame = cf.design(table, coders=["date"]).cross_frame
        pd.testing.assert_frame_equal(
            cross_frame.drop(columns="when_elapsed"), pd.DataFrame(get_date_parts(timestamps), dtype=float)
        )


def test_local_midnights_have_no_hour():
    days = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=400, tz="Europe/Oslo")})
    assert "when_hour" not in cf.design(days).plan.columns
