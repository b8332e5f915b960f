"""SQL templates for each database. Names and levels enter a query only through the `quote_*` methods."""

import re
from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np
from sqlglot import Dialect as SqlglotDialect
from sqlglot import exp
from sqlglot.generator import Generator

from crossframe.errors import CrossframeError, format_value, suggest_name

# Editors rewrite carriage returns, NUL terminates SQL text, and Spark substitutes ${...} even inside quotes.
_UNSAFE_CHARACTER_PATTERN = re.compile(r"([\0\r]|\$(?=\{))")
_NEEDS_NORMALIZATION_PATTERN = "'[^ -~]|^ | $|  '"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """SQL templates, in which {x} is the operand.

    The `as_*` templates convert a column of any type. `as_text` compares bytewise. `as_epoch_seconds` and `as_duration`
    give seconds. `as_numeric_key` is null except for fractional numbers, instants and intervals, whose text differs
    between databases. `needs_normalization` is false only for printable ASCII with single inner spaces.
    `has_zone` is true for a date that is an instant. `own_offset` gives its UTC offset, where the database keeps one.

    `split` expands {table} to one row per `split_part` of {x}, with a 1-based `split_ordinal`. `join_list` converts a
    list to delimited text.
    """

    sqlglot_name: str
    display_name: str
    as_text: str
    as_number: str
    as_duration: str | None = None
    as_epoch_seconds: str
    as_numeric_key: str
    as_hex: str = "LOWER(HEX({x}))"
    has_zone: str
    own_offset: str | None = None
    month: str
    day: str
    needs_normalization: str
    is_text_type: str
    split: str
    split_part: str = "part"
    split_ordinal: str = "CAST(part_index AS INT)"
    join_list: str = "ARRAY_TO_STRING({x}, {separator})"
    repeat_spaces: str = "REPEAT(' ', {x})"
    row_key: str = "ROW_NUMBER() OVER ()"
    floor: str = "FLOOR({x})"
    parse_number: str = "CAST({x} AS {double})"
    normalize_nfc: str | None = None
    ascii_lower: str = "LOWER({x})"
    double_type: str = "DOUBLE"
    float_type: str = "REAL"
    trim_function: str = "TRIM"
    find_function: str = "INSTR"
    chr_function: str = "CHR"
    least_function: str = "LEAST"
    greatest_function: str = "GREATEST"
    read_parquet: str | None = None
    is_distributed: bool = False
    supports_nul: bool = True
    max_columns: int | None = None

    def quote_identifier(self, name: str) -> str:
        if self.is_distributed and "${" in name:
            raise CrossframeError(
                f"{self.display_name} would substitute the ${{...}} in the name {format_value(name)}. Rename it."
            )
        return self._generator.sql(exp.to_identifier(name, quoted=True))

    def quote_table(self, name: str) -> str:
        return ".".join(map(self.quote_identifier, name.split(".", 2)))

    def quote_literal(self, text: str) -> str:
        segments = [
            f"{self.chr_function}({ord(segment)})" if index % 2 else self._generator.sql(exp.Literal.string(segment))
            for index, segment in enumerate(_UNSAFE_CHARACTER_PATTERN.split(text))
            if segment or not text
        ]
        return segments[0] if len(segments) == 1 else f"({' || '.join(segments)})"

    def clip_value(self, value: str, low: float, high: float) -> str:
        """Clip a non-null `value`. Unlike CASE, LEAST and GREATEST do not repeat the expression."""
        return f"{self.least_function}({self.greatest_function}({value}, {format_double(low)}), {format_double(high)})"

    @cached_property
    def _generator(self) -> Generator:
        return SqlglotDialect.get_or_raise(self.sqlglot_name).generator()


def format_double(value: Any) -> str:
    """Format a literal with an exponent, so that DuckDB and Spark parse a double and not a decimal."""
    text = repr(float(value) if isinstance(value, int | np.generic) else value)
    text = text if "e" in text else f"{text.removesuffix('.0')}e0"
    return f"({text})" if text.startswith("-") else text


_TRANSLATE_TO_LOWER = f"TRANSLATE({{x}}, '{ascii_uppercase}', '{ascii_lowercase}')"

