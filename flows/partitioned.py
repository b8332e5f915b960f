"""Validate, split and summarize a table that has several partitions, with one task run per partition."""

from dataclasses import dataclass, replace
from itertools import accumulate, compress

from crossframe.coders.registry import needs_squares
from crossframe.flows.executor import TaskExecutor
from crossframe.flows.runtime import Run, build_partition_calls
from crossframe.io.partitions import Partition
from crossframe.pipeline import steps
from crossframe.pipeline.partitions import compute_probe_size, compute_sample_fraction
from crossframe.pipeline.workspace import ContextRefs, Ref
from crossframe.splits.auto_split import create_split
from crossframe.table.schema_inference import find_time_column
from crossframe.tasks import partitioned
from crossframe.tasks.decorators import Call
from crossframe.tasks.partitioned import PartitionedSpecRefs, PartitionScanRefs, PartitionSummaryRefs
from crossframe.tasks.publishing import TrainingRequest
from crossframe.training.baseline_hazard import BaselineHazard
from crossframe.training.label_maturity import Maturity, assess_maturity

_MERGE_FAN_IN = 6


@dataclass(frozen=True)
class PartitionedSource:
    """The inputs of the fit, in `refs`, and what is needed to encode each partition again for the cross-frame.

    If there is a `maturity`, `first_rows` has the position in the table at which each nonempty partition starts.
    """

    refs: ContextRefs
    spec_refs: PartitionedSpecRefs
    nonempty_partitions: list[Partition]
    baseline: Ref[BaselineHazard] | None
    maturity: Maturity | None
    first_rows: list[int]


def summarize_partitions(run: Run, request: TrainingRequest) -> PartitionedSource:
    cache, read, settings = run.cache, request.read_options, request.settings
    split = create_split(settings)
    split.check_partition_support()

    def build_scan_call(partition: Partition, index: int) -> Call[PartitionScanRefs]:
        scan_split = replace(split, fold_count=0, seed=0)  # Keeps `folds` and `seed` out of the scan's cache key.
        return partitioned.validate_partition.build_call(
            cache, partition, read, settings, scan_split, compute_probe_size(index)
        )

    partitions, maturity = request.partitions, None
    first_rows: list[int] = []
    scans = run.map_calls(build_partition_calls("validate", partitions, build_scan_call))
    if settings.has_label_timing or any(cache.load(scan.has_excluded_rows) for scan in scans):
        partitions, maturity, first_rows = _apply_label_cutoff(run, request, scans)
        if maturity.cutoff:
            scans = run.map_calls(build_partition_calls("validate-mature", partitions, build_scan_call))
    spec_refs = partitioned.infer_partitioned_spec(cache, scans, settings, split)
    spec, row_counts = cache.load(spec_refs.spec), cache.load(spec_refs.row_counts)
    with_squares = needs_squares(settings, spec.outcome.kind)
    sample_fraction = compute_sample_fraction(sum(row_counts), spec, cache.load(spec_refs.split_choice), settings)
    nonempty_partitions = list(compress(partitions, row_counts))

    def summarize_all(run_name_prefix: str, baseline: Ref[BaselineHazard] | None) -> PartitionSummaryRefs:
        calls = build_partition_calls(
            run_name_prefix,
            nonempty_partitions,
            lambda partition, _: partitioned.summarize_partition.build_call(
                cache,
                partition,
                read,
                settings,
                spec_refs.spec,
                spec_refs.split,
                with_squares,
                sample_fraction,
                baseline,
            ),
        )
        return _merge_summaries(run, run.map_calls(calls))

    baseline = None
    if settings.duration is not None:  # A fold's baseline hazard is fitted on a sample of all partitions.
        sample = summarize_all("sample", None)
        baseline = TaskExecutor(run).run_step(steps.fit_baseline, sample.table, sample.folds)
    merged = summarize_all("summarise", baseline)
    cache.load(spec_refs.split).check_nonempty_folds(cache.load(merged.fold_row_counts))
    refs = ContextRefs(spec_refs.spec, merged.summary, merged.table, merged.folds, spec_refs.split_choice)
    return PartitionedSource(
        refs, spec_refs, nonempty_partitions, baseline, maturity, list(compress(first_rows, row_counts))
    )


def _apply_label_cutoff(
    run: Run, request: TrainingRequest, scans: list[PartitionScanRefs]
) -> tuple[list[Partition], Maturity, list[int]]:
    """Return the partitions, the maturity, and each partition's first row.

    Only a partition with later rows gets the cutoff, so that the others stay cached as the cutoff advances.
    """
    cache, settings = run.cache, request.settings
    time_column = find_time_column([cache.load(scan.scan) for scan in scans], settings)
    calls = build_partition_calls(
        "scan-labels",
        request.partitions,
        lambda partition, _: partitioned.scan_partition_labels.build_call(
            cache, partition, request.read_options, settings, time_column
        ),
    )
    label_scans = [cache.load(ref) for ref in run.map_calls(calls)]
    maturity = assess_maturity(label_scans, settings, time_column)
    cutoff = maturity.cutoff
    partitions = [
        replace(partition, cutoff=cutoff) if cutoff and (scan.cell_times > cutoff.time).any() else partition
        for partition, scan in zip(request.partitions, label_scans, strict=True)
    ]
    return partitions, maturity, [0, *accumulate(scan.row_count for scan in label_scans[:-1])]


def _merge_summaries(run: Run, summaries: list[PartitionSummaryRefs]) -> PartitionSummaryRefs:
    """Merge as a tree with a fixed fan-in, so that a later run reuses each group that has no new partition."""
    while len(summaries) > 1:
        calls = {}
        for start in range(0, len(summaries) - 1, _MERGE_FAN_IN):
            group = summaries[start : start + _MERGE_FAN_IN]
            run_name = f"merge-{start + 1}-to-{start + len(group)}-of-{len(summaries)}"
            calls[run_name] = partitioned.merge_summaries.build_call(run.cache, group)
        summaries = run.map_calls(calls) + summaries[len(calls) * _MERGE_FAN_IN :]
    return summaries[0]
