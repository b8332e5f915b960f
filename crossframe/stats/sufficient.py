"""Sufficient statistics that are additive across folds and partitions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crossframe.utils.arrays import Bools, Floats, Ints, compute_flat_index, make_chunk_slices, sum_by_group


@dataclass(frozen=True)
class Sums:
    """`data` is [statistic, fold, bucket]. With weight w and outcome y, the statistics are:

    w (or, if `weighted`: w, w², w³ and w > 0), then w·y for each target, then perhaps w·y² for each. If
    `has_exposure`, w includes the exposure, and the weight without it comes before w·y.
    """

    data: Floats
    weighted: bool
    target_count: int
    has_exposure: bool = False

    @classmethod
    def from_rows(
        cls, outcome: Floats, weights: Floats | None, squares: bool, exposure: Floats | None = None
    ) -> "Sums":
        """Return statistics with one fold and one bucket per row. If `squares`, include w·y²."""
        base_weights = np.ones(outcome.shape[1]) if weights is None else weights
        if weights is None and exposure is None:
            statistics = [base_weights, *outcome]
        else:
            w, unexposed_weights = (base_weights, []) if exposure is None else (base_weights * exposure, [base_weights])
            statistics = [w, w * w, w * w * w, base_weights > 0, *unexposed_weights, *(outcome * w)]
        if squares:
            statistics += list(statistics[-len(outcome) :] * outcome)
        return cls(
            np.stack(statistics)[:, None],
            weights is not None or exposure is not None,
            len(outcome),
            exposure is not None,
        )

    @property
    def weight(self) -> Floats:
        weight: Floats = self.data[0]
        return weight

    @property
    def row_weight(self) -> Floats:
        """The weight without exposure, for computations that must not depend on the outcome."""
        weight: Floats = self.data[4 if self.has_exposure else 0]
        return weight

    @property
    def weight_powers(self) -> Floats:
        """w, w² and w³, or w alone where they are all equal."""
        return self.data[: 3 if self.weighted else 1]

    @property
    def counts(self) -> Floats:
        """The number of rows with positive weight."""
        counts: Floats = self.data[3 if self.weighted else 0]
        return counts

    @property
    def outcome(self) -> Floats:
        start = 4 + self.has_exposure if self.weighted else 1
        return self.data[start : start + self.target_count]

    @property
    def outcome_squares(self) -> Floats:
        return self.data[-self.target_count :]

    def replace_data(self, data: Floats) -> "Sums":
        return Sums(data, self.weighted, self.target_count, self.has_exposure)

    def sum_folds(self, training_sets: Bools) -> "Sums":
        """Sum each training set's folds. Subtracting a fold from the total would risk catastrophic cancellation."""
        return self.replace_data(np.einsum("kf,sfc->skc", training_sets.astype(np.float64), self.data))

    def sum_all_folds(self) -> "Sums":
        return self.replace_data(self.data.sum(axis=1, keepdims=True))

    def sum_all_buckets(self) -> "Sums":
        return self.replace_data(self.data.sum(axis=2, keepdims=True))

    def sum_by_bucket(self, buckets: Ints, bucket_count: int, fold: Ints | None = None, fold_count: int = 1) -> "Sums":
        """Aggregate the per-row statistics of `from_rows` by fold and bucket."""
        keys = buckets if fold is None else compute_flat_index(fold, buckets, (fold_count, bucket_count))
        data = sum_by_group(self.data[:, 0], keys, fold_count * bucket_count)
        return self.replace_data(data.reshape(len(data), fold_count, bucket_count))

    def sum_leave_one_out(self, buckets: Ints | None = None) -> "Sums":
        """For each row, sum all other rows (of its bucket, given `buckets`), as a prefix sum plus a suffix sum."""
        order = np.arange(self.data.shape[2]) if buckets is None else np.argsort(buckets, kind="stable")

        def sum_preceding(order: Ints) -> Floats:
            rows, cumulative_sums = self.data[:, 0, order], np.zeros((len(self.data), len(order)))
            if buckets is None:
                cumulative_sums[:, order[1:]] = rows.cumsum(axis=1)[:, :-1]
            else:
                keys = buckets[order]
                within = pd.DataFrame(rows.T).groupby(keys, sort=False).cumsum().to_numpy().T
                cumulative_sums[:, order[1:]] = np.where(keys[1:] == keys[:-1], within[:, :-1], 0)
            return cumulative_sums

        return self.replace_data((sum_preceding(order) + sum_preceding(order[::-1]))[:, None])


_MAX_POWER = 3
_CROSS_PRODUCT_INDEX = _MAX_POWER * _MAX_POWER


