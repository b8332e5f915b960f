"""Ridge regression on a sparse design matrix, for bases in which a row belongs to several buckets."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from crossframe.coders.base import TrainingSetBatch, get_source_columns, make_target_names
from crossframe.plan.bases import AnyBasisKey
from crossframe.plan.features import Feature, Lookup
from crossframe.stats.ridge import fit_ridge_coefficients
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools, Floats, make_stride_slice, safe_divide, sum_by_group
from crossframe.utils.parallel import map_parallel

_MAX_ROWS, _MAX_PREQUENTIAL_ROWS = 200_000, 5_000
_NONZEROS_PER_ROW = 5  # Converts nonzeros to the equivalent row count for `map_parallel`.


@dataclass(frozen=True)
class RidgePrior:
    """The prior on the bucket effects, and a lower bound on the ridge penalty.

    `compute_scales` maps the design matrix's weighted column sums and the row count to each effect's relative prior
    standard deviation.
    """

    compute_scales: Callable[[Floats, int], Floats] = lambda column_sums, n_rows: np.ones(len(column_sums))
    min_smoothing: float = 0.1


def fit_ridge_features(
    coder_name: str, context: CoderContext, key: AnyBasisKey, batch: TrainingSetBatch, stem: str, prior: RidgePrior
) -> list[Feature]:
    """Return one feature per target, on the link scale."""
    if not len(context.table.outcome):
        return []
    equivalent_rows = sum(factor.nnz for factor in context.index.get_design_matrix(key).factors) // _NONZEROS_PER_ROW
    tables = np.stack(
        map_parallel(lambda mask: _fit_effects(context, key, mask, prior), batch.get_masks(context), equivalent_rows),
        axis=1,
    )
    return [
        Feature(name, get_source_columns(context, key), coder_name, (Lookup(key, table),), target, True)
        for target, (name, table) in enumerate(zip(make_target_names(context, stem), tables, strict=True))
    ]


def _fit_effects(context: CoderContext, key: AnyBasisKey, mask: Bools, prior: RidgePrior) -> Floats:
    """Return the effects [target, bucket] after one penalized Newton step from the intercept-only model."""
    weights = context.row_stats.weight[0]
    rows = np.flatnonzero(mask.take(context.folds.fold) & (weights > 0))
    max_rows = _MAX_PREQUENTIAL_ROWS if context.folds.training_sets.is_prequential_only(mask) else _MAX_ROWS
    rows = rows[make_stride_slice(len(rows), max_rows)]
    if not len(rows):
        return np.zeros((len(context.table.outcome), context.get_basis(key).size))
    weights = weights[rows] / weights[rows].mean()
    outcome = context.table.outcome[:, rows]
    mean = (outcome * weights).mean(axis=1, keepdims=True)
    outcome_scale = context.family.compute_outcome_scale(mean)
    score, information = context.family.compute_score_and_information(
        context.compute_net_outcome(mask)[:, rows] / outcome_scale, np.where(mean == 0, 1e-12, mean / outcome_scale)
    )
    working_residuals = safe_divide(score, information * (np.ptp(outcome, axis=1, keepdims=True) > 0))
    matrix_rows, matrix_row_indices = np.unique(context.index.get_buckets(key)[rows], return_inverse=True)
    design_matrix = context.index.get_design_matrix(key).take(matrix_rows)
    sums = sum_by_group(np.vstack([weights, working_residuals * weights]), matrix_row_indices, len(matrix_rows))
    scales = prior.compute_scales(design_matrix.sum_by_bucket(sums[0]), len(rows))

    def apply_gram_matrix(vectors: Floats) -> Floats:
        return design_matrix.sum_by_bucket(design_matrix.sum_by_row(vectors * scales) * sums[0]) * scales

    sum_of_squares = (working_residuals**2 * weights).sum(axis=1)
    cross_products = design_matrix.sum_by_bucket(sums[1:]) * scales
    return (
        fit_ridge_coefficients(apply_gram_matrix, cross_products, sum_of_squares, len(rows), prior.min_smoothing)
        * scales
    )
