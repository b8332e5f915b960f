"""Decide which nominated terms improve an additive ridge model on held-out groups or later periods."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, pairwise

import numpy as np

from crossframe.splits.time_structure import BLOCK_COUNT, INTERVALS_PER_BLOCK
from crossframe.stats.selection import is_gain_significant
from crossframe.training.period_model import FORECASTS, SMOOTHINGS, TRENDS, Forecast, PeriodModel, extrapolate_time
from crossframe.training.validation_sample import RIDGE_PENALTY, Holdout, Term, ValidationSample, list_terms
from crossframe.utils.arrays import Floats, Ints

_MAX_NOMINEES_PER_MODEL = 12


@dataclass(frozen=True)
class Nominee:
    """An input to validate. One that `is_time_index` varies only between stretches of time."""

    name: str
    is_time_index: bool


@dataclass(frozen=True)
class ValidationResult:
    """The nominees' terms that improve the model, and the best `forecast` of the period effect."""

    accepted: frozenset[Term]
    forecast: Forecast | None = None
    is_forecast_significant: bool = False


def validate_terms(
    sample: ValidationSample, covariates: Sequence[Term], nominees: Sequence[Nominee], period_model: PeriodModel | None
) -> ValidationResult:
    """Test `nominees` by backward elimination, and then the period effect. `covariates` always remain.

    Many nominees are tested in batches, strongest first, each given the terms that the earlier batches accepted.
    """
    if len(nominees) > _MAX_NOMINEES_PER_MODEL:
        nominees = sorted(nominees, key=lambda nominee: -sample.compute_strength(nominee.name))
    accepted: list[Term] = []
    for batch in list(batched(nominees, _MAX_NOMINEES_PER_MODEL, strict=False)) or [()]:
        model = _HoldoutModel(sample, [*covariates, *accepted], batch, period_model)
        terms = model.eliminate_terms()
        accepted += [term for nominee in batch for term in list_terms(nominee.name) if term in terms]
    if period_model is None:
        return ValidationResult(frozenset(accepted))
    losses = model.compute_losses(terms)
    best = 1 + int(losses[1:].sum(axis=1).argmin())
    has_gain = is_gain_significant(losses[0] - losses[best], losses[0].sum() / len(sample.rows))
    # The best of several methods is a biased estimate, so the methods must also gain on average.
    is_significant = has_gain and losses[1:].mean() < losses[0].mean()
    return ValidationResult(frozenset(accepted), FORECASTS[best - 1], bool(is_significant))


