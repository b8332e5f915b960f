"""The built-in models and the user's estimator, for each outcome kind and through each interface."""

import json
import pickle
import re
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from databases import DIALECTS, run_plan_in_database
from helpers import make_order_table, make_policies_table
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import PoissonRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crossframe as cf

ORDERS = make_order_table(4).drop(columns="date")
KINDS = ("numeric", "binary", "multiclass", "multioutput", "count", "amount", "survival")


def make_case(kind):
    """Return the training rows, 400 new rows and the settings."""
    if kind in ("count", "amount", "survival"):
        table = make_policies_table(kind, 1600)[0]
        settings = {"kind": kind, "duration" if kind == "survival" else "exposure": "years"}
    else:
        y = ORDERS["y"]
        classes = {"binary": np.where(y > 0, "yes", "no"), "multiclass": np.select([y < -1, y < 1], [10, 2], 9)}
        table = ORDERS.assign(y=classes.get(kind, y), **{"z": -2 * y} if kind == "multioutput" else {})
        settings = {"outcome": ["y", "z"]} if kind == "multioutput" else {"kind": kind}
    return table[:1200], table[1200:], {"outcome": "y"} | settings


@cache
def design_case(kind, model):
    train, _, settings = make_case(kind)
    return cf.design(train, model=model, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_model_has_skill_and_interfaces_agree(kind, tmp_path):
    result, new = design_case(kind, "auto"), make_case(kind)[1]
    predictions = result.predict(new)
    assert predictions.index.equals(new.index)
    assert (result.model.metrics["skill"] > 0.05).all()
    assert result.model.metrics["skill"].idxmax() == "auto" or np.ptp(result.model.metrics["skill"].nlargest(2)) < 1e-3
    records = pd.DataFrame(map(result.predict_record, new[:20].to_dict("records")), new.index[:20])
    pd.testing.assert_frame_equal(records, predictions[:20], rtol=1e-9)
    result.model.save(tmp_path / "model")
    for model in (cf.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(result.model))):
        pd.testing.assert_frame_equal(model.predict(new), predictions)
    assert result.predict(pl.from_pandas(new)).to_numpy() == pytest.approx(predictions.to_numpy())
    assert result.predict(pa.Table.from_pandas(new)[:0]).column_names == list(predictions)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("kind", ["multioutput", "binary", "multiclass", "count"])
def test_linear_model_in_sql_matches_frame(kind, dialect, tmp_path):
    model, new = design_case(kind, "linear").model, make_case(kind)[1][:50].reset_index(drop=True)
    actual = run_plan_in_database(dialect, model, pa.Table.from_pandas(new), tmp_path)
    pd.testing.assert_frame_equal(actual, model.predict(new), rtol=1e-9, check_column_type=False)


def test_blend_has_no_sql():
    with pytest.raises(cf.CrossframeError, match="model='linear'"):
        design_case("numeric", "auto").model.to_sql("orders")


def test_probabilities_are_in_sorted_order_and_calibrated():
    train, new, _ = make_case("multiclass")
    probabilities = design_case("multiclass", "auto").predict(new)
    assert list(probabilities) == ["probability_2", "probability_9", "probability_10"]
    assert probabilities.sum(axis=1).to_numpy() == pytest.approx(1)
    assert probabilities.mean().to_numpy() == pytest.approx(
        new["y"].value_counts(normalize=True).sort_index(), abs=0.06
    )
    train, new, _ = make_case("binary")
    reversed_classes = cf.design(train, "y", positive_class="no", model="linear").predict(new)
    pd.testing.assert_frame_equal(reversed_classes, design_case("binary", "linear").predict(new), atol=0.15)


def make_poisson_pipeline():
    return make_pipeline(StandardScaler(), PoissonRegressor(alpha=0.01))


@pytest.mark.parametrize("model", ["linear", "lightgbm", make_poisson_pipeline])
def test_exposure_is_an_offset(model):
    new = make_case("count")[1]
    result = design_case("count", model)
    totals, rates = (result.predict(frame)["prediction"] for frame in (new, new.drop(columns="years")))
    assert totals.to_numpy() == pytest.approx(rates * new["years"])
    assert totals.sum() == pytest.approx(new["y"].sum(), rel=0.15)
    with pytest.raises(cf.CrossframeError, match="exposure 'years' is negative or missing"):
        result.predict(new.assign(years=np.nan))


