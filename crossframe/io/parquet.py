"""Read Parquet files without parsing or type inference, such as those that crossframe wrote."""

from collections.abc import Iterator

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from crossframe.io.paths import get_filesystem
from crossframe.utils.arrays import Ints


def read_parquet_metadata(path: str) -> pa.parquet.FileMetaData:
    with get_filesystem(path).open(path, "rb") as file:
        return pa.parquet.read_metadata(file)


def read_parquet(path: str) -> pa.Table:
    with get_filesystem(path).open(path, "rb") as file:
        return pa.parquet.ParquetFile(file).read()


def iter_row_groups(path: str) -> Iterator[pa.Table]:
    """Yield each row group, or one empty table if the file has none."""
    with get_filesystem(path).open(path, "rb") as file:
        parquet = pa.parquet.ParquetFile(file)
        yield from (
            map(parquet.read_row_group, range(parquet.num_row_groups)) if parquet.num_row_groups else [parquet.read()]
        )


def read_rows(path: str, rows: Ints, columns: list[str] | None = None) -> pd.DataFrame:
    """Read the rows at the ascending indices `rows`, with one batch in memory at a time."""
    batches, start = [], 0
    with get_filesystem(path).open(path, "rb") as file:
        for batch in pa.parquet.ParquetFile(file).iter_batches(columns=columns):
            batches.append(batch.take(rows[(rows >= start) & (rows < start + len(batch))] - start))
            start += len(batch)
    frame: pd.DataFrame = pa.Table.from_batches(batches).to_pandas()
    return frame
