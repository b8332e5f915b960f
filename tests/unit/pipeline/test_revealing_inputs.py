"""Inputs that alone determine the outcome are flagged, and strong predictors are not."""

import re
import warnings
from html import unescape

import numpy as np
import pandas as pd
import pytest
from helpers import SETTINGS_BY_KIND, make_mixed_table, make_policies_table, make_sales_table

import crossframe as cf

ROW_COUNT = 3000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def list_flagged_columns(table, outcome="y", **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cf.design(table, outcome, **{"coders": ["clean", "impact"]} | settings)
    return re.findall(r"Column '(\w+)' reveals the outcome", " ".join(str(warning.message) for warning in caught))


def make_binary_table(rng, rate=0.12, row_count=ROW_COUNT):
    y = rng.random(row_count) < rate
    return pd.DataFrame({"x": y + rng.normal(0, 2, row_count), "y": y})


BINARY_LEAKS = {
    "amount": lambda y, rng: y * rng.gamma(2, 900, len(y)),
    "signed amount": lambda y, rng: y * rng.normal(size=len(y)),
    "amount in 97% of positive rows": lambda y, rng: y * (rng.random(len(y)) < 0.97) * rng.gamma(2, 900, len(y)),
    "score": lambda y, rng: y + rng.random(len(y)),
    "level": lambda y, rng: np.where(y, rng.choice(list("ace"), len(y)), rng.choice(list("bdf"), len(y))),
    "integer code": lambda y, rng: 2 * rng.integers(60, size=len(y)) + y,
    "missing number": lambda y, rng: np.where(y, np.nan, rng.normal(size=len(y))),
    "missing unique text": lambda y, rng: np.where(y, [f"ticket{index}" for index in range(len(y))], None),
    "missing date": lambda y, rng: pd.to_datetime(np.where(y, np.nan, rng.integers(19e3, 20e3, len(y))), unit="D"),
}


@pytest.mark.parametrize("make_leak", BINARY_LEAKS.values(), ids=BINARY_LEAKS)
def test_binary_leak_is_flagged(make_leak, rng):
    table = make_binary_table(rng)
    assert list_flagged_columns(table.assign(leak=make_leak(table.y.to_numpy(), rng))) == ["leak"]


def test_leak_of_rare_class_is_flagged(rng):
    table = make_binary_table(rng, rate=0.001, row_count=30_000)
    assert list_flagged_columns(table.assign(leak=table.y + rng.random(len(table)))) == ["leak"]


@pytest.mark.parametrize("row_count", [60, ROW_COUNT])
@pytest.mark.parametrize("transform", [lambda y: 2 * y + 1, lambda y: np.exp(-5 * y), lambda y: y.round(1)])
def test_monotone_copy_is_flagged(transform, row_count):
    table = make_sales_table(row_count, n_shops=5)
    assert list_flagged_columns(table.assign(leak=transform(table.y))) == ["leak"]


def test_warning_names_revealed_class():
    table = make_mixed_table(kind="multiclass")
    with pytest.warns(cf.CrossframeWarning, match="'leak' reveals .* whether 'y' is 'b' .* exclude, or in variables"):
        cf.design(table.assign(leak=table.y == "b"), "y", coders="impact")


@pytest.mark.parametrize(
    ("kind", "expression"),
    [
        ("count", "3.5 * y"),
        ("count", "y / years"),
        ("amount", "y > 0"),
        ("survival", "y * age"),
        ("survival", "12 * years"),
        ("multioutput", "-years"),
    ],
)
def test_leak_is_flagged_for_outcome_kind(kind, expression):
    table = make_policies_table(kind)[0]
    assert list_flagged_columns(table.assign(leak=table.eval(expression)), **SETTINGS_BY_KIND[kind]) == ["leak"]


def test_columns_derived_from_leak_are_not_recommended(tmp_path):
    table = make_sales_table(1000, n_shops=5).assign(leak=lambda table: np.exp(table.y))
    with pytest.warns(cf.CrossframeWarning, match="'leak' reveals the outcome"):
        result = cf.design(table, "y", pairs=[("shop", "leak")], formulas={"total": "x + leak"}, prune=True)
    scores = result.score_frame
    is_derived = scores.source.str.contains("leak") | (scores.source == "(all)")
    assert {"clean", "pair", "formula", "joint"} <= set(scores.coder[is_derived])
    assert not scores.recommended[is_derived].any()
    assert result.plan.required == ["shop", "x"]
    assert "reveals the outcome" in result.dropped["leak"]
    result.report(tmp_path / "report.html")
    first_warning = re.search('<p class="flag">(.*?)</p>', (tmp_path / "report.html").read_text())[1]
    assert unescape(first_warning).startswith("Column 'leak' reveals the outcome")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("settings", [{"variables": ["x", "leak"]}, {"roles": {"leak": "input"}}])
def test_confirmed_input_is_recommended(settings, rng):
    table = make_binary_table(rng).assign(leak=lambda table: 5.0 * table.y)
    assert cf.design(table, "y", coders="clean", **settings).score_frame.recommended.all()


def test_strong_predictors_are_not_flagged(rng):
    x = rng.normal(size=ROW_COUNT)
    y = x + rng.normal(0, 0.15, ROW_COUNT)  # R² is 0.978.
    for outcome in (y, y > 0, y > 2.3, np.digitize(y, [-1, 1]).astype(str)):
        assert list_flagged_columns(pd.DataFrame({"x": x, "y": outcome})) == []


def test_shared_outlier_is_not_flagged():
    table = make_sales_table(500, n_shops=5)
    table.loc[0, ["x", "y"]] = 1e6
    assert list_flagged_columns(table) == []


def test_sorting_by_outcome_flags_nothing(rng):
    table = make_binary_table(rng).sort_values("y")
    names = [f"name{code}" for code in rng.integers(5 * ROW_COUNT, size=ROW_COUNT)]
    assert list_flagged_columns(table.assign(name=names, flag=rng.random(ROW_COUNT) < 0.01)) == []


def test_previous_value_of_smooth_series_is_not_flagged(rng):
    level = np.cumsum(rng.normal(0.1, 1, ROW_COUNT + 1))
    table = pd.DataFrame({"day": pd.date_range("2015", periods=ROW_COUNT), "previous": level[:-1], "y": level[1:]})
    assert list_flagged_columns(table.assign(leak=2 * table.y)) == ["leak"]


def test_small_noise_tables_flag_nothing(rng):
    for row_count in (8, 15, 30, 60):
        table = pd.DataFrame(rng.integers(4, size=(row_count, 100))).add_prefix("x")
        assert list_flagged_columns(table.assign(y=np.arange(row_count) % 7 < 2)) == []
