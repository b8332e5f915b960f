"""Patterns in an input's values that nominate it to be dropped or left unencoded. None of them uses the outcome."""

import numpy as np

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey
from crossframe.splits.time_structure import Timeline
from crossframe.table.column_scan import are_serial
from crossframe.table.schema_inference import TableSpec
from crossframe.training.level_counts import LevelCounts
from crossframe.training.rows import TrainingRows
from crossframe.utils.arrays import Ints, compute_dot_product
from crossframe.utils.parallel import MemoCache

_MIN_NONMISSING_ROWS = 30
_MIN_NONMISSING_FRACTION = 0.005


class Nominator:
    """Sparse inputs are nominated only if `nominates_sparse`."""

    def __init__(
        self,
        spec: TableSpec,
        rows: TrainingRows,
        level_counts: LevelCounts,
        index: BucketIndex,
        timeline: Timeline | None,
        nominates_sparse: bool,
    ) -> None:
        self._spec, self._rows, self._level_counts, self._index = spec, rows, level_counts, index
        self._timeline, self._nominates_sparse = timeline, nominates_sparse
        self._inputs = {input_.name: input_ for input_ in spec.inputs}
        self._time_patterns: MemoCache[str, tuple[bool, bool]] = MemoCache()

    def find_pattern(self, name: str) -> str | None:
        """Describe the pattern that nominates the input to be dropped, or return None."""
        if self.is_sparse(name):
            return f"nearly always missing: only {self._count_values(name)} rows have a value"
        if self.has_new_values(name):
            return "a time index: later rows have values that no earlier row had"
        if self.is_serial(name):
            return "an ID: a sequence number of the rows or of their groups"
        if self._rows.split_choice.roles.get(self._inputs[name].column) == "metadata":
            return "load metadata: it differs between duplicates of one row"
        return None

    def depends_on_time(self, name: str) -> bool:
        """Return whether the input's effects could be period effects, which need not hold on later rows."""
        is_date = self._inputs[name].type == "date"
        return self._timeline is not None and (is_date or any(self._get_time_patterns(name)))

    def is_time_index(self, name: str) -> bool:
        """Return whether each value of the input belongs to one stretch of time."""
        return all(self._get_time_patterns(name))

    def has_new_values(self, name: str) -> bool:
        return self._get_time_patterns(name)[0]

    def is_sparse(self, name: str) -> bool:
        """Return whether so few rows have a value that each has high leverage."""
        min_count = min(_MIN_NONMISSING_ROWS, _MIN_NONMISSING_FRACTION * self._rows.summary.n_rows)
        return self._nominates_sparse and 0 < self._count_values(name) < min_count

    def is_serial(self, name: str) -> bool:
        """Return whether a numeric input is a serial number of rows or of groups."""
        if self._inputs[name].type != "number":
            return False
        if name not in self._rows.summary.levels:
            return name in self._spec.serial_columns
        if not self._level_counts.is_id(name):
            return False
        values = self._rows.summary.levels[name].dictionary.to_numpy(zero_copy_only=False)
        recurring_count, _ = self._level_counts.count_recurring_rows(name)
        return are_serial(values, recurring_count / 2)

    def find_sparse_rows(self) -> Ints:
        """Return the rows in which some sparse input has a value."""
        columns, has_value = self._rows.table.columns, np.zeros(self._rows.table.n_rows, bool)
        for name in filter(self.is_sparse, self._inputs):
            if name in columns.numbers:
                has_value |= ~np.isnan(columns.numbers[name])
            else:
                has_value |= np.asarray(columns.levels[name].dictionary.is_valid())[columns.levels[name].codes]
        return np.flatnonzero(has_value)

    def _count_values(self, name: str) -> int:
        summary = self._rows.summary
        if name in summary.numbers:
            return int(summary.numbers[name].sums.counts[0, 0])
        if not (dictionary := summary.levels[name].dictionary).null_count:
            return summary.n_rows
        return int(compute_dot_product(self._level_counts.get_counts(name), np.asarray(dictionary.is_valid())))

    def _get_time_patterns(self, name: str) -> tuple[bool, bool]:
        """Return whether later rows have new values, and whether consecutive rows share theirs."""
        return self._time_patterns.get_or_compute(name, self._detect_time_patterns)

    def _detect_time_patterns(self, name: str) -> tuple[bool, bool]:
        if self._timeline is None or not self._timeline.supports_validation:
            return False, False
        is_text = self._inputs[name].type == "text"
        buckets = self._index.get_buckets(BasisKey("levels" if is_text else "bins", name))
        is_autocorrelated = self._timeline.is_autocorrelated(buckets)
        # New levels that are mixed with old ones are new customers or products, not a time index.
        return (is_autocorrelated or not is_text) and self._timeline.has_new_values(buckets), is_autocorrelated