@pytest.mark.parametrize("model", ["linear", "lightgbm"])
def test_weights_apply_and_kept_columns_do_not(model):
    is_heavy = ORDERS.index % 2 == 0
    table = ORDERS.assign(y=ORDERS["y"] + 10 * is_heavy, w=np.where(is_heavy, 9, 1))
    result = cf.design(table.assign(copy=table["y"])[:1200], "y", weights="w", keep=["copy", "y"], model=model)
    assert result.predict(ORDERS[1200:])["prediction"].mean() == pytest.approx(ORDERS["y"].mean() + 9, abs=0.4)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_skill_is_independent_of_outcome_unit(scale):
    metrics = cf.design(ORDERS[:1200].assign(y=(ORDERS["y"] + 1000) * scale), "y", model="auto").model.metrics
    assert metrics["skill"].to_numpy() == pytest.approx(design_case("numeric", "auto").model.metrics["skill"], abs=0.02)


def test_noise_has_no_validated_skill():
    table = ORDERS.assign(y=np.random.default_rng(0).normal(size=len(ORDERS)))
    assert cf.design(table, "y", model="auto").model.metrics["skill"].max() < 0.015


def test_model_obeys_monotone():
    table = ORDERS.assign(y=ORDERS["y"] + 2 * np.sin(ORDERS["price"] / 5))
    result = cf.design(table, "y", monotone={"price": "increasing"}, model="auto")
    grid = table.iloc[[0] * 100].assign(price=np.linspace(0, 90, 100))
    steps = np.diff(result.predict(grid)["prediction"])
    assert steps.min() > -1e-9 < 0.5 < steps.sum()


@pytest.mark.parametrize("settings", [{"split": "time"}, {"folds": 25}])
def test_other_splits_are_validated_on_at_most_ten_folds(settings):
    table = make_order_table(5)
    result = cf.design(table[:1600], "y", time="date", model="auto", **settings)
    errors = result.predict(table[1600:])["prediction"] - table["y"][1600:]
    assert result.model.ensemble.summary["folds"] <= 10
    assert 1 - errors.var() / table["y"].var() == pytest.approx(result.model.metrics["skill"].iloc[0], abs=0.1)


def test_estimator_is_saved_without_pickle(tmp_path):
    train, new, _ = make_case("multiclass")
    result = cf.design(train, "y", kind="multiclass", model=lambda: HistGradientBoostingClassifier(max_iter=5))
    result.model.save(tmp_path / "model")
    assert {file.suffix for file in (tmp_path / "model").rglob("*.*")} == {".json", ".skops"}
    pd.testing.assert_frame_equal(cf.load_model(tmp_path / "model").predict(new), result.predict(new))


class MeanRegressor(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        self.mean_ = y.mean()
        return self

    def predict(self, x):
        return np.full(len(x), self.mean_)


def test_estimator_of_other_package_must_be_trusted(monkeypatch):
    with pytest.raises(cf.CrossframeError, match="CROSSFRAME_TRUSTED_TYPES=") as raised:
        cf.design(ORDERS, "y", coders=["clean"], model=MeanRegressor)
    monkeypatch.setenv("CROSSFRAME_TRUSTED_TYPES", re.search(r"TYPES=(\S+)", str(raised.value))[1])
    assert cf.design(ORDERS, "y", coders=["clean"], model=MeanRegressor).model.metrics["skill"].iloc[0] < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "ligthgbm"}, "'auto', 'linear' or 'lightgbm'"),
        ({"model": "builtins:dict"}, "must return an estimator with fit and predict"),
        ({"model": KNeighborsRegressor, "weights": "price"}, "takes no sample_weight"),
        ({"model": PoissonRegressor}, "cannot be fitted"),
        ({"model": "linear", "outcome": None}, "model needs an outcome"),
        ({}, "has no model"),
    ],
)
def test_invalid_model_raises(settings, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.design(ORDERS, **{"outcome": "y", "coders": ["clean"]} | settings).predict(ORDERS[:5])


def test_damaged_or_mismatched_files_are_refused(tmp_path):
    design_case("numeric", "auto").model.save(tmp_path / "model")
    design_case("count", "linear").plan.save(tmp_path / "model/plan.json")
    with pytest.raises(cf.CrossframeError, match="fitted on another plan"):
        cf.load_model(tmp_path / "model")
    (tmp_path / "model/model/1.lightgbm.txt").write_text("tree")
    with pytest.raises(cf.CrossframeError, match="checksum"):
        cf.load_model(tmp_path / "model")


def test_report_shows_metrics_and_calibration(tmp_path):
    result = design_case("binary", "auto")
    result.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f">{result.model.metrics.loc['auto', 'auc']:.4g}<" in page
    assert page.count("<circle") == len(result.model.calibration) == 10
    calibration = result.model.calibration
    assert ((calibration["predicted"] - calibration["observed"]).abs() < 4 * calibration["standard_error"] + 0.03).all()
    assert json.dumps(result.model.ensemble.summary, allow_nan=False)
