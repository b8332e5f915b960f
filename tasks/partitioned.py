"""Tasks that validate and summarize the training data one partition at a time, and merge the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from prefect import get_run_logger

from crossframe.io.partitions import Partition, read_parsed_partition, read_training_partition
from crossframe.options import ReadOptions
from crossframe.pipeline.partitions import (
    PartitionProbe,
    PartitionSummary,
    build_overview,
    merge_partitions,
    probe_partition,
    summarize_and_sample,
)
from crossframe.pipeline.workspace import Ref
from crossframe.settings import ColumnSettings
from crossframe.splits.folds import Folds, SplitChoice
from crossframe.splits.splitters import Split
from crossframe.table.encoded import EncodedTable, encode_frame
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.schema_inference import TableScan, TableSpec, scan_table
from crossframe.tasks.cache import Cache
from crossframe.tasks.decorators import cached_task
from crossframe.tasks.reading import add_partition_to_errors, read_validated_frame
from crossframe.training.baseline_hazard import BaselineHazard
from crossframe.training.label_maturity import LabelScan, scan_labels
from crossframe.training.summary import Summary
from crossframe.utils.arrays import Ints
from crossframe.utils.parallel import map_parallel


@dataclass(frozen=True)
class PartitionScanRefs:
    scan: Ref[TableScan]
    probe: Ref[PartitionProbe]
    has_excluded_rows: Ref[bool]


@dataclass(frozen=True)
class PartitionedSpecRefs:
    """The spec and the split that all partitions share, and each partition's row count."""

    spec: Ref[TableSpec]
    split: Ref[Split]
    split_choice: Ref[SplitChoice]
    row_counts: Ref[Sequence[int]]


@dataclass(frozen=True)
class PartitionSummaryRefs:
    """A `PartitionSummary`, saved field by field so that a step loads only the fields that it needs."""

    summary: Ref[Summary]
    table: Ref[EncodedTable]
    folds: Ref[Folds]
    fold_row_counts: Ref[Ints]

    @classmethod
    def save(cls, cache: Cache, value: PartitionSummary) -> Self:
        return cls(
            cache.save(value.summary),
            cache.save(value.table),
            cache.save(value.folds),
            cache.save(value.fold_row_counts),
        )

    def load(self, cache: Cache) -> PartitionSummary:
        return PartitionSummary(
            cache.load(self.summary), cache.load(self.table), cache.load(self.folds), cache.load(self.fold_row_counts)
        )


@cached_task("validate-partition")
def validate_partition(
    cache: Cache, partition: Partition, read: ReadOptions, settings: ColumnSettings, split: Split, probe_size: int
) -> PartitionScanRefs:
    with add_partition_to_errors(partition):
        frame = read_validated_frame(partition, read, settings)
        scan = scan_table(frame, settings)
        probe = probe_partition(frame, scan, settings, split, probe_size, partition.seed)
        return PartitionScanRefs(cache.save(scan), cache.save(probe), cache.save(frame.source_mask is not None))


@cached_task("scan-labels")
def scan_partition_labels(
    cache: Cache, partition: Partition, read: ReadOptions, settings: ColumnSettings, time_column: str | None
) -> Ref[LabelScan]:
    with add_partition_to_errors(partition):
        return cache.save(scan_labels(read_parsed_partition(partition, read, settings), settings, time_column))


@cached_task("settle-partitions")
def infer_partitioned_spec(
    cache: Cache, scan_refs: list[PartitionScanRefs], settings: ColumnSettings, split: Split
) -> PartitionedSpecRefs:
    scans = [cache.load(refs.scan) for refs in scan_refs]
    overview = build_overview(scans, [cache.load(refs.probe) for refs in scan_refs], settings)
    split, split_choice = split.fit_to_partitions(overview)
    spec = overview.spec
    get_run_logger().info("The outcome's kind is %s.%s", spec.outcome.kind, spec.outcome_kind_hint)
    row_counts = [scan.n_rows for scan in scans]
    return PartitionedSpecRefs(cache.save(spec), cache.save(split), cache.save(split_choice), cache.save(row_counts))


def encode_partition(
    frame: FrameAdapter,
    partition: Partition,
    spec: TableSpec,
    split: Split,
    settings: ColumnSettings,
    baseline: BaselineHazard | None,
) -> tuple[EncodedTable, Folds]:
    """Encode `frame`, assign its folds, and apply `baseline` if there is one."""
    with add_partition_to_errors(partition):
        table = encode_frame(frame, spec, settings, split.keeps_groups)
        folds = split.assign_partition_folds(table, spec, partition.seed)
        if baseline:
            table = baseline.apply_exposure(table, folds)
        return table, folds


@cached_task("summarise-partition")
def summarize_partition(
    cache: Cache,
    partition: Partition,
    read: ReadOptions,
    settings: ColumnSettings,
    spec: Ref[TableSpec],
    split: Ref[Split],
    with_squares: bool,
    sample_fraction: float,
    baseline: Ref[BaselineHazard] | None,
) -> PartitionSummaryRefs:
    table_spec = cache.load(spec)
    frame = read_training_partition(partition, read, settings, table_spec.inputs)
    table, folds = encode_partition(
        frame, partition, table_spec, cache.load(split), settings, cache.load(baseline) if baseline else None
    )
    summary = summarize_and_sample(table, folds, table_spec, with_squares, sample_fraction, partition.seed)
    return PartitionSummaryRefs.save(cache, summary)


@cached_task("merge-summaries")
def merge_summaries(cache: Cache, summary_refs: list[PartitionSummaryRefs]) -> PartitionSummaryRefs:
    summaries = map_parallel(lambda refs: refs.load(cache), summary_refs)
    return PartitionSummaryRefs.save(cache, merge_partitions(summaries))
