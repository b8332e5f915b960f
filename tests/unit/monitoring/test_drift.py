import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, make_listings_table, make_mixed_table, make_noise_table, make_panel_table

import crossframe as cf

PLAN = cf.design(make_mixed_table(3000), "y").plan


@pytest.mark.parametrize("rows", [1, 5, 30, 300, 30_000])
def test_no_drift_at_any_batch_size(rows):
    assert [PLAN.drift(make_mixed_table(rows, seed=seed)).drifted for seed in range(1, 6)] == [[]] * 5


@pytest.mark.parametrize(
    ("column", "change", "reason"),
    [
        ("size", lambda values: values + 1, "of values moved up"),
        ("size", lambda values: values.mask(values.index % 2 == 0), "missing rate rose from 5% to 5"),
        ("colour", lambda values: values.replace("red", "blue"), "went from 3"),
        (
            "shop",
            lambda values: values.mask(values.index % 4 == 0, "brand new"),
            "unseen levels in 25% of rows, up from",
        ),
        ("code", lambda values: "text", "was numbers, now text"),
    ],
)
def test_drift_reports_column_and_reason(column, change, reason):
    batch = make_mixed_table(500, seed=1)
    report = PLAN.drift(batch.assign(**{column: change(batch[column])}))
    row = report.columns.set_index("column").loc[column]
    assert report.drifted == [column]
    assert reason in row["reasons"]
    if reason.startswith("unseen levels"):
        assert (row["unseen_examples"][0], row["unseen_rows"] >= 125) == ("brand new", True)


def test_expected_unseen_rate_and_later_dates_are_not_drift():
    assert cf.design(make_noise_table(2000, 3000), "y").plan.drift(make_noise_table(2000, 3000, seed=1)).drifted == []
    assert PLAN.drift(make_mixed_table(500, seed=1).assign(sold=pd.Timestamp("2031-01-01"))).drifted == []


def replace_fraction(values, fraction, replacement):
    return values.mask(np.arange(len(values)) < fraction * len(values), replacement)


def make_price_table(rows, seed=0):
    rng = np.random.default_rng(seed)
    return make_mixed_table(rows, seed).assign(price=np.exp(rng.normal(4, 0.5, rows)), age=rng.uniform(18, 90, rows))


PRICE_PLAN = cf.design(make_price_table(3000), "y", coders=["clean", "date"]).plan


@pytest.mark.parametrize(
    ("column", "change", "reason"),
    [
        ("price", lambda values: replace_fraction(values, 0.15, values * 100), "out of range"),
        ("price", lambda values: replace_fraction(values, 0.15, values / 100), "out of range"),
        ("price", lambda values: replace_fraction(values, 0.1, 999999), "out of range"),
        ("age", lambda values: replace_fraction(values, 0.1, -1), "out of range"),
        ("age", lambda values: replace_fraction(values, 0.1, 99), "piled up on 99"),
        ("size", lambda values: replace_fraction(values, 0.1, 0), "piled up on 0"),
        ("sold", lambda values: pd.Timestamp("1970-01-01"), "out of range"),
        (
            "sold",
            lambda values: replace_fraction(values.dt.as_unit("s"), 0.1, pd.Timestamp("9999-12-31")),
            "out of range",
        ),
    ],
)
def test_partially_corrupt_column_is_drift(column, change, reason):
    batch = make_price_table(1000, seed=1)
    assert PRICE_PLAN.drift(batch).drifted == []
    report = PRICE_PLAN.drift(batch.assign(**{column: change(batch[column])}))
    assert report.drifted == [column]
    assert reason in report.columns.set_index("column").loc[column, "reasons"]


def test_empty_batch_is_drift():
    report = PLAN.drift(make_mixed_table()[:0])
    assert (report.rows, set(report.columns["reasons"])) == (0, {"the batch is empty"})


@pytest.mark.parametrize("dated", [True, False])
def test_calendar_and_counter_columns_do_not_drift(dated):
    table = make_panel_table(n_days=120, n_stores=100)
    date = table["date"].dt
    table = table.assign(m=date.month, d=date.day, year=date.year, row=table.index, export=date.year.astype(str))
    table = table.assign(month=date.month_name()) if dated else table.drop(columns="date").assign(month=table["m"])
    plan, batch = cf.design(table[:-3000], "y").plan, table[-100:]
    assert plan.drift(batch.assign(year=2026, export="next")).drifted == []
    assert plan.drift(batch.assign(d=999999)).drifted == ["d"]


