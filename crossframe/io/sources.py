"""The data sources of a flow (files, databases and Delta tables) behind one interface."""

import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from crossframe.io import checksums, paths
from crossframe.io.databases import Database, parse_database_url, read_row_groups
from crossframe.io.partitions import Snapshot, find_partitions, list_data_files
from crossframe.io.table_formats import is_delta_table, read_delta_table
from crossframe.table.hashing import hash_rows_exactly, mix_hash


class Source(Protocol):
    def take_snapshot(self, scratch_directory: str, partition_rows: int | None) -> Snapshot:
        """Return a snapshot of the current rows, copying them to `scratch_directory` if necessary."""


@dataclass(frozen=True)
class FileSource:
    """A file, or a directory or glob of partitions."""

    path: str

    def take_snapshot(self, scratch_directory: str, partition_rows: int | None) -> Snapshot:
        if paths.is_http_url(self.path):  # Download it once, for every step.
            url, path = list_data_files(self.path)[0], f"{scratch_directory}/{paths.get_file_name(self.path)}"
            with paths.write_atomically(path, durable=False) as file:
                paths.get_filesystem(url).get_file(url, str(file))
            partitions = [replace(partition, origin=url) for partition in find_partitions(path, partition_rows)]
        else:
            partitions = find_partitions(self.path, partition_rows)
        return Snapshot(
            partitions, checksums.compute_digest(json.dumps([partition.identity for partition in partitions]).encode())
        )


@dataclass(frozen=True)
class DatabaseSource:
    """A database's table or query."""

    database: Database

    def take_snapshot(self, scratch_directory: str, partition_rows: int | None) -> Snapshot:
        groups = read_row_groups(self.database, partition_rows)
        return _copy_rows(groups, str(self.database), scratch_directory, partition_rows)


@dataclass(frozen=True)
class DeltaTableSource:
    """The current version of a Delta table."""

    path: str

    def take_snapshot(self, scratch_directory: str, partition_rows: int | None) -> Snapshot:
        version, groups = read_delta_table(self.path, partition_rows)
        return replace(_copy_rows(groups, self.path, scratch_directory, partition_rows), delta_version=version)


def _copy_rows(
    groups: Generator[pa.Table], origin: str, scratch_directory: str, partition_rows: int | None
) -> Snapshot:
    """Stream the rows into a Parquet file, which every step then reads. The digest ignores their order."""
    path = f"{scratch_directory}/rows.parquet"
    totals = np.zeros(3, np.uint64)
    with closing(groups), paths.write_atomically(path, durable=False) as file:
        schema = (first_group := next(groups)).schema
        with pa.parquet.ParquetWriter(file, schema, write_statistics=False) as writer:
            for rows in chain([first_group], groups):
                writer.write_table(rows, row_group_size=len(rows) or None)
                hashes = hash_rows_exactly(rows)
                totals += np.array([len(hashes), hashes.sum(), mix_hash(hashes).sum()], np.uint64)
    partitions = [replace(partition, origin=origin) for partition in find_partitions(path, partition_rows)]
    fingerprint = [
        schema.names,
        [f"{field.type} {field.metadata}" if field.metadata else str(field.type) for field in schema],
        totals.tolist(),
        len(partitions),
    ]
    return Snapshot(partitions, checksums.compute_digest(json.dumps(fingerprint).encode()))


def resolve_source(data: str) -> Source:
    if paths.is_database(data):
        return DatabaseSource(parse_database_url(data))
    return DeltaTableSource(data) if is_delta_table(data) else FileSource(data)
