"""Database-specific operations: connecting, casting columns to Arrow types, and storing table metadata."""

import json
from collections.abc import Iterator
from importlib import import_module
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from crossframe import limits
from crossframe.errors import CrossframeError, format_list
from crossframe.parsing.levels import is_list, is_text

DATABASE_TYPE_KEY = b"crossframe.postgres_type"
_MAX_POSTGRES_ROW_BYTES, _POSTGRES_HEADER_BYTES, _POSTGRES_POINTER_BYTES = 8160, 24, 18
_WIDTH_HINT = "Write Parquet instead, or train with prune or fewer coders."
_METADATA_PREFIX = "Written by crossframe: "


class Driver(Protocol):
    """The operations of one database system.

    `truncate_command` empties a table and keeps its dependent objects. The result of `build_typed_query` starts with
    `sentinel_row_count` rows that are not data.
    """

    truncate_command: str
    sentinel_row_count: int

    def connect(self, url: str, writable: bool) -> Any:
        """Open an ADBC connection, in a transaction."""

    def build_typed_query(self, cursor: Any, query: str) -> tuple[str, dict[str, str]]:
        """Wrap `query` to cast each column to an Arrow type with the same semantics as in a file source.

        Also return the database's type of each column that it can restore on writing.
        """

    def insert_rows(self, cursor: Any, table: list[str], parts: Iterator[pa.Table], should_create: bool) -> None:
        """Insert `parts`. A field's `DATABASE_TYPE_KEY` metadata names the type that it was read from."""

    def check_row_size(self, schema: pa.Schema) -> None:
        """Raise `CrossframeError` if no table can hold such rows."""

    def drop_table(self, cursor: Any, table: list[str]) -> list[str]:
        """Drop `table`, and return the statements that restore its grants, indexes and so on to its replacement.

        Raise `CrossframeError` if an object depends on it that cannot be restored.
        """

    def write_table_metadata(self, cursor: Any, table: list[str], metadata: dict[str, Any]) -> None:
        """Attach `metadata` to `table`, so that dropping the table also removes it."""

    def read_table_metadata(self, cursor: Any, table: list[str]) -> dict[str, Any] | None:
        """Return the metadata of `table`: empty if crossframe did not write it, None if it does not exist."""


