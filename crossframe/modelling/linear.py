"""Fit a ridge-penalized GLM, or a multinomial model for several classes."""

from typing import Any

import numpy as np
from scipy import optimize, special

from crossframe import limits
from crossframe.modelling.data import ModelData
from crossframe.prediction.predictors import LinearPredictor, apply_inverse_link
from crossframe.stats.families import get_family
from crossframe.utils.arrays import Bools, Floats, safe_divide

_MAX_COLUMNS = 1_000
_TAIL_FRACTION = 0.001
_PENALTIES_PER_ROW = np.geomspace(1e-5, 10, 25)
_JOINT_PRIOR_SCALE = 10.0
_DEGREES_OF_FREEDOM_FACTOR = 2.0  # Dependent rows, and the shift to new rows, favour more shrinkage.


def fit_linear(data: ModelData, mask: Bools) -> LinearPredictor:
    """Fit on the rows in `mask`. A feature whose coefficient violates `monotone` is removed, and the fit repeated."""
    is_used = np.ones(len(data.columns), bool)
    while True:
        predictor = _fit_columns(data, mask, is_used)
        is_violated = (predictor.coefficients * data.directions < 0).any(axis=0)
        if not is_violated.any():
            return predictor
        is_used &= ~is_violated


def _fit_columns(data: ModelData, mask: Bools, is_used: Bools) -> LinearPredictor:
    """Generalized cross-validation of the least-squares fit chooses the penalty."""
    x, y, weights = data.x[mask], data.outcome[:, mask], data.weights[mask] / data.weights[mask].mean()
    low, high = _compute_bounds(x, data.is_bounded)
    means = weights @ np.clip(x, low, high, out=x) / len(x)
    x -= means
    scales = safe_divide(np.where(data.is_joint, _JOINT_PRIOR_SCALE, 1), np.sqrt(weights @ x**2 / len(x))) * (
        is_used & (low < high)
    )
    x *= scales
    y_mean = (y @ weights / len(x))[:, None]
    y_scale = y.std(axis=1, keepdims=True) if data.kind != "multiclass" else y.std()
    residuals = safe_divide(y - y_mean, y_scale)
    products = (residuals * weights) @ x
    columns = np.sort(np.argsort(-np.abs(products).max(axis=0))[:_MAX_COLUMNS])
    x, products = (x[:, columns], products[:, columns]) if len(columns) < x.shape[1] else (x, products)

    eigenvalues, eigenvectors = np.linalg.eigh((x.T * weights) @ x)
    eigenvalues = eigenvalues.clip(0)
    penalty = _choose_penalty(
        eigenvalues, ((products @ eigenvectors) ** 2).sum(axis=0), (residuals**2 @ weights).sum(), len(x)
    )
    # In these coordinates the Hessian is nearly the identity, so few iterations are needed.
    whitening = eigenvectors / np.sqrt(eigenvalues + penalty)
    intercepts, slopes = _minimize_loss(data, x, y, weights, whitening, penalty)
    coefficients = np.zeros((len(y), len(scales)))
    coefficients[:, columns] = slopes * scales[columns]
    return LinearPredictor(intercepts - coefficients @ means, coefficients, low, high)


def _compute_bounds(x: Floats, is_bounded: Bools) -> tuple[Floats, Floats]:
    """Winsorize the features that the plan does not clip, since one outlier would otherwise decide a prediction."""
    sample = x[:: max(len(x) // 5_000, 1)]
    low, high = np.quantile(sample, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0, method="nearest")
    minimum, maximum = x.min(axis=0), x.max(axis=0)
    low, high = np.where(low < high, [low, high], [minimum, maximum])
    is_open = is_bounded & (minimum < maximum)
    return np.where(is_open, -limits.MAX_MAGNITUDE, low), np.where(is_open, limits.MAX_MAGNITUDE, high)


def _choose_penalty(eigenvalues: Floats, squared_products: Floats, total: float, row_count: int) -> float:
    penalties = row_count * _PENALTIES_PER_ROW[:, None]
    denominators = eigenvalues + penalties
    errors = total - (squared_products * (denominators + penalties) / denominators**2).sum(axis=1)
    degrees_of_freedom = 1 + (eigenvalues / denominators).sum(axis=1)
    scores = errors / np.maximum(1 - _DEGREES_OF_FREEDOM_FACTOR * degrees_of_freedom / row_count, 1e-6) ** 2
    return float(penalties[scores.argmin(), 0])


def _minimize_loss(
    data: ModelData, x: Floats, y: Floats, weights: Floats, whitening: Floats, penalty: float
) -> tuple[Floats, Floats]:
    """Return the intercepts and the slopes [target, column]. `penalty` is in rows."""
    family, row_count = get_family(data.kind), len(x)
    mean = (y @ weights / row_count)[:, None]
    if family.is_linear:
        return mean[:, 0], ((y - mean) * weights) @ x @ whitening @ whitening.T
    scale = family.compute_outcome_scale(mean)
    y, mean = (
        y / scale,
        (mean / scale).clip(1 / (2 * row_count), None if family.is_multiplicative else 1 - 1 / (2 * row_count)),
    )
    start = np.log(mean) if data.kind == "multiclass" else family.apply_link(mean)
    information = family.compute_score_and_information(mean, mean)[1]
    penalty *= float(information.mean())
    step = 1 / np.sqrt(information)

    def unpack(parameters: Floats) -> tuple[Floats, Floats]:
        scaled = parameters.reshape(len(y), -1) * step
        return start + scaled[:, :1] / np.sqrt(row_count), scaled[:, 1:] @ whitening.T

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        intercepts, slopes = unpack(parameters)
        link = slopes @ x.T + intercepts
        scores = weights * family.compute_score_and_information(y, apply_inverse_link(link, data.kind))[0]
        losses = (
            special.logsumexp(link, axis=0) - (y * link).sum(axis=0)
            if data.kind == "multiclass"
            else family.compute_link_loss(y[0], link[0])
        )
        gradients = -scores.sum(axis=1, keepdims=True) / np.sqrt(row_count), (penalty * slopes - scores @ x) @ whitening
        return float(losses @ weights + penalty * (slopes**2).sum() / 2), (np.hstack(gradients) * step).ravel()

    # A parameter's unit is its standard error.
    options: Any = {"gtol": 0.02, "ftol": 0.0, "maxiter": 200}
    initial = np.zeros(len(y) * (1 + len(whitening)))
    intercepts, slopes = unpack(
        optimize.minimize(compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", options=options).x
    )
    return (intercepts + np.log(scale))[:, 0], slopes
