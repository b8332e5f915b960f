"""The rows that a model is fitted on, and their validation folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crossframe.coders.registry import select_coders
from crossframe.errors import CrossframeError
from crossframe.plan.backends.arrays import assemble_features
from crossframe.plan.features import Feature
from crossframe.settings import Kind
from crossframe.splits.cross_validation import list_test_folds
from crossframe.stats.selection import SELECTION_ALPHA
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Bools, Floats, Ints

_MAX_FOLDS = 10
_MAX_VALUES = 100_000_000


@dataclass(frozen=True)
class ModelData:
    """Cross-frame rows `x` [row, feature], of `table_rows` in all, and their `outcome` [target, row].

    An outcome with an exposure is a rate, and `weights` include the exposure, which equals a log-link offset.
    `validation_fold` maps each of the design's folds to an index into `train_masks` and `test_masks` [fold, row].
    A column of `x` that the model must not use is 0.
    `directions` has the sign that `monotone` requires of each feature's effect, or 0. `is_joint` marks the features
    that already model the whole outcome, and `is_bounded` those that the plan clips.
    """

    kind: Kind
    columns: tuple[str, ...]
    x: Floats
    outcome: Floats
    weights: Floats
    train_masks: Bools
    test_masks: Bools
    validation_fold: Ints
    directions: Ints
    is_joint: Bools
    is_bounded: Bools
    table_rows: int
    seed: int

    @property
    def is_partition(self) -> bool:
        """Whether each fold trains on all other rows, unlike the folds of a time split."""
        return bool((self.train_masks != self.test_masks).all() and self.test_masks.any(axis=0).all())


def build_model_data(
    context: FitContext, features: Sequence[Feature], score_frame: pd.DataFrame, dtype: str, seed: int
) -> ModelData:
    """Use the rows in memory that have a weight, sampled down to `_MAX_VALUES` values."""
    table, folds = context.table, context.folds
    if not features:
        raise CrossframeError("There is no derived column to fit a model on. Check the dropped columns, or omit prune.")
    weights = np.ones(table.n_rows) if table.outcome_weights is None else table.outcome_weights
    rows = np.flatnonzero(weights > 0)
    if len(rows) > (max_rows := _MAX_VALUES // len(features)):
        rows = np.sort(np.random.default_rng(seed).choice(rows, max_rows, replace=False))
    directions = [_get_direction(context, feature) for feature in features]
    # From a code with no signal, a model can learn only its variation between folds, which leaks the outcome.
    has_signal = score_frame["recommended"] | (score_frame["naive_significance"] < SELECTION_ALPHA)
    signal_names = set(score_frame.loc[has_signal & ~score_frame["leaks"], "variable"])
    x = np.zeros((len(rows), len(features)))
    for index, feature in enumerate(features):  # By column, so that only the sampled rows are held.
        if directions[index] is None or (feature.per_fit and feature.name not in signal_names):
            continue
        x[:, index] = assemble_features([feature], context.index, context.oof_set_index, dtype, False).to_numpy()[
            rows, 0
        ]
    fold, train_fold_mask = folds.fold[rows], folds.train_fold_mask
    validation_fold = np.arange(folds.count)
    if folds.count > _MAX_FOLDS and (train_fold_mask != np.eye(folds.count, dtype=bool)).all():
        validation_fold, train_fold_mask = validation_fold % _MAX_FOLDS, ~np.eye(_MAX_FOLDS, dtype=bool)
        fold = validation_fold[fold]
    test_folds = list_test_folds(fold, train_fold_mask)[-_MAX_FOLDS:]
    return ModelData(
        context.spec.outcome.kind,
        tuple(feature.name for feature in features),
        x,
        table.outcome[:, rows] + np.array(context.spec.outcome_offsets)[:, None],
        weights[rows] / weights[rows].mean(),
        train_fold_mask[test_folds][:, fold],
        np.array(test_folds)[:, None] == fold,
        np.searchsorted(test_folds, validation_fold).clip(max=len(test_folds) - 1),
        np.array([direction or 0 for direction in directions]),
        np.array([feature.is_additive_model for feature in features]),
        np.array([feature.is_cross_fitted for feature in features]),
        context.summary.n_rows,
        seed,
    )


def _get_direction(context: FitContext, feature: Feature) -> int | None:
    """Return the sign of the feature's effect that keeps the model monotone: 0 for any, and None for no effect."""
    directions = [direction for name in feature.inputs if (direction := context.screen.get_monotone_direction(name))]
    if not directions:
        return 0
    coder = select_coders(context.settings, context.spec.outcome.kind)[feature.coder]
    slope_sign = 1 if feature.scaling is None else int(np.sign(feature.scaling[-1, 1]))
    if coder.keeps_name:
        return slope_sign * (1 if directions[0] == "increasing" else -1)
    if coder.signed and (coder.source_scope != "several"):
        return slope_sign
    return None if coder.reads_values else 0
