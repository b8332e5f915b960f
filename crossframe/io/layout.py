"""Locate the table in a sheet or CSV file, excluding its title, unit, total and footnote rows."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import CrossframeError, format_list, format_value
from crossframe.options import ReadOptions
from crossframe.parsing.date_formats import DATE_PATTERN
from crossframe.parsing.formats import DEFAULT_NA_VALUES
from crossframe.parsing.levels import format_level, is_text, normalize_text, normalize_text_array
from crossframe.parsing.numbers import match_regex, parse_numbers
from crossframe.utils.data_warnings import DataWarning, WarningCode
from crossframe.utils.parallel import map_parallel

HEAD_ROWS = 100
MAX_FOOTER_ROWS = 20

Row = Sequence[str]

_TOTAL_PATTERN = re.compile(
    r"(grand |sub-? ?)?totals?\b.*|(gesamt|insgesamt|totale|totaal|summe|итого|合计|合計):?", re.I
)
_SUMMARY_PATTERN = re.compile(r"(sum|all|overall|average|mean):?", re.I)
_FOOTNOTE_PATTERN = re.compile(
    r"(data )?(sources?|notes?|footnotes?|n\.?b\.?|quelle|fuente)\s*\d*\s*:|[*†‡©]|#\s|```"
    r"|(generated|exported|printed|updated) (on|at|by)"
    r"|\(?[\d,]+ (rows?|records?)\b|end of (report|file|data)|copyright\b",
    re.I,
)
_HORIZONTAL_RULE_PATTERN = re.compile(r"[-=_~:+*\s\u2013\u2014]+")
_UNIT_PATTERN = re.compile(
    r"[(\[].*[)\]]|text|string|str|char|name|label|category|code|id|units?|[-\u2013\u2014]+", re.I
)


def _find_header(rows: list[Row], options: ReadOptions) -> int:
    """Return the index of the header row, or of the first data row if there is no header."""
    field_counts = [sum(map(bool, row)) for row in rows]
    if not any(field_counts[options.skip_rows :]):
        raise CrossframeError("It is empty. Give it a header and some rows.")
    if options.skip_rows is not None:
        start = next(index for index, count in enumerate(field_counts) if index >= options.skip_rows and count)
    else:
        start = _skip_title_rows(rows, field_counts)
    if options.header is None and not _join_next_row(rows, start) and _is_data_row(rows[start], rows[start + 1 :]):
        raise CrossframeError(
            f"Its header is unclear: the first full row is {format_list(rows[start])}, which looks like data. "
            "If there is no header, set header to false (--no-header). If there is, set header to true, and skip_rows "
            "to the number of rows above it."
        )
    return start


def _skip_title_rows(rows: list[Row], field_counts: list[int]) -> int:
    """Return the index of the first row after any titles, notes and column group labels.

    Those are narrower than the header, or are set apart from it by a blank row.
    """
    table_width = sorted(field_counts)[-min(2, len(field_counts))]
    start = next(
        index for index, count in enumerate(field_counts) if count >= min(3, max(table_width - (table_width > 2), 1))
    )
    for index in range(start + 1, len(rows) - 1):
        is_wider = field_counts[index] > max(field_counts[start:index]) + (not rows[start][0])
        replaces_repeats = index == start + 1 and len({*rows[start]}) < field_counts[start] <= len({*rows[index]})
        follows_notes = not field_counts[index - 1] and field_counts[index] >= max(field_counts[start:index])
        if (is_wider or replaces_repeats or (follows_notes and 2 * index < len(rows))) and _is_header_row(rows, index):
            return index
        if index > start + MAX_FOOTER_ROWS or (
            index > start + 1 and field_counts[index - 2 : index + 1] == [table_width] * 3
        ):
            break
    first_field_indices = [next((index for index, field in enumerate(row) if field), -1) for row in rows]
    # Titles are left-aligned, so an indented row may be a header whose first names are blank.
    if (
        start
        and first_field_indices[start - 1] > first_field_indices[start]
        and (similarity := _score_row_similarity(rows[start], rows[start + 1 :])) >= 0
    ):
        if not (similarity or all(rows[start - 1][first_field_indices[start - 1] :])):
            raise CrossframeError(
                f"Its header may be {format_list(rows[start - 1])} or {format_list(rows[start])}. "
                "Set skip_rows to the number of rows above it."
            )
        return start - 1
    return start


def _is_header_row(rows: list[Row], index: int) -> bool:
    """Return whether the row at `index` is all text, above numbers or dates."""
    return not any(_infer_field_types(rows[index])) and _score_row_similarity(rows[index], rows[index + 1 :]) < 0


def _join_header_rows(upper: Row, lower: Row) -> Row | None:
    """Name the columns from two rows, or return None if one row names them all."""
    if len(upper) != len(lower) or sum(map(bool, upper)) < 2:
        return None
    names, group = [], ""
    for upper_field, lower_field in zip(upper, lower, strict=True):
        group = upper_field or (group if lower_field else "")  # A merged cell has its text in its first column.
        names.append(" ".join(filter(None, dict.fromkeys([group, lower_field]))))
    upper_count, lower_count, name_count = (len({*row} - {""}) for row in (upper, lower, names))
    are_unique = name_count == sum(map(bool, names))
    return names if are_unique and upper_count < name_count and 1 < lower_count < name_count else None


def _join_next_row(rows: list[Row], index: int) -> Row | None:
    names = _join_header_rows(rows[index], rows[index + 1]) if index + 2 < len(rows) else None
    return names if names and _is_header_row(rows, index + 1) else None


def _align_header_width(header: Row, rows: list[Row]) -> Row:
    """Fit `header` to rows that differ from it by a trailing delimiter, or by the row names that R writes."""
    widths = Counter(map(len, rows))
    has_unique_labels = len({row[0] for row in rows}) == len(rows)
    if set(widths) == {len(header) + 1} and has_unique_labels and any(row[-1] for row in rows):
        return ["", *header]
    width = widths.most_common(1)[0][0] if rows else len(header)
    if any(header[width:]) or any(any(row[len(header) :]) for row in rows if len(row) == width):
        return header
    return [*header, *[""] * width][:width]


def _is_data_row(row: Row, rows_below: list[Row]) -> bool:
    """Return whether `row` resembles `rows_below`. Counters, years and monotonic scales count as column names."""
    numbers = parse_numbers(pa.array(row, pa.string()))[0]
    steps = np.diff(numbers := numbers[~np.isnan(numbers)])
    is_counter = len(steps) > 0 and (abs(steps) == 1).all() and (numbers[0] in (0, 1) or 1800 < numbers[0] < 2200)
    is_scale = len(steps) > 3 and ((steps > 0).all() or (steps < 0).all())
    are_years = len(numbers) > 0 and all(number in range(1900, 2101) for number in numbers) and (steps > 0).all()
    return _score_row_similarity(row, rows_below) > 0 and not (
        is_counter or is_scale or (are_years and len(steps)) or list(row) == ["0"]
    )


def _score_row_similarity(row: Row, rows_below: list[Row]) -> int:
    """Score how well the fields of `row` match their columns in `rows_below`. A positive score indicates data."""
    rows_below = [other_row for other_row in rows_below if other_row != row]
    row = row[:200]
    columns = [
        [
            other_row[index]
            for other_row in rows_below
            if index < len(other_row) and other_row[index].lower() not in DEFAULT_NA_VALUES
        ]
        for index in range(len(row))
    ]
    fields = list({*row, *(field for column_values in columns for field in column_values[:20])})
    type_by_field = dict(zip(fields, _infer_field_types(fields), strict=True))
    score = 0
    for field, column_values in zip(row, columns, strict=True):
        if column_values and field.lower() not in DEFAULT_NA_VALUES:
            column_types = [type_by_field[other_row] for other_row in column_values[:20]]
            modal_type = max(set(column_types), key=lambda field_type: (column_types.count(field_type), field_type))
            if modal_type:
                score += 1 if type_by_field[field] == modal_type else -2
            elif field in column_values:
                score += 1
    return score


def _infer_field_types(fields: Row) -> list[str]:
    """Return "number", "date" or "" for each field."""
    field_types = [""] * len(fields)
    if digit_indices := [index for index, field in enumerate(fields) if re.search(r"\d", field)]:
        texts = pa.array([fields[index] for index in digit_indices], pa.string())
        is_number = ~(parse_numbers(texts, decimal_separator=".")[1] & parse_numbers(texts, decimal_separator=",")[1])
        for index, date, number in zip(digit_indices, match_regex(texts, DATE_PATTERN), is_number, strict=True):
            field_types[index] = "number" if number else "date" if date else ""
    return field_types


def _count_footer_rows(table: pa.Table, ragged_rows: list[Row]) -> int:
    """Count the trailing total, footnote and empty rows of `table` followed by `ragged_rows`."""
    tail_rows = zip(*(column[-MAX_FOOTER_ROWS:].to_pylist() for column in table.columns), strict=True)
    rows = [*map(as_row, tail_rows), *ragged_rows]
    count = 0
    for index in reversed(range(len(rows))):
        table_above = table.slice(0, max(len(table) + len(ragged_rows) - count - 1, 0))
        if any(rows[index]) and not (_ends_with_notes(rows[: index + 1]) or _is_footer(rows[index], table_above)):
            break
        count += 1
    return count


def _ends_with_notes(rows: list[Row]) -> bool:
    """Return whether a blank row sets the last rows apart, and they are sparse or have text in place of numbers."""
    block = list(takewhile(any, reversed(rows)))
    rows_above = [row for row in rows[: -len(block)] if any(row)]
    if len(rows_above) <= len(block) or any(_infer_field_types([next(filter(None, row)) for row in block])):
        return False
    return all(
        2 * sum(map(bool, row)) <= len(rows_above[0])
        or (not any(_infer_field_types(row)) and _score_row_similarity(row, rows_above) < 0)
        for row in block
    )


def as_row(fields: Iterable[Any]) -> Row:
    """Convert `fields` to normalized strings, with "" for missing values."""
    return [normalize_text(format_level(field)) or "" for field in fields]


def _is_footer(row: Row, table_above: pa.Table) -> bool:
    fields = {index: field for index, field in enumerate(row) if field}
    index, first_field = next(iter(fields.items()))
    text_fields = {
        index: field
        for (index, field), field_type in zip(fields.items(), _infer_field_types([*fields.values()]), strict=True)
        if not field_type
    }
    text_fields = {index: field for index, field in text_fields.items() if field.lower() not in DEFAULT_NA_VALUES}
    if len(table_above) < 1 or (len(text_fields) > 1 and not _FOOTNOTE_PATTERN.match(first_field)):
        return False
    label_index, label = next(iter(text_fields.items()), (index, ""))
    column = _get_column_tail(table_above, label_index)
    if label and label_index < table_above.num_columns and _contains_text(table_above.column(label_index), label):
        return False
    if _TOTAL_PATTERN.fullmatch(label) and not any(map(_TOTAL_PATTERN.fullmatch, column)):
        return (
            label.lower().strip(": ").removeprefix("grand ").isalpha()
            or len(fields) == 1
            or _count_aggregate_fields(row, table_above) > 0
        )
    if _FOOTNOTE_PATTERN.match(first_field) and not any(map(_FOOTNOTE_PATTERN.match, column)):
        return len(fields) <= max(1, table_above.num_columns // 2) or len(text_fields) == len(fields)
    if _SUMMARY_PATTERN.fullmatch(label) or not (label or row[0]):
        return (
            len(table_above) > 3
            and _count_aggregate_fields(row, table_above) == len(fields) - bool(label) > 0
            and (bool(label) or _has_row_labels(table_above))
        )
    max_word_count = 0 if all(_infer_field_types(column)) else max(len(field.split()) for field in column)
    is_prose = len(first_field.split()) > 2 + max_word_count
    return len(fields) == 1 and table_above.num_columns > 1 and bool(label) and is_prose


def _get_column_tail(table: pa.Table, index: int) -> list[str]:
    fields = table.column(index)[-HEAD_ROWS:].to_pylist() if index < table.num_columns else []
    return [text for field in fields if (text := format_level(field))]


def _contains_text(column: pa.ChunkedArray, text: str) -> bool:
    return is_text(column.type) and pc.index(column, text).as_py() >= 0


def _has_row_labels(table: pa.Table) -> bool:
    """Return whether the first column has a text label in every row, so that an unlabelled row is not data."""
    return not table.column(0).null_count and not any(_infer_field_types(_get_column_tail(table, 0)))


def _count_aggregate_fields(row: Row, table_above: pa.Table) -> int:
    """Count the fields of `row` that equal their column's sum or mean. Decimal commas may be misparsed here."""
    count = 0
    for field, column in zip(row, table_above.columns, strict=False):
        if field and not np.isnan(total := parse_numbers(pa.array([field]))[0][0]):
            numbers = parse_numbers(column.cast(pa.string()).combine_chunks())[0]
            numbers = numbers[~np.isnan(numbers)]
            count += len(numbers) > 1 and bool(np.isclose([numbers.sum(), numbers.mean()], total, rtol=0.002).any())
    return count


