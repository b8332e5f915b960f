"""Array type aliases and shared array operations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array, csr_array

Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Hashes = NDArray[np.uint64]

_CHUNK_VALUE_COUNT = 2**17
_MIN_LINEAR_SCAN_ROWS = 2_000
_MIN_SPARSE_ROWS, _MIN_SPARSE_VALUES = 10_000, 50_000


def gather_values(
    table: NDArray[Any], indices: Ints, row_indices: Ints | None = None, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Return `table[row_indices, indices]`, or `table[indices]`, computed in chunks."""
    if row_indices is None and len(indices) <= _CHUNK_VALUE_COUNT:
        return table.take(indices, out=out, mode="clip")
    out = np.empty(len(indices), table.dtype) if out is None else out
    for chunk in make_chunk_slices(len(indices)):
        index = (
            indices[chunk]
            if row_indices is None
            else compute_flat_index(row_indices[chunk], indices[chunk], table.shape)
        )
        table.take(index, out=out[chunk], mode="clip")  # Any mode but "raise" skips a copy.
    return out


def sum_by_group(values: Floats, codes: Ints, size: int) -> Floats:
    """Sum `values` [statistic, row] by `codes`, as [statistic, code].

    Densifying a sparse row sums its duplicate entries. For large inputs this is faster than `np.bincount`, and
    bit-identical to it.
    """
    if values.size < _MIN_SPARSE_VALUES or len(codes) < _MIN_SPARSE_ROWS:
        if len(values) == 1:
            return np.bincount(codes, values[0], size).astype(np.float64, copy=False)[None]
        return np.array([np.bincount(codes, statistic, size) for statistic in values], np.float64)
    assert codes.max() < size  # SciPy does no bounds checking.
    index_dtype = np.int64 if codes.dtype == np.int64 else _select_index_dtype(max(size, len(codes)))
    sums = np.empty((len(values), 1, size))
    sparse_row = csr_array(
        (values[0], codes.astype(index_dtype, copy=False), np.array([0, len(codes)], index_dtype)), (1, size)
    )
    for statistic, out in zip(values, sums, strict=True):
        sparse_row.data = statistic
        sparse_row.toarray(out=out)
    return sums[:, 0]


def sum_by_groupings(values: Floats, codes: Ints, size: int) -> Floats:
    """Apply `sum_by_group` for each grouping in `codes` [grouping, row], as [statistic, grouping, code].

    It is fastest with `values` in Fortran order.
    """
    assert codes.max() < size  # SciPy does no bounds checking.
    grouping_count, n_rows = codes.shape
    flat_indices = np.add(codes.T, np.arange(grouping_count, dtype=np.int32) * size, dtype=np.int32, order="C")
    column_pointers = np.arange(n_rows + 1, dtype=np.int32) * grouping_count
    indicator = csc_array(
        (np.ones(flat_indices.size), flat_indices.ravel(), column_pointers), (grouping_count * size, n_rows)
    )
    sums: Floats = (indicator @ values.T).T.reshape(len(values), grouping_count, size)
    return sums


def compact_codes(codes: Ints, size: int) -> tuple[Ints, Ints]:
    """Return the codes below `size` that occur in `codes`, and each row's index among them."""
    is_used = np.zeros(size, bool)
    for chunk in make_chunk_slices(len(codes), 4):
        is_used[codes[chunk].astype(np.intp)] = True  # NumPy is slow to assign by narrow indexes.
    used_codes = np.flatnonzero(is_used)
    new_codes = np.empty(size, np.min_scalar_type(len(used_codes)))
    new_codes[used_codes] = np.arange(len(used_codes))
    return used_codes, gather_values(new_codes, codes)


def compute_flat_index(row: Ints, column: Ints, shape: tuple[int, ...]) -> Ints:
    index: Ints = row.astype(_select_index_dtype(shape[0] * shape[1]))
    index *= shape[1]
    index += column
    return index


def _select_index_dtype(size: int) -> type[np.integer[Any]]:
    return np.int32 if size < 2**31 else np.int64


def make_chunk_slices(count: int, width: int = 1) -> list[slice]:
    """Split `count` items of `width` values each into slices that fit in the CPU cache."""
    length = -(-_CHUNK_VALUE_COUNT // width)
    return [slice(start, start + length) for start in range(0, count, length)]


def find_first_rows(group: Ints, n_groups: int) -> Ints:
    """Return the index of each group's first row, or `len(group)` for an empty group."""
    first_rows = np.full(n_groups, len(group))
    np.minimum.at(first_rows, group, np.arange(len(group)))
    return first_rows


def compute_dot_product(left: NDArray[Any], right: NDArray[Any]) -> float:
    """Return the inner product without BLAS, whose busy-waiting threads would compete with the thread pool."""
    return float(np.einsum("i,i", left, right))


def safe_divide(numerator: Any, denominator: Any) -> Floats:
    """Divide elementwise, returning 0 where `denominator` is not positive."""
    quotient: Floats = numerator / np.where(denominator > 0, denominator, np.inf)
    return quotient


def make_stride_slice(count: int, max_count: int) -> slice:
    """Return a slice of at most `max_count` evenly spaced indices out of `count`."""
    return slice(None, None, max(1, -(-count // max_count)))


def winsorize_values(numbers: Floats) -> Floats:
    """Clip to the 1st and 99th percentiles, unless they are equal, as for rare events."""
    sample = take_sorted_sample(numbers, 2048)
    low, high = sample[len(sample) // 100], sample[-1 - len(sample) // 100]
    return numbers.clip(low, high) if low < high else numbers


def take_sorted_sample(numbers: Floats, max_count: int) -> Floats:
    """Return a sorted, strided sample of at most `max_count` values, without NaN."""
    sample = np.sort(numbers[make_stride_slice(len(numbers), max_count)])
    return sample[~np.isnan(sample)]


def count_edges_below(edges: Floats, numbers: Floats) -> Ints:
    """Return how many of the ascending `edges` are below each number, or 0 for NaN."""
    dtype = np.min_scalar_type(len(edges) + 1)
    if len(numbers) < _MIN_LINEAR_SCAN_ROWS:
        return np.where(np.isnan(numbers), 0, np.searchsorted(edges, numbers)).astype(dtype)
    counts = np.zeros(len(numbers), dtype)
    for chunk in make_chunk_slices(len(numbers), 2):
        chunk_numbers, chunk_counts = np.ascontiguousarray(numbers[chunk]), counts[chunk]
        for edge in edges:  # With few edges, a linear scan is faster than binary search.
            chunk_counts += (chunk_numbers > edge).view(np.uint8)
    return counts
