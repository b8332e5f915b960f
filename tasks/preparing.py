"""Tasks that prepare new data."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from crossframe import schemas
from crossframe.errors import CrossframeError, format_list
from crossframe.io import checksums, paths
from crossframe.io.credentials import redact_secrets
from crossframe.io.kept_columns import read_kept_columns
from crossframe.io.partitions import Partition
from crossframe.io.write import WRITABLE_SUFFIXES, concat_parquet_files, unify_parquet_files, write_table
from crossframe.monitoring.batch_counts import ColumnCounts, count_batch
from crossframe.monitoring.training_overlap import build_training_rows_warning
from crossframe.monitoring.unseen_levels import build_unseen_warnings
from crossframe.options import ReadOptions
from crossframe.pipeline.workspace import Ref
from crossframe.plan.backends.arrays import build_bucket_index
from crossframe.registry.store import Store
from crossframe.registry.version import Version
from crossframe.serving.plan import Plan, load_plan
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.tasks.assembling import iter_validated_chunks
from crossframe.tasks.cache import Cache
from crossframe.tasks.decorators import io_task
from crossframe.tasks.predicting import predict_partition
from crossframe.tasks.reading import add_partition_to_errors
from crossframe.utils.data_warnings import DataWarning, WarningCode

_ORIGIN_FILE_NAME = "_origin.json"


@dataclass(frozen=True)
class PlanReference:
    """A plan, pinned for the whole run. A plan file has no `name` or `version`."""

    path: str
    digest: str
    name: str | None = None
    version: int | None = None
    training_partition_digests: tuple[str, ...] = ()
    model_version: Version | None = None  # If set, the output has its predictions instead of the features.

    @property
    def store(self) -> str | None:
        """The store that holds the plan's file, if any does."""
        match = re.fullmatch(r"(.+)/plans/[^/]+/[^/]+/plan\.json", self.path)
        return match[1] if match else None

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.name else self.path

    @property
    def origin(self) -> dict[str, Any]:
        return {"plan": str(self), "name": self.name, "version": self.version, "digest": self.digest}

    def load(self) -> Plan:
        plan = load_plan(self.path)
        if checksums.compute_file_digest(self.path) != self.digest:
            raise CrossframeError(f"The plan {self.path!r} changed during the run. Run again.")
        return replace(plan, sparse=False)


@dataclass(frozen=True)
class PreparedPartition:
    """One partition's result. `drift_counts` is set even if a validation `error` prevented its output."""

    drift_counts: Ref[Sequence[ColumnCounts]]
    row_count: int
    warnings: tuple[DataWarning, ...] = ()
    error: CrossframeError | None = None


def resolve_model(plan: str, store: str) -> PlanReference:
    """Resolve NAME or NAME@VERSION to a version that has a model."""
    version = Store(store).get(plan)
    version.get_model()
    return replace(resolve_plan(str(version), store), model_version=replace(version))  # The copy caches no model.


def resolve_plan(plan: str, store: str) -> PlanReference:
    path = paths.to_absolute(plan)
    if paths.get_filesystem(path).isfile(path):
        return PlanReference(path, checksums.compute_file_digest(path))
    if paths.is_path_like(plan):
        raise CrossframeError(
            f"There is no plan file {redact_secrets(plan)!r}. Give a plan's file, or its name in the store."
        )
    version = Store(store).get(plan)
    path = version.verified(f"{version.folder}/plan.json")
    partition_digests = tuple(partition["digest"] for partition in version.manifest["partitions"])
    return PlanReference(path, version.manifest["files"]["plan.json"], version.name, version.number, partition_digests)


def is_file_output(output_path: str) -> bool:
    return output_path.lower().endswith(WRITABLE_SUFFIXES) and not paths.is_database(output_path)


def check_output_directory(output_path: str) -> None:
    """Raise unless `output_path` is empty or holds only an earlier output, because it is replaced entirely."""
    names = paths.list_directory(output_path)
    if names and _ORIGIN_FILE_NAME not in names:
        raise CrossframeError(
            f"{output_path!r} exists and is not an earlier output, so it will not be replaced. Choose another out."
        )
    if foreign_names := [
        name for name in names if not re.fullmatch(rf"part-\d+\.parquet|{_ORIGIN_FILE_NAME}|\..*", name)
    ]:
        raise CrossframeError(
            f"{output_path!r} holds {format_list(foreign_names)}, which replacing the output would delete. "
            "Move that, or choose another out."
        )


def read_new_data(partition: Partition, read: ReadOptions, plan: Plan) -> FrameAdapter:
    return FrameAdapter(partition.read(read, plan.expected))


def validate_new_data(frame: FrameAdapter, plan: Plan, schema: Any) -> None:
    schemas.validate_frame(frame.table, schemas.build_new_data_schema(plan))
    if schema is not None:
        schemas.validate_frame(frame.table, schemas.load_schema(schema))


@io_task("prepare-partition")
def prepare_partition(
    cache: Cache, partition: Partition, read: ReadOptions, plan_reference: PlanReference, schema: Any, output_path: str
) -> PreparedPartition:
    plan = plan_reference.load()
    frame = read_new_data(partition, read, plan)
    drift_counts = cache.save(count_batch(plan, frame))
    try:
        with add_partition_to_errors(partition):
            validate_new_data(frame, plan, schema)
    except CrossframeError as error:
        return PreparedPartition(drift_counts, frame.n_rows, error=error)
    index = build_bucket_index(plan, frame)
    passthrough_columns = read_kept_columns(partition, frame, [name for name in plan.keep if name in frame.labels])
    chunks = iter_validated_chunks(plan, plan.features, index, None, passthrough_columns)
    if (version := plan_reference.model_version) is not None:
        with add_partition_to_errors(partition):
            chunks = iter([predict_partition(version, partition, frame, chunks)])
    write_table(chunks, output_path, plan_reference.origin)
    is_training_partition = partition.digest in plan_reference.training_partition_digests and plan.uses_outcome
    warnings = [*frame.parse_metadata.warnings, *build_unseen_warnings(plan, index)]
    if is_training_partition:
        message = (
            f"{partition.name!r} is training data, so its own outcomes leak into its values. Train on the cross-frame."
        )
        warnings.append(DataWarning(WarningCode.TRAINING_ROWS, message))
    elif leak_warning := build_training_rows_warning(plan, frame, index.columns):
        warnings.append(leak_warning)
    return PreparedPartition(drift_counts, frame.n_rows, tuple(warnings))


@io_task("gather")
def commit_output(staging: str, output_path: str, plan_reference: PlanReference, is_single_file: bool) -> None:
    """Move the staged files to `output_path`: as one file, concatenated into a file or table, or as a directory."""
    if is_single_file:
        paths.move_files(staging, output_path.rsplit("/", 1)[0])
        return
    part_paths = [f"{staging}/{partition}" for partition in paths.list_directory(staging)]
    if is_file_output(output_path) or paths.is_database(output_path):
        concat_parquet_files(part_paths, output_path, plan_reference.origin)
        return
    unify_parquet_files(part_paths, plan_reference.origin)
    paths.write_bytes(f"{staging}/{_ORIGIN_FILE_NAME}", json.dumps(plan_reference.origin).encode())
    check_output_directory(output_path)
    if paths.path_exists(output_path):
        paths.move_directory(output_path, f"{staging}.old")
    paths.move_directory(staging, output_path)
    paths.remove_path(f"{staging}.old")
