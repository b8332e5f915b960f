"""Hash values and rows, independently of row order.

`hash_column` hashes a column's values, and `combine_hashes` combines columns into row hashes. Plans and stores save
these hashes, so no function here may change its output. Each variant documents how it differs.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from crossframe.parsing.levels import Levels, as_levels, as_normalized_levels, is_number
from crossframe.parsing.numbers import as_numbers
from crossframe.table.inputs import EncodedColumns
from crossframe.utils.arrays import Floats, Hashes, Ints, gather_values, make_chunk_slices
from crossframe.utils.parallel import map_parallel

_SKETCH_SIZE = 512
MAX_SKETCH_INPUTS = 12
_MAX_TEXT_BYTES = 512
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix_hash(values: Hashes) -> Hashes:
    """Apply a bijective xorshift-multiply mixer. `remove_outcome_hash` inverts it."""
    mixed = (values ^ (values >> np.uint64(31))) * _HASH_MULTIPLIER
    return (mixed ^ (mixed >> np.uint64(29))) * _HASH_MULTIPLIER


def hash_column(column: pa.ChunkedArray) -> Hashes:
    """Hash each value: numeric types with `hash_numbers`, and all other types as text levels."""
    return hash_numbers(as_numbers(column, "")) if is_number(column.type) else hash_levels(as_levels(column))


def _hash_column_exactly(column: pa.ChunkedArray) -> Hashes:
    """Variant of `hash_column` for `hash_rows_exactly`, which neither rounds numbers nor truncates text."""
    if pa.types.is_primitive(column.type) and column.type.bit_width in (32, 64):
        unsigned_type = pa.uint64() if column.type.bit_width == 64 else pa.uint32()
        return mix_hash(column.combine_chunks().view(unsigned_type).fill_null(0).to_numpy().astype(np.uint64))
    if pa.types.is_nested(column.type):
        column = pa.chunked_array([map(repr, column.to_pylist())], pa.string())
    return mix_hash(hash_levels(as_levels(column), max_bytes=2**31))


def hash_numbers(numbers: Floats) -> Hashes:
    """Hash numbers rounded to about 12 significant digits, because a CSV round trip can change the last digits."""
    return mix_hash((_get_canonical_bits(numbers) + np.uint64(2**11)) >> np.uint64(12))


def hash_numbers_32(numbers: Floats) -> NDArray[np.uint32]:
    """32-bit variant of `hash_numbers`, for the fingerprints in a store.

    Integers are not rounded. Other numbers are rounded to float32, a precision that every export preserves.
    """
    hashes = np.empty(len(numbers), np.uint32)
    for chunk in make_chunk_slices(len(numbers), 4):
        values = numbers[chunk]
        with np.errstate(over="ignore"):
            rounded = np.where(np.floor(values) == values, values, values.astype(np.float32))
        hashes[chunk] = _mix_to_uint32(_get_canonical_bits(rounded))
    return hashes


def hash_texts(texts: pa.Array, max_bytes: int = _MAX_TEXT_BYTES) -> Hashes:
    """Hash the length and first `max_bytes` of each `large_string`, reading 8-byte words from the Arrow buffers."""
    offsets = np.frombuffer(texts.buffers()[1], np.int64, len(texts) + 1, texts.offset * 8)
    padded = bytes(texts.buffers()[2] or b"") + bytes(8)
    words: Hashes = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    starts, lengths = offsets[:-1], np.diff(offsets)
    hashes = lengths.astype(np.uint64) + _HASH_MULTIPLIER
    active = np.flatnonzero(lengths)
    for byte_offset in range(0, max_bytes, 8):
        if not len(active):
            break
        remaining = lengths[active] - byte_offset
        word = words[starts[active] + byte_offset] << (8 * np.maximum(8 - remaining, 0)).astype(np.uint64)
        hashes[active] = mix_hash(hashes[active] ^ word)
        active = active[remaining > 8]
    return hashes


def hash_texts_32(texts: pa.Array) -> NDArray[np.uint32]:
    """`hash_texts` reduced to 32 bits, for the fingerprints in a store."""
    return _mix_to_uint32(hash_texts(texts))


def hash_levels(levels: Levels, max_bytes: int = _MAX_TEXT_BYTES) -> Hashes:
    """Return the `hash_texts` value of each row's level."""
    return gather_values(hash_texts(levels.dictionary, max_bytes), levels.codes)


