"""Name and select the scored features, and build the score frame and the plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, starmap
from typing import Any

import numpy as np
import pandas as pd

from crossframe.coders.base import Coder
from crossframe.coders.registry import select_coders
from crossframe.errors import format_list
from crossframe.parsing.near_duplicate_levels import check_near_duplicate_levels
from crossframe.pipeline.alignment import FixedColumn, SchemaAlignment, align_to_schema
from crossframe.pipeline.audit import raise_if_leaking
from crossframe.pipeline.drop_reasons import explain_unused_columns
from crossframe.pipeline.finalize import finalize_feature, get_clip_bounds
from crossframe.pipeline.profiles import build_profile
from crossframe.pipeline.revealing_inputs import find_revealing_inputs, make_revealing_input_warning
from crossframe.pipeline.runaway_rate import find_runaway_rate
from crossframe.pipeline.score import Scores
from crossframe.pipeline.unordered_outcome import iter_unordered_outcome_warnings
from crossframe.plan.bases import AnyBasisKey, Basis
from crossframe.plan.features import Feature
from crossframe.plan.spec import collect_basis_keys
from crossframe.report.drop_column_importance import compute_drop_column_importance, is_conditional_candidate
from crossframe.report.importance import DropColumnImportance
from crossframe.serving.plan import Plan
from crossframe.settings import OutputSettings
from crossframe.splits.folds import SplitChoice
from crossframe.stats.significance import apply_benjamini_hochberg
from crossframe.table.frame_adapter import make_string_array
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Bools, Ints
from crossframe.utils.data_warnings import DataWarning, WarningCode
from crossframe.utils.names import make_output_names

_FALSE_DISCOVERY_RATE = 0.05


@dataclass(frozen=True)
class Selection:
    """The plan, the score frame and the diagnostics of a design.

    `selected_indices` index the fitted features followed by `placeholder_features`. `dropped` maps each dropped
    column to the reason. `revealing_inputs` are the source columns that alone determine the outcome. `safeguards`
    is a sentence for the log. `runaway_rate` describes an outcome that looks as if its latest labels were pending.
    """

    selected_indices: Ints
    bases: dict[AnyBasisKey, Basis]
    score_frame: pd.DataFrame
    dropped: dict[str, str]
    warnings: list[DataWarning]
    plan: Plan
    split: SplitChoice
    train_fold_mask: Bools
    drop_column_importance: dict[str, DropColumnImportance]
    placeholder_features: tuple[Feature, ...] = ()
    revealing_inputs: tuple[str, ...] = ()
    safeguards: str | None = None
    runaway_rate: str | None = None

    def get_output_features(self, features: Sequence[Feature]) -> list[Feature]:
        """Return the selected `features` under their output names. Unlike the plan's, they keep their per-fold fits."""
        features = [*features, *self.placeholder_features]
        return _rename_features(
            (features[index] for index in self.selected_indices), (feature.name for feature in self.plan.features)
        )