def test_period_effects_seen_in_training_are_not_drift():
    def make_daily_table(count, seed):
        rng = np.random.default_rng(seed)
        table = make_panel_table(n_days=count, n_stores=200, seed=seed)
        return table.assign(price=rng.normal(size=len(table)) + np.repeat(rng.normal(0, 0.5, count), 200))

    plan = cf.design(make_daily_table(60, 0), "y").plan
    assert [plan.drift(day).drifted for _, day in make_daily_table(20, 1).groupby("date")] == [[]] * 20
    assert plan.drift(make_daily_table(1, 1).assign(price=lambda day: day["price"] + 8)).drifted == ["price"]


def test_column_limits_override_defaults():
    batch = make_mixed_table(500, seed=1).assign(
        size=lambda t: t["size"] + 1, colour=lambda t: t["colour"].replace("red", "blue")
    )
    assert PLAN.drift(batch).drifted == ["colour", "size"]
    assert PLAN.drift(batch, cf.DriftLimits(columns={"size": {"shift": 0.6}})).drifted == ["colour"]
    assert PLAN.drift(batch, cf.DriftLimits(shift=0.6, columns={"size": {"shift": 0.1}})).drifted == ["size"]
    assert PLAN.drift(batch, cf.DriftLimits(ignore="colour")).drifted == ["size"]
    with pytest.raises(cf.CrossframeError, match="Did you mean 'size'"):
        PLAN.drift(batch, cf.DriftLimits(ignore=["sise"]))
    with pytest.raises(cf.CrossframeError, match="Did you mean 'shift'"):
        cf.DriftLimits(columns={"size": {"shfit": 1}})


def test_plan_without_outlier_bounds_detects_outliers():
    plan = cf.load_plan(FIXTURES / "plan-format-1.json")
    batch = make_mixed_table(1000, seed=1)
    assert "size" not in plan.drift(batch).drifted
    assert "size" in plan.drift(batch.assign(size=replace_fraction(batch["size"], 0.25, 999999))).drifted


@pytest.mark.parametrize("name", ["orders_per_week", "month"])
def test_calendar_name_does_not_exempt_varying_column(name):
    table = make_mixed_table(2000).drop(columns="sold").rename(columns={"size": name})
    assert cf.design(table, "y", coders=["clean"]).plan.drift(table.assign(**{name: table[name] - 1})).drifted == [name]


@pytest.mark.parametrize(
    ("column", "change", "reason"),
    [
        ("genres", lambda values: values.str.upper().str.replace("A", "4") + "!", "unknown words in"),
        ("about", lambda values: [f"lorem ipsum dolor {row}" for row in values.index], "unknown words in 100%"),
        ("about", lambda values: "garden view", "piled up on 'garden view': 100%"),
    ],
)
def test_unknown_or_constant_text_is_drift(column, change, reason, tmp_path):
    cf.design(make_listings_table(), "y", variables=["about", "genres"]).plan.save(tmp_path / "plan.json")
    plan, batch = cf.load_plan(tmp_path / "plan.json"), make_listings_table(400, seed=1)
    assert plan.drift(batch).drifted == []
    report = plan.drift(batch.assign(**{column: change(batch[column])}))
    assert reason in report.columns.set_index("column").loc[column, "reasons"]


def test_seasons_seen_in_training_are_not_drift(tmp_path):
    rng, dates = np.random.default_rng(0), pd.date_range("2021-01-01", "2022-12-31").repeat(5)
    load = 50 + 30 * np.sin(2 * np.pi * dates.day_of_year / 365) + rng.normal(0, 4, len(dates))
    table = pd.DataFrame({"date": dates, "load": load, "y": load + rng.normal(0, 9, len(dates))})
    table["snow"] = np.where(dates.month.isin([12, 1, 2]), rng.random(len(dates)), np.nan)
    cf.design(table, "y").plan.save(tmp_path / "plan.json")
    plan, months = cf.load_plan(tmp_path / "plan.json"), table[dates.year == 2022].groupby(table["date"].dt.month)
    assert [plan.drift(month).drifted for _, month in months] == [[]] * 12
    assert plan.drift(months.get_group(10).assign(load=lambda month: month["load"] + 58)).drifted == ["load"]
