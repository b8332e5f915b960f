"""Coders computed from per-level sufficient statistics: impact, logit, deviation and prevalence.

Each is a function of a bucket's sums, so the same function serves K-fold and leave-one-out coding.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from crossframe.coders.base import (
    CLASSIFICATION_KINDS,
    RATE_KINDS,
    REGRESSION_KINDS,
    Coder,
    TrainingSetBatch,
    get_source_columns,
    list_level_bases,
    list_text_bases,
    make_target_names,
)
from crossframe.coders.level.interpolation import interpolate_unseen_levels
from crossframe.plan.bases import AnyBasisKey, BasisKey
from crossframe.plan.features import Feature, Lookup
from crossframe.stats.families import Family
from crossframe.stats.selection import compute_selection_correction
from crossframe.stats.shrinkage import (
    GroupStats,
    choose_smoothing,
    choose_smoothing_given_variance,
    compute_outcome_variance,
)
from crossframe.stats.sufficient import Sums, Totals
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools, Floats, Ints, make_chunk_slices, safe_divide

_MIN_CLASSES_TO_SKIP_BINARY_INPUTS = 4
_MAX_ORDINAL_LEVELS = 50
_MAX_LOW_CARDINALITY_LEVELS = 12


@dataclass(frozen=True)
class FoldStats:
    """The sufficient statistics of several training sets: sums by bucket, their total, and each target's Σ w·y²."""

    bucket_sums: Sums
    total: Sums
    squares: Floats

    @classmethod
    def from_context(cls, context: CoderContext, key: AnyBasisKey, masks: Bools) -> "FoldStats":
        return cls.from_sums(context.sums.get_sums(key), context.sums.get_totals(key), masks)

    @classmethod
    def from_sums(cls, sums: Sums, totals: Totals, masks: Bools) -> "FoldStats":
        squares = np.einsum("kf,tf->tk", masks.astype(np.float64), totals.outcome.sum_of_squares)[..., None]
        return cls(sums.sum_folds(masks), totals.sums.sum_folds(masks), squares)

    def subtract_period_effect(self, context: CoderContext, key: AnyBasisKey, masks: Bools) -> "FoldStats":
        """Return these statistics of the training sets `masks`, net of each set's period effect if there is one."""
        if context.period_effect is None:
            return self
        bucket_sums, squares = context.period_effect.adjust_sums(key, masks, self.bucket_sums, self.squares)
        return FoldStats(bucket_sums, bucket_sums.sum_all_buckets(), squares)

    def estimate_row_variance(self, family: Family) -> Floats:
        """Return the outcome variance of a row of average weight, with shape [target, training set]."""
        if self.total.has_exposure and family.dispersion is not None:
            mean = safe_divide(self.total.outcome, self.total.weight)
            return (
                family.dispersion * family.compute_variance(mean) * safe_divide(self.total.counts, self.total.weight)
            )[..., 0]
        return compute_outcome_variance(self.total, self.squares)[..., 0]


