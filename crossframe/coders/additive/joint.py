"""The joint and adjusted coders, which both read the joint additive model.

The joint coder sums all main effects, substring effects and interactions. The adjusted coder emits one feature per
column: the sum of the terms that depend only on that column.
"""

from collections.abc import Callable, Sequence

import numpy as np

from crossframe.coders.additive.term_search import list_encodable_bases
from crossframe.coders.base import (
    SUPERVISED_KINDS,
    Coder,
    CoderInput,
    EffectTables,
    InputSet,
    JointModelReader,
    get_source_columns,
    make_target_names,
)
from crossframe.plan.bases import AnyBasisKey
from crossframe.plan.features import Feature, Lookup, Term, stack_terms
from crossframe.training.coder_context import CoderContext
from crossframe.utils.parallel import map_parallel


def _build_features(
    coder_name: str,
    stem: str,
    context: CoderContext,
    coder_input: CoderInput,
    fits: Sequence[EffectTables],
    includes_term: Callable[[AnyBasisKey], bool],
) -> list[Feature]:
    """Return one feature per target, which sums the terms that satisfy `includes_term`."""
    fits = [{key: table for key, table in fit.items() if includes_term(key)} for fit in fits]
    first_key = next(filter(includes_term, context.screen.list_main_effect_bases()))
    zero_terms: tuple[Term, ...] = (Lookup(first_key, np.zeros((1, context.get_basis(first_key).size))),)
    names = make_target_names(context, stem)

    def build_feature(target: int) -> Feature:
        terms_by_fit = [
            tuple(Lookup(key, table[target, None]) for key, table in fit.items()) or zero_terms for fit in fits
        ]
        terms = stack_terms(terms_by_fit, list(np.arange(len(fits))[:, None]), len(fits))
        return Feature(names[target], get_source_columns(context, coder_input), coder_name, terms, target, True)

    return map_parallel(build_feature, range(len(names)), context.table.n_rows)


def _list_joint_inputs(context: CoderContext) -> list[InputSet]:
    names = tuple(dict.fromkeys(key.input for key in context.screen.list_main_effect_bases()))
    if len(names) < 2 and not any(map(context.has_common_substrings, names)):
        return []
    return [InputSet(names)]


def _list_adjusted_inputs(context: CoderContext) -> list[InputSet]:
    inputs_by_column: dict[str, list[str]] = {}
    for name in dict.fromkeys(
        key.input for key in list_encodable_bases(context, context.folds.training_sets.masks[-1])
    ):
        inputs_by_column.setdefault(context.inputs[name].column, []).append(name)
    return [InputSet(tuple(names)) for names in inputs_by_column.values()]


def _build_joint_features(
    context: CoderContext, coder_input: CoderInput, fits: Sequence[EffectTables]
) -> list[Feature]:
    return _build_features("joint", "joint_impact", context, coder_input, fits, lambda key: True)


def _build_adjusted_features(
    context: CoderContext, coder_input: CoderInput, fits: Sequence[EffectTables]
) -> list[Feature]:
    stem = f"{get_source_columns(context, coder_input)[0]}_adjusted"
    inputs = set(coder_input.inputs)
    return _build_features("adjusted", stem, context, coder_input, fits, lambda key: inputs.issuperset(key.inputs))


JOINT = Coder(
    "joint",
    _list_joint_inputs,
    JointModelReader(_build_joint_features),
    SUPERVISED_KINDS,
    source_scope="all",
    signed=True,
    needs_rows=True,
    setting_names=("max_pairs", "monotone"),
)
ADJUSTED = Coder(
    "adjusted",
    _list_adjusted_inputs,
    JointModelReader(_build_adjusted_features, includes_weak_terms=True),
    default_for=(),
    optional_for=SUPERVISED_KINDS,
    signed=True,
    needs_rows=True,
    setting_names=("max_pairs", "monotone"),
)
