"""Read the raw fields of CSV and JSON files, before type inference."""

import codecs
import csv
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, time, timedelta
from functools import partial
from itertools import islice
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import webencodings

from crossframe.errors import CrossframeError, format_list, format_value
from crossframe.io.csv_dialects import CsvDialect, contains_text, iter_lines, resolve_dialect
from crossframe.io.layout import (
    HEAD_ROWS,
    MAX_FOOTER_ROWS,
    as_row,
    build_table,
    make_ragged_row_error,
    parse_header,
)
from crossframe.options import ReadOptions
from crossframe.parsing.levels import format_level, is_text, normalize_text_array
from crossframe.parsing.numbers import DecimalSeparator
from crossframe.parsing.type_inference import cast_integer_if_lossless
from crossframe.utils.data_warnings import DataWarning, WarningCode

_HEAD_BYTES = 2_000_000
_MAX_ROW_BYTES = 2**24
_SMALL_BLOCK_BYTES = 2**21
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_JSON_RECORDS_HINT = "Save an array of records, or one record on each line."


@dataclass(frozen=True)
class RawTable:
    """Columns of text, or of the type that the file declares. `default_separator` is the format's decimal separator."""

    table: pa.Table
    warnings: list[DataWarning]
    default_separator: DecimalSeparator | None = None


def read_csv(content: memoryview, options: ReadOptions) -> RawTable:
    content, warnings = _as_utf8(content, options)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_ROW_BYTES))
    content, dialect = resolve_dialect(content, options)
    reader = dialect.iter_rows(content[:_HEAD_BYTES])
    head = [(as_row(row), reader.line_num) for row in islice(reader, HEAD_ROWS + (options.skip_rows or 0))]
    header, start = parse_header([row for row, _ in head], options, warnings)
    read_columns = partial(_read_csv_columns, dialect=dialect, skip_rows=head[start - 1][1] if start else 0)
    columns, long_rows = read_columns(content, width=len(header))
    # Footer rows may have more fields than the header.
    end = min(map(bytes(content).rfind, long_rows)) if long_rows else len(content)
    trailing_rows = list(map(as_row, islice(dialect.iter_rows(content[end:]), MAX_FOOTER_ROWS + 1)))
    if long_rows and len(trailing_rows) <= MAX_FOOTER_ROWS:
        columns, long_rows = read_columns(content[:end], width=len(header))
    if long_rows:
        # With threads, the order of those rows is not deterministic.
        first_row = read_columns(content, width=len(header), use_threads=False)[1][0]
        raise make_ragged_row_error(as_row(next(dialect.iter_rows(first_row))), header, dialect.delimiter)
    last_field = next(filter(None, (column[-1].as_py() for column in columns[::-1] if len(column))), "")
    if "\n" in last_field and not dialect.escape and bytes(content).count(dialect.quote.encode()) % 2:
        raise CrossframeError(f"A quote is never closed, from {format_value(last_field)}. Close it.")
    is_unterminated = not trailing_rows and bytes(content[-1:]) not in (b"\n", b"\r")
    table = build_table(header, columns, trailing_rows, warnings, dialect.delimiter, is_unterminated)
    return RawTable(table, warnings, "." if dialect.delimiter == "," else None)


def read_json(content: memoryview, options: ReadOptions) -> RawTable:
    """Read a JSON array of records, or JSON Lines."""
    content, warnings = _as_utf8(content, options)
    is_array = bool(re.match(rb"\s*\[", content))
    records = []
    for line_number, document in enumerate([str(content, "utf-8")] if is_array else iter_lines(content), 1):
        try:
            loaded = json.loads(document) if is_array else [json.loads(document)] if document.strip() else []
            records += [record.items().mapping for record in loaded]
        except ValueError, AttributeError, RecursionError:
            problem = "It is not an array of JSON objects" if is_array else f"Line {line_number} is not a JSON object"
            raise CrossframeError(f"{problem}: {format_value(document)}. {_JSON_RECORDS_HINT}") from None
    if len(records) == 1 and not is_array and _has_nested_table(records[0]):
        raise CrossframeError(
            f"It is one object with its table inside, under {format_list(records[0])}. {_JSON_RECORDS_HINT}"
        )
    names = list({name: None for record in records for name in record})
    columns = [to_arrow_array([record.get(name) for record in records]) for name in names]
    normalized_columns = [normalize_text_array(column) if is_text(column.type) else column for column in columns]
    return RawTable(pa.table(normalized_columns, as_row(names)), warnings, ".")


def _has_nested_table(record: Mapping[str, Any]) -> bool:
    nested_values = [value for value in record.values() if isinstance(value, list | dict)]
    return len(nested_values) == len(record) or any(
        isinstance(item, list | dict) for value in nested_values for item in value
    )


