"""Marginal effects of each factor on the link scale, with their posterior intervals."""

from dataclasses import dataclass

import numpy as np

from crossframe.coders.level.curve import compute_smoothed_effects
from crossframe.coders.level.effects import LINK_IMPACT, FoldStats
from crossframe.report.effects.factors import Factor
from crossframe.report.effects.observed import compute_design_effect
from crossframe.stats.families import Family
from crossframe.stats.posterior import compute_marginal_variance
from crossframe.stats.robust_intervals import GaussianFit, RobustInterval, compute_robust_interval
from crossframe.stats.shrinkage import GroupStats
from crossframe.stats.smoothers import ShrinkageResult, shrink_effects
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, safe_divide

# The prior variance is itself estimated, so intervals use a prior that is wider by this many standard errors.
_PRIOR_TOLERANCE = 1.0


@dataclass(frozen=True)
class Estimate:
    """A factor's `effect` under a Gaussian prior, as [target, bucket], and its `interval` with exceptions allowed."""

    effect: Floats
    interval: RobustInterval
    design_effect: Floats | float = 1.0


def estimate_marginal_effects(context: FitContext, factor: Factor) -> Estimate:
    """Return the effects that the coders compute, with the posterior variance evaluated at those effects."""
    family, ordered = context.family, factor.kind == "ranges"
    squares = factor.totals.outcome.sum_of_squares.sum(axis=1)[:, None, None]
    stats = FoldStats(factor.sums, factor.totals.sums.sum_all_folds(), squares)
    if factor.kind == "levels":
        tables, smoothing = LINK_IMPACT.compute(stats, context, None)
    else:
        tables, smoothing = compute_smoothed_effects(stats, family, ordered)
    effect = tables[:, 0]
    smoothing = np.maximum(smoothing.reshape(-1, 1), family.min_smoothing)
    groups = GroupStats.from_sums(stats.bucket_sums, stats.total, effective=True)
    overall_mean = groups.mean[:, 0]
    fitted = family.apply_inverse_link(family.apply_link(overall_mean) + effect)
    bucket_df = safe_divide(groups.size, groups.size + smoothing)
    dispersion = _estimate_dispersion(family, stats, overall_mean if factor.kind == "tokens" else fitted, bucket_df)

    # If a wider prior is plausible, use its variance, and add the squared change in the effects.
    wide_prior_fit = shrink_conservatively(
        family, factor, groups.size, groups.residual_sum, dispersion * family.compute_variance(overall_mean)
    )
    wide_smoothing = np.minimum(wide_prior_fit.smoothing.reshape(-1, 1), smoothing)
    wide_effect = family.to_link_effects(wide_prior_fit.effects, groups.mean, min_fraction=0.02)[:, 0]
    prior_uncertainty = (wide_effect - effect) * (wide_smoothing < smoothing)

    # The Fisher information of one row, at its bucket's fitted mean and at the overall mean.
    row_information, overall_information = map(family.compute_row_information, (fitted, overall_mean))
    information = groups.size * row_information
    prior_precision = wide_smoothing * (overall_information if ordered else row_information)
    if factor.kind == "tokens":
        total_information = stats.total.counts[0] * overall_information[:, 0]
    else:
        total_information = information.sum(axis=1)
    per_target = zip(information, prior_precision, total_information, strict=True)
    variance = np.array([compute_marginal_variance(*arguments, ordered) for arguments in per_target])
    design_effect: Floats | float = 1.0
    if context.groups is not None and factor.incidence_matrix is None:
        residuals = (context.table.outcome - fitted[:, factor.row_codes]) * context.row_stats.weight
        design_effect = compute_design_effect(context.groups, factor.row_codes, residuals)
    dispersion = dispersion * design_effect
    observed = overall_mean + safe_divide(groups.residual_sum[:, 0], groups.size)
    step = safe_divide(observed - fitted, family.compute_mean_derivative(fitted))
    fit = GaussianFit(effect, variance * dispersion + prior_uncertainty**2, step, safe_divide(dispersion, information))
    return Estimate(effect, compute_robust_interval(family, fit, overall_mean, dispersion), design_effect)


def shrink_conservatively(
    family: Family, factor: Factor, size: Floats, residual_sum: Floats, residual_variance: Floats
) -> ShrinkageResult:
    ordered, shared = factor.kind == "ranges", family.shares_smoothing
    return shrink_effects(
        size,
        residual_sum,
        residual_variance,
        ordered=ordered,
        allow_zero_variance=False,
        shared=shared,
        tolerance=_PRIOR_TOLERANCE,
    )


def _estimate_dispersion(family: Family, stats: FoldStats, fitted: Floats, bucket_df: Floats) -> Floats:
    """Return the multiplier of the family's variance function for a row of average weight, with shape [target, 1]."""
    sums, row_count = stats.bucket_sums, stats.total.counts
    if family.dispersion is not None:
        return family.dispersion * (row_count / stats.total.weight if sums.has_exposure else np.ones((1, 1)))
    if fitted.shape[1] == 1:  # Token buckets overlap, so treat all rows as one bucket.
        sums, bucket_df = stats.total, np.ones((1, 1))
    explained_squares = (fitted * (2 * sums.outcome[:, 0] - fitted * sums.weight)).sum(axis=1, keepdims=True)
    expected_squares = (
        (sums.counts * family.compute_variance(fitted)).sum(axis=1, keepdims=True) * stats.total.weight / row_count
    )
    residual_df = np.maximum(row_count - bucket_df.sum(axis=1, keepdims=True), 1)
    return safe_divide(
        np.maximum(stats.squares[:, 0] - explained_squares, 0) * row_count, expected_squares * residual_df
    )
