"""Generate a plan's query, and write its lookup tables to a file or a database."""

from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet

from crossframe.errors import CrossframeError, format_value
from crossframe.io import credentials, paths
from crossframe.io.databases import parse_database_url, write_to_table
from crossframe.plan.backends.sql.dialects import get_dialect
from crossframe.plan.backends.sql.query import OutputCompiler, QueryBuilder
from crossframe.plan.spec import PlanSpec


def export_sql(
    plan: PlanSpec,
    table: str,
    dialect_name: str,
    lookups: str | None,
    lookups_name: str | None,
    compile_output: OutputCompiler | None = None,
) -> str:
    dialect = get_dialect(dialect_name)
    builder = QueryBuilder(plan, dialect, compile_output)
    if lookups is None:
        if lookups_name:
            raise CrossframeError("lookups_name requires lookups. Set lookups to a .parquet file or a database table.")
        return builder.to_sql(table, None)
    destination = paths.to_absolute(credentials.resolve_url(lookups))
    source = lookups_name and dialect.quote_table(lookups_name)
    if paths.is_database(destination):
        database = parse_database_url(destination)
        sql = builder.to_sql(table, source or ".".join(map(dialect.quote_identifier, database.name_parts)))
        write_to_table([builder.lookups.combined_table], database, {"lookups": True})
        return sql
    if not destination.lower().endswith(".parquet"):
        raise CrossframeError(
            f"lookups must be a .parquet file or a database's table, not {format_value(destination)}."
        )
    if not source and dialect.read_parquet and not credentials.has_references(destination):
        source = dialect.read_parquet.format(
            literal=dialect.quote_literal(destination), name=dialect.quote_identifier(destination)
        )
    sql = builder.to_sql(
        table, source or dialect.quote_identifier(PurePosixPath(paths.get_file_name(destination)).stem)
    )
    with paths.write_atomically(destination) as file:
        pa.parquet.write_table(builder.lookups.combined_table, file)
    return sql
