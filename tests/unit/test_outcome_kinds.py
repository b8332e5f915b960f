"""Counts, amounts, survival and several outcomes."""

import logging

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from databases import run_plan_in_database
from helpers import SETTINGS_BY_KIND, compute_level_mean, make_mixed_table, make_policies_table

import crossframe as cf
from crossframe.schemas import build_training_schema, validate_frame

LOG_LINK_KINDS = ["count", "amount", "survival"]


def encode_regions(plan, regions, column):
    return plan.prepare(pd.DataFrame({"region": regions, "age": 0.0}))[column].to_numpy()


@pytest.mark.parametrize("effect_sd", [0.3, 1.0])
@pytest.mark.parametrize("kind", LOG_LINK_KINDS)
def test_codes_recover_the_true_log_ratios(kind, effect_sd):
    table, true_effects = make_policies_table(kind, 12_000, effect_sd=effect_sd)
    plan = cf.design(table, **SETTINGS_BY_KIND[kind]).plan
    for column in ("region_impact", "joint_impact"):
        assert 0.8 < np.polyfit(true_effects, encode_regions(plan, true_effects.index, column), 1)[0] < 1.25
    ages = pd.DataFrame({"region": "r0", "age": np.linspace(-1.5, 1.5, 20)})
    for column in ("age_curve", "joint_impact"):
        assert 0.8 < np.polyfit(0.4 * ages["age"], plan.prepare(ages)[column], 1)[0] < 1.25


@pytest.mark.parametrize(
    ("kind", "family"), [("count", sm.families.Poisson()), ("amount", sm.families.Tweedie(var_power=1.5))]
)
def test_unsmoothed_codes_match_glm(kind, family):
    table = make_policies_table(kind)[0]
    plan, dummies = (
        cf.design(table, smoothing=0, **SETTINGS_BY_KIND[kind]).plan,
        pd.get_dummies(table["region"], dtype=float),
    )
    fit = sm.GLM(table["y"] / table["years"], dummies, family, var_weights=table["years"]).fit()
    overall = np.log(table["y"].sum() / table["years"].sum())
    assert np.allclose(encode_regions(plan, dummies.columns, "region_impact"), fit.params - overall, atol=1e-5)


def test_survival_is_close_to_a_cox_model():
    table = make_policies_table("survival", 12_000)[0].drop(columns="age")
    plan, dummies = (
        cf.design(table, smoothing=0, **SETTINGS_BY_KIND["survival"]).plan,
        pd.get_dummies(table["region"], dtype=float),
    )
    codes = encode_regions(plan, dummies.columns, "region_impact")
    cox = sm.PHReg(table["years"], dummies.iloc[:, 1:], table["y"]).fit().params
    assert np.allclose(codes[1:] - codes[0], cox, atol=0.05)


@pytest.mark.parametrize("kind", SETTINGS_BY_KIND)
def test_fold_codes_are_independent_of_fold_outcomes(kind):
    table = make_policies_table(kind, 1000)[0].assign(fold=np.arange(1000) % 5)
    table.loc[::7, "age"] = np.nan
    in_first_fold = table["fold"] == 0
    changed, columns = table.copy(), ["y", "years"] if kind in ("survival", "multioutput") else ["y"]
    changed.loc[in_first_fold, columns] = table.loc[in_first_fold, columns].to_numpy()[::-1]
    settings = SETTINGS_BY_KIND[kind] | {
        "split": "given",
        "split_by": "fold",
        "scale": True,
        "custom_coders": {"mean": compute_level_mean},
    }
    before, after = (cf.design(frame, max_pairs=0, **settings).cross_frame for frame in (table, changed))
    pd.testing.assert_frame_equal(before[in_first_fold], after[in_first_fold], rtol=1e-9)
    assert not np.allclose(before[~in_first_fold], after[~in_first_fold])


@pytest.mark.parametrize("kind", SETTINGS_BY_KIND)
def test_new_rows_need_no_exposure_in_any_serving_path(kind, tmp_path):
    cf.design(make_policies_table(kind)[0], keep="years", **SETTINGS_BY_KIND[kind]).plan.save(tmp_path / "plan.json")
    plan, new = cf.load_plan(tmp_path / "plan.json"), make_policies_table(kind, 300, seed=1)[0][["region", "age"]]
    prepared = plan.prepare(new)
    assert (plan.outcome.kind, plan.drift(new).drifted) == (kind, [])
    assert np.allclose(pd.DataFrame(map(plan.prepare_record, new.to_dict("records"))), prepared)
    assert np.allclose(run_plan_in_database("sqlite", plan, pa.table(new.to_dict("list")), tmp_path), prepared)


@pytest.mark.parametrize("kind", ["count", "amount"])
def test_codes_are_invariant_to_units(kind):
    table = make_policies_table(kind)[0].assign(fold=np.arange(3000) % 5)
    other = table.assign(years=table["years"] * 1e7, y=table["y"] * (1e-3 if kind == "amount" else 1))
    original, rescaled = (
        cf.design(frame, split="given", split_by="fold", **SETTINGS_BY_KIND[kind]) for frame in (table, other)
    )
    pd.testing.assert_frame_equal(original.cross_frame, rescaled.cross_frame, atol=1e-6)
    assert np.allclose(original.score_frame["significance"], rescaled.score_frame["significance"])


