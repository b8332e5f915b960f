"""Record linkage between the champion's table (`old`) and the challenger's (`new`), by key or by unchanged columns."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from crossframe.gate.training_rows import RowSample, TrainingRows, is_in
from crossframe.table.hashing import disambiguate_duplicates, hash_to_unit_interval, mix_hash
from crossframe.utils.arrays import Bools, Hashes, Ints

_MAX_ROWS = 1_000_000
_MIN_PROBE_ROWS = 20_000
_RANDOM_SUBSET_COUNT = 24
_MIN_PAIRS = 10
_MAX_COLLISION_RATE = 0.2  # Above this rate of chance matches, values do not identify rows.
_MIN_AGREEMENT_RATE = 0.95  # A column is unchanged if it is equal in this fraction of the matched pairs.
_ALIGNMENT_WINDOW_ROWS = 64


class _Pairs(NamedTuple):
    """Row `old_indices[i]` of the old sample matches row `new_indices[i]` of the new one."""

    old_indices: Ints
    new_indices: Ints


@dataclass(frozen=True)
class RowMatching:
    """Coordinated samples of two tables, in which row `old_indices[i]` of `old` is row `new_indices[i]` of `new`.

    Rows were matched on `columns`, which are the user's key if `is_key`. `changed_columns` differ within matched
    pairs. There are no pairs unless `is_identifiable`. `removed` marks old rows with no match or duplicate in `new`.
    `edited` marks the rows of `new` that are removed rows with other values in some inputs.
    """

    old: RowSample
    new: RowSample
    old_indices: Ints
    new_indices: Ints
    columns: tuple[str, ...]
    changed_columns: tuple[str, ...]
    is_key: bool
    is_identifiable: bool
    removed: Bools
    edited: Bools

    @property
    def added(self) -> Bools:
        """Mask of the rows of `new` that have no match."""
        return ~_make_mask(self.new_indices, len(self.new))

    @property
    def unseen(self) -> Bools:
        """Mask of the weighted rows of `new` that neither match nor duplicate a row that the champion was fitted on."""
        was_fitted = self.old.weight > 0
        is_unseen = ~_make_mask(self.new_indices[was_fitted[self.old_indices]], len(self.new)) & (self.new.weight > 0)
        old_hashes = self.old.hash_rows(self.columns, with_outcome=True)
        if self.is_identifiable and compute_duplicate_rate(old_hashes) < _MAX_COLLISION_RATE:
            is_unseen &= ~is_in(self.new.hash_rows(self.columns, with_outcome=True), old_hashes[was_fitted])
        return is_unseen


def match_rows(old_rows: TrainingRows, new_rows: TrainingRows, key: Sequence[str]) -> RowMatching:
    old_probe, new_probe = _draw_probe_sample(old_rows, seed=1), _draw_probe_sample(new_rows, seed=2)
    shared_columns = tuple(name for name in new_probe.value_hashes if name in old_probe.value_hashes)
    time_column = new_rows.version.split.time if new_rows.version.split else None
    is_key = bool(key) and {*key} <= {*shared_columns}
    columns = tuple(key) if is_key else _find_unchanged_columns(old_probe, new_probe, shared_columns, time_column)
    inputs_identify_rows = compute_duplicate_rate(old_probe.hash_rows(columns)) < _MAX_COLLISION_RATE
    old, new = draw_coordinated_samples(
        old_rows, new_rows, lambda rows: rows.hash_rows(columns, with_outcome=not inputs_identify_rows)
    )
    values_identify_rows = _are_rows_identifiable(old_probe, columns)

    pairs, is_identifiable = None, True
    has_all_rows = len(old) == old_rows.n_rows and len(new) == new_rows.n_rows
    if has_all_rows and not inputs_identify_rows:
        pairs = _match_by_position(old.hash_rows(columns), new.hash_rows(columns))
    if pairs is None:
        pairs = _match_by_values(old, new, columns, is_key)
        # If rows were only appended, the counts of equal rows determine the new ones, even with many duplicates.
        is_append_only = len(pairs.old_indices) > 0.99 * len(old) > 0
        is_identifiable = is_key or is_append_only or values_identify_rows
    if not is_identifiable:
        pairs = _Pairs(np.empty(0, np.intp), np.empty(0, np.intp))

    agreement = _compute_agreement_rates(old, new, shared_columns, pairs)
    changed_columns = tuple(
        name for name in shared_columns if len(pairs.old_indices) and agreement[name] < _MIN_AGREEMENT_RATE
    )
    removed = ~_make_mask(pairs.old_indices, len(old))
    if values_identify_rows:
        unmatched_hashes = old.take(removed).hash_rows(columns, with_outcome=True)
        removed[removed] = ~is_in(unmatched_hashes, new.hash_rows(columns, with_outcome=True))
    edited = ~_make_mask(pairs.new_indices, len(new)) & is_identifiable & (not is_key)
    edited[edited] = _mark_edited_rows(old.take(removed), new.take(edited), columns, time_column)
    return RowMatching(old, new, *pairs, columns, changed_columns, is_key, is_identifiable, removed, edited)


def _mark_edited_rows(removed: RowSample, added: RowSample, columns: tuple[str, ...], time_column: str | None) -> Bools:
    """Match the unmatched rows on fewer columns, since a correction may have changed a column in those rows only."""
    if min(len(removed), len(added)) >= _MIN_PAIRS:
        rng = np.random.default_rng(0)
        probes = (rows.take(rng.random(len(rows)) < _get_probe_fraction(len(rows))) for rows in (removed, added))
        if (unchanged_columns := _find_unchanged_columns(next(probes), next(probes), columns, time_column)) != columns:
            return _make_mask(_match_by_values(removed, added, unchanged_columns, False).new_indices, len(added))
    return np.zeros(len(added), bool)


def draw_coordinated_samples(
    old: TrainingRows, new: TrainingRows, hash_rows: Callable[[RowSample], Hashes]
) -> tuple[RowSample, RowSample]:
    """Sample two tables by row hash, so that a row that is in both tables is in both samples or in neither."""
    fraction = _MAX_ROWS / max(old.n_rows, new.n_rows)

    def select_rows(rows: RowSample) -> Bools:
        if fraction >= 1:
            return np.ones(len(rows), bool)
        return hash_to_unit_interval(mix_hash(hash_rows(rows))) < fraction

    return old.sample_rows(select_rows), new.sample_rows(select_rows)


def compute_duplicate_rate(hashes: Hashes) -> float:
    """Return the fraction of rows that have a duplicate: the Good-Turing probability that a new row would have one."""
    return float(pd.Series(hashes).duplicated(keep=False).mean()) if len(hashes) else 1.0


def _get_probe_fraction(row_count: int) -> float:
    """Return a sampling fraction at which two independent samples have several hundred rows in common."""
    return max(_MIN_PROBE_ROWS, 30 * math.sqrt(row_count)) / row_count


def _draw_probe_sample(rows: TrainingRows, seed: int) -> RowSample:
    fraction = _get_probe_fraction(rows.n_rows)
    rng = np.random.default_rng(seed)
    return rows.sample_rows(lambda partition: rng.random(len(partition)) < fraction)


def _find_unchanged_columns(
    old: RowSample, new: RowSample, shared_columns: tuple[str, ...], time_column: str | None
) -> tuple[str, ...]:
    """Drop from `shared_columns` those, such as an export timestamp, without which significantly more rows match.

    Rows that match on a subset of the columns may be one entity at two times. So unless the subset has `time_column`
    and most other columns, the matched rows must also have consistent outcomes.
    """
    old, new = (
        rows.take(_mark_first_occurrences(rows.hash_rows(shared_columns, with_outcome=True))) for rows in (old, new)
    )

    def match_on_columns(columns: Sequence[str]) -> tuple[float, _Pairs]:
        """Return the number of matches beyond chance, and the pairs."""
        old_hashes = old.hash_rows(columns)
        needs_outcome = compute_duplicate_rate(old_hashes) > 0.5
        if needs_outcome:
            old_hashes = old.hash_rows(columns, with_outcome=True)
        pairs, collision_rate = _match_unique_rows(old_hashes, new.hash_rows(columns, needs_outcome))
        excess_count = _compute_excess_count(len(pairs.old_indices), collision_rate * len(new))
        is_reliable = (
            needs_outcome
            or len(columns) == len(shared_columns)
            or (time_column in columns and len(columns) > len(shared_columns) / 2)
        )
        if excess_count > 0 and (
            is_reliable or _are_outcomes_consistent(old.take(pairs.old_indices), new.take(pairs.new_indices))
        ):
            return excess_count, pairs
        return 0, pairs

    baseline = match_on_columns(shared_columns)
    min_excess_count = 1.25 * baseline[0] + max(_MIN_PAIRS, 0.002 * len(new))
    if min_excess_count > min(len(old), len(new)):
        return shared_columns
    candidates = map(match_on_columns, _generate_column_subsets(shared_columns))
    excess_count, pairs = max(candidates, key=lambda candidate: candidate[0], default=baseline)
    if excess_count < min_excess_count:
        return shared_columns
    for min_agreement in (0.6, _MIN_AGREEMENT_RATE):  # The first threshold is lower: its pairs include chance matches.
        agreement = _compute_agreement_rates(old, new, shared_columns, pairs)
        columns = tuple(name for name in shared_columns if agreement[name] >= min_agreement)
        _, pairs = match_on_columns(columns)
    return columns or shared_columns


def _generate_column_subsets(columns: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    rng = np.random.default_rng(0)
    leave_one_out = [tuple(name for name in columns if name != excluded) for excluded in columns]
    random_halves = [tuple(name for name in columns if rng.random() < 0.5) for _ in range(_RANDOM_SUBSET_COUNT)]
    singletons = [(name,) for name in columns]
    return filter(None, dict.fromkeys([*leave_one_out, *random_halves, *singletons]))


def _are_outcomes_consistent(old: RowSample, new: RowSample) -> bool:
    """Whether the paired rows' outcomes are mostly equal, up to an affine transform or a relabelling of classes."""
    mode_count = pd.Series(new.outcome_hashes).value_counts().max()
    if old.has_numeric_outcome and new.has_numeric_outcome:
        old_centered = old.outcome_values - old.outcome_values.mean()
        new_centered = new.outcome_values - new.outcome_values.mean()
        fitted = old_centered * (old_centered @ new_centered) / (old_centered @ old_centered or 1)
        tolerance = 0.005 * np.median(np.abs(new.outcome_values - np.median(new.outcome_values)))
        is_close = np.abs(new_centered - fitted) <= tolerance + 1e-9 * new_centered.std()
        consistent_count = max(int(np.sum(old.outcome_hashes == new.outcome_hashes)), int(is_close.sum()))
    elif old.outcome_hashes.any():
        pair_counts = pd.DataFrame({"old": old.outcome_hashes, "new": new.outcome_hashes}).value_counts()
        consistent_count = pair_counts.groupby("old").max().sum()
    else:  # There is no outcome.
        return True
    return bool(consistent_count - mode_count > 0.7 * (len(new) - mode_count))


