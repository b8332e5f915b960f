"""Posterior intervals under a contaminated prior, in which any bucket may be an exception with a wide prior of its own.

A Gaussian prior that suits many null effects shrinks a rare large one almost to 0, with a narrow interval.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from crossframe.stats.families import Family
from crossframe.utils.arrays import Bools, Floats, safe_divide

_TAIL_PROBABILITY = 0.025
CRITICAL_Z = float(-special.ndtri(_TAIL_PROBABILITY))
_EM_ITERATIONS = 10


@dataclass(frozen=True)
class GaussianFit:
    """A factor's posterior `effect` and `variance` under a Gaussian prior. All fields have shape [target, bucket].

    `step` is the unpenalized Newton step from `effect`, and `step_variance` its sampling variance: 0 with no rows.
    """

    effect: Floats
    variance: Floats
    step: Floats
    step_variance: Floats


@dataclass(frozen=True)
class RobustInterval:
    """The posterior `mean` of each effect, and its 95% interval."""

    mean: Floats
    lower: Floats
    upper: Floats

    def compute_standard_error(self, estimate: Floats) -> Floats:
        """Return the smallest standard error whose symmetric interval around `estimate` contains this one."""
        return np.maximum(estimate - self.lower, self.upper - estimate) / CRITICAL_Z


def compute_robust_interval(family: Family, fit: GaussianFit, mean: Floats, dispersion: Floats) -> RobustInterval:
    """`mean` and `dispersion` are the outcome's, as [target, 1].

    An exception's prior variance is the residual variance for the identity link, and otherwise 1.
    """
    exception_variance = dispersion if family.is_linear else np.ones_like(mean)
    fitted = family.apply_inverse_link(family.apply_link(mean) + fit.effect)
    # Half an event of prior weight keeps the deviation of a bucket with no events finite.
    damped_step = fit.step / (1 + safe_divide(fit.step_variance, 2 * exception_variance))
    deviation = family.to_link_effects(damped_step * family.compute_mean_derivative(fitted), fitted, min_fraction=0.02)
    observed = family.apply_inverse_link(family.apply_link(fitted) + deviation)
    noise = fit.step_variance * safe_divide(
        family.compute_row_information(fitted), family.compute_row_information(observed)
    )
    probability = _estimate_exception_probability(deviation, noise + fit.variance, exception_variance, noise > 0)

    shrinkage = safe_divide(fit.variance + exception_variance, fit.variance + exception_variance + noise)
    means = np.stack([fit.effect, fit.effect + shrinkage * deviation])
    deviations = np.sqrt([fit.variance, np.maximum(shrinkage * noise, fit.variance)])
    weights = np.stack([1 - probability, probability])
    # Each bound is the furthest point beyond which one component alone has the tail probability.
    is_used = weights > 2 * _TAIL_PROBABILITY
    half_widths = -special.ndtri(_TAIL_PROBABILITY / np.maximum(weights, 2 * _TAIL_PROBABILITY)) * deviations
    return RobustInterval(
        (weights * means).sum(axis=0),
        np.where(is_used, means - half_widths, np.inf).min(axis=0),
        np.where(is_used, means + half_widths, -np.inf).max(axis=0),
    )


def _estimate_exception_probability(
    deviation: Floats, variance: Floats, exception_variance: Floats, has_rows: Bools
) -> Floats:
    """Fit each target's fraction of exceptions by expectation maximization, from a prior of one in the factor."""
    ratio = safe_divide(exception_variance, variance)
    log_odds = np.nan_to_num((safe_divide(deviation**2, variance) * ratio / (1 + ratio) - np.log1p(ratio)) / 2)
    probability, count = np.zeros_like(deviation), has_rows.sum(axis=-1, keepdims=True)
    for _ in range(_EM_ITERATIONS):
        fraction = (1 + probability.sum(axis=-1, keepdims=True)) / (count + 2)
        probability = special.expit(log_odds + special.logit(fraction)) * has_rows
    return probability