@pytest.mark.parametrize(
    ("kind", "invalid_values", "message"),
    [
        ("count", {"y": -1}, "(?s)'y'.*negative"),
        ("amount", {"years": np.nan}, "(?s)'years'.*missing"),
        ("count", {"y": 2, "years": 0}, "'years'.* 0 where the outcome 'y' is not"),
        ("survival", {"years": -1}, "(?s)'years'.*negative"),
    ],
)
def test_invalid_value_error_names_row(kind, invalid_values, message):
    table = make_policies_table(kind, 100)[0]
    table.loc[41, list(invalid_values)] = list(invalid_values.values())
    for check in (
        lambda: cf.design(table, **SETTINGS_BY_KIND[kind]),
        lambda: validate_frame(table, build_training_schema(cf.Settings(**SETTINGS_BY_KIND[kind]))),
    ):
        with pytest.raises(cf.CrossframeError, match=message) as error_info:
            check()
        assert "row 42" in str(error_info.value)


def test_rows_with_no_exposure_or_no_time_are_coded():
    for kind, event in [("count", 0), ("survival", 1), ("survival", 0)]:
        table = make_policies_table(kind, 300)[0]
        table.loc[:9, ["years", "y"]] = 0, event
        assert np.isfinite(cf.design(table, **SETTINGS_BY_KIND[kind]).cross_frame).all(axis=None)


def test_text_event_requires_positive_class():
    table = make_policies_table("survival", 500)[0].assign(fold=np.arange(500) % 5)
    settings = SETTINGS_BY_KIND["survival"] | {"split": "given", "split_by": "fold"}
    text_event_table = table.assign(y=np.where(table["y"], "churned", "stayed"))
    with pytest.raises(cf.CrossframeError, match="Set positive_class"):
        cf.design(text_event_table, **settings)
    expected = cf.design(table, **settings).cross_frame
    pd.testing.assert_frame_equal(
        cf.design(text_event_table, positive_class="churned", **settings).cross_frame, expected
    )
    assert "region_impact" in cf.design(table.assign(y=True), **settings).cross_frame


def test_multioutput_codes_match_single_output_codes():
    table = make_mixed_table().drop(columns="sold").assign(fold=np.arange(600) % 5)
    table["cost"] = 1e9 + 1000 * (table["colour"] == "red") + np.random.default_rng(0).normal(0, 900, 600)
    settings = {"split": "given", "split_by": "fold", "coders": ["impact", "deviation", "curve", "quantile"]}
    multioutput_frame = cf.design(table, ["y", "cost"], **settings).cross_frame
    for name, other in (("y", "cost"), ("cost", "y")):
        single_output_frame = cf.design(table.drop(columns=other), name, **settings).cross_frame.add_suffix(f"_{name}")
        pd.testing.assert_frame_equal(multioutput_frame[single_output_frame.columns], single_output_frame)


def test_quantile_codes_match_pandas_and_shrink():
    table = make_mixed_table().dropna()
    exact, shrunk = (
        cf.design(table, "y", coders="quantile", quantiles=[0.5, 0.9], smoothing=k).plan for k in (0, "auto")
    )
    medians = table.groupby("shop")["y"].median() - table["y"].median()
    codes = [plan.select(variables="shop").prepare(medians.index.to_frame()) for plan in (exact, shrunk)]
    assert list(codes[0]) == ["shop_quantile_50", "shop_quantile_90"]
    assert np.allclose(codes[0]["shop_quantile_50"], medians)
    assert (codes[1].abs() <= codes[0].abs()).all(axis=None) and codes[1].std().min() > 0


def test_encoder_accepts_each_outcome_kind():
    table = make_policies_table("survival", 500)[0]
    X, structured = table[["region", "age"]], np.rec.fromarrays([table["y"] == 1, table["years"]], names="died,days")
    assert np.allclose(
        cf.CrossFrameEncoder().fit_transform(X, structured),
        cf.design(table, **SETTINGS_BY_KIND["survival"]).cross_frame,
    )
    multioutput = cf.CrossFrameEncoder().fit(X, table[["y", "years"]])
    assert {"region_impact_y", "region_impact_years"} <= set(multioutput.get_feature_names_out())
    counts = cf.CrossFrameEncoder(kind="count", exposure="years").fit(table.drop(columns="y"), table["y"])
    assert counts.transform(make_policies_table("count", 9, seed=1)[0][["region", "age"]]).shape == (
        9,
        len(counts.plan_.columns),
    )


@pytest.mark.parametrize("kind", ["count", "amount"])
def test_auto_stays_numeric_and_mentions_a_better_kind(kind, caplog):
    with caplog.at_level(logging.INFO, "crossframe"):
        assert cf.design(make_policies_table(kind, 500)[0], "y").plan.outcome.kind == "numeric"
    assert f"kind='{kind}'" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"exposure": "years"},
        {"kind": "survival"},
        {"kind": "survival", "duration": "years", "variables": ["years"]},
        {"kind": "survival", "duration": "years", "split": "leave_one_out"},
        {"outcome": ["y", "z"], "kind": "count"},
    ],
)
def test_contradictory_settings_raise(settings):
    with pytest.raises(cf.CrossframeError):
        cf.Settings(**{"outcome": "y"} | settings)
