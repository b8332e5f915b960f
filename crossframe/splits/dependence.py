"""The dependence between rows that the default split detects, and its description for the user."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from crossframe.errors import format_list, format_value
from crossframe.splits.folds import SplitChoice
from crossframe.splits.groups import Replicates, find_replicates
from crossframe.splits.informative_groups import find_informative_groups
from crossframe.splits.splitters import StratifiedSplit
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import hash_rows
from crossframe.table.roles import Role
from crossframe.table.schema_inference import TableSpec
from crossframe.table.time_column import MIN_PERIODS
from crossframe.utils.arrays import find_first_rows

OVERRULE_SPLIT = " (to overrule, set split='stratified')"
_MIN_DUPLICATE_FRACTION = 0.005  # Fewer duplicates have a negligible effect on significance tests.
_MIN_GROUP_COUNT = 20  # With fewer distinct rows, every row recurs in new data too.
_NO_STRUCTURE_REASON = (
    "no duplicate rows, groups or period effects were detected (to overrule, set split='grouped' and split_by)"
)
_INFORMATIVE_GROUP_REASON = "its group sizes vary because of the outcome"
_SHARED_OUTCOME_REASON = "the rows of each of its values share one outcome"
_DECLARED_GROUP_REASON = "roles declares it a group"


@dataclass(frozen=True)
class DependenceStructure:
    """`group_reasons` explains, by input, why its levels are groups and are not target-encoded.

    `group_input` is the declared or informative group that defines the folds, if there is one.
    """

    spec: TableSpec
    replicates: Replicates | None
    group_reasons: dict[str, str]
    group_input: str | None
    has_periods: bool

    @classmethod
    def from_table(cls, table: EncodedTable, spec: TableSpec, fold_count: int) -> "DependenceStructure":
        replicates, row_mask = find_replicates(table, spec), None
        if replicates is not None and table.n_rows - replicates.count < _MIN_GROUP_COUNT:
            replicates = None
        if replicates is not None:  # Replicates are one observation, so they must not count towards a group's size.
            row_mask = np.zeros(table.n_rows, bool)
            row_mask[find_first_rows(replicates.labels, table.n_rows - replicates.count)] = True
        declared_groups = sorted(
            (
                input_.name
                for input_ in spec.inputs
                if input_.is_primary and spec.declared_roles.get(input_.column) == "group"
            ),
            key=lambda name: len(pd.unique(hash_rows(table.columns, [name]))),
        )
        informative_groups = find_informative_groups(table, spec, row_mask)
        group_inputs = declared_groups + [
            name for name in informative_groups if len(table.columns.levels[name].dictionary) >= fold_count
        ]
        group_reasons = (
            dict.fromkeys(
                replicates.identifiers if replicates and not replicates.are_duplicates else (), _SHARED_OUTCOME_REASON
            )
            | dict.fromkeys(informative_groups, _INFORMATIVE_GROUP_REASON)
            | dict.fromkeys(declared_groups, _DECLARED_GROUP_REASON)
        )
        has_periods = (
            spec.time is not None
            and spec.time.period is not None
            and table.times is not None
            and not (replicates and _spans_periods(replicates, spec))
            and len(pd.unique(spec.time.to_periods(table.times))) >= max(fold_count, MIN_PERIODS)
        )
        return cls(spec, replicates, group_reasons, next(iter(group_inputs), None), has_periods)

    @property
    def entity_input(self) -> str | None:
        """The input that identifies the entities whose rows share an outcome, if most rows belong to one."""
        replicates = self.replicates
        if replicates is None or replicates.are_duplicates or not replicates.covers_most_rows:
            return None
        return next(iter(replicates.identifiers), None)

    def choose_split(self, by_period: bool) -> SplitChoice:
        replicates, time = self.replicates, self.spec.time
        name, by, is_grouped = "grouped", None, True
        suffix = f"; {self._describe_replicates(replicates)}" if replicates else ""
        if group_input := self.group_input or (None if by_period else self.entity_input):
            by = self._get_column(group_input)
            reason = f"{self.group_reasons[group_input]}, so each group is kept in one fold"
            reason += (
                f"{suffix if self.group_input else ''} (to overrule, set split='stratified' or {_format_role(by)})"
            )
        elif by_period and time:
            name, by = "periods", time.column
            reason = (
                f"rows of one {time.period_name} may have correlated errors, so each period is kept in one fold{suffix}"
                " (to overrule, set split='stratified' or time=False)"
            )
        elif replicates:
            name, reason = "copies", self._describe_replicates(replicates) + OVERRULE_SPLIT
            is_grouped = replicates.count >= _MIN_DUPLICATE_FRACTION * len(replicates.labels)
        else:
            name, reason, is_grouped = StratifiedSplit.name, _NO_STRUCTURE_REASON, False
        uncoded = {
            input_name: f"{reason} (to encode it, set {_format_role(self._get_column(input_name))})"
            for input_name, reason in self.group_reasons.items()
        }
        return SplitChoice(name, reason, by, is_grouped, uncoded=uncoded, roles=self._infer_roles())

    def _infer_roles(self) -> dict[str, Role]:
        metadata_inputs = self.replicates.metadata_inputs if self.replicates else []
        roles: dict[str, Role] = dict.fromkeys(map(self._get_column, metadata_inputs), "metadata")
        roles.update(dict.fromkeys(map(self._get_column, self.group_reasons), "group"))
        return roles

    def _describe_replicates(self, replicates: Replicates) -> str:
        key_inputs, differing_inputs = replicates.key.inputs, replicates.differing_inputs
        if len(differing_inputs) >= len(key_inputs):
            columns = format_list(list(map(self._get_column, key_inputs)))
            return f"{replicates.count:,} rows share a fold with a row that has the same outcome and {columns}"
        description = f"{replicates.count:,} duplicate rows share a fold with their originals"
        if not differing_inputs:
            return description
        return f"{description}, from which they differ in {format_list(list(map(self._get_column, differing_inputs)))}"

    def _get_column(self, input_name: str) -> str:
        return next(input_.column for input_ in self.spec.inputs if input_.name == input_name)


def _format_role(column: str) -> str:
    return f"roles={{{format_value(column)}: 'input'}}"


def _spans_periods(replicates: Replicates, spec: TableSpec) -> bool:
    """Whether folds cannot follow periods: the time is load metadata, or most rows have replicates at other times."""
    assert spec.time is not None
    time_inputs = {input_.name for input_ in spec.inputs if input_.column == spec.time.column}
    if not time_inputs.isdisjoint(replicates.metadata_inputs):
        return True
    return replicates.covers_most_rows and time_inputs.isdisjoint(replicates.key.inputs)