@dataclass(frozen=True)
class LevelStatistic:
    """A per-bucket statistic, and the methods that build features from it.

    `compute(stats, context, hyperparameter)` returns the values, with shape [target, training set, bucket], and
    the hyperparameter of each training set (such as the smoothing). It is estimated if the argument is None.
    """

    compute: Callable[[FoldStats, CoderContext, Floats | None], tuple[Floats, Floats]]
    per_target: bool = True
    needs_squares: bool = False
    interpolates_unseen: bool = False
    """Whether an unseen integer level is interpolated from the adjacent levels."""

    def compute_tables(self, context: CoderContext, key: AnyBasisKey, masks: Bools) -> Floats:
        """Return tables of shape [target, training set, bucket], computed in chunks to bound memory."""
        sums, totals = context.sums.get_sums(key), context.sums.get_totals(key)
        tables = np.empty((sums.target_count if self.per_target else 1, len(masks), context.get_basis(key).size))
        for chunk in make_chunk_slices(len(masks), tables[:, 0].size):
            stats = FoldStats.from_sums(sums, totals, masks[chunk])
            if self.per_target and not self.needs_squares:
                stats = stats.subtract_period_effect(context, key, masks[chunk])
            tables[:, chunk] = self.compute(stats, context, None)[0]
        return tables

    def fit(
        self, coder_name: str, context: CoderContext, key: AnyBasisKey, batch: TrainingSetBatch, stem: str | None = None
    ) -> list[Feature]:
        """Build the features for `key`. Their names start with `stem`, by default `<input>_<coder_name>`."""
        masks = batch.get_masks(context)
        tables = self.compute_tables(context, key, masks)
        left_out_codes = (
            self._compute_leave_one_out_codes(context, key, batch.left_out_rows)
            if len(batch.left_out_rows)
            else [None] * len(tables)
        )
        stem = stem or f"{key.inputs[0]}_{coder_name}"
        names = enumerate(make_target_names(context, stem)) if self.per_target else [(None, stem)]
        columns = get_source_columns(context, key)
        features = [
            Feature(name, columns, coder_name, (Lookup(key, table),), target, per_fit=True, leave_one_out_values=codes)
            for (target, name), table, codes in zip(names, tables, left_out_codes, strict=True)
        ]
        if not (self.interpolates_unseen and isinstance(key, BasisKey) and _can_interpolate_unseen(context, key)):
            return features
        is_seen = masks @ (context.sums.get_sums(key).counts > 0)
        knot_key = BasisKey("neighbours", key.input)
        return [
            replace(
                feature, unseen_lookup=Lookup(knot_key, interpolate_unseen_levels(context, key, table, is_seen)[-1:])
            )
            for feature, table in zip(features, tables, strict=True)
        ]

    def _compute_leave_one_out_codes(self, context: CoderContext, key: AnyBasisKey, rows: Ints) -> Floats:
        """Code each of `rows` from the sums of all other rows, with shape [target, row].

        The hyperparameter is estimated on the training set of the row's fold, which excludes the row.
        """
        outcome = context.table.outcome
        row_stats = Sums.from_rows(outcome, context.table.weights, self.needs_squares, context.table.exposure)
        bucket_sums = row_stats.sum_leave_one_out(context.index.get_buckets(key))
        with_squares = row_stats.replace_data(np.concatenate([row_stats.data, row_stats.outcome * outcome[:, None]]))
        total, squares = np.split(with_squares.sum_leave_one_out().data[..., rows], [len(row_stats.data)])
        fold_stats = FoldStats.from_context(context, key, context.folds.train_fold_mask)
        _, hyperparameters = self.compute(fold_stats, context, None)
        stats = FoldStats(bucket_sums.replace_data(bucket_sums.data[..., rows]), row_stats.replace_data(total), squares)
        row_hyperparameters = hyperparameters[..., context.folds.fold[rows], :].swapaxes(-1, -2)
        return self.compute(stats, context, row_hyperparameters)[0][:, 0]


def _prepare_shrinkage(stats: FoldStats, context: CoderContext, smoothing: Floats | None) -> tuple[GroupStats, Floats]:
    """Return the level statistics and the smoothing: as passed, else as set, else an empirical Bayes estimate."""
    settings, family = context.settings, context.family
    groups = GroupStats.from_sums(stats.bucket_sums, stats.total, effective=settings.smoothing == "auto")
    if smoothing is None and settings.smoothing != "auto":
        smoothing = np.full((len(groups.size), 1), settings.smoothing)
    elif smoothing is None and stats.total.has_exposure and family.dispersion is not None:
        smoothing = choose_smoothing_given_variance(
            groups.size, groups.residual_sum, stats.estimate_row_variance(family), allow_zero_variance=False
        )[0]
    elif smoothing is None:
        smoothing = choose_smoothing(groups, stats.bucket_sums, stats.total, stats.squares, family.shares_smoothing)
    if settings.rare_significance is not None:
        groups.residual_sum[_compute_level_p_values(stats) > settings.rare_significance] = 0
    return groups, smoothing


