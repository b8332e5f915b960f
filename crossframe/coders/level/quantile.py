"""The quantile coder: a level's outcome quantile minus the overall quantile, shrunk toward zero."""

import numpy as np

from crossframe.coders.base import (
    REGRESSION_KINDS,
    Coder,
    TrainingSetBatch,
    get_source_columns,
    list_level_bases,
    make_target_names,
)
from crossframe.plan.bases import BasisKey
from crossframe.plan.features import Feature, Lookup
from crossframe.stats.shrinkage import choose_smoothing_given_variance
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats, Ints, safe_divide, sum_by_group


def _fit_quantile(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    buckets = context.index.get_buckets(key)
    bucket_count = context.get_basis(key).size
    probabilities = context.settings.quantiles
    weights = context.row_stats.weight[0]
    columns = get_source_columns(context, key)
    masks = batch.get_masks(context)
    tables = np.zeros((len(context.table.outcome), len(probabilities), len(masks), bucket_count))
    for set_index, mask in enumerate(masks):
        training_rows = np.flatnonzero(mask.take(context.folds.fold) & (weights > 0))
        for target, y in enumerate(context.compute_net_outcome(mask) if len(training_rows) else ()):
            rows = training_rows[np.argsort(y[training_rows], kind="stable")]
            tables[target, :, set_index] = _compute_quantile_effects(
                context, y[rows], weights[rows] / weights[rows].mean(), buckets[rows], bucket_count
            )
    features = []
    for target, target_tables in enumerate(tables):
        for probability, table in zip(probabilities, target_tables, strict=True):
            name = make_target_names(context, f"{key.input}_quantile_{100 * probability:g}")[target]
            features.append(Feature(name, columns, "quantile", (Lookup(key, table),), target, per_fit=True))
    return features


def _compute_quantile_effects(
    context: CoderContext, y: Floats, weights: Floats, buckets: Ints, bucket_count: int
) -> list[Floats]:
    """Return the shrunk bucket effects for each quantile. `y` must be sorted in ascending order.

    Automatic smoothing is the empirical Bayes estimate for the sign of the overall quantile minus `y`.
    """
    order = np.argsort(buckets, kind="stable")
    bucket_weights = sum_by_group(weights[None], buckets, bucket_count)[0]
    row_counts = np.bincount(buckets, minlength=bucket_count)
    effects = []
    for probability in context.settings.quantiles:
        overall_quantile = _compute_weighted_quantiles(y, weights, np.array([len(y)]), probability)
        bucket_quantiles = _compute_weighted_quantiles(y[order], weights[order], row_counts, probability)
        smoothing: Floats | float | str = context.settings.smoothing
        if isinstance(smoothing, str):
            signs = np.sign(overall_quantile - y)
            signs -= np.average(signs, weights=weights)
            variance = np.array([[np.average(signs**2, weights=weights)]])
            sign_sums = sum_by_group((signs * weights)[None], buckets, bucket_count)[0]
            smoothing = choose_smoothing_given_variance(
                bucket_weights[None, None], sign_sums[None, None], variance, allow_zero_variance=False
            )[0][0]
        effects.append((bucket_quantiles - overall_quantile) * safe_divide(bucket_weights, bucket_weights + smoothing))
    return effects


def _compute_weighted_quantiles(y: Floats, weights: Floats, counts: Ints, probability: float) -> Floats:
    """Return the Hazen quantile of each segment of `y`. The segments have `counts` rows, each in ascending order.

    A value is positioned at the midpoint of its weight, so equal weights give the ordinary median.
    """
    cumulative_weights = np.append(0, np.cumsum(weights))
    midpoints = cumulative_weights[1:] - weights / 2
    ends = np.cumsum(counts)
    starts = ends - counts
    positions = cumulative_weights[starts] + probability * (cumulative_weights[ends] - cumulative_weights[starts])
    clipped = positions.clip(midpoints.take(starts, mode="clip"), midpoints.take(ends - 1, mode="clip"))
    return np.asarray(np.interp(clipped, midpoints, y), np.float64)


QUANTILE = Coder(
    "quantile",
    list_level_bases,
    _fit_quantile,
    default_for=(),
    optional_for=(*REGRESSION_KINDS, "count", "amount"),
    needs_rows=True,
    setting_names=("quantiles",),
)
