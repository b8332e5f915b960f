"""The level coders: agreement with the reference implementation, and handling of rare levels."""

import numpy as np
import pandas as pd
import pytest
import slow_reference as reference
from helpers import make_mixed_table, make_noise_table
from hypothesis import given, settings
from hypothesis import strategies as st

import crossframe as cf


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    coder=st.sampled_from(["impact", "logit", "deviation", "prevalence"]),
    smoothing=st.sampled_from([0.5, 3, 20]),
    weighted=st.booleans(),
    split=st.sampled_from(["given", "time", "leave_one_out"]),
)
def test_level_coders_match_reference_implementation(seed, coder, smoothing, weighted, split):
    rng = np.random.default_rng(seed)
    table = make_noise_table(40, rng.integers(2, 12), seed).assign(fold=np.arange(40) % 4, row=np.arange(40))
    table["w"] = rng.uniform(0.2, 3, 40) if weighted else 1.0
    table["x"] = table["x"].astype(object).where(rng.random(40) > 0.1, None)
    table["y"] = (table["y"] > 0).astype(int) if coder == "logit" else table["y"]
    rows = table.to_dict("records")
    is_training_row = {
        "given": lambda other, row: other["fold"] != row["fold"],
        "time": lambda other, row: other["fold"] < row["fold"],
        "leave_one_out": lambda other, row: other["row"] != row["row"],
    }[split]
    split_by = None if split == "leave_one_out" else "fold"
    options = {"weights": "w" if weighted else None, "split": split, "split_by": split_by, "allow_leaks": True}
    options |= {} if split == "given" else {"folds": 4}
    result = cf.design(table, "y", variables=["x"], coders=[coder], smoothing=smoothing, **options)
    # Under leave-one-out, the fallback deviation for a level with fewer than two rows comes from the row's fold.
    min_level_size = 3 if coder == "deviation" and split == "leave_one_out" else 1
    is_comparable = table.groupby("x", dropna=False)["y"].transform("size") >= min_level_size
    expected = np.array(reference.compute_cross_frame(coder, rows, smoothing, is_training_row))
    np.testing.assert_allclose(result.cross_frame.iloc[:, 0][is_comparable], expected[is_comparable], atol=1e-9)
    for level in (rows[0]["x"], None, "unseen"):
        assert result.plan.prepare_record({"x": level})[f"x_{coder}"] == pytest.approx(
            reference.encode_level(coder, level, rows, smoothing)
        )


@pytest.mark.parametrize("effect_scale", [0, 0.3, 1.5])
def test_automatic_smoothing_maximizes_likelihood(effect_scale):
    table = make_noise_table(300, 25)
    table["y"] += table["x"].map(
        dict(zip(table["x"].unique(), np.random.default_rng(1).normal(0, effect_scale, 25), strict=True))
    )
    residuals = table["y"][table["x"] == "v3"] - table["y"].mean()
    impact = cf.design(table, "y").plan.prepare_record({"x": "v3"})["x_impact"]
    expected = reference.estimate_smoothing(table["x"].to_numpy(str), table["y"].to_numpy())
    assert residuals.sum() / impact - len(residuals) == pytest.approx(expected, rel=0.1)


def test_integer_codes_get_level_coders():
    table = make_mixed_table(2000)[["code", "y"]]
    table["y"] += 2 * (table["code"] % 2)
    as_numbers, as_levels = (cf.design(table, "y", categorical=names).cross_frame for names in ([], ["code"]))
    np.testing.assert_allclose(as_numbers["code_impact"], as_levels["code_impact"])
    assert "code" in as_numbers
    assert "code" not in as_levels


def test_integer_input_gets_only_relevant_features():
    rng = np.random.default_rng(0)
    age, store, noise = rng.integers(100, size=(3, 4000))
    y = np.sin(age / 20) + rng.normal(0, 0.5, 100)[store] + rng.normal(size=4000)
    table = pd.DataFrame({"age": age, "store": store, "noise": noise, "y": y})
    columns = {*cf.design(table, "y").cross_frame}
    assert {"age_curve", "store_impact", "store_prevalence"} <= columns
    assert not {"age_impact", "age_prevalence", "noise_curve", "noise_impact", "noise_prevalence"} & columns
    assert "age_impact" in cf.design(table, "y", coders=["impact", "curve"]).cross_frame


def test_rare_significance_zeroes_insignificant_levels():
    table = make_noise_table(600, 6)
    table["y"] += 0.6 * ((table["x"] == "v0").astype(int) - (table["x"] == "v1"))
    plan = cf.design(table, "y", rare_significance=0.001).plan
    impacts = plan.prepare(pd.DataFrame({"x": [f"v{index}" for index in range(6)]}))["x_impact"]
    assert np.sign(impacts).tolist() == [1, -1, 0, 0, 0, 0]


def test_singleton_level_is_partially_shrunk():
    table = make_mixed_table()[["shop", "y"]]
    table.loc[0] = "once", table["y"].mean() + 5
    assert 0.1 < cf.design(table, "y").plan.prepare_record({"shop": "once"})["shop_impact"] < 4


def test_sorting_rows_by_outcome_preserves_rsq():
    shuffled, ordered = (
        cf.design(table, "y").score_frame["rsq"].max()
        for table in (make_mixed_table(2000), make_mixed_table(2000).sort_values("y"))
    )
    assert ordered == pytest.approx(shuffled, abs=0.02)


def test_rare_levels_are_pooled_once_on_all_rows():
    table = make_noise_table(110, 2).assign(
        x=["p"] * 91 + ["ten"] * 10 + ["nine"] * 9, y=lambda frame: frame["y"] + 9 * (frame["x"] == "ten")
    )
    result = cf.design(table, "y", rare_count=9, smoothing=0)
    assert result.cross_frame["x_impact"][91:101].min() > 6
    assert result.plan.prepare_record({"x": "nine"}) == result.plan.prepare_record({"x": "unseen"})
    imbalanced = cf.design(make_noise_table(100, 2).assign(x=["p"] * 98 + ["q"] * 2), "y", rare_count=5)
    assert imbalanced.plan.prepare_record({"x": "q"})["x_is_rare"] == 1


@pytest.mark.parametrize(("classes", "logit_count"), [("abc", 3), ("abcd", 0)])
def test_two_level_column_gets_no_logits_with_many_classes(classes, logit_count):
    table = make_noise_table(240, 2).assign(y=np.resize(list(classes), 240))
    assert sum("_logit_" in name for name in cf.design(table, "y").plan.columns) == logit_count
    assert len(cf.design(table, "y", coders=["logit"]).plan.columns) == len(classes)
