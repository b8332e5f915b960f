"""Outcome distributions: the link function, variance function and loss of each outcome kind."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, assert_never

import numpy as np
from scipy import special

from crossframe.settings import Kind
from crossframe.stats.regression import fit_least_squares, fit_newton_raphson
from crossframe.utils.arrays import Floats, safe_divide


class Family(ABC):
    """An outcome distribution, as used by coders, scaling and the gate. Targets are modelled independently."""

    is_linear: ClassVar[bool] = False
    """Whether the link is the identity and the variance constant, so that a fit needs no reweighting."""
    dispersion: ClassVar[float | None] = None
    """The factor on the variance function, or None if it must be estimated."""
    max_step: ClassVar[float] = math.inf
    """The largest change of an effect in one Newton step."""
    min_smoothing: ClassVar[float] = 0.0
    """The prior weight that keeps every level's effect finite."""
    prediction_bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    """The interval to which a linear model's predictions are clipped."""
    is_multiplicative: ClassVar[bool] = False
    """Whether effects multiply the mean, so that encodings are on the log scale."""
    shares_smoothing: ClassVar[bool] = True
    """Whether the targets are classes of one outcome, and so share one smoothing parameter."""

    @abstractmethod
    def apply_link(self, mean: Floats) -> Floats: ...

    @abstractmethod
    def apply_inverse_link(self, linear_predictor: Floats) -> Floats: ...

    @abstractmethod
    def compute_variance(self, mean: Floats) -> Floats: ...

    @abstractmethod
    def to_link_effects(self, effects: Floats, mean: Floats, min_fraction: float = 1e-12) -> Floats:
        """Convert `effects` on `mean` to the link scale, keeping at least `min_fraction` of the distance to a bound."""

    def compute_mean_derivative(self, mean: Floats) -> Floats:
        """Return the derivative of the mean with respect to the linear predictor."""
        return self.compute_variance(mean)

    def compute_row_information(self, mean: Floats) -> Floats:
        """Return the Fisher information of one row for its linear predictor."""
        return safe_divide(self.compute_mean_derivative(mean) ** 2, self.compute_variance(mean))

    def compute_outcome_scale(self, mean: Floats) -> Floats | float:
        """Return the divisor of the outcome that gives each row a Fisher information of about 1."""
        return 1.0

    def compute_score_and_information(self, y: Floats, mean: Floats) -> tuple[Floats, Floats]:
        """Return each row's score and Fisher information for its linear predictor."""
        return y - mean, self.compute_variance(mean)

    def compute_link_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        """Return each row's negative log-likelihood, up to a constant. Its derivative is minus the score."""
        return (y - linear_predictor) ** 2 / 2

    def from_exponential(self, exponential: Floats) -> Floats:
        """Return the mean given exp(linear predictor), which callers update by multiplication to avoid `exp`."""
        return exponential

    def clip_step(self, step: Floats) -> Floats:
        """Shorten a Newton step that could overshoot."""
        return np.clip(step, -self.max_step, self.max_step)

    def fit_regression(self, design: Floats, y: Floats, weights: Floats, ridge: float = 1e-6) -> Floats:
        """Return the coefficients of `design` [term, row], whose first term is constant.

        The `ridge`, in rows, keeps the slopes finite where the outcome is separated.
        """
        mean = np.asarray(np.average(y, weights=weights))
        scale = np.asarray(self.compute_outcome_scale(mean))
        y, intercept = y / scale, float(self.apply_link(mean / scale))
        coefficients = fit_newton_raphson(
            design,
            weights,
            intercept,
            lambda linear_predictor: self.compute_score_and_information(y, self.apply_inverse_link(linear_predictor)),
            ridge * weights.mean(),
        )
        coefficients[0] += np.log(scale)
        return coefficients

    def recalibrate_mean(self, outcome: Floats, predicted: Floats, compute_mean: Callable[[Floats], Floats]) -> Floats:
        """Adjust `predicted` so that its mean, by `compute_mean`, equals that of `outcome`."""
        return predicted + compute_mean(outcome - predicted)

    def compute_informative_fraction(self, outcome: Floats, mean: Floats) -> float:
        """Return the effective fraction of informative rows, which is small for rare events."""
        return min(4 * float(self.compute_variance(mean).sum()), 1)

    def fit_slope(self, centred: Floats, y: Floats, normalized_weights: Floats) -> float:
        """Return the link-scale slope of `y` on the column `centred`. `normalized_weights` sum to 1."""
        return float(self.fit_regression(np.stack([np.ones(len(y)), centred]), y, normalized_weights)[1])

    def compute_loss(self, outcome: Floats, predicted: Floats) -> Floats:
        """Each row's loss over the targets: squared error, which for classes is the Brier score."""
        loss: Floats = ((outcome - predicted) ** 2).sum(axis=0)
        return loss