def select_columns(
    context: FitContext,
    features: Sequence[Feature],
    scores: Scores,
    leak_causes: Sequence[str],
    keep: tuple[str, ...],
    settings: OutputSettings,
    fixed: Sequence[FixedColumn] = (),
) -> Selection:
    """Select the output features. If `fixed` is not empty, the output has exactly those columns.

    `leak_causes` has one entry per feature, which is empty if the audit found no leak.
    """
    outcome = context.spec.outcome
    coders = select_coders(context.settings, outcome.kind)
    priority_indices = (index for index, feature in enumerate(features) if coders[feature.coder].keeps_name)
    names = make_output_names([feature.name for feature in features], priority_indices, [*keep, *outcome.columns])
    if not settings.allow_leaks:
        raise_if_leaking(names, leak_causes)
    is_leaking = np.array(leak_causes, bool)
    is_trusted = np.array([coders[feature.coder].trusted for feature in features], bool)
    is_candidate = ~(scores.varies_only_by_fold & is_trusted & context.screen.clips_to_training_range)
    revealing_inputs = find_revealing_inputs(context)
    is_revealing = np.array([not revealing_inputs.keys().isdisjoint(feature.columns) for feature in features], bool)
    is_recommended = scores.is_nonconstant & ~is_leaking & ~is_revealing & is_candidate
    if outcome.kind != "none":
        is_recommended[is_recommended] = apply_benjamini_hochberg(scores.p_value[is_recommended], _FALSE_DISCOVERY_RATE)
    importance = compute_drop_column_importance(
        context, features, is_candidate & ~is_leaking, scores.rsq, scores.p_value, is_recommended
    )
    if revealing_inputs:  # Given one of those, any column that enters its formula is significant.
        for entry in importance.values():
            entry.pop("conditional_significance", None)
    conditional_columns = {column for column, entry in importance.items() if "conditional_significance" in entry}
    is_conditional = [is_conditional_candidate(item) and item.columns[0] in conditional_columns for item in features]
    is_recommended |= np.array(is_conditional, bool) & scores.is_nonconstant & ~is_leaking & is_candidate

    if fixed:
        index_by_name = {names[index]: index for index in np.flatnonzero(is_candidate).tolist()}
        alignment = align_to_schema(context, features, index_by_name, fixed)
        is_selected = np.isin(np.arange(len(features)), alignment.feature_indices)
        is_recommended &= is_selected
        exclusion_reason = "the current version has no such column"
    else:
        is_selected = is_candidate
        if settings.prune:
            is_selected = (
                is_recommended if settings.prune is True else is_candidate & (scores.p_value <= settings.prune)
            )
        alignment = SchemaAlignment(np.flatnonzero(is_selected).tolist(), (), [])
        exclusion_reason = "pruned: not significant"

    score_frame = _build_score_frame(context, features, coders, names, scores, is_leaking, is_recommended)
    if not is_candidate.all():
        score_frame = score_frame[is_candidate].reset_index(drop=True)
    named_features = [*_rename_features(features, names), *alignment.placeholder_features]
    output_features = [named_features[index] for index in alignment.feature_indices]

    warnings = [
        *starmap(make_revealing_input_warning, revealing_inputs.items()),
        *context.spec.warnings,
        *_iter_near_duplicate_level_warnings(context),
        *iter_unordered_outcome_warnings(context),
    ]
    if runaway_rate := find_runaway_rate(context):
        warnings.append(DataWarning(WarningCode.RUNAWAY_RATE, f"{runaway_rate[0].upper()}{runaway_rate[1:]}."))
    if not output_features:
        message = _format_empty_output_message(
            [*revealing_inputs], has_candidates=bool(is_candidate.any()), has_fixed_columns=bool(fixed)
        )
        warnings.append(DataWarning(WarningCode.EMPTY_OUTPUT, message))
    if alignment.zeroed_columns:
        message = f"{format_list(alignment.zeroed_columns)} can no longer be derived, and is kept as zeros."
        warnings.append(DataWarning(WarningCode.PLACEHOLDER_COLUMNS, message))

    dropped = explain_unused_columns(context, features, coders)
    dropped |= dict.fromkeys(
        compress(names, ~is_candidate),
        "it varies only from fold to fold. A numeric smoothing keeps it",
    )
    dropped |= dict.fromkeys(compress(names, is_candidate & ~is_selected), exclusion_reason)
    if settings.prune is True and not fixed:
        reason = "pruned: derived from a column that reveals the outcome, and that is not named in variables"
        dropped |= dict.fromkeys(compress(names, is_candidate & is_revealing), reason)
    final_features = tuple(
        finalize_feature(context, feature, get_clip_bounds(context, feature, scores, index))
        if index < len(features)
        else feature
        for index, feature in zip(alignment.feature_indices, output_features, strict=True)
    )
    return Selection(
        np.array(alignment.feature_indices, np.intp),
        {key: context.get_basis(key) for key in collect_basis_keys(output_features)},
        score_frame,
        dropped,
        warnings,
        _build_plan(context, final_features, keep, settings),
        _build_split_choice(context),
        context.folds.train_fold_mask,
        importance,
        alignment.placeholder_features,
        tuple(revealing_inputs),
        context.screen.describe_safeguards(),
        runaway_rate,
    )


