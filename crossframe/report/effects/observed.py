"""The outcome as observed in each bucket, with no shrinkage: what a reader can check against the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, Ints, make_stride_slice, safe_divide, sum_by_group

_MAX_VARIANCE_ROWS = 100_000

# Sums values [statistic, row] of the rows in a slice, as [statistic, bucket].
BucketSummer = Callable[[Floats, slice], Floats]


@dataclass(frozen=True)
class ObservedMeans:
    """Each bucket's `rows` and `weight`, and its `mean` with its `standard_error`, as [target, bucket].

    With an exposure, `weight` is the exposure. For survival it is the time at risk, and `mean` the events per unit.
    """

    rows: Floats
    weight: Floats
    mean: Floats
    standard_error: Floats


class ObservedOutcome:
    """The outcome of the rows in memory, as a ratio of sums."""

    def __init__(self, context: FitContext) -> None:
        table, self._groups = context.table, context.groups
        self._offsets = np.array(context.spec.outcome_offsets)[:, None]
        weights = np.ones(table.n_rows) if table.weights is None else table.weights
        if table.durations is None:
            denominator = weights if table.outcome_weights is None else table.outcome_weights
            numerator = table.outcome * denominator
        else:
            numerator, denominator = (table.outcome > 0) * weights, table.durations * weights
        self._terms = np.vstack([weights > 0, denominator, numerator])

    def summarize(self, sum_by_bucket: BucketSummer, design_effect: Floats | float) -> ObservedMeans:
        sums = sum_by_bucket(self._terms, slice(None))
        rows, weight, mean = sums[0], sums[1], safe_divide(sums[2:], sums[1])
        sample = make_stride_slice(self._terms.shape[1], _MAX_VARIANCE_ROWS)
        is_counted, denominator, numerator = self._terms[0, sample], self._terms[1, sample], self._terms[2:, sample]
        moments = sum_by_bucket(np.vstack([is_counted, denominator**2, numerator**2, numerator * denominator]), sample)
        squares, products = np.split(moments[2:], 2)
        row_variance = safe_divide(np.maximum(squares - 2 * mean * products + mean**2 * moments[1], 0), moments[0])
        standard_error = safe_divide(np.sqrt(row_variance * rows * design_effect), weight)
        return ObservedMeans(rows, weight, mean + self._offsets, standard_error)

    def summarize_codes(self, codes: Ints, bucket_count: int, design_effect: Floats | float) -> ObservedMeans:
        return self.summarize(lambda values, rows: sum_by_group(values, codes[rows], bucket_count), design_effect)

    def summarize_all(self) -> ObservedMeans:
        codes, design_effect = np.zeros(self._terms.shape[1], np.intp), np.ones(1)
        if self._groups is not None and len(codes):
            denominator, numerator = self._terms[1], self._terms[2:]
            residuals = numerator - safe_divide(numerator.sum(axis=1, keepdims=True), denominator.sum()) * denominator
            design_effect = compute_design_effect(self._groups, codes, residuals)
        return self.summarize_codes(codes, 1, design_effect)


def compute_design_effect(groups: Ints, buckets: Ints, residuals: Floats) -> Floats:
    """Return the variance inflation of bucket means due to intra-cluster correlation, with shape [target, 1].

    It is the ratio of the cluster-robust variance to the variance under independence, and at least 1.
    """
    clusters, cluster_keys = pd.factorize(groups.astype(np.int64) * (int(buckets.max()) + 1) + buckets)
    clustered_variance = (sum_by_group(residuals, clusters, len(cluster_keys)) ** 2).sum(axis=1)
    independent_variance = (residuals**2).sum(axis=1)
    return np.maximum(safe_divide(clustered_variance, independent_variance), 1)[:, None]
