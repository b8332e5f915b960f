"""The default split, which detects dependence between rows so that training rows are encoded as new rows will be."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from crossframe.errors import CrossframeError
from crossframe.settings import Settings, is_custom_splitter
from crossframe.splits.agreement import RowKey
from crossframe.splits.dependence import OVERRULE_SPLIT, DependenceStructure
from crossframe.splits.folds import (
    Folds,
    SplitChoice,
    SplitResult,
    assign_grouped_folds,
    assign_hashed_folds,
    assign_stratified_folds,
    make_kfold_mask,
)
from crossframe.splits.groups import find_unique_key
from crossframe.splits.splitters import (
    GroupedSplit,
    LeaveOneOutSplit,
    NoSplit,
    PartitionOverview,
    PredefinedSplit,
    RandomSplit,
    Split,
    SplitterSplit,
    StratifiedSplit,
    TimeSplit,
)
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import hash_numbers, hash_rows
from crossframe.table.schema_inference import TableSpec
from crossframe.utils.arrays import (
    Bools,
    Floats,
    Hashes,
    Ints,
    find_first_rows,
    safe_divide,
    sum_by_group,
    winsorize_values,
)
from crossframe.utils.parallel import run_parallel_pair

_ALPHA = 0.001
# Groups with at most this fraction of the rows can be stratified and still give balanced folds.
_MAX_STRATIFIED_GROUP_FRACTION = 0.02


@dataclass(frozen=True)
class AutoSplit(Split):
    """On partitions, a row's fold is a hash of its `group_input` level, or else its period, or else its `row_key`."""

    group_input: str | None = None
    by_period: bool = False
    row_key: RowKey | None = None

    name = "auto"
    needs_sample = True

    def assign_folds(self, table: EncodedTable, spec: TableSpec) -> SplitResult:
        # Most tables have independent rows, so stratified folds are computed concurrently with detection.
        structure, stratified_result = run_parallel_pair(
            lambda: DependenceStructure.from_table(table, spec, self.fold_count),
            lambda: StratifiedSplit(self.fold_count, self.seed, None).assign_folds(table, spec),
            table.n_rows,
        )
        by_period = structure.has_periods and _has_period_effect(table, spec)
        choice = structure.choose_split(by_period)
        if choice.name == StratifiedSplit.name:
            return SplitResult(stratified_result.folds, choice)
        group_hashes = _compute_group_hashes(
            table, spec, structure.group_input, by_period, lambda: np.arange(table.n_rows, dtype=np.uint64)
        )
        if structure.replicates is not None:  # Replicates that span several groups or periods join one of them.
            labels = structure.replicates.labels
            smallest_hashes = np.full(labels.max() + 1, np.iinfo(np.uint64).max, np.uint64)
            np.minimum.at(smallest_hashes, labels, group_hashes)
            group_hashes = smallest_hashes[labels]
        group = pd.factorize(group_hashes)[0]
        if group.max() + 1 < self.fold_count:
            raise CrossframeError(
                f"The table has only {group.max() + 1} distinct rows or groups, too few for "
                f"{self.fold_count} folds. Lower folds, or set split to stratified."
            )
        return SplitResult(
            Folds(self._assign_groups_to_folds(table.outcome, group), make_kfold_mask(self.fold_count), group=group),
            choice,
        )

    def fit_to_partitions(self, overview: PartitionOverview) -> tuple[Split, SplitChoice]:
        """Group periods and duplicates without testing their effect, so that later partitions change no row's fold."""
        assert overview.first_partition_sample is not None and overview.sample is not None
        structure = DependenceStructure.from_table(overview.sample, overview.spec, self.fold_count)
        key, replicates = find_unique_key(overview.first_partition_sample, overview.spec), structure.replicates
        if replicates and not structure.entity_input and not (key and set(key.inputs) <= set(replicates.key.inputs)):
            key = replicates.key
        choice = structure.choose_split(structure.has_periods)
        if choice.name == StratifiedSplit.name and key:
            choice = SplitChoice(
                "copies",
                f"folds are assigned by row hash, so duplicates share a fold across partitions{OVERRULE_SPLIT}",
            )
        group_input = structure.group_input or structure.entity_input
        by_period = structure.has_periods and group_input is None
        # A sample seldom contains both rows of a duplicate pair, so any that it does contain imply many more.
        choice = replace(choice, grouped=choice.grouped or replicates is not None)
        if not _find_ungrouped_rows(overview.sample, group_input, by_period).any():
            key = None
        return replace(self, group_input=group_input, by_period=by_period, row_key=key), choice

    def assign_partition_folds(self, table: EncodedTable, spec: TableSpec, partition_seed: int) -> Folds:
        if not (self.group_input or self.by_period or self.row_key):
            return StratifiedSplit(self.fold_count, self.seed, None).assign_partition_folds(table, spec, partition_seed)
        key = self.row_key or RowKey(tuple(input_.name for input_ in spec.inputs), includes_outcome=False)
        group_hashes = _compute_group_hashes(
            table, spec, self.group_input, self.by_period, lambda: key.hash_rows(table)
        )
        return Folds(
            assign_hashed_folds(group_hashes, self.fold_count, self.seed),
            make_kfold_mask(self.fold_count),
            group=group_hashes,
        )

    def _get_min_nonempty_folds(self) -> int:
        return min(self.fold_count, 2)

    def _assign_groups_to_folds(self, outcome: Floats, group: Ints) -> Ints:
        """Stratify small groups by their outcome, because differences between fold means leak the outcome."""
        rng, sizes = np.random.default_rng(self.seed), np.bincount(group)
        if sizes.max() > _MAX_STRATIFIED_GROUP_FRACTION * len(group):
            return assign_grouped_folds(group, self.fold_count, rng)
        group_outcomes = (
            sum_by_group(outcome, group, len(sizes)) / sizes
            if len(outcome) == 1
            else outcome[:, find_first_rows(group, len(sizes))]
        )
        return assign_stratified_folds(group_outcomes, self.fold_count, rng)[group]