def _get_canonical_bits(numbers: Floats) -> Hashes:
    """Return the float64 bit patterns, with -0.0 mapped to 0.0 and NaN to infinity."""
    return np.fmin(numbers + 0.0, np.inf).view(np.uint64)


def _mix_to_uint32(values: Hashes) -> NDArray[np.uint32]:
    return (mix_hash(values) >> np.uint64(32)).astype(np.uint32)


def hash_keys(columns: Iterable[pa.ChunkedArray], n_rows: int) -> Hashes:
    """Hash each row's key by its text, so that the hash does not depend on the storage type."""
    hashes = np.zeros(n_rows, np.uint64)
    for column in columns:
        hashes = mix_hash(hashes + hash_levels(as_normalized_levels(column)))
    return hashes


def combine_hashes(terms: Iterable[tuple[Hashes | NDArray[np.uint32], np.uint64]], out: Hashes) -> Hashes:
    """Add `value_hashes * multiplier`, modulo 2**64, to `out` for each column in `terms`, and return `out`.

    The combination is linear, so a column can be removed from a row hash by subtraction.
    """
    for value_hashes, multiplier in terms:
        out += value_hashes if multiplier == 1 else value_hashes * multiplier
    return out


def compute_hash_powers(inputs: Iterable[str]) -> dict[str, np.uint64]:
    """Return each input's multiplier in `hash_rows`: a power given by the rank of its name among `inputs`."""
    names = sorted(inputs, reverse=True)
    return {name: np.uint64(pow(int(_HASH_MULTIPLIER), rank, 2**64)) for rank, name in enumerate(names)}


def hash_rows(columns: EncodedColumns, inputs: Iterable[str]) -> Hashes:
    """Hash each row's `inputs`. A plan's `Sketch`, row IDs and duplicate detection depend on these values."""
    names = sorted(inputs)
    powers = compute_hash_powers(names)
    dictionaries = {name: columns.levels[name].dictionary for name in names if name not in columns.numbers}
    text_hashes = hash_texts(pa.concat_arrays(list(dictionaries.values()))) if dictionaries else np.empty(0, np.uint64)
    boundaries = list(accumulate(map(len, dictionaries.values())))
    level_hashes = dict(zip(dictionaries, np.split(text_hashes, boundaries), strict=False))
    for name in level_hashes:  # Multiplying per level saves a pass over the rows.
        level_hashes[name] *= powers[name]
    hashes = np.zeros(columns.n_rows, np.uint64)

    def hash_input(name: str, chunk: slice) -> tuple[Hashes, np.uint64]:
        if name in level_hashes:
            return level_hashes[name].take(columns.levels[name].codes[chunk], mode="clip"), np.uint64(1)
        return hash_numbers(columns.numbers[name][chunk]), powers[name]

    def hash_chunk(chunk: slice) -> None:
        combine_hashes((hash_input(name, chunk) for name in names), out=hashes[chunk])

    map_parallel(hash_chunk, make_chunk_slices(columns.n_rows), columns.n_rows)
    return hashes


def hash_fingerprint_rows(fingerprints: Mapping[str, NDArray[np.uint32]], names: Iterable[str], n_rows: int) -> Hashes:
    """Variant of `hash_rows` for stored fingerprints, with which the promotion gate matches rows.

    A column's multiplier depends only on its own name, not on its rank among `names`.
    """
    names = list(names)
    multipliers = mix_hash(np.array([zlib.crc32(name.encode()) + 1 for name in names], np.uint64))
    terms = zip((fingerprints[name] for name in names), multipliers, strict=True)
    return combine_hashes(terms, out=np.zeros(n_rows, np.uint64))


def hash_rows_exactly(table: pa.Table) -> Hashes:
    """Variant of `hash_rows` that covers every bit and null, with which `io.sources` detects changed data.

    Columns are mixed in sequence rather than passed to `combine_hashes`, so the result depends on their order.
    """
    hashes = np.zeros(table.num_rows, np.uint64)
    for column in table.columns:
        hashes = mix_hash(mix_hash(hashes + np.asarray(column.is_valid())) + _hash_column_exactly(column))
    return hashes


