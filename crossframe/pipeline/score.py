"""Compute each feature's R² and p-value: from sufficient statistics where possible, and otherwise from the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from crossframe.coders.registry import select_coders
from crossframe.plan.backends.arrays import compute_feature_values, sum_terms
from crossframe.plan.bases import AnyBasisKey, BasisKey, PairKey
from crossframe.plan.features import Feature, Indicator, Lookup, Number
from crossframe.stats.selection import compute_selection_correction
from crossframe.stats.significance import GroupTest, compute_covariance_statistic, compute_regression_test
from crossframe.stats.sufficient import Moments, Sums, Totals
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Bools, Floats, Ints, compute_dot_product, compute_flat_index, safe_divide
from crossframe.utils.parallel import MemoCache, map_parallel

# Both are relative to a feature's variance.
_MIN_WITHIN_FOLD_VARIANCE_RATIO = 1e-3
_VARIANCE_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Scores:
    """Arrays with one element per feature.

    `target` is the feature's own target, or else the target with the highest R². `naive_p_value` is from the F-test on
    the cross-frame; `p_value` is from the prequential covariance test, with multiplicity corrections. `low`, `high`
    and `standard_deviation` describe the cross-frame values.
    """

    is_nonconstant: Bools
    target: Ints
    rsq: Floats
    naive_p_value: Floats
    p_value: Floats
    low: Floats
    high: Floats
    standard_deviation: Floats
    varies_only_by_fold: Bools


@dataclass(frozen=True)
class _FeatureMoments:
    """The moments of a feature's `out_of_fold` values, summed over folds, and of its `prequential` values, by fold.

    If `is_row_based`, they cover the rows in memory, which may be a sample. Otherwise they cover the full summary.
    """

    out_of_fold: Moments
    prequential: Moments
    is_row_based: bool
    low: float = -math.inf
    high: float = math.inf
    varies_only_by_fold: bool = False


_KnotMomentCache = MemoCache[AnyBasisKey, tuple[Sums, Moments]]


def score_features(context: FitContext, features: Sequence[Feature]) -> Scores:
    # The curves of one input, one for each class, share their knot moments.
    compute_moments = partial(_compute_moments, context, _KnotMomentCache())
    moments = map_parallel(compute_moments, features, context.summary.n_rows, _estimate_cost)
    count = len(features)
    scores = Scores(
        is_nonconstant=np.zeros(count, bool),
        target=np.zeros(count, np.intp),
        rsq=np.zeros(count),
        naive_p_value=np.zeros(count),
        p_value=np.zeros(count),
        low=np.array([item.low for item in moments]),
        high=np.array([item.high for item in moments]),
        standard_deviation=np.zeros(count),
        varies_only_by_fold=np.array([item.varies_only_by_fold for item in moments], bool),
    )
    coders = select_coders(context.settings, context.spec.outcome.kind)
    signed = np.array([coders[feature.coder].signed and feature.target is not None for feature in features], bool)
    # Features that use the same totals, blocks and targets are tested in one vectorized call.
    indices_by_kind: dict[tuple[bool, bool, bool], list[int]] = {}
    for index, feature in enumerate(features):
        kind = moments[index].is_row_based, feature.per_fit, feature.target is None
        indices_by_kind.setdefault(kind, []).append(index)
    training_sets = context.folds.training_sets
    for (is_row_based, per_fit, uses_all_targets), indices in indices_by_kind.items():
        totals = context.row_totals if is_row_based else context.summary.totals
        first_targets = np.array([[features[index].target or 0] for index in indices])
        targets = first_targets + np.arange(max(totals.sums.target_count, 1) if uses_all_targets else 1)
        block_starts = np.flatnonzero(np.diff(_get_fold_blocks(context, per_fit), prepend=-1))
        fold_weights = np.broadcast_to(totals.sums.weight_powers[..., 0], (3, context.folds.count))
        weights = np.add.reduceat(fold_weights, block_starts, axis=1)
        outcome = totals.outcome.sum_blocks(block_starts)
        out_of_fold = Moments.stack(moments[index].out_of_fold for index in indices)
        prequential = Moments.stack(moments[index].prequential for index in indices)
        training_row_counts = None
        if per_fit:
            prequential = prequential.sum_blocks(block_starts)
            training_masks = training_sets.masks[training_sets.prequential_set_index[block_starts]]
            training_row_counts = training_masks @ totals.sums.counts[:, 0]
        is_nonconstant, rsq, naive_p_values = compute_regression_test(
            out_of_fold, outcome.sum_folds()[targets], weights.sum(axis=1), totals.sums.counts.sum()
        )
        p_values = compute_covariance_statistic(
            prequential, outcome[targets], weights, training_row_counts, totals.sums.has_exposure
        ).compute_p_value(signed[indices, None])
        best_index = np.arange(len(indices)), rsq.argmax(axis=1)
        scores.standard_deviation[indices] = np.sqrt(_compute_variance(out_of_fold, weights[0].sum())[:, 0])
        scores.is_nonconstant[indices] = is_nonconstant[best_index]
        scores.target[indices] = targets[best_index]
        scores.rsq[indices] = rsq[best_index]
        scores.naive_p_value[indices] = naive_p_values[best_index]
        scores.p_value[indices] = p_values.min(axis=1) * targets.shape[1]  # Bonferroni correction over targets.
    if context.groups is not None:
        scores.p_value[:] = _compute_clustered_p_values(context, context.groups, features, signed)
    for index, feature in enumerate(features):
        compute_correction = coders[feature.coder].multiplicity_correction
        correction = compute_correction(context, feature) if compute_correction else 1.0
        if any(context.screen.was_validated(name, feature.per_fit) for name in feature.inputs):
            correction = max(correction, compute_selection_correction())
        scores.p_value[index] *= correction
    np.minimum(scores.p_value, 1, out=scores.p_value)
    if not len(context.table.outcome):
        scores.rsq[:] = scores.naive_p_value[:] = scores.p_value[:] = np.nan
    return scores


def _get_fold_blocks(context: FitContext, per_fit: bool) -> Ints:
    """Return each fold's block in the covariance test. A feature that is not fitted per training set has one block."""
    block_index = context.folds.training_sets.block_index
    return block_index if per_fit else np.zeros_like(block_index)


