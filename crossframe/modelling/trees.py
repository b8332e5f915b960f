"""Fit LightGBM models. The folds take turns among a few variants, and their average is the final model."""

from typing import Any

import numpy as np

from crossframe.errors import CrossframeError
from crossframe.modelling.data import ModelData
from crossframe.prediction.predictors import TreePredictor
from crossframe.stats.families import get_family
from crossframe.utils.arrays import Bools, Floats

_MAX_ROUNDS = 500
_EARLY_STOPPING_ROUNDS = 15
_PARAMETERS = {
    "learning_rate": 0.08,
    "num_leaves": 31,
    "feature_fraction": 0.5,
    "lambda_l2": 5,
    "max_bin": 127,
    "bin_construct_sample_cnt": 8_000,  # Binning all rows can take as long as boosting.
    "tweedie_variance_power": 1.5,
    "force_col_wise": True,
    "deterministic": True,
    "num_threads": 1,  # The folds run in parallel.
    "verbosity": -1,
}
_OBJECTIVES = {
    "binary": "binary",
    "multiclass": "multiclass",
    "count": "poisson",
    "survival": "poisson",
    "amount": "tweedie",
}


_EXTRA_TREES = {"extra_trees": True, "feature_fraction": 0.3}
_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    _EXTRA_TREES,
    {"num_leaves": 8, "feature_fraction": 0.3, "lambda_l2": 20},
    {},
    _EXTRA_TREES | {"num_leaves": 63},
)


def fit_trees(data: ModelData, variant: int, train_mask: Bools, stopping: Bools | int) -> tuple[TreePredictor, int]:
    """Return the trees and their round count. `stopping` is a mask of rows to stop early on, or that count."""
    import lightgbm  # Slow to import.

    family, weights = get_family(data.kind), data.weights[train_mask]
    means = np.average(data.outcome[:, train_mask], axis=1, weights=weights)
    # LightGBM's labels are float32 and its penalty is absolute, so the outcome's origin and unit are removed.
    labels, intercepts, scales = data.outcome, np.zeros(len(means)), np.ones(len(means))
    if family.is_linear:
        intercepts, deviations = means, data.outcome[:, train_mask].std(axis=1)
        scales = np.where(deviations > 0, deviations, 1)
        labels = (labels - means[:, None]) / scales[:, None]
    elif family.is_multiplicative and means.all():
        labels, intercepts = labels / means[:, None], np.log(means)
    parameters = _PARAMETERS | _VARIANTS[variant % len(_VARIANTS)]
    parameters |= {"objective": _OBJECTIVES.get(data.kind, "l2"), "seed": (data.seed + variant) % 2**31}
    if data.directions.any():
        parameters["monotone_constraints"] = data.directions.tolist()
    if data.kind == "multiclass":
        parameters["num_class"], labels = len(labels), labels.argmax(axis=0)[None].astype(np.float64)

    def fit_booster(label: Floats) -> Any:
        def build_dataset(mask: Bools, reference: Any = None) -> Any:
            return lightgbm.Dataset(data.x[mask], label[mask], reference, data.weights[mask], params=parameters)

        train_set = build_dataset(train_mask)
        if isinstance(stopping, int):
            return lightgbm.train(parameters, train_set, stopping)
        callbacks: Any = [lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)]
        valid_sets = [build_dataset(stopping, train_set)]
        return lightgbm.train(parameters, train_set, _MAX_ROUNDS, valid_sets, callbacks=callbacks)

    try:
        boosters = list(map(fit_booster, labels))
    except lightgbm.basic.LightGBMError as error:
        raise CrossframeError(f"LightGBM cannot fit a fold ({error}). Add rows, or set model='linear'.") from None
    round_count = max(booster.current_iteration() for booster in boosters)
    return TreePredictor(tuple(booster.model_to_string() for booster in boosters), intercepts, scales), round_count