class _HoldoutModel:
    """The held-out losses of any subset of `nominees`, with `covariates` partialled out once (Frisch-Waugh-Lovell)."""

    def __init__(
        self,
        sample: ValidationSample,
        covariates: Sequence[Term],
        nominees: Sequence[Nominee],
        period_model: PeriodModel | None,
    ) -> None:
        self._sample, self._nominees, self._period_model = sample, nominees, period_model
        terms = [term for nominee in nominees for term in list_terms(nominee.name)]
        period_regressors = np.empty((0, len(sample.rows))) if period_model is None else period_model.regressors
        # A nominee's slope is scaled to be nearly unpenalized, since it may be almost collinear with the time.
        scales = {"value": RIDGE_PENALTY, "effects": 1.0}
        blocks = [period_regressors, *(scales[term.part] * sample.get_regressors(term) for term in terms)]
        period_indices, *indices = (np.arange(*ends) for ends in pairwise(np.cumsum([0, *map(len, blocks)])))
        self._period_indices, self._indices = period_indices, dict(zip(terms, indices, strict=True))
        self._regressor_count = sum(map(len, blocks))
        self._design = np.vstack(
            [*blocks, sample.targets, np.ones(len(sample.rows)), *map(sample.get_regressors, covariates)]
        )
        weighted = self._design * np.sqrt(sample.weights)
        block_starts = np.searchsorted(sample.block, np.arange(BLOCK_COUNT + 1))
        self._block_grams = np.array([(rows := weighted[:, slice(*ends)]) @ rows.T for ends in pairwise(block_starts)])
        train_grams, clusters, test_grams = zip(*map(self._partial_out_covariates, sample.holdouts), strict=True)
        self._train_grams, self._test_grams = np.array(train_grams), np.concatenate(test_grams)
        self._test_clusters = np.concatenate(clusters)
        self._test_holdouts = np.repeat(np.arange(len(clusters)), list(map(len, clusters)))

    def eliminate_terms(self) -> set[Term]:
        """Return the terms that remain after testing each nominee, weakest first, against the model without it.

        Its value and its effects are tested separately, because the joint coder has only the effects, and because one
        could gain merely by cancelling the other.
        """
        terms = set(self._indices)

        def compute_losses_without(name: str) -> Floats:
            return self._compute_best_losses(terms.difference(list_terms(name)))

        for nominee in sorted(self._nominees, key=lambda nominee: compute_losses_without(nominee.name).sum()):
            name, baseline = nominee.name, compute_losses_without(nominee.name)
            # A time index is one more way to forecast the period effect, and has one observation per interval.
            unit_count = len(baseline) if nominee.is_time_index else len(self._sample.rows)
            terms.difference_update(list_terms(name))
            gains = {term: baseline - self._compute_best_losses(terms | {term}) for term in list_terms(name)}
            terms.update(term for term in gains if is_gain_significant(gains[term], baseline.sum() / unit_count))
        return terms

    def compute_losses(self, terms: set[Term]) -> Floats:
        """Return the squared error as [method, cluster]: with no period effect, and then with each of `FORECASTS`."""
        indices = np.concatenate(
            [np.empty(0, np.intp), *(self._indices[term] for term in self._indices if term in terms)]
        )
        losses = [self._score_coefficients(self._fit_coefficients(indices, RIDGE_PENALTY * np.eye(len(indices))))]
        if self._period_model is not None:
            indices, period_count = np.append(self._period_indices, indices), len(self._period_indices)
            penalty = RIDGE_PENALTY * np.eye(len(indices))
            for smoothing in SMOOTHINGS:
                penalty[:period_count, :period_count] = self._period_model.build_penalty(smoothing)
                coefficients = self._fit_coefficients(indices, penalty)
                for trend_index in range(len(TRENDS)):
                    with_drift = coefficients.copy()
                    with_drift[:, trend_index - len(TRENDS)] = coefficients[:, 0]
                    losses.append(self._score_coefficients(with_drift))
        return np.array(losses)

    def _compute_best_losses(self, terms: set[Term]) -> Floats:
        losses = self.compute_losses(terms)
        best_losses: Floats = losses[losses.sum(axis=1).argmin()]
        return best_losses

    def _fit_coefficients(self, indices: Ints, penalty: Floats) -> Floats:
        """Return [holdout, column, target], such that each target's errors are the test columns times these."""
        target_count = len(self._sample.targets)
        targets = slice(self._regressor_count, self._regressor_count + target_count)
        grams = self._train_grams[:, indices]
        coefficients = np.zeros((len(grams), self._test_grams.shape[1], target_count))
        coefficients[:, indices] = np.linalg.solve(grams[:, :, indices] + penalty, grams[:, :, targets])
        coefficients[:, targets] = -np.eye(target_count)
        return coefficients

    def _score_coefficients(self, coefficients: Floats) -> Floats:
        coefficients = coefficients[self._test_holdouts]
        squares = (coefficients * (self._test_grams @ coefficients)).sum(axis=(1, 2))
        return np.bincount(self._test_clusters, squares, BLOCK_COUNT * INTERVALS_PER_BLOCK).astype(np.float64)

    def _partial_out_covariates(self, holdout: Holdout) -> tuple[Floats, Ints, Floats]:
        """Return the Gram matrix of the residual columns on the training rows, the test clusters, and one for each.

        The test columns are the regressors, the targets, and the time for which each of `TRENDS` continues the drift.
        """
        sample, split = self._sample, self._regressor_count + len(self._sample.targets)
        gram = self._block_grams[np.unique(sample.block[holdout.train_mask])].sum(axis=0)
        penalty = np.diag([0.0] + [RIDGE_PENALTY] * (len(gram) - split - 1))
        projection = np.linalg.solve(gram[split:, split:] + penalty, gram[split:, :split])
        test = self._design[:, holdout.test_rows]
        columns = np.vstack([test[:split], np.zeros((len(TRENDS), test.shape[1]))])
        if self._period_model is not None:
            times, last_row = self._period_model.times, holdout.test_rows.start - 1
            columns[self._period_indices] = self._period_model.regressors[:, last_row, None]
            horizons, span = times[holdout.test_rows] - times[last_row], times[last_row] - times[0]
            columns[split:] = [extrapolate_time(horizons, span, trend) for trend in TRENDS]
        columns[:split] -= projection.T @ test[split:]
        # A holdout with more training rows is more like the plan's use, and so has more weight.
        columns *= np.sqrt(sample.weights[holdout.test_rows] * holdout.train_mask.mean())
        clusters, starts = np.unique(sample.cluster[holdout.test_rows], return_index=True)
        test_grams = np.array([rows @ rows.T for rows in np.split(columns, starts[1:], axis=1)])
        return gram[:split, :split] - gram[:split, split:] @ projection, clusters, test_grams
