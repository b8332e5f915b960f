"""Explain why an input column, or its trend, contributes no feature."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crossframe.coders.base import Coder
from crossframe.plan.features import Feature
from crossframe.training.context import FitContext


def explain_unused_columns(
    context: FitContext, features: Sequence[Feature], coders: dict[str, Coder[Any]]
) -> dict[str, str]:
    """Return the reason for each unused column, and for each screened-out input of a used column."""
    column_features = [feature for feature in features if coders[feature.coder].source_scope != "all"]
    encoded_columns = {
        column for feature in column_features if coders[feature.coder].reads_values for column in feature.columns
    }
    source_columns = {column for feature in column_features for column in feature.columns}
    screening_reasons = context.screen.unusable_reasons | {
        name: "the time is output only as a validated trend. Name it in variables, or set time=False, to keep it"
        for name in context.inputs
        if context.screen.is_replaced_by_trend(name)
    }
    reasons: dict[str, str] = {}
    for name, input_ in context.inputs.items():
        if input_.column in encoded_columns or input_.column in reasons:
            if name in screening_reasons:
                reasons[name] = screening_reasons[name]
            continue
        reason = context.split_choice.uncoded.get(name) or screening_reasons.get(name) or _explain_input(context, name)
        if input_.column in source_columns:
            reason += "; only its missing flag is kept"
        reasons[input_.column] = reason
    return reasons


def _explain_input(context: FitContext, name: str) -> str:
    if name in context.screen.level_inputs or name in context.screen.number_inputs:
        return "no selected coder applies: change coders to use it"
    if context.inputs[name].type != "text":
        return "constant"
    dictionary = context.summary.levels[name].dictionary
    if not context.screen.is_id(name):
        return "always missing" if dictionary.to_pylist() == [None] else "constant"
    if context.screen.get_level_counts(name)[np.asarray(dictionary.is_valid())].max() > 1:
        return "an ID: its values rarely repeat, so a code would vary only from fold to fold"
    return "an ID: no value repeats"
