"""Write a table atomically, with metadata that identifies the plan that produced it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from crossframe.errors import CrossframeError, format_list
from crossframe.io.arrow import save_arrow
from crossframe.io.databases import check_output_table, parse_database_url, write_to_table
from crossframe.io.files import ARROW_SUFFIXES, PARQUET_SUFFIXES
from crossframe.io.parquet import iter_row_groups, read_parquet_metadata
from crossframe.io.paths import is_database, write_atomically, write_bytes
from crossframe.parsing.levels import is_text
from crossframe.parsing.numbers import NUMBER_PATTERN
from crossframe.table.frame_adapter import PARSE_METADATA_KEY, FrameAdapter
from crossframe.utils.parallel import prefetch_items

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
WRITABLE_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *_DELIMITERS)


def check_writable(path: str, column_types: Sequence[str] = ()) -> None:
    """`column_types` are the names of the output's Arrow types, as far as they are known."""
    if is_database(path):
        check_output_table(parse_database_url(path), pa.schema([("", name) for name in column_types]))
    elif not path.lower().endswith(WRITABLE_SUFFIXES):
        raise CrossframeError(
            f"Cannot infer which format to write {path!r} in. End it with {format_list(WRITABLE_SUFFIXES, 9)}."
        )


def to_arrow(table: Any) -> pa.Table:
    return FrameAdapter(table).to_arrow()


def _to_typed_arrow(table: Any) -> pa.Table:
    """Like `to_arrow`, but an Arrow table keeps its UUIDs and its fields' metadata."""
    result = to_arrow(table)
    for index, field in enumerate(table.schema if isinstance(table, pa.Table) else ()):
        if field.metadata or isinstance(field.type, pa.UuidType):
            result = result.set_column(index, field, table.column(index))
    return result


def save_frame(table: Any, directory: str) -> str:
    """Save an in-memory table and its parse metadata as an Arrow file in `directory`, and return the path."""
    frame = FrameAdapter(table)
    arrow_table = to_arrow(frame.table).replace_schema_metadata({PARSE_METADATA_KEY: frame.parse_metadata.to_json()})
    save_arrow(arrow_table, path := f"{directory}/table.arrow")
    return path


def write_table(parts: Iterable[pd.DataFrame | pa.Table], path: str, origin: dict[str, Any] | None = None) -> None:
    """Write `parts` to one file. Store `origin` in its metadata, or for CSV and TSV in FILE.origin.json."""
    check_writable(path)
    suffix = "." + path.lower().rsplit(".", 1)[1]
    is_delimited = suffix in _DELIMITERS
    writer = None
    tables: Iterator[pa.Table] = (
        map(_escape_formulas, map(to_arrow, parts)) if is_delimited else map(_to_typed_arrow, parts)
    )
    tables = _accumulate_dictionaries(tables) if suffix in ARROW_SUFFIXES else tables
    with write_atomically(path) as file, ExitStack() as stack:
        # Arrow's writer is single-threaded, so compute the next part concurrently.
        for table in prefetch_items(tables):
            if writer is None:
                schema = table.schema.with_metadata({"crossframe": json.dumps(origin)}) if origin else table.schema
                writer = stack.enter_context(_open_writer(file, suffix, schema))
            writer.write_table(table if table.schema == schema else table.cast(schema))
    if is_delimited and origin:
        write_bytes(f"{path}.origin.json", json.dumps(origin).encode())


def concat_parquet_files(paths: list[str], path: str, origin: dict[str, Any]) -> None:
    """Concatenate Parquet files into a file or database table, promoting column types that differ."""
    schema = _unify_schemas([read_parquet_metadata(part).schema.to_arrow_schema() for part in paths])
    parts = (part.cast(schema) for file in paths for part in iter_row_groups(file))
    if is_database(path):
        write_to_table(parts, parse_database_url(path), origin)
    else:
        write_table(parts, path, origin)


def unify_parquet_files(paths: list[str], origin: dict[str, Any] | None = None) -> list[str]:
    """Give Parquet files one schema, so that they can be read as one table. Return those that were rewritten."""
    schemas = [read_parquet_metadata(path).schema.to_arrow_schema() for path in paths]
    schema = _unify_schemas(schemas)
    differing_paths = [path for path, own_schema in zip(paths, schemas, strict=True) if own_schema != schema]
    for path in differing_paths:
        write_table((part.cast(schema) for part in iter_row_groups(path)), path, origin)
    return differing_paths


def _unify_schemas(schemas: list[pa.Schema]) -> pa.Schema:
    def unify_field(name: str) -> pa.Field:
        try:
            return pa.unify_schemas(
                [pa.schema([schema.field(name)]) for schema in schemas], promote_options="permissive"
            )[0]
        except pa.ArrowTypeError:
            return pa.field(name, pa.large_string())

    if all(schema == schemas[0] for schema in schemas):
        return schemas[0].remove_metadata()
    return pa.schema(map(unify_field, schemas[0].names))


def _accumulate_dictionaries(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Make each table's dictionaries extend the previous table's, since Feather allows only dictionary deltas."""
    last_values: dict[str, pa.Array] = {}

    def extend_dictionary(name: str, column: pa.ChunkedArray) -> Any:
        if not pa.types.is_dictionary(column.type):
            return column
        previous = last_values.get(name, pa.array([], column.type))
        combined = pa.chunked_array([previous, *column.cast(previous.type).chunks])
        unified = combined.unify_dictionaries().combine_chunks()
        last_values[name] = unified[-1:]
        return unified[len(unified) - len(column) :]

    for table in tables:
        yield pa.table(
            list(map(extend_dictionary, table.column_names, table.columns, strict=False)), table.column_names
        )


def _open_writer(file: Path, suffix: str, schema: pa.Schema) -> Any:
    if suffix in _DELIMITERS:
        options = pa.csv.WriteOptions(delimiter=_DELIMITERS[suffix], batch_size=8192)
        return pa.csv.CSVWriter(str(file), schema, write_options=options)
    if suffix in ARROW_SUFFIXES:
        return pa.ipc.new_file(str(file), schema, options=pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True))
    # A small limit makes high-cardinality columns fall back to plain encoding early.
    return pa.parquet.ParquetWriter(file, schema, write_statistics=False, dictionary_pagesize_limit=2**17)


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""

    def escape_column(column: Any) -> Any:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not is_text(column.type):
            return column
        is_number = pc.match_substring_regex(column, NUMBER_PATTERN, ignore_case=True)
        return pc.if_else(is_number, column, pc.replace_substring_regex(column, r"^([=+\-@\t\r])", r"'\1"))

    if nested_columns := [field.name for field in table.schema if pa.types.is_nested(field.type)]:
        raise CrossframeError(
            f"Column {format_list(nested_columns)} holds nested values, which CSV cannot. Write Parquet."
        )
    names = escape_column(pa.array(table.column_names, pa.string())).to_pylist()
    return pa.table(list(map(escape_column, table.columns)), names)
