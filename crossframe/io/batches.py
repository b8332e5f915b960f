"""Regroup a stream of Arrow record batches into tables of bounded size."""

from collections.abc import Iterator

import pyarrow as pa

_MAX_GROUP_VALUES = 5_000_000


def group_batches(reader: pa.RecordBatchReader, max_rows: int | None, skip_rows: int = 0) -> Iterator[pa.Table]:
    """Yield at least one table, each of at most `max_rows` rows. Skip `skip_rows` rows of the first batch."""
    schema = pa.schema(field.remove_metadata() for field in reader.schema)
    row_count = min(max_rows or _MAX_GROUP_VALUES, _MAX_GROUP_VALUES // len(schema))
    buffered = schema.empty_table()
    for batch in reader:
        buffered = pa.concat_tables([buffered, pa.table(batch.columns, schema=schema)[skip_rows:]])
        skip_rows = 0
        while len(buffered) > row_count:
            yield buffered[:row_count]
            buffered = buffered[row_count:]
    yield buffered
