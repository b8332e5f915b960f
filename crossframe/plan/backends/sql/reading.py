"""SQL that parses a plan's inputs from source columns, as `table.inputs` does for a frame."""

import unicodedata
from collections.abc import Iterable
from functools import cache, reduce

from crossframe.parsing.formats import DEFAULT_NA_VALUES
from crossframe.parsing.levels import INNER_WHITESPACE, LIST_SEPARATOR, WHITESPACE, casefold_text
from crossframe.parsing.numbers import BOUND_OFFSET
from crossframe.parsing.time_zones import compute_local_transitions, compute_zone_offsets
from crossframe.plan.backends.sql.dialects import Dialect, format_double
from crossframe.plan.substrings import IGNORED_CHARACTERS, START_ANCHOR
from crossframe.plan.tokens import PUNCTUATION
from crossframe.table.inputs import Input
from crossframe.utils.arrays import Floats

Step = dict[str, str]

_MAX_NESTED_REPLACEMENTS = 12  # SQLite's parser has a small stack.
_FIRST_HANGUL_SYLLABLE = "\uac00"
# Each space becomes two Unicode noncharacters. Adjacent pairs cancel, which leaves one pair per run of spaces.
_COLLAPSE_SPACES_REPLACEMENTS = [(" ", "\ufdd0\ufdd1"), ("\ufdd1\ufdd0", ""), ("\ufdd0\ufdd1", " ")]
_NUMBER_FORMAT_CHARACTERS = " ()<>=\u2264\u2265+-%$£€¥₹₩₽₺\u2212"
_CYCLIC_DATE_PARTS = {"hour": (0, 86_400, 3_600), "weekday": (3 * 86_400, 7 * 86_400, 86_400)}


def build_text_steps(
    dialect: Dialect, input_: Input, input_index: int, letters: set[str], has_numeric_keys: bool
) -> list[Step]:
    """Define input_N and its variants numeric_N, folded_N, words_N and ascii_N. Unread ones are pruned later.

    Databases differ in lowercasing and Unicode composition, so both are explicit for the plan's `letters`.
    """
    x, column = f"input_{input_index}", quote_source_column(dialect, input_.column)
    if input_.is_list:
        column = dialect.join_list.format(x=column, separator=dialect.quote_literal(LIST_SEPARATOR))
    elif input_.is_binary:
        column = dialect.as_hex.format(x=column)
    numeric = f"numeric_{input_index}"
    steps = [{x: dialect.as_text.format(x=column), numeric: dialect.as_numeric_key.format(x=column)}]
    steps.append({f"irregular_{input_index}": dialect.needs_normalization.format(x=x)})
    if has_numeric_keys:
        # A double cannot tell long IDs apart, so a decimal that holds one is matched by its digits.
        is_long = f"ABS({numeric}) > {2**53} AND {dialect.trim_function}({x}, '0') LIKE '%.'"
        steps[-1][x] = (
            f"CASE WHEN {is_long} THEN REPLACE({dialect.trim_function}({x}, '0'), '.', '') "
            f"WHEN {numeric} IS NULL OR LOWER({x}) NOT LIKE '%nan' THEN {x} END"
        )
        steps[-1][numeric] = f"CASE WHEN NOT ({is_long}) THEN {numeric} END"
    folded_column = f"folded_{input_index}"
    if not input_.is_normalized:  # Exact matches use the raw text, so only the casefolded copy is normalized.
        steps[-1][folded_column], x = x, folded_column

    def add_normalization_step(template: str) -> None:
        steps.append({x: f"CASE WHEN irregular_{input_index} THEN {template.replace('{x}', x)} ELSE {x} END"})

    def add_replacement_steps(pairs: list[tuple[str, str]]) -> None:
        for start in range(0, len(pairs), _MAX_NESTED_REPLACEMENTS):
            add_normalization_step(
                _build_replace_chain(dialect, "{x}", pairs[start : start + _MAX_NESTED_REPLACEMENTS])
            )

    case_pairs = [(upper, lower) for upper, lower in _get_casefold_pairs() if lower in letters]
    add_normalization_step(
        f"{dialect.trim_function}({(dialect.normalize_nfc or '{x}')}, {dialect.quote_literal(WHITESPACE)})"
    )
    accented = () if dialect.normalize_nfc else sorted({*letters, *dict(case_pairs)})
    letter_by_decomposition = {
        unicodedata.normalize("NFD", letter): letter for letter in accented if letter < _FIRST_HANGUL_SYLLABLE
    }
    compositions = [
        (decomposition, letter) for decomposition, letter in letter_by_decomposition.items() if len(decomposition) > 1
    ]
    add_replacement_steps([*sorted(compositions, key=lambda pair: -len(pair[0])), ("\u00a0", " ")])
    if input_.is_normalized:
        steps.append(dict.fromkeys((x, folded_column), f"NULLIF({x}, '')"))
        x = folded_column
    add_replacement_steps(
        [*((whitespace, " ") for whitespace in INNER_WHITESPACE), *_COLLAPSE_SPACES_REPLACEMENTS, *case_pairs]
    )
    substring_columns = {
        f"words_{input_index}": f"LOWER({x})",
        f"ascii_{input_index}": dialect.ascii_lower.format(x=f"input_{input_index}"),
    }
    removals = [(character, "") for character in IGNORED_CHARACTERS]
    return [
        *steps,
        {x: f"LOWER({x})"}
        | {
            name: f"'{START_ANCHOR}' || {_build_replace_chain(dialect, text, removals)}"
            for name, text in substring_columns.items()
        },
    ]


