"""Solve for one term of an additive model, given its bucket sizes and partial residuals.

A bucket's size is the sum of its rows' curvature (Fisher information). A solver may use approximate sizes: that slows
convergence slightly but does not change the fixed point. Solvers are therefore reused between sweeps, and an
eigendecomposition is shared by all training sets and targets.
"""

from dataclasses import dataclass, replace

import numpy as np

from crossframe.plan.bases import AnyBasisKey, BasisKey
from crossframe.stats.families import Family
from crossframe.stats.shrinkage import MarginalLikelihood
from crossframe.stats.smoothers import Smoother, build_bin_smoother
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats, safe_divide

_MAX_RELATIVE_SIZE_ERROR = 0.25
_MAX_SIZE_RATIO = 1.75  # The iteration stops converging when a true size is twice the assumed size.
# A half-normal prior on the variance of sparse effects. Without it, two rare events that share a level by chance
# produce an effect of several log-odds.
_VARIANCE_PENALTY = 6.0


@dataclass(frozen=True)
class TermEffect:
    """A fitted term: its `table` [target, bucket], and twice its log-likelihood ratio against zero effects."""

    table: Floats
    likelihood_ratio: float
    smoothing: Floats
    degrees_of_freedom: float


class TermSolver:
    """Empirical Bayes shrinkage of one term's effects, for the assumed `bucket_sizes` [target, bucket]."""

    def __init__(
        self, bucket_sizes: Floats, family: Family, smoother: Smoother | None = None, is_sparse: bool = False
    ) -> None:
        self.bucket_sizes = bucket_sizes
        self.smoother = smoother
        self.is_sparse = is_sparse
        self._likelihood_sizes = (smoother.eigenvalues if smoother else bucket_sizes).reshape(
            1 if family.shares_smoothing else len(bucket_sizes), -1
        )
        self._likelihood = MarginalLikelihood(self._likelihood_sizes)

    def is_valid_for(self, bucket_sizes: Floats) -> bool:
        return _are_sizes_close(bucket_sizes, self.bucket_sizes)

    def solve(self, residual_sum: Floats, residual_variance: Floats, allow_zero_variance: bool) -> TermEffect:
        """Select the smoothing by marginal likelihood, and shrink the partial `residual_sum` [target, bucket]."""
        smoother = self.smoother
        sums = smoother.to_eigenbasis(residual_sum) if smoother else residual_sum
        squares = (sums * sums / residual_variance).reshape(self._likelihood_sizes.shape)
        penalty = _VARIANCE_PENALTY * residual_variance.mean() ** 2 if self.is_sparse else 0
        smoothing, likelihood_ratios = self._likelihood.select_smoothing(squares, allow_zero_variance, penalty=penalty)
        smoothing = smoothing[:, None]
        inverse_precision = 1 / (self._likelihood_sizes + smoothing)
        degrees_of_freedom = float(np.vdot(self._likelihood_sizes, inverse_precision)) / len(likelihood_ratios)
        table = inverse_precision.reshape(sums.shape) * sums
        if smoother:
            table = smoother.from_eigenbasis(table)
        return TermEffect(table, sum(likelihood_ratios.tolist()), smoothing, degrees_of_freedom)


def make_solver(context: CoderContext, key: AnyBasisKey, bucket_sizes: Floats, residual_variance: Floats) -> TermSolver:
    """Return a solver for `key`. Bins reuse the reference smoother if its rescaled sizes approximate `bucket_sizes`."""
    if key.kind != "bins":
        is_sparse = has_sparse_events(context.family, bucket_sizes, residual_variance)
        return TermSolver(bucket_sizes, context.family, is_sparse=is_sparse)
    reference_sizes, reference = context.reference_smoothers.get_smoother(key)
    scale = safe_divide(bucket_sizes.sum(axis=1, keepdims=True), reference_sizes.sum())
    assumed_sizes = scale * reference_sizes
    if _are_sizes_close(bucket_sizes, assumed_sizes):
        return TermSolver(assumed_sizes, context.family, Smoother(scale * reference.eigenvalues, reference.basis))
    return TermSolver(bucket_sizes, context.family, build_bin_smoother(bucket_sizes))


def solve_substring_effect(
    context: CoderContext,
    key: BasisKey,
    level_sizes: Floats,
    residual_sum: Floats,
    previous_table: Floats,
    residual_variance: Floats,
    allow_zero_variance: bool,
) -> TermEffect:
    """Update the substring effects `previous_table` by one preconditioned gradient step.

    `level_sizes` and `residual_sum` have shape [target, level].
    """
    design_matrix = context.index.get_design_matrix(key)
    reference_sizes, reference = context.reference_smoothers.get_smoother(key)
    substring_counts = np.diff(design_matrix.factors[0].indptr)
    scale = safe_divide(level_sizes @ substring_counts, reference_sizes @ substring_counts)
    smoother = Smoother(scale[:, None] * reference.eigenvalues, reference.basis)
    is_sparse = has_sparse_events(context.family, smoother.eigenvalues, residual_variance)
    solver = TermSolver(level_sizes, context.family, smoother, is_sparse)
    partial_residual_sum = design_matrix.sum_by_bucket(residual_sum) + smoother.apply_gram_matrix(previous_table)
    effect = solver.solve(partial_residual_sum, residual_variance, allow_zero_variance)
    # The reference Gram matrix can be a poor approximation, so an exact line search sets the step length.
    step = effect.table - previous_table
    assumed_curvature = (smoother.apply_gram_matrix(step) * step).sum(axis=1)
    true_curvature = (design_matrix.sum_by_row(step) ** 2 * level_sizes).sum(axis=1)
    prior_curvature = effect.smoothing[:, 0] * (step * step).sum(axis=1)
    step_length = safe_divide(assumed_curvature + prior_curvature, true_curvature + prior_curvature)
    return replace(effect, table=previous_table + step * step_length[:, None])


def has_sparse_events(family: Family, bucket_sizes: Floats, residual_variance: Floats) -> bool:
    """Return whether most non-empty buckets expect less than one event, so that the normal approximation fails."""
    return not family.is_linear and bool(
        2 * np.count_nonzero(bucket_sizes > residual_variance) < np.count_nonzero(bucket_sizes)
    )


def _are_sizes_close(true_sizes: Floats, assumed_sizes: Floats) -> bool:
    return bool(
        (true_sizes <= _MAX_SIZE_RATIO * assumed_sizes).all()
        and np.abs(true_sizes - assumed_sizes).sum() <= _MAX_RELATIVE_SIZE_ERROR * assumed_sizes.sum()
    )