def _match_by_position(old: Hashes, new: Hashes) -> _Pairs | None:
    """Match by row order, if `new` starts at exactly one offset in `old` and the two are equal where they overlap."""
    offsets = np.arange(len(old) - _ALIGNMENT_WINDOW_ROWS + 1 if len(new) >= _ALIGNMENT_WINDOW_ROWS else 0)
    for index in range(min(_ALIGNMENT_WINDOW_ROWS, len(new))):
        offsets = offsets[old[offsets + index] == new[index]]
    if len(offsets) != 1:
        return None
    new_indices = np.arange(min(len(old) - int(offsets[0]), len(new)))
    old_indices = offsets[0] + new_indices
    return _Pairs(old_indices, new_indices) if np.array_equal(old[old_indices], new[new_indices]) else None


def _match_by_values(old: RowSample, new: RowSample, columns: Sequence[str], is_key: bool) -> _Pairs:
    """Match equal rows one to one, and then rows that differ only in the outcome, unless chance explains those."""
    exact = _join_hashes(
        disambiguate_duplicates(old.hash_rows(columns, with_outcome=True)),
        disambiguate_duplicates(new.hash_rows(columns, with_outcome=True)),
    )
    unmatched_new = np.flatnonzero(~_make_mask(exact.new_indices, len(new)))
    by_inputs, collision_rate = _match_unique_rows(old.hash_rows(columns), new.hash_rows(columns)[unmatched_new])
    is_available = ~_make_mask(exact.old_indices, len(old))[by_inputs.old_indices]
    if not is_key and _compute_excess_count(int(is_available.sum()), collision_rate * len(unmatched_new)) <= 0:
        return exact
    return _Pairs(
        np.concatenate([exact.old_indices, by_inputs.old_indices[is_available]]),
        np.concatenate([exact.new_indices, unmatched_new[by_inputs.new_indices[is_available]]]),
    )


