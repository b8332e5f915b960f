"""Reduce a survival outcome to a Poisson count whose exposure is the cumulative baseline hazard at the row's duration.

The baseline is estimated separately in each fold, as in a stratified Cox model. No row's event therefore affects
another fold's sums, and the sums remain additive over folds and partitions.
"""

from dataclasses import dataclass

import numpy as np

from crossframe.splits.folds import Folds
from crossframe.table.encoded import EncodedTable
from crossframe.utils.arrays import (
    Floats,
    Ints,
    compute_dot_product,
    make_stride_slice,
    safe_divide,
    take_sorted_sample,
)
from crossframe.utils.parallel import map_parallel

_MAX_ROWS = 20_000
_MAX_KNOTS = 256
_MIN_ROWS_PER_LEVEL = 10
_BIN_COUNT = 8
_QUANTILE_SAMPLE_ROWS = 512
_ITERATION_COUNT = 6


@dataclass(frozen=True)
class BaselineHazard:
    """Each fold's cumulative hazard: piecewise linear, with the values `hazards` at the knots `times`."""

    times: list[Floats]
    hazards: list[Floats]

    @classmethod
    def from_table(cls, table: EncodedTable, folds: Folds) -> "BaselineHazard":
        curves = map_parallel(
            lambda rows: _estimate_cumulative_hazard(table, rows), _group_rows_by_fold(folds), table.n_rows
        )
        return cls([times for times, _ in curves], [hazards for _, hazards in curves])

    def apply_exposure(self, table: EncodedTable, folds: Folds) -> EncodedTable:
        """Return `table` with each row's outcome divided by its cumulative baseline hazard."""
        assert table.durations is not None
        exposure = np.empty(table.n_rows)
        for rows, times, hazards in zip(_group_rows_by_fold(folds), self.times, self.hazards, strict=True):
            exposure[rows] = np.interp(table.durations[rows], times, hazards)
        return table.divide_by_exposure(exposure)


def _group_rows_by_fold(folds: Folds) -> list[Ints]:
    fold_ends = np.cumsum(np.bincount(folds.fold, minlength=folds.count))
    return np.split(np.argsort(folds.fold, kind="stable"), fold_ends[:-1])


def _estimate_cumulative_hazard(table: EncodedTable, rows: Ints) -> tuple[Floats, Floats]:
    """Return the knots and values of the Breslow estimator, scaled so that expected and observed events are equal.

    Relative risks come from backfitting one gamma frailty per input. Without them, the hazard would flatten as
    high-risk rows leave the risk set, which attenuates every effect.
    """
    assert table.durations is not None
    weights = np.ones(len(rows)) if table.weights is None else table.weights[rows]
    weights = safe_divide(weights * np.count_nonzero(weights), weights.sum())
    durations = table.durations[rows]
    events = table.outcome[0, rows] * weights
    if not events.any():
        return np.zeros(1), np.zeros(1)
    sample_slice = make_stride_slice(len(rows), _MAX_ROWS)
    if not events[sample_slice].any():
        sample_slice = slice(None)
    times, time_indices = np.unique(durations[sample_slice], return_inverse=True)
    events_by_time = np.bincount(time_indices, events[sample_slice])
    risk_scores = weights[sample_slice].copy()

    def compute_breslow_hazard() -> Floats:
        risk_set_totals = np.cumsum(np.bincount(time_indices, risk_scores)[::-1])[::-1]
        return np.cumsum(safe_divide(events_by_time, risk_set_totals))

    frailties = [
        _GammaFrailty(buckets, events[sample_slice]) for buckets in _compute_buckets(table, rows[sample_slice])
    ]
    for _ in range(_ITERATION_COUNT):
        row_hazards = compute_breslow_hazard()[time_indices]
        frailties = [frailty for frailty in frailties if frailty.refit(row_hazards, risk_scores)]
    knot_indices = np.flatnonzero(events_by_time)
    knot_indices = knot_indices[np.unique(np.linspace(0, len(knot_indices) - 1, _MAX_KNOTS).round().astype(np.intp))]
    times, hazards = times[knot_indices], compute_breslow_hazard()[knot_indices]
    expected_events = compute_dot_product(weights, np.interp(durations, times, hazards))
    return times, hazards * events.sum() / expected_events


def _compute_buckets(table: EncodedTable, rows: Ints) -> list[Ints]:
    """Return each input's buckets for `rows`: its levels if there are enough rows per level, or else quantile bins."""
    buckets = {
        name: levels.codes[rows]
        for name, levels in table.columns.levels.items()
        if len(levels.dictionary) * _MIN_ROWS_PER_LEVEL <= len(rows)
    }
    for name in table.columns.numbers:
        if name in buckets:
            continue
        numbers = table.columns.numbers[name][rows]
        sample = take_sorted_sample(numbers, _QUANTILE_SAMPLE_ROWS)
        if len(sample):
            edges = sample[np.arange(1, _BIN_COUNT) * len(sample) // _BIN_COUNT]
            buckets[name] = np.searchsorted(edges, numbers)
    return list(buckets.values())


class _GammaFrailty:
    """The hazard ratios of one input's buckets, as gamma random effects with mean 1 (a shared frailty model)."""

    def __init__(self, buckets: Ints, events: Floats) -> None:
        self._buckets = buckets
        self._observed_events = np.bincount(buckets, events)
        self._hazard_ratios = np.ones(len(self._observed_events))

    def refit(self, row_hazards: Floats, risk_scores: Floats) -> bool:
        """Update the posterior mean ratios and, in place, `risk_scores`. Return whether the variance is positive.

        The frailty variance is a moment estimate, from the excess of Pearson's chi-squared statistic over its null
        mean plus two standard deviations.
        """
        expected_events = np.bincount(self._buckets, row_hazards * risk_scores) / self._hazard_ratios
        degrees_of_freedom = np.count_nonzero(expected_events)
        chi_squared = safe_divide((self._observed_events - expected_events) ** 2, expected_events).sum()
        excess = chi_squared - degrees_of_freedom - 2 * np.sqrt(2 * degrees_of_freedom)
        variance = max(excess, 0) / expected_events.sum()
        previous_ratios = self._hazard_ratios
        self._hazard_ratios = (self._observed_events * variance + 1) / (expected_events * variance + 1)
        risk_scores *= (self._hazard_ratios / previous_ratios)[self._buckets]
        return bool(variance)