def _estimate_cost(feature: Feature) -> tuple[int, int]:
    """Order features by target, then by table size, to reduce contention for memoized sums and for the GIL."""
    return -(feature.target or 0), feature.table_size


def _compute_moments(context: FitContext, knot_moments: _KnotMomentCache, feature: Feature) -> _FeatureMoments:
    targets = slice(None) if feature.target is None else slice(feature.target, feature.target + 1)
    moments = _compute_moments_from_sums(context, knot_moments, feature, targets)
    return moments or _compute_moments_from_rows(context, feature, targets)


def _compute_moments_from_rows(context: FitContext, feature: Feature, targets: slice) -> _FeatureMoments:
    def compute_fold_moments(values: Floats) -> Moments:
        values -= values[0]  # Shifting towards 0 avoids cancellation in the central moments.
        return Moments.from_rows(values, context.row_stats, context.folds.fold, context.folds.count, targets)

    values = compute_feature_values(feature, context.index, context.oof_set_index)
    low, high = float(values.min()), float(values.max())
    out_of_fold = compute_fold_moments(values)
    if feature.per_fit:
        prequential = compute_fold_moments(sum_terms(feature, context.index, context.prequential_set_index))
    elif feature.scaling is None:
        prequential = out_of_fold.sum_folds(keepdims=True)
    else:
        prequential = compute_fold_moments(sum_terms(feature, context.index, None)).sum_folds(keepdims=True)
    varies_only_by_fold = feature.per_fit and _has_only_between_fold_variance(out_of_fold, context.row_totals)
    return _FeatureMoments(out_of_fold.sum_folds(), prequential, True, low, high, varies_only_by_fold)


