"""Bases map each row to one bucket (a level, a bin or a pair of buckets) or to several (text, coordinates)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.parsing.levels import casefold_text, is_text
from crossframe.utils.arrays import Floats, Ints

# Aliases that files and databases introduce: 1.0 for 1, 2139 for 02139, "a" for "a ", TRUE or 1 for True, and
# a midnight timestamp for a date.
_LEVEL_ALIAS_RULES = (
    (r"^(-?[0-9]+)$", r"\1.0"),
    (r"^(-?[0-9]+)\.0$", r"\1"),
    (r"^0+([0-9]+)$", r"\1"),
    (r"^0+([0-9]+)$", r"\1.0"),
    (r"(?s)^\s*(.*\S)\s*$", r"\1"),
    *((r"^(\d{4}-\d\d-\d\d)$", rf"\1{separator}00:00:00") for separator in " T"),
    (r"^(\d{4}-\d\d-\d\d) (\d\d:.*)$", r"\1T\2"),
    (r"^([\d :-]+:\d\d\.\d*[1-9])0+$", r"\1"),
    ("^True$", "1"),
    ("^False$", "0"),
    *((f"(?i)^{word}$", variant) for word in ("true", "false") for variant in (word, word.title(), word.upper())),
)


# `bins` discretize curves, with `knots` at the bin centers. `coarse` bins are for pairs, `fine` knots for custom
# coders. `missing` only separates present from missing values. `neighbours` are knots over integer levels.
# `periods` are knots over the time, which extend past the training period.
BasisKind = Literal[
    "levels", "words", "tokens", "tags", "bins", "knots", "coarse", "fine", "missing", "neighbours", "periods"
]

# Kinds that map a row to several buckets, whose values are summed.
MULTI_BUCKET_KINDS = ("words", "tokens", "tags", "grid")


@dataclass(frozen=True, order=True)
class BasisKey:
    """Identifies the basis of one kind on one input."""

    kind: BasisKind
    input: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.input,)


@dataclass(frozen=True)
class PairKey:
    """Identifies the cross of two bases. Crosses of more than two nest in `left`."""

    left: "BasisKey | PairKey"
    right: BasisKey
    kind: ClassVar[Literal["pair"]] = "pair"

    @property
    def inputs(self) -> tuple[str, ...]:
        return *self.left.inputs, self.right.input


@dataclass(frozen=True)
class GridKey:
    """Identifies the spatial basis on two coordinate inputs."""

    latitude: str
    longitude: str
    kind: ClassVar[Literal["grid"]] = "grid"

    @property
    def inputs(self) -> tuple[str, str]:
        return self.latitude, self.longitude


AnyBasisKey = BasisKey | PairKey | GridKey


def flatten_key(key: AnyBasisKey) -> tuple[str, ...]:
    """Return the key's serialized form. It is also the sort key that fixes the order of summation."""
    if isinstance(key, PairKey):
        return (key.kind, *flatten_key(key.left), *flatten_key(key.right))
    return (key.kind, *key.inputs)


@dataclass(frozen=True, eq=False)
class LevelBasis:
    """One bucket per level (text or numbers; null is the missing level), and a last one for unseen levels."""

    input: str
    levels: pa.Array
    kind: Literal["levels"] = "levels"

    @property
    def size(self) -> int:
        return len(self.levels) + 1

    @cached_property
    def bucket_by_value(self) -> dict[Any, int]:
        """The bucket of each level, and of each alias that is not itself a level."""
        buckets: dict[Any, int] = {}
        if is_text(self.levels.type):
            indices = pc.indices_nonzero(
                pc.match_substring_regex(self.levels, r"(?i)^([0-9.: +-]+|true|false)$|^\s|\s$")
            )
            texts = self.levels.take(indices)
            for pattern, replacement in _LEVEL_ALIAS_RULES if len(indices) else ():
                matches = pc.match_substring_regex(texts, pattern)
                aliases = pc.replace_substring_regex(texts.filter(matches), pattern, replacement)
                buckets.update(zip(aliases.to_pylist(), indices.filter(matches).to_pylist(), strict=True))
        buckets.update(zip(self.levels.to_pylist(), range(len(self.levels)), strict=True))
        return buckets

    @cached_property
    def bucket_by_casefolded(self) -> dict[str, int]:
        """The bucket of each casefolded level. Text that matches several levels maps to the unseen bucket."""
        buckets: dict[str, int] = {}
        for level, bucket in self.bucket_by_value.items() if is_text(self.levels.type) else ():
            if level is not None and buckets.setdefault(key := casefold_text(level), bucket) != bucket:
                buckets[key] = self.size - 1
        return buckets

    def get_bucket(self, level: Any) -> int:
        """Return the bucket of an exact match, else of a unique casefolded match, else the unseen bucket."""
        if (bucket := self.bucket_by_value.get(level)) is not None:
            return bucket
        if isinstance(level, str):
            return self.bucket_by_casefolded.get(casefold_text(level), self.size - 1)
        return self.size - 1

    def get_buckets(self, levels: pa.Array) -> Ints:
        values = levels.to_pylist()
        buckets = np.fromiter(map(self.bucket_by_value.get, values, repeat(self.size - 1)), np.int32, len(values))
        if is_text(levels.type):
            unseen_indices = np.flatnonzero(buckets == self.size - 1).tolist()
            unmatched_indices = [index for index in unseen_indices if values[index] is not None]
            if not unmatched_indices:
                return buckets
            texts = map(casefold_text, map(values.__getitem__, unmatched_indices))
            buckets[unmatched_indices] = list(map(self.bucket_by_casefolded.get, texts, repeat(self.size - 1)))
        return buckets


