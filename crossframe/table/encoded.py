"""Encode a training table: its inputs, outcome, weights and split labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from crossframe import limits
from crossframe.errors import format_value
from crossframe.parsing.levels import Levels, as_normalized_levels, factorize_column
from crossframe.parsing.numbers import as_numbers
from crossframe.settings import ColumnSettings
from crossframe.table.checks import raise_if_invalid_rows
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import (
    compute_row_ids,
    hash_levels,
    hash_to_unit_interval,
    mix_hash,
)
from crossframe.table.inputs import EncodedColumns, read_inputs
from crossframe.table.outcome import read_outcome
from crossframe.table.schema_inference import TableSpec
from crossframe.table.time_column import read_times
from crossframe.utils.arrays import Floats, Ints, safe_divide
from crossframe.utils.parallel import map_parallel, run_parallel_pair

_PER_ROW_FIELDS = ("weights", "times", "exposure", "durations")


@dataclass(frozen=True)
class EncodedTable:
    """A training table as arrays.

    `outcome` has shape [target, row], with `TableSpec.outcome_offsets` subtracted. `weights` is None for equal weights.
    `split_labels` holds the `split_by` column, and `times` the time column. With `exposure`, `outcome` is a rate per
    unit of exposure. A survival table has `durations`, and gets `exposure` after folds are assigned.
    """

    columns: EncodedColumns
    outcome: Floats
    weights: Floats | None
    split_labels: Levels | None
    times: Floats | None
    exposure: Floats | None = None
    durations: Floats | None = None

    @property
    def n_rows(self) -> int:
        return self.columns.n_rows

    @cached_property
    def outcome_weights(self) -> Floats | None:
        """The weight of each row's outcome: `weights` times `exposure`."""
        if self.exposure is None:
            return self.weights
        return self.exposure if self.weights is None else self.exposure * self.weights

    def divide_by_exposure(self, exposure: Floats) -> "EncodedTable":
        return replace(self, outcome=safe_divide(self.outcome, exposure), exposure=exposure)

    def copy_views(self) -> "EncodedTable":
        """Copy the arrays that are views of the user's table, which the user may later mutate."""

        def copy_if_view(values: Floats) -> Floats:
            return values if values.flags.owndata else values.copy()

        numbers = dict(
            zip(
                self.columns.numbers,
                map_parallel(copy_if_view, self.columns.numbers.values(), self.n_rows),
                strict=True,
            )
        )
        per_row_fields = {
            name: copy_if_view(values)
            for name in ("outcome", *_PER_ROW_FIELDS)
            if (values := getattr(self, name)) is not None
        }
        return replace(self, columns=replace(self.columns, numbers=numbers), **per_row_fields)  # type: ignore[arg-type]

    def slice_rows(self, rows: slice) -> "EncodedTable":
        """Select `rows`, keeping the full level dictionaries and dropping `split_labels`."""
        outcome = np.ascontiguousarray(self.outcome[:, rows])
        return EncodedTable(
            self.columns.slice_rows(rows), outcome, split_labels=None, **self._select_per_row_fields(rows)
        )

    def _select_per_row_fields(self, rows: Ints | slice) -> dict[str, Floats | None]:
        return {name: None if (values := getattr(self, name)) is None else values[rows] for name in _PER_ROW_FIELDS}

    def take(self, rows: Ints) -> "EncodedTable":
        """Select `rows`, and drop the levels that they do not use."""
        return EncodedTable(
            EncodedColumns(
                len(rows),
                {name: numbers[rows] for name, numbers in self.columns.numbers.items()},
                {name: levels.take(rows) for name, levels in self.columns.levels.items()},
            ),
            self.outcome[:, rows],
            split_labels=self.split_labels and self.split_labels.take(rows),
            **self._select_per_row_fields(rows),
        )


