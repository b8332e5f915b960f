"""Parse a column or a scalar as dates, and extract date parts. In epoch seconds, a time with no zone counts as UTC."""

import math
import re
from calendar import timegm
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import CrossframeError, format_value
from crossframe.parsing.date_formats import (
    DATE_PATTERN,
    ISO_FORMAT,
    expand_two_digit_years,
    infer_numeric_date_format,
    is_day_first,
    normalize_aliases,
    reorder_to_year_first,
)
from crossframe.parsing.formats import DEFAULT_PARSE_FORMAT, ParseFormat
from crossframe.parsing.levels import as_levels, format_level, is_date, raise_if_unparseable
from crossframe.parsing.numbers import match_regex, parse_unformatted_numbers
from crossframe.parsing.time_zones import extract_utc_offsets, format_utc_offset, to_local_seconds
from crossframe.utils.arrays import Bools, Floats

DatePart = Literal["elapsed", "month", "day", "weekday", "hour"]
SECONDS_PER_DAY = 86_400

# Remove what pandas cannot parse: fractional seconds, zone abbreviations, and the colon before the hour in logs.
_CLEANUP_REPLACEMENTS = (
    (r"(:\d\d)[.,]\d+", r"\1"),
    (r"(:\d\d( ?[AP]M)?) [A-Z]{1,4}T$", r"\1"),
    (r"(\d{4}):(\d\d:)", r"\1 \2"),
)
_ISO_DATETIME_PATTERN = re.compile(r"[12]\d{3}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?)?")
_OUT_OF_BOUNDS_YEAR_PATTERN = r"(^|[ /.-])(0\d{3}|1[0-6]\d\d|22[6-9]\d|2[3-9]\d\d|[3-9]\d{3})($|[ /.T-])"
# (low, high, seconds per unit, origin) of numeric dates up to about 2075: spreadsheet serial days, Unix seconds and
# Unix milliseconds.
_NUMERIC_DATE_ENCODINGS = (
    (20_000, 65_000, SECONDS_PER_DAY, -25_569 * SECONDS_PER_DAY),
    (1e8, 3.3e9, 1, 0),
    (1e11, 3.3e12, 1e-3, 0),
)


def as_seconds(column: pa.ChunkedArray, name: str, parse_format: ParseFormat = DEFAULT_PARSE_FORMAT) -> Floats:
    """Convert a column to integer seconds since the Unix epoch, with NaN for missing values."""
    if is_date(column.type):
        return _to_epoch_seconds(column.to_numpy())
    levels = as_levels(column)
    tokens, date_format = parse_format.normalize_tokens(levels.dictionary), parse_format.date_format
    seconds = parse_dates(tokens, date_format, parse_format.last_year)
    is_unparsed = np.asarray(tokens.is_valid()) & np.isnan(seconds)
    if is_unparsed.any() and is_day_first(date_format) is None:
        fallback_format = infer_numeric_date_format(normalize_aliases(tokens.filter(is_unparsed)), name)
        seconds[is_unparsed] = parse_dates(tokens.filter(is_unparsed), fallback_format, parse_format.last_year)
    expected = f"a date in the date_format {date_format}" if date_format else "a date"
    raise_if_unparseable(levels, is_unparsed & np.isnan(seconds), name, expected)
    return seconds[levels.codes]


def find_utc_offsets(column: pa.ChunkedArray, seconds: Floats) -> Floats | None:
    """Return the UTC offset of each of the column's dates `seconds`: NaN where it has none, or None if none has."""
    if is_date(column.type):
        zone = getattr(column.type, "tz", None)
        return None if zone is None else to_local_seconds(seconds, zone) - seconds
    levels = as_levels(column)
    offsets = extract_utc_offsets(normalize_aliases(DEFAULT_PARSE_FORMAT.normalize_tokens(levels.dictionary)))
    return None if np.isnan(offsets).all() else offsets[levels.codes]


def as_timestamps(seconds: Floats, column: pa.ChunkedArray) -> tuple[pa.Array, pa.Array | None]:
    """Convert the dates `seconds` of a text `column` to timestamps, with the UTC offset that they share.

    No Arrow type holds several offsets. For those, the timestamps are in UTC, and ISO 8601 text is returned too.
    """

    def to_timestamps(values: Floats, zone: str | None) -> pa.Array:
        return pa.array(values, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("s", zone))

    offsets = find_utc_offsets(column, seconds)
    if offsets is None or not len(distinct_offsets := np.unique(offsets[~np.isnan(seconds)])):
        return to_timestamps(seconds, None), None
    suffixes = list(map(format_utc_offset, distinct_offsets.tolist()))
    if len(suffixes) == 1:
        return to_timestamps(seconds, suffixes[0] or None), None
    local_texts = to_timestamps(seconds + np.nan_to_num(offsets), None).cast(pa.string())
    row_suffixes = pa.array(suffixes).take(np.searchsorted(distinct_offsets, offsets).clip(max=len(suffixes) - 1))
    return to_timestamps(seconds, "UTC"), pc.binary_join_element_wise(local_texts, row_suffixes, "")


def parse_date_scalar(value: Any, name: str, parse_format: ParseFormat) -> tuple[float, float]:
    """Return a date's epoch seconds, and its UTC offset or NaN."""
    if isinstance(value, datetime) and value is not pd.NaT:
        offset = value.utcoffset()
        return float(timegm(value.utctimetuple())), math.nan if offset is None else offset.total_seconds()
    return _parse_date_text(format_level(value), name, parse_format)


