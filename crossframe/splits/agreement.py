"""The test for groups: whether rows that match on a key agree in outcome more than chance matches would.

The outcome is treated as one more column. For each column, the *near misses* are the pairs of rows that match on all
the other columns but not on that one. Multiplied by the odds of matching on it, they estimate the number of chance
matches. Unlike a product of marginal frequencies, this estimate is valid for correlated columns.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse import coo_array, csgraph

from crossframe.stats.selection import SELECTION_ALPHA
from crossframe.table.encoded import EncodedTable
from crossframe.table.hashing import hash_numbers, hash_rows, hash_texts, mix_hash
from crossframe.utils.arrays import Bools, Floats, Hashes, Ints, gather_values, make_chunk_slices, safe_divide
from crossframe.utils.parallel import MemoCache

MAX_GROUP_ROWS = 25  # A larger cluster is a category, whose level recurs in new rows, unless its rows are copies.
MAX_CHANCE_FRACTION = 0.2
_MAX_CHANCE_FRACTION_OF_COPIES = 0.5  # Grouping chance copies leaves every column encoded, so it costs less.


@dataclass(frozen=True)
class RowKey:
    """The `inputs` that identify a group, plus the outcome if rows of distinct groups can have equal inputs."""

    inputs: tuple[str, ...]
    includes_outcome: bool

    @property
    def columns(self) -> tuple[str | None, ...]:
        """The `inputs`, and None for the outcome if it is included."""
        return (*self.inputs, None) if self.includes_outcome else self.inputs

    def hash_rows(self, table: EncodedTable) -> Hashes:
        hashes = hash_rows(table.columns, self.inputs)
        return mix_hash(hashes + hash_outcome(table) if self.includes_outcome else hashes)


@dataclass(frozen=True)
class Agreement:
    """A `key` that passed the test. `score` is the fraction of rows that it groups, net of chance matches."""

    key: RowKey
    score: float
    are_copies: bool


def hash_outcome(table: EncodedTable) -> Hashes:
    """Hash each row's outcome. Several targets are first combined in a weighted sum."""
    values = (
        table.outcome[0]
        if len(table.outcome) == 1
        else np.einsum("t,tr->r", np.arange(1.0, len(table.outcome) + 1), table.outcome)
    )
    if table.durations is not None:
        values = values + math.pi * table.durations
    hashes = np.empty(table.n_rows, np.uint64)
    for chunk in make_chunk_slices(table.n_rows, 8):
        hashes[chunk] = hash_numbers(values[chunk])
    return hashes


def count_peers(hashes: Hashes) -> Ints:
    """Return, for each row, the number of other rows with the same hash. The low bits of `hashes` are ignored."""
    # One sort of each hash packed with its row index is several times faster than a hash table.
    index_mask = np.uint64(2 ** len(hashes).bit_length() - 1)
    keys = hashes & ~index_mask | np.arange(len(hashes), dtype=np.uint64)
    keys.sort()
    sizes = np.diff(np.flatnonzero((keys[1:] ^ keys[:-1]) > index_mask) + 1, prepend=0, append=len(keys))
    peers = np.empty(len(keys), np.intp)
    peers[(keys & index_mask).view(np.int64)] = np.repeat(sizes - 1, sizes)
    return peers


def is_significant(p_value: float, input_count: int, choice_count: int) -> bool:
    """Apply a Bonferroni correction for a search that chose `choice_count` of `input_count` inputs."""
    return bool(p_value <= SELECTION_ALPHA * float(input_count) ** -choice_count)


class ValueHasher:
    """Hashes the values of one column of `table` in any subset of its rows. The name None denotes the outcome."""

    def __init__(self, table: EncodedTable) -> None:
        self.table, self._outcome_hashes = table, hash_outcome(table)
        self._level_hash_cache: MemoCache[str, Hashes] = MemoCache()

    def hash_values(self, name: str | None, rows: Ints | slice = slice(None)) -> Hashes:
        if name is None:
            return self._outcome_hashes[rows]
        columns = self.table.columns
        if name not in columns.numbers:
            levels = columns.levels[name]
            level_hashes = self._level_hash_cache.get_or_compute(
                name, lambda _: mix_hash(hash_texts(levels.dictionary))
            )
            return gather_values(level_hashes, levels.codes[rows])
        numbers = columns.numbers[name][rows]
        hashes = np.empty(len(numbers), np.uint64)
        for chunk in make_chunk_slices(len(numbers), 8):
            hashes[chunk] = hash_numbers(numbers[chunk])
        return hashes


