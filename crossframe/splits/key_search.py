"""Search for the keys that group rows. The search nominates keys, and `AgreementTest` decides."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from scipy import special

from crossframe.splits.agreement import (
    MAX_CHANCE_FRACTION,
    Agreement,
    AgreementTest,
    ValueHasher,
    count_peers,
    is_significant,
)
from crossframe.stats.selection import compute_critical_z
from crossframe.table.hashing import mix_hash
from crossframe.utils.arrays import Floats, Hashes, Ints, make_chunk_slices, safe_divide
from crossframe.utils.parallel import map_parallel

# Sample sizes, which bound the running time: for the columns' match rates, for a test, and for a step of the search.
_PROFILE_ROWS, _TEST_ROWS, _SEARCH_ROWS = 2**15, 2**13, 2**11
_SEED_COUNT = 3

_Key = list[int]  # Indices into `_KeySearch._inputs`.


def find_keys(
    hasher: ValueHasher, inputs: list[str], date_inputs: set[str], declared_inputs: set[str]
) -> list[Agreement]:
    """Return the subsets of `inputs` that pass the agreement test, by descending score."""
    outcome_hashes = hasher.hash_values(None)
    if not any(len(_find_repeated_hashes(hashes)) for hashes in (outcome_hashes[:_SEARCH_ROWS], outcome_hashes)):
        return []
    return _KeySearch(hasher, inputs, date_inputs, declared_inputs).find_keys()


class _KeySearch:
    """`_match_rates` holds the probability that two rows match on each of `_inputs`, in ascending order."""

    def __init__(
        self, hasher: ValueHasher, inputs: list[str], date_inputs: set[str], declared_inputs: set[str]
    ) -> None:
        self._hasher, self._row_count, self._declared_inputs = hasher, hasher.table.n_rows, declared_inputs
        self._is_sampled = self._row_count > _PROFILE_ROWS
        rows: Ints | slice = slice(None)
        if self._is_sampled:
            rows = np.sort(np.random.default_rng(0).choice(self._row_count, _PROFILE_ROWS, replace=False))
        outcome_hashes = mix_hash(hasher.hash_values(None, rows))
        sample_pairs = math.comb(len(outcome_hashes), 2)
        max_seed_pairs = sample_pairs * _SEARCH_ROWS / self._row_count  # Larger clusters do not fit in a sample.

        def profile_input(name: str) -> tuple[float, int, float, str]:
            """The sum of the hashes breaks ties, so that the order of the inputs does not depend on their names."""
            hashes = hasher.hash_values(name, rows)
            pair_count = _count_pairs(hashes[None])[0]
            agreeing_count = _count_pairs((hashes + outcome_hashes)[None])[0] if 0 < pair_count < max_seed_pairs else 0
            return pair_count, int(hashes.sum()), agreeing_count, name

        profiles = [
            profile
            for profile in sorted(map_parallel(profile_input, inputs, self._row_count))
            if profile[0] < sample_pairs
        ]
        self._varying_count = len(profiles)
        profiles = [profile for profile in profiles if profile[0] or self._is_sampled]
        self._inputs = [profile[3] for profile in profiles]
        self._is_date = [name in date_inputs for name in self._inputs]
        input_pairs, agreeing_pairs = (np.array([profile[index] for profile in profiles]) for index in (0, 2))
        self._match_rates: Floats = np.maximum(input_pairs / sample_pairs, 1 / math.comb(self._row_count, 2))
        self._outcome_match_rate = max(_count_pairs(outcome_hashes[None])[0], 1) / sample_pairs
        excess = _compute_excess(agreeing_pairs, input_pairs, self._outcome_match_rate)
        # On a large table, the search starts only from inputs with significant agreement, to save a pass over the rows.
        is_seed = (input_pairs < max_seed_pairs) & ((excess > 0) | (not self._is_sampled))
        self._seeds = [
            index for index in np.argsort(-safe_divide(excess, input_pairs), kind="stable").tolist() if is_seed[index]
        ]
        self._full_test = AgreementTest(hasher, slice(None), self._varying_count, declared_inputs)

    def find_keys(self) -> list[Agreement]:
        """Search from blocks of inputs, and from the single inputs within whose values the outcome agrees most."""
        agreements = [agreement for block in self._list_blocks() for agreement in self._search_from_block(block)]
        for seed in self._seeds[:_SEED_COUNT]:
            rows, test = self._sample_clusters([seed])
            agreements += self._test_keys(self._extend_key([seed], rows), test)
        agreements.sort(key=lambda agreement: (-agreement.score, -len(agreement.key.inputs)))
        # A subset of a better key would add mostly chance matches.
        return [
            agreement
            for index, agreement in enumerate(agreements)
            if not any(set(agreement.key.inputs) <= set(better.key.inputs) for better in agreements[:index])
        ]

    def _list_blocks(self) -> list[_Key]:
        """Return two disjoint sets of inputs, each just selective enough that no two rows match on it by chance.

        Copies that differ in one input match on one of the sets. Dates come last, as they often record the load.
        """
        remaining = sorted(range(len(self._inputs)), key=lambda index: self._is_date[index])
        blocks: list[_Key] = []
        while remaining and len(blocks) < 2 and [] not in blocks:
            blocks.append([])
            while remaining and self._estimate_chance_pairs(blocks[-1]) > 1:
                blocks[-1].append(remaining.pop(0))
        return blocks

    def _search_from_block(self, block: _Key) -> Iterator[Agreement]:
        """Match all rows on `block`, so that even one copy is found."""
        chunks = make_chunk_slices(self._row_count, 8)
        hashes = np.concatenate(map_parallel(lambda chunk: self._hash_key(block, chunk), chunks, self._row_count))
        if not len(repeated_hashes := _find_repeated_hashes(hashes)):
            return
        if len(repeated_hashes) > _PROFILE_ROWS:
            rows, test = self._sample_clusters(block)
        else:
            rows, test = np.flatnonzero(pd.Series(hashes).isin(repeated_hashes)), self._full_test
        key_sequences: list[Iterable[_Key]] = [self._extend_key(block, rows), [list(range(len(self._inputs)))]]
        for keys in key_sequences:
            if test is self._full_test and self._is_sampled:
                keys = (key for key in keys if self._exceeds_chance(key, block, rows))
            yield from self._test_keys(keys, test)

    def _test_keys(self, keys: Iterable[_Key], test: AgreementTest) -> Iterator[Agreement]:
        """Test a sequence of growing keys, until the score falls."""
        best_score = 0.0
        for key in keys:
            agreement = test.test_inputs(tuple(self._inputs[index] for index in key))
            if best_score and (agreement is None or agreement.score < best_score):
                return
            if agreement:
                best_score = agreement.score
                yield agreement

    def _extend_key(self, key: _Key, rows: Ints) -> Iterator[_Key]:
        """Yield growing keys. Each step adds the input on which the matching `rows` agree most significantly."""
        clusters = self._hash_key(key, rows)
        selected = _select_clusters(clusters)
        rows, clusters = rows[selected], clusters[selected]
        values = np.array([self._hasher.hash_values(name, rows) for name in self._inputs])
        indices, key, is_plausible = np.arange(len(values)), [], True
        while len(clusters):
            pair_count, retained_pairs = _count_pairs(clusters[None])[0], _count_pairs(values + clusters)
            is_new = retained_pairs < pair_count
            key = sorted(key + indices[~is_new].tolist())
            if key and is_plausible:
                yield key
            values, indices, retained_pairs = values[is_new], indices[is_new], retained_pairs[is_new]
            rates = self._match_rates[indices]
            excess = _compute_excess(retained_pairs, pair_count, rates)
            if excess.max(initial=0) <= 0:
                return
            best = np.argmax(excess / np.sqrt(rates))
            # The test would fail if independence explained most of the pairs that the best input retains.
            is_plausible = retained_pairs[best] > 2 * (pair_count - retained_pairs[best]) * rates[best]
            # Inputs that remove few pairs are added in the same step, which shortens the search on wide tables.
            is_mild = (excess > 0) & (retained_pairs > (1 - MAX_CHANCE_FRACTION) * pair_count)
            for index in [best] if is_mild[best] else [best, *np.flatnonzero(is_mild)]:
                clusters = mix_hash(clusters + values[index])
            selected = _select_clusters(clusters)
            values, clusters = values[:, selected], clusters[selected]

    def _exceeds_chance(self, key: _Key, block: _Key, rows: Ints) -> bool:
        """Poisson test of the matches among `rows` against independent inputs, which is cheaper than the full test."""
        block_pairs, pair_count = _count_pairs(np.array([self._hash_key(block, rows), self._hash_key(key, rows)]))
        expected = self._estimate_chance_pairs(key)
        if self._match_rates[block].min(initial=1) * math.comb(_PROFILE_ROWS, 2) < 1:  # Too low to measure in a sample.
            expected = block_pairs * self._match_rates[[index for index in key if index not in block]].prod()
        p_value = special.gammainc(pair_count, expected) if pair_count else 1.0
        return is_significant(p_value, len(self._inputs), min(len(key), len(self._inputs) - len(key)))

    def _estimate_chance_pairs(self, key: _Key) -> float:
        return float(math.comb(self._row_count, 2) * self._outcome_match_rate * self._match_rates[key].prod())

    def _sample_clusters(self, key: _Key) -> tuple[Ints, AgreementTest]:
        """Return about `_TEST_ROWS` rows, and their test. Sampling by the values of `key` keeps its clusters whole."""
        rows: Ints = np.arange(self._row_count)
        if self._row_count <= 2 * _TEST_ROWS:
            return rows, self._full_test
        names: list[str | None] = [self._inputs[index] for index in key]
        for name in names or [None]:
            if len(rows) > 2 * _TEST_ROWS:
                hashes = self._hasher.hash_values(name, rows if len(rows) < self._row_count else slice(None))
                hashes = ~hashes  # The hash of 0, a common value, is 0.
                rows = rows[hashes <= max(hashes.min(), np.uint64(2**64 * _TEST_ROWS // len(rows)))]
        return rows, AgreementTest(self._hasher, rows, self._varying_count, self._declared_inputs)

    def _hash_key(self, key: _Key, rows: Ints | slice) -> Hashes:
        """Hash the outcome and the inputs of `key`."""
        hashes = self._hasher.hash_values(None, rows)
        for index in key:
            hashes = mix_hash(hashes) + self._hasher.hash_values(self._inputs[index], rows)
        return hashes


def _compute_excess(successes: Floats, trials: Floats | float, rate: Floats | float) -> Floats:
    """Return a lower confidence bound on the number of `successes` beyond `trials * rate`."""
    excess: Floats = successes - trials * rate - compute_critical_z() * np.sqrt(trials * rate * (1 - rate))
    return excess


def _count_pairs(hashes: Hashes) -> Floats:
    """Return the number of pairs of equal values in each row of the matrix `hashes`."""
    if not hashes.size:
        return np.zeros(len(hashes))
    hashes = np.sort(hashes, axis=1)
    is_run_start = np.ones(hashes.shape, bool)
    np.not_equal(hashes[:, 1:], hashes[:, :-1], out=is_run_start[:, 1:])
    starts = np.flatnonzero(is_run_start)
    sizes = np.diff(starts, append=hashes.size)
    row_starts = np.searchsorted(starts, np.arange(len(hashes)) * hashes.shape[1])
    pair_counts: Floats = np.add.reduceat(sizes * (sizes - 1), row_starts) / 2
    return pair_counts


def _find_repeated_hashes(hashes: Hashes) -> Hashes:
    """Return each value of `hashes` once for each occurrence after its first."""
    hashes = np.sort(hashes)
    repeated: Hashes = hashes[1:][hashes[1:] == hashes[:-1]]
    return repeated


def _select_clusters(clusters: Hashes) -> Ints:
    """Return the indices of about `_SEARCH_ROWS` rows, in whole clusters of at least two rows."""
    rows = np.flatnonzero(count_peers(clusters))
    if len(rows) <= _SEARCH_ROWS:
        return rows
    selected_rows: Ints = rows[clusters[rows] <= np.partition(clusters[rows], _SEARCH_ROWS)[_SEARCH_ROWS]]
    return selected_rows
