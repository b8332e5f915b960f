"""Parse a column or a scalar as numbers, including currencies, percentages, units and durations."""

import math
import re
from datetime import time
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import UnparseableValuesError, format_value
from crossframe.parsing.formats import DEFAULT_PARSE_FORMAT, ParseFormat
from crossframe.parsing.levels import (
    as_levels,
    format_level,
    is_number,
    make_parse_error,
    normalize_unicode,
    raise_if_unparseable,
)
from crossframe.utils.arrays import Bools, Floats

DecimalSeparator = Literal[".", ","]
DECIMAL_SEPARATORS: tuple[DecimalSeparator, DecimalSeparator] = (".", ",")
BOOLEAN_LITERALS = ("false", "true")
NUMBER_PATTERN = r"^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)$"
DURATION_PATTERN = (
    r"^(?:(?P<days>\d+) days?,? )?(?P<sign>-?)(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?$"
)
BOUND_PATTERN = "^([<>]=?|[\u2264\u2265]) ?"
# A strict bound moves by this fraction of itself, so that >3 differs from 3.
BOUND_OFFSET = 1e-9

_CURRENCY_CODES = (
    r"usd|eur|gbp|chf|cad|aud|nzd|jpy|cny|inr|sek|nok|dkk|pln|czk|huf|brl|mxn|zar|sgd|hkd|kr\.?|rs\.?|zł|kč"
)
_CURRENCY_SYMBOL = r"[a-z]{0,3}\p{Sc}"
_FORMATTED_NUMBER_PATTERN = (
    rf"^(?P<before>[(+\- ]*(?:{_CURRENCY_SYMBOL}|(?:{_CURRENCY_CODES}) )?[(+\- ]*)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?(?:e[+-]?\d+)?)"
    rf"(?P<scale>k|mm?|bn?)?(?P<after>\)? ?(?:%|{_CURRENCY_SYMBOL}|{_CURRENCY_CODES})?[ )]*-?)$"
)
_CURRENCY_PATTERN = rf"\p{{Sc}}|{_CURRENCY_CODES}"
_SUFFIX_MULTIPLIERS = {"k": 1e3, "m": 1e6, "mm": 1e6, "b": 1e9, "bn": 1e9}
_HOMOGLYPH_REPLACEMENTS = (("\u2212", "-"), ("[\u00a0\u2009\u202f]", " "), ("\u2019", "'"))
_FULL_WIDTH_PATTERN = "^[ -~\uff01-\uff5e]+$"
# The thousands separators that are valid with each decimal separator.
_THOUSANDS_SEPARATORS = {".": "[,' ]", ",": "[.' ]"}


def as_numbers(
    column: pa.ChunkedArray,
    name: str,
    parse_format: ParseFormat = DEFAULT_PARSE_FORMAT,
    decimal_separator: DecimalSeparator | None = None,
) -> Floats:
    """Convert a column to floats, with NaN for missing and infinite values. Durations and times become seconds."""
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("us"), safe=False).cast(pa.int64()).cast(pa.duration("us"))
    if pa.types.is_duration(column.type):
        return np.asarray(column.to_numpy() / np.timedelta64(1, "s"), np.float64)
    if pa.types.is_decimal(column.type) or not is_number(column.type):
        levels = as_levels(column)
        parsed, is_unparseable = parse_numbers(
            levels.dictionary, DEFAULT_PARSE_FORMAT if is_number(column.type) else parse_format, decimal_separator
        )
        raise_if_unparseable(levels, is_unparseable, name, "a number")
        numbers: Floats = parsed[levels.codes]
    else:
        numbers = column.cast(pa.float64(), safe=False).to_numpy()
    is_infinite = np.isinf(numbers)
    return np.where(is_infinite, np.nan, numbers) if is_infinite.any() else numbers


def parse_number_scalar(value: Any, name: str, parse_format: ParseFormat = DEFAULT_PARSE_FORMAT) -> float:
    """Scalar equivalent of `as_numbers`."""
    if isinstance(value, str | time):
        return _parse_number_text(str(value), name, parse_format)
    try:
        value = pd.Timedelta(value) if isinstance(value, np.timedelta64) else value
        number = value.total_seconds() if hasattr(value, "total_seconds") else float(value)
    except TypeError, ValueError, OverflowError:
        if format_level(value) is None:
            return math.nan
        raise make_parse_error(name, format_value(value), "a number") from None
    return number if math.isfinite(number) else math.nan


@lru_cache(maxsize=4096)
def _parse_number_text(text: str, name: str, parse_format: ParseFormat) -> float:
    if re.match(NUMBER_PATTERN, text) and not (parse_format.thousands_point or parse_format.na_values):
        return parse_number_scalar(float(text), name)
    try:
        return float(as_numbers(pa.chunked_array([[text]]), name, parse_format)[0])
    except UnparseableValuesError:
        raise make_parse_error(name, format_value(text), "a number") from None


def parse_numbers(
    texts: pa.Array, parse_format: ParseFormat = DEFAULT_PARSE_FORMAT, decimal_separator: DecimalSeparator | None = None
) -> tuple[Floats, Bools]:
    """Return the parsed numbers, and a mask of the texts that are neither numbers nor NA tokens.

    Without `decimal_separator`, use that of `parse_format`, unless the other separator parses more texts.
    """
    tokens = parse_format.normalize_tokens(texts)
    has_commas = parse_format.decimal_comma and pc.any(pc.match_substring(tokens, ",")).as_py()
    separators: tuple[DecimalSeparator, ...] = DECIMAL_SEPARATORS
    if decimal_separator:
        separators = (decimal_separator,)
    elif parse_format.thousands_point or has_commas:
        separators = DECIMAL_SEPARATORS[::-1]
    is_present = np.asarray(tokens.is_valid())
    attempts = []
    for separator in separators:
        numbers = parse_with_separator(separator, tokens, parse_format.unit)
        is_unparseable = is_present & np.isnan(numbers)
        attempts.append((numbers, is_unparseable))
        if not is_unparseable.any() or not match_regex(tokens, r"\d[.,]\d").any():
            break
    return min(attempts, key=lambda attempt: attempt[1].sum())