def compute_row_ids(columns: EncodedColumns, outcome: pa.ChunkedArray | None) -> Hashes:
    """Return an ID for each row that is stable across tables. Duplicate rows get distinct IDs.

    Stores save these IDs, and they determine the holdout rows.
    """
    terms = [(hash_rows(columns, {*columns.numbers, *columns.levels}), _HASH_MULTIPLIER)]
    if outcome is not None:
        terms.append((hash_column(outcome), np.uint64(1)))
    return disambiguate_duplicates(combine_hashes(terms, out=np.zeros(columns.n_rows, np.uint64)))


def disambiguate_duplicates(hashes: Hashes) -> Hashes:
    """Make equal hashes distinct by adding the number of earlier occurrences, then mix them."""
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[1:] == sorted_hashes[:-1]).any():
        hashes = hashes + np.asarray(pd.Series(hashes).groupby(hashes, sort=False).cumcount(), np.uint64)
    return mix_hash(hashes)


def remove_outcome_hash(row_ids: Hashes, outcome: pa.ChunkedArray) -> Hashes:
    """Invert `compute_row_ids` to the high 32 bits of its input term. The low bits number duplicate rows."""
    inverse = np.uint64(pow(int(_HASH_MULTIPLIER), -1, 2**64))
    for shift in map(np.uint64, (29, 31)):
        row_ids = row_ids * inverse
        row_ids ^= (row_ids >> shift) ^ (row_ids >> (shift + shift))
    return (row_ids - hash_column(outcome)) >> np.uint64(32)


def hash_to_unit_interval(hashes: Hashes) -> Floats:
    return hashes / 2.0**64


@dataclass(frozen=True)
class Sketch:
    """A bottom-k sketch: a table's smallest row hashes and their counts. It is a sample that merges exactly."""

    inputs: tuple[str, ...]
    hashes: Hashes
    counts: Ints

    @classmethod
    def from_hashes(cls, inputs: tuple[str, ...], hashes: Hashes) -> "Sketch":
        smallest = hashes[hashes < np.uint64(min(2**64 - 1, 2**66 * _SKETCH_SIZE // max(len(hashes), 1)))]
        distinct, counts = np.unique(smallest, return_counts=True)
        if len(distinct) < _SKETCH_SIZE and len(smallest) < len(hashes):
            distinct, counts = np.unique(hashes, return_counts=True)
        return cls(inputs, distinct[:_SKETCH_SIZE], counts[:_SKETCH_SIZE])

    def merge(self, other: "Sketch") -> "Sketch":
        distinct, inverse = np.unique(np.concatenate([self.hashes, other.hashes]), return_inverse=True)
        counts = np.bincount(inverse, np.concatenate([self.counts, other.counts])).astype(np.int64)
        return Sketch(self.inputs, distinct[:_SKETCH_SIZE], counts[:_SKETCH_SIZE])

    def estimate_overlap(self, columns: EncodedColumns, training_rows: int) -> float:
        """Estimate the fraction of the training rows that occur in `columns`, or 0 if chance explains the matches."""
        hashes = hash_rows(columns, self.inputs)
        smallest = np.sort(hashes[hashes <= self.hashes[-1]])
        match_counts = np.searchsorted(smallest, self.hashes, "right") - np.searchsorted(smallest, self.hashes)
        if columns.n_rows == training_rows and len(match_counts) > 3 and np.array_equal(match_counts, self.counts):
            return 1.0
        is_singleton = self.counts == 1
        if is_singleton.sum() < 10:
            return 0.0
        # Good-Turing estimate of how often an independent table of this size would repeat a singleton row.
        rate = 2 * (np.sum(self.counts == 2) + 1) / is_singleton.sum() * columns.n_rows / training_rows
        chance_overlap = -np.expm1(-rate)
        overlap = np.mean(match_counts[is_singleton] > 0)
        standard_error = np.sqrt(chance_overlap * (1 - chance_overlap) / is_singleton.sum())
        return float(overlap) if overlap > chance_overlap + 5 * standard_error + 0.1 else 0.0
