"""Fit the parts of a model on each validation fold, then blend them and measure the blend."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from crossframe.modelling.data import ModelData
from crossframe.modelling.estimator import fit_estimator
from crossframe.modelling.linear import fit_linear
from crossframe.modelling.metrics import compute_calibration, compute_metrics
from crossframe.modelling.trees import fit_trees
from crossframe.prediction.ensemble import Ensemble, Part
from crossframe.prediction.predictors import Predictor
from crossframe.settings import ModelSettings, get_import_path
from crossframe.stats.families import get_family
from crossframe.utils.arrays import Floats
from crossframe.utils.parallel import limit_blas_threads, map_parallel

_REFITTED_VARIANT_COUNT = 2


@dataclass(frozen=True)
class FoldFit:
    """One fold's `predictors` and their `predictions` [target, test row], by part, and the trees' `round_count`."""

    predictors: dict[str, Predictor]
    predictions: dict[str, Floats]
    round_count: int


def fit_fold(data: ModelData, settings: ModelSettings, fold: int) -> FoldFit:
    train_mask, test_mask = data.train_masks[fold], data.test_masks[fold]
    predictors: dict[str, Predictor] = {}
    round_count = 0
    with limit_blas_threads():
        if callable(settings.model):
            predictors["estimator"] = fit_estimator(data, settings.model, train_mask)
        if settings.model in ("linear", "auto"):
            predictors["linear"] = fit_linear(data, train_mask)
        if settings.model in ("lightgbm", "auto"):
            predictors["lightgbm"], round_count = fit_trees(data, fold, train_mask, test_mask)
        x = data.x[test_mask]
        return FoldFit(predictors, {name: predictors[name].predict(x, data.kind) for name in predictors}, round_count)


def combine_folds(data: ModelData, settings: ModelSettings, fits: Sequence[FoldFit]) -> Ensemble:
    """Refit on all rows, except for trees whose folds together have already seen every row."""
    rows = np.concatenate([np.flatnonzero(mask) for mask in data.test_masks])
    outcome, weights = data.outcome[:, rows], data.weights[rows]
    predictions = {name: np.hstack([fit.predictions[name] for fit in fits]) for name in fits[0].predictors}
    part_weights = _choose_weights(data, outcome, weights, predictions)
    blend = np.sum([part_weights[name] * predictions[name] for name in predictions], axis=0)

    predictors: list[Predictor] = []
    parts = []

    def register_predictors(additions: Sequence[Predictor]) -> tuple[int, ...]:
        predictors.extend(additions)
        return tuple(range(len(predictors) - len(additions), len(predictors)))

    refitted = _refit_on_all_rows(data, settings, fits)
    for name in predictions:
        fold_indices = register_predictors([fit.predictors[name] for fit in fits])
        indices = register_predictors(refitted.get(name, [])) or fold_indices
        parts.append(Part(name, part_weights[name], indices, fold_indices))

    baseline = np.average(data.outcome, axis=1, weights=data.weights)
    name = get_import_path(settings.model) if callable(settings.model) else str(settings.model)
    candidates = {name: blend} | (predictions if len(predictions) > 1 else {})
    summary = {
        "name": name,
        "rows": len(data.x),
        "table_rows": data.table_rows,
        "folds": len(fits),
        "weights": part_weights,
        "metrics": {
            key: compute_metrics(data.kind, outcome, values, weights, baseline) for key, values in candidates.items()
        },
        "calibration": compute_calibration(data.kind, outcome, blend, weights),
    }
    return Ensemble(data.kind, data.columns, tuple(predictors), tuple(parts), data.validation_fold, baseline, summary)


def _refit_on_all_rows(
    data: ModelData, settings: ModelSettings, fits: Sequence[FoldFit]
) -> dict[str, Sequence[Predictor]]:
    all_rows, names = np.ones(len(data.x), bool), fits[0].predictors
    refitted: dict[str, Sequence[Predictor]] = {}
    if callable(settings.model):
        refitted["estimator"] = [fit_estimator(data, settings.model, all_rows)]
    if "linear" in names:
        refitted["linear"] = [fit_linear(data, all_rows)]
    if "lightgbm" in names and not data.is_partition:
        # A variant is refitted for as many rounds as it took in its own fold. The last folds have the most rows.
        refitted["lightgbm"] = map_parallel(
            lambda fold: fit_trees(data, fold, all_rows, fits[fold].round_count)[0],
            range(len(fits))[-_REFITTED_VARIANT_COUNT:],
        )
    return refitted


def _choose_weights(
    data: ModelData, outcome: Floats, weights: Floats, predictions: dict[str, Floats]
) -> dict[str, float]:
    """Return the weights of one or two parts that minimize the out-of-fold loss."""
    if len(predictions) == 1:
        return dict.fromkeys(predictions, 1.0)
    left, right = predictions.values()
    family = get_family(data.kind)
    result = optimize.minimize_scalar(
        lambda weight: weights @ family.compute_loss(outcome, weight * left + (1 - weight) * right),
        bounds=(0, 1),
        options={"xatol": 0.01},
    )
    weight = round(float(result.x), 2)
    return dict(zip(predictions, (weight, round(1 - weight, 2)), strict=True))
