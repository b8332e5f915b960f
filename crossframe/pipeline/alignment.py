"""Align a plan's output columns with an earlier plan's, so that downstream consumers keep the same schema."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from crossframe.coders.base import CoderInput, FormulaSpec, GroupCentered, InputSet
from crossframe.coders.registry import get_coder
from crossframe.pipeline.fit import FitTask, get_usable_coders
from crossframe.plan.bases import BasisKey, LevelBasis, PairKey
from crossframe.plan.expressions import get_leaves
from crossframe.plan.features import ExpressionTerm, Feature, Indicator, Lookup, Number, Term
from crossframe.plan.spec import PlanSpec, collect_basis_keys
from crossframe.training.context import FitContext


@dataclass(frozen=True)
class FixedColumn:
    """An output column of the earlier plan. An indicator has a `basis` and `level`; an encoding has a `coder_input`."""

    name: str
    coder: str
    sources: tuple[str, ...]
    basis: BasisKey | None = None
    level: str | float | None = None
    coder_input: CoderInput | None = None


def get_fixed_columns(plan: PlanSpec) -> tuple[FixedColumn, ...]:
    def describe_feature(feature: Feature) -> FixedColumn:
        column = FixedColumn(feature.name, feature.coder, feature.columns)
        match feature.terms:
            case _ if get_coder(feature.coder).source_scope == "all" or not get_coder(feature.coder).trusted:
                pass
            case (Indicator(BasisKey() as key, bucket),) if feature.scaling is None:
                basis = plan.axes[key]
                if not isinstance(basis, LevelBasis):
                    return replace(column, basis=key)
                if bucket < len(basis.levels):
                    return replace(column, basis=key, level=basis.levels[bucket].as_py())
            case (Lookup(BasisKey("knots", name)),) if get_coder(feature.coder).interpolates_bins:
                return replace(column, coder_input=BasisKey("bins", name))
            case (Lookup(PairKey() | BasisKey("levels") as key),) | (Lookup(key), Lookup(BasisKey("neighbours"))):
                return replace(column, coder_input=key)
            case (ExpressionTerm(expression, low=low),) if len(get_leaves(expression)) > 1:
                return replace(column, coder_input=FormulaSpec(feature.name, expression, is_discovered=low is not None))
            case (Number(numeric_input),):
                return replace(column, coder_input=InputSet((numeric_input,)))
            case (Number(numeric_input), Lookup(BasisKey("levels", group_input))):
                return replace(column, coder_input=GroupCentered(numeric_input, group_input))
        return column

    return tuple(map(describe_feature, plan.features))


def add_fixed_column_tasks(
    context: FitContext, tasks: Sequence[FitTask], fixed_columns: Sequence[FixedColumn]
) -> list[FitTask]:
    """Return `tasks`, plus tasks for the `fixed_columns` that this design's searches and tests did not select."""
    screen, coders = context.screen, get_usable_coders(context)

    def is_encodable(coder_input: CoderInput) -> bool:
        match coder_input:
            case PairKey():
                return is_encodable(coder_input.left) and is_encodable(coder_input.right)
            case GroupCentered():
                bin_key = BasisKey("bins", coder_input.numeric_input)
                return is_encodable(bin_key) and is_encodable(BasisKey("levels", coder_input.group_input))
            case BasisKey(kind, name):
                usable_inputs = screen.level_inputs if kind == "levels" else screen.number_inputs
                return name in usable_inputs and screen.is_encodable(name)
            case _:
                return all(name in context.summary.numbers for name in coder_input.inputs)

    def get_task_key(task: FitTask) -> object:
        coder_input = task.coder_input
        return task.coder, coder_input.expression if isinstance(coder_input, FormulaSpec) else coder_input.inputs

    existing_keys = set(map(get_task_key, tasks))
    fixed_tasks = (
        FitTask(column.coder, column.coder_input)
        for column in fixed_columns
        if column.coder_input and column.coder in coders and is_encodable(column.coder_input)
    )
    return [*tasks, *(task for task in dict.fromkeys(fixed_tasks) if get_task_key(task) not in existing_keys)]


@dataclass(frozen=True)
class SchemaAlignment:
    """`feature_indices` has each fixed column's index into the features followed by `placeholder_features`.

    `zeroed_columns` names the placeholders that are constant zero.
    """

    feature_indices: list[int]
    placeholder_features: tuple[Feature, ...]
    zeroed_columns: list[str]


def align_to_schema(
    context: FitContext,
    features: Sequence[Feature],
    usable_indices: dict[str, int],
    fixed_columns: Sequence[FixedColumn],
) -> SchemaAlignment:
    """Match `fixed_columns` to `features`. `usable_indices` maps output names to indices into `features`.

    An unmatched column gets a placeholder: its indicator if that can be rebuilt, or else constant zero.
    """
    index_by_name: dict[str, int] = {}
    placeholder_terms: dict[str, Term | None] = {}
    for column in fixed_columns:
        index = usable_indices.get(column.name)
        indicator = _make_indicator(context, column)
        feature = None if index is None else features[index]
        # Colliding names get numeric suffixes, so the same name may now belong to another level.
        is_different_level = indicator and feature and getattr(feature.terms[0], "bucket", None) != indicator.bucket
        if index is not None and feature and feature.coder == column.coder and not is_different_level:
            index_by_name[column.name] = index
        else:
            placeholder_terms[column.name] = indicator
    if not index_by_name:
        return SchemaAlignment([], (), [])
    zero_term = _make_zero_term(context, features[next(iter(index_by_name.values()))])
    input_columns = {input_.column for input_ in context.spec.inputs}
    placeholder_features = tuple(
        Feature(
            column.name,
            tuple(source for source in column.sources if source in input_columns),
            column.coder,
            (placeholder_terms[column.name] or zero_term,),
        )
        for column in fixed_columns
        if column.name in placeholder_terms
    )
    index_by_name |= {name: index for index, name in enumerate(placeholder_terms, len(features))}
    zeroed_columns = [name for name, term in placeholder_terms.items() if not term]
    feature_indices = [index_by_name[column.name] for column in fixed_columns]
    return SchemaAlignment(feature_indices, placeholder_features, zeroed_columns)


def _make_indicator(context: FitContext, column: FixedColumn) -> Indicator | None:
    """Return the indicator term of `column`, or None if it is not an indicator or its input or level is absent."""
    key = column.basis
    if key is None or key.input not in (context.summary.levels if key.kind == "levels" else context.summary.numbers):
        return None
    basis = context.get_basis(key)
    bucket = basis.bucket_by_value.get(column.level) if isinstance(basis, LevelBasis) else 1
    return None if bucket is None else Indicator(key, bucket)


def _make_zero_term(context: FitContext, template: Feature) -> Term:
    """Return a constant zero term that reads only inputs of `template`, so that the plan needs no further column."""
    if isinstance(term := template.terms[0], Number | ExpressionTerm):
        return replace(term, fill=0.0, low=0.0, high=0.0)
    key = collect_basis_keys([template])[0]
    return Lookup(key, np.zeros((1, context.get_basis(key).size)))
