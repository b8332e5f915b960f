"""Effects, importance and the decomposition of the joint code."""

import pickle
import runpy

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from helpers import FIXTURES, ROOT, make_listings_table, make_mixed_table

import crossframe as cf

INTERVALS = runpy.run_path(str(ROOT / "benchmarks/intervals.py"))
RANDOM = np.random.default_rng(0)
TABLE = make_mixed_table(400).assign(
    claims=RANDOM.poisson(np.exp(make_mixed_table(400)["y"] / 4)),
    years=RANDOM.uniform(0.5, 2, 400),
    died=RANDOM.random(400) < 0.6,
)
INPUTS = {"variables": ["shop", "colour", "size", "sold"]}
KINDS = {
    "numeric": (TABLE, {"outcome": "y"}),
    "scaled": (TABLE, {"outcome": "y", "scale": True}),
    "binary": (make_mixed_table(400, kind="binary"), {"outcome": "y"}),
    "multiclass": (make_mixed_table(400, kind="multiclass"), {"outcome": "y"}),
    "multioutput": (TABLE, {"outcome": ["y", "claims"]}),
    "count": (TABLE, {"outcome": "claims", "kind": "count", "exposure": "years"}),
    "amount": (TABLE, {"outcome": "claims", "kind": "amount", "weights": "years"}),
    "survival": (TABLE, {"outcome": "died", "kind": "survival", "duration": "years"}),
}


@pytest.fixture(scope="module", params=KINDS)
def result(request):
    table, settings = KINDS[request.param]
    return cf.design(table, **settings, **INPUTS)


def make_confounded_table(rows=3000):
    """Return a table in which `region` is correlated with `kind`, and only `kind` affects `y`."""
    random = np.random.default_rng(1)
    region = random.integers(3, size=rows)
    kind = np.where(random.random(rows) < 0.7, region, random.integers(3, size=rows))
    names = np.array(["north", "middle", "south"]), np.array(["dear", "plain", "cheap"])
    return pd.DataFrame(
        {"region": names[0][region], "kind": names[1][kind], "y": 100 - 2 * kind + random.normal(size=rows)}
    )


@pytest.mark.parametrize("kind", INTERVALS["KINDS"])
def test_intervals_have_nominal_coverage(kind, monkeypatch):
    monkeypatch.setitem(INTERVALS["compute_coverage"].__globals__, "POPULATION", 20_000)
    random = np.random.default_rng(0)
    coverage = pd.DataFrame(
        record for _ in range(6) for record in INTERVALS["compute_coverage"](kind, 2_000, 0.5, random)
    )
    assert coverage.groupby("effect")["covered"].mean().between(0.9, 0.99).all()


def test_intervals_cover_a_sparse_effect():
    random = np.random.default_rng(0)
    coverage = pd.DataFrame(INTERVALS["compute_sparse_coverage"](random) for _ in range(20)).mean()
    assert (coverage >= 0.85).all()


def test_adjusted_effects_match_ols_in_large_sample():
    table = make_confounded_table()
    effects = cf.design(table, "y").effects("region").set_index("level")
    pd.testing.assert_series_equal(
        effects["mean"], table.groupby("region")["y"].mean()[effects.index], check_names=False
    )
    assert effects["rows"].to_dict() == table["region"].value_counts().to_dict()
    assert effects.loc["north", "effect"] > 1.2
    model, fractions = smf.ols("y ~ 0 + region + kind", table).fit(), effects["rows"].sort_index() / len(table)
    contrast = model.t_test(np.append(np.eye(3)[1] - fractions, [0, 0]))
    assert effects.loc["north", "adjusted_effect"] == pytest.approx(contrast.effect[0], abs=0.003)
    assert effects.loc["north", "adjusted_standard_error"] == pytest.approx(contrast.sd[0, 0], rel=0.1)


def test_collinearity_inflates_adjusted_standard_errors():
    table = make_confounded_table().assign(shop=np.random.default_rng(0).integers(1000, size=3000).astype(str))
    table["duplicate"] = table["kind"].mask(table.index % 300 == 0, "plain")
    effects = cf.design(table, "y", categorical="shop").effects("duplicate").set_index("level")
    model = smf.ols("y ~ region + kind + duplicate", table).fit()
    standard_error_sum = effects["adjusted_standard_error"][["cheap", "dear"]].sum()
    assert standard_error_sum == pytest.approx(model.bse["duplicate[T.dear]"], rel=0.35)
    assert standard_error_sum > 8 * effects.loc["dear", "standard_error"]


def test_intra_cluster_correlation_widens_intervals():
    random = np.random.default_rng(2)
    person = random.integers(150, size=3000)
    table = pd.DataFrame({"person": person, "team": np.array([*"abc"])[person % 3]})
    table["y"] = random.normal(size=150)[person] + person % 3 + random.normal(size=3000)
    ungrouped, grouped = (
        cf.design(table, "y", variables=["team"], **split).effects("team")
        for split in ({"split": "random"}, {"split": "grouped", "split_by": "person"})
    )
    for error in ("standard_error", "adjusted_standard_error"):
        assert (grouped[error] > 2.5 * ungrouped[error]).all()


def test_marginal_effects_match_plan_codes(result):
    target = result.plan.outcome.targets[-1]
    effects = result.effects("colour", target)
    is_logarithm = result.plan.outcome.kind not in ("numeric", "multioutput")
    assert ("ratio" in effects, "adjusted_ratio" in effects) == (is_logarithm, is_logarithm)
    assert effects.notna().all(axis=None)
    assert not is_logarithm or np.allclose(np.log(effects["ratio"]), effects["effect"])
    plan = result.plan.select(
        variables=["colour"],
        coders=["logit" if result.plan.outcome.classes and result.plan.outcome.kind != "survival" else "impact"],
    )
    if plan.features[-1].scaling is None:
        codes = plan.prepare(pd.DataFrame({"colour": effects["level"]}))
        np.testing.assert_allclose(codes.iloc[:, -1], effects["effect"], atol=1e-9)


