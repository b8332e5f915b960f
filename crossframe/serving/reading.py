"""Read a whole table, as the flows do."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import reduce
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from crossframe.errors import CrossframeWarning
from crossframe.io.credentials import resolve_url
from crossframe.io.databases import Database
from crossframe.io.files import read_file
from crossframe.io.partitions import Partition
from crossframe.io.paths import AnyPath, get_filesystem, to_absolute
from crossframe.io.sources import FileSource, resolve_source
from crossframe.keywords import add_field_keywords
from crossframe.options import ReadOptions
from crossframe.parsing.formats import ParseMetadata
from crossframe.parsing.levels import is_text
from crossframe.serving.plan import Plan
from crossframe.settings import ColumnSettings
from crossframe.table.frame_adapter import PARSE_METADATA_KEY, FrameAdapter
from crossframe.table.text_parsing import ReadSchema, build_training_schema


@add_field_keywords(ReadOptions)
def read_table(
    path: AnyPath | Database,
    *,
    categorical: Iterable[str] = (),
    types: Mapping[str, str] | None = None,
    plan: Plan | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Read a file or a database as the flows do.

    Parameters
    ----------
    path : str, path or Database
        A CSV or TSV (also compressed), Parquet, Feather, Excel or JSON file, a directory or glob of those, a Delta
        table, an fsspec URL, or a database.
    categorical : iterable of str, optional
        Columns that stay text, whatever they look like.
    types : dict, optional
        By column, its type, as in the setting of that name.
    plan : Plan, optional
        For new data: the plan, whose column names, types and parse formats then apply.
    {fields}

    Returns
    -------
    pandas.DataFrame
        The table, with its numbers and dates converted.

    Warns
    -----
    CrossframeWarning
        If rows such as totals were dropped, or non-numeric tokens were read as missing.

    Raises
    ------
    CrossframeError
        If the file is corrupt or ambiguous. The message names the option that resolves it.

    Examples
    --------
    >>> import crossframe as cf
    >>> cf.read_table("examples/orders.csv").shape
    (2000, 9)
    """
    settings = ColumnSettings().changed(categorical=categorical, types=types or {})
    schema = replace(plan.expected, types=settings.column_types) if plan else build_training_schema(settings)
    location = to_absolute(resolve_url(str(path)))
    read_options = ReadOptions(**options)
    with TemporaryDirectory() as directory:
        if isinstance(source := resolve_source(location), FileSource) and get_filesystem(location).isfile(location):
            frame = read_file(location, read_options, schema)
        else:
            frame = _read_partitions(source.take_snapshot(directory, sys.maxsize).partitions, read_options, schema)
    adapter = FrameAdapter(frame)
    adapter.require_columns(settings.column_types, "named in categorical or types")
    for warning in adapter.parse_metadata.warnings:
        warnings.warn(warning.message, CrossframeWarning, stacklevel=2)
    if adapter.parse_metadata.warnings:
        frame.attrs[PARSE_METADATA_KEY] = replace(adapter.parse_metadata, warnings=()).to_json()
    date_columns = [name for name, input_ in schema.plan_inputs.items() if input_.type == "date"]
    date_columns += (name for name, item in adapter.parse_metadata.parse_formats.items() if item.date_format)
    for name in date_columns:
        if name in frame and is_text(adapter.get_column(name).type):
            with suppress(ValueError):  # No dtype holds several UTC offsets.
                frame[name] = frame[name].map(_parse_timestamp, na_action="ignore")
    return frame


def _parse_timestamp(text: str) -> pd.Timestamp:
    return pd.Timestamp(datetime.fromisoformat(text))


def _read_partitions(partitions: list[Partition], options: ReadOptions, schema: ReadSchema) -> pd.DataFrame:
    """Concatenate the partitions. A column that is text in some is read as text in all."""
    frames = [partition.read(options, schema) for partition in partitions]
    are_text = pd.DataFrame(
        {name: pd.api.types.is_string_dtype(values) for name, values in frame.dropna(axis=1, how="all").items()}
        for frame in frames
    )
    if mixed_names := are_text.columns[are_text.nunique() > 1].tolist():
        text_schema = replace(schema, types={**dict.fromkeys(mixed_names, "text"), **schema.types})
        frames = [partition.read(options, text_schema) for partition in partitions]
    result = pd.concat([frame for frame in frames if len(frame)] or frames, ignore_index=True)
    metadata = reduce(ParseMetadata.merge, (FrameAdapter(frame).parse_metadata for frame in frames))
    metadata = replace(metadata, text_columns=tuple(name for name in metadata.text_columns if name not in mixed_names))
    result.attrs = {} if metadata == ParseMetadata() else {PARSE_METADATA_KEY: metadata.to_json()}
    return result