_DUCKDB = Dialect(
    sqlglot_name="duckdb",
    display_name="DuckDB",
    as_text='CAST({x} AS TEXT) COLLATE "C"',
    as_number=(
        "CASE WHEN TYPEOF({x}) IN ('INTERVAL', 'TIME') THEN EPOCH(CAST(CAST({x} AS TEXT) AS INTERVAL)) "
        "ELSE CAST({x} AS DOUBLE) END"
    ),
    as_epoch_seconds="FLOOR(EPOCH({x}))",
    has_zone="TYPEOF({x}) = 'TIMESTAMP WITH TIME ZONE'",
    as_numeric_key=(
        "CASE WHEN TYPEOF({x}) = 'INTERVAL' THEN EPOCH(CAST(CAST({x} AS TEXT) AS INTERVAL)) "
        "WHEN TYPEOF({x}) = 'TIMESTAMP WITH TIME ZONE' THEN EPOCH(CAST({x} AS TIMESTAMPTZ)) "
        "WHEN REGEXP_MATCHES(TYPEOF({x}), '^(DOUBLE|FLOAT|DECIMAL.*,[1-9])') THEN CAST(CAST({x} AS TEXT) AS DOUBLE) END"
    ),
    month="MONTH(MAKE_TIMESTAMP(CAST({x} AS BIGINT) * 1000000))",
    day="DAY(MAKE_TIMESTAMP(CAST({x} AS BIGINT) * 1000000))",
    needs_normalization=f"REGEXP_MATCHES({{x}}, {_NEEDS_NORMALIZATION_PATTERN})",
    is_text_type="REGEXP_MATCHES(TYPEOF({x}), '^(VARCHAR|ENUM)')",
    split="{table}, UNNEST(STRING_SPLIT({x}, {separator})) WITH ORDINALITY AS parts(part, part_index)",
    normalize_nfc="NFC_NORMALIZE({x})",
    ascii_lower=_TRANSLATE_TO_LOWER,
    read_parquet="READ_PARQUET({literal})",
)
# PostgreSQL type-checks the casts of every CASE branch, so each casts through text.
_PG_TEXT, _PG_TYPE = "CAST({x} AS TEXT)", "CAST(PG_TYPEOF({x}) AS TEXT)"
_POSTGRES = Dialect(
    sqlglot_name="postgres",
    display_name="PostgreSQL",
    as_text=(
        f"CASE {_PG_TYPE} WHEN 'bytea' THEN CONVERT_FROM({_PG_TEXT}::BYTEA, 'UTF8') ELSE {_PG_TEXT} END COLLATE \"C\""
    ),
    as_hex="ENCODE({x}, 'hex')",
    has_zone=f"{_PG_TYPE} = 'timestamp with time zone'",
    join_list=(
        "(SELECT STRING_AGG(item, {separator} ORDER BY item_index) FROM "
        "JSONB_ARRAY_ELEMENTS_TEXT(NULLIF(TO_JSONB({x}), 'null')) WITH ORDINALITY AS items(item, item_index))"
    ),
    as_number=(
        f"CASE {_PG_TYPE} WHEN 'real' THEN {_PG_TEXT}::REAL WHEN 'boolean' THEN {_PG_TEXT}::BOOLEAN::INT "
        f"WHEN 'money' THEN {_PG_TEXT}::MONEY::NUMERIC "
        f"WHEN 'interval' THEN EXTRACT(EPOCH FROM {_PG_TEXT}::INTERVAL) "
        f"WHEN 'time without time zone' THEN EXTRACT(EPOCH FROM {_PG_TEXT}::TIME) "
        f"ELSE REPLACE(REPLACE({_PG_TEXT}, 'true', '1'), 'false', '0')::FLOAT8 END"
    ),
    as_epoch_seconds="FLOOR(EXTRACT(EPOCH FROM {x}))::FLOAT8",
    as_numeric_key=(
        f"CASE WHEN {_PG_TYPE} = 'interval' THEN EXTRACT(EPOCH FROM {_PG_TEXT}::INTERVAL) "
        f"WHEN {_PG_TYPE} = 'timestamp with time zone' THEN EXTRACT(EPOCH FROM {_PG_TEXT}::TIMESTAMPTZ) "
        f"WHEN {_PG_TYPE} IN ('real', 'double precision', 'numeric') AND {_PG_TEXT} ~ '[.eN]' "
        f"THEN {_PG_TEXT}::FLOAT8 END"
    ),
    month="EXTRACT(MONTH FROM TO_TIMESTAMP({x}) AT TIME ZONE 'UTC')",
    day="EXTRACT(DAY FROM TO_TIMESTAMP({x}) AT TIME ZONE 'UTC')",
    needs_normalization=f"{{x}} ~ {_NEEDS_NORMALIZATION_PATTERN}",
    is_text_type=f"{_PG_TYPE} ~ 'text|character'",
    split="{table}, UNNEST(STRING_TO_ARRAY({x}, {separator})) WITH ORDINALITY AS parts(part, part_index)",
    normalize_nfc="NORMALIZE({x}, NFC)",
    double_type="FLOAT8",
    trim_function="BTRIM",
    find_function="STRPOS",
    supports_nul=False,
    max_columns=1664,
)
# SQLite casts "$5" to 0 and an invalid date to null. An invalid JSON path is its only way to raise an error.
_SQLITE_RAISE_PARSE_ERROR = "WHEN {x} GLOB '*[0-9]*' THEN JSON_EXTRACT('0', 'Cannot read as a %s: ' || {x})"
_SQLITE_NUMBER = (
    f"CASE WHEN CAST({{x}} AS NUMERIC) = {{x}} THEN CAST({{x}} AS REAL) {_SQLITE_RAISE_PARSE_ERROR % 'number'} END"
)
_SQLITE_HAS_OFFSET = "{x} GLOB '*:*[+-][0-9][0-9]:[0-9][0-9]'"
_SQLITE = Dialect(
    sqlglot_name="sqlite",
    display_name="SQLite",
    as_text="CAST({x} AS TEXT) COLLATE BINARY",
    as_number=_SQLITE_NUMBER,
    as_epoch_seconds=(
        "CASE WHEN JULIANDAY({x}) AND {x} GLOB '*[0-9]*' THEN CAST(STRFTIME('%s', {x}) AS REAL) "
        f"{_SQLITE_RAISE_PARSE_ERROR % 'date'} END"
    ),
    as_numeric_key="CASE WHEN TYPEOF({x}) = 'real' THEN {x} END",
    as_hex="NULLIF(LOWER(HEX({x})), '')",
    has_zone=f"({_SQLITE_HAS_OFFSET} OR {{x}} LIKE '%Z')",
    own_offset=(
        f"CASE WHEN {_SQLITE_HAS_OFFSET} THEN STRFTIME('%s', SUBSTR({{x}}, 1, LENGTH({{x}}) - 6)) "
        "- STRFTIME('%s', {x}) ELSE 0 END"
    ),
    month="STRFTIME('%m', {x}, 'unixepoch')",
    day="STRFTIME('%d', {x}, 'unixepoch')",
    needs_normalization="({x} GLOB '*[^ -~]*' OR ' ' || {x} || ' ' GLOB '*  *')",
    is_text_type="TYPEOF({x}) = 'text'",
    split="{table}, JSON_EACH('[' || REPLACE(JSON_QUOTE({x}), {separator}, '\",\"') || ']') AS parts",
    split_part="parts.value",
    split_ordinal="(parts.key + 1)",
    join_list="(SELECT GROUP_CONCAT(value, {separator}) FROM JSON_EACH({x}))",
    repeat_spaces="PRINTF('%*s', {x}, '')",
    floor="CAST({x} AS INTEGER)",
    parse_number=_SQLITE_NUMBER,
    double_type="REAL",
    chr_function="CHAR",
    least_function="MIN",
    greatest_function="MAX",
    max_columns=2000,
)
_SPARK_DATE = "DATE_FROM_UNIX_DATE(CAST(FLOOR({x} / 86400) AS INT))"
_SPARK = Dialect(
    sqlglot_name="spark",
    display_name="Spark",
    as_text="CAST(CAST(CAST({x} AS STRING) AS BINARY) AS STRING)",
    as_number="CAST({x} AS DOUBLE)",
    as_duration="CAST(CAST({x} AS DECIMAL(38, 6)) AS DOUBLE)",
    as_epoch_seconds=(
        "CAST(FLOOR(CASE TYPEOF({x}) WHEN 'timestamp' THEN UNIX_MICROS(CAST({x} AS TIMESTAMP_LTZ)) ELSE "
        "TIMESTAMPDIFF(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', CAST({x} AS TIMESTAMP_NTZ)) END / 1e6) AS DOUBLE)"
    ),
    as_numeric_key=(
        "CASE WHEN TYPEOF({x}) = 'interval day to second' "
        "THEN CAST(CAST(CAST({x} AS STRING) AS INTERVAL DAY TO SECOND) AS DECIMAL(38, 6)) "
        "WHEN TYPEOF({x}) = 'timestamp' THEN UNIX_MICROS(CAST(CAST({x} AS STRING) AS TIMESTAMP_LTZ)) / 1e6 "
        "WHEN TYPEOF({x}) RLIKE '^(double|float|decimal.*,[1-9])' THEN CAST(CAST({x} AS STRING) AS DOUBLE) END"
    ),
    has_zone="TYPEOF({x}) = 'timestamp'",
    month=f"MONTH({_SPARK_DATE})",
    day=f"DAY({_SPARK_DATE})",
    needs_normalization=f"{{x}} RLIKE {_NEEDS_NORMALIZATION_PATTERN}",
    is_text_type="TYPEOF({x}) RLIKE '^(string|varchar|char)'",
    ascii_lower=_TRANSLATE_TO_LOWER,
    split="{table} LATERAL VIEW POSEXPLODE(SPLIT({x}, '[' || {separator} || ']')) parts AS part_index, part",
    split_ordinal="(part_index + 1)",
    join_list="ARRAY_JOIN(CAST({x} AS ARRAY<STRING>), {separator})",
    row_key="MD5({x})",
    float_type="FLOAT",
    trim_function="BTRIM",
    read_parquet="parquet.{name}",
    is_distributed=True,
)
_DIALECTS = {"duckdb": _DUCKDB, "postgres": _POSTGRES, "postgresql": _POSTGRES, "sqlite": _SQLITE, "spark": _SPARK}


def get_dialect(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise CrossframeError(f"Unknown SQL dialect {format_value(name)}. {suggest_name(name, _DIALECTS)}")
    return _DIALECTS[name]