def _is_subheader(row: Row, rows_below: list[Row]) -> bool:
    """Return whether `row` contains units or a horizontal rule."""
    fields = {index: field for index, field in enumerate(row) if field}
    if fields and all(map(_HORIZONTAL_RULE_PATTERN.fullmatch, fields.values())):
        return len(row) > 1 or len(row[0]) > 2
    if not fields or any(
        _infer_field_types([field for field in fields.values() if not _UNIT_PATTERN.fullmatch(field)])
    ):
        return False
    units, non_unit_count = set(), 0
    for index, field in fields.items():
        column = [
            other_row[index]
            for other_row in rows_below
            if index < len(other_row) and other_row[index].lower() not in DEFAULT_NA_VALUES
        ]
        if field in column:
            return False
        if column and all(_infer_field_types(column[:5])) and field.lower() not in DEFAULT_NA_VALUES:
            units.add(field)
        else:
            non_unit_count += not _UNIT_PATTERN.fullmatch(field)
    has_unit_syntax = all(map(_UNIT_PATTERN.fullmatch, units))
    return len(units) > 1 or (len(units) == 1 and (has_unit_syntax or (len(row) > 1 and not non_unit_count)))


def parse_header(rows: list[Row], options: ReadOptions, warnings: list[DataWarning]) -> tuple[Row, int]:
    """Return the column names and the index of the first data row. Append to `warnings` if rows are skipped."""
    start = _find_header(rows, options)
    if options.header is False:
        return [f"column_{index + 1}" for index in range(len(rows[start]))], start
    header = rows[start]
    if start > (options.skip_rows or 0) and (names := _join_header_rows(rows[start - 1], header)):
        header = names
    elif names := _join_next_row(rows, start):
        header, start = names, start + 1
    next_index = next((index for index in range(start + 1, len(rows)) if any(rows[index])), None)
    if next_index is not None and _is_subheader(rows[next_index], rows[next_index + 1 :]):
        warnings += _get_skipped_row_warnings([rows[next_index]], "under the header", header)
        start = next_index
    return _align_header_width(header, [row for row in rows[start + 1 :] if any(row)]), start + 1


