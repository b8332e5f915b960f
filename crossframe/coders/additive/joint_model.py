"""Fit the joint additive model, with its substring and pair terms, on each training set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossframe.coders.additive.model import AdditiveModel
from crossframe.coders.additive.term_search import (
    MAX_MAIN_EFFECTS,
    MainEffects,
    fit_main_effects,
    list_encodable_bases,
    rank_main_effects,
)
from crossframe.coders.base import EffectTables, TrainingSetBatch
from crossframe.plan.bases import BasisKey, PairKey
from crossframe.stats.selection import compute_critical_z
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools
from crossframe.utils.parallel import map_parallel

# With fewer outcome values a fit runs mostly Python code, and concurrent fits only contend for the GIL.
_MIN_PARALLEL_OUTCOME_VALUES = 60_000
# A training set starts from half of the folds only if they hold this fraction of its rows. Time blocks are uneven.
_MIN_WARM_START_ROW_FRACTION = 0.4


@dataclass(frozen=True)
class WarmStartKey:
    """The folds that a warm start is fitted on."""

    fold_mask: tuple[bool, ...]


@dataclass(frozen=True)
class WarmStart:
    """The `tables` fitted on a subsample, and the terms to refine on all rows."""

    tables: EffectTables
    main_effects: tuple[BasisKey, ...]
    pairs: tuple[PairKey, ...]


@dataclass(frozen=True)
class JointFit:
    """One training set's tables: of the selected terms and, if requested, of a refit that adds the weak terms."""

    tables: EffectTables
    tables_with_weak_terms: EffectTables


@dataclass(frozen=True)
class JointStart:
    """The results that the search step passes to the joint fits.

    Each training set that is large enough to subsample has a warm start. If the set of all folds is not subsampled, the
    search step already fitted its main effects on all rows, and `all_folds_fit` is the completed fit.
    """

    warm_starts: dict[WarmStartKey, WarmStart]
    all_folds_fit: JointFit | None = None

    def merge(self, other: "JointStart") -> "JointStart":
        return JointStart(self.warm_starts | other.warm_starts, self.all_folds_fit or other.all_folds_fit)


def fit_fold_starts(context: CoderContext) -> JointStart:
    """Fit the warm starts that `fit_all_folds_start` does not."""
    training_sets = context.folds.training_sets
    keys = dict.fromkeys(
        _get_warm_start_key(context, mask)
        for mask in training_sets.masks[:-1]
        if not (mask.all() or training_sets.is_prequential_only(mask)) and _is_subsampled(context, mask)
    )

    def fit_warm_start(key: WarmStartKey) -> WarmStart:
        mask = np.array(key.fold_mask)
        return _build_warm_start(
            fit_main_effects(context.get_search_subsample(mask), mask, list_encodable_bases(context, mask))
        )

    return JointStart(dict(zip(keys, map_parallel(fit_warm_start, keys), strict=True)))


def fit_all_folds_start(context: CoderContext, main_effects: MainEffects, includes_weak_terms: bool) -> JointStart:
    """Continue the result of `fit_baseline_main_effects`, whose model is modified in place."""
    mask = context.folds.training_sets.masks[-1]
    if _is_subsampled(context, mask):
        return JointStart({_get_warm_start_key(context, mask): _build_warm_start(main_effects)})
    return JointStart({}, _extract_fit(context, mask, _complete_model(main_effects), includes_weak_terms))


def fit_joint_models(
    context: CoderContext, start: JointStart, batch: TrainingSetBatch, includes_weak_terms: bool
) -> list[JointFit]:
    """Return one fit for each training set of `batch`."""

    def fit_training_set(mask: Bools) -> JointFit:
        if context.folds.training_sets.is_prequential_only(mask):
            model = _fit_single_sweep(context.get_search_subsample(mask), mask)
        elif _is_subsampled(context, mask):
            model = _refine_warm_start(context, mask, start.warm_starts[_get_warm_start_key(context, mask)])
        elif mask.all() and start.all_folds_fit is not None:
            return start.all_folds_fit
        else:
            model = _complete_model(fit_main_effects(context, mask, list_encodable_bases(context, mask)))
        return _extract_fit(context, mask, model, includes_weak_terms)

    masks = batch.get_masks(context)
    if context.table.outcome.size < _MIN_PARALLEL_OUTCOME_VALUES:
        return list(map(fit_training_set, masks))
    return map_parallel(fit_training_set, masks, cost=np.count_nonzero)