def _compute_level_p_values(stats: FoldStats) -> Floats:
    """Return the p-value of the F-test of each level against all other levels."""
    groups = GroupStats.from_sums(stats.bucket_sums, stats.total, effective=False)
    row_count = stats.total.counts
    denominator = groups.size * (row_count - groups.size) * compute_outcome_variance(stats.total, stats.squares)
    rsq = np.minimum(safe_divide(groups.residual_sum**2, denominator), 1)
    return np.asarray(special.betaincc(0.5, np.maximum(row_count - 2, 1) / 2, rsq), np.float64)


def _compute_impact(stats: FoldStats, context: CoderContext, fixed_smoothing: Floats | None) -> tuple[Floats, Floats]:
    if context.family.is_multiplicative:
        return _compute_link_impact(stats, context, fixed_smoothing)
    groups, smoothing = _prepare_shrinkage(stats, context, fixed_smoothing)
    return groups.compute_effects(smoothing), smoothing


def _compute_link_impact(
    stats: FoldStats, context: CoderContext, fixed_smoothing: Floats | None
) -> tuple[Floats, Floats]:
    groups, smoothing = _prepare_shrinkage(stats, context, fixed_smoothing)
    family = context.family
    effects = groups.compute_effects(np.maximum(smoothing, family.min_smoothing))
    return family.to_link_effects(effects, groups.mean), smoothing


def _compute_deviation(stats: FoldStats, context: CoderContext, max_deviation: Floats | None) -> tuple[Floats, Floats]:
    """Return each level's sample standard deviation. Levels with fewer than two rows get `max_deviation`."""
    sums = stats.bucket_sums
    sum_of_squares = sums.outcome_squares - safe_divide(sums.outcome**2, sums.weight)
    sum_of_squares[sum_of_squares < 1e-14 * sums.outcome_squares] = 0
    is_estimable = sums.counts > 1
    degrees_of_freedom = sums.weight - (safe_divide(sums.weight_powers[1], sums.weight) if sums.weighted else 1)
    deviations = np.sqrt(safe_divide(sum_of_squares, degrees_of_freedom * is_estimable))
    max_deviation = deviations.max(axis=2, keepdims=True) if max_deviation is None else max_deviation
    return np.where(is_estimable, deviations, max_deviation), max_deviation


def _compute_prevalence(
    stats: FoldStats, context: CoderContext, hyperparameter: Floats | None
) -> tuple[Floats, Floats]:
    """Return each level's relative frequency, or that of half a row for an unseen level.

    It uses no outcome, but is cross-fitted so that a training row, like a new row, does not count itself.
    """
    frequencies = safe_divide(stats.bucket_sums.row_weight, stats.total.row_weight)
    return np.where(frequencies > 0, frequencies, safe_divide(0.5, stats.total.counts))[None], stats.total.counts


def _can_interpolate_unseen(context: CoderContext, key: BasisKey) -> bool:
    """Return whether unseen values are interpolated. With `rare_count`, they map to the pooled bucket instead."""
    is_number = key.kind == "levels" and context.inputs[key.input].type != "text"
    return (
        is_number
        and context.screen.clips_to_training_range
        and not context.settings.rare_count
        and not context.folds.leave_one_out
    )


def _is_ordinal_scale(context: CoderContext, name: str) -> bool:
    return (
        context.inputs[name].type != "text" and context.get_basis(BasisKey("levels", name)).size <= _MAX_ORDINAL_LEVELS
    )


def _needs_relevance_test(context: CoderContext, name: str) -> bool:
    """Return whether `name` is a numeric input whose levels are coded only if they improve on its curve."""
    screen = context.screen
    return screen.prunes_weak_features and not screen.excludes_size_dependent_coders and name in screen.number_inputs


