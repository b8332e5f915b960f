"""Vectorized mapping of rows to buckets."""

from collections.abc import Callable
from typing import Any, assert_never

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from crossframe.parsing.levels import Levels
from crossframe.plan.bases import (
    MULTI_BUCKET_KINDS,
    AnyBasisKey,
    Basis,
    BinBasis,
    GridBasis,
    KnotBasis,
    LevelBasis,
    PairBasis,
    TokenBasis,
    WordBasis,
)
from crossframe.plan.design_matrix import DesignMatrix
from crossframe.plan.grids import build_grid_matrix
from crossframe.plan.substrings import build_incidence_matrix
from crossframe.plan.tokens import build_token_matrix
from crossframe.table.inputs import EncodedColumns
from crossframe.utils.arrays import (
    Floats,
    Ints,
    compute_flat_index,
    count_edges_below,
    gather_values,
    make_chunk_slices,
)
from crossframe.utils.parallel import MemoCache


class BucketIndex:
    """Encoded rows, with their buckets cached for each basis."""

    def __init__(self, columns: EncodedColumns, get_basis: Callable[[AnyBasisKey], Basis]) -> None:
        self.columns = columns
        self.get_basis = get_basis
        self._buckets: MemoCache[AnyBasisKey, NDArray[Any]] = MemoCache()
        self._design_matrices: MemoCache[AnyBasisKey, DesignMatrix] = MemoCache()
        self._used_levels: MemoCache[str, Levels] = MemoCache()

    @property
    def n_rows(self) -> int:
        return self.columns.n_rows

    def get_buckets(self, key: AnyBasisKey) -> NDArray[Any]:
        """Return each row's bucket: fractional for knots, and a design matrix row for multi-bucket bases."""
        if key.kind == "pair":
            self.get_basis(key)  # Building a pair basis also caches its buckets.
        return self._buckets.get_or_compute(key, self._compute_buckets)

    def has_cached_buckets(self, key: AnyBasisKey) -> bool:
        return key in self._buckets.values

    def cache_buckets(self, key: AnyBasisKey, buckets: Ints) -> None:
        """Store buckets that were computed while building the basis."""
        self._buckets.values[key] = buckets

    def project_table(self, key: AnyBasisKey, table: Floats) -> Floats:
        """Convert a table by bucket into one that the result of `get_buckets` indexes."""
        return (
            np.ascontiguousarray(self.get_design_matrix(key).sum_by_row(table))
            if key.kind in MULTI_BUCKET_KINDS
            else table
        )

    def get_design_matrix(self, key: AnyBasisKey) -> DesignMatrix:
        return self._design_matrices.get_or_compute(key, self._build_design_matrix)

    def _build_design_matrix(self, key: AnyBasisKey) -> DesignMatrix:
        match basis := self.get_basis(key):
            case WordBasis():
                return DesignMatrix((build_incidence_matrix(self.columns.levels[basis.input].dictionary, basis),))
            case TokenBasis():
                return build_token_matrix(self._get_used_levels(basis.input).dictionary, basis)
            case GridBasis():
                return build_grid_matrix(
                    basis, self.columns.numbers[basis.latitude], self.columns.numbers[basis.longitude]
                )
        raise TypeError(f"Basis {key} maps each row to one bucket, so it has no design matrix.")

    def _get_used_levels(self, name: str) -> Levels:
        """Return only the levels that occur in these rows, since a chunk shares the full table's dictionary."""
        return self._used_levels.get_or_compute(name, lambda name: self.columns.levels[name].take(slice(None)))

    def _compute_buckets(self, key: AnyBasisKey) -> NDArray[Any]:
        match basis := self.get_basis(key):
            case LevelBasis():
                levels = self.columns.levels[basis.input]
                return gather_values(basis.get_buckets(levels.dictionary), levels.codes)
            case BinBasis():
                numbers = self.columns.numbers[basis.input]
                bins = count_edges_below(basis.edges, numbers)
                return bins + np.isnan(numbers).view(np.uint8) * np.uint8(basis.size - 1)
            case KnotBasis():
                return _interpolate_knot_positions(basis.knots, self.columns.numbers[basis.input])
            case PairBasis():
                shape = self.get_basis(basis.left).size, basis.width
                keys = compute_flat_index(self.get_buckets(basis.left), self.get_buckets(basis.right), shape).astype(
                    np.int64, copy=False
                )
                buckets = basis.index.get_indexer(pd.Index(keys, copy=False)).astype(np.int32)
                buckets[buckets < 0] = basis.size - 1
                return buckets
            case WordBasis():
                return self.columns.levels[basis.input].codes
            case TokenBasis():
                return self._get_used_levels(basis.input).codes
            case GridBasis():
                return np.arange(self.n_rows)
            case _:
                assert_never(basis)


def _interpolate_knot_positions(knots: Floats, numbers: Floats) -> Floats:
    """Return fractional knot indices, with `len(knots)` for NaN. `np.interp` is slower on unsorted numbers."""
    positions, gaps = np.empty(len(numbers)), np.diff(knots, append=np.inf)
    gaps[gaps == 0] = np.inf
    for chunk in make_chunk_slices(len(numbers), 4):
        clipped, out = numbers[chunk].clip(knots[0], knots[-1]), positions[chunk]
        lower_knots = count_edges_below(knots[1:], clipped).astype(np.intp)
        clipped -= knots.take(lower_knots)
        np.divide(clipped, gaps.take(lower_knots), out=out)
        out += lower_knots
        np.fmin(out, len(knots), out=out)
    return positions


class ChunkIndex(BucketIndex):
    """A chunk of a parent index. Level buckets are cached in the parent, and other buckets only for this chunk."""

    def __init__(self, parent: BucketIndex, chunk: slice) -> None:
        super().__init__(parent.columns.slice_rows(chunk), parent.get_basis)
        self._parent, self._chunk = parent, chunk

    def get_buckets(self, key: AnyBasisKey) -> NDArray[Any]:
        is_shared = key.kind == "levels" or (
            self._parent.has_cached_buckets(key) and key.kind not in MULTI_BUCKET_KINDS
        )
        return self._parent.get_buckets(key)[self._chunk] if is_shared else super().get_buckets(key)

    def get_design_matrix(self, key: AnyBasisKey) -> DesignMatrix:
        return self._parent.get_design_matrix(key) if key.kind == "words" else super().get_design_matrix(key)


class SampleIndex(BucketIndex):
    """A subsample that reads buckets from its parent. With `get_local_basis`, it computes pair buckets itself."""

    def __init__(
        self, parent: BucketIndex, row_slice: slice, get_local_basis: Callable[[AnyBasisKey], Basis] | None = None
    ) -> None:
        super().__init__(parent.columns.slice_rows(row_slice), get_local_basis or parent.get_basis)
        self._parent, self._row_slice, self._has_local_pair_bases = parent, row_slice, get_local_basis is not None

    def get_design_matrix(self, key: AnyBasisKey) -> DesignMatrix:
        return self._parent.get_design_matrix(key)

    def _compute_buckets(self, key: AnyBasisKey) -> NDArray[Any]:
        if key.kind in ("pair", "coarse") and self._has_local_pair_bases:
            return super()._compute_buckets(key)
        return np.ascontiguousarray(self._parent.get_buckets(key)[self._row_slice])