def build_table(
    header: Row,
    columns: list[pa.ChunkedArray],
    ragged_rows: list[Row],
    warnings: list[DataWarning],
    delimiter: str = "",
    is_unterminated: bool = False,
) -> pa.Table:
    """Build a table from `header` and `columns`, dropping non-data rows and unnamed columns.

    `ragged_rows` follow the table and have a different field count. Raise `CrossframeError` unless they are all footer
    rows. Append to `warnings` for whatever is dropped. With a `delimiter`, a null is a field that its row omitted.
    """
    row_count = len(columns[0]) if columns else 0
    table = pa.table(
        map_parallel(
            lambda column: normalize_text_array(column) if is_text(column.type) else column, columns, row_count
        ),
        header,
    )
    is_nonempty = np.ones(len(table), bool)
    if len(header) > 1 and all(column.null_count for column in table.columns):
        is_nonempty = np.asarray(reduce(pc.or_, (column.is_valid() for column in table.columns)))
        table = table if ragged_rows else table[: len(np.trim_zeros(is_nonempty, "b"))]
    if (footer_count := _count_footer_rows(table, ragged_rows)) < len(ragged_rows):
        raise make_ragged_row_error(next(filter(any, ragged_rows)), header, delimiter)
    end = len(table) + len(ragged_rows) - footer_count
    tail_rows = zip(*(column[end:].to_pylist() for column in table.columns), strict=True)
    if footer_warnings := _get_skipped_row_warnings([*map(as_row, tail_rows), *ragged_rows], "at the end", header):
        table, is_nonempty = table[:end], is_nonempty[:end]
        warnings += footer_warnings
    keep_mask = is_nonempty[: len(table)]
    is_short = np.asarray(columns[-1].is_null())[: len(table)] if delimiter else np.zeros(len(table), bool)
    if (is_short & keep_mask).any():
        short_rows = pa.table(columns, header).take(np.flatnonzero(is_short & keep_mask))
        warnings += _check_short_rows(short_rows, delimiter, is_unterminated and is_short[-1] and not footer_count)
    if interior_empty_count := np.count_nonzero(~np.trim_zeros(keep_mask[keep_mask | ~is_short])):
        warnings.append(
            DataWarning(WarningCode.SKIPPED_ROWS, f"Skipped {interior_empty_count:,} empty rows between the others.")
        )
    named_columns = [(name, column) for name, column in zip(header, table.columns, strict=True) if name]
    if len(named_columns) > 1 and all(_contains_text(column, name) for name, column in named_columns):
        is_repeated_header = np.asarray(
            reduce(pc.and_, (pc.equal(column, name).fill_null(False) for name, column in named_columns))
        )
        if is_repeated_header.any():
            warnings.append(
                DataWarning(
                    WarningCode.SKIPPED_ROWS, f"Skipped {is_repeated_header.sum():,} rows that repeat the header."
                )
            )
        keep_mask = keep_mask & ~is_repeated_header
    for index, column in enumerate(table.columns):
        if not header[index] and column.null_count < len(column):
            warnings.append(
                DataWarning(
                    WarningCode.UNNAMED_COLUMN,
                    f"Column {index + 1} has no name, so it is dropped as a saved row index. Name it to use it.",
                )
            )
    table = table.select([index for index, name in enumerate(header) if name])
    return table if keep_mask.all() else table.filter(keep_mask)


