"""Permutation test for target leakage: refit on a shuffled outcome, and test each feature for association with it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from crossframe.coders.base import TrainingSetBatch
from crossframe.coders.registry import needs_squares, select_coders
from crossframe.errors import LeakError, format_list
from crossframe.pipeline.fit import FitTask, fit_features_by_task, repeat_joint_search
from crossframe.plan.backends.arrays import compute_feature_values
from crossframe.plan.features import Feature
from crossframe.splits.folds import SplitResult
from crossframe.stats.significance import RowTest
from crossframe.training.context import FitContext
from crossframe.training.summary import summarize_table
from crossframe.utils.arrays import Bools, Floats

_MAX_SAFE_FOLDS = 20  # With more, folds approach leave-one-out, and built-in coders can leak too.
_ALPHA = 3e-7
_MIN_RSQ = 0.01  # Any k-fold target encoding has a harmless R² of order folds / rows.

_LEAK_CAUSES = {
    "linear": "the feature is linearly correlated with each row's own outcome, because it contains the mean of the "
    "other rows",
    "autocorrelation": "rows with adjacent feature values have correlated outcomes, because within a level the feature "
    "depends on the outcome of the left-out row",
}

type _FeatureKey = tuple[str, tuple[str, ...], str]


def describe_audit(context: FitContext, features: Sequence[Feature], leak_causes: Sequence[str]) -> str:
    audited_coders = _select_coders_to_audit(context, features)
    audited_count = sum(feature.coder in audited_coders for feature in features)
    if not audited_count:
        return f"not needed, since built-in coders do not leak with up to {_MAX_SAFE_FOLDS} folds."
    leak_count = sum(map(bool, leak_causes))
    return f"{audited_count} columns were refitted on shuffled outcomes, and {leak_count or 'none'} leaked."


def _select_coders_to_audit(context: FitContext, features: Sequence[Feature]) -> set[str]:
    if context.folds.leave_one_out or context.folds.count > _MAX_SAFE_FOLDS:
        return {feature.coder for feature in features if feature.target is not None}
    coders = select_coders(context.settings, context.spec.outcome.kind)
    return {name for name, coder in coders.items() if not coder.trusted}


def audit_features(context: FitContext, tasks: Sequence[FitTask], features: Sequence[Feature]) -> list[str]:
    """Return each feature's leak cause (a key of `_LEAK_CAUSES`), or "" if no leak was detected."""
    audited_coders = _select_coders_to_audit(context, features)
    leak_causes: dict[_FeatureKey, str] = {}
    tasks = [task for task in tasks if task.coder in audited_coders]
    # A real leak appears under every permutation, so a second permutation must confirm the first.
    for seed in range(2):
        if not tasks:
            break
        shuffled_context = _shuffle_outcome(context, np.random.default_rng(seed))
        batch = TrainingSetBatch.from_context(shuffled_context)
        features_by_task = fit_features_by_task(shuffled_context, repeat_joint_search(shuffled_context, tasks), batch)
        results = [
            (task, _get_feature_key(feature), _detect_leak(shuffled_context, feature))
            for task in tasks
            for feature in features_by_task[task]
        ]
        leak_causes = {key: cause for _, key, cause in results if cause and (seed == 0 or key in leak_causes)}
        tasks = list(dict.fromkeys(task for task, key, _ in results if key in leak_causes))
    return [leak_causes.get(_get_feature_key(feature), "") for feature in features]


def raise_if_leaking(names: list[str], leak_causes: Sequence[str]) -> None:
    leaks = [(name, cause) for name, cause in zip(names, leak_causes, strict=True) if cause]
    if not leaks:
        return
    details = " ".join(
        f"In {format_list(name for name, leak_cause in leaks if leak_cause == cause)}, {description}."
        for cause, description in _LEAK_CAUSES.items()
        if cause in leak_causes
    )
    raise LeakError(
        f"Cross-validation leaks the outcome, as refitting on shuffled outcomes shows. {details} "
        "Use a split with 5 to 10 folds and leave center_custom on, or set allow_leaks to keep them, flagged.",
        [name for name, _ in leaks],
    )


def _get_feature_key(feature: Feature) -> _FeatureKey:
    return feature.coder, feature.columns, feature.name


def _shuffle_outcome(context: FitContext, rng: np.random.Generator) -> FitContext:
    """Return a context with the outcome permuted: within folds if they are stratified, to preserve stratification."""
    table, folds = context.table, context.folds
    blocks = folds.fold if folds.stratified else np.zeros_like(folds.fold)
    permutation = np.empty(len(blocks), np.intp)
    permutation[np.argsort(blocks, kind="stable")] = np.lexsort((rng.random(len(blocks)), blocks))
    exposure = None if table.exposure is None else table.exposure[permutation]
    table = replace(table, outcome=table.outcome[:, permutation], exposure=exposure)
    with_squares = needs_squares(context.settings, context.spec.outcome.kind)
    summary = summarize_table(table, folds, context.spec, with_squares, context.summary.sketch)
    return FitContext(context.spec, summary, table, SplitResult(folds, context.split_choice), context.settings)


def _detect_leak(context: FitContext, feature: Feature) -> str:
    """Return the key in `_LEAK_CAUSES` of the first test that is significant, or "" if neither is."""
    has_weight = context.row_stats.weight[0] > 0
    values = compute_feature_values(feature, context.index, context.oof_set_index)[has_weight]
    outcome = context.table.outcome[feature.target or 0, has_weight]
    if _are_correlated(values, outcome, signed=False):
        return "linear"
    # The lag-1 rank autocorrelation of the outcome, in feature order, is what a fully grown tree could exploit.
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    ranks = np.asarray(pd.Series(outcome[order]).rank(), np.float64)
    return "autocorrelation" if _are_correlated(ranks[1:], ranks[:-1], signed=True) else ""


def _are_correlated(x: Floats, y: Floats, signed: Bools | bool) -> bool:
    """Return whether R² exceeds `_MIN_RSQ` and is significant at `_ALPHA`. The test is one-sided if `signed`."""
    if len(x) < 3:
        return False
    statistic = RowTest(y[None], None, np.zeros(len(x), np.intp)).compute_statistic(x)
    exceeds_min_rsq = statistic.value[0] ** 2 > _MIN_RSQ * (len(x) - 1) * statistic.variance[0]
    return bool(exceeds_min_rsq and statistic.compute_p_value(signed)[0] < _ALPHA)
