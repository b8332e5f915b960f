"""crossframe against the values that R vtreat 1.6.5 computes on the same synthetic frames."""

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import crossframe as cf


def read_reference(name):
    return pd.read_csv(ROOT / "tests/reference" / f"{name}.csv", skip_blank_lines=False)


def design_shops(**settings):
    defaults = {"outcome": "y", "variables": ["shop", "colour", "size"], "smoothing": 0}
    return cf.design(read_reference("shops.train"), **defaults | settings)


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual[expected.columns], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("plain", {}),
        ("smoothing5", {"smoothing": 5}),
        ("weighted", {"weights": "w"}),
        ("rare2", {"rare_count": 2}),
        ("collar05", {"collar": 0.05}),
        ("scaled", {"scale": True}),
    ],
)
def test_prepared_values_match_vtreat(case, settings):
    prepared = design_shops(**settings).plan.prepare(read_reference("shops.new"))
    assert_matches(prepared, read_reference(f"shops.{case}"))


def test_indicator_levels_match_vtreat():
    assert {name for name in design_shops().plan.columns if "_is_" in name} == {
        name for name in read_reference("shops.plain") if "_is_" in name
    }


def test_logit_matches_vtreat():
    expected = read_reference("shops.logit")
    plan = design_shops(outcome="churned", positive_class="yes").plan
    actual = plan.prepare(read_reference("shops.new"))[expected.columns].to_numpy()
    moderate = expected.abs().to_numpy() <= 5
    np.testing.assert_allclose(actual[moderate], expected.to_numpy()[moderate], atol=1e-3)
    assert np.isfinite(actual).all()
    assert (np.sign(actual) == np.sign(expected.to_numpy()))[~moderate].all()


def test_cross_frame_and_score_frame_match_vtreat():
    result = design_shops(split="given", split_by="fold")
    assert_matches(result.cross_frame, read_reference("shops.cross_frame"))
    expected = read_reference("shops.score_frame").set_index("variable")
    scores = result.score_frame.set_index("variable").loc[expected.index, expected.columns]
    np.testing.assert_allclose(scores, expected, rtol=1e-9)


def test_leave_one_out_matches_vtreat():
    result = cf.design(read_reference("constant_leak"), outcome="y", split="leave_one_out", smoothing=0)
    assert_matches(result.cross_frame, read_reference("constant_leak.leave_one_out"))
    scores = result.score_frame.set_index("variable").loc["x_impact"]
    assert scores["rsq"] == pytest.approx(0.0018844, abs=1e-7)
    assert scores["naive_significance"] == pytest.approx(0.6680390, abs=1e-7)