def build_punctuation_steps(dialect: Dialect, input_index: int) -> list[Step]:
    """Define unpunctuated_N, which is folded_N with punctuation replaced by spaces."""
    x, pairs = f"unpunctuated_{input_index}", [(character, " ") for character in PUNCTUATION]
    return [
        {
            x: _build_replace_chain(
                dialect, x if start else f"folded_{input_index}", pairs[start : start + _MAX_NESTED_REPLACEMENTS]
            )
        }
        for start in range(0, len(pairs), _MAX_NESTED_REPLACEMENTS)
    ]


def build_number_steps(dialect: Dialect, input_: Input, input_index: int) -> list[Step]:
    """Define input_N, which is null unless the value is finite."""
    x, column = f"input_{input_index}", quote_source_column(dialect, input_.column)
    if input_.type == "date":
        steps = _build_date_steps(dialect, input_, input_index)
    else:
        conversion = ((input_.unit == "s" and dialect.as_duration) or dialect.as_number).format(x=column)
        steps = (
            _build_number_parsing_steps(dialect, input_, input_index, conversion)
            if input_.formatted or input_.na_values
            else [{x: conversion}]
        )
    part = {"month": dialect.month, "day": dialect.day}.get(str(input_.part), "{x}").format(x=x)
    if input_.part in _CYCLIC_DATE_PARTS:
        shift, period, unit = _CYCLIC_DATE_PARTS[input_.part]
        period_seconds = f"((CAST({x} AS BIGINT) + {shift}) % {period} + {period}) % {period}"
        part = f"({period_seconds} - {period_seconds} % {unit}) / {unit}"
    # NaN compares above every number, so this also makes it null.
    return [*steps, {x: f"CASE WHEN ABS({x}) <= 1.7976931348623157e308 THEN CAST({part} AS {dialect.double_type}) END"}]


def _build_date_steps(dialect: Dialect, input_: Input, input_index: int) -> list[Step]:
    """Define input_N as `Input.resolve_times` does: the instant, or for a calendar part the local time.

    An instant whose zone the database does not keep is in the plan's. Offsets are inlined, since SQLite has no time
    zones and other databases' zone data may differ.
    """
    x, has_zone = f"input_{input_index}", f"zoned_{input_index}"
    column = quote_source_column(dialect, input_.column)
    seconds = dialect.as_epoch_seconds.format(x=column)
    if input_.local_time and dialect.own_offset and not input_.is_primary:
        return [{x: f"{seconds} + {dialect.own_offset.format(x=column)}"}]
    if input_.zone is None or (input_.is_primary and not input_.local_time):
        return [{x: seconds}]
    if input_.is_primary:
        shift = f"WHEN {has_zone} THEN 0 ELSE -{_build_step_function(x, *compute_local_transitions(input_.zone))}"
    else:
        shift = f"WHEN {has_zone} THEN {_build_step_function(x, *compute_zone_offsets(input_.zone))} ELSE 0"
    is_instant = dialect.has_zone.format(x=column) if input_.local_time else "1 = 1"
    return [{x: seconds, has_zone: is_instant}, {x: f"{x} + CASE {shift} END"}]