def _is_subsampled(context: CoderContext, mask: Bools) -> bool:
    return context.get_search_subsample(None if mask.all() else mask) is not context


def _extract_fit(context: CoderContext, mask: Bools, model: AdditiveModel, includes_weak_terms: bool) -> JointFit:
    tables = model.get_tables()
    if (effect := context.period_effect) is not None:
        tables[effect.key] = effect.compute_link_tables(mask[None])[:, 0]
    if not includes_weak_terms:
        return JointFit(tables, {})
    # Without this, a weak column's feature would vary in some folds and be constant in others.
    model.backfit_terms(list_encodable_bases(context, mask), allow_zero_variance=False)
    return JointFit(tables, model.get_tables())


def _fit_single_sweep(context: CoderContext, mask: Bools) -> AdditiveModel:
    model = AdditiveModel(context, mask)
    keys = list_encodable_bases(context, mask)
    model.backfit_terms(keys if len(keys) <= MAX_MAIN_EFFECTS else [*rank_main_effects(model, keys)])
    return model


def _fit_pairs(main_effects: MainEffects) -> Sequence[PairKey]:
    """Try the candidate pairs in `main_effects.model`, smallest first, and return them in that order."""
    model = main_effects.model
    pairs = sorted(main_effects.pairs, key=lambda key: model.context.get_basis(key).size)
    model.backfit_terms(pairs)
    return pairs


def _complete_model(main_effects: MainEffects) -> AdditiveModel:
    """Add the pair terms to `main_effects.model`, then run two backfitting sweeps over all terms."""
    _fit_pairs(main_effects)
    model = main_effects.model
    model.backfit_terms(list(model.effects), sweep_count=2)
    return model


def _build_warm_start(main_effects: MainEffects) -> WarmStart:
    pairs = _fit_pairs(main_effects)
    model = main_effects.model
    # Pairs with many buckets are detectable only on all rows, where trying them is slow. Try them if any pair is
    # detectable in the subsample.
    has_interactions = any(
        key.kind == "pair" and effect.likelihood_ratio > compute_critical_z(len(pairs)) ** 2
        for key, effect in model.effects.items()
    )
    # A subsample has its own pair bases, so its pair tables do not apply to all rows.
    tables: EffectTables = {key: table for key, table in model.get_tables().items() if key.kind != "pair"}
    return WarmStart(tables, tuple(main_effects.terms), tuple(pairs) if has_interactions else ())


def _refine_warm_start(context: CoderContext, mask: Bools, start: WarmStart) -> AdditiveModel:
    model = AdditiveModel(context, mask)
    model.initialize_effects(start.tables)
    model.backfit_terms(start.pairs)
    model.backfit_terms([key for key in start.pairs if key in model.effects])
    model.freeze_curvature()
    model.backfit_terms(start.main_effects)
    return model


def _get_warm_start_key(context: CoderContext, mask: Bools) -> WarmStartKey:
    """Return the key of `mask`'s warm start. Training sets that contain the same half of the folds share one."""
    first_half = np.arange(len(mask)) < len(mask) / 2
    row_counts = context.row_totals.sums.counts[:, 0]
    halves = [
        half
        for half in (first_half, ~first_half)
        if mask[half].all() and row_counts @ half > _MIN_WARM_START_ROW_FRACTION * (row_counts @ mask)
    ]
    fold_mask = halves[0] if halves and not mask.all() else mask
    return WarmStartKey(tuple(fold_mask.tolist()))
