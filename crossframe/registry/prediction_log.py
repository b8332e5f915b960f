"""A version's log of batch predictions, by key. It lies in the version's directory, and is deleted with it."""

from datetime import datetime

import pandas as pd
import pyarrow as pa

from crossframe.io import paths
from crossframe.io.parquet import read_parquet
from crossframe.io.write import write_table
from crossframe.table.frame_adapter import to_pandas
from crossframe.utils.arrays import Floats, Hashes

KEY_HASH_COLUMN = "_key_hash"
TIME_COLUMN = "_predicted_at"
RATE_COLUMN_PREFIX = "_rate_"


def write_prediction_log(
    version_directory: str, batch_name: str, output: pa.Table, key_hashes: Hashes, rates: Floats, time: datetime
) -> None:
    """Log a batch's `output` with its `rates` [target, row]. A repeat of `batch_name` replaces its file."""
    columns = {KEY_HASH_COLUMN: key_hashes, TIME_COLUMN: pa.repeat(time, len(output))}
    columns |= {f"{RATE_COLUMN_PREFIX}{index}": target_rates for index, target_rates in enumerate(rates)}
    table = pa.table(dict(zip(output.column_names, output.columns, strict=True)) | columns)
    write_table([table], f"{version_directory}/predictions/{batch_name}.parquet")


def list_prediction_logs(version_directory: str) -> list[str]:
    directory = f"{version_directory}/predictions"
    return [f"{directory}/{name}" for name in paths.list_directory(directory) if name.endswith(".parquet")]


def read_logged_rates(version_directory: str) -> pd.DataFrame:
    """Return the latest rates for each key hash, which is the index, with a column for each target."""
    tables = map(read_parquet, list_prediction_logs(version_directory))
    prefixes = KEY_HASH_COLUMN, TIME_COLUMN, RATE_COLUMN_PREFIX
    log = pd.concat(
        to_pandas(table.select([name for name in table.column_names if name.startswith(prefixes)])) for table in tables
    )
    latest = log.sort_values(TIME_COLUMN, kind="stable").drop_duplicates(KEY_HASH_COLUMN, keep="last")
    return latest.drop(columns=TIME_COLUMN).set_index(KEY_HASH_COLUMN)
