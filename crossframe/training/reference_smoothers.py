"""Smoothers for the bucket sizes of all rows. They do not depend on the outcome, so all training sets share them."""

import numpy as np

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import AnyBasisKey
from crossframe.stats.smoothers import Smoother, build_bin_smoother, build_substring_smoother
from crossframe.training.rows import TrainingRows
from crossframe.utils.arrays import Floats, safe_divide, sum_by_group
from crossframe.utils.parallel import MemoCache

_LEVEL_SMOOTHING_ROWS = 4


class ReferenceSmoothers:
    def __init__(self, rows: TrainingRows, index: BucketIndex) -> None:
        self._rows, self._index = rows, index
        self._smoothers: MemoCache[AnyBasisKey, tuple[Floats, Smoother]] = MemoCache()

    def get_smoother(self, key: AnyBasisKey) -> tuple[Floats, Smoother]:
        """Return the sizes of the bins (for a word basis, of the levels), and the smoother for those sizes."""
        return self._smoothers.get_or_compute(key, self._build_smoother)

    def _build_smoother(self, key: AnyBasisKey) -> tuple[Floats, Smoother]:
        weights, buckets = self._rows.stats.row_weight, self._index.get_buckets(key)
        weights = safe_divide(weights * np.count_nonzero(weights), weights.sum())
        if key.kind == "bins":
            size = sum_by_group(weights, buckets, self._index.get_basis(key).size)
            return size, build_bin_smoother(size)
        incidence = self._index.get_design_matrix(key).factors[0]
        size = sum_by_group(weights, buckets, incidence.shape[0])
        size /= size + _LEVEL_SMOOTHING_ROWS
        return size, build_substring_smoother(size, incidence)
