"""Row counts by level, and the ID detection and rare-level pooling that depend only on them."""

import numpy as np

from crossframe.splits.folds import Folds
from crossframe.table.schema_inference import TableSpec
from crossframe.training.summary import Summary
from crossframe.utils.arrays import Bools, Floats, compute_dot_product
from crossframe.utils.parallel import MemoCache

_MIN_ID_LEVELS = 10
_MIN_RECURRING_FRACTION = 0.01


class LevelCounts:
    def __init__(self, spec: TableSpec, summary: Summary, folds: Folds, rare_count: int) -> None:
        self._summary, self._folds, self._rare_count = summary, folds, rare_count
        self._inputs = {input_.name: input_ for input_ in spec.inputs}
        self._counts: MemoCache[str, Floats] = MemoCache()
        self._is_id: MemoCache[str, bool] = MemoCache()

    def get_counts(self, name: str) -> Floats:
        return self._counts.get_or_compute(name, lambda _: self._summary.levels[name].sums.counts.sum(axis=0)[:-1])

    def is_id(self, name: str) -> bool:
        """Return whether almost no row's level occurs in another fold, so that no effect can be estimated."""
        return self._is_id.get_or_compute(name, self._detect_id)

    def get_unpooled_mask(self, name: str) -> Bools | None:
        """Return which levels get a bucket of their own, or None if all do."""
        if self.is_id(name):
            return np.asarray(self._summary.levels[name].dictionary.is_null())
        if self._rare_count and self._inputs[name].is_primary:
            return self.get_counts(name) > self._rare_count
        return None

    def count_recurring_rows(self, name: str) -> tuple[float, float]:
        """Return the number of rows whose level occurs in another fold, and the number of non-missing rows.

        With one fold or leave-one-out, an occurrence in any other row counts.
        """
        summary, counts = self._summary.levels[name], self.get_counts(name)
        fold_counts = summary.sums.counts[:, :-1]
        max_fold_counts = 1 if self._folds.count == 1 or self._folds.leave_one_out else fold_counts.max(axis=0)
        if summary.dictionary.null_count:
            counts = counts * np.asarray(summary.dictionary.is_valid())
        return compute_dot_product(counts, counts > max_fold_counts), float(counts.sum())

    def _detect_id(self, name: str) -> bool:
        counts, summary = self.get_counts(name), self._summary.levels[name]
        # Fast path: in most columns, the first two levels are frequent and occur in several folds.
        spans_folds = np.count_nonzero(summary.sums.counts[:, :2], axis=0) > 1
        if len(counts) > 1 and spans_folds.all() and counts[:2].min() > _MIN_RECURRING_FRACTION * self._summary.n_rows:
            return False
        recurring_count, nonmissing_count = self.count_recurring_rows(name)
        if self._inputs[name].part == "weekday" or not nonmissing_count:
            return False
        if np.count_nonzero(counts) >= _MIN_ID_LEVELS:
            return recurring_count < _MIN_RECURRING_FRACTION * nonmissing_count
        return recurring_count == 0 and np.count_nonzero(counts > 1) > 1 + summary.dictionary.null_count
