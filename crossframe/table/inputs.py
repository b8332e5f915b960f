"""Coder inputs: each column as text levels, as a number, or as the parts of a date."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from crossframe.parsing.dates import DatePart, as_seconds, extract_calendar_part, find_utc_offsets
from crossframe.parsing.formats import ParseFormat
from crossframe.parsing.levels import Levels, as_hex_text, as_levels, as_normalized_levels, factorize_numbers
from crossframe.parsing.lists import normalize_list_levels
from crossframe.parsing.numbers import as_numbers
from crossframe.parsing.time_zones import to_local_seconds, to_utc_seconds
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.utils.arrays import Floats
from crossframe.utils.parallel import map_parallel

ColumnType = Literal["text", "number", "date"]


@dataclass(frozen=True)
class Input(ParseFormat):
    """The specification of one input derived from `column`.

    A `coded` number is also encoded as levels, because it may be an ID. If `is_normalized`, text is passed through
    `normalize_text_array`, as it was in training. A date that has `local_time` is read as in `resolve_times`.
    """

    name: str
    column: str
    type: ColumnType
    coded: bool = False
    part: DatePart | None = None
    zone: str | None = None
    is_normalized: bool = False
    local_time: bool = False

    @property
    def is_primary(self) -> bool:
        """Whether this input represents its whole column, rather than a calendar part of it."""
        return self.part in (None, "elapsed")

    def resolve_times(self, seconds: Floats, offsets: Floats | None) -> tuple[Floats, Floats]:
        """Return the instants and the local times of dates. `offsets` are their own, and NaN if they have no zone.

        With `local_time`, a date keeps its own local time, and one with no zone is in `zone`. Otherwise, as in plans
        of formats 1 and 2, one with no zone is in UTC, and each is converted to `zone`.
        """
        if not self.local_time:
            return seconds, to_local_seconds(seconds, self.zone)
        if offsets is None:
            return to_utc_seconds(seconds, self.zone), seconds
        instants = np.where(np.isnan(offsets), to_utc_seconds(seconds, self.zone), seconds)
        return instants, seconds + np.nan_to_num(offsets)

    def extract_part(self, instants: Floats, local_times: Floats) -> Floats:
        return (
            instants if self.part is None or self.part == "elapsed" else extract_calendar_part(local_times, self.part)
        )


@dataclass(frozen=True)
class EncodedColumns:
    """The encoded values of each input, keyed by input name."""

    n_rows: int
    numbers: dict[str, Floats]
    levels: dict[str, Levels]

    def slice_rows(self, chunk: slice) -> "EncodedColumns":
        return EncodedColumns(
            len(range(self.n_rows)[chunk]),
            {name: numbers[chunk] for name, numbers in self.numbers.items()},
            {name: Levels(levels.codes[chunk], levels.dictionary) for name, levels in self.levels.items()},
        )


def read_inputs(frame: FrameAdapter, inputs: Iterable[Input]) -> EncodedColumns:
    """Encode `inputs` from `frame`. The input's type, not the column's, determines the conversion."""
    inputs_by_column: dict[str, list[Input]] = {}
    for input_ in inputs:
        inputs_by_column.setdefault(input_.column, []).append(input_)

    def read_column(name: str) -> EncodedColumns:
        column, primary = frame.get_column(name), inputs_by_column[name][0]
        if primary.type == "text":
            column = as_hex_text(column) if primary.is_binary else column
            levels = (as_normalized_levels if primary.is_normalized else as_levels)(column)
            return EncodedColumns(
                frame.n_rows, {}, {primary.name: normalize_list_levels(levels) if primary.is_list else levels}
            )
        if primary.type == "number":
            numbers = {primary.name: as_numbers(column, name, primary)}
        else:
            seconds = as_seconds(column, name, primary)
            times = primary.resolve_times(seconds, find_utc_offsets(frame.get_local_dates(name), seconds))
            numbers = {input_.name: input_.extract_part(*times) for input_ in inputs_by_column[name]}
        coded_levels = {
            input_.name: factorize_numbers(numbers[input_.name]) for input_ in inputs_by_column[name] if input_.coded
        }
        return EncodedColumns(frame.n_rows, numbers, coded_levels)

    columns = EncodedColumns(frame.n_rows, {}, {})
    for encoded_column in map_parallel(
        read_column, inputs_by_column, frame.n_rows, lambda name: frame.get_column(name).nbytes
    ):
        columns.numbers.update(encoded_column.numbers)
        columns.levels.update(encoded_column.levels)
    return columns
