"""The ridge regression on the cross-frame that measures and tests what features add to the others."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from crossframe.plan.backends.arrays import compute_feature_values
from crossframe.plan.backends.buckets import SampleIndex
from crossframe.plan.features import Feature
from crossframe.stats.families import Family
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, make_stride_slice, safe_divide, sum_by_group

_MAX_ROWS, _MAX_VALUES = 10_000, 1_200_000
_RIDGE_PENALTY = 2e-3
_REWEIGHTING_STEPS = 3


class ImportanceModel:
    """A regression of every target on the standardized `features`, fitted on a strided subsample.

    It is linear, except that a multiplicative outcome has a log link. R² is relative to the outcome's own variance.
    """

    def __init__(self, context: FitContext, features: list[Feature]) -> None:
        rows = make_stride_slice(context.table.n_rows, min(_MAX_ROWS, _MAX_VALUES // len(features)))
        self._groups = None if context.groups is None else context.groups[rows]
        outcome, outcome_weights = context.table.outcome[:, rows], context.table.outcome_weights
        weights = np.ones(outcome.shape[1]) if outcome_weights is None else outcome_weights[rows]
        weights = safe_divide(weights, weights.sum())
        effective_sample_size = float(safe_divide(1, (weights**2).sum()))
        if is_log_link := context.family.is_multiplicative:
            outcome, effective_sample_size = safe_divide(outcome, outcome @ weights), float(np.count_nonzero(weights))
        variances = (outcome - (outcome @ weights)[:, None]) ** 2 @ weights
        # Classes are weighted by their variance, and separate outcomes equally.
        scales = np.sqrt(variances.mean(keepdims=True) if context.family.shares_smoothing else variances)[:, None]
        values = _compute_values(context, features, rows)
        if is_log_link:
            outcome, weights = _linearize(context.family, values, outcome, weights)

        self._x, self._y = _standardize(values, weights), safe_divide(_center(outcome, weights), scales)
        self.correlation = self._x @ self._x.T
        self._inverse_gram = _invert_gram(self.correlation)
        products = self._x @ self._y.T
        self._coefficients = self._inverse_gram @ products

        target_count = len(outcome)
        residual_variance = ((self._y**2).sum() - (self._coefficients * products).sum()) / target_count
        if is_log_link:  # A row with a tiny exposure dominates the squared residuals, but not the squared scores.
            squares = (self._y - self._coefficients.T @ self._x)[0] ** 2
            residual_variance = effective_sample_size * float(safe_divide(squares @ weights, weights.sum()))
        residual_df = effective_sample_size - 1 - (1 - _RIDGE_PENALTY * np.diag(self._inverse_gram)).sum()
        self._null_r2 = max(residual_variance, 1e-9) / max(float(residual_df), 1)  # The gain of one noise feature.

    def compute_r2_loss(self, positions: list[int]) -> tuple[float, float]:
        """Return the R² lost by dropping the features at `positions`, and the p-value of a Wald test.

        The loss is bias-corrected by subtracting its expectation under the null hypothesis.
        """
        target_count = len(self._y)
        inverse_rows, coefficients = self._inverse_gram[positions], self._coefficients[positions]
        schur_complement = np.linalg.inv(inverse_rows[:, positions])
        r2_loss = (coefficients * (schur_complement @ coefficients)).sum() / target_count
        penalty_df = _RIDGE_PENALTY * np.trace(schur_complement @ (inverse_rows @ inverse_rows.T))
        effective_df = max(len(positions) - penalty_df, 1e-9)
        p_value = special.chdtrc(max(effective_df, 1) * target_count, r2_loss / self._null_r2 * target_count)
        return float(np.clip(r2_loss - effective_df * self._null_r2, 0, 1)), float(p_value)

    def compute_conditional_p_value(self, positions: list[int], controls: list[int]) -> float:
        """Test the features at `positions` given those at `controls`, by a cluster-robust score test.

        The p-value has a Bonferroni correction over targets.
        """
        tested_and_outcome = np.vstack([self._x[positions], self._y])
        control_values = self._x[controls]
        inverse_gram = np.linalg.pinv(self.correlation[np.ix_(controls, controls)], rtol=1e-9, hermitian=True)
        residuals = tested_and_outcome - tested_and_outcome @ control_values.T @ inverse_gram @ control_values
        directions, singular_values, _ = np.linalg.svd(residuals[: len(positions)].T, full_matrices=False)
        directions = directions.T[singular_values**2 > _RIDGE_PENALTY]  # The controls explain the other directions.
        if not len(directions):
            return 1.0
        p_values = []
        for outcome_residuals in residuals[len(positions) :]:
            scores = directions * outcome_residuals
            if self._groups is not None:
                clusters, cluster_keys = pd.factorize(self._groups)
                scores = sum_by_group(scores, clusters, len(cluster_keys))
            total = scores.sum(axis=1)
            statistic = total @ np.linalg.pinv(scores @ scores.T, hermitian=True) @ total
            p_values.append(special.chdtrc(len(directions), statistic))
        return min(len(p_values) * float(min(p_values)), 1)


def _compute_values(context: FitContext, features: list[Feature], rows: slice) -> Floats:
    """Return the cross-frame's `rows`, as [feature, row]."""
    sample_index, oof_set_index = SampleIndex(context.index, rows), context.oof_set_index[rows]
    values = np.empty((len(features), len(oof_set_index)))
    for feature, out in zip(features, values, strict=True):
        if feature.leave_one_out_values is not None:
            feature = replace(feature, leave_one_out_values=feature.leave_one_out_values[rows])
        compute_feature_values(feature, sample_index, oof_set_index, out)
    return values


def _center(values: Floats, weights: Floats) -> Floats:
    """Subtract the weighted means, and scale by the weights' roots, so that plain products are weighted ones."""
    centered = values - safe_divide(values @ weights, weights.sum())[:, None]
    centered *= np.sqrt(weights)
    return centered


def _standardize(values: Floats, weights: Floats) -> Floats:
    centered = _center(values, weights)
    centered *= safe_divide(1, np.sqrt(np.einsum("fr,fr->f", centered, centered)))[:, None]
    return centered


def _invert_gram(correlation: Floats) -> Floats:
    return np.asarray(np.linalg.inv(correlation + _RIDGE_PENALTY * np.eye(len(correlation))), np.float64)


def _linearize(family: Family, values: Floats, outcome: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the working response and weights of a log-link fit of `outcome`, whose mean is 1."""
    link = np.zeros_like(outcome)
    response, working_weights = outcome - 1, weights
    for _ in range(_REWEIGHTING_STEPS):
        x = _standardize(values, working_weights)
        fitted = _center(response, working_weights) @ x.T @ _invert_gram(x @ x.T) @ x
        intercept = safe_divide(response @ working_weights, working_weights.sum())
        link += family.clip_step(safe_divide(fitted, np.sqrt(working_weights)) + intercept - link)
        score, information = family.compute_score_and_information(outcome, family.apply_inverse_link(link))
        response, working_weights = link + score / information, weights * information[0]
    return response, working_weights