def quote_source_column(dialect: Dialect, name: str) -> str:
    """Return a qualified name, since SQLite treats an unknown unqualified quoted name as a string."""
    return f"source.{dialect.quote_identifier(name)}"


def _build_number_parsing_steps(dialect: Dialect, input_: Input, input_index: int, conversion: str) -> list[Step]:
    """Strip the number formatting seen in training. The database raises an error on any other text."""
    x, text, column = f"input_{input_index}", f"text_{input_index}", quote_source_column(dialect, input_.column)
    is_text, na_values = dialect.is_text_type.format(x=column), [*DEFAULT_NA_VALUES, *input_.na_values]
    trimmed = f"LOWER({dialect.trim_function}({dialect.as_text.format(x=column)}, {dialect.quote_literal(WHITESPACE)}))"
    case_pairs = [
        (upper, lower) for upper, lower in _get_casefold_pairs() if lower in "".join(na_values) and not lower.isascii()
    ]
    units = [(f"{input_.unit}s", ""), (input_.unit, "")] if input_.unit else []
    stripped = _build_replace_chain(dialect, text, [*units, *((character, "") for character in " \u00a0\u202f'")])
    group_separator, decimal_separator = ".," if input_.decimal_comma else ",."
    is_grouped = f"{text} LIKE '%{group_separator}___%'" + (
        f" AND {text} LIKE '%,%'" if decimal_separator == "," and not input_.thousands_point else ""
    )
    ungrouped = f"CASE WHEN {is_grouped} THEN REPLACE({text}, '{group_separator}', '') ELSE {text} END"
    digits = f"REPLACE({ungrouped}, '{decimal_separator}', '.')"
    bound = f"bound_{input_index}"
    is_negative = f"REPLACE({text}, 'e-', '') LIKE '%-%' OR {text} LIKE '%(%' OR {text} LIKE '%\u2212%'"
    return [
        {x: f"CASE WHEN NOT {is_text} THEN {conversion} END", text: f"CASE WHEN {is_text} THEN {trimmed} END"},
        *(
            {text: _build_replace_chain(dialect, text, case_pairs[start : start + _MAX_NESTED_REPLACEMENTS])}
            for start in range(0, len(case_pairs), _MAX_NESTED_REPLACEMENTS)
        ),
        {text: f"CASE WHEN {text} NOT IN ({', '.join(map(dialect.quote_literal, na_values))}) THEN {stripped} END"},
        {
            text: f"{dialect.trim_function}({digits}, {dialect.quote_literal(_NUMBER_FORMAT_CHARACTERS)})",
            f"sign_{input_index}": f"CASE WHEN {is_negative} THEN -1 ELSE 1 END",
            bound: f"CASE WHEN {text} LIKE '_=%' THEN 0 WHEN {text} LIKE '>%' THEN 1 WHEN {text} LIKE '<%' THEN -1 END",
        },
        {x: f"COALESCE({x}, sign_{input_index} * {dialect.parse_number.format(x=text, double=dialect.double_type)})"},
        {x: f"{x} + COALESCE({bound}, 0) * {format_double(BOUND_OFFSET)} * COALESCE(NULLIF(ABS({x}), 0), 1)"},
    ]


def _build_replace_chain(dialect: Dialect, text: str, pairs: Iterable[tuple[str, str]]) -> str:
    return reduce(lambda inner, pair: f"REPLACE({inner}, {', '.join(map(dialect.quote_literal, pair))})", pairs, text)


@cache
def _get_casefold_pairs() -> list[tuple[str, str]]:
    """Return (letter, casefolded letter) for each non-ASCII letter that casefolding changes."""
    cased = (letter for letter in map(chr, range(0x80, 0x1F000)) if letter.lower() != letter or letter == "\u03c2")
    return [(letter, casefold_text(letter)) for letter in cased]


def _build_step_function(x: str, steps: Floats, values: Floats) -> str:
    """Return a binary-search CASE that gives `values[i]`, where i is the number of `steps` at or below x."""
    if not len(steps):
        return format_double(values[0])
    half = len(steps) // 2
    below = _build_step_function(x, steps[:half], values[: half + 1])
    above = _build_step_function(x, steps[half + 1 :], values[half + 1 :])
    return f"CASE WHEN {x} < {format_double(steps[half])} THEN {below} ELSE {above} END"