def _compute_moments_from_sums(
    context: FitContext, knot_moments: _KnotMomentCache, feature: Feature, targets: slice
) -> _FeatureMoments | None:
    """Return the moments from sums by bucket, without a pass over the rows, or None if `feature` does not allow it."""
    if (
        feature.scaling is not None
        or feature.leave_one_out_values is not None
        or (feature.target is not None and not feature.per_fit)
    ):
        return None
    match feature.terms, feature.per_fit:
        case (Number(low=None) as term,), False:
            summary = context.summary.numbers[term.input]
            fill = term.fill - context.spec.offsets.get(term.input, 0.0)
            moments = summary.moments + Moments.from_buckets(np.array([[0, fill]]), summary.sums)
        case (Indicator(basis=BasisKey("missing", name), bucket=bucket),), False:
            moments = Moments.from_buckets(np.eye(2)[bucket, None], context.summary.numbers[name].sums)
        case (Indicator(basis=BasisKey("levels") as key, bucket=bucket),), False:
            sums = context.sums.get_sums(key)
            level_sums = sums.replace_data(sums.data[..., bucket, None]).sum_all_folds()
            moments = Moments.from_buckets(np.ones((1, 1)), level_sums)
        case (Lookup(basis=BasisKey("levels") | PairKey()) as lookup,), True:
            return _compute_lookup_moments(context, lookup, targets)
        case (Lookup(basis=BasisKey("knots")) as lookup,), True if feature.target is not None:
            return _compute_curve_moments(context, knot_moments, lookup, feature.target)
        case _:
            return None
    return _FeatureMoments(moments.sum_folds(), moments, is_row_based=False)


def _compute_lookup_moments(context: FitContext, term: Lookup, targets: slice) -> _FeatureMoments:
    training_sets, table = context.folds.training_sets, term.table
    values = table.take([training_sets.oof_set_index, training_sets.prequential_set_index], axis=0)
    sums, totals = context.sums.get_sums(term.basis), context.sums.get_totals(term.basis)
    observed_values = values[0][sums.counts > 0]
    values[0] -= table[-1, 0]
    values[1] -= values[1, :, :1].copy()
    moments = Moments.from_buckets(values, sums, targets)
    out_of_fold, weight = moments[0].sum_folds(), sums.weight.sum(axis=0)
    # The plan's values may be constant even if the folds' are not, as with the prevalence of equal-sized levels.
    centered_plan_values = table[-1] - compute_dot_product(table[-1], weight) / weight.sum()
    is_constant_in_plan = (
        compute_dot_product(centered_plan_values**2, weight)
        < _VARIANCE_TOLERANCE * weight.sum() * _compute_variance(out_of_fold, weight.sum())[0]
    )
    varies_only_by_fold = bool(is_constant_in_plan) or _has_only_between_fold_variance(
        moments[0], totals, may_omit_fold=True
    )
    is_row_based = not context.sums.is_summarized(term.basis)
    low, high = float(observed_values.min()), float(observed_values.max())
    return _FeatureMoments(out_of_fold, moments[1], is_row_based, low, high, varies_only_by_fold)


def _compute_curve_moments(
    context: FitContext, knot_moments: _KnotMomentCache, term: Lookup, target: int
) -> _FeatureMoments:
    """Return the moments of a piecewise linear curve, as an affine map of the rows' offsets from their knots."""
    sums, offset_moments = knot_moments.get_or_compute(term.basis, partial(_compute_knot_offset_moments, context))
    training_sets = context.folds.training_sets

    def compute_fold_moments(table: Floats) -> Moments:
        return offset_moments.apply_affine_map(table - table[0, 0], np.diff(table, append=0), sums, target)

    oof_table = term.table[training_sets.oof_set_index]
    out_of_fold = compute_fold_moments(oof_table)
    prequential = compute_fold_moments(term.table[training_sets.prequential_set_index])
    is_knot_used = sums.counts > 0
    is_knot_used[:, 1:] |= offset_moments.total[0].reshape(oof_table.shape)[:, :-1] > 0
    low, high = float(oof_table[is_knot_used].min()), float(oof_table[is_knot_used].max())
    varies_only_by_fold = _has_only_between_fold_variance(out_of_fold, context.row_totals)
    return _FeatureMoments(out_of_fold.sum_folds(), prequential, True, low, high, varies_only_by_fold)