def _find_ungrouped_rows(table: EncodedTable, group_input: str | None, by_period: bool) -> Bools:
    """Return the mask of rows that belong to no `group_input` level or period."""
    if group_input is not None:
        if group_input in table.columns.numbers:
            return np.isnan(table.columns.numbers[group_input])
        levels = table.columns.levels[group_input]
        return np.asarray(levels.dictionary.is_null(), bool)[levels.codes]
    return np.isnan(table.times) if by_period and table.times is not None else np.ones(table.n_rows, bool)


def _compute_group_hashes(
    table: EncodedTable,
    spec: TableSpec,
    group_input: str | None,
    by_period: bool,
    compute_row_hashes: Callable[[], Hashes],
) -> Hashes:
    """Return one hash per row, equal within a group. Ungrouped rows use `compute_row_hashes`."""
    if group_input is not None:
        group_hashes = hash_rows(table.columns, [group_input])
    elif by_period and spec.time and table.times is not None:
        group_hashes = hash_numbers(spec.time.to_periods(table.times))
    else:
        return compute_row_hashes()
    is_ungrouped = _find_ungrouped_rows(table, group_input, by_period)
    return np.where(is_ungrouped, compute_row_hashes(), group_hashes) if is_ungrouped.any() else group_hashes


def _has_period_effect(table: EncodedTable, spec: TableSpec) -> bool:
    """Run a two-sided one-way ANOVA of the outcome by period.

    The lower tail detects panel data, where unit effects inflate the within-period variance and mask period effects.
    """
    assert spec.time is not None and table.times is not None
    period = pd.factorize(spec.time.to_periods(table.times), use_na_sentinel=False)[0]
    sizes, outcome = np.bincount(period), np.array([winsorize_values(target) for target in table.outcome])
    outcome -= outcome.mean(axis=1, keepdims=True)
    if len(sizes) > 0.9 * table.n_rows:
        return False
    between_fraction = safe_divide(
        (sum_by_group(outcome, period, len(sizes)) ** 2 / sizes).sum(axis=1), (outcome**2).sum(axis=1)
    )
    lower_tail = special.betainc((len(sizes) - 1) / 2, (table.n_rows - len(sizes)) / 2, np.minimum(between_fraction, 1))
    return bool(np.minimum(lower_tail, 1 - lower_tail).min() < _ALPHA / 2 / len(outcome))


_NAMED_SPLITS: tuple[type[Split], ...] = (
    AutoSplit, StratifiedSplit, RandomSplit, GroupedSplit, TimeSplit, PredefinedSplit, LeaveOneOutSplit,
)  # fmt: skip


def create_split(settings: Settings) -> Split:
    split_arguments = settings.folds, settings.seed, settings.split_by
    if settings.outcome is None:
        return NoSplit(1, 0, None)
    if is_custom_splitter(settings.split):
        return SplitterSplit(*split_arguments, settings.split)
    name = settings.split if isinstance(settings.split, str) else LeaveOneOutSplit.name
    return next(split for split in _NAMED_SPLITS if split.name == name)(*split_arguments)
