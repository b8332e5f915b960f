"""Build the bases that coders fit on. Each is built once for all training sets, without the outcome."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossframe.parsing.levels import factorize_column
from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import (
    AnyBasisKey,
    Basis,
    BasisKey,
    BasisKind,
    BinBasis,
    GridKey,
    LevelBasis,
    PairBasis,
    PairKey,
    WordBasis,
)
from crossframe.plan.design_matrix import DesignMatrix
from crossframe.plan.grids import build_grid_basis
from crossframe.plan.substrings import find_common_substrings
from crossframe.plan.tokens import build_token_basis
from crossframe.table.encoded import merge_dictionaries
from crossframe.table.inputs import EncodedColumns
from crossframe.training.binning import (
    build_binned_bases,
    build_fine_basis,
    build_interpolation_basis,
    build_period_basis,
)
from crossframe.training.level_counts import LevelCounts
from crossframe.training.summary import Summary
from crossframe.training.text_detection import TextDetector
from crossframe.utils.arrays import Bools, Ints, compact_codes, compute_flat_index
from crossframe.utils.parallel import MemoCache

_MAX_PAIR_BUCKETS = 100_000  # Bounds the size of a plan.


class InputBases:
    """The bases that depend only on the inputs' values: all kinds except tokens, tags and pairs."""

    def __init__(self, summary: Summary, columns: EncodedColumns, level_counts: LevelCounts) -> None:
        self._summary, self._columns, self._level_counts = summary, columns, level_counts
        self._bases: MemoCache[AnyBasisKey, Basis] = MemoCache()
        self._binned_bases: MemoCache[str, Mapping[BasisKind, Basis]] = MemoCache()
        self._level_buckets: dict[str, Ints] = {}
        self._row_buckets: dict[str, Ints] = {}
        for name in columns.levels:
            self._level_buckets[name], self._row_buckets[name] = self._map_levels_to_buckets(name)

    def get_basis(self, key: AnyBasisKey) -> Basis:
        return self._bases.get_or_compute(key, self._build_basis)

    def get_pooling_map(self, name: str) -> Ints | None:
        """Return the bucket of each level in the summary, or None if no level is pooled."""
        is_unpooled = self._level_counts.get_unpooled_mask(name)
        return None if is_unpooled is None else _build_pooling_map(is_unpooled)

    def get_level_buckets(self, name: str) -> Ints:
        """Return the bucket of each level in the column's own dictionary."""
        return self._level_buckets[name]

    def build_index(self, get_basis: Callable[[AnyBasisKey], Basis]) -> BucketIndex:
        """Return an index of the rows on the bases of `get_basis`, with the level buckets already filled in."""
        index = BucketIndex(self._columns, get_basis)
        for name, buckets in self._row_buckets.items():
            index.cache_buckets(BasisKey("levels", name), buckets)
        return index

    def _map_levels_to_buckets(self, name: str) -> tuple[Ints, Ints]:
        """Return the bucket of each level and of each row. The summary has every level, so no text is looked up."""
        levels, pooling = self._columns.levels[name], self.get_pooling_map(name)
        dictionary = self._summary.levels[name].dictionary
        is_same = dictionary is levels.dictionary or dictionary.equals(levels.dictionary)
        buckets = np.arange(len(dictionary)) if is_same else merge_dictionaries([dictionary, levels.dictionary])[0][1]
        if pooling is not None:
            buckets = pooling[buckets]
        return buckets, levels.codes if is_same and pooling is None else buckets[levels.codes]

    def _build_basis(self, key: AnyBasisKey) -> Basis:
        numbers = self._columns.numbers
        match key:
            case GridKey():
                return build_grid_basis(key, *map(numbers.__getitem__, key.inputs))
            case BasisKey("levels", name):
                dictionary = self._summary.levels[name].dictionary
                is_unpooled = self._level_counts.get_unpooled_mask(name)
                return LevelBasis(name, dictionary if is_unpooled is None else dictionary.filter(is_unpooled))
            case BasisKey("words", name):
                return WordBasis(name, find_common_substrings(self._columns.levels[name].dictionary))
            case BasisKey("neighbours", name):
                return build_interpolation_basis(name, self._summary.levels[name].dictionary.drop_null().to_numpy())
            case BasisKey("missing", name):
                return BinBasis(name, np.empty(0))
            case BasisKey("periods", name):
                return build_period_basis(name, numbers[name])
            case BasisKey("fine", name):
                return build_fine_basis(name, numbers[name])
            case BasisKey("bins" | "knots" | "coarse" as kind, name):
                return self._binned_bases.get_or_compute(name, lambda _: build_binned_bases(name, numbers[name]))[kind]
        raise TypeError(f"InputBases cannot build the basis {key}")


