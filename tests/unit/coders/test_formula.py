import numpy as np
import pandas as pd
import pytest
from helpers import make_listings_table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import scale

import crossframe as cf


def discover_formula_names(table, **settings):
    scores = cf.design(table, "y", **settings).score_frame
    return scores.loc[scores["coder"] == "formula", "variable"].tolist()


def make_uniform_table(row_count, column_count, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).uniform(1, 9, (row_count, column_count))).add_prefix("x")


def test_search_finds_ratio_date_difference_and_group_centered_value():
    names = discover_formula_names(make_listings_table(3000))
    assert {"sold_minus_listed", "age_vs_town_mean"} <= {*names}
    assert {"price_over_area", "area_over_price"} & {name.strip("_") for name in names}


@pytest.mark.parametrize("kind", ["numeric", "binary", "multiclass", "count", "amount", "survival"])
def test_search_finds_three_operand_sum_for_each_outcome_kind(kind):
    table, rng = make_uniform_table(2500, 6), np.random.default_rng(1)
    rate = 1 + 4 * (abs(table["x1"] + table["x2"] + table["x4"] - 15) < 2)
    count = rng.poisson(rate)
    outcome = {"binary": count > 2, "multiclass": count.clip(0, 3).astype(str), "survival": True}.get(kind, count)
    table["y"], settings = outcome, {}
    if kind == "survival":
        table["duration"] = rng.exponential(1 / rate)
        settings = {"duration": "duration"}
    names = discover_formula_names(table, kind=kind, coders=["formula"], **settings)
    assert {*names[0].split("_plus_")} == {"x1", "x2", "x4"}


def test_noise_yields_no_formula_curve_or_skill():
    table, rng = make_uniform_table(500, 30), np.random.default_rng(2)
    table["note"] = [" ".join(f"w{word}" for word in rng.integers(200, size=9)) for _ in range(500)]
    table["y"] = rng.random(500) < 0.3
    result = cf.design(table, "y")
    assert {*result.score_frame["coder"]} == {"clean", "text", "joint"}
    model, folds = LogisticRegression(C=0.01), KFold(5, shuffle=True, random_state=0)
    predicted = cross_val_predict(model, scale(result.cross_frame), table["y"], cv=folds, method="predict_proba")
    assert log_loss(table["y"], predicted) > log_loss(table["y"], np.full(500, table["y"].mean()))


def test_search_ignores_intra_cluster_correlation():
    groups = make_uniform_table(60, 8).assign(y=np.random.default_rng(3).normal(size=60)).reset_index(names="group")
    table = groups.loc[groups.index.repeat(30)].reset_index(drop=True)
    table["y"] += np.random.default_rng(4).normal(size=len(table))
    assert not discover_formula_names(table, split="grouped", split_by="group", coders=["formula"])


def test_configured_formulas_are_exact_and_finite():
    table = pd.DataFrame({"unit price": [4.0, 9, 8, 10], "class": [2.0, 3, 2, 1]})
    table["due"], table["paid"] = pd.Timestamp("2024-01-01"), pd.date_range("2024-01-02", periods=4)
    plan = cf.design(table, formulas={"each": "`unit price` / class", "late": "paid - due"}).plan
    new_rows = table.assign(**{"class": [0, None, 1e-300, 0.001]})
    assert plan.prepare(new_rows)[["each", "late"]].values.T.tolist() == [[3.5, 3.5, 3.5, 10_000], [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x0 ** 2", "joined by"),
        ("__import__('os').getcwd()", "joined by"),
        ("1 + 2", "at least one column"),
        ("x0 +", "joined by"),
        ("x0 + x7", "names 'x7', which is not a numeric input"),
        ("x0 / y", "names 'y'"),
        ("+".join(["x0"] * 51), "past the limit"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.design(make_uniform_table(50, 2).assign(y=range(50)), "y", formulas={"invalid": formula})