@lru_cache(maxsize=4096)  # Called once per date part, and recent dates recur.
def _parse_date_text(text: str | None, name: str, parse_format: ParseFormat) -> tuple[float, float]:
    if (
        text
        and parse_format.date_format in (None, ISO_FORMAT)
        and not parse_format.na_values
        and _ISO_DATETIME_PATTERN.fullmatch(text)
    ):
        with suppress(ValueError):
            return parse_date_scalar(datetime.fromisoformat(text), name, parse_format)
    column = pa.chunked_array([[text]], pa.large_string())
    offsets = find_utc_offsets(column, seconds := as_seconds(column, name, parse_format))
    return float(seconds[0]), math.nan if offsets is None else float(offsets[0])


def parse_dates(tokens: pa.Array, date_format: str | None, last_year: int, exact: bool = False) -> Floats:
    """Parse normalized tokens as epoch seconds, with NaN where parsing fails.

    Unless `exact`, also accept other formats that do not contradict the day and month order of `date_format`.
    """
    seconds = np.full(len(tokens), np.nan)
    day_first = is_day_first(date_format)
    original_texts = pc.utf8_upper(tokens)
    tokens = normalize_aliases(tokens)
    texts = pc.utf8_upper(tokens)

    def parse_rows(mask: Bools, texts: pa.Array, row_format: str) -> None:
        if len(rows := np.flatnonzero(mask & np.isnan(seconds))):
            seconds[rows] = _parse_with_format(texts.take(rows), row_format)

    matches_pattern = match_regex(tokens, DATE_PATTERN)
    expanded_texts = texts if str(date_format).startswith("%y") else expand_two_digit_years(texts, last_year)
    if date_format not in (None, ISO_FORMAT):
        has_digits = match_regex(tokens, r"\d")  # pandas would parse "today" as the current date.
        parse_rows(has_digits, expanded_texts, date_format.replace("%y", "%Y"))
        parse_rows(has_digits & ("%y" in date_format or not texts.equals(original_texts)), original_texts, date_format)
    if exact:
        return seconds
    parse_rows(matches_pattern & match_regex(tokens, r"^\d{4}"), texts, ISO_FORMAT)
    parse_rows(matches_pattern & match_regex(tokens, "-w"), texts, "%G-W%V-%u")
    if len(unparsed_rows := np.flatnonzero(matches_pattern & np.isnan(seconds))):
        remaining_texts = reorder_to_year_first(expanded_texts.take(unparsed_rows), day_first)
        for pattern, replacement in _CLEANUP_REPLACEMENTS:
            remaining_texts = pc.replace_substring_regex(remaining_texts, pattern, replacement)
        seconds[unparsed_rows] = _parse_with_format(remaining_texts, "mixed")
    if len(unparsed_rows := np.flatnonzero(np.isnan(seconds))):
        serial_numbers = parse_unformatted_numbers(".", tokens.take(unparsed_rows))
        for low, high, unit, origin in _NUMERIC_DATE_ENCODINGS:
            in_range = (serial_numbers >= low) & (serial_numbers < high)
            seconds[unparsed_rows[in_range]] = np.floor(np.round(serial_numbers[in_range] * unit + origin, 3))
    return seconds


def extract_calendar_part(local_times: Floats, part: DatePart) -> Floats:
    """Extract `part` from local times in seconds. Monday is weekday 0."""
    is_missing = np.isnan(local_times)
    local_seconds = np.where(is_missing, 0, local_times).astype(np.int64)
    if part == "hour":
        values = local_seconds // 3600 % 24
    elif part == "weekday":
        values = (local_seconds // SECONDS_PER_DAY + 3) % 7
    else:
        days = (local_seconds // SECONDS_PER_DAY).astype("datetime64[D]")
        months = days.astype("datetime64[M]")
        values = (months.astype(np.int64) % 12 if part == "month" else (days - months).astype(np.int64)) + 1
    return np.where(is_missing, np.nan, values)


def _parse_with_format(texts: pa.Array, date_format: str) -> Floats:
    try:
        timestamps = pd.to_datetime(texts.to_pandas(), format=date_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise CrossframeError(f"date_format {format_value(date_format)} is not a format: {error}.") from None
    seconds = _to_epoch_seconds(timestamps.dt.tz_localize(None).to_numpy())
    # pandas 2 cannot represent 0001-01-01 or 9999-12-31, but the calendar repeats every 400 years.
    unparsed_rows = np.flatnonzero(np.isnan(seconds))
    if len(out_of_bounds_rows := unparsed_rows[match_regex(texts.take(unparsed_rows), _OUT_OF_BOUNDS_YEAR_PATTERN)]):
        split_texts = [
            re.split(_OUT_OF_BOUNDS_YEAR_PATTERN, text, maxsplit=1)
            for text in texts.take(out_of_bounds_rows).to_pylist()
        ]
        cycles = np.array([(int(year) - 1800) // 400 for _, _, year, _, _ in split_texts])
        shifted_texts = [
            f"{start}{left}{1800 + (int(year) - 1800) % 400}{right}{end}"
            for start, left, year, right, end in split_texts
        ]
        seconds[out_of_bounds_rows] = (
            _parse_with_format(pa.array(shifted_texts), date_format) + cycles * 146_097 * SECONDS_PER_DAY
        )
    return seconds


def _to_epoch_seconds(timestamps: Any) -> Floats:
    timestamps = timestamps.astype("datetime64[s]")
    seconds: Floats = np.where(np.isnat(timestamps), np.nan, timestamps.astype(np.int64))
    return seconds