def _as_utf8(content: memoryview, options: ReadOptions) -> tuple[memoryview, list[DataWarning]]:
    """Return `content` as UTF-8 without a byte order mark, and a warning if its encoding was guessed."""
    warnings: list[DataWarning] = []
    if options.encoding or not _is_utf8(content):
        text, warnings = _decode_content(bytes(content), options)
        content = memoryview(text.encode())
    elif bytes(content[:3]) == codecs.BOM_UTF8:
        content = content[3:]
    if not np.asarray(content).min(initial=1):
        raise CrossframeError("It holds NUL characters. Remove them or, if it is UTF-16, set encoding to utf-16-le.")
    return content, warnings


def _is_utf8(content: memoryview) -> bool:
    offsets = pa.py_buffer(np.array([0, len(content)], np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(content)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _decode_content(content: bytes, options: ReadOptions) -> tuple[str, list[DataWarning]]:
    if (name := options.encoding) is None:
        matches = charset_normalizer.from_bytes(
            content, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False
        )
        name = next(
            (encoding for encoding in _ENCODINGS for match in matches if encoding in match.could_be_from_charset),
            "utf_8",
        )
    try:
        text: str = webencodings.decode(content, webencodings.Encoding("given", codecs.lookup(name)), "strict")[0]
    except LookupError:
        raise CrossframeError(f"Unknown encoding {format_value(name)}. Try utf-8 or windows-1252.") from None
    except UnicodeError as error:
        raise CrossframeError(
            f"Its text is not in the encoding {options.encoding or 'UTF-8 or windows-1252'} ({error}). Set encoding to "
            "the one it was saved in, such as windows-1251 or shift_jis, or save it as UTF-8."
        ) from None
    if options.encoding is None and name == "cp1252" and (word := re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)):
        return text, [
            DataWarning(
                WarningCode.GUESSED_ENCODING,
                "The text is not UTF-8, and is read as windows-1252. "
                f"If {format_value(word[0])} is wrong, set encoding.",
            )
        ]
    return text, []


def _read_csv_columns(
    content: memoryview, dialect: CsvDialect, skip_rows: int, width: int, use_threads: bool = True
) -> tuple[list[pa.ChunkedArray], list[bytes]]:
    """Return the columns, in which an omitted field is null, and the rows that have more than `width` fields.

    Above `MAX_FOOTER_ROWS` of those, return no columns.
    """
    long_rows: list[bytes] = []

    def handle_invalid_row(row: Any) -> str:
        if row.text.strip(f'{dialect.delimiter} \t"'):
            long_rows.append(row.text.encode())
        return "skip" if len(long_rows) <= MAX_FOOTER_ROWS else "error"

    names, has_quotes = [str(index) for index in range(width)], contains_text(content, dialect.quote)
    block_size = _choose_block_size(content, has_quotes)
    try:
        return pa.csv.read_csv(
            pa.BufferReader(_ensure_trailing_newline(content)),
            pa.csv.ReadOptions(skip_rows=skip_rows, column_names=names, block_size=block_size, use_threads=use_threads),
            pa.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote,
                escape_char=dialect.escape or False,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
                pad_short_rows=True,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        ).columns, long_rows
    except pa.ArrowInvalid:
        if not long_rows:
            raise
        return [], long_rows


def _ensure_trailing_newline(content: memoryview) -> Any:
    if bytes(content[-1:]) in (b"\n", b"\r"):
        return content
    terminated = np.frombuffer(pa.allocate_buffer(len(content) + 1), np.uint8)
    terminated[:-1], terminated[-1] = np.asarray(content), ord("\n")
    return terminated


def _choose_block_size(content: memoryview, has_quotes: bool) -> int:
    """Return the small, faster block size if every row fits in it."""
    half_block_size = _SMALL_BLOCK_BYTES // 2
    starts = range(0, len(content) - half_block_size, half_block_size)
    rows_are_short = not has_quotes and all(
        contains_text(content[start : start + half_block_size], "\n") for start in starts
    )
    return _SMALL_BLOCK_BYTES if rows_are_short else _MAX_ROW_BYTES


def to_arrow_array(values: list[Any]) -> pa.Array:
    values = [None if value == "" else value for value in values]
    value_types = set(map(type, values)) - {type(None)}
    if value_types and all(issubclass(value_type, date) for value_type in value_types):
        return pa.array(np.array(values, "datetime64[us]"), from_pandas=True)
    if value_types and value_types <= {time, timedelta}:
        return pa.array(pd.to_timedelta([str(value) if isinstance(value, time) else value for value in values]))
    if (
        value_types
        and value_types <= {int, float}
        and all(abs(value) <= 2**53 for value in values if type(value) is int)
    ):
        return cast_integer_if_lossless(pa.array(values, pa.float64(), from_pandas=True))
    return pa.array(
        [json.dumps(value) if isinstance(value, list | dict) else format_level(value) for value in values], pa.string()
    )
