"""Infer whether a text column holds numbers, dates or levels. Shared by files, frames and databases."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe import limits
from crossframe.errors import AmbiguousFormatError, format_list, format_value
from crossframe.parsing.date_formats import (
    DATE_ALIAS_PATTERN,
    DATE_PATTERN,
    infer_date_format,
    infer_pivot_year,
    is_day_first,
    normalize_aliases,
)
from crossframe.parsing.dates import as_timestamps, parse_dates
from crossframe.parsing.formats import DEFAULT_NA_VALUES, DEFAULT_PARSE_FORMAT, ParseFormat
from crossframe.parsing.levels import Levels, as_levels, is_text, raise_if_unparseable, summarize_masked_rows
from crossframe.parsing.numbers import (
    BOOLEAN_LITERALS,
    BOUND_PATTERN,
    DECIMAL_SEPARATORS,
    DURATION_PATTERN,
    NUMBER_PATTERN,
    DecimalSeparator,
    match_regex,
    parse_with_separator,
)
from crossframe.utils.arrays import Bools, Floats, make_stride_slice
from crossframe.utils.data_warnings import DataWarning, WarningCode

# Codes that would lose a leading zero, digits or a plus sign as numbers, or that only resemble an exponent (512e3).
_CODE_PATTERN = r"^(0\d+|\d{16,}|\+\d{8,}|\d\d+e\d+|\d+e\d{3,})$"
_ALPHANUMERIC_PATTERN = r"^([a-z]+-?\d[a-z\d.]*|\d+-?[a-z][a-z\d]*)$"
_UNIT_SUFFIX_PATTERN = r"^[+-]?\d[\d.,]* ?(?P<unit>[a-z°µ][a-z°µ²³/]{0,10}?)s?$"
_VALUE_CANDIDATE_PATTERN = re.compile(
    rf"[^\w]*([a-z]{{0,3}}[^\w\-_/]+)?\d|true$|false$|{DATE_ALIAS_PATTERN}|{DATE_PATTERN.removeprefix('(?i)')}", re.I
)
# A year, a day and a named or delimited month, in any language.
_DATE_CANDIDATE_PATTERN = (
    r"^\D{0,12}(\d\d?\D{1,3}\pL{3,12}\D{1,5}(19|20)\d\d|\d\d?\W+\d\d?\W+(19|20)\d\d|\pL{3,12}\.? \d\d?\W+(19|20)\d\d)"
    r"(\W.{0,20})?$|^(19|20)\d\d\D{1,2}\d\d?\D{1,2}\d\d?(\D.{0,20})?$"
)
_DATE_NAME_PATTERN = re.compile(r"(^|[^A-Za-z])(date|DATE)($|[^A-Za-z])|Date($|[^a-z])")
_ZONE_ABBREVIATION_PATTERN = r":\d\d(?: ?[APap][Mm])? (?P<zone>[A-Z]{1,4}T)\b"
_SERIAL_DATE_RANGE = 36_526, 51_136  # 2000 to 2039, as spreadsheet serial days.
_MIN_SERIAL_DATE = 20_000
_MAX_NA_TOKENS = 3
_SAMPLE_SIZE = 64
_DECIMAL_POINT_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class ParseHints:
    """Information about a column other than its text.

    `type`, `decimal_separator` and `date_format` come from the user, and `unit` from a plan. `default_separator` and
    `day_first` apply only to ambiguous text. If `strict`, unparseable tokens are never treated as missing.
    `digits_are_labels` is set for a typed table, which would have stored numbers in a numeric column.
    """

    type: str | None = None
    decimal_separator: DecimalSeparator | None = None
    date_format: str | None = None
    na_values: tuple[str, ...] = ()
    unit: str | None = None
    default_separator: DecimalSeparator | None = None
    day_first: bool | None = None
    strict: bool = False
    digits_are_labels: bool = False


@dataclass(frozen=True)
class InferredColumn:
    """The result of type inference. `values` is None for levels.

    `decimal_separator` is set only if the column determines it. `warning` is for the caller to emit.
    `local_dates` is the ISO 8601 text of dates whose UTC offsets differ.
    """

    values: pa.Array | pa.ChunkedArray | None = None
    parse_format: ParseFormat = DEFAULT_PARSE_FORMAT
    decimal_separator: DecimalSeparator | None = None
    warning: DataWarning | None = None
    local_dates: pa.Array | None = None


def infer_column(column: pa.ChunkedArray, name: str, hints: ParseHints) -> InferredColumn:
    """Infer the column's type and parse it. Raise `AmbiguousFormatError` if `hints` leave its format ambiguous."""
    if hints.type is None and not (hints.date_format or _may_be_parseable(column)):
        return InferredColumn(warning=_get_unknown_date_warning(column, name))
    if hints.type != "date" and (unformatted := _infer_unformatted_numbers(column, name, hints)):
        return unformatted
    levels, parse_format = as_levels(column), ParseFormat(na_values=hints.na_values)
    tokens = parse_format.normalize_tokens(levels.dictionary)
    if tokens.null_count == len(tokens):
        return InferredColumn(pa.nulls(len(column), pa.float64()) if hints.type else None)
    text_column = _TextColumn(name, levels, tokens, np.asarray(tokens.is_valid()), hints)
    dates = None if hints.type == "number" else _infer_dates(text_column, column, parse_format)
    return (
        dates
        or _infer_numbers(text_column, parse_format)
        or InferredColumn(warning=_get_unknown_date_warning(column, name))
    )


