"""The lookup tables that a query joins, either inline or as partitions of one external table."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.io import checksums
from crossframe.parsing.levels import casefold_text, format_level
from crossframe.plan.backends.sql.dialects import Dialect, format_double
from crossframe.plan.bases import LevelBasis
from crossframe.utils.arrays import Floats

_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?[+-]\d\d:\d\d")
_INTERVAL_PATTERN = re.compile(r"(-?\d+ days?,? \+?\d+|\d\d?):\d\d:\d\d(\.\d+)?")


@dataclass(frozen=True)
class _LookupTable:
    """`values` has shape [key, column]. `keys` are either all strings or all numbers."""

    keys: list[Any]
    values: Floats

    @property
    def key_column(self) -> str:
        return "level" if isinstance(self.keys[0], str) else "number"

    @property
    def value_columns(self) -> list[str]:
        return [f"v{index}" for index in range(self.values.shape[1])]


@dataclass
class LookupTables:
    dialect: Dialect
    tables: dict[str, _LookupTable] = field(default_factory=dict)

    def add(self, bucket_by_key: Mapping[Any, int], value_columns: list[Floats]) -> str | None:
        """Register a table with the columns lookup_key, v0, v1, ... Return its name, or None if it would be empty."""
        if not self.dialect.supports_nul:
            bucket_by_key = {
                key: bucket for key, bucket in bucket_by_key.items() if not (isinstance(key, str) and "\0" in key)
            }
        if not bucket_by_key:
            return None
        name = f"lookup{len(self.tables)}"
        self.tables[name] = _LookupTable(
            list(bucket_by_key), np.column_stack(value_columns).astype(np.float64)[list(bucket_by_key.values())]
        )
        return name

    def build_inline_ctes(self) -> dict[str, str]:
        def format_rows(lookup: _LookupTable) -> str:
            keys = map(self.dialect.quote_literal if lookup.key_column == "level" else format_double, lookup.keys)
            values = (", ".join(map(format_double, row)) for row in lookup.values.tolist())
            return "VALUES " + ",\n".join(map("({}, {})".format, keys, values, strict=False))

        return {
            f"{name}(lookup_key, {', '.join(lookup.value_columns)})": format_rows(lookup)
            for name, lookup in self.tables.items()
        }

    def build_external_ctes(self, source: str) -> dict[str, str]:
        from_clause = f"FROM {source} WHERE {self.combined_table.column_names[0]} ="
        return {
            name: f"SELECT {lookup.key_column} AS lookup_key, {', '.join(lookup.value_columns)} {from_clause} {index}"
            for index, (name, lookup) in enumerate(self.tables.items())
        }

    @cached_property
    def combined_table(self) -> pa.Table:
        """All tables in one. The first column's name has a digest, so a query fails on another plan's table."""
        key_schema = pa.schema({"part": pa.int64(), "level": pa.string(), "number": pa.float64()})
        tables, digest = [key_schema.empty_table()], checksums.create_hasher()
        for index, lookup in enumerate(self.tables.values()):
            columns = {
                "part": np.full(len(lookup.keys), index),
                lookup.key_column: pa.array(lookup.keys, key_schema.field(lookup.key_column).type),
            }
            tables.append(pa.table(columns | dict(zip(lookup.value_columns, lookup.values.T, strict=True))))
            digest.update(repr(lookup.keys).encode() + lookup.values.tobytes())
        table = pa.concat_tables(tables, promote_options="default")
        return table.rename_columns({"part": f"part_of_plan_{digest.hexdigest()[:12]}"})


def build_level_keys(basis: LevelBasis) -> tuple[dict[float, int], dict[str, int], dict[str, int]]:
    """Return the buckets of text levels by numeric key, by exact text (if casefolding is ambiguous) and casefolded."""
    by_casefolded = {text: bucket for text, bucket in basis.bucket_by_casefolded.items() if bucket < basis.size - 1}
    by_text = {text: bucket for text, bucket in basis.bucket_by_value.items() if text is not None}
    by_exact_text = {text: bucket for text, bucket in by_text.items() if casefold_text(text) not in by_casefolded}
    numeric_keys = ((_parse_numeric_key(text), bucket) for text, bucket in by_text.items() if text[-1:].isdigit())
    return (
        {numeric_key: bucket for numeric_key, bucket in numeric_keys if math.isfinite(numeric_key)},
        by_exact_text,
        by_casefolded,
    )


def _parse_numeric_key(text: str) -> float:
    """Return the number, epoch seconds or interval seconds that the level `text` represents, or NaN."""
    if _TIMESTAMP_PATTERN.fullmatch(text):
        return pd.Timestamp(text).timestamp()
    if _INTERVAL_PATTERN.fullmatch(text):
        return pd.Timedelta(text).total_seconds()
    is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?(e-[0-9]+)?", text) and format_level(float(text)) == text
    return float(text) if is_number else math.nan
