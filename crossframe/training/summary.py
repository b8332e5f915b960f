"""Sufficient statistics of a table. Merging the summaries of partitions gives the sums of the full table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, call
from typing import Any

import numpy as np
import pyarrow as pa

from crossframe import limits
from crossframe.errors import format_value
from crossframe.splits.folds import Folds
from crossframe.stats.sufficient import Moments, Sums, Totals
from crossframe.table.encoded import EncodedTable, merge_dictionaries
from crossframe.table.hashing import MAX_SKETCH_INPUTS, Sketch, hash_rows
from crossframe.table.schema_inference import TableSpec
from crossframe.utils.arrays import Floats, make_chunk_slices, take_sorted_sample
from crossframe.utils.parallel import map_parallel

_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class LevelSummary:
    """Sums by fold and level. An extra, empty bucket at the end is for levels that are not in `dictionary`."""

    dictionary: pa.Array
    sums: Sums


@dataclass(frozen=True)
class NumberSummary:
    """The statistics of a numeric input. `sums` has two buckets: non-missing and missing.

    `moments` are those of the non-missing values minus the input's offset, and `total` is their weighted sum, ignoring
    exposure. `low` and `high` are the minimum and maximum. `sample` is sorted.
    """

    sums: Sums
    moments: Moments
    low: float
    high: float
    sample: Floats
    total: float


@dataclass(frozen=True)
class Summary:
    n_rows: int
    totals: Totals
    levels: dict[str, LevelSummary]
    numbers: dict[str, NumberSummary]
    sketch: Sketch


def build_sketch(table: EncodedTable, spec: TableSpec) -> Sketch:
    inputs = tuple(input_.name for input_ in spec.inputs if input_.is_primary)[:MAX_SKETCH_INPUTS]
    return Sketch.from_hashes(inputs, hash_rows(table.columns, inputs))


def summarize_table(table: EncodedTable, folds: Folds, spec: TableSpec, with_squares: bool, sketch: Sketch) -> Summary:
    row_stats = Sums.from_rows(table.outcome, table.weights, with_squares, table.exposure)

    def summarize_levels(name: str) -> LevelSummary:
        levels = table.columns.levels[name]
        bucket_count = len(levels.dictionary) + 1
        _check_sum_count(name, len(row_stats.data) * folds.count * bucket_count)
        sums = row_stats.sum_by_bucket(levels.codes, bucket_count, folds.fold, folds.count)
        return LevelSummary(levels.dictionary, sums)

    def summarize_numbers(name: str) -> NumberSummary:
        numbers, offset = table.columns.numbers[name], spec.offsets.get(name, 0.0)
        missing_indices = np.flatnonzero(np.isnan(numbers))
        moments = Moments.zeros(row_stats.target_count or 1, 1)
        low, high = np.inf, -np.inf
        for chunk_slice in make_chunk_slices(len(numbers), 2):  # A chunk stays in the CPU cache between passes.
            chunk = numbers[chunk_slice]
            low, high = float(np.fmin.reduce(chunk, initial=low)), float(np.fmax.reduce(chunk, initial=high))
            shifted = chunk - offset
            shifted[np.flatnonzero(np.isnan(chunk))] = 0
            moments += Moments.from_buckets(shifted[None], row_stats.replace_data(row_stats.data[..., chunk_slice]))
        missing_sums = row_stats.data.take(missing_indices, axis=2).sum(axis=2, keepdims=True)
        sums = row_stats.replace_data(np.concatenate([table_sums - missing_sums, missing_sums], axis=2))
        total = (
            moments.total[0, 0] if table.exposure is None else np.nansum((numbers - offset) * row_stats.row_weight[0])
        )
        return NumberSummary(sums, moments, low, high, take_sorted_sample(numbers, _SAMPLE_SIZE), float(total))

    table_sums = row_stats.sum_all_buckets().data if table.columns.numbers else row_stats.data
    # One parallel map over all tasks, longest first, keeps every thread busy.
    tasks: dict[Any, Callable[[], Any]] = {
        Totals: partial(Totals.from_rows, row_stats, table.outcome, folds.fold, folds.count)
    }
    names_by_size = sorted(table.columns.levels, key=lambda name: -len(table.columns.levels[name].dictionary))
    tasks |= {("levels", name): partial(summarize_levels, name) for name in names_by_size}
    tasks |= {("numbers", name): partial(summarize_numbers, name) for name in table.columns.numbers}
    summaries = dict(zip(tasks, map_parallel(call, tasks.values(), table.n_rows), strict=True))
    levels = {name: summaries["levels", name] for name in table.columns.levels}
    numbers = {name: summaries["numbers", name] for name in table.columns.numbers}
    return Summary(table.n_rows, summaries[Totals], levels, numbers, sketch)


def merge_table_summaries(summaries: list[Summary]) -> Summary:
    first_summary = summaries[0]
    n_rows = sum(summary.n_rows for summary in summaries)
    merged_levels = map_parallel(
        lambda name: _merge_level_summaries(name, [summary.levels[name] for summary in summaries]),
        first_summary.levels,
        n_rows,
        lambda name: len(first_summary.levels[name].dictionary),
    )
    levels = dict(zip(first_summary.levels, merged_levels, strict=True))
    numbers = {
        name: _merge_number_summaries([summary.numbers[name] for summary in summaries])
        for name in first_summary.numbers
    }
    totals = reduce(add, (summary.totals for summary in summaries))
    return Summary(n_rows, totals, levels, numbers, reduce(Sketch.merge, (summary.sketch for summary in summaries)))


def _merge_level_summaries(name: str, summaries: list[LevelSummary]) -> LevelSummary:
    code_maps, dictionary = merge_dictionaries([summary.dictionary for summary in summaries])
    shape = (*summaries[0].sums.data.shape[:2], len(dictionary) + 1)
    _check_sum_count(name, int(np.prod(shape)))
    data = np.zeros(shape)
    for code_map, summary in zip(code_maps, summaries, strict=True):
        for index in np.ndindex(shape[:2]):
            np.add.at(data[index], code_map, summary.sums.data[index][:-1])
    return LevelSummary(dictionary, summaries[0].sums.replace_data(data))


def _merge_number_summaries(summaries: list[NumberSummary]) -> NumberSummary:
    """Add the sums, and reduce the pooled samples to `_SAMPLE_SIZE` quantiles, weighted by non-missing row count."""
    sample = np.concatenate([summary.sample for summary in summaries])
    if len(sample) > _SAMPLE_SIZE:
        weights = [
            np.full(len(summary.sample), summary.sums.counts[0, 0] / max(len(summary.sample), 1))
            for summary in summaries
        ]
        probabilities = (np.arange(_SAMPLE_SIZE) + 0.5) / _SAMPLE_SIZE
        sample = np.quantile(sample, probabilities, weights=np.concatenate(weights) + 1e-9, method="inverted_cdf")
    return replace(
        summaries[0],
        sums=summaries[0].sums.replace_data(reduce(add, (summary.sums.data for summary in summaries))),
        moments=reduce(add, (summary.moments for summary in summaries)),
        low=min(summary.low for summary in summaries),
        high=max(summary.high for summary in summaries),
        sample=np.sort(sample),
        total=sum(summary.total for summary in summaries),
    )


def _check_sum_count(name: str, sum_count: int) -> None:
    hint = "Use fewer folds or classes, or leave the column out of variables."
    limits.check_limit(
        sum_count, limits.MAX_LEVEL_FOLD_SUMS, f"sums by level, fold and class for {format_value(name)}", hint
    )
