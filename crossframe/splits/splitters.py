"""Split strategies. Each assigns folds to an in-memory table, or to partitions independently.

A row's fold seldom depends on later partitions, so adding a partition leaves the existing summaries valid.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe import limits
from crossframe.errors import CrossframeError, format_value
from crossframe.parsing.levels import Levels
from crossframe.splits.folds import (
    Folds,
    SplitChoice,
    SplitResult,
    assign_grouped_folds,
    assign_hashed_folds,
    assign_stratified_folds,
    make_forward_chaining_mask,
    make_kfold_mask,
)
from crossframe.table.checks import raise_if_invalid_rows
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import hash_levels, hash_numbers
from crossframe.table.schema_inference import TableSpec
from crossframe.table.time_column import TimeSpec
from crossframe.utils.arrays import Bools, Floats, Ints

_MIN_BLOCK_ROWS = 200
_MAX_HALVINGS = 4
_MIN_HASHED_GROUPS_PER_FOLD = 20
MAX_LABELS = limits.MAX_FOLDS + 1  # The most labels that one partition reports to a split.


@dataclass(frozen=True)
class PartitionOverview:
    """Metadata of all partitions, collected before folds are assigned.

    `sample` has an equal fraction of each partition's rows. `first_partition_sample` is unaffected by later partitions.
    """

    spec: TableSpec
    labels: list[str]
    time_span: tuple[float, float] | None
    first_partition_sample: EncodedTable | None
    sample: EncodedTable | None


@dataclass(frozen=True)
class Split(ABC):
    """A strategy that makes `fold_count` folds. An infeasible split raises an error; there is no fallback."""

    fold_count: int
    seed: int
    split_column: str | None

    name: ClassVar[str]
    keeps_groups: ClassVar[bool] = False
    """Whether rows that share a `split_column` value share a fold, and so are held out and tested together."""
    needs_labels: ClassVar[bool] = False
    needs_sample: ClassVar[bool] = False

    @abstractmethod
    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        """Assign folds to an in-memory table."""

    def fit_to_partitions(self, overview: PartitionOverview) -> tuple["Split", SplitChoice]:
        """Return a copy of this split that is configured for the partitions, and its description."""
        return self, self._make_requested_choice()

    @abstractmethod
    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        """Assign folds to one partition. Call it on the result of `fit_to_partitions`."""

    def _make_requested_choice(self) -> SplitChoice:
        return SplitChoice(
            self.name, "as requested", self.split_column, self.keeps_groups and self.split_column is not None
        )

    def check_partition_support(self) -> None:
        """Raise `CrossframeError` if this split does not support partitions."""
        return

    def check_nonempty_folds(self, fold_rows: Ints) -> None:
        """Raise `CrossframeError` if too few of `fold_rows`, the row counts over all partitions, are positive."""
        if (nonempty_count := np.count_nonzero(fold_rows)) < self._get_min_nonempty_folds():
            raise CrossframeError(
                f"The {self.name} split fills only {nonempty_count} of its folds. "
                "Lower folds, or add more rows or groups."
            )

    def _get_min_nonempty_folds(self) -> int:
        return self.fold_count


class NoSplit(Split):
    """A single fold, for designs without an outcome."""

    name = "none"

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        return SplitResult(self.assign_partition_folds(table, spec, 0), self._make_requested_choice())

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        return Folds(np.zeros(table.n_rows, np.int16), make_kfold_mask(1))

    def _make_requested_choice(self) -> SplitChoice:
        return SplitChoice(self.name, "there is no outcome, so cross-fitting is not needed")


class RandomSplit(Split):
    name = "random"
    stratified: ClassVar[bool] = False

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        _check_min_count(table.n_rows, self.fold_count, "The table", "rows")
        return SplitResult(self._draw_folds(table, np.random.default_rng(self.seed)), self._make_requested_choice())

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        return self._draw_folds(table, np.random.default_rng([self.seed, partition_seed]))

    def _draw_folds(self, table: EncodedTable, rng: np.random.Generator) -> Folds:
        strata = table.outcome if self.stratified else table.outcome[:0]
        return Folds(
            assign_stratified_folds(strata, self.fold_count, rng), make_kfold_mask(self.fold_count), self.stratified
        )


class StratifiedSplit(RandomSplit):
    name = "stratified"
    stratified = True


@dataclass(frozen=True)
class GroupedSplit(Split):
    """On partitions, folds are assigned by hash. With few groups that can leave a fold empty, so `enumerated_groups`
    lists them for round-robin assignment.
    """

    enumerated_groups: tuple[str | None, ...] = ()

    name = "grouped"
    keeps_groups = needs_labels = True

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        labels = _get_labels(table)
        _check_min_count(len(labels.dictionary), self.fold_count, f"Column {format_value(self.split_column)}", "groups")
        fold = assign_grouped_folds(labels.codes, self.fold_count, np.random.default_rng(self.seed))
        return SplitResult(
            Folds(fold, make_kfold_mask(self.fold_count), group=labels.codes), self._make_requested_choice()
        )

    def fit_to_partitions(self, overview: PartitionOverview) -> tuple[Split, SplitChoice]:
        groups = sorted(set(overview.labels), key=repr)
        _check_min_count(len(groups), self.fold_count, f"Column {format_value(self.split_column)}", "groups")
        return replace(
            self,
            enumerated_groups=tuple(groups)
            if len(groups) < min(_MIN_HASHED_GROUPS_PER_FOLD * self.fold_count, MAX_LABELS)
            else (),
        ), self._make_requested_choice()

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        hashes = hash_levels(_get_labels(table))
        if self.enumerated_groups:
            fold_by_group = assign_grouped_folds(
                np.arange(len(self.enumerated_groups)), self.fold_count, np.random.default_rng(self.seed)
            )
            fold = fold_by_group[_get_label_indices(table, self.enumerated_groups)]
        else:
            fold = assign_hashed_folds(hashes, self.fold_count, self.seed)
        return Folds(fold, make_kfold_mask(self.fold_count), group=hashes)


@dataclass(frozen=True)
class TimeSplit(Split):
    """Forward chaining: each block is encoded from earlier blocks. Blocks begin at the times `block_starts`.

    The first block has no training data, so it is halved repeatedly to minimize the number of unencoded rows.
    """

    block_starts: tuple[float, ...] = ()

    name = "time"

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        time, row_times = self._require_time_spec(spec), self._require_times(table, spec)
        times, sizes = np.unique(row_times, return_counts=True)
        _check_min_count(len(times), self.fold_count, f"Column {format_value(time.column)}", "distinct times")
        block_indices, midpoint_ranks, block_rows = (
            np.arange(self.fold_count),
            np.cumsum(sizes) - sizes / 2,
            len(row_times) / self.fold_count,
        )
        starts = np.searchsorted(midpoint_ranks, block_indices * len(row_times) / self.fold_count)
        # Keep every block non-empty, however many rows share one time.
        starts = np.minimum(np.maximum.accumulate(starts - block_indices), len(times) - self.fold_count) + block_indices
        halved_sizes = block_rows / 2.0 ** np.arange(1, _MAX_HALVINGS + 1)
        starts = np.union1d(
            starts,
            np.minimum(np.searchsorted(midpoint_ranks, halved_sizes[halved_sizes >= _MIN_BLOCK_ROWS]), starts[1]),
        )
        fitted_split = replace(self, fold_count=len(starts), block_starts=tuple(times[starts].tolist()))
        return SplitResult(fitted_split.assign_partition_folds(table, spec, 0), self._make_choice(spec))

    def fit_to_partitions(self, overview: PartitionOverview) -> tuple[Split, SplitChoice]:
        column = self._require_time_spec(overview.spec).column
        assert overview.time_span is not None
        start, end = overview.time_span
        if start == end:
            raise CrossframeError(f"Column {format_value(column)} has one time only. Use another split.")
        # The block width is a power of two and the grid has extra blocks, so it is stable until the span doubles.
        width = 2.0 ** math.floor(math.log2((end - start) / self.fold_count))
        grid = (math.floor(start / width) + np.arange(2 * self.fold_count + 2)) * width
        starts = np.union1d(grid, start + width / 2.0 ** np.arange(1, _MAX_HALVINGS))
        return replace(self, fold_count=len(starts), block_starts=tuple(starts.tolist())), self._make_choice(
            overview.spec
        )

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        times = self._require_times(table, spec)
        fold = np.searchsorted(self.block_starts[1:], times, "right").astype(np.int16)
        return Folds(
            fold,
            make_forward_chaining_mask(self.fold_count),
            group=hash_numbers(self._require_time_spec(spec).to_periods(times)),
        )

    def _get_min_nonempty_folds(self) -> int:
        return 2

    def _make_choice(self, spec: TableSpec) -> SplitChoice:
        time = self._require_time_spec(spec)
        return SplitChoice(self.name, "as requested", time.column, grouped=time.period is not None)

    def _require_time_spec(self, spec: TableSpec) -> TimeSpec:
        if spec.time is None:
            raise CrossframeError(
                "split='time' requires a time column, and none was detected. Set time=<column> or split_by=<column>."
            )
        return spec.time

    def _require_times(self, table: EncodedTable, spec: TableSpec) -> Floats:
        column = self._require_time_spec(spec).column
        assert table.times is not None
        raise_if_invalid_rows(np.isnan(table.times), f"The time column {format_value(column)}", "missing or infinite")
        return table.times


@dataclass(frozen=True)
class PredefinedSplit(Split):
    labels: tuple[str, ...] = ()

    name = "given"
    needs_labels = True

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        fitted_split = self._bind_labels(_get_labels(table).dictionary.to_pylist())
        return SplitResult(fitted_split.assign_partition_folds(table, spec, 0), self._make_requested_choice())

    def fit_to_partitions(self, overview: PartitionOverview) -> tuple[Split, SplitChoice]:
        return self._bind_labels(overview.labels), self._make_requested_choice()

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        return Folds(_get_label_indices(table, self.labels), make_kfold_mask(self.fold_count))

    def _bind_labels(self, observed_labels: list[str]) -> "PredefinedSplit":
        labels = sorted(set(observed_labels))
        _check_min_count(
            len(labels), 2, f"Column {format_value(self.split_column)}", "fold labels", "Give it at least two"
        )
        limits.check_limit(len(labels), limits.MAX_FOLDS, "fold labels", "Use split='grouped' for groups.")
        return replace(self, fold_count=len(labels), labels=tuple(labels))


class _WholeTableSplit(Split):
    def check_partition_support(self) -> NoReturn:
        raise CrossframeError(
            f"The {self.name} split needs all rows at once, so it cannot work on partitions. "
            "Use auto, stratified, random, grouped, time or given."
        )

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        self.check_partition_support()


class LeaveOneOutSplit(_WholeTableSplit):
    name = "leave_one_out"

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        folds = RandomSplit(min(self.fold_count, table.n_rows), self.seed, None).assign_folds(table, spec).folds
        return SplitResult(replace(folds, leave_one_out=True), self._make_requested_choice())


@dataclass(frozen=True)
class SplitterSplit(_WholeTableSplit):
    """Follows a scikit-learn splitter exactly."""

    splitter: Any

    name = "scikit-learn"
    keeps_groups = True

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        try:
            test_split_index, train_masks = self._run_splitter(table)
        except Exception as error:
            raise CrossframeError(
                f"The splitter {self.splitter!r} cannot be used. {error} Choose one whose test sets partition the rows."
            ) from error
        # Rows with identical training-set membership form one fold, which preserves gaps and purged rows.
        fold = test_split_index
        for train in train_masks:
            _, first_rows, fold = np.unique(fold * 2 + ~train, return_index=True, return_inverse=True)
        limits.check_limit(len(first_rows), limits.MAX_FOLDS, "distinct sets of rows", "Use a simpler splitter.")
        train_fold_mask = np.array([*(train[first_rows] for train in train_masks), np.zeros(len(first_rows), bool)])
        group = None if table.split_labels is None else table.split_labels.codes
        return SplitResult(
            Folds(fold.astype(np.int16), train_fold_mask[test_split_index[first_rows]], group=group),
            self._make_requested_choice(),
        )

    def _run_splitter(self, table: EncodedTable) -> tuple[Ints, list[Bools]]:
        """Return the index of the split that tests each row (or -1), and each split's training mask."""
        y = table.outcome.argmax(axis=0) if len(table.outcome) > 1 else table.outcome[0]
        groups = None if table.split_labels is None else table.split_labels.codes
        test_split_index = np.full(table.n_rows, -1)
        train_masks: list[Bools] = []
        for train, test in self.splitter.split(np.empty((table.n_rows, 1)), y, groups):
            train_masks.append(np.zeros(table.n_rows, bool))
            train_masks[-1][train] = True
            limits.check_limit(len(train_masks), limits.MAX_FOLDS, "folds", "Use fewer.")
            if train_masks[-1][test].any() or (test_split_index[test] >= 0).any():
                raise CrossframeError(
                    "Its folds overlap: each row must be in one test set, and not in its training set."
                )
            test_split_index[test] = len(train_masks) - 1
        untested = test_split_index < 0
        # As with TimeSeriesSplit, the earliest rows may go untested; they get neutral encodings.
        if untested.all() or untested[untested.sum() :].any():
            raise CrossframeError(f"It never tests {untested.sum():,} rows, so they cannot be encoded.")
        return test_split_index, train_masks


def _get_labels(table: EncodedTable) -> Levels:
    assert table.split_labels is not None
    return table.split_labels


def _get_label_indices(table: EncodedTable, labels: tuple[str | None, ...]) -> Ints:
    row_labels = _get_labels(table)
    label_indices: Ints = (
        pc.index_in(row_labels.dictionary, pa.array(labels, pa.large_string())).to_numpy().astype(np.int16)
    )
    return label_indices[row_labels.codes]


def _check_min_count(
    count: int, min_count: int, subject: str, unit_name: str, hint: str = "Lower folds, or add more"
) -> None:
    if count < min_count:
        raise CrossframeError(f"{subject} has {count} {unit_name}, too few for {min_count} folds. {hint}.")
