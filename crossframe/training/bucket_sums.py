"""Sufficient statistics by fold and bucket."""

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import AnyBasisKey
from crossframe.stats.sufficient import Sums, Totals
from crossframe.training.bases import InputBases
from crossframe.training.rows import TrainingRows
from crossframe.utils.arrays import sum_by_group
from crossframe.utils.parallel import MemoCache


class BucketSums:
    """Sums on a level basis come from the summary and are exact. Other sums cover only `rows.table`."""

    def __init__(self, rows: TrainingRows, input_bases: InputBases, index: BucketIndex) -> None:
        self._rows, self._input_bases, self._index = rows, input_bases, index
        self._sums: MemoCache[AnyBasisKey, Sums] = MemoCache()

    def is_summarized(self, key: AnyBasisKey) -> bool:
        return key.kind == "levels"

    def get_totals(self, key: AnyBasisKey) -> Totals:
        """Return the totals of the rows that `get_sums(key)` covers."""
        return self._rows.summary.totals if self.is_summarized(key) else self._rows.totals

    def get_sums(self, key: AnyBasisKey) -> Sums:
        if key.kind == "pair":  # Memoizing every candidate pair would take too much memory.
            return self._compute_sums(key)
        return self._sums.get_or_compute(key, self._compute_sums)

    def _compute_sums(self, key: AnyBasisKey) -> Sums:
        size, folds = self._index.get_basis(key).size, self._rows.folds
        if key.kind != "levels":
            return self._rows.stats.sum_by_bucket(self._index.get_buckets(key), size, folds.fold, folds.count)
        sums, buckets = self._rows.summary.levels[key.input].sums, self._input_bases.get_pooling_map(key.input)
        if buckets is None:
            return sums
        pooled = sum_by_group(sums.data.reshape(-1, len(buckets) + 1)[:, :-1], buckets, size)
        return sums.replace_data(pooled.reshape(*sums.data.shape[:2], size))
