"""Each row's fold, and the training sets that the folds need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from crossframe.errors import format_list, format_value
from crossframe.stats.quantiles import compute_quantile_edges
from crossframe.table.hashing import mix_hash
from crossframe.table.roles import Role
from crossframe.utils.arrays import Bools, Floats, Hashes, Ints, make_chunk_slices, take_sorted_sample

_STRATUM_COUNT = 16
_MAX_BLOCKS = 10  # Each block of the prequential test costs one fit.


@dataclass(frozen=True)
class TrainingSets:
    """The distinct training sets of a split, as `masks` [set, fold]. The last has all rows, and is the plan's.

    Fold j is encoded from set `oof_set_index[j]`. For the prequential test, folds are grouped into ordered blocks
    (`block_index`), and fold j is encoded from set `prequential_set_index[j]`, which holds only earlier blocks.
    """

    masks: Bools
    oof_set_index: Ints
    prequential_set_index: Ints
    block_index: Ints

    def is_prequential_only(self, mask: Bools) -> bool:
        """Whether the training set `mask` is used only by the prequential test, where an approximate fit suffices."""
        return not (self.masks[[*self.oof_set_index, -1]] == mask).all(axis=1).any()


@dataclass(frozen=True)
class Folds:
    """Each row's `fold`, and each fold's training folds as `train_fold_mask` [fold, fold].

    Under `leave_one_out`, the folds are used only for scoring, tuning and coders with no closed form. Rows with the
    same `group` may have correlated errors.
    """

    fold: Ints
    train_fold_mask: Bools
    stratified: bool = False
    leave_one_out: bool = False
    group: Ints | None = None

    @property
    def count(self) -> int:
        return len(self.train_fold_mask)

    @cached_property
    def training_sets(self) -> TrainingSets:
        if self.count == 1:  # Without an outcome, no cross-fitting is needed.
            return TrainingSets(np.ones((1, 1), bool), *np.zeros((3, 1), np.intp))
        block = np.arange(self.count) * min(self.count, _MAX_BLOCKS) // self.count
        preceding_masks = [
            self.train_fold_mask[block == block_index].all(axis=0) & (block < block_index)
            for block_index in range(block[-1] + 1)
        ]
        index_by_mask: dict[bytes, int] = {}
        masks = [*self.train_fold_mask, *preceding_masks, np.ones(self.count, bool)]
        set_indices = np.array([index_by_mask.setdefault(mask.tobytes(), len(index_by_mask)) for mask in masks])
        distinct_masks = np.frombuffer(b"".join(index_by_mask), bool).reshape(len(index_by_mask), self.count)
        return TrainingSets(distinct_masks, set_indices[: self.count], set_indices[self.count + block], block)


@dataclass(frozen=True)
class SplitChoice:
    """How rows were assigned to folds, and why. `str` returns a one-line description.

    Attributes
    ----------
    name : str
        The requested split, or the one that `auto` selected: `stratified`, `copies`, `periods` or `grouped`.
    reason : str
        Why this split was selected.
    by : str or None
        The column that determines each row's fold.
    grouped : bool
        Whether significance tests treat groups of rows as the independent units.
    time : str or None
        The time column.
    uncoded : dict of str to str
        The inputs that are excluded from target encoding, each with the reason.
    roles : dict of str to str
        The roles that the split inferred, by column: `group`, or `metadata` if duplicates of one row differ in it.
    """

    name: str
    reason: str
    by: str | None = None
    grouped: bool = False
    time: str | None = None
    uncoded: dict[str, str] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)

    def __str__(self) -> str:
        by_text = "" if self.by is None else f" by {format_value(self.by)}"
        time = "" if self.time is None else f" The time is {format_value(self.time)}."
        uncoded = f" Not coded: {format_list(self.uncoded, 8)}." if self.uncoded else ""
        return f"{self.name}{by_text}: {self.reason}.{time}{uncoded}"


@dataclass(frozen=True)
class SplitResult:
    folds: Folds
    choice: SplitChoice


def make_kfold_mask(fold_count: int) -> Bools:
    return ~np.eye(fold_count, dtype=bool)


def make_forward_chaining_mask(fold_count: int) -> Bools:
    return np.tri(fold_count, k=-1, dtype=bool)


def assign_stratified_folds(outcome: Floats, fold_count: int, rng: np.random.Generator) -> Ints:
    """Shuffle the rows, sort them by outcome stratum, and assign them to folds round-robin."""
    n_rows, get_stratum = outcome.shape[1], _make_stratifier(outcome)
    # One sort of (stratum, random bits, row) packed in 64 bits is several times faster than a shuffle.
    keys = np.asarray(rng.bit_generator.random_raw(n_rows), np.uint64)
    for chunk in make_chunk_slices(n_rows, 4):
        chunk_keys = keys[chunk]
        chunk_keys &= np.uint64(0x00FF_FFFF_0000_0000)
        chunk_keys |= np.arange(chunk.start, chunk.start + len(chunk_keys), dtype=np.uint64)
        chunk_keys |= np.left_shift(get_stratum(outcome[:, chunk]), 56, dtype=np.uint64)
    keys.sort()
    keys &= np.uint64(0xFFFF_FFFF)
    fold, sorted_rows = np.empty(n_rows, np.int16), keys.view(np.int64)
    for offset, label in enumerate(rng.permutation(fold_count)):
        fold[sorted_rows[offset::fold_count]] = label
    return fold


def _make_stratifier(outcome: Floats) -> Callable[[Floats], Ints]:
    """Return a function from targets to strata: the class, or else the quantile bin of the first target."""
    first_rows = outcome[:, :_STRATUM_COUNT]
    if not len(outcome) or (
        len(outcome) > 1 and (first_rows.sum(axis=0) == 1).all() and np.isin(first_rows, (0, 1)).all()
    ):
        return lambda targets: np.einsum("t,tr->r", np.arange(len(outcome)), targets).astype(np.uint8)
    edges = compute_quantile_edges(take_sorted_sample(outcome[0], 4096), _STRATUM_COUNT, include_minimum=True)
    return lambda targets: (targets[:1] > edges[:, None]).view(np.uint8).sum(axis=0, dtype=np.uint8)


def assign_grouped_folds(group: Ints, fold_count: int, rng: np.random.Generator) -> Ints:
    """Assign whole groups to folds in snake order, largest first, to balance the fold sizes."""
    sizes = np.bincount(group)
    order = rng.permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    snake_order = np.concatenate([np.arange(fold_count), np.arange(fold_count)[::-1]])
    fold = np.empty(len(sizes), np.int16)
    fold[order] = snake_order[np.arange(len(sizes)) % (2 * fold_count)]
    return fold[group]


def assign_hashed_folds(hashes: Hashes, fold_count: int, seed: int) -> Ints:
    """Assign folds by hash, so that equal `hashes` share a fold across partitions."""
    return (mix_hash(hashes + np.uint64(seed)) % np.uint64(2**31 - 1) % np.uint64(fold_count)).astype(np.int16)
