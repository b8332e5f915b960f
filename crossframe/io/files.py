"""Read one file as a table."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Sequence
from csv import Error as CsvError
from dataclasses import replace
from pathlib import PurePosixPath
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
from fsspec.compression import compr
from fsspec.utils import infer_compression
from python_calamine import CalamineError

from crossframe.errors import CrossframeError, format_list
from crossframe.io import text_formats
from crossframe.io.paths import get_file_name, get_filesystem, is_local
from crossframe.io.workbooks import read_workbook
from crossframe.options import ReadOptions
from crossframe.parsing.formats import ParseMetadata
from crossframe.table.frame_adapter import PARSE_METADATA_KEY, FrameAdapter, match_column_names, to_pandas
from crossframe.table.text_parsing import ReadSchema, parse_raw_fields, parse_text_columns

PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".feather", ".arrow", ".ipc")
_RAW_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat", ".data"), text_formats.read_csv),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), text_formats.read_json),
}
READABLE_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES, *_RAW_READERS)
# If a directory has files with these suffixes, its other files are treated as metadata.
PARTITION_SUFFIXES = tuple(suffix for suffix in READABLE_SUFFIXES if suffix not in (".json", ".dat", ".data"))
_CORRUPTION_ERRORS = (
    UnicodeError,
    pa.ArrowException,
    CalamineError,
    CsvError,
    EOFError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def get_format_suffix(path: str) -> str:
    """Return the suffix of the file format, ignoring any compression suffix: ".csv" for "a.csv.gz"."""
    file = PurePosixPath(get_file_name(path).lower())
    return (file.with_suffix("") if infer_compression(file.name) else file).suffix


def read_file(
    path: str,
    options: ReadOptions,
    expected: ReadSchema,
    row_groups: Sequence[int] | None = None,
    display_name: str | None = None,
) -> pd.DataFrame:
    """Read a file, parsing the columns of untyped formats. The parse metadata is in the result's `attrs`.

    Error messages name `display_name`, which defaults to `path`.
    """
    display_name = display_name or path
    if not get_filesystem(path).isfile(path):
        raise CrossframeError(f"There is no file {display_name!r}. Check the path.")
    if get_format_suffix(path) not in READABLE_SUFFIXES:
        raise CrossframeError(
            f"Cannot infer the format of {display_name!r}. Name it with one of {format_list(READABLE_SUFFIXES, 20)}."
        )
    try:
        if (table := read_arrow_table(path, row_groups)) is None:
            raw_table = _RAW_READERS[get_format_suffix(path)](_read_decompressed(path, options), options)
            raw = FrameAdapter(raw_table.table, expected.known_columns).override_columns(
                {}, ParseMetadata(warnings=tuple(raw_table.warnings))
            )
            frame = parse_raw_fields(raw, expected, options, raw_table.default_separator)
        else:
            frame = _parse_arrow_table(table, options, expected)
    except (CrossframeError, *_CORRUPTION_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, PermissionError):
            raise  # A disk or network error, which is retryable.
        hint = "" if isinstance(error, CrossframeError) else " Check that it is complete and matches its suffix."
        raise CrossframeError(f"Cannot read {display_name!r}. {str(error).rstrip()}{hint}") from None
    result = to_pandas(pa.table({name: frame.get_local_dates(name) for name in frame.labels}))
    result.attrs = (
        {PARSE_METADATA_KEY: frame.parse_metadata.to_json()} if frame.parse_metadata != ParseMetadata() else {}
    )
    return result


def _open_file(path: str) -> Any:
    return pa.OSFile(path) if is_local(path) else get_filesystem(path).open(path, "rb")


def _read_decompressed(path: str, options: ReadOptions) -> memoryview:
    compression = infer_compression(get_file_name(path).lower())
    max_bytes = int(options.max_gb * 1e9)
    with _open_file(path) as file:
        if compression is None:
            # Reading into an Arrow buffer is five times as fast as reading into bytes.
            return memoryview(file.read_buffer() if is_local(path) else file.read()).cast("B")
        decompressed = (
            _open_single_member(zipfile.ZipFile(file), get_format_suffix(path))
            if compression == "zip"
            else compr[compression](file, mode="r")
        )
        content = io.BytesIO()
        while block := decompressed.read(2**24):
            content.write(block)
            if content.tell() > max_bytes:
                raise CrossframeError(
                    f"It expands past the limit of {options.max_gb:g} GB. Split it into a directory of partitions or "
                    "save it as Parquet, which the flows stream, or raise max_gb."
                )
        return content.getbuffer()


def _open_single_member(archive: zipfile.ZipFile, suffix: str) -> IO[bytes]:
    names = [name for name in archive.namelist() if not (name.endswith("/") or is_hidden(name))] or archive.namelist()
    table_names = [
        name
        for name in names
        if get_format_suffix(name) in (suffix, *PARTITION_SUFFIXES) and "readme" not in name.lower()
    ]
    if len(candidates := names if len(names) < 2 else table_names) != 1:
        raise CrossframeError(
            f"It holds {len(names)} files ({format_list(names)}). Unzip them into a directory, and pass that."
        )
    return archive.open(candidates[0])


def is_hidden(path: str) -> bool:
    """Return whether a component of `path` starts with "." or "_", as temporary and metadata files do."""
    return any(component[:1] in "._" for component in path.split("/"))


def read_arrow_table(
    path: str, row_groups: Sequence[int] | None, names: Sequence[str] | None = None
) -> pa.Table | None:
    """Read a Parquet or Feather file, or only its columns that match `names`. Return None for any other format."""

    def select_columns(available: list[str]) -> list[str]:
        return (
            available
            if names is None
            else [*(name for name in names if name in available), *match_column_names(available, names)]
        )

    if get_format_suffix(path) in _RAW_READERS:
        return None
    with _open_file(path) as file:
        if get_format_suffix(path) in ARROW_SUFFIXES:
            table = pa.feather.read_table(file)
            return table if names is None else table.select(select_columns(table.column_names))
        # Spark timestamps can reach the year 9999, which overflows nanosecond resolution.
        parquet = pa.parquet.ParquetFile(file, coerce_int96_timestamp_unit="us")
        columns = names and select_columns(parquet.schema_arrow.names)
        return parquet.read(columns) if row_groups is None else parquet.read_row_groups(row_groups, columns)


def _parse_arrow_table(table: pa.Table, options: ReadOptions, expected: ReadSchema) -> FrameAdapter:
    metadata = table.schema.metadata or {}
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    frame = FrameAdapter(table, expected.known_columns).override_columns(
        {}, ParseMetadata.from_json(metadata.get(PARSE_METADATA_KEY.encode()))
    )
    if options.decimal or options.date_format or options.missing_words:
        return parse_text_columns(frame, expected, options)
    return parse_text_columns(frame, replace(expected, is_used=expected.types.__contains__))
