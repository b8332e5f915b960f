"""Read tables and queries from a database, and write tables to it, through ADBC."""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from crossframe.errors import CrossframeError, DatabaseUnavailableError, format_value
from crossframe.io import checksums, credentials, paths
from crossframe.io.batches import group_batches
from crossframe.io.drivers import DATABASE_TYPE_KEY, DRIVERS, Driver, quote_identifier
from crossframe.table.frame_adapter import normalize_arrow_type

_QUERY_PATTERN = re.compile(r"\s*(\(|--|/\*|(select|with|values|table)\s)", re.IGNORECASE)
_NAME_PART_PATTERN = re.compile(r'"((?:[^"]|"")+)"|([^.]+)')
# SQLSTATE classes: connection exception, transaction rollback, insufficient resources, server shutdown.
_RETRYABLE_SQLSTATES = ("08", "40", "53", "57P")


@dataclass(frozen=True, repr=False)
class Database:
    """A table or a query in PostgreSQL or SQLite, usable as any data source, or a table to write to.

    The strings `URL#TABLE` and `URL#QUERY` are equivalent.

    Parameters
    ----------
    url : str
        `postgresql://user:password@host/name`, or `sqlite:///file.db`. Write `${VARIABLE}` for the password, or for
        the entire URL.
    table : str, optional
        The case-sensitive name of a table or view, optionally qualified as `schema.table`.
    query : str, optional
        A SELECT statement, as an alternative to `table`.

    Examples
    --------
    >>> import crossframe as cf
    >>> cf.Database("postgresql://reader:secret@warehouse/shop", table="orders")
    Database('postgresql://reader:***@warehouse/shop#orders')
    """

    url: str
    table: str | None = None
    query: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "url", credentials.replace_secrets_with_references(self.url))
        if not paths.is_database(f"{self.url}#"):
            raise CrossframeError(
                f"{self._redacted_url} is not a database URL. Start it with postgresql:// or sqlite:///."
            )
        if bool(self.table) == bool(self.query):
            raise CrossframeError(
                f"Give one table or one query for {self._redacted_url}, as URL#TABLE or URL#SELECT ..."
            )

    def __str__(self) -> str:
        return f"{self.url}#{self.table or self.query}"

    def __repr__(self) -> str:
        return f"Database({credentials.format_redacted_url(str(self))!r})"

    @property
    def name_parts(self) -> list[str]:
        """The unquoted parts of `table`: `[schema, name]` or `[name]`."""
        return [
            unquoted or quoted.replace('""', '"') for quoted, unquoted in _NAME_PART_PATTERN.findall(self.table or "")
        ]

    @property
    def _redacted_url(self) -> str:
        return format_value(credentials.format_redacted_url(self.url))


def parse_database_url(text: str) -> Database:
    url, _, fragment = credentials.replace_secrets_with_references(text).partition("#")
    return Database(url, query=fragment) if _QUERY_PATTERN.match(fragment) else Database(url, table=fragment)


def read_row_groups(database: Database, max_rows: int | None) -> Generator[pa.Table]:
    """Stream the rows as tables of bounded size. Yield one empty table if there are no rows."""
    query = (database.query or f"SELECT * FROM {quote_identifier(*database.name_parts)}").rstrip("; \t\r\n")
    with _open_cursor(database, writable=False) as (driver, cursor):
        typed_query, source_types = driver.build_typed_query(cursor, query)
        cursor.execute(typed_query)
        for rows in group_batches(cursor.fetch_record_batch(), max_rows, driver.sentinel_row_count):
            fields = (_set_database_type(field, source_types.get(field.name)) for field in rows.schema)
            yield pa.table(rows.columns, schema=pa.schema(fields))


def _set_database_type(field: pa.Field, type_name: str | None) -> pa.Field:
    return field.with_metadata({DATABASE_TYPE_KEY: type_name}) if type_name else field.remove_metadata()


def check_output_table(database: Database, schema: pa.Schema) -> None:
    """Raise `CrossframeError` early if `write_to_table` would reject `database` as an output of rows like `schema`."""
    with _open_cursor(database, writable=True) as (driver, cursor):
        driver.check_row_size(schema)
        _read_output_metadata(database, driver, cursor)