def _check_short_rows(rows: pa.Table, delimiter: str, ends_file: bool) -> list[DataWarning]:
    """Rows may omit empty last fields. Raise if one looks split by a line break, or like a truncated file's end."""
    header = rows.column_names
    missing_counts = sum(np.asarray(column.is_null(), int) for column in rows.columns)
    index = int(np.argmax(missing_counts))
    row = as_row(column[index].as_py() for column in rows.columns if column[index].is_valid)
    if len(header) - len(row) > max(1, (len(header) - 2) / 2) or (ends_file and len(rows) == 1):
        raise make_ragged_row_error(row, header, delimiter)
    message = (
        f"{len(rows):,} row(s) such as {format_value(delimiter.join(row))} end early. Their last columns, from "
        f"{format_value(header[len(row)])} in that one, are read as missing."
    )
    return [DataWarning(WarningCode.SHORT_ROWS, message)] if len(row) < len(header) - 1 else []


def make_ragged_row_error(row: Row, header: Row, delimiter: str) -> CrossframeError:
    return CrossframeError(
        f"The row {format_value(delimiter.join(row))} has {len(row)} fields, but the header "
        f"({format_list(header, 3)}) has {len(header)}. Fix or remove the row, quoting any field that contains "
        f"{format_value(delimiter)}; if the header is wrong, set delimiter or skip_rows."
    )


def _get_skipped_row_warnings(rows: list[Row], location: str, header: Row) -> list[DataWarning]:
    """Return one warning about the skipped `rows`, or none if they are all empty."""
    if not (rows := [row for row in rows if any(row)]):
        return []
    index, field = next((index, field) for index, field in enumerate(rows[0]) if field)
    column = f" in column {format_value(header[index])}" if index < len(header) else ""
    return [
        DataWarning(
            WarningCode.SKIPPED_ROWS,
            f"Left out {len(rows)} row(s) {location}, which are not data: {format_value(field)}{column}.",
        )
    ]
