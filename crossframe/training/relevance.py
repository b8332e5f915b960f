"""Test whether a target encoding of a numeric input has any signal.

One without signal is noise that varies by fold. A model could use it to identify a row's fold, which leaks the outcome.
"""

from functools import cached_property

import numpy as np
import pandas as pd

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey
from crossframe.stats.families import Family
from crossframe.stats.selection import compute_critical_z
from crossframe.stats.shrinkage import choose_smoothing_given_variance
from crossframe.stats.significance import compute_cluster_variance
from crossframe.stats.smoothers import ShrinkageResult, shrink_effects
from crossframe.training.period_effect import PeriodEffect
from crossframe.training.rows import TrainingRows
from crossframe.utils.arrays import Floats, safe_divide, sum_by_group, winsorize_values
from crossframe.utils.parallel import MemoCache

_CRITICAL_RATIO = compute_critical_z() ** 2
_MIN_EVENTS = 5
_MIN_LEVEL_TO_CURVE_RATIO = 1.5


class RelevanceTests:
    """Likelihood ratio tests of a numeric input's bins and levels against the outcome."""

    def __init__(
        self, rows: TrainingRows, index: BucketIndex, family: Family, period_effect: PeriodEffect | None
    ) -> None:
        self._period_effect = period_effect
        self._rows, self._index, self._family = rows, index, family
        self._bin_effects: MemoCache[str, ShrinkageResult] = MemoCache()
        self._likelihood_ratios: MemoCache[str, tuple[float, float, float]] = MemoCache()

    def is_curve_relevant(self, name: str) -> bool:
        """Return whether the effects of the input's bins are significant."""
        return bool(self._bin_effects.get_or_compute(name, self._fit_bin_effects).likelihood_ratio[0] > _CRITICAL_RATIO)

    def are_levels_relevant(self, name: str) -> bool:
        """Return whether an integer input's levels fit better than its curve, or explain the curve's residuals."""
        curve_ratio, level_ratio, residual_ratio = self._get_likelihood_ratios(name)
        return level_ratio > max(curve_ratio, _CRITICAL_RATIO) or residual_ratio > _CRITICAL_RATIO

    def is_nominal(self, name: str) -> bool:
        """Return whether an integer input's levels fit so much better than its curve that bins would mask effects."""
        curve_ratio, level_ratio, _ = self._get_likelihood_ratios(name)
        return level_ratio > max(_MIN_LEVEL_TO_CURVE_RATIO * curve_ratio, _CRITICAL_RATIO)

    def _get_likelihood_ratios(self, name: str) -> tuple[float, float, float]:
        return self._likelihood_ratios.get_or_compute(name, self._compute_likelihood_ratios)

    def _compute_likelihood_ratios(self, name: str) -> tuple[float, float, float]:
        """Return the likelihood ratio statistics of the curve, the levels, and the levels on the curve's residuals."""
        statistics, residual_variance = self._row_statistics
        bin_key, level_key = BasisKey("bins", name), BasisKey("levels", name)
        curve = self._bin_effects.get_or_compute(name, self._fit_bin_effects)
        weighted_fit = curve.effects[:, 0].take(self._index.get_buckets(bin_key), axis=1) * statistics[0]
        level_buckets, level_count = self._index.get_buckets(level_key), self._index.get_basis(level_key).size
        sums = sum_by_group(np.vstack([statistics, weighted_fit]), level_buckets, level_count)
        design_effect = self._compute_design_effect(level_key)
        outcome_sums, curve_sums = np.split(sums[1:, None], 2)
        level_ratio, residual_ratio = (
            choose_smoothing_given_variance(
                sums[:1], residual_sum, residual_variance * design_effect, True, self._family.shares_smoothing
            )[1][0]
            for residual_sum in (outcome_sums, outcome_sums - curve_sums)
        )
        return float(curve.likelihood_ratio[0]), float(level_ratio), float(residual_ratio)

    def _fit_bin_effects(self, name: str) -> ShrinkageResult:
        statistics, residual_variance = self._row_statistics
        key = BasisKey("bins", name)
        sums = sum_by_group(statistics, self._index.get_buckets(key), self._index.get_basis(key).size)
        return shrink_effects(
            sums[:1],
            sums[1:, None],
            residual_variance * self._compute_design_effect(key),
            ordered=True,
            allow_zero_variance=True,
            shared=self._family.shares_smoothing,
        )

    def _compute_design_effect(self, key: BasisKey) -> Floats | float:
        """Return the factor [target, 1] by which groups of rows inflate the variance of the bucket sums (Rao-Scott)."""
        if (groups := self._rows.groups) is None:
            return 1.0
        residuals = self._row_statistics[0][1:]
        buckets = self._index.get_buckets(key)
        cells, keys = pd.factorize(groups.astype(np.int64) * self._index.get_basis(key).size + buckets)
        variance = compute_cluster_variance(residuals, cells, len(keys))
        return np.maximum(safe_divide(variance, (residuals**2).sum(axis=1)), 1)[:, None]

    @cached_property
    def _row_statistics(self) -> tuple[Floats, Floats]:
        """The weights and weighted residuals, as [1 + target, row], and the residual variance, as [target, 1].

        Outcomes are net of any period effect, and winsorized. Classes with under `_MIN_EVENTS` rows are omitted.
        """
        weights = self._rows.stats.weight[0]
        weights = weights * safe_divide(weights.sum(), (weights**2).sum())
        event_counts = np.count_nonzero(self._rows.table.outcome, axis=1)
        period_effect, all_folds = self._period_effect, self._rows.folds.training_sets.masks[-1]
        targets = self._rows.table.outcome if period_effect is None else period_effect.compute_net_outcome(all_folds)
        targets = targets[event_counts >= min(_MIN_EVENTS, event_counts.max())]
        outcome = np.array([winsorize_values(target) for target in targets])
        residuals = (outcome - np.average(outcome, axis=1, weights=weights)[:, None]) * weights
        return np.vstack([weights, residuals]), safe_divide((residuals**2).sum(axis=1, keepdims=True), weights.sum())