def write_to_table(parts: Iterable[pa.Table], database: Database, origin: dict[str, Any]) -> None:
    """Write `parts` in one transaction. Truncate an earlier output with the same schema, else recreate it."""
    tables = map(_cast_to_database_types, parts)
    first_table = next(tables)
    schema_digest = checksums.compute_digest(first_table.schema.to_string(show_schema_metadata=False).encode())
    with _open_cursor(database, writable=True) as (driver, cursor):
        name = database.name_parts
        driver.check_row_size(first_table.schema)
        metadata = _read_output_metadata(database, driver, cursor)
        has_same_schema = metadata is not None and metadata["columns"] == schema_digest
        restore_statements = []
        if has_same_schema:
            cursor.execute(f"{driver.truncate_command} {quote_identifier(*name)}")
        elif metadata is not None:
            restore_statements = driver.drop_table(cursor, name)
        driver.insert_rows(cursor, name, chain([first_table], tables), should_create=not has_same_schema)
        for statement in restore_statements:
            _restore_dependent(cursor, statement, database)
        driver.write_table_metadata(cursor, name, origin | {"columns": schema_digest})
        cursor.execute(f"ANALYZE {quote_identifier(*name)}")
        cursor.connection.commit()


def _restore_dependent(cursor: Any, statement: str, database: Database) -> None:
    try:
        cursor.execute(statement)
    except (cursor.connection.ProgrammingError, cursor.connection.IntegrityError) as error:
        raise CrossframeError(
            f"The output's columns have changed, so the table {format_value(database.table)} must be recreated, but "
            f"{statement[:300]!r} fails on the new table: {_format_driver_error(error)}. Nothing was written. "
            "Drop that object, or choose another out."
        ) from None


def _format_driver_error(error: Exception) -> str:
    return credentials.redact_secrets(" ".join(str(error).split("Query was:")[0].split())).rstrip(".")[:600]


def _read_output_metadata(database: Database, driver: Driver, cursor: Any) -> dict[str, Any] | None:
    """Return the output table's metadata, or None if it does not exist. Raise if crossframe did not write it."""
    if database.table is None:
        raise CrossframeError(f"The output {database!r} is a query. Name a table to write to.")
    if (metadata := driver.read_table_metadata(cursor, database.name_parts)) == {}:
        raise CrossframeError(
            f"The table {format_value(database.table)} exists and is not an earlier output, so it will not be "
            "replaced. Choose another out."
        )
    return metadata


def _cast_to_database_types(table: pa.Table) -> pa.Table:
    def get_database_type(data_type: pa.DataType) -> pa.DataType:
        data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
        if pa.types.is_timestamp(data_type):
            return pa.timestamp("us", data_type.tz)
        return pa.string() if pa.types.is_null(data_type) or pa.types.is_string_view(data_type) else data_type

    for index, field in enumerate(table.schema):
        if isinstance(field.type, pa.UuidType):
            texts = normalize_arrow_type(table.column(index))
            table = table.set_column(index, _set_database_type(field.with_type(texts.type), "uuid"), texts)
    fields = (field.with_type(get_database_type(field.type)).with_nullable(True) for field in table.schema)
    return table.cast(pa.schema(fields), safe=False)


@contextmanager
def _open_cursor(database: Database, writable: bool) -> Iterator[tuple[Driver, Any]]:
    """Yield a driver and a cursor. Roll back uncommitted changes, and redact credentials from driver errors."""
    url = credentials.resolve_secret_references(database.url)
    scheme, _, location = url.partition("://")
    scheme = scheme.lower().partition("+")[0]  # SQLAlchemy URLs have a "+driver" suffix.
    if scheme not in DRIVERS:
        raise CrossframeError(
            f"{database.url} does not resolve to a database URL. Start it with postgresql:// or sqlite:///."
        )
    connection = cursor = None
    try:
        connection = DRIVERS[scheme].connect(f"{scheme}://{location}", writable)
        cursor = connection.cursor()
        yield DRIVERS[scheme], cursor
    except Exception as error:
        if not (type(error).__module__.startswith(("adbc", "pyarrow")) or str(error).startswith("[libpq]")):
            raise
        sqlstate = getattr(error, "sqlstate", None)
        is_retryable = (
            sqlstate.startswith(_RETRYABLE_SQLSTATES) if sqlstate else scheme != "sqlite" or "locked" in str(error)
        )
        hint = "Nothing was written." if writable else "Check the address, and the table or query."
        message = f"Cannot {'write to' if writable else 'read'} {database!r}: {_format_driver_error(error)}. {hint}"
        raise (DatabaseUnavailableError if is_retryable else CrossframeError)(message) from None
    finally:
        for resource in filter(None, (cursor, connection)):
            with suppress(Exception):  # Closing a lost connection fails, and would mask the original error.
                resource.close()