def parse_with_separator(decimal_separator: DecimalSeparator, tokens: pa.Array, unit: str = "") -> Floats:
    """Parse normalized tokens as numbers with `decimal_separator`, with NaN where parsing fails."""
    if unit:
        tokens = pc.replace_substring_regex(tokens, rf" ?\Q{unit}\Es?$", "")
    numbers = parse_unformatted_numbers(decimal_separator, tokens)
    if len(unparsed_rows := np.flatnonzero(np.isnan(numbers) & np.asarray(tokens.is_valid()))):
        tokens = tokens.take(unparsed_rows)
        if not pc.all(pc.string_is_ascii(tokens)).as_py():
            for homoglyph, replacement in _HOMOGLYPH_REPLACEMENTS:
                tokens = pc.replace_substring_regex(tokens, homoglyph, replacement)
            tokens = pc.if_else(match_regex(tokens, _FULL_WIDTH_PATTERN), normalize_unicode(tokens, "NFKC"), tokens)
        numbers[unparsed_rows] = _to_floats(pc.index_in(tokens, pa.array(BOOLEAN_LITERALS)))
        numbers[unparsed_rows[match_regex(tokens, rf"^{_CURRENCY_SYMBOL} *- *$")]] = 0  # Zero in accounting format.
        if (is_match := match_regex(tokens, _FORMATTED_NUMBER_PATTERN)).any():
            numbers[unparsed_rows[is_match]] = _parse_formatted_numbers(decimal_separator, tokens.filter(is_match))
        if (is_match := match_regex(tokens, BOUND_PATTERN)).any():
            numbers[unparsed_rows[is_match]] = _parse_bounds(decimal_separator, tokens.filter(is_match))
        if (is_match := match_regex(tokens, DURATION_PATTERN)).any():
            numbers[unparsed_rows[is_match]] = _compute_total_seconds(
                pc.extract_regex(tokens.filter(is_match), DURATION_PATTERN)
            )
    return numbers


def match_regex(tokens: Any, pattern: str) -> Bools:
    return np.asarray(pc.match_substring_regex(tokens, pattern).fill_null(False))


def parse_unformatted_numbers(decimal_separator: DecimalSeparator, tokens: pa.Array) -> Floats:
    if decimal_separator == ",":
        tokens = pc.replace_substring(pc.replace_substring(tokens, ".", "?"), ",", ".")
    return _to_floats(pc.if_else(pc.match_substring_regex(tokens, NUMBER_PATTERN), tokens, None))


def _parse_formatted_numbers(decimal_separator: DecimalSeparator, tokens: pa.Array) -> Floats:
    parts, thousands_separator = (
        pc.extract_regex(tokens, _FORMATTED_NUMBER_PATTERN),
        _THOUSANDS_SEPARATORS[decimal_separator],
    )
    digits, scale = parts.field("digits"), parts.field("scale")
    # The Indian numbering system groups all but the last three digits in pairs.
    grouped_pattern = (
        rf"^([1-9]\d{{0,2}}({thousands_separator}\d{{3}})+"
        rf"|[1-9]\d?({thousands_separator}\d\d)+{thousands_separator}\d{{3}})([{decimal_separator}]\d*)?$"
    )
    numbers = parse_unformatted_numbers(
        decimal_separator,
        pc.if_else(
            match_regex(digits, grouped_pattern), pc.replace_substring_regex(digits, thousands_separator, ""), digits
        ),
    )
    has_open_paren, has_close_paren = match_regex(tokens, r"\("), match_regex(tokens, r"\)")
    numbers[has_open_paren | match_regex(tokens, r"^[^0-9]*-|-$")] *= -1
    is_scaled = match_regex(scale, ".")
    numbers[is_scaled] *= [_SUFFIX_MULTIPLIERS[suffix] for suffix in scale.filter(is_scaled).to_pylist()]
    numbers[(has_open_paren != has_close_paren) | (is_scaled & ~match_regex(tokens, _CURRENCY_PATTERN))] = np.nan
    return numbers


def _parse_bounds(decimal_separator: DecimalSeparator, tokens: pa.Array) -> Floats:
    bounds = parse_with_separator(decimal_separator, pc.replace_substring_regex(tokens, BOUND_PATTERN, ""))
    directions = match_regex(tokens, "^>[^=]").astype(int) - match_regex(tokens, "^<[^=]")
    numbers: Floats = bounds + directions * BOUND_OFFSET * np.where(bounds == 0, 1, np.abs(bounds))
    return numbers


def _compute_total_seconds(parts: pa.StructArray) -> Floats:
    units = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
    seconds = sum(_to_floats(pc.utf8_lpad(parts.field(name), 1, "0")) * unit for name, unit in units.items())
    return np.where(match_regex(parts.field("sign"), "-"), -1.0, 1.0) * seconds


def _to_floats(values: pa.Array) -> Floats:
    return np.array(values.cast(pa.float64()).to_numpy(zero_copy_only=False))