class Gaussian(Family):
    is_linear = True

    def apply_link(self, mean: Floats) -> Floats:
        return mean

    def apply_inverse_link(self, linear_predictor: Floats) -> Floats:
        return linear_predictor

    def compute_variance(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def to_link_effects(self, effects: Floats, mean: Floats, min_fraction: float = 1e-12) -> Floats:
        return effects

    def fit_regression(self, design: Floats, y: Floats, weights: Floats, ridge: float = 1e-6) -> Floats:
        return fit_least_squares(design, y, weights)

    def fit_slope(self, centred: Floats, y: Floats, normalized_weights: Floats) -> float:
        return float(
            (normalized_weights * centred * (y - (normalized_weights * y).sum())).sum()
            / (normalized_weights * centred * centred).sum()
        )


class Binomial(Family):
    dispersion = 1.0
    max_step = 2.0  # From a low base rate, a Newton step can overshoot badly.
    min_smoothing = 1e-5
    prediction_bounds = (0.0, 1.0)

    def apply_link(self, mean: Floats) -> Floats:
        return np.asarray(special.logit(np.clip(mean, 1e-9, 1 - 1e-9)), np.float64)

    def apply_inverse_link(self, linear_predictor: Floats) -> Floats:
        rate: Floats = 1 / (1 + np.exp(-linear_predictor.clip(-30, 30)))
        return rate

    def compute_link_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        loss: Floats = np.logaddexp(0, linear_predictor) - y * linear_predictor
        return loss

    def from_exponential(self, exponential: Floats) -> Floats:
        return exponential / (1 + exponential)

    def compute_variance(self, mean: Floats) -> Floats:
        return mean * (1 - mean)

    def to_link_effects(self, effects: Floats, mean: Floats, min_fraction: float = 1e-12) -> Floats:
        success_ratio, failure_ratio = effects * safe_divide(1, mean), effects * safe_divide(-1, 1 - mean)
        for factor in (success_ratio, failure_ratio):
            factor += 1
            factor.clip(min_fraction, out=factor)
        success_ratio /= failure_ratio
        return np.log(success_ratio, out=success_ratio)


class MultiOutputGaussian(Gaussian):
    shares_smoothing = False

    def compute_loss(self, outcome: Floats, predicted: Floats) -> Floats:
        """Return each row's squared error, with each target standardized by its variance."""
        loss: Floats = safe_divide((outcome - predicted) ** 2, outcome.var(axis=1, keepdims=True)).sum(axis=0)
        return loss


class Poisson(Family):
    """Rates with a log link and a variance proportional to mean ** `variance_power`. The dispersion is estimated."""

    max_step = 2.0
    min_smoothing = 1e-5
    is_multiplicative = True
    variance_power: ClassVar[float] = 1.0

    def apply_link(self, mean: Floats) -> Floats:
        return np.log(np.maximum(mean, 1e-300))

    def apply_inverse_link(self, linear_predictor: Floats) -> Floats:
        mean: Floats = np.exp(linear_predictor.clip(-150, 150))
        return mean

    def compute_variance(self, mean: Floats) -> Floats:
        return mean**self.variance_power

    def to_link_effects(self, effects: Floats, mean: Floats, min_fraction: float = 1e-12) -> Floats:
        return np.log(np.maximum(1 + effects * safe_divide(1, mean), min_fraction))

    def compute_link_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        return self.apply_inverse_link(linear_predictor) - y * linear_predictor

    def compute_mean_derivative(self, mean: Floats) -> Floats:
        return mean

    def compute_outcome_scale(self, mean: Floats) -> Floats:
        return np.where(mean > 0, mean, 1.0)

    def clip_step(self, step: Floats) -> Floats:
        """Convert `step`, a relative change of the mean, to the exact log-scale step, and clip it."""
        return super().clip_step(np.log1p(np.maximum(step, -0.9)))

    def recalibrate_mean(self, outcome: Floats, predicted: Floats, compute_mean: Callable[[Floats], Floats]) -> Floats:
        return predicted * safe_divide(compute_mean(outcome), compute_mean(np.broadcast_to(predicted, outcome.shape)))

    def compute_informative_fraction(self, outcome: Floats, mean: Floats) -> float:
        return min(4 * float(np.mean(outcome > 0)), 1)

    def compute_loss(self, outcome: Floats, predicted: Floats) -> Floats:
        """Return each row's deviance."""
        from statsmodels.genmod import families  # Slow to import, and used only by the gate.

        family = families.Poisson() if self.variance_power == 1 else families.Tweedie(var_power=self.variance_power)
        scale = self.compute_outcome_scale(np.asarray(outcome.mean()))
        deviance: Floats = (family.resid_dev(outcome / scale, np.maximum(predicted / scale, 1e-12)) ** 2).sum(axis=0)
        return deviance


class Tweedie(Poisson):
    variance_power = 1.5

    def compute_score_and_information(self, y: Floats, mean: Floats) -> tuple[Floats, Floats]:
        root = np.sqrt(mean)
        return (y - mean) / root, root

    def compute_link_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        root = np.sqrt(self.apply_inverse_link(linear_predictor))
        return 2 * (y / root + root)


class Hazard(Poisson):
    """Events per unit of cumulative baseline hazard. A row has at most one event, so there is no overdispersion."""

    dispersion = 1.0


def get_family(kind: Kind) -> Family:
    match kind:
        case "numeric" | "none":
            return Gaussian()
        case "binary" | "multiclass":
            return Binomial()
        case "multioutput":
            return MultiOutputGaussian()
        case "count":
            return Poisson()
        case "amount":
            return Tweedie()
        case "survival":
            return Hazard()
        case _:
            assert_never(kind)
