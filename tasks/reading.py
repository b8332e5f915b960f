"""Tasks that locate, read and validate the training data."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from prefect import get_run_logger

from crossframe import schemas
from crossframe.errors import CrossframeError
from crossframe.io.kept_columns import read_kept_columns
from crossframe.io.partitions import (
    Partition,
    Snapshot,
    find_partitions,
    read_parsed_partition,
    read_training_partition,
)
from crossframe.io.sources import resolve_source
from crossframe.options import ReadOptions
from crossframe.pipeline.maturity import drop_immature_rows
from crossframe.pipeline.sequence import check_table, encode_table
from crossframe.pipeline.workspace import Ref
from crossframe.settings import ColumnSettings, Settings
from crossframe.splits.auto_split import create_split
from crossframe.table.encoded import EncodedTable
from crossframe.table.fingerprints import fingerprint_table
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import hash_keys
from crossframe.table.outcome import normalize_class_labels
from crossframe.table.pending_labels import select_mature_rows
from crossframe.table.schema_inference import TableSpec, scan_table
from crossframe.tasks.cache import Cache
from crossframe.tasks.decorators import cached_task, io_task
from crossframe.training.label_maturity import Maturity
from crossframe.utils.parallel import run_parallel_pair


@dataclass(frozen=True)
class ValidatedTableRefs:
    spec: Ref[TableSpec]
    table: Ref[EncodedTable]
    passthrough_columns: Ref[pa.Table]
    outcome: Ref[pa.Table]
    fingerprints: Ref[pa.Table]
    maturity: Ref[Maturity | None]
    row_labels: Ref[pa.Table]


@io_task("locate")
def locate_data(data: str, scratch_directory: str, partition_rows: int | None) -> Snapshot:
    snapshot = resolve_source(data).take_snapshot(scratch_directory, partition_rows)
    get_run_logger().info("Found %d partition(s) at %r.", len(snapshot.partitions), data)
    return snapshot


def get_outcome_columns(frame: FrameAdapter, spec: TableSpec, settings: ColumnSettings) -> pa.Table:
    """Return the parsed outcome, exposure, duration and weight columns."""
    columns = {name: frame.get_column(name) for name in settings.measured}
    if (name := spec.outcome.name) is not None:
        columns[name] = normalize_class_labels(columns[name], spec.outcome)
    return pa.table(columns)


def build_row_labels(frame: FrameAdapter, settings: ColumnSettings, first_row: int | None) -> pa.Table:
    """Return any `key` hashes, and each `row`'s position in the table, unless `first_row` is None."""
    columns: dict[str, Any] = {} if first_row is None else {"row": first_row + frame.source_rows}
    if settings.key:
        columns["key"] = hash_keys(map(frame.get_column, settings.key), frame.n_rows)
    return pa.table(columns)


@contextmanager
def add_partition_to_errors(partition: Partition) -> Iterator[None]:
    """Prefix the message of a `CrossframeError` with the partition's name."""
    try:
        yield
    except CrossframeError as error:
        if repr(partition.name) not in str(error):
            error.args = (f"In {partition.name!r}: {error}",)
        raise


def read_validated_frame(partition: Partition, read: ReadOptions, settings: ColumnSettings) -> FrameAdapter:
    frame = read_training_partition(partition, read, settings)
    _validate_training_rows(frame, settings)
    return frame


def _read_validated_table(
    partition: Partition, read: ReadOptions, settings: ColumnSettings
) -> tuple[FrameAdapter, Maturity | None]:
    """Read the mature rows of a table that has only this partition."""
    frame = read_parsed_partition(partition, read, settings)
    _validate_training_rows(select_mature_rows(frame, settings, None), settings)
    return drop_immature_rows(frame, settings)


def _validate_training_rows(frame: FrameAdapter, settings: ColumnSettings) -> None:
    schemas.validate_frame(frame.table, schemas.build_training_schema(settings))


@io_task("check-own-schema")
def check_user_schema(partition: Partition, read: ReadOptions, settings: ColumnSettings, schema: Any) -> None:
    """Never cached, because the user's checks are code that may have changed."""
    with add_partition_to_errors(partition):
        schemas.validate_frame(read_parsed_partition(partition, read, settings).table, schemas.load_schema(schema))


@cached_task("validate")
def validate_table(
    cache: Cache, partition: Partition, read: ReadOptions, settings: ColumnSettings, hold_out_groups: bool
) -> ValidatedTableRefs:
    frame, maturity = _read_validated_table(partition, read, settings)
    spec, table = encode_table(frame, settings, hold_out_groups)
    get_run_logger().info(
        "Read %d rows and %d columns. The outcome's kind is %s.%s",
        frame.n_rows,
        len(frame.labels),
        spec.outcome.kind,
        spec.outcome_kind_hint,
    )
    table_ref, fingerprints = run_parallel_pair(
        lambda: cache.save(table),
        lambda: cache.save(fingerprint_table(frame, table.columns, spec, settings)),
        frame.n_rows,
    )
    passthrough_columns = cache.save(read_kept_columns(partition, frame, settings.keep))
    outcome = cache.save(get_outcome_columns(frame, spec, settings))
    row_labels = cache.save(build_row_labels(frame, settings, 0 if maturity else None))
    return ValidatedTableRefs(
        cache.save(spec), table_ref, passthrough_columns, outcome, fingerprints, cache.save(maturity), row_labels
    )


def validate_first_partition(
    data: str, read: ReadOptions, settings: Settings, partition_rows: int | None, schema: Any
) -> None:
    """Validate the first partition without a server."""
    first_partition, *other_partitions = find_partitions(data, partition_rows)
    split = create_split(settings)
    if other_partitions:
        scan_table(read_validated_frame(first_partition, read, settings), settings)
        split.check_partition_support()
    else:
        check_table(_read_validated_table(first_partition, read, settings)[0], settings, split)
    if schema is not None:
        check_user_schema.fn(first_partition, read, settings, schema)


def warm_validation_cache(
    cache: Cache, data: str, read: ReadOptions, settings: Settings, partition_rows: int | None
) -> None:
    """Cache the result of `validate_table` for an unpartitioned table, before the flow starts."""
    first_partition, *other_partitions = find_partitions(data, partition_rows)
    if not other_partitions:
        with suppress(OSError):  # The flow raises the same error, with a remedy.
            validate_table.fn(cache, first_partition, read, settings, should_hold_out_groups(settings))


def should_hold_out_groups(settings: Settings) -> bool:
    return bool(settings.holdout) and create_split(settings).keeps_groups