def encode_frame(
    frame: FrameAdapter, spec: TableSpec, settings: ColumnSettings, hold_out_groups: bool = False
) -> EncodedTable:
    outcome_column = None if spec.outcome.name is None else frame.get_column(spec.outcome.name)
    columns, outcome = run_parallel_pair(
        lambda: read_inputs(frame, spec.inputs), lambda: read_outcome(frame, spec.outcome), frame.n_rows
    )
    for target, name in zip(outcome, settings.outcomes, strict=False):
        _check_magnitude(target, name)
    map_parallel(lambda name: _check_magnitude(columns.numbers[name], name), columns.numbers, frame.n_rows)
    weights: Floats | None = None
    if settings.weights is not None:
        weights = as_numbers(frame.get_column(settings.weights), settings.weights) / spec.weight_unit
    labels = None if settings.split_by is None else as_normalized_levels(frame.get_column(settings.split_by))
    if settings.holdout:
        holdout_hashes = (
            mix_hash(hash_levels(labels)) if labels and hold_out_groups else compute_row_ids(columns, outcome_column)
        )
        weights = np.where(
            hash_to_unit_interval(holdout_hashes) < settings.holdout, 0.0, 1.0 if weights is None else weights
        )
    outcome = outcome - np.array(spec.outcome_offsets)[:, None] if any(spec.outcome_offsets) else outcome
    durations = (
        None if settings.duration is None else as_numbers(frame.get_column(settings.duration), settings.duration)
    )
    table = EncodedTable(columns, outcome, weights, labels, _get_times(frame, spec, columns), durations=durations)
    if settings.exposure is not None:
        _check_magnitude(
            exposure := as_numbers(frame.get_column(settings.exposure), settings.exposure), settings.exposure
        )
        table = table.divide_by_exposure(exposure)
        _check_magnitude(table.outcome[0], f"{settings.outcome} / {settings.exposure}")
    return table


def _get_times(frame: FrameAdapter, spec: TableSpec, columns: EncodedColumns) -> Floats | None:
    if spec.time is None:
        return None
    input_names = (input_.name for input_ in spec.inputs if input_.column == spec.time.column and input_.type != "text")
    name = next(input_names, None)
    return read_times(frame, spec.time.column)[0] if name is None else columns.numbers[name]


def concat_tables(tables: list[EncodedTable]) -> EncodedTable:
    """Concatenate tables that were encoded with the same `TableSpec`."""

    def concat_levels(level_sets: list[Levels]) -> Levels:
        code_maps, dictionary = merge_dictionaries([levels.dictionary for levels in level_sets])
        return Levels(
            np.concatenate([code_map[levels.codes] for code_map, levels in zip(code_maps, level_sets, strict=True)]),
            dictionary,
        )

    first_table = tables[0]
    labels = [table.split_labels for table in tables if table.split_labels]
    per_row_fields = {name: [getattr(table, name) for table in tables] for name in _PER_ROW_FIELDS}
    return EncodedTable(
        EncodedColumns(
            sum(table.n_rows for table in tables),
            {
                name: np.concatenate([table.columns.numbers[name] for table in tables])
                for name in first_table.columns.numbers
            },
            {
                name: concat_levels([table.columns.levels[name] for table in tables])
                for name in first_table.columns.levels
            },
        ),
        np.concatenate([table.outcome for table in tables], axis=1),
        split_labels=concat_levels(labels) if labels else None,
        **{name: None if arrays[0] is None else np.concatenate(arrays) for name, arrays in per_row_fields.items()},
    )


def merge_dictionaries(dictionaries: list[pa.Array]) -> tuple[list[Ints], pa.Array]:
    """Return the indices of each dictionary's levels in the union of `dictionaries`, and that union."""
    merged = factorize_column(pa.concat_arrays(dictionaries))
    return np.split(merged.codes, np.cumsum([len(dictionary) for dictionary in dictionaries])[:-1]), merged.dictionary


def _check_magnitude(numbers: Floats, name: str) -> None:
    if len(numbers) and max(np.fmax.reduce(numbers), -np.fmin.reduce(numbers)) > limits.MAX_MAGNITUDE:
        raise_if_invalid_rows(
            np.abs(numbers) > limits.MAX_MAGNITUDE,
            f"Column {format_value(name)}",
            f"beyond the limit of ±{limits.MAX_MAGNITUDE:g}",
            "Rescale it, or leave those cells empty if they stand for missing values.",
        )
