"""Validation decides which nominated columns are dropped, and whether a period effect is forecast."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crossframe as cf


def compute_holdout_r2(train, test, estimator=None, **design_settings):
    result = cf.design(train, "y", **design_settings)
    model = make_pipeline(StandardScaler(), estimator or RidgeCV()).fit(result.cross_frame, train["y"])
    return model.score(result.plan.prepare(test), test["y"])


def make_dates(days):
    return pd.Timestamp("2022-03-01") + pd.to_timedelta(days, "D")


def make_price_table(row_count=3000, seed=0):
    """At a fixed specification `y` falls with time, while specifications rise. Each model is sold for one year."""
    rng = np.random.default_rng(seed)
    day = np.sort(rng.integers(1000, size=row_count))
    speed, model = day / 400 + rng.normal(0, 0.4, row_count), (day + rng.integers(365, size=row_count)) // 60
    y = speed - day / 400 + rng.normal(0, 0.15, row_count)
    return pd.DataFrame({"day": make_dates(day), "speed": speed, "model": np.char.add("m", model.astype(str)), "y": y})


def test_trend_confounded_with_input_is_forecast(caplog):
    table = make_price_table()
    with caplog.at_level("INFO", "crossframe"):
        assert compute_holdout_r2(table[:2250], table[2250:]) > 0.75
    assert "forecast with linear trend" in caplog.text


def test_level_codes_are_net_of_period_effect():
    table = make_price_table().assign(y=lambda frame: frame["y"] - frame["speed"]).drop(columns="speed")
    net, marginal = (cf.design(table, "y", time=time).cross_frame["model_impact"].std() for time in (None, False))
    assert net < marginal / 10


@pytest.mark.parametrize(
    "column, design_settings",
    [
        ("model_tags", {"tags": {"model": "|"}}),
        ("model_text", {"text": ["model"]}),
        ("model_quantile_50", {"coders": ["trend", "quantile"], "quantiles": [0.5]}),
    ],
)
def test_row_based_codes_are_net_of_period_effect(column, design_settings):
    table = make_price_table().assign(y=lambda frame: frame["y"] - frame["speed"]).drop(columns="speed")
    net, marginal = (
        cf.design(table, "y", time=time, **design_settings).cross_frame.get(column, table["y"] * 0).std()
        for time in (None, False)
    )
    assert net < marginal / 4


def test_many_nominees_give_same_result_in_any_column_order():
    table, rng = make_price_table(), np.random.default_rng(1)
    elapsed = (table["day"] - table["day"].min()).dt.days
    for index in range(20):
        table[f"rate{index}"] = rng.normal(size=200)[(elapsed + 3 * index) // (20 + index)]
    table["y"] += table["rate0"] + table["rate19"]
    forward, backward = (cf.design(frame, "y") for frame in (table, table.iloc[:, ::-1]))
    assert forward.dropped.keys() == backward.dropped.keys()
    assert forward.cross_frame["day_trend"].to_numpy() == pytest.approx(backward.cross_frame["day_trend"])
    assert compute_holdout_r2(table[:2250], table[2250:]) > 0.85


def test_level_shift_is_forecast_without_trend():
    table = make_price_table().assign(y=lambda frame: frame["y"] + 3 * (frame.index > 1500))
    table["y"] += (table["day"] - table["day"].min()).dt.days / 400
    assert compute_holdout_r2(table[:2250], table[2250:]) > 0.7


OUTCOMES = {
    "binary": lambda signal, rng: {"y": signal + rng.logistic(size=len(signal)) > 0},
    "multiclass": lambda signal, rng: {"y": np.digitize(signal + rng.logistic(size=len(signal)), [-1, 1])},
    "count": lambda signal, rng: {"y": rng.poisson(np.exp(signal))},
    "amount": lambda signal, rng: {"y": rng.gamma(2, np.exp(signal))},
    "survival": lambda signal, rng: {"y": rng.random(len(signal)) < 0.8, "t": rng.exponential(np.exp(-signal))},
}


@pytest.mark.parametrize("kind", OUTCOMES)
def test_forecast_is_saved_for_each_outcome_kind(kind, tmp_path):
    rng = np.random.default_rng(0)
    day, x = np.sort(rng.integers(600, size=3000)), rng.normal(size=3000)
    table = pd.DataFrame({"day": make_dates(day), "x": x, **OUTCOMES[kind](day / 300 - 1 + x / 2, rng)})
    result = cf.design(table, "y", kind=kind, duration="t" if kind == "survival" else None)
    result.plan.save(tmp_path / "plan.json")
    plan, new_rows = cf.load_plan(tmp_path / "plan.json"), pd.DataFrame({"day": make_dates([50, 300, 700]), "x": 0.0})
    prepared = plan.prepare(new_rows)
    for stem in ("day_trend", "joint_impact"):
        values = prepared.filter(like=stem).iloc[:, -1]
        assert values[0] + 0.3 < values[1] < values[2] - 0.3
    assert plan.prepare_record(new_rows.iloc[2].to_dict()) == pytest.approx(prepared.iloc[2].to_dict())


def test_fold_outcomes_do_not_affect_own_period_effect():
    table = make_price_table().assign(fold=np.arange(3000) % 5)
    changed = table.assign(y=table["y"] + (table["fold"] == 0) * np.sin(table.index / 300) / 4)
    before, after = (
        cf.design(variant, "y", split="given", split_by="fold").cross_frame[
            ["day_trend", "model_impact", "joint_impact"]
        ]
        for variant in (table, changed)
    )
    assert (before == after).all(axis=1).equals(table["fold"].eq(0).rename(None))


def test_calendar_parts_stay_consistent_on_later_rows():
    rng = np.random.default_rng(1)
    day, x = np.sort(rng.integers(75, size=2000)), rng.normal(size=2000)
    table = pd.DataFrame({"day": make_dates(day), "x": x, "y": x + rng.normal(size=2000)})
    assert compute_holdout_r2(table[day < 55], table[day >= 55], LinearRegression()) > 0.4


def make_nominated_column(pattern, rng, day):
    if pattern == "serial":
        return rng.permutation(len(day))
    if pattern == "sparse":
        return np.where(rng.permutation(len(day)) < 18, 1.0, np.nan)
    return np.cumsum(rng.exponential(size=12)).round(2)[day // 50]


@pytest.mark.parametrize(
    ("pattern", "is_dated"),
    [("serial", False), ("serial", True), ("sparse", False), ("sparse", True), ("rising", True)],
)
def test_nominated_column_is_dropped_only_if_uninformative(pattern, is_dated):
    rng = np.random.default_rng(0)
    day = np.sort(rng.integers(600, size=4000))
    column = make_nominated_column(pattern, rng, day)
    table = pd.DataFrame(
        {"column": column, "x": rng.normal(size=4000)} | ({"day": make_dates(day)} if is_dated else {})
    )
    noise, signal = table["x"] + rng.normal(size=4000), np.nan_to_num(column) / np.nan_to_num(column).std()
    assert "column" in cf.design(table.assign(y=noise + signal), "y").plan.required
    assert "Name it in variables" in cf.design(table.assign(y=noise), "y").dropped["column"]
    assert "column" in cf.design(table.assign(y=noise), "y", variables=list(table)).plan.required


def test_nominated_column_in_pairs_is_kept():
    table = make_price_table(1000).assign(row=np.random.default_rng(0).permutation(1000))
    assert "row" in cf.design(table, "y").dropped
    assert "row_x_model_impact" in cf.design(table, "y", pairs=[("row", "model")]).plan.columns


def test_price_nearly_collinear_with_time_is_kept():
    rng, day = np.random.default_rng(3), np.arange(500)
    price = np.cumsum(rng.random(25)).repeat(20)
    table = pd.DataFrame({"day": make_dates(day), "price": price, "y": day / 40 - price + rng.normal(0, 0.3, 500)})
    assert "price" in cf.design(table, "y").plan.columns


def test_numeric_smoothing_disables_period_effect_and_says_so(caplog):
    with caplog.at_level("INFO", "crossframe"):
        columns = cf.design(make_price_table(1000), "y", smoothing=1).plan.columns
    assert "day_elapsed" in columns
    assert "day_trend" not in columns
    assert "It disables the period effect" in caplog.text


def make_visit_table():
    """A trend, a predictive rank, a town effect, and patients whose rows share an outcome."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(900), 3)
    day, town, quality = np.sort(rng.integers(700, size=900)), rng.integers(40, size=900), rng.normal(size=900)
    y = day / 250 + rng.normal(size=40)[town] + quality + rng.normal(0, 0.7, 900)
    columns = {"day": make_dates(day), "town": np.char.add("t", town.astype(str)), "rank": quality.argsort().argsort()}
    table = pd.DataFrame(columns | {"patient": np.char.add("p", np.arange(900).astype(str)), "y": y}).iloc[patient]
    return table.assign(dose=rng.normal(size=len(table))).reset_index(drop=True)