@dataclass(frozen=True, eq=False)
class BinBasis:
    """One bucket per right-closed interval ending at an edge, one above the last edge, and one for missing values."""

    input: str
    edges: Floats
    kind: Literal["bins"] = "bins"

    @property
    def size(self) -> int:
        return len(self.edges) + 2


@dataclass(frozen=True, eq=False)
class KnotBasis:
    """Maps a number to a fractional knot index, clipped to the end knots. Missing values map to `len(knots)`."""

    input: str
    knots: Floats
    kind: Literal["knots"] = "knots"

    @property
    def size(self) -> int:
        return len(self.knots) + 1


@dataclass(frozen=True, eq=False)
class PairBasis:
    """One bucket per key (`left_bucket * width + right_bucket`), and a last one for unseen combinations."""

    left: BasisKey | PairKey
    right: BasisKey
    width: int
    keys: Ints
    kind: Literal["pair"] = "pair"

    @property
    def size(self) -> int:
        return len(self.keys) + 1

    @cached_property
    def index(self) -> "pd.Index[int]":
        index = pd.Index(self.keys)
        index.get_indexer(index[:1])  # pandas builds its hash table on first use, which is not thread-safe.
        return index


@dataclass(frozen=True, eq=False)
class WordBasis:
    """One bucket per substring. A row is in the bucket of every substring that it contains.

    Text is casefolded first if `is_casefolded`. Otherwise only ASCII letters are lowercased.
    """

    input: str
    substrings: tuple[str, ...]
    is_casefolded: bool = True
    kind: Literal["words"] = "words"

    @property
    def size(self) -> int:
        return len(self.substrings)


@dataclass(frozen=True, eq=False)
class TokenBasis:
    """One bucket per token: a tag delimited by `separator`, or else a word, a bigram or a character n-gram.

    `lengths` lists the n-gram lengths. For free text, a row's sum is divided by `sqrt(1 + matched token count)`.
    """

    input: str
    tokens: tuple[str, ...]
    separator: str | None
    lengths: tuple[int, ...]
    kind: Literal["tokens"] = "tokens"

    @property
    def size(self) -> int:
        return len(self.tokens)

    @cached_property
    def bucket_by_value(self) -> dict[str, int]:
        return {token: bucket for bucket, token in enumerate(self.tokens)}


@dataclass(frozen=True, eq=False)
class GridBasis:
    """One bucket per node of several grids that have their origin at `low` and the spacings in `steps`.

    Points are clipped to the range from `low` to `high`. Each pair is (latitude, longitude).
    """

    latitude: str
    longitude: str
    low: tuple[float, float]
    high: tuple[float, float]
    steps: tuple[tuple[float, float], ...]
    nodes: Floats
    kind: Literal["grid"] = "grid"

    @property
    def size(self) -> int:
        return len(self.nodes)

    @cached_property
    def bucket_by_value(self) -> dict[float, int]:
        return {node: bucket for bucket, node in enumerate(self.nodes.tolist())}


Basis = LevelBasis | BinBasis | KnotBasis | PairBasis | WordBasis | TokenBasis | GridBasis


def get_token_basis(bases: Mapping[AnyBasisKey, Basis], name: str) -> TokenBasis | None:
    """Return the basis of the input's words or tags, if `bases` has one."""
    basis = bases.get(BasisKey("tokens", name)) or bases.get(BasisKey("tags", name))
    return basis if isinstance(basis, TokenBasis) else None