def build_date_column(seconds: Floats, column: pa.ChunkedArray, name: str) -> InferredColumn:
    """Return the dates `seconds` of `column`, with a warning if abbreviations suggest that their zones differ."""
    timestamps, local_dates = as_timestamps(seconds, column)
    pattern = _ZONE_ABBREVIATION_PATTERN  # Matching is much faster than extracting.
    zones = pc.extract_regex(column.filter(match_regex(column, pattern)), pattern) if is_text(column.type) else ()
    if not len(zones) or len(names := pc.unique(pc.struct_field(zones, "zone")).to_pylist()) < 2:
        return InferredColumn(timestamps, local_dates=local_dates)
    message = (
        f"Column {format_value(name)} has {len(zones):,} times in zones such as {format_list(names, 3)}. Abbreviations "
        "are not unique, so these are read as local times with no zone. To order them exactly, write UTC offsets."
    )
    warning = DataWarning(WarningCode.ZONE_ABBREVIATIONS, message, name)
    return InferredColumn(timestamps, warning=warning, local_dates=local_dates)


def detect_serial_dates(numbers: pa.ChunkedArray, name: str) -> InferredColumn:
    """Convert spreadsheet serial dates if `name` suggests a date. Otherwise only warn about numbers in their range."""
    # The first rows rule out most columns, which avoids a full pass.
    if (pc.min(numbers[:_SAMPLE_SIZE]).as_py() or _MIN_SERIAL_DATE) < _MIN_SERIAL_DATE:
        return InferredColumn(numbers)
    low, high = pc.min_max(numbers).as_py().values()
    if low is not None and _DATE_NAME_PATTERN.search(name) and _MIN_SERIAL_DATE <= low <= high <= _SERIAL_DATE_RANGE[1]:
        dates = infer_column(numbers.cast(pa.string()), name, ParseHints("date"))
        warning = DataWarning(
            WarningCode.SERIAL_DATES,
            f"Column {format_value(name)} has {len(numbers):,} numbers such as {low:g}, read as a spreadsheet's dates. "
            f"If they are not, train with types={ {name: 'number'} }.",
            name,
        )
        return replace(dates, warning=warning)
    if low is None or not _SERIAL_DATE_RANGE[0] <= low <= high - 10 <= _SERIAL_DATE_RANGE[1]:
        return InferredColumn(numbers)
    warning = DataWarning(
        WarningCode.POSSIBLE_SERIAL_DATES,
        f"Column {format_value(name)} has {len(numbers):,} numbers such as {low:g}, which may be a spreadsheet's "
        f"dates. Train with types={ {name: 'date'} } if they are, or 'number' if not.",
        name,
    )
    return InferredColumn(numbers, warning=warning)