def test_ranges_dates_words_tags_pairs_and_formulas_have_effects():
    table = make_listings_table()
    result = cf.design(table, "y", formulas={"rate": "`price (€)` / area"})
    area = result.effects("area")
    assert area["rows"].tolist() == [
        table["area"].between(*bounds).sum() for bounds in zip(area["low"], area["high"], strict=True)
    ]
    assert result.effects("sold")["low"].iloc[0] == table["sold"].min().tz_localize("UTC")
    assert result.effects("sold_weekday")["level"].iloc[0] == "Monday"
    assert "bright" in result.effects("about")["level"].iloc[0]
    assert result.effects("genres").iloc[0][["level", "rows"]].tolist() == [
        "war",
        table["genres"].str.contains("War").sum(),
    ]
    assert result.effects(("c", "a", "b"))["level"].iloc[0] == "on & on & on"
    assert np.ptp(result.effects("rate")["effect"]) > 2


def test_effects_survive_table_mutation_and_pickling():
    table = pd.DataFrame({"x": np.arange(200.0) / 7, "y": np.sin(np.arange(200) / 30)})
    expected, result = (
        cf.design(table.copy(), "y").effects("x"),
        cf.design(table, "y", impute=lambda values, weights: 0),
    )
    table.loc[:, "x"] = 0.0
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).effects("x"), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.effects("regoin"), "Did you mean 'region'"),
        (lambda result: result.effects("one"), "left out: constant"),
        (lambda result: result.effects(("region", "kind")), "Name it in pairs or coordinates"),
        (lambda result: result.effects("region", "yes"), "Leave outcome_class out"),
        (lambda result: result.plan.select(coders=["impact"]).explain(make_confounded_table()), "no joint_impact"),
        (lambda result: result.plan.by_source([1, 2]), r"the shape \(2,\)"),
        (lambda result: result.plan.by_source({"kind_impcat": 1}), "Did you mean 'kind_impact'"),
        (lambda result: cf.design(make_confounded_table(50)).effects("region"), "no outcome"),
        (lambda result: cf.Store(FIXTURES / "store-format-1").get("tiny").effects("shop"), "Train it again"),
    ],
)
def test_invalid_calls_raise_descriptive_errors(call, message):
    with pytest.raises(cf.CrossframeError, match=message):
        call(cf.design(make_confounded_table(300).assign(one=1), "y"))


def test_contributions_sum_to_joint_code(result):
    new_rows = make_mixed_table(100, seed=3).assign(size=lambda table: table["size"] * 3)
    joint, targets = result.plan.select(coders=["joint"]).prepare(new_rows), result.plan.outcome.targets
    for target, name in zip(targets, joint, strict=True):
        contributions = result.plan.explain(new_rows, target)
        assert {"shop", "colour", "size", "sold"} <= {*contributions}
        np.testing.assert_allclose(contributions.sum(axis=1), joint[name], atol=1e-9)
    np.testing.assert_allclose(
        result.plan.explain(pl.from_pandas(new_rows)).sum_horizontal(), joint.sum(axis=1), atol=1e-9
    )


def test_fixture_plan_contributions_sum_to_joint_code():
    plan = cf.load_plan(FIXTURES / "plan-format-1.json")
    new_rows = make_mixed_table(50, seed=4)
    joint = plan.select(coders=["joint"]).prepare(new_rows).filter(like="joint_impact")
    np.testing.assert_allclose(plan.explain(new_rows).sum(axis=1), joint.sum(axis=1), atol=1e-9)
    assert joint.std().min() > 0


def test_importance_detects_interactions_and_redundancy():
    a, b, c, unrelated, noise = np.random.default_rng(3).normal(size=(5, 3000))
    table = pd.DataFrame({"a": a, "b": b, "c": c, "c again": 2 * c + 1, "unrelated": unrelated, "y": a * b + c + noise})
    importance = cf.design(table, "y", pairs=[("c", "unrelated")]).importance.set_index("source")
    assert importance["recommended"].to_dict() == {"a": True, "b": True, "c": True, "c again": True, "unrelated": False}
    assert (importance.loc[["a", "b"], "significance"] < 1e-6).all()
    assert importance.loc["a", "together_with"] == "b"
    assert importance.loc[["a", "b"], "adds"].between(0.25, 0.36).all()
    assert (importance.loc[["c", "c again", "unrelated"], "adds"] < 0.01).all()


def test_by_source_aggregates_model_attributions():
    table = make_confounded_table()
    plan, new_rows = cf.design(table, "y", pairs=[("region", "kind")]).plan, table[:50]
    gains = pd.Series({"kind_impact": 1.0, "region_x_kind_impact": 4, "joint_impact": 10})
    assert plan.by_source(gains).to_dict() == {"(all)": 10, "kind": 3, "region": 2}
    assert plan.by_source(gains, new_rows).to_dict() == pytest.approx({"kind": 13, "region": 2}, abs=0.1)
    prepared = plan.prepare(new_rows)
    shap = (prepared - prepared.mean()).to_numpy() * (prepared.columns == "joint_impact")
    contributions = plan.explain(new_rows)
    np.testing.assert_allclose(plan.by_source(shap, new_rows).sum(axis=1), shap.sum(axis=1), atol=1e-9)
    np.testing.assert_allclose(
        plan.by_source(shap, new_rows)["kind"], contributions["kind"] - contributions["kind"].mean(), atol=0.05
    )
