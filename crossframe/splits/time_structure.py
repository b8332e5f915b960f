"""Divide time into blocks, and measure how an input's values change from block to block. No outcome is used."""

from collections.abc import Sequence

import numpy as np

from crossframe.table.encoded import EncodedTable
from crossframe.table.time_column import TimeSpec
from crossframe.utils.arrays import Floats, Ints, compute_dot_product, safe_divide

BLOCK_COUNT = 8
# An interval is one or more whole periods, and is the independent unit in forward validation.
INTERVALS_PER_BLOCK = 4
FIRST_TEST_BLOCK = 3
_SAMPLE_ROWS = 50_000
_NEW_VALUE_FRACTION = 0.3
_MIN_AUTOCORRELATION = 0.9


class Timeline:
    """A time-ordered sample, `rows`, of `table`."""

    def __init__(self, table: EncodedTable, time_spec: TimeSpec) -> None:
        assert table.times is not None
        self._table, self._time_spec, self.times = table, time_spec, table.times
        is_usable = ~np.isnan(table.times) if table.weights is None else ~np.isnan(table.times) & (table.weights > 0)
        # Sampling and ties are random: a stride or the file's order could alias with the units of a panel.
        rows = np.flatnonzero(is_usable)
        rows = np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE_ROWS), replace=False)
        self.rows = rows[np.argsort(table.times[rows], kind="stable")]
        self._periods: Floats = time_spec.to_periods(table.times[self.rows])
        self._period = np.cumsum(np.diff(self._periods, prepend=self._periods[:1]) != 0)
        self._n_periods = int(self._period.max(initial=-1)) + 1
        self._intervals = intervals = self.assign_intervals(self.rows)
        self._block = intervals // INTERVALS_PER_BLOCK
        self.supports_validation = (
            len(np.unique(intervals)) > FIRST_TEST_BLOCK + 1 and intervals[-1] >= FIRST_TEST_BLOCK * INTERVALS_PER_BLOCK
        )

    def assign_intervals(self, rows: Ints) -> Ints:
        """Return the interval of each of `rows`. Intervals have about equal row counts, and never split a period."""
        ranks = np.searchsorted(self._periods, self._time_spec.to_periods(self.times[rows]))
        interval_count = BLOCK_COUNT * INTERVALS_PER_BLOCK
        return np.minimum(ranks * interval_count // max(len(self.rows), 1), interval_count - 1)

    def list_interval_times(self) -> tuple[float, ...]:
        """Return the first time of each nonempty interval, and then the last time."""
        starts = np.unique(self._intervals, return_index=True)[1]
        return tuple(self.times[self.rows[[*starts, -1]]].tolist())

    def count_by_interval(self, buckets: Ints, bucket_count: int) -> Floats:
        """Return the row counts [interval, bucket] of the nonempty intervals, for the `buckets` of `rows`."""
        cell_count = BLOCK_COUNT * INTERVALS_PER_BLOCK * bucket_count
        counts = np.bincount(self._intervals * bucket_count + buckets, minlength=cell_count).reshape(-1, bucket_count)
        return counts[counts.any(axis=1)].astype(np.float64)

    def has_new_values(self, buckets: Ints) -> bool:
        """Whether, in some later block, far more rows than expected are in `buckets` that no earlier row is in."""
        rates, row_counts = self._compute_excess_new_rates(buckets, range(FIRST_TEST_BLOCK, BLOCK_COUNT))
        return bool((rates - 1 / np.sqrt(row_counts) > _NEW_VALUE_FRACTION).any())  # Less two standard errors.

    def is_autocorrelated(self, buckets: Ints) -> bool:
        """Whether consecutive rows nearly always share `buckets` [table row], by Cohen's kappa."""
        buckets = buckets[self.rows]
        chance = ((np.bincount(buckets) / max(len(buckets), 1)) ** 2).sum()
        change_count = np.count_nonzero(buckets[1:] != buckets[:-1])
        return bool(change_count < (1 - _MIN_AUTOCORRELATION) * (1 - chance) * (len(buckets) - 1))

    def compute_new_level_rate(self, name: str) -> float:
        """Return the largest excess, over its Good-Turing estimate, of a block's fraction of new-level rows."""
        codes = self._table.columns.levels[name].codes
        return float(self._compute_excess_new_rates(codes, range(2, BLOCK_COUNT))[0].max(initial=0))

    def has_high_new_level_rate(self, name: str) -> bool:
        """Whether the last quarter's fraction of rows with new levels far exceeds its Good-Turing estimate."""
        rates, _ = self._compute_excess_new_rates(self._table.columns.levels[name].codes, [BLOCK_COUNT - 2])
        return bool((rates > _NEW_VALUE_FRACTION / 2).any())

    def compute_intraclass_correlation(self, buckets: Ints) -> tuple[float, int]:
        """Return the intraclass correlation of `buckets` within periods, and the number of periods."""
        bucket_count, n_periods = int(buckets.max(initial=0)) + 1, self._n_periods
        counts = np.bincount(self._period * bucket_count + buckets, minlength=n_periods * bucket_count).reshape(
            -1, bucket_count
        )
        sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
        pair_count, expected_agreement = (
            compute_dot_product(sizes, sizes - 1),
            safe_divide(compute_dot_product(totals, totals - 1), len(buckets) * (len(buckets) - 1)),
        )
        if not self.supports_validation or not pair_count or expected_agreement == 1:
            return 0.0, n_periods
        agreement = (counts * (counts - 1)).sum() / pair_count
        return max(float((agreement - expected_agreement) / (1 - expected_agreement)), 0.0), n_periods

    def _compute_excess_new_rates(self, codes: Ints, first_blocks: Sequence[int]) -> tuple[Floats, Floats]:
        """Cut the rows before each of `first_blocks`, and return two arrays over the segments after the first.

        They are the fraction of rows with a new value of `codes` [table row], less its Good-Turing estimate, and the
        row count.
        """
        starts = np.unique(np.searchsorted(self._block, first_blocks)).tolist()
        codes = codes[self.rows]
        initial_codes, *segments = np.split(codes, starts)
        counts, results = np.bincount(initial_codes, minlength=int(codes.max(initial=0)) + 1), []
        for start, segment in zip(starts, segments, strict=True):
            segment_counts = np.bincount(segment, minlength=len(counts))
            if start and len(segment):
                new_fraction = segment_counts[counts == 0].sum() / len(segment)
                results.append((new_fraction - np.count_nonzero(counts == 1) / start, len(segment)))
            counts += segment_counts
        rates, row_counts = np.array(results, np.float64).reshape(-1, 2).T
        return rates, row_counts
