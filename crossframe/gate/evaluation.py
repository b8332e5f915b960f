"""Estimate a version's predictive skill: by its own model, or by a ridge regression on its cross-frame."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from crossframe.gate.training_rows import TrainingRows
from crossframe.plan.backends.arrays import apply_plan
from crossframe.stats.families import Family, get_family
from crossframe.stats.regression import solve_ridge
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.outcome import read_outcome
from crossframe.utils.arrays import Bools, Floats, Ints, make_stride_slice, safe_divide

_MAX_ROWS = 30_000
_MAX_COLUMNS = 500
_FOLD_COUNT = 5
_MAX_NAIVE_P_VALUE = 1e-9
# A cross-fitted column varies slightly between folds, in a way that depends on each fold's outcomes. A strong
# penalty, and using only significant columns, keep the model from exploiting that.
_RIDGE_PENALTY_PER_ROW = 0.01


@dataclass(frozen=True)
class Estimate:
    """A point estimate, with bounds at two standard errors."""

    value: float
    standard_error: float

    @property
    def lower_bound(self) -> float:
        return self.value - 2 * self.standard_error

    @property
    def upper_bound(self) -> float:
        return self.value + 2 * self.standard_error


@dataclass(frozen=True)
class EvaluationSample:
    """Cross-frame rows: `x` [row, feature] and `outcome` [target, row]. Standard errors are clustered by `group`."""

    x: Floats
    outcome: Floats
    weights: Floats
    fold: Ints
    group: Ints
    family: Family
    row_indices: Ints

    def compute_loss_reduction(
        self, reference: Floats, candidate: Floats, baseline: Floats, recalibrate: bool = False
    ) -> Estimate:
        """Return (loss of `reference` - loss of `candidate`) / loss of `baseline`, for predictions [target, row].

        If `recalibrate`, each prediction is first adjusted to the mean outcome, which removes a common shift.
        """

        def compute_loss(predictions: Floats) -> Floats:
            if recalibrate:
                predictions = self.family.recalibrate_mean(self.outcome, predictions, self._compute_weighted_mean)
            return self.family.compute_loss(self.outcome, predictions)

        return self._estimate_ratio(compute_loss(reference) - compute_loss(candidate), compute_loss(baseline))

    def compute_correlation(self, predictions: Floats) -> Estimate:
        y = self.outcome - self._compute_weighted_mean(self.outcome)
        x = predictions - self._compute_weighted_mean(predictions)
        scale = np.sqrt(self._compute_weighted_mean(y**2).sum() * self._compute_weighted_mean(x**2).sum())
        return self._estimate_ratio((x * y).sum(axis=0), np.full(len(self.weights), scale))

    def _compute_weighted_mean(self, values: Floats) -> Floats:
        mean: Floats = np.average(values, axis=1, weights=self.weights)[:, None]
        return mean

    def _estimate_ratio(self, numerator: Floats, denominator: Floats) -> Estimate:
        """Return a ratio of weighted sums, with the larger of its robust and cluster-robust standard errors."""
        total = self.weights @ denominator
        ratio = float(safe_divide(self.weights @ numerator, total))
        residuals = self.weights * (numerator - ratio * denominator)
        residual_norm = max(np.linalg.norm(residuals), np.linalg.norm(np.bincount(self.group, residuals)))
        return Estimate(ratio, float(safe_divide(residual_norm, total)))


class ReferenceModel:
    """Ridge regression of each target on the rows of `sample` in `train_mask`.

    For classes it is a linear probability model. Multiplicative families use their own log-link regression.
    """

    def __init__(self, sample: EvaluationSample, train_mask: Bools) -> None:
        x, outcome, weights = sample.x[train_mask], sample.outcome[:, train_mask], sample.weights[train_mask]
        weights = weights / weights.mean()
        self.family = sample.family
        self.mean = np.average(outcome, axis=1, weights=weights)[:, None]
        self.feature_means, self.feature_scales = weights @ x / len(x), x.std(axis=0)
        x = safe_divide(x - self.feature_means, self.feature_scales)
        cross_products = ((outcome - self.mean) * weights) @ x
        relevance = np.abs(safe_divide(cross_products, outcome.std(axis=1)[:, None])).max(axis=0)
        self.column_indices = np.sort(np.argsort(-relevance)[:_MAX_COLUMNS])
        x = x[:, self.column_indices]
        self.feature_min, self.feature_max = x.min(axis=0), x.max(axis=0)
        penalty = 10 + _RIDGE_PENALTY_PER_ROW * len(x)
        if self.family.is_multiplicative:
            fitted = self.family.fit_regression(np.vstack([np.ones(len(x)), x.T]), outcome[0], weights, penalty)[None]
            self.intercept, self.coefficients = fitted[:, :1], fitted[:, 1:]
        else:
            self.intercept = self.mean
            self.coefficients = solve_ridge((x.T * weights) @ x, cross_products[:, self.column_indices].T, penalty).T

    def predict(self, x: Floats) -> Floats:
        """Return predictions [target, row] for `x` [row, feature]."""
        standardized = safe_divide(x - self.feature_means, self.feature_scales)[:, self.column_indices]
        clipped = standardized.clip(self.feature_min, self.feature_max)  # So that no outlier dominates the loss.
        linear_predictor: Floats = self.intercept + self.coefficients @ clipped.T
        if self.family.is_multiplicative:
            return self.family.apply_inverse_link(linear_predictor)
        return linear_predictor.clip(*self.family.prediction_bounds)


class VersionEvaluator:
    """Reference models on a row sample of a version's significant columns: one on all rows, and one per fold."""

    def __init__(self, rows: TrainingRows) -> None:
        self.rows, self.plan = rows, rows.version.plan
        scores = rows.version.score_frame
        # With few groups, the test that recommends a column has too little power to keep even strong ones.
        is_strong = (scores["naive_significance"] < _MAX_NAIVE_P_VALUE) & ~scores["leaks"]
        names = set(scores.loc[scores["recommended"] | is_strong, "variable"])
        revealing_inputs = set(rows.version.manifest.get("revealing_inputs", ()))
        self._columns = [
            feature.name
            for feature in self.plan.features
            if feature.name in names and revealing_inputs.isdisjoint(feature.columns)
        ]

    @cached_property
    def sample(self) -> EvaluationSample:
        row_indices = np.arange(self.rows.n_rows)[make_stride_slice(self.rows.n_rows, 100 * _MAX_ROWS)]
        return self.load_sample(row_indices[self.rows.subsample_indices(row_indices, _MAX_ROWS)])

    def load_sample(self, row_indices: Ints) -> EvaluationSample:
        """Read the rows at the sorted `row_indices`. An outcome with an exposure becomes an exposure-weighted rate."""
        metadata = self.rows.read_table("rows", row_indices)
        exposure = np.asarray(metadata.get("exposure", 1.0))
        outcome = read_outcome(FrameAdapter(self.rows.read_table("outcome", row_indices)), self.plan.outcome)
        return EvaluationSample(
            x=self.to_feature_matrix(self.rows.read_table("cross_frame", row_indices, self._columns or None)),
            outcome=safe_divide(outcome, exposure),
            weights=metadata["weight"].to_numpy() * exposure,
            fold=np.asarray(metadata.get("fold", row_indices)) % _FOLD_COUNT,
            group=pd.factorize(np.asarray(metadata.get("group", row_indices)))[0],
            family=get_family(self.plan.outcome.kind),
            row_indices=row_indices,
        )

    def to_feature_matrix(self, prepared: pd.DataFrame) -> Floats:
        return prepared[self._columns].to_numpy(np.float64)

    @cached_property
    def model(self) -> ReferenceModel:
        return ReferenceModel(self.sample, self.sample.weights > 0)

    @cached_property
    def oof_skill(self) -> Estimate:
        """Out-of-fold skill on the version's training rows."""
        return self.sample.compute_loss_reduction(self.model.mean, self.oof_predictions, self.model.mean)

    @cached_property
    def oof_correlation(self) -> Estimate:
        """Out-of-fold correlation with the outcome, which can be significant even if period effects mask the skill."""
        return self.sample.compute_correlation(self.oof_predictions)

    def predict_new_rows(self, table: FrameAdapter) -> Floats:
        """Return predictions [target, row] for raw rows: by the version's own model, or else the reference model."""
        prepared = apply_plan(replace(self.plan, keep=(), sparse=False), table)
        if model := self.rows.version.model:
            return model.ensemble.predict(prepared.to_numpy(np.float64))
        return self.model.predict(self.to_feature_matrix(prepared))

    def predict_training_rows(self, sample: EvaluationSample) -> Floats:
        """Like `predict_new_rows`, for rows of the cross-frame, which are predicted out of fold."""
        if (model := self.rows.version.model) is None:
            return self._predict_out_of_fold(sample)
        x = self.rows.read_table("cross_frame", sample.row_indices, list(model.ensemble.columns))
        fold = self.rows.read_table("rows", sample.row_indices, ["fold"])["fold"]
        return model.ensemble.predict_out_of_fold(x.to_numpy(np.float64), fold.to_numpy())

    def _predict_out_of_fold(self, sample: EvaluationSample) -> Floats:
        predictions = np.empty(sample.outcome.shape)
        for fold, model in enumerate(self._fold_models):
            predictions[:, sample.fold == fold] = model.predict(sample.x[sample.fold == fold])
        return predictions

    @cached_property
    def oof_predictions(self) -> Floats:
        return self._predict_out_of_fold(self.sample)

    @cached_property
    def _fold_models(self) -> list[ReferenceModel]:
        train_masks = ((self.sample.fold != fold) & (self.sample.weights > 0) for fold in range(_FOLD_COUNT))
        return [ReferenceModel(self.sample, mask) if mask.any() else self.model for mask in train_masks]
