"""Turn a partition's prepared rows into predictions, and log them."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from crossframe.errors import CrossframeError, format_list
from crossframe.io.kept_columns import join_tables, read_kept_columns
from crossframe.io.partitions import Partition
from crossframe.registry.prediction_log import write_prediction_log
from crossframe.registry.state import get_utc_now
from crossframe.registry.version import Version
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import hash_keys

_VERSION_COLUMN = "model_version"


def predict_partition(
    version: Version, partition: Partition, frame: FrameAdapter, chunks: Iterable[pa.Table]
) -> pa.Table:
    """Return the key and kept columns of `frame`, its predictions and the version. `chunks` are its prepared rows."""
    model, key = version.get_model(), version.manifest["settings"]["key"]
    frame.require_columns(key, "named in key")
    copied_names = list(dict.fromkeys([*key, *(name for name in model.plan.keep if name in frame.labels)]))
    if clashes := {*copied_names} & {*model.columns, _VERSION_COLUMN}:
        raise CrossframeError(f"The output needs the name {format_list(sorted(clashes))}. Rename that column.")
    features = list(model.ensemble.columns)
    rates = np.hstack([model.ensemble.predict(np.asarray(chunk.select(features), np.float64)) for chunk in chunks])
    output, predictions = read_kept_columns(partition, frame, copied_names), model._tabulate_predictions(rates, frame)
    columns = {name: predictions[name].to_numpy() for name in model.columns}
    output = join_tables(output, pa.table(columns | {_VERSION_COLUMN: pa.repeat(str(version), frame.n_rows)}))
    if key and frame.n_rows:
        key_hashes = hash_keys(map(frame.get_column, key), frame.n_rows)
        write_prediction_log(version.folder, partition.key.replace(":", "-"), output, key_hashes, rates, get_utc_now())
    return output