@dataclass(frozen=True)
class Moments:
    """The sufficient statistics for scoring a column e: Σ wᵖ·eᵏ for p and k from 1 to 3, and Σ w·e·y.

    Each is an array that ends in [target, fold], until the folds are summed. `packed` holds them side by side.
    """

    packed: Floats

    @classmethod
    def zeros(cls, *shape: int) -> "Moments":
        return cls(np.zeros((*shape, _CROSS_PRODUCT_INDEX + 1)))

    @classmethod
    def stack(cls, columns: Iterable["Moments"]) -> "Moments":
        return cls(np.array([column.packed for column in columns]))

    @classmethod
    def from_folds(cls, folds: Iterable["Moments"]) -> "Moments":
        return cls(np.concatenate([fold.packed for fold in folds], axis=-2))

    @classmethod
    def from_buckets(cls, values: Floats, sums: Sums, targets: slice = slice(None)) -> "Moments":
        """Compute the moments of `values` [..., fold, bucket], which are constant within a bucket."""
        outcome, weights = sums.outcome[targets], sums.weight_powers
        *leading, fold_count, bucket_count = values.shape
        moments = cls.zeros(*leading, len(outcome) or 1, fold_count)
        by_power = moments.packed[..., :_CROSS_PRODUCT_INDEX].reshape(
            *moments.cross_product.shape, _MAX_POWER, _MAX_POWER
        )
        for chunk in make_chunk_slices(bucket_count, 2 * fold_count):
            chunk_values = values[..., chunk]
            powers = np.empty((_MAX_POWER, *chunk_values.shape))
            _write_powers(chunk_values, powers)
            by_power += np.einsum("pfc,k...fc->...fpk", weights[:, :, chunk], powers)[..., None, :, :, :]
            moments.cross_product[..., : len(outcome), :] += np.einsum(
                "tfc,...fc->...tf", outcome[:, :, chunk], chunk_values
            )
        return moments

    @classmethod
    def from_rows(
        cls, values: Floats, row_stats: Sums, fold: Ints, fold_count: int, targets: slice = slice(None)
    ) -> "Moments":
        """Compute the moments of per-row `values`. `row_stats` comes from `Sums.from_rows`."""
        outcome, weights = row_stats.outcome[targets, 0], row_stats.weight_powers[:, 0]
        powers = _MAX_POWER * len(weights)
        sums = np.zeros((powers + len(outcome), fold_count))
        for chunk in make_chunk_slices(len(values), len(sums) // 4 + 1):
            chunk_values = values[chunk]
            terms = np.empty((len(sums), len(chunk_values)))
            _write_powers(chunk_values, terms)
            if row_stats.weighted:
                terms[:powers] = (weights[:, None, chunk] * terms[:_MAX_POWER]).reshape(powers, -1)
            np.multiply(outcome[:, chunk], chunk_values, out=terms[powers:])
            sums += sum_by_group(terms, fold[chunk], fold_count)
        moments = cls.zeros(len(outcome) or 1, fold_count)
        moments.packed[..., :_CROSS_PRODUCT_INDEX] = np.tile(sums[:powers].T, _CROSS_PRODUCT_INDEX // powers)
        moments.cross_product[: len(outcome)] = sums[powers:]
        return moments

    def apply_affine_map(self, base: Floats, slope: Floats, sums: Sums, target: int) -> "Moments":
        """Return the moments of `base` + `slope` · e. Both, like these moments and `sums`, are by fold and bucket."""
        powers = self.packed[0, :, :_CROSS_PRODUCT_INDEX].T.reshape(_MAX_POWER, _MAX_POWER, *base.shape)[
            : len(sums.weight_powers)
        ]
        first_power, second_power, third_power = (
            powers.swapaxes(0, 1) * slope ** np.arange(1, _MAX_POWER + 1)[:, None, None, None]
        )
        added = np.stack(
            [
                first_power,
                second_power + 2 * base * first_power,
                third_power + 3 * base * (second_power + base * first_power),
            ],
            axis=1,
        )
        moments = Moments.from_buckets(base, sums, slice(target, target + 1))
        moments.packed[0, :, :_CROSS_PRODUCT_INDEX] += np.tile(
            added.sum(axis=-1).reshape(-1, len(base)).T, _MAX_POWER // len(powers)
        )
        moments.cross_product[0] += (slope * self.cross_product[target].reshape(base.shape)).sum(axis=1)
        return moments

    def get_power_sum(self, *, weight_power: int, value_power: int) -> Floats:
        """Return Σ wᵖ·eᵏ for p = `weight_power` and k = `value_power`."""
        return self.packed[..., _MAX_POWER * (weight_power - 1) + value_power - 1]

    @property
    def total(self) -> Floats:
        """Σ w·e."""
        return self.get_power_sum(weight_power=1, value_power=1)

    @property
    def sum_of_squares(self) -> Floats:
        """Σ w·e²."""
        return self.get_power_sum(weight_power=1, value_power=2)

    @property
    def cross_product(self) -> Floats:
        """Σ w·e·y."""
        return self.packed[..., _CROSS_PRODUCT_INDEX]

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.packed + other.packed)

    def __getitem__(self, leading: int | Ints) -> "Moments":
        return Moments(self.packed[leading])

    def sum_folds(self, keepdims: bool = False) -> "Moments":
        summed = self.packed.sum(axis=-2, keepdims=True)
        return Moments(summed if keepdims else summed[..., 0, :])

    def sum_blocks(self, starts: Ints) -> "Moments":
        """Sum the folds between consecutive indices in `starts`."""
        return Moments(np.add.reduceat(self.packed, starts, axis=-2))


def _write_powers(values: Floats, out: Floats) -> None:
    out[0] = values
    np.multiply(values, values, out=out[1])
    np.multiply(out[1], values, out=out[2])


@dataclass(frozen=True)
class Totals:
    """Each fold's sums over all buckets, and each target's own moments."""

    sums: Sums
    outcome: Moments

    @classmethod
    def from_rows(cls, row_stats: Sums, outcome: Floats, fold: Ints, fold_count: int) -> "Totals":
        by_target = [
            Moments.from_rows(values, row_stats, fold, fold_count, slice(target, target + 1))[0]
            for target, values in enumerate(outcome)
        ]
        sums = row_stats.replace_data(sum_by_group(row_stats.data[:, 0], fold, fold_count)[..., None])
        return cls(sums, Moments.stack(by_target) if by_target else Moments.zeros(1, fold_count))

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.sums.replace_data(self.sums.data + other.sums.data), self.outcome + other.outcome)
