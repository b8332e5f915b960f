"""A new built-in coder needs only a module and a registry entry. Synthetic coders verify that."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table

import crossframe as cf
from crossframe import testing
from crossframe.coders import registry
from crossframe.coders.base import Coder, InputSet
from crossframe.coders.level.effects import IMPACT
from crossframe.pipeline.fit import fit_batch, join_batches, make_fold_batches
from crossframe.plan.bases import BasisKey
from crossframe.plan.features import Feature, Indicator, Number

TERMS = {
    "levels and bins": lambda fit_impact: (fit_impact(SHOP), fit_impact(SIZE)),
    "one basis twice": lambda fit_impact: (fit_impact(SIZE),) * 2,
    "a number and a table": lambda fit_impact: (Number("size", 0.0), fit_impact(SIZE)),
    "an indicator and a table": lambda fit_impact: (Indicator(SHOP, 1), fit_impact(SIZE)),
    "bins only": lambda fit_impact: (fit_impact(SIZE),),
}
SHOP, SIZE = BasisKey("levels", "shop"), BasisKey("bins", "size")


@pytest.fixture(params=TERMS)
def result(request, monkeypatch):
    def fit(context, input_set, batch):
        terms = TERMS[request.param](lambda key: IMPACT.fit(context, key, batch)[0].terms[0])
        return [Feature("both", input_set.inputs, "synthetic", terms, 0, per_fit=True)]

    coder = Coder("synthetic", lambda context: [InputSet(("shop", "size"))], fit, ("numeric",), source_scope="several")
    monkeypatch.setattr(registry, "BUILT_IN_CODERS", (*registry.BUILT_IN_CODERS, coder))
    return cf.design(make_mixed_table(), "y", coders=["synthetic"])


def test_new_coder_is_scored_on_all_terms(result):
    assert result.score_frame["rsq"][0] == pytest.approx(result.cross_frame["both"].corr(make_mixed_table()["y"]) ** 2)


def test_new_coder_appears_in_report(result, tmp_path):
    result.report(tmp_path / "report.html")
    assert "synthetic of shop x size" in (tmp_path / "report.html").read_text()


def test_new_coder_gives_same_values_in_all_backends(result, tmp_path):
    new_rows = make_mixed_table(200, seed=1)[["shop", "size"]]
    expected = result.plan.prepare(new_rows)
    assert expected["both"].std() == pytest.approx(result.cross_frame["both"].std(), rel=0.25)
    result.plan.save(tmp_path / "plan.json")
    plan = cf.load_plan(tmp_path / "plan.json")
    assert len(plan.features[0].terms) == len(result.plan.features[0].terms)
    with closing(sqlite3.connect(":memory:")) as database:
        new_rows.to_sql("new", database)
        sql_output = pd.read_sql(plan.to_sql("new", "sqlite"), database)
    for actual in (
        plan.prepare(new_rows),
        pd.DataFrame(map(plan.prepare_record, new_rows.to_dict("records"))),
        sql_output,
    ):
        pd.testing.assert_frame_equal(actual, expected)


def test_per_fold_batches_match_single_batch_exactly(result, monkeypatch):
    def fit_per_fold(context, tasks, batch):
        fold_batches = make_fold_batches(context).values()
        return join_batches(context, [fit_batch(context, tasks, fold_batch) for fold_batch in fold_batches])

    monkeypatch.setattr("crossframe.pipeline.steps.fit_batch", fit_per_fold)
    assert cf.design(make_mixed_table(), "y", coders=["synthetic"]).cross_frame.equals(result.cross_frame)


def test_new_coder_passes_contract_checks(result):
    testing.check_coder("synthetic")
    assert np.isfinite(result.cross_frame).all(axis=None)
