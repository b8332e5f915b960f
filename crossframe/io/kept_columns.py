"""Copy columns to an output with the types that they have in their source."""

from collections.abc import Sequence

import pyarrow as pa

from crossframe.io.files import read_arrow_table
from crossframe.io.partitions import Partition
from crossframe.parsing.levels import is_text
from crossframe.table.frame_adapter import FrameAdapter, match_column_names


def read_kept_columns(partition: Partition, frame: FrameAdapter, names: Sequence[str]) -> pa.Table:
    """Return the columns `names` of `frame`, which was read from `partition`.

    pandas keeps no decimal's precision, null among floats or database type, so a typed file's columns are read again.
    """
    parsed = FrameAdapter(frame.table[list(names)]).to_arrow()
    source = read_arrow_table(partition.path, partition.row_groups, names) if names else None
    if source is None:
        return parsed
    source = source if frame.source_mask is None else source.filter(frame.source_mask)
    source = source.rename_columns(match_column_names(source.column_names, names))
    for field, column in zip(source.schema, source.columns, strict=True):
        is_parsed_text = (
            is_text(field.type) and column.null_count < len(column) and not is_text(parsed[field.name].type)
        )
        if field.metadata or not is_parsed_text:
            parsed = parsed.set_column(parsed.column_names.index(field.name), field, column)
    return parsed


def join_tables(left: pa.Table, right: pa.Table) -> pa.Table:
    """Return the columns of both tables, with their fields' metadata."""
    return pa.table([*left.columns, *right.columns], schema=pa.schema([*left.schema, *right.schema]))
