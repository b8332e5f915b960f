"""Scores and the prequential test. benchmarks/calibration.py measures the rates at length."""

import numpy as np
import pytest
import slow_reference as slow
import statsmodels.api as sm
from helpers import make_mixed_table, make_noise_table

import crossframe as cf
from crossframe.stats.significance import apply_benjamini_hochberg


@pytest.mark.parametrize("kind", ["numeric", "binary", "multiclass"])
@pytest.mark.parametrize(
    "settings", [{}, {"weights": "w"}, {"scale": True, "collar": 0.1}, {"impute": "median", "rare_count": 5}]
)
def test_scores_match_statsmodels(kind, settings):
    table = make_mixed_table(kind=kind).assign(w=np.random.default_rng(0).uniform(0.1, 3, 600))
    result = cf.design(table, "y", **settings)
    for row in result.score_frame.itertuples():
        y = table["y"] if kind == "numeric" else (table["y"] == row.outcome_class) * 1.0
        x = result.cross_frame[row.variable]
        fit = sm.WLS(y, sm.add_constant((x - x.mean()) / x.std()), table["w"] if "weights" in settings else 1).fit()
        assert (row.rsq, row.naive_significance) == pytest.approx((fit.rsquared, fit.f_pvalue), rel=1e-6, abs=1e-12), (
            row
        )


@pytest.mark.parametrize("seed", range(3))
def test_prequential_p_value_matches_reference(seed):
    table = make_noise_table(120, 8, seed).assign(fold=np.arange(120) % 5, w=1.0)
    table["y"] = np.exp(table["y"]) + (table["x"] == "v1")
    scores = cf.design(
        table, "y", variables="x", coders="impact", smoothing=2, split="given", split_by="fold"
    ).score_frame
    assert scores["significance"][0] == pytest.approx(slow.compute_nested_p_value(table.to_dict("records"), 2))


def test_false_positive_rate_is_calibrated():
    scores = cf.design(make_noise_table(500, 30, n_columns=1000), "y", coders=["impact"], smoothing=0).score_frame
    assert (scores["significance"] < 0.05).mean() < 0.065
    assert (scores["naive_significance"] < 0.05).mean() > 0.12
    assert not scores["recommended"].any()


def test_grouped_split_corrects_for_clustering():
    table = make_noise_table(100, 10, n_columns=400).rename_axis("group").reset_index()
    table = table.loc[table.index.repeat(10)].assign(fold=lambda t: t["group"] % 5)
    inputs = [name for name in table if name.startswith("x")]

    def compute_false_positive_rate(split, by):
        scores = cf.design(table, "y", variables=inputs, coders="impact", split=split, split_by=by).score_frame
        return (scores["significance"] < 0.05).mean()

    assert compute_false_positive_rate("grouped", "group") < 0.07
    assert compute_false_positive_rate("given", "fold") > 0.15


@pytest.mark.parametrize("kind", ["numeric", "multiclass"])
@pytest.mark.parametrize("settings", [{}, {"weights": "w"}])
def test_curve_scores_from_sums_match_scores_from_rows(kind, settings, monkeypatch):
    table = make_mixed_table(kind=kind).assign(w=np.random.default_rng(0).uniform(0.1, 3, 600))
    from_sums = cf.design(table, "y", coders=["curve"], **settings).score_frame
    monkeypatch.setattr("crossframe.pipeline.score._compute_moments_from_sums", lambda *_: None)
    from_rows = cf.design(table, "y", coders=["curve"], **settings).score_frame
    assert len(from_sums) > 0
    np.testing.assert_allclose(from_sums[["rsq", "significance"]], from_rows[["rsq", "significance"]], rtol=1e-6)


@pytest.mark.parametrize(
    ("p_values", "expected"),
    [
        ([], []),
        ([0.04], [True]),
        ([0.03, 0.9, 0.02], [True, False, True]),
        ([0.04, 0.9, 0.02], [False, False, False]),
        ([0.001, np.nan], [True, False]),
    ],
)
def test_benjamini_hochberg_rejects_by_step_up_rule(p_values, expected):
    assert apply_benjamini_hochberg(np.array(p_values), 0.05).tolist() == expected
