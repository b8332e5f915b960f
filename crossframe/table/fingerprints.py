"""Per-value hashes that are independent of storage type, for matching rows between versions of a table."""

import zlib
from collections.abc import Collection, Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossframe.errors import CrossframeError
from crossframe.parsing.dates import as_seconds
from crossframe.parsing.levels import Levels, as_normalized_levels, is_date, is_number
from crossframe.parsing.numbers import as_numbers, parse_numbers
from crossframe.settings import ColumnSettings
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import hash_numbers_32, hash_texts_32
from crossframe.table.inputs import EncodedColumns, Input
from crossframe.table.schema_inference import TableSpec
from crossframe.utils.arrays import gather_values
from crossframe.utils.parallel import map_parallel

Fingerprints = NDArray[np.uint32]

_MAX_COLUMNS = 64
_MAX_EXACT_INTEGER = 2.0**53


def fingerprint_table(
    frame: FrameAdapter, encoded: EncodedColumns, spec: TableSpec, settings: ColumnSettings
) -> pa.Table:
    """Fingerprint up to `_MAX_COLUMNS` non-outcome columns.

    Key columns come first. The others are ordered by a hash of their names, so that later tables select mostly the
    same columns.
    """
    outcome_columns = (*settings.outcomes, settings.exposure, settings.duration, settings.label_time)
    candidates = [name for name in frame.labels if name not in outcome_columns]
    candidates.sort(key=lambda name: (name not in settings.key, zlib.crc32(name.encode())))
    return pa.table(fingerprint_columns(frame, encoded, spec.inputs, candidates[:_MAX_COLUMNS]))


def fingerprint_columns(
    frame: FrameAdapter, encoded: EncodedColumns, inputs: Iterable[Input], names: Collection[str]
) -> dict[str, Fingerprints]:
    """Fingerprint the columns in `names`, reusing `encoded` for inputs. Unsupported columns are omitted."""
    input_by_column = {input_.column: input_.name for input_ in inputs if input_.is_primary}

    def fingerprint_column(name: str) -> Fingerprints | None:
        with suppress(CrossframeError):  # A column that is not an input may have an unsupported type.
            column = frame.get_column(name)
            input_name = input_by_column.get(name, "")
            if input_name in encoded.numbers:
                return hash_numbers_32(encoded.numbers[input_name])
            if is_date(column.type) or not input_name:
                return compute_fingerprints(column)
            return _fingerprint_levels(encoded.levels[input_name])
        return None

    fingerprints = zip(names, map_parallel(fingerprint_column, names, frame.n_rows), strict=True)
    return {name: values for name, values in fingerprints if values is not None}


def compute_fingerprints(column: pa.ChunkedArray) -> Fingerprints:
    """Hash each value to 32 bits. Unlike `hash_column`, a number and its text have the same hash.

    Stores save these values, and the promotion gate compares them with those of later tables.
    """
    if is_date(column.type):
        return hash_numbers_32(as_seconds(column, ""))
    if is_number(column.type) and not (np.abs(numbers := as_numbers(column, "")) >= _MAX_EXACT_INTEGER).any():
        return hash_numbers_32(numbers)
    return _fingerprint_levels(as_normalized_levels(column))


def _fingerprint_levels(levels: Levels) -> Fingerprints:
    numbers, is_unparseable = parse_numbers(levels.dictionary)
    is_text = is_unparseable | (np.abs(numbers) >= _MAX_EXACT_INTEGER)
    level_hashes = np.where(is_text, hash_texts_32(levels.dictionary), hash_numbers_32(numbers))
    return gather_values(level_hashes, levels.codes)