def cast_integer_if_lossless(numbers: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        integers = numbers.cast(pa.int64())  # Raises at the first non-integer.
        return integers if (pc.max(pc.abs(numbers)).as_py() or 0) <= 2**53 else numbers
    return numbers


@dataclass(frozen=True)
class _TextColumn:
    """A column's levels, their normalized `tokens`, and a mask of the tokens that are not NA."""

    name: str
    levels: Levels
    tokens: pa.Array
    is_present: Bools
    hints: ParseHints

    def is_mostly_parsed(self, is_parsed: Bools) -> bool:
        """Return whether the unparsed tokens are few enough to be NA tokens, unlike the X in the labels 1, 2, X."""
        is_unparsed, token_count = self.is_present & ~is_parsed, np.count_nonzero(self.is_present)
        if not (unparsed_count := np.count_nonzero(is_unparsed)) or self.hints.strict:
            return not unparsed_count
        row_counts = np.bincount(self.levels.codes, minlength=len(is_unparsed))
        are_rare = row_counts[is_unparsed].sum() < 0.05 * row_counts[self.is_present].sum()
        are_few = unparsed_count <= _MAX_NA_TOKENS and token_count > (
            2 * unparsed_count if are_rare else 4 * unparsed_count + 1
        )
        return bool(are_few or unparsed_count < token_count / (5 if are_rare else 10 if unparsed_count <= 10 else 50))

    def mark_unparsed_as_na(self, is_parsed: Bools, inferred: InferredColumn, type_name: str) -> InferredColumn:
        """Add the unparsed tokens to the `na_values` of `inferred` with a warning, or raise if that is not allowed."""
        is_unparsed = self.is_present & ~is_parsed
        if not is_unparsed.any():
            return inferred
        if self.hints.strict or not is_parsed.any():
            raise_if_unparseable(self.levels, is_unparsed, self.name, f"a {type_name}")
        na_values = sorted({*inferred.parse_format.na_values, *self.tokens.filter(is_unparsed).to_pylist()})
        limits.check_limit(
            len(na_values),
            limits.MAX_NA_VALUES,
            f"unparseable values in {format_value(self.name)}",
            "Make it text in types.",
        )
        row_count, example = summarize_masked_rows(self.levels, is_unparsed)
        warning = DataWarning(
            WarningCode.UNPARSED_VALUES,
            f"Column {format_value(self.name)} holds {type_name}s, but {row_count:,} cell(s) do not, such as "
            f"{example}. They are read as missing. If the column holds labels, list it in categorical.",
            self.name,
        )
        return replace(
            inferred, parse_format=replace(inferred.parse_format, na_values=tuple(na_values)), warning=warning
        )


def _sample_distinct_values(column: pa.ChunkedArray) -> set[str]:
    """Return distinct normalized tokens from a strided sample of the column."""
    # Arrow's `take` would first copy all the chunks into one.
    sample = {column[row].as_py() for row in range(len(column))[make_stride_slice(len(column), _SAMPLE_SIZE)]}
    if len(sample - {None}) < 2:
        sample = set(pc.unique(column)[:_SAMPLE_SIZE].to_pylist())
    return {token for text in sample if text and (token := text.strip().lower()) not in DEFAULT_NA_VALUES}


def _may_be_parseable(column: pa.ChunkedArray) -> bool:
    """Return whether a sample resembles numbers or dates. This avoids a full pass over most text columns."""
    tokens = _sample_distinct_values(column)
    return 4 * sum(_VALUE_CANDIDATE_PATTERN.match(token) is not None for token in tokens) >= max(len(tokens), 1)


def _get_unknown_date_warning(column: pa.ChunkedArray, name: str) -> DataWarning | None:
    example = next(filter(None, column[:8].to_pylist()), "")
    if not re.search(r"(19|20)\d\d", example) or len(tokens := _sample_distinct_values(column)) < 10:
        return None
    if match_regex(pa.array(tokens), _DATE_CANDIDATE_PATTERN).mean() < 0.8:
        return None
    return DataWarning(
        WarningCode.UNKNOWN_DATE_FORMAT,
        f"Column {format_value(name)} has {len(column) - column.null_count:,} values such as {format_value(example)}, "
        "which look like dates in an unrecognized format, and are read as levels. Give their format in types, or "
        "convert them.",
        name,
    )


def _infer_unformatted_numbers(column: pa.ChunkedArray, name: str, hints: ParseHints) -> InferredColumn | None:
    """Fast path for a column that Arrow can cast to numbers. Return None if full inference is required."""
    if hints.decimal_separator == "," or hints.na_values or hints.date_format:
        return None
    try:
        column[:_SAMPLE_SIZE].cast(pa.float64())
        numbers = column.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    # Only integers can be codes, and regex searches are slow.
    integer_texts = column.filter(pc.equal(pc.floor(numbers), numbers))
    decimal_texts = _filter_with_decimal_point(column[: 20 * _DECIMAL_POINT_SAMPLE_SIZE])
    if len(decimal_texts) < _DECIMAL_POINT_SAMPLE_SIZE:
        decimal_texts = _filter_with_decimal_point(column)
    decimal_texts = decimal_texts[:_DECIMAL_POINT_SAMPLE_SIZE]
    may_be_thousands = len(decimal_texts) and match_regex(decimal_texts, r"^-?[1-9]\d?\d?\.\d{3}$").all()
    if not len(decimal_texts) and hints.digits_are_labels and not hints.type and not _are_measurements(column, numbers):
        return None if match_regex(column.drop_null()[:1], DATE_PATTERN).any() else InferredColumn()
    if may_be_thousands or match_regex(pc.unique(integer_texts), rf"(?i){_CODE_PATTERN}|^\d{{8}}$|^\d{{14}}$").any():
        return None
    if len(decimal_texts) and not hints.type and _are_decimal_codes(column):
        return None
    return InferredColumn(cast_integer_if_lossless(numbers), decimal_separator="." if len(decimal_texts) else None)


def _filter_with_decimal_point(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.filter(pc.match_substring(column, "."))


def _are_measurements(column: pa.ChunkedArray, numbers: pa.ChunkedArray) -> bool:
    """Return whether integers are mostly distinct and vary in length, unlike codes. As levels they carry no signal."""
    low, high = pc.min_max(numbers).as_py().values()
    row_count = len(column) - column.null_count
    if (
        low is None
        or row_count < 30
        or high - low < 1.5 * row_count
        or len(pc.unique(pc.binary_length(column.drop_null()))) < 2
    ):
        return False
    return bool(pc.count_distinct(numbers).as_py() > row_count / 2)


def _infer_dates(text_column: _TextColumn, column: pa.ChunkedArray, parse_format: ParseFormat) -> InferredColumn | None:
    hints, tokens = text_column.hints, text_column.tokens
    normalized = normalize_aliases(tokens)
    matches_pattern, date_format = match_regex(normalized, DATE_PATTERN), hints.date_format
    if date_format and not hints.type:  # The option is per file, and may not apply to this column.
        fits_format = ~np.isnan(parse_dates(tokens.drop_null()[:20], date_format, parse_format.last_year, exact=True))
        date_format = (
            date_format if fits_format.any() or match_regex(tokens, r"^\d\d?[-/.]\d\d?[-/.]\d").any() else None
        )
    if not (hints.type or date_format) and (
        2 * matches_pattern.sum() <= text_column.is_present.sum() or _are_year_ranges(tokens)
    ):
        return None
    date_tokens = normalized.filter(matches_pattern)
    if date_format is None and len(date_tokens):
        date_format = infer_date_format(date_tokens, text_column.name, hints.day_first)
    last_year = None if str(date_format).startswith("%y") else infer_pivot_year(date_tokens, text_column.name)
    parse_format = replace(parse_format, date_format=date_format, last_year=last_year or parse_format.last_year)
    seconds = parse_dates(tokens, date_format, parse_format.last_year)
    is_parsed = ~np.isnan(seconds)
    if 2 * is_parsed.sum() <= text_column.is_present.sum() and not (hints.type or hints.date_format):
        return None
    # Dates in the opposite order are an error, not NA tokens: they make every date that fits both orders ambiguous.
    if (day_first := is_day_first(date_format)) is not None:
        swapped = parse_dates(pc.if_else(is_parsed, None, tokens), "%m/%d/%Y" if day_first else "%d/%m/%Y", 2068)
        raise_if_unparseable(
            text_column.levels, ~np.isnan(swapped), text_column.name, f"a date like the others ({date_format})"
        )
    if not (
        hints.type
        or hints.date_format
        or text_column.is_mostly_parsed(is_parsed)
        or (is_parsed.sum() > 10 and not hints.strict)
    ):
        return None
    dates = build_date_column(seconds[text_column.levels.codes], column, text_column.name)
    return text_column.mark_unparsed_as_na(is_parsed, replace(dates, parse_format=parse_format), "date")


def _are_year_ranges(tokens: pa.Array) -> bool:
    """Return whether the tokens are year ranges, such as 2010-11, 2011-12 and 2012-13, rather than months."""
    matches = [re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", token) for token in tokens.drop_null()[:_SAMPLE_SIZE].to_pylist()]
    return all(match and (int(match[1]) + 1) % 100 == int(match[2]) for match in matches)


def _infer_numbers(text_column: _TextColumn, parse_format: ParseFormat) -> InferredColumn | None:
    hints, tokens, codes = text_column.hints, text_column.tokens, text_column.levels.codes
    if pc.all(pc.is_in(tokens.drop_null(), pa.array(BOOLEAN_LITERALS))).as_py():
        return (
            None if hints.digits_are_labels and not hints.type else InferredColumn(pc.equal(tokens, "true").take(codes))
        )
    # Brackets such as <30 and >30 are labels, unlike a few measurements beyond an instrument's range.
    are_brackets = 2 * match_regex(tokens, BOUND_PATTERN).sum() >= text_column.is_present.sum()
    if not hints.type and (are_brackets or _are_codes(text_column) or _are_decimal_codes(tokens)):
        return None
    unit = _infer_unit(text_column) if hints.unit is None else hints.unit
    separator, numbers, is_proven = _infer_decimal_separator(text_column, unit)
    is_parsed = ~np.isnan(numbers)
    if not (hints.type or text_column.is_mostly_parsed(is_parsed)):
        return None
    is_unformatted = match_regex(tokens, NUMBER_PATTERN)
    if (
        hints.digits_are_labels
        and not hints.type
        and match_regex(text_column.levels.dictionary.drop_null(), r"^\s*(-?\d+)?\s*$").all()
    ):
        return None
    parse_format = replace(
        parse_format,
        decimal_comma=separator == ",",
        thousands_point=separator == "," and bool(match_regex(tokens.filter(is_parsed), r"\d\.\d").any()),
        formatted=bool((is_parsed & ~is_unformatted).any()) or separator == ",",
        unit="%" if match_regex(tokens.filter(is_parsed), "%").any() else unit,
    )
    values = cast_integer_if_lossless(pa.array(numbers, from_pandas=True))
    if match_regex(tokens.filter(is_parsed), DURATION_PATTERN).all() and is_parsed.any():
        values = pa.array(np.round(numbers * 1e6), from_pandas=True).cast(pa.int64()).cast(pa.duration("us"))
    return text_column.mark_unparsed_as_na(
        is_parsed, InferredColumn(values.take(codes), parse_format, separator if is_proven else None), "number"
    )


def _are_codes(text_column: _TextColumn) -> bool:
    """Return whether the tokens are codes. A few code-like tokens among numbers of varying length are not enough."""
    tokens, token_count = text_column.tokens, np.count_nonzero(text_column.is_present)
    code_count = np.count_nonzero(match_regex(tokens, _CODE_PATTERN))
    alphanumeric_count = np.count_nonzero(
        match_regex(tokens, _ALPHANUMERIC_PATTERN)
        & ~match_regex(tokens, f"{NUMBER_PATTERN}|{_UNIT_SUFFIX_PATTERN}|^[a-z]+ ")
    )
    alphanumeric_count += np.count_nonzero(match_regex(tokens, r"^\d+[a-z]$"))
    if not (code_count or alphanumeric_count):
        return False
    have_equal_length = len(pc.unique(pc.utf8_length(tokens.filter(match_regex(tokens, r"^\d+$"))))) < 2
    are_integers = not match_regex(tokens, r"^[^a-z]*\d[.,]\d").any()
    return bool(
        (have_equal_length and are_integers) or code_count >= token_count / 50 or alphanumeric_count > _MAX_NA_TOKENS
    )


def _are_decimal_codes(texts: Any) -> bool:
    """Return whether the texts are codes such as 007.1 and 038.11. Zero-padded numbers have equally many decimals."""
    if not match_regex(texts.filter(pc.starts_with(texts, "0")), r"^0\d+\.\d+$").any():
        return False
    return len(pc.unique(pc.utf8_length(pc.extract_regex(texts, r"\.(?P<n>\d+)$").drop_null().flatten()[0]))) > 1


def _infer_unit(text_column: _TextColumn) -> str:
    """Return the unit suffix, such as kg, that most tokens share, or an empty string."""
    units = pc.extract_regex(text_column.tokens, _UNIT_SUFFIX_PATTERN).drop_null().field("unit")
    if (
        len(units) <= max(10, 0.8 * np.count_nonzero(text_column.is_present))
        or len(distinct_units := pc.unique(units)) > 1
    ):
        return ""
    return str(distinct_units[0].as_py())


def _infer_decimal_separator(text_column: _TextColumn, unit: str) -> tuple[DecimalSeparator, Floats, bool]:
    """Return the decimal separator, the numbers parsed with it, and whether the column determines it."""
    hints, tokens = text_column.hints, text_column.tokens
    if hints.decimal_separator or not match_regex(tokens, r"\d[.,]|[.,]\d").any():
        fixed_separator = hints.decimal_separator or "."
        return fixed_separator, parse_with_separator(fixed_separator, tokens, unit), False
    point_numbers, comma_numbers = (parse_with_separator(separator, tokens, unit) for separator in DECIMAL_SEPARATORS)
    parses_with_point, parses_with_comma = ~np.isnan(point_numbers), ~np.isnan(comma_numbers)
    if parses_with_point.sum() != parses_with_comma.sum():
        return (
            (".", point_numbers, True)
            if parses_with_point.sum() > parses_with_comma.sum()
            else (",", comma_numbers, True)
        )
    is_ambiguous = (parses_with_point | parses_with_comma) & (point_numbers != comma_numbers)
    separator = "." if match_regex(tokens, r"^[(\-]*[$£]").any() else hints.default_separator
    if separator is None and is_ambiguous.any() and (hints.type or text_column.is_mostly_parsed(parses_with_point)):
        raise AmbiguousFormatError(
            f"Column {format_value(text_column.name)} has {format_value(tokens.filter(is_ambiguous)[0].as_py())}, "
            "where the separator may be a decimal or a thousands separator. Set decimal to '.' or ','."
        )
    return (",", comma_numbers, False) if separator == "," else (".", point_numbers, False)