def _list_relevant_bases(context: CoderContext) -> list[BasisKey]:
    keys = [
        key
        for key in list_level_bases(context)
        if not (context.screen.prunes_weak_features and context.screen.get_monotone_direction(key.input))
    ]
    return [
        key
        for key in keys
        if not _needs_relevance_test(context, key.input) or context.relevance.are_levels_relevant(key.input)
    ]


def _list_effect_bases(context: CoderContext) -> list[BasisKey]:
    """Skip ordinal scales where size-dependent coders are excluded: like a curve, their codes identify the fold."""
    keys = _list_relevant_bases(context)
    return [
        key
        for key in keys
        if not (context.screen.excludes_size_dependent_coders and _is_ordinal_scale(context, key.input))
    ]


def _compute_multiplicity_correction(context: CoderContext, feature: Feature) -> float:
    return compute_selection_correction() if _needs_relevance_test(context, *feature.inputs) else 1.0


def _list_prevalence_bases(context: CoderContext) -> list[BasisKey]:
    """When pruning, skip inputs that are already described by their indicators or their ordinal values."""

    def has_few_levels(key: BasisKey) -> bool:
        return (
            _is_ordinal_scale(context, key.input)
            or len(context.screen.get_level_counts(key.input)) <= _MAX_LOW_CARDINALITY_LEVELS
        )

    return [
        key
        for key in _filter_stable_bases(_list_relevant_bases(context), context)
        if not (context.screen.prunes_weak_features and has_few_levels(key))
    ]


def _list_deviation_bases(context: CoderContext) -> list[BasisKey]:
    """When pruning, skip all inputs: an outlier inflates its level's code in all other folds, which trees exploit."""
    return [] if context.screen.prunes_weak_features else _filter_stable_bases(list_text_bases(context), context)


def _filter_stable_bases(keys: list[BasisKey], context: CoderContext) -> list[BasisKey]:
    """By default, drop inputs with a high rate of new levels: a code for unseen levels would not generalize."""
    return [
        key
        for key in keys
        if context.settings.coders is not None or not context.screen.has_high_new_level_rate(key.input)
    ]


def _list_logit_bases(context: CoderContext) -> list[BasisKey]:
    """By default, skip two-level inputs if there are many classes: each logit would duplicate an indicator."""
    keys, settings = _list_effect_bases(context), context.settings
    if settings.coders is not None or len(context.spec.outcome.targets) < _MIN_CLASSES_TO_SKIP_BINARY_INPUTS:
        return keys
    level_counts = {key: context.screen.get_level_counts(key.input) for key in keys}
    return [
        key
        for key, counts in level_counts.items()
        if len(counts) > 2 or counts.max() < settings.min_fraction * counts.sum()
    ]


# The impact on the link scale, which is log-odds for classification.
LINK_IMPACT = LevelStatistic(_compute_link_impact, interpolates_unseen=True)

IMPACT = Coder(
    "impact",
    _list_effect_bases,
    partial(LevelStatistic(_compute_impact, interpolates_unseen=True).fit, "impact"),
    (*REGRESSION_KINDS, *RATE_KINDS),
    CLASSIFICATION_KINDS,
    signed=True,
    multiplicity_correction=_compute_multiplicity_correction,
    setting_names=("rare_significance", "monotone"),
)
LOGIT = Coder(
    "logit",
    _list_logit_bases,
    partial(LINK_IMPACT.fit, "logit"),
    CLASSIFICATION_KINDS,
    signed=True,
    multiplicity_correction=_compute_multiplicity_correction,
    setting_names=("rare_significance", "monotone"),
)
PREVALENCE = Coder(
    "prevalence",
    _list_prevalence_bases,
    partial(LevelStatistic(_compute_prevalence, per_target=False).fit, "prevalence"),
    multiplicity_correction=_compute_multiplicity_correction,
    depends_on_sample_size=True,
)
DEVIATION = Coder(
    "deviation",
    _list_deviation_bases,
    partial(LevelStatistic(_compute_deviation, needs_squares=True).fit, "deviation"),
    REGRESSION_KINDS,
    depends_on_sample_size=True,
    needs_squares=True,
)
