"""A generalized additive model with crossed random effects, fitted by backfitting on the link scale."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from crossframe.coders.additive.term_solver import (
    TermEffect,
    TermSolver,
    has_sparse_events,
    make_solver,
    solve_substring_effect,
)
from crossframe.coders.monotone import fit_isotonic
from crossframe.plan.bases import AnyBasisKey, BasisKey
from crossframe.training.coder_context import CoderContext
from crossframe.training.term_blocks import TermBlock
from crossframe.utils.arrays import (
    Bools,
    Floats,
    Ints,
    gather_values,
    make_chunk_slices,
    make_stride_slice,
    safe_divide,
    sum_by_group,
)

# Terms with a lower likelihood ratio are omitted, which keeps plans small and fast. Multiclass tables are large, so
# the threshold rises by 1 per `_VALUES_PER_PENALTY_UNIT` table values beyond the first target's.
_MIN_LIKELIHOOD_RATIO = 0.5
_VALUES_PER_PENALTY_UNIT = 5_000
_MIN_NARROW_INDEX_ROWS = 30_000
_MAX_CACHED_SOLVER_VALUES = 300_000  # Bounds memory with many classes: a solver stores three values per table value.
_MIN_RESIDUAL_VARIANCE = 1e-150  # Avoids division by zero after a perfect fit.


class AdditiveModel:
    """The model of one training set. Backfitting fits each term to its partial residuals, with per-term shrinkage.

    `residual` (the score) and `curvature` (the Fisher information) have shape [target, row]. They cover the row indices
    `rows` and the targets in the mask `present_targets`. If `net_of_period`, any period effect is a fixed offset.
    """

    def __init__(
        self, context: CoderContext, mask: Bools, max_rows: int = 1_000_000, net_of_period: bool = True
    ) -> None:
        self.context = context
        self.family = context.family
        self.effects: dict[AnyBasisKey, TermEffect] = {}
        self.rows, self._weights, mean_exposure = _sample_weighted_rows(context, mask, max_rows)
        self._is_weighted = context.row_stats.weighted
        self._effective_row_count = self._weights.sum()
        outcome = context.table.outcome.take(self.rows, axis=1)
        # Classes with no rows in this training set are excluded from the fit.
        self.present_targets = np.asarray(outcome.any(axis=1) | ~outcome.any())
        self._outcome = outcome if self.present_targets.all() else outcome[self.present_targets]
        mean = safe_divide(np.einsum("tr,r->t", self._outcome, self._weights)[:, None], self._effective_row_count)
        outcome_scale = self.family.compute_outcome_scale(mean)
        self._outcome /= outcome_scale
        mean = mean / outcome_scale if mean.any() else mean + 1e-12
        self._dispersion = (
            None
            if self.family.dispersion is None
            else safe_divide(self.family.dispersion, outcome_scale * mean_exposure)
        )
        self._bucket_cache: dict[TermBlock, Ints] = {}
        self._curvature_cache: dict[TermBlock, Floats] = {}
        self._solvers: dict[AnyBasisKey, TermSolver] = {}
        self.residual, information = self.family.compute_score_and_information(self._outcome, mean)
        self.residual *= self._weights
        self.curvature = information * self._weights
        self._exp_predictor = None
        if not self.family.is_linear:
            self._exp_predictor = np.repeat(np.exp(self.family.apply_link(mean)), len(self.rows), axis=1)
        if net_of_period and (period_effect := context.period_effect) is not None:
            offsets = period_effect.compute_link_offsets(mask)[self.present_targets]
            self._update_predictor([(offsets, period_effect.buckets[self.rows])])

    def initialize_effects(self, tables: Mapping[AnyBasisKey, Floats]) -> None:
        """Warm-start from `tables`. To avoid leakage, they must have been fitted on rows of this training set."""
        self.effects = {
            key: TermEffect(table[self.present_targets], 0, np.ones((1, 1)), 0) for key, table in tables.items()
        }

        def sum_block_tables(block: TermBlock, keys: list[AnyBasisKey]) -> Floats:
            return reduce(add, (block.expand_table(self.context.index, key, self.effects[key].table) for key in keys))

        self._update_predictor(
            [
                (sum_block_tables(block, keys), self._get_buckets(block))
                for block, keys in self._group_by_block(tables).items()
            ]
        )

    def freeze_curvature(self) -> None:
        """Use a quadratic approximation of the log-likelihood from now on. It is accurate near convergence."""
        if self._exp_predictor is not None:
            self._exp_predictor = None
            self._is_weighted = True

    def backfit_terms(
        self,
        keys: Sequence[AnyBasisKey],
        sweep_count: int = 1,
        allow_zero_variance: bool = True,
        unblocked_count: int = 0,
    ) -> None:
        """Run `sweep_count` backfitting sweeps over `keys`.

        If `allow_zero_variance`, new terms with a negligible likelihood ratio are omitted. Otherwise every term gets an
        effect. The first `unblocked_count` keys are fitted individually and in order, because a shared block would fit
        its weak terms before the stronger terms of later blocks.
        """
        passes = [
            *((self._get_single_term_block(key), [key]) for key in keys[:unblocked_count]),
            *self._group_by_block(keys[unblocked_count:]).items(),
        ]
        for _ in range(sweep_count):
            residual_variance = self.estimate_residual_variance()
            for block, block_keys in passes:
                self._update_block(block, block_keys, residual_variance, allow_zero_variance)
                if (key := block_keys[0]).kind == "words" and key in self.effects:
                    # Refit the level effects, since the substring effects now explain part of them.
                    level_key = BasisKey("levels", key.input)
                    level_block = self._get_single_term_block(level_key)
                    self._update_block(level_block, [level_key], residual_variance, allow_zero_variance)

    def get_tables(self) -> dict[AnyBasisKey, Floats]:
        """Return each term's table as [target, bucket], with zeros for absent classes."""
        if self.present_targets.all():
            return {key: effect.table for key, effect in self.effects.items()}
        embedding = np.eye(len(self.present_targets))[:, self.present_targets]
        return {key: embedding @ effect.table for key, effect in self.effects.items()}

    def get_weighted_outcome(self) -> Floats:
        """Return the rows' weights, and then each target times those weights."""
        return np.vstack([self._weights, self._outcome * self._weights])

    def compute_likelihood_ratios(self, keys: Sequence[BasisKey]) -> dict[BasisKey, float]:
        """Return each term's likelihood ratio on the current residuals, without changing the effects."""
        residual_variance = self.estimate_residual_variance()
        likelihood_ratios: dict[AnyBasisKey, float] = {}
        for block, block_keys in self._group_by_block(keys).items():
            residual_sum = self._sum_by_bucket(self.residual, block)
            for key in block_keys:
                likelihood_ratios[key] = self._propose_effect(
                    key, block, residual_sum, residual_variance, allow_zero_variance=True
                ).likelihood_ratio
        return {key: likelihood_ratios[key] for key in keys}

    def estimate_residual_variance(self) -> Floats:
        """Return the dispersion [target, 1]: the variance of `residual` per unit of `curvature`."""
        if self._dispersion is not None:
            return np.full((len(self._outcome), 1), self._dispersion + _MIN_RESIDUAL_VARIANCE)
        residual_df = max(
            self._effective_row_count - 1 - sum(effect.degrees_of_freedom for effect in self.effects.values()), 1
        )
        working_residual = (
            safe_divide(self.residual, self.curvature)
            if self._is_weighted or not self.family.is_linear
            else self.residual
        )
        dispersion: Floats = (
            np.einsum("tr,tr->t", self.residual, working_residual)[:, None] / residual_df + _MIN_RESIDUAL_VARIANCE
        )
        return dispersion

    def _get_single_term_block(self, key: AnyBasisKey) -> TermBlock:
        return self.context.term_blocks.get_single_term_block(key)

    def _group_by_block(self, keys: Iterable[AnyBasisKey]) -> dict[TermBlock, list[AnyBasisKey]]:
        """Group `keys` by block, in order of first appearance. Each block takes one pass over the rows."""
        keys_by_block: dict[TermBlock, list[AnyBasisKey]] = {}
        for key in keys:
            keys_by_block.setdefault(self.context.term_blocks.get_block(key), []).append(key)
        return keys_by_block

    def _get_buckets(self, block: TermBlock) -> Ints:
        if (buckets := self._bucket_cache.get(block)) is None:
            buckets = gather_values(block.buckets, self.rows)
            # NumPy casts indices to intp on every use. With many rows, a narrow dtype saves more than the cast costs.
            buckets = self._bucket_cache[block] = (
                buckets.astype(np.intp, copy=False) if len(buckets) < _MIN_NARROW_INDEX_ROWS else buckets
            )
        return buckets

    def _sum_by_bucket(self, values: Floats, block: TermBlock) -> Floats:
        return sum_by_group(values, self._get_buckets(block), block.size)

    def _get_curvature_sums(self, block: TermBlock) -> Floats:
        """Return `curvature` summed by the buckets of `block`, cached until `curvature` changes."""
        if (bucket_sizes := self._curvature_cache.get(block)) is None:
            bucket_sizes = self._curvature_cache[block] = self._sum_by_bucket(self.curvature, block)
        return bucket_sizes

    def _update_block(
        self, block: TermBlock, keys: list[AnyBasisKey], residual_variance: Floats, allow_zero_variance: bool
    ) -> None:
        """Fit the terms `keys` in one pass over the rows. Between terms, only the block's bucket sums are updated."""
        residual_sum = self._sum_by_bucket(self.residual, block)
        changes: list[Floats] = []
        for key in keys:
            effect = self._propose_effect(key, block, residual_sum, residual_variance, allow_zero_variance)
            step = self._apply_effect(key, effect, allow_zero_variance)
            if step is not None:
                changes.append(block.expand_table(self.context.index, key, step))
                if key is not keys[-1]:
                    residual_sum -= changes[-1] * self._get_curvature_sums(block)
        if changes:
            self._update_predictor([(reduce(add, changes), self._get_buckets(block))])
        elif keys[0].kind == "pair":  # A rejected pair is not retried, so free its cached arrays.
            self._solvers.pop(keys[0], None)
            del self._bucket_cache[block], self._curvature_cache[block]

    def _apply_effect(self, key: AnyBasisKey, effect: TermEffect, allow_zero_variance: bool) -> Floats | None:
        """Store `effect` after step clipping and any monotone constraint. Return the step, or None if it is omitted."""
        previous_effect = self.effects.get(key)
        if (
            allow_zero_variance
            and previous_effect is None
            and effect.likelihood_ratio < _MIN_LIKELIHOOD_RATIO + effect.table[1:].size / _VALUES_PER_PENALTY_UNIT
        ):
            return None
        previous_table = previous_effect.table if previous_effect else 0
        step = effect.table - previous_table
        if not self.family.is_linear:
            if key.kind == "words":
                step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / self.family.max_step)
            else:
                step = self.family.clip_step(step)
            effect = replace(effect, table=step + previous_table)
        if key.kind == "bins" and (direction := self.context.screen.get_monotone_direction(key.input)):
            effect = replace(effect, table=fit_isotonic(effect.table, self._solvers[key].bucket_sizes, direction))
            step = effect.table - previous_table
        self.effects[key] = effect
        return step

    def _update_predictor(self, changes: Sequence[tuple[Floats, Ints]]) -> None:
        """Add each (table, row buckets) pair of `changes` to the linear predictor, and update the residuals."""
        if self._exp_predictor is not None:
            changes = [(np.exp(change), buckets) for change, buckets in changes]
            self._curvature_cache = {}
        for rows in make_chunk_slices(len(self.rows), 4):
            chunk_changes = [(change, buckets[rows].astype(np.intp, copy=False)) for change, buckets in changes]
            for targets in make_chunk_slices(len(self.residual), 4 * len(self._weights[rows])):
                increments = (change[targets].take(buckets, axis=1, mode="clip") for change, buckets in chunk_changes)
                self._update_residuals(increments, (targets, rows))

    def _update_residuals(self, increments: Iterable[Floats], chunk: tuple[slice, slice]) -> None:
        """Apply `increments` to the (targets, rows) `chunk`. They are multiplicative if `_exp_predictor` is set."""
        residual = self.residual[chunk]
        curvature = self.curvature[chunk]
        if self._exp_predictor is None:
            for increment in increments:
                residual -= np.multiply(increment, curvature, out=increment) if self._is_weighted else increment
            return
        exp_predictor = self._exp_predictor[chunk]
        for increment in increments:
            exp_predictor *= increment
        score_and_information = self.family.compute_score_and_information(
            self._outcome[chunk], self.family.from_exponential(exp_predictor)
        )
        for values, out in zip(score_and_information, (residual, curvature), strict=True):
            out[:] = values * self._weights[chunk[1]] if self._is_weighted else values

    def _propose_effect(
        self,
        key: AnyBasisKey,
        block: TermBlock,
        residual_sum: Floats,
        residual_variance: Floats,
        allow_zero_variance: bool,
    ) -> TermEffect:
        """Solve for `key` without applying the result. `residual_sum` is indexed by the buckets of `block`."""
        if key.kind == "words":
            return self._propose_substring_effect(key, residual_sum, residual_variance, allow_zero_variance)
        solver = self._solvers.get(key)
        if solver is None or not self.family.is_linear:
            bucket_sizes = block.sum_by_term(self.context.index, key, self._get_curvature_sums(block))
            if solver is None or not solver.is_valid_for(bucket_sizes):
                solver = make_solver(self.context, key, bucket_sizes, residual_variance)
                if bucket_sizes.size <= _MAX_CACHED_SOLVER_VALUES or key.kind == "bins":
                    self._solvers[key] = solver
        if solver.is_sparse:
            residual_variance = self._apply_variance_floor(residual_variance, solver.bucket_sizes)
        partial_residual_sum = block.sum_by_term(self.context.index, key, residual_sum)
        if previous_effect := self.effects.get(key):
            partial_residual_sum = partial_residual_sum + solver.bucket_sizes * previous_effect.table
        return solver.solve(partial_residual_sum, residual_variance, allow_zero_variance)

    def _apply_variance_floor(self, residual_variance: Floats, bucket_sizes: Floats) -> Floats:
        """Return at least the empirical variance, so that unexplained rare events do not inflate bucket effects."""
        squares = np.einsum("tr,tr->t", self.residual, self.residual)[:, None]
        return np.maximum(residual_variance, safe_divide(squares, bucket_sizes.sum(axis=1, keepdims=True)))

    def _propose_substring_effect(
        self, key: BasisKey, residual_sum: Floats, residual_variance: Floats, allow_zero_variance: bool
    ) -> TermEffect:
        """Regress the level effects on their substrings, so that a frequent level counts as one observation."""
        context = self.context
        level_key = BasisKey("levels", key.input)
        level_effect = self.effects.get(level_key)
        level_sizes = self._get_curvature_sums(self._get_single_term_block(key))
        level_block = self._get_single_term_block(level_key)
        if level_effect:
            smoothing = level_effect.smoothing
            level_table = level_effect.table.take(context.get_level_buckets(key.input), axis=1)
            residual_sum = residual_sum + level_sizes * level_table
        else:
            level_residual_sum = self._sum_by_bucket(self.residual, level_block)
            smoothing = self._propose_effect(
                level_key, level_block, level_residual_sum, residual_variance, allow_zero_variance=True
            ).smoothing
        if has_sparse_events(self.family, level_sizes, residual_variance):
            residual_variance = self._apply_variance_floor(residual_variance, level_sizes)
        shrinkage = smoothing / (level_sizes + smoothing)
        if key in self.effects:
            previous_table = self.effects[key].table
        else:
            previous_table = np.zeros((len(level_sizes), context.get_basis(key).size))
        return solve_substring_effect(
            context,
            key,
            level_sizes * shrinkage,
            residual_sum * shrinkage,
            previous_table,
            residual_variance,
            allow_zero_variance,
        )


def _sample_weighted_rows(context: CoderContext, mask: Bools, max_rows: int) -> tuple[Ints, Floats, Floats | float]:
    """Return at most `max_rows` row indices from the folds in `mask`, their weights, and the mean exposure (or 1).

    The weights sum to Kish's effective sample size.
    """
    stats = context.row_stats
    row_mask = gather_values(mask, context.folds.fold)
    rows = np.flatnonzero(row_mask & (stats.weight[0] > 0) if stats.weighted else row_mask)
    rows = rows[make_stride_slice(len(rows), max_rows)]
    if not stats.weighted:
        return rows, np.ones(len(rows)), 1.0
    weights = stats.weight[0, rows]
    row_weights = stats.row_weight[0, rows]
    mean_exposure = safe_divide(weights.sum(), row_weights.sum())
    return rows, weights * safe_divide(row_weights.sum(), (row_weights**2).sum() * mean_exposure), mean_exposure