def _compute_knot_offset_moments(context: FitContext, key: AnyBasisKey) -> tuple[Sums, Moments]:
    """Return, by fold and left knot, the rows' sums and the moments of their fractional offsets to the next knot."""
    positions = context.index.get_buckets(key)
    shape = context.folds.count, context.get_basis(key).size
    left_knots = positions.astype(np.int32)
    buckets, bucket_count = compute_flat_index(context.folds.fold, left_knots, shape), shape[0] * shape[1]
    sums = context.row_stats.sum_by_bucket(buckets, bucket_count)
    offset_moments = Moments.from_rows(positions - left_knots, context.row_stats, buckets, bucket_count)
    return sums.replace_data(sums.data.reshape(-1, *shape)), offset_moments


def _compute_variance(moments: Moments, weight: Floats | float) -> Floats:
    return np.maximum(safe_divide(moments.sum_of_squares, weight) - safe_divide(moments.total, weight) ** 2, 0)


def _has_only_between_fold_variance(fold_moments: Moments, totals: Totals, may_omit_fold: bool = False) -> bool:
    """Return whether the within-fold sum of squares is negligible relative to the between-fold one (one-way ANOVA).

    If `may_omit_fold`, also test without the fold of largest within-fold sum, as when a model is validated on it.
    """
    weight, moments = totals.sums.weight[:, 0], fold_moments[0]
    within_squares = _compute_variance(moments, weight) * weight
    means = safe_divide(moments.total, weight)
    # Fast path: most features vary within several folds.
    if within_squares.sum() - within_squares.max() >= _MIN_WITHIN_FOLD_VARIANCE_RATIO * moments.sum_of_squares.sum():
        return False

    def is_within_variance_negligible(fold_mask: Bools) -> bool:
        masked_weight = np.where(fold_mask, weight, 0.0)
        grand_mean = safe_divide(compute_dot_product(masked_weight, means), masked_weight.sum())
        between_squares = compute_dot_product(masked_weight, (means - grand_mean) ** 2)
        return bool(
            np.count_nonzero(masked_weight) > 1
            and within_squares[fold_mask].sum() < _MIN_WITHIN_FOLD_VARIANCE_RATIO * between_squares
        )

    if is_within_variance_negligible(np.ones(len(weight), bool)):
        return True
    return may_omit_fold and is_within_variance_negligible(np.arange(len(weight)) != within_squares.argmax())


def _compute_clustered_p_values(
    context: FitContext, groups: Ints, features: Sequence[Feature], signed: Bools
) -> list[float]:
    """Return each feature's cluster-robust p-value, with a Bonferroni correction over targets."""
    table = context.table
    tests: MemoCache[tuple[int | None, bool], GroupTest] = MemoCache()

    def build_test(key: tuple[int | None, bool]) -> GroupTest:
        target, per_fit = key
        row_blocks = _get_fold_blocks(context, per_fit).astype(np.int16).take(context.folds.fold)
        outcome = table.outcome if target is None else table.outcome[target, None]
        return GroupTest(outcome, table.outcome_weights, row_blocks, groups, table.exposure is not None)

    def compute_p_value(index: int) -> float:
        feature = features[index]
        values = sum_terms(feature, context.index, context.prequential_set_index)
        test = tests.get_or_compute((feature.target, feature.per_fit), build_test)
        p_values = test.compute_statistic(values).compute_p_value(signed[index])
        return len(p_values) * float(p_values.min())

    return map_parallel(compute_p_value, range(len(features)), table.n_rows)