def _match_unique_rows(old: Hashes, new: Hashes) -> tuple[_Pairs, float]:
    """Match each hash that is unique in `old` to its first occurrence in `new`.

    Also return the Good-Turing probability that an unrelated row matches one of those hashes.
    """
    codes, _ = pd.factorize(old)
    counts = np.bincount(codes)
    unique_old = np.flatnonzero(counts[codes] == 1)
    first_new = np.flatnonzero(_mark_first_occurrences(new))
    pairs = _join_hashes(old[unique_old], new[first_new])
    collision_rate = 2 * np.sum(counts == 2) / max(len(old), 1)
    return _Pairs(unique_old[pairs.old_indices], first_new[pairs.new_indices]), collision_rate


def _join_hashes(old: Hashes, new: Hashes) -> _Pairs:
    """Inner join, in the order of `new`. The hashes in `old` must be distinct."""
    indexer = pd.Index(old).get_indexer(pd.Index(new))
    new_indices = np.flatnonzero(indexer >= 0)
    return _Pairs(indexer[new_indices], new_indices)


def _compute_excess_count(count: float, expected_count: float) -> float:
    """Return how far `count` exceeds a conservative upper bound on a Poisson count with mean `expected_count`."""
    return count - 1.5 * expected_count - 3 * math.sqrt(expected_count)


def _are_rows_identifiable(rows: RowSample, columns: Sequence[str]) -> bool:
    """Whether chance matches are rare. Permuting each column removes true duplicates, but not chance collisions."""
    rng = np.random.default_rng(0)
    permuted = replace(rows, value_hashes={name: rng.permutation(rows.value_hashes[name]) for name in columns})
    rates = (compute_duplicate_rate(sample.hash_rows(columns, with_outcome=True)) for sample in (rows, permuted))
    return min(rates) < _MAX_COLLISION_RATE


def _compute_agreement_rates(old: RowSample, new: RowSample, columns: Sequence[str], pairs: _Pairs) -> dict[str, float]:
    """Return, for each column, the fraction of `pairs` in which its values are equal."""
    equal_counts = {
        name: np.count_nonzero(old.value_hashes[name][pairs.old_indices] == new.value_hashes[name][pairs.new_indices])
        for name in columns
    }
    return {name: count / max(len(pairs.old_indices), 1) for name, count in equal_counts.items()}


def _mark_first_occurrences(hashes: Hashes) -> Bools:
    return ~pd.Series(hashes).duplicated().to_numpy()


def _make_mask(indices: Ints, length: int) -> Bools:
    return np.bincount(indices, minlength=length) > 0
