"""Attribute `joint_impact`, or a model's importances, to source columns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.plan.backends.arrays import build_bucket_index, compute_feature_values, sum_terms
from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.features import Feature, Term
from crossframe.plan.spec import PlanSpec
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.utils.arrays import Floats, safe_divide

_UNATTRIBUTED_LABEL = "(all)"

Contributions = dict[tuple[str, ...], Floats]


def explain_joint_impact(plan: PlanSpec, frame: FrameAdapter, outcome_class: Any) -> pd.DataFrame:
    targets, joint_plan = plan.outcome.targets, _select_joint_features(plan)
    by_class = {str(targets[feature.target or 0]): feature for feature in joint_plan.features}
    if not by_class:
        raise CrossframeError(
            "The plan has no joint_impact to explain. It needs an outcome, two inputs and the joint coder, unpruned. "
            "For one column, use effects."
        )
    if outcome_class is not None:
        if (name := str(outcome_class)) not in by_class:
            hint = suggest_name(name, by_class) if targets[0] else "Leave outcome_class out."
            raise CrossframeError(f"The plan has no joint_impact for {format_value(name)}. {hint}")
        by_class = {name: by_class[name]}
    index, columns = build_bucket_index(joint_plan, frame), dict[str, Floats]()
    for name, feature in by_class.items():
        prefix = f"{name}: " if outcome_class is None and len(targets) > 1 else ""
        for sources, values in _compute_contributions(plan, feature, index).items():
            label = prefix + " x ".join(sources)
            columns[label] = columns.get(label, 0) + values
    return pd.DataFrame(columns, copy=False)


def aggregate_by_source(plan: PlanSpec, values: Any, frame: FrameAdapter | None) -> "pd.Series[float] | pd.DataFrame":
    table, by_row = _as_table(plan, values)
    if frame is not None and by_row and frame.n_rows != len(table):
        raise CrossframeError(
            f"values has {len(table):,} rows and frame {frame.n_rows:,}. Pass the rows that values was computed on."
        )
    features, joint_plan = {feature.name: feature for feature in plan.features}, _select_joint_features(plan)
    index = build_bucket_index(joint_plan, frame) if frame is not None and joint_plan.features else None
    totals: dict[str, Floats] = {}
    for name, column in table.items():
        importances, feature = column.to_numpy(np.float64), features.get(str(name))
        if feature is None or not feature.is_additive_model:
            allocations = {(feature and feature.columns) or (str(name),): importances}
        else:
            allocations = (
                {(_UNATTRIBUTED_LABEL,): importances}
                if index is None
                else _allocate_importance(importances, _compute_contributions(plan, feature, index), by_row)
            )
        for sources, allocation in allocations.items():
            for source in sources:
                totals[source] = totals.get(source, 0) + allocation / len(sources)
    result = pd.DataFrame(totals, index=table.index)
    result = result[result.abs().mean().sort_values(ascending=False, kind="stable").index]
    return result if by_row else result.iloc[0].rename(None).rename_axis("source")


def _select_joint_features(plan: PlanSpec) -> PlanSpec:
    return replace(plan, features=tuple(feature for feature in plan.features if feature.is_additive_model), keep=())


def _compute_contributions(plan: PlanSpec, feature: Feature, index: BucketIndex) -> Contributions:
    """Split the feature's values by source columns. The effect of scaling and clipping is allocated among them."""
    column_by_input = {input_.name: input_.column for input_ in plan.inputs}
    terms: dict[tuple[str, ...], list[Term]] = {(column,): [] for column in feature.columns}
    for term in feature.terms:
        term_columns = {column_by_input[name] for name in replace(feature, terms=(term,)).inputs}
        sources = tuple(column for column in dict.fromkeys(column_by_input.values()) if column in term_columns)
        terms.setdefault(sources, []).append(term)
    slope = 1 if feature.scaling is None else feature.scaling[0, 1]
    contributions = {
        sources: slope * sum_terms(replace(feature, terms=tuple(source_terms)), index, None)
        if source_terms
        else np.zeros(index.n_rows)
        for sources, source_terms in terms.items()
    }
    return _allocate_residual(compute_feature_values(feature, index), contributions)


def _allocate_residual(total: Floats, contributions: Contributions) -> Contributions:
    """Allocate `total - sum(contributions)` in proportion to their magnitudes, or equally if all are zero."""
    total_magnitude, residual = sum(map(np.abs, contributions.values())), total - sum(contributions.values())
    return {
        sources: contribution
        + residual
        * np.where(total_magnitude > 0, safe_divide(np.abs(contribution), total_magnitude), 1 / len(contributions))
        for sources, contribution in contributions.items()
    }


def _allocate_importance(values: Floats, contributions: Contributions, by_row: bool) -> Contributions:
    """Allocate an importance by each contribution's variance, or SHAP values by its deviation from its mean."""
    centered = {
        sources: contribution - contribution.sum() / max(len(contribution), 1)
        for sources, contribution in contributions.items()
    }
    if not by_row:
        sums_of_squares = {
            sources: np.array([contribution @ contribution]) for sources, contribution in centered.items()
        }
        total_sum_of_squares = sum(sums_of_squares.values())
        return _allocate_residual(
            values,
            {
                sources: values * safe_divide(sum_of_squares, total_sum_of_squares)
                for sources, sum_of_squares in sums_of_squares.items()
            },
        )
    total = np.sum(list(centered.values()), axis=0)
    slope = safe_divide(values @ total, total @ total)
    return _allocate_residual(values, {sources: slope * contribution for sources, contribution in centered.items()})


def _as_table(plan: PlanSpec, values: Any) -> tuple[pd.DataFrame, bool]:
    """Return `values` as [row, derived column], and whether they are per-row values."""
    if isinstance(values, Mapping | pd.Series | pd.DataFrame):
        by_row = isinstance(values, pd.DataFrame)
        table = values if isinstance(values, pd.DataFrame) else pd.DataFrame([dict(values)])
        if unknown_columns := [name for name in table if name not in plan.columns]:
            hint = suggest_name(str(unknown_columns[0]), plan.columns)
            raise CrossframeError(f"The plan gives no column {format_list(unknown_columns)}. {hint}")
        return table, by_row
    array = np.asarray(getattr(values, "values", values), np.float64)
    feature_names = [feature.name for feature in plan.features]
    names_by_count = {len(plan.columns): plan.columns, len(feature_names): feature_names}
    if array.ndim not in (1, 2) or array.shape[-1] not in names_by_count:
        raise CrossframeError(
            f"values has the shape {array.shape}, where the plan has {len(feature_names)} derived columns. "
            "Pass one value per column, for one class and without the expected value, "
            "or name them in a Series or a DataFrame."
        )
    return pd.DataFrame(np.atleast_2d(array), columns=names_by_count[array.shape[-1]]), array.ndim == 2