def _build_score_frame(
    context: FitContext,
    features: Sequence[Feature],
    coders: dict[str, Coder[Any]],
    names: Sequence[str],
    scores: Scores,
    is_leaking: Bools,
    is_recommended: Bools,
) -> pd.DataFrame:
    classes = context.spec.outcome.targets or (None,)
    string_columns = {
        "variable": names,
        "source": [
            "(all)" if coders[feature.coder].source_scope == "all" else " x ".join(feature.columns)
            for feature in features
        ],
        "coder": [feature.coder for feature in features],
        "outcome_class": [classes[target] for target in scores.target],
    }
    return pd.DataFrame(
        {
            **{column: make_string_array(values) for column, values in string_columns.items()},
            "cross_fitted": np.array(
                [feature.is_cross_fitted and context.folds.count > 1 for feature in features], bool
            ),
            "moves": scores.is_nonconstant,
            "rsq": scores.rsq,
            "naive_significance": scores.naive_p_value,
            "significance": scores.p_value,
            "leaks": is_leaking,
            "recommended": is_recommended,
        },
        copy=False,
    )


def _format_empty_output_message(
    revealing_inputs: Sequence[str], *, has_candidates: bool, has_fixed_columns: bool
) -> str:
    if has_fixed_columns:
        return "same_columns keeps no column, since none of the current version's can be derived. Omit same_columns."
    if has_candidates and revealing_inputs:
        return (
            f"prune keeps no column, since {format_list(revealing_inputs)} reveals the outcome and no other is "
            "significant. Name it in variables if it is known before the outcome."
        )
    if has_candidates:
        return "prune keeps no column, since none is significant. Check the outcome, or omit prune."
    return (
        "No column can be derived: every input was dropped. "
        "Check the reasons, and add inputs that are neither constant nor IDs."
    )


def _build_split_choice(context: FitContext) -> SplitChoice:
    input_names = dict.fromkeys([*context.screen.number_inputs, *context.screen.level_inputs])
    unstable_reasons = {
        name: "the model is no worse on held-out rows without its encoding (to encode it, name it in monotone or pairs)"
        for name in input_names
        if not context.screen.is_encodable(name)
    }
    time = context.spec.time
    return replace(
        context.split_choice,
        time=time.column if time else None,
        uncoded=context.split_choice.uncoded | unstable_reasons,
    )


def _rename_features(features: Iterable[Feature], names: Iterable[str]) -> list[Feature]:
    return [
        feature if feature.name == name else replace(feature, name=name)
        for feature, name in zip(features, names, strict=True)
    ]


def _build_plan(
    context: FitContext, features: tuple[Feature, ...], keep: tuple[str, ...], settings: OutputSettings
) -> Plan:
    inputs = context.spec.inputs
    bases = {key: context.get_basis(key) for key in collect_basis_keys(features)}
    return Plan(
        context.spec.outcome,
        inputs,
        bases,
        features,
        keep,
        settings.dtype,
        settings.sparse,
        context.summary.n_rows,
        tuple(build_profile(context, input_.name, bases) for input_ in inputs if input_.is_primary),
        context.summary.sketch,
        context.roles,
    )


def _iter_near_duplicate_level_warnings(context: FitContext) -> Iterator[DataWarning]:
    for name, levels in context.summary.levels.items():
        if context.inputs[name].type == "text":
            yield from check_near_duplicate_levels(
                name, levels.dictionary, partial(context.screen.get_level_counts, name)
            )