INPUT_NAMES = ["day", "town", "rank", "patient", "dose"]
MISLEADING_NAMES = ["born_at", "date_of_birth", "batch", "load_date", "id", "month", "source", "version", "x"]


@pytest.fixture(scope="module")
def visit_r2():
    table = make_visit_table()
    return compute_holdout_r2(table[:2025], table[2025:])


@pytest.mark.filterwarnings("ignore::crossframe.CrossframeWarning")
@settings(max_examples=8)
@given(
    names=st.permutations(MISLEADING_NAMES),
    column_order=st.permutations([*INPUT_NAMES, "y"]),
    sort_columns=st.lists(st.sampled_from([*INPUT_NAMES, "y"]), min_size=1, max_size=2, unique=True),
    text_dtype=st.sampled_from(["str", "category"]),
)
def test_skill_is_invariant_to_names_and_order(visit_r2, names, column_order, sort_columns, text_dtype):
    table = make_visit_table()[column_order].astype({"town": text_dtype, "patient": text_dtype})
    new_names = dict(zip(INPUT_NAMES, names, strict=False))
    train, test = table[:2025].sort_values(sort_columns), table[2025:]
    assert visit_r2 > 0.6
    assert compute_holdout_r2(train.rename(columns=new_names), test.rename(columns=new_names)) == pytest.approx(
        visit_r2, abs=0.03
    )
