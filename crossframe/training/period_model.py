"""The period effect: a random walk with drift, fitted jointly with the inputs, and forecast for later rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal, get_args

import numpy as np

from crossframe.training.binning import FORECAST_HORIZONS
from crossframe.training.validation_sample import RIDGE_PENALTY, Term, ValidationSample
from crossframe.utils.arrays import Floats, safe_divide

Trend = Literal["no", "damped", "linear"]
TRENDS: tuple[Trend, ...] = get_args(Trend)
# Penalties on the random walk's steps, as multiples of the rows per knot. The largest leaves a straight line.
SMOOTHINGS = (0.3, 10.0, 1000.0)
_DAMPING_HORIZON = 0.25  # The time constant of a damped trend, as a fraction of the training period.


@dataclass(frozen=True)
class Forecast:
    """A method of extrapolating the period effect."""

    smoothing: float
    trend: Trend


FORECASTS = tuple(Forecast(*parameters) for parameters in product(SMOOTHINGS, TRENDS))
# Within the training period the method is fixed, so that the effect has the same meaning in every fold.
_TRAINING_METHOD = Forecast(1.0, "damped")


@dataclass(frozen=True)
class PeriodTable:
    """Centred `effects` [target, knot] on the outcome's `mean` [target, 1]. The last knot is for a missing time."""

    effects: Floats
    mean: Floats


def extrapolate_time(horizons: Floats, span: float, trend: Trend) -> Floats:
    """Return the time for which the drift continues, at `horizons` after a training period of length `span`."""
    if trend == "damped":
        return -_DAMPING_HORIZON * span * np.expm1(-safe_divide(horizons, _DAMPING_HORIZON * span))
    return horizons if trend == "linear" else np.zeros_like(horizons)


class PeriodModel:
    """The regressors of the period effect on the rows of `sample`: the time, then a hat function for each knot.

    `knots` end with the forecast horizons. Times are rescaled so that the training period runs from 0 to 1.
    """

    def __init__(self, sample: ValidationSample, times: Floats, knots: Floats) -> None:
        self._sample, self._training_knot_count = sample, len(knots) - len(FORECAST_HORIZONS)
        span = knots[self._training_knot_count - 1] - knots[0]
        self._knots, self.times = (knots - knots[0]) / span, (times[sample.rows] - knots[0]) / span
        self.regressors = self._build_regressors(self.times)

    def build_penalty(self, smoothing: float) -> Floats:
        """Return the penalty matrix of `regressors`."""
        steps = np.diff(np.eye(len(self.regressors))[1:], axis=0)
        rows_per_knot = len(self.times) / self._training_knot_count
        return smoothing * rows_per_knot * (steps.T @ steps) + 1e-3 * np.eye(len(self.regressors))

    def fit_table(self, covariates: Sequence[Term], forecast: Forecast | None) -> PeriodTable:
        """Fit the period effect, adjusting for `covariates`, and extend it to the horizons by `forecast`."""
        sample, period_count, times = self._sample, len(self.regressors), self.times
        effects = np.zeros((len(sample.outcome), len(self._knots) + 1))
        if not len(times):
            return PeriodTable(effects, effects[:, :1])
        regressors = [sample.get_regressors(term, uses_outcome=False) for term in covariates]
        design = np.vstack([self.regressors, *regressors, np.ones(len(times))]) * np.sqrt(sample.weights)
        gram, products = design @ design.T, design @ (sample.outcome * np.sqrt(sample.weights)).T

        def fit_effects(method: Forecast) -> Floats:
            penalty = np.diag([RIDGE_PENALTY] * (len(gram) - 1) + [0.0])
            penalty[:period_count, :period_count] = self.build_penalty(method.smoothing)
            coefficients = np.linalg.solve(gram + penalty, products)[:period_count]
            at_knots = self._build_regressors(np.minimum(self._knots, times[-1]))
            at_knots[0] += extrapolate_time(np.maximum(self._knots - times[-1], 0), times[-1] - times[0], method.trend)
            centred: Floats = coefficients.T @ (at_knots - gram[:period_count, -1:] / gram[-1, -1])
            return centred

        effects[:, :-1] = fit_effects(_TRAINING_METHOD)
        if forecast is not None:
            future = slice(self._training_knot_count, len(self._knots))
            effects[:, future] = fit_effects(forecast)[:, future]
        return PeriodTable(effects, products[-1][:, None] / gram[-1, -1])

    def _build_regressors(self, times: Floats) -> Floats:
        knots = self._knots[: self._training_knot_count]
        positions = np.interp(times, knots, np.arange(len(knots)))
        return np.vstack([times, np.maximum(1 - np.abs(positions - np.arange(len(knots))[:, None]), 0)])
