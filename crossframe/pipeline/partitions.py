"""Summarize and sample one partition at a time, and merge the results."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from crossframe.coders.registry import select_coders
from crossframe.parsing.levels import as_normalized_levels
from crossframe.pipeline.revealing_inputs import MAX_TEST_ROWS
from crossframe.settings import ColumnSettings, Settings
from crossframe.splits.folds import Folds, SplitChoice
from crossframe.splits.splitters import MAX_LABELS, PartitionOverview, Split
from crossframe.table.encoded import EncodedTable, concat_tables, encode_frame
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.schema_inference import TableScan, TableSpec, get_time_range, infer_table_spec
from crossframe.training.summary import Summary, build_sketch, merge_table_summaries, summarize_table
from crossframe.utils.arrays import Floats, Ints
from crossframe.utils.parallel import map_parallel

MAX_SAMPLE_ROWS = 1_000_000
_MAX_SAMPLE_VALUES = 20_000_000
_MAX_PROBE_VALUES = 2_000_000
_MIN_PROBE_ROWS = 1_000


@dataclass(frozen=True)
class PartitionProbe:
    """What a split needs from a partition before folds are assigned: its fold `labels`, or a sample of raw `rows`.

    The sample holds the rows whose `uniform_draws` are below `sample_fraction`.
    """

    labels: tuple[str, ...] = ()
    rows: pa.Table | None = None
    uniform_draws: Floats | None = None
    sample_fraction: float = 1.0


def compute_probe_size(partition_index: int) -> int:
    """Return how many values to sample. It halves as the partition count doubles, so the total grows slowly."""
    return _MAX_PROBE_VALUES >> ((partition_index + 1).bit_length() - 1)


def probe_partition(
    frame: FrameAdapter, scan: TableScan, settings: ColumnSettings, split: Split, probe_size: int, seed: int
) -> PartitionProbe:
    """Collect what `split` needs from one partition, sampling about `probe_size` values."""
    if frame.n_rows and split.needs_labels:
        levels = as_normalized_levels(frame.get_column(str(split.split_column)))
        return PartitionProbe(labels=tuple(levels.dictionary[:MAX_LABELS].to_pylist()))
    if not (frame.n_rows and split.needs_sample):
        return PartitionProbe()
    time_names = [settings.time_column] if settings.time_column else []
    names = list(dict.fromkeys([*scan.columns, *settings.measured, *time_names]))
    sample_fraction = min(1.0, max(probe_size // len(names), _MIN_PROBE_ROWS) / frame.n_rows)
    uniform_draws = np.random.default_rng([seed, 1]).random(frame.n_rows)
    row_indices = np.flatnonzero(uniform_draws < sample_fraction)
    return PartitionProbe(
        (),
        pa.table({name: frame.get_column(name).take(row_indices) for name in names}),
        uniform_draws[row_indices],
        sample_fraction,
    )


def build_overview(scans: list[TableScan], probes: list[PartitionProbe], settings: ColumnSettings) -> PartitionOverview:
    spec = infer_table_spec(scans, settings)
    samples = [
        (probe.rows, probe.uniform_draws)
        for probe in probes
        if probe.rows is not None and probe.uniform_draws is not None
    ]
    first_sample = sample = None
    if samples:
        sample_fraction = min(probe.sample_fraction for probe in probes)
        first_sample = encode_frame(FrameAdapter(samples[0][0]), spec, settings)
        subsamples = [rows.filter(uniform_draws < sample_fraction) for rows, uniform_draws in samples]
        sample = concat_tables(
            map_parallel(lambda rows: encode_frame(FrameAdapter(rows), spec, settings), filter(len, subsamples))
        )
    labels = [label for probe in probes for label in probe.labels]
    return PartitionOverview(
        spec, labels, get_time_range(scans, spec.time) if spec.time else None, first_sample, sample
    )


@dataclass(frozen=True)
class PartitionSummary:
    """The exact sums of one or more partitions, and a sample of their rows with the folds."""

    summary: Summary
    table: EncodedTable
    folds: Folds
    fold_row_counts: Ints


def compute_sample_fraction(n_rows: int, spec: TableSpec, choice: SplitChoice, settings: Settings) -> float:
    """Return the fraction of rows to sample: zero, or a power of two so that it rarely changes as the data grows."""
    impute_rules = settings.impute.values() if isinstance(settings.impute, dict) else [settings.impute]
    needs_rows = (
        any(coder.needs_rows for coder in select_coders(settings, spec.outcome.kind).values())
        or any(rule != "mean" and not isinstance(rule, float) for rule in impute_rules)
        or any(
            [
                settings.collar,
                settings.scale,
                choice.grouped,
                spec.time,
                spec.serial_columns,
                settings.duration,
                settings.model,
            ]
        )
    )
    max_rows = min(MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(spec.inputs))
    if not needs_rows:
        if spec.outcome.kind == "none":
            return 0.0
        max_rows = min(max_rows, MAX_TEST_ROWS)  # Only the test for inputs that reveal the outcome needs rows.
    return 2.0 ** min(0, math.floor(math.log2(max_rows / n_rows)))


def summarize_and_sample(
    table: EncodedTable, folds: Folds, spec: TableSpec, with_squares: bool, sample_fraction: float, seed: int
) -> PartitionSummary:
    row_indices = np.flatnonzero(np.random.default_rng(seed).random(table.n_rows) < sample_fraction)
    summary = summarize_table(table, folds, spec, with_squares, build_sketch(table, spec))
    fold_row_counts = np.bincount(folds.fold, minlength=folds.count)
    sample_folds = replace(
        folds, fold=folds.fold[row_indices], group=None if folds.group is None else folds.group[row_indices]
    )
    return PartitionSummary(summary, table.take(row_indices), sample_folds, fold_row_counts)


def merge_partitions(partitions: list[PartitionSummary]) -> PartitionSummary:
    groups = [partition.folds.group for partition in partitions if partition.folds.group is not None]
    fold = np.concatenate([partition.folds.fold for partition in partitions])
    folds = replace(partitions[0].folds, fold=fold, group=np.concatenate(groups) if groups else None)
    return PartitionSummary(
        merge_table_summaries([partition.summary for partition in partitions]),
        concat_tables([partition.table for partition in partitions]),
        folds,
        np.sum([partition.fold_row_counts for partition in partitions], axis=0),
    )
