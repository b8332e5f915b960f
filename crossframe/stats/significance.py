"""Significance tests of a feature against the outcome, vectorized over columns and computed from `Moments`."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from crossframe.stats.sufficient import Moments, Sums
from crossframe.utils.arrays import Bools, Floats, Ints, gather_values, safe_divide, sum_by_group

_MIN_SKEWNESS = 0.2


@dataclass(frozen=True)
class CovarianceStatistic:
    """Σ w·e·y for a centred feature e and outcome y, with its variance and third moment under independence."""

    value: Floats
    variance: Floats
    third_moment: Floats

    def __add__(self, other: "CovarianceStatistic") -> "CovarianceStatistic":
        return CovarianceStatistic(
            self.value + other.value, self.variance + other.variance, self.third_moment + other.third_moment
        )

    def compute_p_value(self, is_one_sided: Bools | bool) -> Floats:
        """Return the Pearson type III p-value: the upper tail where `is_one_sided`, and two-sided elsewhere."""
        standard_deviation = np.sqrt(self.variance)
        z, skew = (
            safe_divide(self.value, standard_deviation),
            safe_divide(safe_divide(self.third_moment, self.variance), standard_deviation),
        )
        upper = _compute_upper_tail(z, skew)
        two_sided = np.minimum(2 * np.minimum(upper, _compute_upper_tail(-z, -skew)), 1)
        return np.where(self.variance > 0, np.where(is_one_sided, upper, two_sided), 1.0)


def _compute_upper_tail(z: Floats, skew: Floats) -> Floats:
    # Continuity correction. Skewness comes from rare events, and half a unit of a Poisson count equals half its
    # skewness, in standard deviations.
    z = z - np.abs(skew) / 2
    shape = 4 / np.maximum(skew, _MIN_SKEWNESS) ** 2
    tail: Floats = special.gammaincc(shape, np.maximum(shape + z * np.sqrt(shape), 0))
    return tail


@dataclass(frozen=True)
class _CentralMoments:
    """A column's mean, and the central sums Σ w·e², Σ w²·e² and Σ w³·e³, in field order."""

    mean: Floats
    sum_of_squares: Floats
    second_moment: Floats
    third_moment: Floats

    @classmethod
    def from_moments(cls, moments: Moments, weights: Floats) -> "_CentralMoments":
        """`weights` is Σ w, Σ w² and Σ w³."""
        power_sum, (w1, w2, w3) = moments.get_power_sum, weights
        mean = safe_divide(moments.total, w1)
        squares = moments.sum_of_squares - mean * moments.total
        is_nonconstant = squares > 1e-13 * moments.sum_of_squares
        second = power_sum(weight_power=2, value_power=2) - mean * (
            2 * power_sum(weight_power=2, value_power=1) - mean * w2
        )
        third = power_sum(weight_power=3, value_power=3) - mean * (
            3 * power_sum(weight_power=3, value_power=2)
            - mean * (3 * power_sum(weight_power=3, value_power=1) - mean * w3)
        )
        return cls(mean, squares * is_nonconstant, np.maximum(second, 0) * is_nonconstant, third * is_nonconstant)


def compute_covariance_statistic(
    feature: Moments, outcome: Moments, weights: Floats, training_rows: Floats | None = None, has_exposure: bool = False
) -> CovarianceStatistic:
    """Centre within each block (the last axis of the moments), then sum over blocks.

    Given each block's number of `training_rows`, its feature is rescaled to that variance. This maximizes power for a
    weak signal, and stops random variation in shrinkage from weighting the blocks.

    If `has_exposure`, a row's variance may be proportional to its weight (as for a Poisson count), to its square, or in
    between, so the larger of the two moments is used.
    """
    feature_central, outcome_central = (
        _CentralMoments.from_moments(feature, weights),
        _CentralMoments.from_moments(outcome, weights),
    )
    effective_rows = safe_divide(weights[0] ** 2, weights[1])
    second, third = (
        safe_divide(feature_central.second_moment, weights[1]),
        safe_divide(feature_central.third_moment, weights[2]),
    )
    if has_exposure:
        cubes = feature.get_power_sum(weight_power=1, value_power=3) - feature_central.mean * (
            3 * feature.sum_of_squares - 2 * feature_central.mean * feature.total
        )
        second, exposure_third = (
            np.maximum(second, safe_divide(feature_central.sum_of_squares, weights[0])),
            safe_divide(cubes * (feature_central.sum_of_squares > 0), weights[0]),
        )
        third = np.where(np.abs(exposure_third) > np.abs(third), exposure_third, third)
        # Given its exposure, a sum of events is at least as skewed as a Poisson count. Censoring hides that.
        outcome_central = replace(
            outcome_central,
            third_moment=np.maximum(
                outcome_central.third_moment, safe_divide(outcome_central.second_moment**2, outcome.total)
            ),
        )
    variance = second * outcome_central.second_moment * safe_divide(effective_rows, effective_rows - 1)
    third = (
        third
        * outcome_central.third_moment
        * safe_divide(effective_rows**2, (effective_rows - 1) * np.maximum(effective_rows - 2, 1))
    )
    value = np.where(variance > 0, feature.cross_product - feature_central.mean * outcome.total, 0)
    if training_rows is not None:
        standard_deviation = np.sqrt(safe_divide(feature_central.sum_of_squares, weights[0] * training_rows))
        value, variance, third = (
            safe_divide(value, standard_deviation),
            safe_divide(variance, standard_deviation**2),
            safe_divide(third, standard_deviation**3),
        )
    return CovarianceStatistic(value.sum(axis=-1), variance.sum(axis=-1), third.sum(axis=-1))


