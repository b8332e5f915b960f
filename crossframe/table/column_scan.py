"""Scan one column of a partition, and merge its scans across partitions."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe import limits
from crossframe.errors import CrossframeError, format_list, format_value
from crossframe.parsing.date_formats import is_day_first
from crossframe.parsing.dates import SECONDS_PER_DAY, as_seconds, find_utc_offsets
from crossframe.parsing.formats import DEFAULT_PARSE_FORMAT, ParseFormat
from crossframe.parsing.levels import has_opaque_bytes, is_date, is_number
from crossframe.parsing.lists import are_list_literals
from crossframe.parsing.numbers import as_numbers
from crossframe.parsing.time_zones import get_column_zone
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import ColumnType
from crossframe.table.time_column import (
    TimeScan,
    read_times,
)
from crossframe.utils.arrays import Floats, take_sorted_sample

ID_SAMPLE_ROWS = 50_000
_MIN_EXPECTED_DUPLICATES = 20


@dataclass(frozen=True)
class ColumnScan:
    """Properties of one column in one partition.

    `type` is None if all values are missing. `has_duplicates` is false for integers that are nearly all distinct, and
    `is_serial` marks those that are too dense for that to be chance. `is_code` marks text such as 02139.
    """

    type: ColumnType | None
    offset: float = 0.0
    is_integer: bool = True
    has_duplicates: bool = False
    has_times: bool = False
    parse_format: ParseFormat = DEFAULT_PARSE_FORMAT
    is_code: bool = False
    is_serial: bool = False
    zone: str | None = None
    time: TimeScan | None = None


def scan_time(frame: FrameAdapter, name: str) -> ColumnScan:
    times, are_dates = read_times(frame, name)
    if np.isnan(times).all():
        return ColumnScan(None)
    zone = get_column_zone(frame.get_column(name))
    return ColumnScan("date" if are_dates else "number", zone=zone, time=TimeScan.from_times(times, are_dates))


def scan_column(frame: FrameAdapter, name: str) -> ColumnScan:
    column, parse_format = frame.get_column(name), frame.parse_metadata.parse_formats.get(name, DEFAULT_PARSE_FORMAT)
    if column.null_count == len(column):
        return ColumnScan(None)
    if is_number(column.type):
        is_integer = pa.types.is_integer(column.type) or (
            pa.types.is_decimal(column.type) and pc.all(pc.equal(pc.trunc(column), column)).as_py()
        )
        if is_integer and max(map(abs, pc.min_max(column).as_py().values())) > 2**53:
            return ColumnScan("text", is_code=True)  # float64 cannot represent these IDs exactly.
        parse_format = replace(parse_format, unit="s") if pa.types.is_duration(column.type) else parse_format
        return replace(_scan_numbers(as_numbers(column, name), "number"), parse_format=parse_format)
    if is_date(column.type):
        seconds = as_seconds(column, name)
        scan, zone = _scan_numbers(seconds, "date"), get_column_zone(column)
        offsets = find_utc_offsets(frame.get_local_dates(name), seconds)
        has_times = bool(
            ((seconds if offsets is None else seconds + np.nan_to_num(offsets)) % SECONDS_PER_DAY > 0).any()
        )
        time = TimeScan.from_times(seconds, is_datetime=True) if scan.type else None
        return replace(scan, has_times=has_times, parse_format=parse_format, is_serial=False, zone=zone, time=time)
    if has_opaque_bytes(column):
        return ColumnScan("text", parse_format=ParseFormat(is_binary=True))
    leading_texts = [str(text) for text in column[:20].to_pylist() if text]
    if all(text.startswith(("[", "{")) for text in leading_texts) and are_list_literals(
        map(str, column.drop_null()[:1000].to_pylist())
    ):
        return ColumnScan("text", parse_format=ParseFormat(is_list=True))
    return ColumnScan("text", is_code=bool(leading_texts) and all(re.search(r"\d", text) for text in leading_texts))


def _scan_numbers(numbers: Floats, column_type: ColumnType) -> ColumnScan:
    if np.isnan(numbers[0]) and np.isnan(numbers).all():
        return ColumnScan(None)
    is_integer = not any(
        (np.floor(values_to_check) < values_to_check).any() for values_to_check in (numbers[:64], numbers)
    )
    has_duplicates, is_serial = is_integer, False
    if is_integer and len(numbers) >= ID_SAMPLE_ROWS:
        values = pc.unique(pa.array(numbers[:ID_SAMPLE_ROWS])).to_numpy()
        has_duplicates = len(values) < 0.99 * ID_SAMPLE_ROWS
        is_serial = not has_duplicates and are_serial(values, ID_SAMPLE_ROWS - len(values))
    return ColumnScan(column_type, choose_offset(numbers), is_integer, has_duplicates, is_serial=is_serial)


def are_serial(values: Floats, duplicate_count: float) -> bool:
    """Return whether distinct integers are assigned IDs: measurements this dense would have many more duplicates."""
    values = values[~np.isnan(values)]
    if len(values) < _MIN_EXPECTED_DUPLICATES:
        return False
    low, high = np.quantile(values, [0.25, 0.75])
    expected_duplicates = len(values) ** 2 / (4 * (high - low))
    return bool(expected_duplicates >= _MIN_EXPECTED_DUPLICATES and duplicate_count <= expected_duplicates / 10)


def merge_column_scans(name: str, scans: list[ColumnScan]) -> ColumnScan:
    typed_scans = [scan for scan in scans if scan.type]
    if len(typed_scans) < 2:
        return typed_scans[0] if typed_scans else ColumnScan("text")
    # Codes look like numbers in a partition where none has a letter or a leading zero.
    may_be_codes = all(scan.is_code or (scan.type == "number" and scan.is_integer) for scan in typed_scans)
    if may_be_codes and any(scan.is_code for scan in typed_scans):
        return ColumnScan("text")
    format_by_order = {is_day_first(scan.parse_format.date_format): scan.parse_format for scan in typed_scans}
    format_by_order.pop(None, None)
    if len(types := {str(scan.type) for scan in typed_scans}) > 1 or len(format_by_order) > 1:
        types = (
            types if len(types) > 1 else {str(parse_format.date_format) for parse_format in format_by_order.values()}
        )
        raise CrossframeError(
            f"Column {format_value(name)} differs between partitions: {format_list(sorted(types))}. "
            "Set its type in types."
        )
    parse_formats = [*format_by_order.values(), *(scan.parse_format for scan in typed_scans)]
    format_fields = {
        key: value
        for parse_format in parse_formats[::-1]
        for key, value in parse_format.get_non_default_fields().items()
    }
    format_fields["na_values"] = tuple(
        sorted({token for parse_format in parse_formats for token in parse_format.na_values})
    )
    return replace(
        typed_scans[0],
        parse_format=ParseFormat(**format_fields),
        is_integer=all(scan.is_integer for scan in typed_scans),
        has_duplicates=any(scan.has_duplicates for scan in typed_scans),
        has_times=any(scan.has_times for scan in typed_scans),
        is_serial=any(scan.is_serial for scan in typed_scans) and not any(scan.has_duplicates for scan in typed_scans),
        zone=typed_scans[0].zone if len({scan.zone for scan in typed_scans}) == 1 else None,
        time=reduce(add, times) if (times := [scan.time for scan in typed_scans if scan.time]) else None,
    )


def choose_offset(numbers: Floats) -> float:
    """Return an offset to subtract from `numbers`, so that sums of powers keep their precision.

    It is 0 unless the median is far from 0. It is rounded coarsely, so that a single row rarely changes it.
    """
    sample = take_sorted_sample(numbers, 512)
    if not len(sample):
        return 0.0
    low, median, high = (float(sample[len(sample) * decile // 10]) for decile in (1, 5, 9))
    spread = high - low or float(sample[-1] - sample[0])
    if not 0 < abs(median) < limits.MAX_MAGNITUDE or abs(median) <= 16 * spread:
        return 0.0
    step = 2.0 ** np.ceil(np.log2(4 * spread)) if spread else abs(median)
    return float(round(median / step) * step)
