"""A fitted period effect, and its removal from the sums that the coders are fitted on."""

from functools import cached_property

import numpy as np
from scipy.sparse import coo_array

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import AnyBasisKey, BasisKey
from crossframe.stats.families import Family
from crossframe.stats.sufficient import Sums
from crossframe.training.rows import TrainingRows
from crossframe.training.validator import Validator
from crossframe.utils.arrays import Bools, Floats, Ints, safe_divide

_MIN_MEAN_FRACTION = 0.02  # Keeps an effect finite on the link scale.


class PeriodEffect:
    """The period effect of each training set, on the basis `key`, and its value in `rows` to the nearest half-knot."""

    def __init__(
        self, key: BasisKey, validator: Validator, rows: TrainingRows, index: BucketIndex, family: Family
    ) -> None:
        self.key, self._validator, self._rows, self._index, self._family = key, validator, rows, index, family

    def compute_link_tables(self, masks: Bools) -> Floats:
        """Return the effects on the link scale, as [target, set, knot], for `masks` [set, fold]."""
        return self._family.to_link_effects(*self._stack_tables(masks), _MIN_MEAN_FRACTION)

    @cached_property
    def buckets(self) -> Ints:
        """Each row's half-knot."""
        return np.rint(2 * self._index.get_buckets(self.key)).astype(np.int32)

    def compute_link_offsets(self, mask: Bools) -> Floats:
        """Return the effect on the link scale, as [target, half-knot]."""
        return _add_midpoints(self.compute_link_tables(mask[None])[:, 0])

    def compute_net_outcome(self, mask: Bools) -> Floats:
        """Return the outcome [target, row], less the effect that was fitted on the folds in `mask`."""
        effects, _ = self._stack_tables(mask[None])
        return self._rows.table.outcome - _add_midpoints(effects[:, 0])[:, self.buckets]

    def adjust_sums(self, key: AnyBasisKey, masks: Bools, sums: Sums, squares: Floats) -> tuple[Sums, Floats]:
        """Return `sums` [set, bucket] and their Σ w·y² `squares` [target, set, 1], net of the period effect.

        `sums` may cover more rows than are in memory, so each bucket's mean effect is estimated from those that are.
        """
        (effects, means), folds = self._stack_tables(masks), self._rows.folds
        tables = _add_midpoints(effects)
        # One row per (fold, half-knot), and one column per (statistic, set). The first statistic is the weight.
        statistics = np.concatenate([np.ones_like(tables[:1]), tables])
        cell_statistics = np.einsum("sf,tsk->fkts", masks, statistics).reshape(-1, len(statistics) * len(masks))
        cells, weights = folds.fold * np.int32(tables.shape[2]) + self.buckets, self._rows.stats.weight[0]
        shape = sums.weight.shape[1], len(cell_statistics)
        bucket_sums = coo_array((weights, (self._index.get_buckets(key), cells)), shape) @ cell_statistics
        bucket_sums = bucket_sums.T.reshape(len(statistics), len(masks), -1)
        offsets = safe_divide(bucket_sums[1:], bucket_sums[0])

        net_sums = sums.replace_data(sums.data.copy())
        if self._family.is_multiplicative:
            net_sums.outcome[:] *= np.exp(-self._family.to_link_effects(offsets, means, _MIN_MEAN_FRACTION))
        else:
            net_means = safe_divide(sums.outcome, sums.weight) - offsets
            net_sums.outcome[:] = sums.weight * net_means.clip(*self._family.prediction_bounds)
        # Keep the within-bucket sum of squares, which can only overstate the noise, and so shrinks more.
        between_change = safe_divide(net_sums.outcome**2 - sums.outcome**2, sums.weight).sum(axis=2, keepdims=True)
        return net_sums, squares + between_change

    def _stack_tables(self, masks: Bools) -> tuple[Floats, Floats]:
        """Return the effects [target, set, knot], and the means [target, set, 1] that they are added to."""
        tables = [table for mask in masks if (table := self._validator.get_result(mask).period_table)]
        return np.stack([table.effects for table in tables], 1), np.stack([table.mean for table in tables], 1)


def _add_midpoints(tables: Floats) -> Floats:
    """Interleave the knots, on the last axis, with the means of adjacent knots."""
    doubled = tables.repeat(2, axis=-1)
    return (doubled[..., :-1] + doubled[..., 1:]) / 2
