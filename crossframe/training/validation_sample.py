"""A sample of the training rows, with the regressors of the additive ridge model that validates the defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey
from crossframe.splits.time_structure import BLOCK_COUNT, FIRST_TEST_BLOCK, INTERVALS_PER_BLOCK, Timeline
from crossframe.stats.families import Family
from crossframe.training.rows import TrainingRows
from crossframe.utils.arrays import Bools, Floats, Ints, safe_divide, sum_by_group, winsorize_values
from crossframe.utils.parallel import MemoCache

# The prior weight of a bucket's effect, in rows.
RIDGE_PENALTY = 10.0
_SAMPLE_ROWS = 16_000
_MAX_INDICATORS = 12
_MAX_TARGETS = 3
_MAX_COVARIATES = 16


@dataclass(frozen=True)
class Term:
    """An input in the model: a number's linear `value`, or the `effects` of the input's levels or bins."""

    input: str
    part: Literal["value", "effects"]


def list_terms(name: str) -> list[Term]:
    return [Term(name, "value"), Term(name, "effects")]


@dataclass(frozen=True)
class Holdout:
    """The sample's rows to fit on, and those to score."""

    train_mask: Bools
    test_rows: slice


class ValidationSample:
    """Rows of the folds in `mask`, sorted by `cluster` within `block`. Blocks are folds, unless `is_forward`.

    `bases` has each usable input's bases. `required_rows` are sampled for certain, because an input occurs only there.
    """

    def __init__(
        self,
        rows: TrainingRows,
        mask: Bools,
        index: BucketIndex,
        family: Family,
        bases: Mapping[str, Sequence[BasisKey]],
        timeline: Timeline | None,
        required_rows: Ints,
    ) -> None:
        self._table, self._index, self._family, self._bases = rows.table, index, family, bases
        is_usable = (rows.stats.weight[0] > 0) & mask[rows.folds.fold]
        self.is_forward = timeline is not None and timeline.supports_validation
        if timeline is not None and self.is_forward:
            is_usable &= ~np.isnan(timeline.times)
        sample = np.flatnonzero(is_usable)
        if len(sample) > _SAMPLE_ROWS:
            sample = np.random.default_rng(0).choice(sample, _SAMPLE_ROWS, replace=False, shuffle=False)
            sample = np.union1d(sample, required_rows[is_usable[required_rows]])
        if timeline is not None and self.is_forward:
            cluster, sort_key = timeline.assign_intervals(sample), timeline.times[sample]
        else:
            unit = sample if rows.folds.group is None else rows.folds.group[sample]
            block = rows.folds.fold[sample].astype(np.intp) % BLOCK_COUNT
            cluster = sort_key = block * INTERVALS_PER_BLOCK + (unit % INTERVALS_PER_BLOCK).astype(np.intp)
        order = np.argsort(sort_key, kind="stable")
        self.rows, self.cluster = sample[order], cluster[order]
        self.block = self.cluster // INTERVALS_PER_BLOCK
        weights = rows.stats.weight[0, self.rows]
        self.weights = safe_divide(weights * len(weights), weights.sum())
        self._regressors: MemoCache[tuple[Term, bool], Floats] = MemoCache()

    @cached_property
    def holdouts(self) -> list[Holdout]:
        """Each block against the others. If `is_forward`, each pair of later blocks against all earlier ones."""
        holdouts = []
        for block in np.unique(self.block).tolist():
            train_mask = self.block < block if self.is_forward else self.block != block
            start, stop = np.searchsorted(self.block, [block, block + (2 if self.is_forward else 1)]).tolist()
            if self.weights[train_mask].any() and (not self.is_forward or block >= FIRST_TEST_BLOCK):
                holdouts.append(Holdout(train_mask, slice(start, stop)))
        return holdouts

    @cached_property
    def outcome(self) -> Floats:
        """The winsorized outcome [target, row]."""
        outcome = self._table.outcome[:, self.rows]
        return np.array([winsorize_values(target) for target in outcome]) if len(self.rows) else outcome

    @cached_property
    def targets(self) -> Floats:
        """The standardized targets that are scored: of many classes, the most frequent."""
        deviations = self.outcome.std(axis=1, keepdims=True)
        scale = deviations.max() if self._family.shares_smoothing else deviations
        targets = safe_divide(self.outcome - self.outcome.mean(axis=1, keepdims=True), scale)
        return targets[np.argsort(-deviations[:, 0], kind="stable")[:_MAX_TARGETS]]

    def select_covariates(self, names: Sequence[str]) -> list[Term]:
        """Return the terms of those inputs in `names` that have the strongest marginal effects."""
        if len(names) > _MAX_COVARIATES:
            names = sorted(names, key=self.compute_strength, reverse=True)[:_MAX_COVARIATES]
        return [term for name in names for term in list_terms(name)]

    def get_regressors(self, term: Term, uses_outcome: bool = True) -> Floats:
        """Return the regressors [regressor, row] of `term`, without its target encodings unless `uses_outcome`."""
        regressors = self._regressors.get_or_compute((term, False), lambda _: self._build_unsupervised(term))
        if not uses_outcome or term.part == "value":
            return regressors
        encodings = self._regressors.get_or_compute((term, True), lambda _: self._build_encodings(term.input))
        return np.vstack([regressors, encodings])

    def _get_buckets(self, key: BasisKey) -> Ints:
        buckets: Ints = self._index.get_buckets(key)[self.rows].astype(np.intp)
        return buckets

    def compute_strength(self, name: str) -> float:
        """Return the largest between-bucket sum of squares of the input's bases, less its null expectation."""
        strengths = [0.0]
        for buckets in map(self._get_buckets, self._bases[name]):
            counts = np.bincount(buckets)
            squares = (sum_by_group(self.targets, buckets, len(counts)) ** 2).sum(axis=0)
            strengths.append(((squares - counts * self.targets.var(axis=1).sum()) / (counts + RIDGE_PENALTY)).sum())
        return max(strengths)

    def _build_unsupervised(self, term: Term) -> Floats:
        if term.part == "effects":
            return self._build_indicators(term.input)
        numbers = self._table.columns.numbers.get(term.input)
        return np.empty((0, len(self.rows))) if numbers is None else _build_linear(numbers[self.rows])

    def _build_indicators(self, name: str) -> Floats:
        """Return indicators of the most frequent levels, or steps between bins, which extrapolate flat as curves do."""
        if not self._bases[name]:
            return np.empty((0, len(self.rows)))
        key = self._bases[name][0]
        buckets = self._get_buckets(key)
        if key.kind == "bins":
            missing_bucket = self._index.get_basis(key).size - 1
            steps = np.unique(np.linspace(0, missing_bucket, _MAX_INDICATORS + 1).astype(np.intp))[1:]
            return (buckets >= steps[:, None]).astype(np.float64)
        counts = np.bincount(buckets)
        frequent_buckets = np.flatnonzero(counts > np.sort(counts)[::-1][_MAX_INDICATORS + 1 :].max(initial=0))
        return (buckets == frequent_buckets[:, None]).astype(np.float64)

    def _build_encodings(self, name: str) -> Floats:
        """Return each target's encoding from a row's training blocks, if the input has more levels than indicators."""
        key = BasisKey("levels", name)
        if key not in self._bases[name] or self._index.get_basis(key).size <= _MAX_INDICATORS + 1:
            return np.empty((0, len(self.rows)))
        levels, codes = np.unique(self._get_buckets(key), return_inverse=True)
        block_sums = sum_by_group(np.vstack([self.weights, self.targets * self.weights]), self.block, BLOCK_COUNT)
        residuals = self.targets - safe_divide(block_sums[1:], block_sums[0])[:, self.block]
        sums = sum_by_group(
            np.vstack([self.weights, residuals * self.weights]),
            self.block * len(levels) + codes,
            BLOCK_COUNT * len(levels),
        ).reshape(-1, BLOCK_COUNT, len(levels))
        train_blocks = np.tri(BLOCK_COUNT, k=-1) if self.is_forward else 1 - np.eye(BLOCK_COUNT)
        sums = (train_blocks @ sums)[:, self.block, codes]
        return sums[1:] / (sums[0] + RIDGE_PENALTY)


def _build_linear(numbers: Floats) -> Floats:
    """Return the winsorized and standardized number, and any missing indicator."""
    is_missing = np.isnan(numbers)
    if is_missing.all():
        return np.empty((0, len(numbers)))
    values = winsorize_values(numbers)
    values = np.where(is_missing, 0, values - values[~is_missing].mean())
    linear = safe_divide(values, values.std())
    return np.array([linear, is_missing] if is_missing.any() else [linear])