class AgreementTest:
    """Tests keys on `rows` of a table, which has `input_count` inputs that a key may include.

    A key fails if it would group the rows by one of `declared_inputs` alone, unless they are copies.
    """

    def __init__(self, hasher: ValueHasher, rows: Ints | slice, input_count: int, declared_inputs: set[str]) -> None:
        self._hasher, self._table, self._rows = hasher, hasher.table, rows
        self._input_count, self._declared_inputs = input_count, declared_inputs
        self._row_count = len(hasher.hash_values(None, rows))
        self._result_cache: MemoCache[tuple[str, ...], Agreement | None] = MemoCache()
        self._hash_cache: MemoCache[str | None, Hashes] = MemoCache()
        self._peer_cache: MemoCache[str | None, Ints] = MemoCache()

    def test_inputs(self, inputs: tuple[str, ...]) -> Agreement | None:
        """Test `inputs` alone, which cannot leak the outcome through the folds, and then with the outcome."""
        return self._result_cache.get_or_compute(inputs, self._test_inputs)

    def _test_inputs(self, inputs: tuple[str, ...]) -> Agreement | None:
        input_hashes = self._combine_hashes(inputs)
        input_peers, peers = count_peers(input_hashes), count_peers(input_hashes + self._get_hashes(None))
        if not peers.any():
            return None
        # Where the inputs determine the outcome, adding it to the key would only hide the chance matches.
        agreement = self._test_key(RowKey(inputs, False), input_peers, peers)
        if agreement is None and peers.sum() < (1 - MAX_CHANCE_FRACTION) * input_peers.sum():
            is_near_complete = 2 * len(inputs) > self._input_count
            if is_near_complete or (len(inputs) > 1 and self._is_identifier(None, peers)):
                agreement = self._test_key(RowKey(inputs, True), input_peers, peers)
        return None if agreement is None or self._is_smooth_function(inputs) else agreement

    def label_groups(self, agreements: list[Agreement]) -> Ints:
        """Return each row's group index, from the connected components of the rows that match on any key."""
        labels = self._label_clusters(agreements[0])
        for agreement in agreements[1:]:
            other_labels, label_count = self._label_clusters(agreement), labels.max() + 1
            node_count = label_count + other_labels.max() + 1
            graph = coo_array((np.ones(len(labels)), (labels, label_count + other_labels)), (node_count, node_count))
            labels = csgraph.connected_components(graph, directed=False)[1][labels]
        return labels

    def _label_clusters(self, agreement: Agreement) -> Ints:
        """Return each row's cluster index. A row whose key values are common enough to match by chance is alone."""
        hashes = self._combine_hashes(agreement.key.columns)
        is_eligible = self._find_eligible_rows(agreement.key, count_peers(hashes), agreement.are_copies)
        labels: Ints = pd.factorize(np.where(is_eligible, hashes, np.arange(len(hashes), dtype=np.uint64)))[0]
        return labels

    def find_identifiers(self, inputs: tuple[str, ...], key_peers: Ints) -> list[str]:
        """Return the categorical `inputs` whose levels each hold about one cluster. `key_peers` is by row."""
        return [name for name in inputs if name in self._table.columns.levels and self._is_identifier(name, key_peers)]

    def _is_identifier(self, name: str | None, key_peers: Ints) -> bool:
        is_matched = key_peers > 0
        return bool(np.mean(key_peers[is_matched] / self._get_peers(name)[is_matched]) > 1 - MAX_CHANCE_FRACTION)

    def _test_key(self, key: RowKey, input_peers: Ints, peers: Ints) -> Agreement | None:
        """`input_peers` match a row on `key.inputs`, and `peers` also on the outcome."""
        key_peers = peers if key.includes_outcome else input_peers
        are_copies = len(key.inputs) == self._input_count and (
            key.includes_outcome or not self.find_identifiers(key.inputs, key_peers)
        )
        if not 1 < len(key.inputs) == self._input_count and any(
            self._is_identifier(name, key_peers) for name in self._declared_inputs.intersection(key.inputs)
        ):
            return None
        max_fraction = _MAX_CHANCE_FRACTION_OF_COPIES if are_copies else MAX_CHANCE_FRACTION
        if key.includes_outcome:
            max_fraction **= 2  # Any signal makes equal outcomes likelier for equal inputs.
        is_eligible = self._find_eligible_rows(key, key_peers, are_copies)
        weights = is_eligible / np.maximum(key_peers, 1)  # Each row counts once, whatever its cluster's size.
        match_count = float((weights * peers).sum())
        if match_count <= (1 - max_fraction) * (weights * key_peers).sum():
            return None
        category_row_count = np.count_nonzero((peers >= MAX_GROUP_ROWS) & (peers == input_peers))
        if not are_copies and category_row_count > MAX_CHANCE_FRACTION * match_count:
            return None
        max_count = max_fraction * match_count
        chance_count = self._estimate_chance_matches((None, *reversed(key.inputs)), peers, weights, max_count)
        if chance_count > max_count:
            return None
        if not key.includes_outcome:
            # An outcome that is a function of the inputs has no near misses, so the inputs must match beyond chance.
            max_count = max(
                _MAX_CHANCE_FRACTION_OF_COPIES * (weights * key_peers).sum(), -2 * math.log(SELECTION_ALPHA)
            )
            if self._estimate_chance_matches(key.inputs, key_peers, weights, max_count) > max_count:
                return None
        if special.gammainc(match_count / 2, chance_count / 2) > SELECTION_ALPHA:
            return None
        # Either the outcome agrees within the key's clusters, or all columns agree within one column's clusters.
        anchor, *others = sorted((*key.inputs, None), key=lambda name: int(self._get_peers(name)[is_eligible].sum()))
        tests: list[tuple[Ints, list[str | None], int]] = [
            (input_peers, [None], len(key.inputs)),
            (self._get_peers(anchor), others, self._input_count - len(key.inputs)),
        ]
        if not any(
            is_significant(self._compute_p_value(trial_peers, peers, names, is_eligible), self._input_count, choices)
            for trial_peers, names, choices in tests
        ):
            return None
        return Agreement(key, (match_count - 2 * chance_count) / self._row_count, are_copies)

    def _estimate_chance_matches(
        self, names: tuple[str | None, ...], peers: Ints, weights: Floats, max_count: float
    ) -> float:
        """Return the largest estimate from the near misses on one of `names`, or the first above `max_count`."""
        chance_count, hashes = 0.0, self._combine_hashes(names)
        for name in names:
            near_misses, value_peers = count_peers(hashes - self._get_hashes(name)) - peers, self._get_peers(name)
            odds = safe_divide(value_peers - peers, self._row_count - 1 - value_peers)
            chance_count = max(chance_count, float((weights * near_misses * odds).sum()))
            if chance_count > max_count:
                break
        return chance_count

    def _find_eligible_rows(self, key: RowKey, key_peers: Ints, are_copies: bool) -> Bools:
        """Return the mask of rows that expect under one chance match, if the key's columns are independent."""
        n_rows, is_small = self._row_count, key_peers < MAX_GROUP_ROWS
        # Discounting a row's own cluster under a key with the outcome would select the clusters that agree.
        own_peers = 0 if key.includes_outcome else np.where(is_small, key_peers, 0)
        expected_matches: Floats = np.full(n_rows, float(n_rows))
        for name in key.columns:
            expected_matches *= (self._get_peers(name) - own_peers) / n_rows
            if expected_matches.max() < 1:
                break
        return (expected_matches < 1) & (is_small | are_copies)

    def _compute_p_value(self, trial_peers: Ints, peers: Ints, names: list[str | None], is_eligible: Bools) -> float:
        """Binomial test of how many `trial_peers` also match on the columns `names`, and so are `peers`."""
        trial_peers = trial_peers[is_eligible]
        expected_peers = trial_peers.astype(np.float64)
        for name in names:
            expected_peers *= self._get_peers(name)[is_eligible] / (self._row_count - 1)
        # Only disjoint pairs are independent trials.
        successes = np.count_nonzero(peers[is_eligible]) / 2
        trials = successes * trial_peers.sum() / peers[is_eligible].sum()
        return float(special.betainc(successes, trials - successes + 1, expected_peers.sum() / trial_peers.sum()))

    def _is_smooth_function(self, inputs: tuple[str, ...]) -> bool:
        """Whether `inputs` is one number whose adjacent values have similar outcomes, so that it is no identifier."""
        if len(inputs) > 1 or inputs[0] not in self._table.columns.numbers:
            return False
        index = np.unique(self._table.columns.numbers[inputs[0]][self._rows], return_inverse=True)[1]
        means = np.array([np.bincount(index, target) for target in self._table.outcome[:, self._rows]]) / np.bincount(
            index
        )
        return bool((np.diff(means) ** 2).sum() < MAX_CHANCE_FRACTION * 2 * means.shape[1] * means.var(axis=1).sum())

    def _combine_hashes(self, names: Iterable[str | None]) -> Hashes:
        hashes = np.zeros(self._row_count, np.uint64)
        for name in names:
            hashes += self._get_hashes(name)
        return hashes

    def _get_hashes(self, name: str | None) -> Hashes:
        """Return a column's hashes, salted so that those of several columns can be summed."""
        salt = np.uint64(0 if name is None else zlib.crc32(name.encode(errors="replace")))
        return self._hash_cache.get_or_compute(
            name, lambda _: mix_hash(self._hasher.hash_values(name, self._rows) + salt)
        )

    def _get_peers(self, name: str | None) -> Ints:
        return self._peer_cache.get_or_compute(name, lambda _: count_peers(self._get_hashes(name)))
