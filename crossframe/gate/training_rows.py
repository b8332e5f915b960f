"""Read the stored fingerprints, outcomes and features of a version's training rows, one partition file at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pandas as pd

from crossframe import migrations
from crossframe.errors import CrossframeError
from crossframe.io.parquet import read_parquet, read_parquet_metadata, read_rows
from crossframe.parsing.numbers import as_numbers
from crossframe.registry.version import Version
from crossframe.table.fingerprints import Fingerprints, compute_fingerprints, fingerprint_columns
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import hash_fingerprint_rows, mix_hash
from crossframe.table.inputs import read_inputs
from crossframe.utils.arrays import Bools, Floats, Hashes, Ints, make_stride_slice

_MAX_SAMPLED_FILES = 10

type PartitionReader = Callable[[int], FrameAdapter]


@dataclass(frozen=True)
class RowSample:
    """A subset of a version's training rows. Every array has one element per row.

    `value_hashes` holds the fingerprints of each input column, and `row_indices` index the version's whole table.
    `outcome_values` is NaN unless the outcome is numeric, and `time` is NaN unless there is a time column.
    """

    value_hashes: dict[str, Fingerprints]
    row_indices: Ints
    outcome_hashes: Fingerprints
    outcome_values: Floats
    time: Floats
    weight: Floats

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def has_numeric_outcome(self) -> bool:
        return not np.isnan(self.outcome_values).any()

    def take(self, selection: Bools | Ints) -> RowSample:
        if selection.dtype == bool and selection.all():
            return self
        arrays = (getattr(self, field.name)[selection] for field in fields(self)[1:])
        return RowSample({name: hashes[selection] for name, hashes in self.value_hashes.items()}, *arrays)

    def hash_rows(self, columns: Iterable[str], with_outcome: bool = False) -> Hashes:
        hashes = hash_fingerprint_rows(self.value_hashes, columns, len(self))
        return mix_hash(hashes + self.outcome_hashes if with_outcome else hashes)


class TrainingRows:
    """Reader of a version's per-row tables.

    If `reference` has no per-column fingerprints, this version's rows are hashed again in the way that it hashed its
    own, so that the two can be matched. `read_partition` then supplies this version's data, by partition index.
    Samples omit the rows after `max_time`.
    """

    def __init__(
        self,
        version: Version,
        reference: Version | None = None,
        read_partition: PartitionReader | None = None,
        max_time: float | None = None,
    ) -> None:
        if not version.files("rows"):
            raise CrossframeError(f"{version} was published without its cross-frame.")
        self.version = version
        self._reference = reference
        self.max_time = max_time
        self._read_partition = read_partition
        row_counts = [read_parquet_metadata(file).num_rows for file in version.files("rows")]
        self._file_offsets = np.cumsum([0, *row_counts])
        self.n_rows = int(self._file_offsets[-1])

    def sample_rows(self, select: Callable[[RowSample], Bools]) -> RowSample:
        """Concatenate the rows of each partition for which `select` returns True."""
        samples = [partition.take(select(partition)) for partition in self._iter_partitions()]
        arrays = (
            np.concatenate([getattr(sample, field.name) for sample in samples]) for field in fields(RowSample)[1:]
        )
        columns = [name for name in samples[0].value_hashes if all(name in sample.value_hashes for sample in samples)]
        value_hashes = {name: np.concatenate([sample.value_hashes[name] for sample in samples]) for name in columns}
        return RowSample(value_hashes, *arrays)

    def compute_overlap_fraction(self, batch: FrameAdapter) -> float:
        """Return the fraction of rows in `batch` that equal a training row in the columns that the plan requires."""
        plan, files = self.version.plan, self.version.files("fingerprints")
        stored_columns = read_parquet_metadata(files[0]).schema.names if files else []
        inputs = [
            input_ for input_ in plan.inputs if input_.column in stored_columns and input_.column in plan.required
        ]
        batch.require_columns((input_.column for input_ in inputs), "needed by the plan")
        if not inputs or not batch.n_rows:
            raise CrossframeError(f"{self.version} and the batch have no values to compare.")
        value_hashes = fingerprint_columns(
            batch, read_inputs(batch, inputs), inputs, {input_.column for input_ in inputs}
        )
        columns = list(value_hashes)
        batch_hashes = mix_hash(hash_fingerprint_rows(value_hashes, columns, batch.n_rows))  # As in hash_rows.
        matches = self.sample_rows(lambda rows: is_in(rows.hash_rows(columns), batch_hashes))
        return float(is_in(batch_hashes, matches.hash_rows(columns)).mean())

    def subsample_indices(self, row_indices: Ints, max_rows: int) -> Ints:
        """Return up to `max_rows` indices into the sorted `row_indices`, from a few files that include the last."""
        file_by_row = np.searchsorted(self._file_offsets, row_indices, "right")
        files = np.unique(file_by_row)[::-1]
        selected = np.flatnonzero(np.isin(file_by_row, files[make_stride_slice(len(files), _MAX_SAMPLED_FILES)]))
        if len(selected) > max_rows:  # Random, since a stride could select only a few units of a panel.
            selected = np.sort(np.random.default_rng(0).choice(selected, max_rows, replace=False))
        return selected

    def split_by_file(self, row_indices: Ints) -> Iterator[tuple[int, Ints]]:
        """Split the sorted `row_indices` into (file index, row indices within that file)."""
        boundaries = np.searchsorted(row_indices, self._file_offsets[1:-1])
        for file_index, file_rows in enumerate(np.split(row_indices, boundaries)):
            if len(file_rows):
                yield file_index, file_rows - self._file_offsets[file_index]

    def read_table(self, table_name: str, row_indices: Ints, columns: list[str] | None = None) -> pd.DataFrame:
        files = self.version.files(table_name)
        frames = (read_rows(files[index], file_rows, columns) for index, file_rows in self.split_by_file(row_indices))
        return pd.concat(frames, ignore_index=True)

    def read_source_rows(self, row_indices: Ints, known_columns: Collection[str]) -> FrameAdapter:
        """Read the sorted `row_indices` from the data that the version was trained on."""
        assert self._read_partition is not None
        frames = (self._read_partition(index).take(rows) for index, rows in self.split_by_file(row_indices))
        return FrameAdapter(pd.concat(frames, ignore_index=True), known_columns)

    def _iter_partitions(self) -> Iterable[RowSample]:
        file_count = len(self._file_offsets) - 1
        return self._cached_partitions if file_count == 1 else map(self._load_partition, range(file_count))

    @cached_property
    def _cached_partitions(self) -> Sequence[RowSample]:
        return [self._load_partition(0)]

    def _load_partition(self, index: int) -> RowSample:
        version, outcome = self.version, self.version.plan.outcome
        rows = read_parquet(version.files("rows")[index])
        all_nan = np.full(rows.num_rows, np.nan)
        outcome_column, outcome_hashes, outcome_values = None, np.zeros(rows.num_rows, np.uint32), all_nan
        if outcome.name is not None:
            outcome_column = read_parquet(version.files("outcome")[index])[outcome.name]
            outcome_hashes = compute_fingerprints(outcome_column)
            if not outcome.classes:
                outcome_values = as_numbers(outcome_column, outcome.name)
        if self._reference and self._read_partition and not self._reference.files("fingerprints"):
            frame = self._read_partition(index)
            value_hashes = migrations.compute_row_fingerprints(frame, self._reference.plan.inputs, outcome_column)
        elif files := version.files("fingerprints"):
            table = read_parquet(files[index])
            value_hashes = {name: table[name].to_numpy() for name in table.column_names}
        else:
            value_hashes = migrations.recover_row_fingerprints(rows, outcome_column)
        sample = RowSample(
            {name: hashes.astype(np.uint32, copy=False) for name, hashes in value_hashes.items()},
            np.arange(self._file_offsets[index], self._file_offsets[index + 1]),
            outcome_hashes,
            outcome_values,
            rows["time"].to_numpy() if "time" in rows.column_names else all_nan,
            rows["weight"].to_numpy(),
        )
        return sample if self.max_time is None else sample.take(~(sample.time > self.max_time))


def is_in(hashes: Hashes, candidates: Hashes) -> Bools:
    return pd.Index(hashes).isin(candidates)  # Uses a hash table, where np.isin would sort.
