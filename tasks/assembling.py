"""Tasks that write the cross-frame and the other per-row files into a version's staging directory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from crossframe import schemas
from crossframe.io.checksums import compute_file_digest
from crossframe.io.kept_columns import join_tables, read_kept_columns
from crossframe.io.partitions import Partition, read_training_partition
from crossframe.io.write import unify_parquet_files, write_table
from crossframe.options import ReadOptions
from crossframe.pipeline.sequence import DesignRefs
from crossframe.pipeline.workspace import ContextRefs, Ref
from crossframe.plan.backends.arrays import assemble_in_chunks
from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.features import Feature
from crossframe.serving.plan import Plan
from crossframe.settings import Settings
from crossframe.splits.folds import Folds
from crossframe.table.encoded import EncodedTable
from crossframe.table.fingerprints import fingerprint_table
from crossframe.tasks.cache import Cache
from crossframe.tasks.decorators import io_task
from crossframe.tasks.partitioned import PartitionedSpecRefs, encode_partition
from crossframe.tasks.reading import ValidatedTableRefs, build_row_labels, get_outcome_columns
from crossframe.training.baseline_hazard import BaselineHazard
from crossframe.utils.arrays import Ints
from crossframe.utils.parallel import map_parallel

FileDigests = dict[str, str]


@io_task("assemble")
def assemble_cross_frame(
    cache: Cache,
    refs: ContextRefs,
    settings: Settings,
    design: DesignRefs,
    validated: ValidatedTableRefs,
    staging: str,
) -> FileDigests:
    context = cache.load_context(refs, settings)
    selection = cache.load(design.selection)
    features = selection.get_output_features(cache.load(design.features))
    passthrough_columns = cache.load(validated.passthrough_columns)
    chunks = iter_validated_chunks(selection.plan, features, context.index, context.oof_set_index, passthrough_columns)
    outcome, fingerprints = cache.load(validated.outcome), cache.load(validated.fingerprints)
    rows = _build_row_metadata(context.table, context.folds, cache.load(validated.row_labels))
    return _write_row_files(staging, ".parquet", chunks, rows, outcome, fingerprints, settings)


@io_task("assemble-partition")
def assemble_partition(
    cache: Cache,
    partition: Partition,
    read: ReadOptions,
    settings: Settings,
    spec_refs: PartitionedSpecRefs,
    baseline: Ref[BaselineHazard] | None,
    design: DesignRefs,
    staging: str,
    partition_index: int,
    first_row: int | None,
) -> FileDigests:
    """`first_row` is the partition's position in the table, or None if no row of the table can be left out."""
    spec, selection = cache.load(spec_refs.spec), cache.load(design.selection)
    frame = read_training_partition(partition, read, settings, spec.inputs)
    table, folds = encode_partition(
        frame, partition, spec, cache.load(spec_refs.split), settings, cache.load(baseline) if baseline else None
    )
    passthrough_columns = read_kept_columns(partition, frame, settings.keep)
    fingerprints = fingerprint_table(frame, table.columns, spec, settings)
    outcome = get_outcome_columns(frame, spec, settings)
    rows = _build_row_metadata(table, folds, build_row_labels(frame, settings, first_row))
    del frame
    features = selection.get_output_features(cache.load(design.features))
    index = BucketIndex(table.columns, selection.bases.__getitem__)
    oof_set_index = folds.training_sets.oof_set_index[folds.fold]
    chunks = iter_validated_chunks(selection.plan, features, index, oof_set_index, passthrough_columns)
    suffix = f"/part-{partition_index:05d}.parquet"
    return _write_row_files(staging, suffix, chunks, rows, outcome, fingerprints, settings)


@io_task("unify-partitions")
def unify_cross_frame(staging: str, files: FileDigests) -> FileDigests:
    """Give the cross-frame's files one schema, since a kept column's type can differ between partitions."""
    part_paths = [f"{staging}/{file_name}" for file_name in files if file_name.startswith("cross_frame/")]
    rewritten_paths = unify_parquet_files(part_paths)
    return files | {path.removeprefix(f"{staging}/"): compute_file_digest(path) for path in rewritten_paths}


def iter_validated_chunks(
    plan: Plan,
    features: Sequence[Feature],
    index: BucketIndex,
    oof_set_index: Ints | None,
    passthrough_columns: pa.Table,
) -> Iterator[pa.Table]:
    """Yield chunks of rows: the validated derived columns, followed by the passthrough columns."""
    passthrough_names = [name for name in plan.keep if name in passthrough_columns.column_names]
    for row_slice, derived_columns in assemble_in_chunks(features, index, oof_set_index, plan.dtype):
        schemas.validate_frame(derived_columns, schemas.build_cross_frame_schema(plan))
        columns = {name: values.to_numpy() for name, values in derived_columns.items()}
        yield join_tables(pa.table(columns), passthrough_columns.select(passthrough_names)[row_slice])


def _build_row_metadata(table: EncodedTable, folds: Folds, row_labels: pa.Table) -> pa.Table:
    columns = {
        "weight": np.ones(table.n_rows) if table.weights is None else table.weights,
        "fold": folds.fold,
        "group": folds.group,
        "time": table.times,
        "exposure": table.exposure,
        **{name: row_labels[name] for name in row_labels.column_names},
    }
    return pa.table({name: values for name, values in columns.items() if values is not None})


def _write_row_files(
    staging: str,
    suffix: str,
    cross_frame: Iterable[pa.Table],
    rows: pa.Table,
    outcome: pa.Table,
    fingerprints: pa.Table,
    settings: Settings,
) -> FileDigests:
    """The gate reads `rows` and `fingerprints` to identify this version's training rows in a later table."""
    files: dict[str, Any] = {
        f"cross_frame{suffix}": cross_frame,
        f"rows{suffix}": [rows],
        f"fingerprints{suffix}": [fingerprints],
    }
    if settings.outcome is not None:
        files[f"outcome{suffix}"] = [outcome]

    def write_file(file_name: str) -> str:
        write_table(files[file_name], f"{staging}/{file_name}")
        return compute_file_digest(f"{staging}/{file_name}")

    return dict(zip(files, map_parallel(write_file, files, len(rows)), strict=True))
