"""Detect rows that replicate one observation: copies, near-duplicates, and entities whose rows share an outcome."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from crossframe.splits.agreement import MAX_CHANCE_FRACTION, AgreementTest, RowKey, ValueHasher, count_peers
from crossframe.splits.key_search import find_keys
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import hash_rows, mix_hash
from crossframe.table.inputs import Input
from crossframe.table.schema_inference import TableSpec
from crossframe.utils.arrays import Ints, find_first_rows

_MIN_UNIQUE_FRACTION = 0.98


@dataclass(frozen=True)
class Replicates:
    """Groups of rows that agree in outcome. `key` matches the most of them. `labels` holds each row's group index.

    `identifiers` are the categorical inputs whose levels are the groups. `differing_inputs` vary within groups, and
    `metadata_inputs` equals them if all of them label the loads of one row, and is empty otherwise.
    """

    key: RowKey
    labels: Ints
    identifiers: list[str]
    differing_inputs: list[str]
    metadata_inputs: list[str]

    @property
    def count(self) -> int:
        """The number of rows, less the number of groups."""
        return len(self.labels) - int(self.labels.max()) - 1

    @property
    def covers_most_rows(self) -> bool:
        return 2 * int(np.count_nonzero(np.bincount(self.labels) == 1)) < len(self.labels)

    @property
    def are_duplicates(self) -> bool:
        """Whether the rows of a group differ only in IDs and load metadata."""
        return self.differing_inputs == self.metadata_inputs


def find_replicates(table: EncodedTable, spec: TableSpec) -> Replicates | None:
    inputs = _list_key_inputs(table, spec)
    names = [input_.name for input_ in inputs]
    declared_inputs = {input_.name for input_ in inputs if spec.declared_roles.get(input_.column) == "input"}
    date_inputs = {input_.name for input_ in inputs if input_.type == "date"}
    hasher = ValueHasher(table)
    agreements = find_keys(hasher, names, date_inputs, declared_inputs)
    if not agreements:
        return None
    test = AgreementTest(hasher, slice(None), len(names), declared_inputs)
    key, labels = agreements[0].key, test.label_groups(agreements)
    peers = (np.bincount(labels) - 1)[labels]
    if not peers.any():
        return None
    matched_rows = np.flatnonzero(peers)
    first_rows = find_first_rows(labels, labels.max() + 1)[labels[matched_rows]]
    differing_inputs = [
        name for name in names if (hasher.hash_values(name, matched_rows) != hasher.hash_values(name, first_rows)).any()
    ]
    are_loads = len(differing_inputs) < len(key.inputs) and all(
        name not in declared_inputs and _is_load_label(table, name, name in date_inputs, labels)
        for name in differing_inputs
    )
    identifiers = [name for name in test.find_identifiers(key.inputs, peers) if name not in declared_inputs]
    return Replicates(key, labels, identifiers, differing_inputs, differing_inputs if are_loads else [])


def find_unique_key(table: EncodedTable, spec: TableSpec) -> RowKey | None:
    """Return a key that is nearly unique in `table`, or None. It omits what may differ between loads of one row."""
    names = tuple(
        input_.name
        for input_ in _list_key_inputs(table, spec)
        if input_.type != "date" and np.ptp(hash_rows(table.columns, [input_.name])) > 0
    )
    for key in (RowKey(names, False), RowKey(names, True)):
        if len(pd.unique(key.hash_rows(table))) > _MIN_UNIQUE_FRACTION * table.n_rows:
            return key
    return None


def _list_key_inputs(table: EncodedTable, spec: TableSpec) -> list[Input]:
    """List the inputs on which rows are matched: all but calendar parts, IDs and declared load metadata."""

    def is_id(name: str) -> bool:
        levels = table.columns.levels.get(name)
        return name in spec.serial_columns if levels is None else len(levels.dictionary) == table.n_rows

    return [
        input_
        for input_ in spec.inputs
        if input_.is_primary
        and spec.declared_roles.get(input_.column) not in ("id", "metadata")
        and not is_id(input_.name)
    ]


def _is_load_label(table: EncodedTable, name: str, is_date: bool, labels: Ints) -> bool:
    """Whether the input separates the rows of most groups, and is a date or has fewer values than rows per value."""
    hashes, label_hashes = hash_rows(table.columns, [name]), mix_hash(labels.astype(np.uint64))
    shared_count = count_peers(hashes + label_hashes).sum()
    is_coarse = is_date or len(pd.unique(hashes)) ** 2 < table.n_rows
    return bool(is_coarse and shared_count < MAX_CHANCE_FRACTION * count_peers(label_hashes).sum())