def compute_regression_test(
    feature: Moments, outcome: Moments, weights: Floats, row_count: float
) -> tuple[Bools, Floats, Floats]:
    """Return whether `feature` is non-constant, its R² with `outcome`, and the p-value of the F-test."""
    feature_central, outcome_central = (
        _CentralMoments.from_moments(feature, weights),
        _CentralMoments.from_moments(outcome, weights),
    )
    norm_product = np.sqrt(feature_central.sum_of_squares) * np.sqrt(outcome_central.sum_of_squares)
    rsq = np.minimum(safe_divide(feature.cross_product - feature_central.mean * outcome.total, norm_product) ** 2, 1)
    p_value = np.where(row_count > 2, special.betaincc(0.5, np.maximum(row_count - 2, 1) / 2, rsq), 1.0)
    return feature_central.sum_of_squares > 0, rsq, p_value


def apply_benjamini_hochberg(p_values: Floats, false_discovery_rate: float) -> Bools:
    """Return the mask of hypotheses that the Benjamini-Hochberg procedure rejects."""
    from scipy.stats import false_discovery_control  # Deferred: importing scipy.stats takes about 0.4 s.

    # SciPy raises on NaN and on values outside [0, 1].
    adjusted = false_discovery_control(np.nan_to_num(p_values, nan=1.0).clip(0, 1))
    return np.atleast_1d(adjusted <= false_discovery_rate)


def compute_cluster_variance(scores: Floats, cluster: Ints, cluster_count: int) -> Floats:
    """Return the cluster-robust (CR0) variance of the sum of `scores` [target, row], as [target]."""
    cluster_sums = sum_by_group(scores, cluster, cluster_count)
    variance: Floats = np.einsum("tg,tg->t", cluster_sums, cluster_sums)
    return variance


class RowTest:
    """Covariance test of `outcome` [target, row] against per-row feature values, with independent rows."""

    def __init__(self, outcome: Floats, weights: Floats | None, block: Ints, has_exposure: bool = False) -> None:
        self._has_exposure, row_stats = has_exposure, Sums.from_rows(outcome, weights, False)
        rows = (np.flatnonzero(block == block_index) for block_index in np.unique(block))
        self._blocks = [
            (block_rows, row_stats.replace_data(row_stats.data.take(block_rows, axis=2))) for block_rows in rows
        ]
        self._outcome_moments = Moments.stack(
            self._compute_moments(values)[target] for target, values in enumerate(outcome)
        )
        totals = np.hstack([sums.sum_all_buckets().weight_powers[:, 0] for _, sums in self._blocks])
        self._weight_power_sums = np.broadcast_to(totals, (3, len(self._blocks)))

    def compute_statistic(self, feature: Floats) -> CovarianceStatistic:
        return compute_covariance_statistic(
            self._compute_moments(feature - feature[0]),
            self._outcome_moments,
            self._weight_power_sums,
            has_exposure=self._has_exposure,
        )

    def _compute_moments(self, values: Floats) -> Moments:
        return Moments.from_folds(Moments.from_buckets(values.take(rows)[None], sums) for rows, sums in self._blocks)


class GroupTest:
    """Covariance test for clustered rows: a `RowTest` of the group means, plus a within-group statistic."""

    def __init__(
        self, outcome: Floats, weights: Floats | None, block: Ints, group: Ints, has_exposure: bool = False
    ) -> None:
        self._weights, self._group = weights, group
        self._group_weight = np.bincount(group, weights).astype(np.float64)
        means = np.array([self._compute_group_means(target) for target in outcome])
        block_of_group = np.zeros(len(self._group_weight), np.intp)
        block_of_group[group] = block
        self._between_test = RowTest(means, self._group_weight, block_of_group, has_exposure)
        has_weight = np.ones(len(group), bool) if weights is None else weights > 0
        is_non_singleton = np.bincount(group, has_weight)[group] > 1
        self._non_singleton_rows = slice(None) if is_non_singleton.all() else np.flatnonzero(is_non_singleton)
        self._variance_inflation = is_non_singleton.sum() / max(
            int(np.count_nonzero(has_weight) - np.count_nonzero(self._group_weight)), 1
        )
        residuals = (outcome - means[:, group])[:, self._non_singleton_rows]
        within_weights = None if weights is None else weights[self._non_singleton_rows]
        self._within_test = (
            RowTest(residuals, within_weights, block[self._non_singleton_rows]) if is_non_singleton.any() else None
        )
        self._weighted_residuals = residuals if within_weights is None else residuals * within_weights

    def compute_statistic(self, feature: Floats) -> CovarianceStatistic:
        feature = feature - feature[0]
        means = self._compute_group_means(feature)
        between, group = self._between_test.compute_statistic(means), self._group[self._non_singleton_rows]
        deviations = feature[self._non_singleton_rows] - gather_values(means, group)
        if self._within_test is None or np.abs(deviations).max() <= 1e-12 * np.abs(means).max():
            return between
        within = self._within_test.compute_statistic(deviations)
        cluster_variance = compute_cluster_variance(deviations * self._weighted_residuals, group, len(means))
        variance = np.maximum(within.variance * self._variance_inflation, cluster_variance)
        return between + CovarianceStatistic(within.value, variance, within.third_moment * self._variance_inflation**2)

    def _compute_group_means(self, values: Floats) -> Floats:
        weighted = values if self._weights is None else values * self._weights
        return safe_divide(sum_by_group(weighted[None], self._group, len(self._group_weight))[0], self._group_weight)