class TokenBases:
    """Extends `input_bases` with token and tag bases, which need the separators that `text_detector` finds."""

    def __init__(self, columns: EncodedColumns, input_bases: InputBases, text_detector: TextDetector) -> None:
        self._columns, self._input_bases, self._text_detector = columns, input_bases, text_detector
        self._bases: MemoCache[BasisKey, Basis] = MemoCache()

    def get_basis(self, key: AnyBasisKey) -> Basis:
        if isinstance(key, BasisKey) and key.kind in ("tokens", "tags"):
            return self._bases.get_or_compute(key, self._build_basis)
        return self._input_bases.get_basis(key)

    def _build_basis(self, key: BasisKey) -> Basis:
        separator = self._text_detector.tag_separators[key.input] if key.kind == "tags" else None
        return build_token_basis(key.input, self._columns.levels[key.input].dictionary, separator)


class _PairBases:
    """Extends the bases of `input_index` with pairs. Building a pair's basis also yields each row's bucket."""

    def __init__(self, input_index: BucketIndex) -> None:
        self._input_index = input_index
        self._pairs: MemoCache[PairKey, tuple[PairBasis, Ints]] = MemoCache()

    def get_basis(self, key: AnyBasisKey) -> Basis:
        if isinstance(key, PairKey):
            return self._pairs.get_or_compute(key, self._build_pair)[0]
        return self._input_index.get_basis(key)

    def get_buckets(self, key: AnyBasisKey) -> NDArray[Any]:
        if isinstance(key, PairKey):
            return self._pairs.get_or_compute(key, self._build_pair)[1]
        return self._input_index.get_buckets(key)

    def has_cached_buckets(self, key: AnyBasisKey) -> bool:
        return key in self._pairs.values or self._input_index.has_cached_buckets(key)

    def _build_pair(self, key: PairKey) -> tuple[PairBasis, Ints]:
        height, width = self.get_basis(key.left).size, self.get_basis(key.right).size
        flat_indices = compute_flat_index(self.get_buckets(key.left), self.get_buckets(key.right), (height, width))
        if height * width <= 4 * len(flat_indices):  # Counting is faster than hashing while the grid is small.
            keys, buckets = compact_codes(flat_indices, height * width)
        else:
            factorized = factorize_column(pa.array(flat_indices))
            keys, buckets = factorized.dictionary.to_numpy().astype(np.int64), factorized.codes
        if len(keys) > _MAX_PAIR_BUCKETS:
            counts = np.bincount(buckets)
            is_unpooled = counts > np.partition(counts, -_MAX_PAIR_BUCKETS)[-_MAX_PAIR_BUCKETS]
            keys, buckets = keys[is_unpooled], _build_pooling_map(is_unpooled).astype(np.int32)[buckets]
        return PairBasis(key.left, key.right, width, keys), buckets


class TrainingIndex(BucketIndex):
    """Extends `input_index` with pair bases, built from the combinations that occur in its rows."""

    def __init__(self, input_index: BucketIndex) -> None:
        self._input_index, self._pair_bases = input_index, _PairBases(input_index)
        super().__init__(input_index.columns, self._pair_bases.get_basis)

    def get_buckets(self, key: AnyBasisKey) -> NDArray[Any]:
        return self._pair_bases.get_buckets(key)

    def has_cached_buckets(self, key: AnyBasisKey) -> bool:
        return self._pair_bases.has_cached_buckets(key)

    def get_design_matrix(self, key: AnyBasisKey) -> DesignMatrix:
        return self._input_index.get_design_matrix(key)


def _build_pooling_map(is_unpooled: Bools) -> Ints:
    """Number the unpooled buckets in order, and map all pooled ones to one bucket after them."""
    return np.where(is_unpooled, np.cumsum(is_unpooled) - 1, is_unpooled.sum())