def quote_identifier(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


class PostgresDriver:
    truncate_command = "TRUNCATE"
    sentinel_row_count = 0

    def connect(self, url: str, writable: bool) -> Any:
        connection = _import_driver("postgresql").connect(url)
        if not writable:
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        return connection

    def build_typed_query(self, cursor: Any, query: str) -> tuple[str, dict[str, str]]:
        schema = cursor.adbc_execute_schema(query)
        _validate_unique_names(schema.names)
        type_names = {field.name: (field.metadata or {}).get(b"POSTGRESQL:type", b"") for field in schema}
        numeric_columns = [name for name in type_names if type_names[name] == b"numeric"]
        # Casting long integer IDs to float would make distinct values equal.
        aggregates = [
            f"bool_or(abs({quote_identifier(name)}) >= 1e15 AND {quote_identifier(name)} % 1 = 0)"
            for name in numeric_columns
        ]
        has_long_integers = dict(zip(numeric_columns, _fetch_aggregates(cursor, aggregates, query), strict=True))

        def build_cast(field: pa.Field) -> str:
            column, type_name = quote_identifier(field.name), type_names[field.name]
            if type_name == b"interval":
                return f"CAST(EXTRACT(EPOCH FROM {column}) AS float8)"
            if has_long_integers.get(field.name):
                return f"CAST(trim_scale({column}) AS text)"
            if pa.types.is_list(field.type) and not (is_list(field.type) and type_name != b"_numeric"):
                return f"CAST({column} AS text[])"
            if type_name in (b"money", b"numeric"):
                return f"CAST(CAST({column} AS numeric) AS float8)"
            if pa.types.is_date(field.type) or pa.types.is_timestamp(field.type):
                return f"CASE WHEN isfinite({column}) THEN {column} END"
            return f"CAST({column} AS text)" if isinstance(field.type, pa.BaseExtensionType) else column

        casts = {field.name: build_cast(field) for field in schema}
        source_types = {
            field.name: type_name.decode()
            for field, type_name in zip(schema, type_names.values(), strict=True)
            if casts[field.name].startswith("CAST(") or (is_text(field.type) and type_name != b"text")
        }
        columns = [f"{cast} AS {quote_identifier(name)}" for name, cast in casts.items()]
        return _build_select(columns, query), source_types

    def insert_rows(self, cursor: Any, table: list[str], parts: Iterator[pa.Table], should_create: bool) -> None:
        """Arrow has no `uuid` or enum type, so such columns go through a temporary table, and are cast from text."""
        first_part = next(parts)
        parts, casts = chain([first_part], parts), {}
        for field in first_part.schema:
            if type_name := (field.metadata or {}).get(DATABASE_TYPE_KEY, b"").decode():
                cursor.execute("SELECT to_regtype($1) IS NOT NULL", [quote_identifier(type_name)])
                if cursor.fetchall()[0][0]:  # The source's enum may not exist in this database.
                    intermediate = "numeric" if type_name == "money" else "text"
                    casts[field.name] = f"::{intermediate}::{quote_identifier(type_name)}"
        if not casts:
            return _ingest_parts(cursor, table, parts, should_create)
        for index, part in enumerate(parts):
            cursor.adbc_ingest("crossframe_rows", part, "append" if index else "create", temporary=True)
        columns = [
            f"{quote_identifier(name)}{casts.get(name, '')} AS {quote_identifier(name)}"
            for name in first_part.column_names
        ]
        target = quote_identifier(*table)
        command = f"CREATE TABLE {target} AS" if should_create else f"INSERT INTO {target}"
        cursor.execute(f"{command} SELECT {', '.join(columns)} FROM pg_temp.crossframe_rows")
        return None

    def check_row_size(self, schema: pa.Schema) -> None:
        """A row must fit in one page. Values of variable length can leave only a pointer there."""
        row_bytes = sum(
            item.byte_width if pa.types.is_floating(item) else _POSTGRES_POINTER_BYTES for item in schema.types
        )
        limits.check_limit(len(schema), 1600, "columns in a PostgreSQL table", _WIDTH_HINT)
        limits.check_limit(
            row_bytes + _POSTGRES_HEADER_BYTES,
            _MAX_POSTGRES_ROW_BYTES,
            f"bytes in a PostgreSQL row ({len(schema):,} columns; about 1,000 fit, or 1,600 with dtype float32)",
            _WIDTH_HINT,
        )

    def drop_table(self, cursor: Any, table: list[str]) -> list[str]:
        cursor.execute(f"LOCK TABLE {quote_identifier(*table)}")
        cursor.execute(files(__package__).joinpath("postgres_dependents.sql").read_text(), [quote_identifier(*table)])
        dependents = cursor.fetchall()
        if blocking := [description for description, statement in dependents if statement is None]:
            raise CrossframeError(
                f"The output's columns have changed, so the table {quote_identifier(*table)} must be recreated, "
                f"which would remove {format_list(blocking)}. Nothing was written. Drop that first, choose another "
                "out, or retrain with same_columns."
            )
        cursor.execute(f"DROP TABLE {quote_identifier(*table)}")
        return [statement for _, statement in dependents]

    def write_table_metadata(self, cursor: Any, table: list[str], metadata: dict[str, Any]) -> None:
        cursor.execute(f"COMMENT ON TABLE {quote_identifier(*table)} IS {_format_metadata_literal(metadata)}")

    def read_table_metadata(self, cursor: Any, table: list[str]) -> dict[str, Any] | None:
        # An advisory lock serializes concurrent writers of one table.
        cursor.execute("SELECT 1 FROM pg_advisory_xact_lock(hashtext($1))", [quote_identifier(*table)])
        cursor.fetchall()
        cursor.execute(
            "SELECT obj_description(oid, 'pg_class') FROM pg_class WHERE oid = to_regclass($1)",
            [quote_identifier(*table)],
        )
        return next((_parse_metadata(comment or "") for (comment,) in cursor.fetchall()), None)


class SqliteDriver:
    truncate_command = "DELETE FROM"
    sentinel_row_count = 1

    def connect(self, url: str, writable: bool) -> Any:
        file = Path(url.partition(":///")[2]).resolve()
        if not (writable or file.is_file()):
            raise CrossframeError(
                f"There is no file {str(file)!r}. Write sqlite:///relative.db or sqlite:////absolute.db."
            )
        connection = _import_driver("sqlite").connect(f"{file.as_uri()}?mode={'rwc' if writable else 'ro'}")
        with connection.cursor() as cursor:
            cursor.execute("PRAGMA busy_timeout = 30000")
        return connection

    def build_typed_query(self, cursor: Any, query: str) -> tuple[str, dict[str, str]]:
        """Prepend a sentinel row, since SQLite types are per value and the driver infers them from the first rows."""
        cursor.execute(f"{_build_select(['*'], query)} LIMIT 0")
        names = [quote_identifier(column[0]) for column in cursor.description]
        cursor.fetchall()
        rank_expression = "max(instr('integer real text blob', typeof(nullif({}, ''))))"
        max_ranks = _fetch_aggregates(cursor, [rank_expression.format(name) for name in names], query)
        casts = [_SQLITE_TYPES.get(rank, _SQLITE_TYPES[14]) for rank in max_ranks]
        sentinel_row = ", ".join(f"{example} AS {name}" for name, (example, _) in zip(names, casts, strict=True))
        columns = [cast.format(name) for name, (_, cast) in zip(names, casts, strict=True)]
        return f"SELECT {sentinel_row} UNION ALL {_build_select(columns, query)}", {}

    def insert_rows(self, cursor: Any, table: list[str], parts: Iterator[pa.Table], should_create: bool) -> None:
        _ingest_parts(cursor, table, parts, should_create)

    def check_row_size(self, schema: pa.Schema) -> None:
        limits.check_limit(len(schema), 2000, "columns in a SQLite table", _WIDTH_HINT)

    def drop_table(self, cursor: Any, table: list[str]) -> list[str]:
        """Views refer to a table by name, so they survive it. Indexes and triggers do not."""
        cursor.execute(
            "SELECT sql FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE AND type <> 'table' AND sql NOT NULL",
            [table[-1]],
        )
        statements = [statement for (statement,) in cursor.fetchall()]
        cursor.execute(f"DROP TABLE {quote_identifier(*table)}")
        return statements

    def write_table_metadata(self, cursor: Any, table: list[str], metadata: dict[str, Any]) -> None:
        """Store `metadata` in the definition of an empty partial index, since SQLite has no table comments."""
        index = quote_identifier(f"crossframe output {table[-1]}")
        cursor.execute(f"DROP INDEX IF EXISTS {index}")
        literal = _format_metadata_literal(metadata)
        cursor.execute(f"CREATE INDEX {index} ON {quote_identifier(table[-1])} (0 + 0) WHERE '' = {literal}")

    def read_table_metadata(self, cursor: Any, table: list[str]) -> dict[str, Any] | None:
        cursor.execute("SELECT coalesce(sql, '') FROM sqlite_master WHERE tbl_name = ? COLLATE NOCASE", [table[-1]])
        metadata_candidates = [
            _parse_metadata(sql.removesuffix("'").replace("''", "'")) for (sql,) in cursor.fetchall()
        ]
        return max(metadata_candidates, key=len, default=None)


# Maps a type's offset in 'integer real text blob' to a sentinel value and a cast expression.
_SQLITE_TYPES = {
    1: ("0", "nullif({}, '')"),
    9: ("0.5", "nullif({}, '') + 0.0"),
    14: ("''", "CASE typeof({0}) WHEN 'real' THEN quote({0}) WHEN 'blob' THEN hex({0}) ELSE CAST({0} AS TEXT) END"),
}
DRIVERS: dict[str, Driver] = {"postgresql": PostgresDriver(), "postgres": PostgresDriver(), "sqlite": SqliteDriver()}


def _ingest_parts(cursor: Any, table: list[str], parts: Iterator[pa.Table], should_create: bool) -> None:
    for index, part in enumerate(parts):
        mode = "create" if should_create and not index else "append"
        cursor.adbc_ingest(table[-1], part, mode, db_schema_name=table[-2] if len(table) > 1 else None)


def _import_driver(name: str) -> Any:
    try:
        return import_module(f"adbc_driver_{name}.dbapi")
    except ImportError:
        raise CrossframeError(
            f"The driver for {name} is not installed. Install crossframe with its databases extra."
        ) from None


def _build_select(columns: list[str], query: str) -> str:
    return f"SELECT {', '.join(columns)} FROM (\n{query}\n) AS source"


def _fetch_aggregates(cursor: Any, aggregates: list[str], query: str) -> list[Any]:
    if not aggregates:
        return []
    cursor.execute(_build_select([f"{aggregate} AS c{index}" for index, aggregate in enumerate(aggregates)], query))
    return list(cursor.fetchall()[0])


def _validate_unique_names(names: list[str]) -> None:
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise CrossframeError(f"The query gives several columns named {format_list(duplicates)}. Rename them with AS.")


def _format_metadata_literal(metadata: dict[str, Any]) -> str:
    return "'" + _METADATA_PREFIX + json.dumps(metadata).replace("'", "''") + "'"


def _parse_metadata(text: str) -> dict[str, Any]:
    return dict(json.loads(text.partition(_METADATA_PREFIX)[2])) if _METADATA_PREFIX in text else {}
