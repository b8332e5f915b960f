"""Each factor's effects with the other inputs held fixed, on the link scale, with their posterior intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple

import numpy as np

from crossframe.coders.additive.model import AdditiveModel
from crossframe.coders.additive.term_search import MAX_MAIN_EFFECTS
from crossframe.report.effects.estimates import Estimate, shrink_conservatively
from crossframe.report.effects.factors import Factor
from crossframe.report.effects.observed import compute_design_effect
from crossframe.stats.families import Family
from crossframe.stats.posterior import FactorPrior, compute_marginal_variance, estimate_crossed_effects
from crossframe.stats.robust_intervals import GaussianFit, RobustInterval, compute_robust_interval
from crossframe.stats.smoothers import ShrinkageResult
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, safe_divide, sum_by_group
from crossframe.utils.parallel import map_parallel

_MAX_ROWS, _MIN_ROWS = 200_000, 10_000
_MAX_VALUES = 4_000_000  # Rows times factors times targets.
_MAX_DRAWN_VALUES = 20_000_000
_MAX_DRAWS, _MIN_DRAWS = 100, 8
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 10, 0.02


def estimate_adjusted_effects(
    context: FitContext, factors: Sequence[Factor], originals: Mapping[str, str]
) -> list[Estimate]:
    """Return each factor's effects with the others held fixed. `originals` maps duplicate columns to what they repeat.

    A column cannot vary while its duplicate is held fixed, so the duplicate is left out, and copies its estimates.
    """

    def get_identity(factor: Factor, column: str | None) -> tuple[str | None, str | None] | None:
        return (column, context.inputs[factor.key.inputs[0]].part) if factor.source and factor.key else None

    indices = {get_identity(factor, factor.source): index for index, factor in enumerate(factors)}
    source_indices = [
        indices.get(get_identity(factor, originals[factor.source]), index)
        if factor.source and factor.key and factor.source in originals
        else index
        for index, factor in enumerate(factors)
    ]
    fitted_indices = sorted(set(source_indices))
    fitted = _fit_adjusted_effects(context, [factors[index] for index in fitted_indices])
    estimates = dict(zip(fitted_indices, fitted, strict=True))
    return [
        estimates[index] if index == source else _copy_estimate(estimates[source], factors[source], factors[index])
        for index, source in enumerate(source_indices)
    ]


def _copy_estimate(estimate: Estimate, original: Factor, duplicate: Factor) -> Estimate:
    """Average `estimate` over the rows of each bucket of `duplicate`."""
    row_counts = np.bincount(duplicate.row_codes, minlength=duplicate.bucket_count)
    effect, *interval = (
        safe_divide(duplicate.sum_by_bucket(values[:, original.row_codes], slice(None)), row_counts)
        for values in (estimate.effect, *astuple(estimate.interval))
    )
    return Estimate(effect, RobustInterval(*interval))


def _fit_adjusted_effects(context: FitContext, factors: Sequence[Factor]) -> list[Estimate]:
    """Fit the strongest inputs jointly as crossed random effects, and each other factor to the backfit residuals."""
    target_count, family = len(context.table.outcome), context.family
    # By factor: the effects and the three fields of their intervals, which stay NaN for a class with no rows.
    results = [np.full((4, target_count, factor.bucket_count), np.nan) for factor in factors]
    if context.row_stats.counts.any():
        input_count = min(sum(bool(factor.source and factor.key) for factor in factors), MAX_MAIN_EFFECTS)
        max_rows = np.clip(_MAX_VALUES // (target_count * input_count + 1), _MIN_ROWS, _MAX_ROWS)
        model = AdditiveModel(context, context.folds.training_sets.masks[-1], int(max_rows), net_of_period=False)
        fits = _fit_factors(model, factors)
        totals = context.row_totals.sums.sum_all_folds()
        mean = safe_divide(totals.outcome[model.present_targets, 0], totals.weight)
        dispersion = model.estimate_residual_variance()
        for result, factor, fit in zip(results, factors, fits, strict=True):
            if context.groups is not None and factor.incidence_matrix is None:
                groups, row_codes = context.groups[model.rows], factor.row_codes[model.rows]
                inflation = compute_design_effect(groups, row_codes, model.residual)
                fit = GaussianFit(fit.effect, fit.variance * inflation, fit.step, fit.step_variance * inflation)
            interval = compute_robust_interval(family, fit, mean, dispersion)
            result[:, model.present_targets] = fit.effect, *astuple(interval)
    return [Estimate(effect, RobustInterval(*interval)) for effect, *interval in results]


def _fit_factors(model: AdditiveModel, factors: Sequence[Factor]) -> list[GaussianFit]:
    """Backfit `model`, and return each factor's fit for its present targets."""
    keys = {index: factor.key for index, factor in enumerate(factors) if factor.source and factor.key}
    marginal_fits = {index: _fit_partial_residuals(model, factors[index])[1] for index in keys}
    joint_indices = sorted(keys, key=lambda index: -marginal_fits[index].likelihood_ratio[0])[:MAX_MAIN_EFFECTS]
    model.backfit_terms([keys[index] for index in joint_indices], 3)
    residual_variance = model.estimate_residual_variance()
    fits: list[GaussianFit] = []
    smoothings: dict[int, Floats] = {}
    for index, factor in enumerate(factors):
        if index not in joint_indices:
            fits.append(_fit_residual_factor(model, factor))
            continue
        information, shrunk = _fit_partial_residuals(model, factor)
        # A correlated input that was fitted earlier may have absorbed the effect, so use the wider prior.
        smoothing = np.minimum(shrunk.smoothing.reshape(-1, 1), marginal_fits[index].smoothing.reshape(-1, 1))
        smoothings[index] = np.broadcast_to(smoothing, residual_variance.shape)
        effect, variance, step = np.empty((3, *information.shape))  # `fit_jointly` fills these.
        fits.append(GaussianFit(effect, variance, step, safe_divide(residual_variance, information)))
    buckets = {keys[index]: factors[index].row_codes[model.rows] for index in joint_indices}
    values_per_draw = model.residual.size * len(joint_indices) + 1
    draw_count = int(np.clip(_MAX_DRAWN_VALUES // values_per_draw, _MIN_DRAWS, _MAX_DRAWS))

    def fit_jointly(target: int) -> None:
        """Fill `fits` for the model's `target`, which is an index into its present targets."""
        priors = [
            FactorPrior(
                buckets[keys[index]],
                factors[index].bucket_count,
                smoothings[index][target, 0],
                factors[index].kind == "ranges",
            )
            for index in joint_indices
        ]
        curvature = model.curvature[target]
        linear_predictor = sum(effect.table[target].take(buckets[key]) for key, effect in model.effects.items())
        score = model.residual[target] + curvature * linear_predictor
        posteriors = estimate_crossed_effects(priors, curvature, score, residual_variance[target, 0], draw_count)
        row_effects = (effect.take(prior.buckets) for prior, (effect, _) in zip(priors, posteriors, strict=True))
        residual = score - curvature * (sum(row_effects) + safe_divide(score.sum(), curvature.sum()))
        outcome_index = int(np.flatnonzero(model.present_targets)[target])
        for index, prior, (effect, variance) in zip(joint_indices, priors, posteriors, strict=True):
            fits[index].effect[target] = _center_effects(model.family, factors[index], outcome_index, effect)
            fits[index].variance[target] = variance
            fits[index].step[target] = safe_divide(
                *sum_by_group(np.stack([residual, curvature]), prior.buckets, prior.bucket_count)
            )

    map_parallel(fit_jointly, range(len(model.residual) if joint_indices else 0), model.residual.size)
    return fits


def _fit_residual_factor(model: AdditiveModel, factor: Factor) -> GaussianFit:
    """Fit a factor that `model` lacks, with the model's predictions as an offset.

    Newton's method works on one pseudo-row per bucket, with the bucket's outcome, prediction and information.
    """
    family, residual_variance = model.family, model.estimate_residual_variance()
    information, score = (factor.sum_by_bucket(values, model.rows) for values in (model.curvature, model.residual))
    size, mean = information, np.ones_like(information)
    if not (family.is_linear or family.is_multiplicative):
        size, outcome = np.split(factor.sum_by_bucket(model.get_weighted_outcome(), model.rows), [1])
        mean = family.apply_inverse_link(family.apply_link(safe_divide(outcome - score, size)))
    attenuation = safe_divide(information, size * family.compute_mean_derivative(mean))
    initial_score, effect = score, np.zeros_like(score)
    for _ in range(_MAX_NEWTON_STEPS):
        sums = score + information * effect
        shrunk = shrink_conservatively(family, factor, information[:, None], sums[:, None], residual_variance)
        step = (shrunk.effects[:, 0] - effect).clip(-family.max_step, family.max_step)
        effect, score = effect + step, score - information * step
        if family.is_linear or np.abs(step).max(initial=0) < _NEWTON_TOLERANCE:
            break
        fitted = family.apply_inverse_link(family.apply_link(mean) + attenuation * effect)
        information = size * attenuation * family.compute_mean_derivative(fitted)
        score = initial_score - size * (fitted - mean)
    smoothing = np.broadcast_to(shrunk.smoothing.reshape(-1, 1), residual_variance.shape)
    per_target = zip(information, smoothing, model.curvature.sum(axis=1), strict=True)
    variance = np.array([compute_marginal_variance(*item, factor.kind == "ranges") for item in per_target])
    return GaussianFit(
        effect,
        variance * residual_variance,
        safe_divide(score, information),
        safe_divide(residual_variance, information),
    )


def _fit_partial_residuals(model: AdditiveModel, factor: Factor) -> tuple[Floats, ShrinkageResult]:
    """Return each bucket's Fisher information, and the factor's effects fitted to its partial residuals."""
    information, sums = (factor.sum_by_bucket(values, model.rows) for values in (model.curvature, model.residual))
    if factor.key in model.effects:
        sums += information * model.effects[factor.key].table
    return (
        information,
        shrink_conservatively(
            model.family, factor, information[:, None], sums[:, None], model.estimate_residual_variance()
        ),
    )


def _center_effects(family: Family, factor: Factor, target: int, effect: Floats) -> Floats:
    """Shift `effect` by Newton's method until the mean fitted value is the outcome mean, as for marginal effects."""
    weight = factor.sums.weight[0]
    mean = factor.sums.outcome[target].sum(axis=1) / weight.sum()
    for _ in range(8):
        fitted = family.apply_inverse_link(family.apply_link(mean) + effect)
        effect = effect + family.clip_step(
            safe_divide(weight @ (mean - fitted), weight @ family.compute_mean_derivative(fitted))
        )
    return effect
