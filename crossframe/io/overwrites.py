"""Reject an output that would overwrite a source or become one of its partitions."""

import re
from collections.abc import Iterable
from contextlib import suppress
from glob import has_magic
from pathlib import Path, PurePosixPath

from fsspec.utils import glob_translate

from crossframe.errors import CrossframeError
from crossframe.io import credentials, paths
from crossframe.io.databases import Database, parse_database_url
from crossframe.io.partitions import list_local_files


def check_no_overwrite(out: str, protected_paths: Iterable[str]) -> None:
    """Raise `CrossframeError` if `out` overlaps a protected file, directory, glob, table or query. All are absolute."""
    for path in protected_paths:
        if _is_overlapping(_expand_references(out), _expand_references(path)):
            raise CrossframeError(
                credentials.format_redacted_url(
                    f"The output {out!r} would overwrite or join {path!r}, which holds input data, a config or a plan. "
                    "Write it somewhere else."
                )
            )


def _expand_references(path: str) -> str:
    with suppress(CrossframeError):  # Another plan's variable or Secret block may not be available here.
        return paths.to_absolute(credentials.resolve_secret_references(path))
    return path


def _is_overlapping(out: str, path: str) -> bool:
    if paths.is_database(out):
        return paths.is_database(path) and _is_table_read(parse_database_url(out), path)
    if sqlite_file := re.match(r"sqlite(?:\+\w+)?:///([^#]+)", path, re.IGNORECASE):
        path = sqlite_file[1]
    out, path = paths.normalize_location(out), paths.normalize_location(path)
    if f"{out}/".startswith(f"{path}/") or f"{path}/".startswith(f"{out}/"):
        return True
    written_file = out if PurePosixPath(out).suffix else f"{out}/part-00000.parquet"
    if has_magic(path) and re.match(glob_translate(path), written_file):
        return True
    if not (paths.is_local(out) and paths.is_local(path) and Path(out).exists()):
        return False
    # With links or a case-insensitive file system, one file has several paths.
    return any(file.samefile(out) or file.resolve().is_relative_to(out) for file in list_local_files(path))


def _is_table_read(output: Database, source_path: str) -> bool:
    source = parse_database_url(source_path)
    if _get_database_address(output) != _get_database_address(source):
        return False
    tables = [source.name_parts] if source.table else _list_queried_tables(source)
    # A name with no schema may be in any schema, and SQLite ignores case.
    return any(
        all(left.lower() == right.lower() for left, right in zip(table[::-1], output.name_parts[::-1], strict=False))
        for table in tables
    )


def _get_database_address(database: Database) -> str:
    return re.sub(r"[?&](user|password)=[^&]*", "", paths.normalize_location(database.url))


def _list_queried_tables(source: Database) -> list[list[str]]:
    import sqlglot  # Slow to import, and seldom needed here.

    dialect = "sqlite" if source.url.lower().startswith("sqlite") else "postgres"
    try:
        statement = sqlglot.parse_one(source.query or "", dialect=dialect)
    except sqlglot.errors.SqlglotError:
        return [[word] for word in re.findall(r"\w+", source.query or "")]
    return [[part.name for part in table.parts] for table in statement.find_all(sqlglot.exp.Table) if table.name]
