"""Monotone constraints on the effects of numeric inputs, by isotonic regression."""

from dataclasses import replace

import numpy as np

from crossframe.coders.base import TrainingSetBatch
from crossframe.plan.bases import BasisKey
from crossframe.plan.features import Feature, Lookup
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats, safe_divide, sum_by_group


def fit_isotonic(table: Floats, bucket_weights: Floats, direction: str) -> Floats:
    """Return the weighted isotonic regression of each row of `table`, which has shape [row, bucket].

    The last bucket holds missing values and is left unchanged.
    """
    from scipy.optimize import isotonic_regression  # Slow to import, and rarely needed.

    constrained, increasing = table.copy(), direction == "increasing"
    for effects, weights in zip(constrained, np.broadcast_to(bucket_weights, table.shape), strict=True):
        effects[:-1] = isotonic_regression(effects[:-1], weights=weights[:-1] + 1e-9, increasing=increasing).x
    return constrained


def apply_monotone_constraint(context: CoderContext, feature: Feature, batch: TrainingSetBatch) -> Feature:
    """Constrain `feature`, from any coder, if it is a supervised lookup on an input with a monotone direction.

    A lookup on levels becomes a lookup on knots, so that the constraint also covers unseen values.
    """
    match feature.terms:
        case (Lookup(BasisKey("levels" | "knots" | "fine" as kind, name) as key, table),) if feature.target is not None:
            direction = context.screen.get_monotone_direction(name)
        case _:
            return feature
    if direction is None:
        return feature
    constrained_key = BasisKey("knots", name) if kind == "levels" else key
    buckets = context.index.get_buckets(key if kind == "fine" else BasisKey("bins", name)).astype(np.intp)
    row_weights = context.row_stats.weight * batch.get_masks(context)[:, context.folds.fold]
    bucket_count = context.get_basis(constrained_key).size
    bucket_weights = sum_by_group(row_weights, buckets, bucket_count)
    if kind == "levels":
        effect_sums = sum_by_group(row_weights * table[:, context.index.get_buckets(key)], buckets, bucket_count)
        table = safe_divide(effect_sums, bucket_weights)
    return replace(
        feature,
        terms=(Lookup(constrained_key, fit_isotonic(table, bucket_weights, direction)),),
        leave_one_out_values=None,
        unseen_lookup=None,
    )
