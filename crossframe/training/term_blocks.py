"""Group terms with few buckets into blocks, so that one pass over the rows aggregates several terms."""

from dataclasses import dataclass

import numpy as np

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import AnyBasisKey, BasisKey
from crossframe.training.bases import InputBases
from crossframe.training.screening import InputScreen
from crossframe.utils.arrays import Floats, Ints, compact_codes, sum_by_group
from crossframe.utils.parallel import MemoCache

_MAX_BUCKETS = 2**16 - 1
_MIN_ROWS_PER_BUCKET = 12
_MAX_OCCUPANCY_TO_COMPACT = 0.8


@dataclass(frozen=True, eq=False)
class TermBlock:
    """The Cartesian product of several terms' buckets, with `size` combined buckets.

    `buckets` has each row's combined bucket, and `term_buckets` maps each combined bucket to each term's bucket.
    A single-term block uses the term's buckets, and its `term_buckets` is empty.
    """

    buckets: Ints
    size: int
    term_buckets: dict[AnyBasisKey, Ints]

    def sum_by_term(self, index: BucketIndex, key: AnyBasisKey, sums: Floats) -> Floats:
        """Marginalize `sums` by combined bucket to sums by the buckets of the term `key`."""
        return sum_by_group(sums, self.term_buckets[key], index.get_basis(key).size) if self.term_buckets else sums

    def expand_table(self, index: BucketIndex, key: AnyBasisKey, table: Floats) -> Floats:
        """Reindex the lookup `table` of the term `key` by combined bucket."""
        return table.take(self.term_buckets[key], axis=1) if self.term_buckets else index.project_table(key, table)


class TermBlocks:
    """The block of each term. Blocks do not depend on the outcome, so all training sets share them."""

    def __init__(self, screen: InputScreen, input_bases: InputBases, index: BucketIndex) -> None:
        self._screen, self._input_bases, self._index = screen, input_bases, index
        self._single_term_blocks: MemoCache[AnyBasisKey, TermBlock] = MemoCache()
        self._shared_blocks: MemoCache[None, dict[AnyBasisKey, TermBlock]] = MemoCache()

    def get_block(self, key: AnyBasisKey) -> TermBlock:
        """Return the block that `key` shares with other main effects, or else its single-term block."""
        shared_blocks = self._shared_blocks.get_or_compute(
            None, lambda _: _build_shared_blocks(self._index, self._screen.list_main_effect_bases())
        )
        return shared_blocks.get(key) or self.get_single_term_block(key)

    def get_single_term_block(self, key: AnyBasisKey) -> TermBlock:
        return self._single_term_blocks.get_or_compute(key, self._build_single_term_block)

    def _build_single_term_block(self, key: AnyBasisKey) -> TermBlock:
        if key.kind == "words":
            size = len(self._input_bases.get_level_buckets(key.input))
        else:
            size = self._index.get_basis(key).size
        return TermBlock(self._index.get_buckets(key), size, {})


def _build_shared_blocks(index: BucketIndex, keys: list[BasisKey]) -> dict[AnyBasisKey, TermBlock]:
    """Return the block of each main effect that shares one."""
    max_size = min(_MAX_BUCKETS, index.n_rows // _MIN_ROWS_PER_BUCKET)
    sizes = {key: index.get_basis(key).size for key in keys}
    empty_block = TermBlock(np.zeros(index.n_rows, np.uint16), 1, {})
    blocks = [empty_block]
    for key in sorted((key for key in sizes if 2 * sizes[key] <= max_size), key=lambda key: (sizes[key], key)):
        if blocks[-1].size * sizes[key] > max_size and len(blocks[-1].term_buckets) > 1:
            blocks[-1] = _drop_empty_buckets(blocks[-1])
        if blocks[-1].size * sizes[key] > max_size:
            blocks.append(empty_block)
        blocks[-1] = _add_term(blocks[-1], key, index.get_buckets(key), sizes[key])
    return {key: block for block in blocks if len(block.term_buckets) > 1 for key in block.term_buckets}


def _add_term(block: TermBlock, key: AnyBasisKey, buckets: Ints, size: int) -> TermBlock:
    combined_buckets = block.buckets * np.uint16(size)
    combined_buckets += buckets.astype(np.uint16)
    term_buckets = {term_key: bucket_map.repeat(size) for term_key, bucket_map in block.term_buckets.items()}
    term_buckets[key] = np.tile(np.arange(size), block.size)
    return TermBlock(combined_buckets, block.size * size, term_buckets)


def _drop_empty_buckets(block: TermBlock) -> TermBlock:
    """Drop the combinations that no row has, if there are many, as with correlated or nearly constant inputs."""
    occupied_buckets, buckets = compact_codes(block.buckets, block.size)
    if len(occupied_buckets) > _MAX_OCCUPANCY_TO_COMPACT * block.size:
        return block
    term_buckets = {key: bucket_map[occupied_buckets] for key, bucket_map in block.term_buckets.items()}
    return TermBlock(buckets, len(occupied_buckets), term_buckets)
