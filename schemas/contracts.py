"""The pandera schemas. Those for users' data call the engine's rules, so that each rule is defined once."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pandera.pandas as pa

from crossframe.errors import UnparseableValuesError, format_value
from crossframe.serving.plan import Plan
from crossframe.settings import ColumnSettings
from crossframe.splits.folds import Folds
from crossframe.table.checks import RowRule, build_row_rules
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import Input, read_inputs


def build_training_schema(settings: ColumnSettings) -> pa.DataFrameSchema:
    required_names = [*(settings.variables or ()), *settings.categorical, *settings.keep]
    columns = {name: pa.Column(nullable=True) for name in required_names}
    frame_checks = []
    for rule in build_row_rules(settings):
        subject = f"{rule.role} {format_value(rule.column)}" if rule.reads_other_columns else rule.role
        message = f"the {subject} may not be {rule.problem}; correct or drop those rows"
        check = pa.Check(partial(_check_row_rule, rule), error=message, ignore_na=False)
        if rule.reads_other_columns:
            frame_checks.append(check)
        else:
            columns[rule.column] = pa.Column(checks=check, nullable=True)
    return pa.DataFrameSchema(columns, checks=frame_checks, unique_column_names=True, name="training table")


def build_new_data_schema(plan: Plan) -> pa.DataFrameSchema:
    columns = {name: pa.Column(nullable=True) for name in plan.required}
    for input_ in plan.used_inputs:
        if input_.type != "text":
            message = f"the plan reads it as {input_.type}s; correct the value or leave it empty"
            columns[input_.column] = pa.Column(
                checks=pa.Check(partial(_check_parseable, input_), error=message), nullable=True
            )
    return pa.DataFrameSchema(columns, unique_column_names=True, name="new data")


def build_cross_frame_schema(plan: Plan) -> pa.DataFrameSchema:
    """Use frame-level checks: one check per column is slower than the assembly if there are thousands of columns."""
    derived_names = [feature.name for feature in plan.features]

    def is_finite(frame: pd.DataFrame) -> bool:
        return all(np.isfinite(values.to_numpy()).all() for _, values in frame.iloc[:, : len(derived_names)].items())

    checks = [
        pa.Check(
            lambda frame: list(frame)[: len(derived_names)] == derived_names, error="has the plan's columns, in order"
        ),
        pa.Check(lambda frame: set(list(frame)[len(derived_names) :]) <= set(plan.keep), error="has no other columns"),
        pa.Check(lambda frame: all(frame.dtypes.iloc[: len(derived_names)] == plan.dtype), error=f"holds {plan.dtype}"),
        pa.Check(is_finite, error="is finite"),
    ]
    return pa.DataFrameSchema(checks=checks, name="cross-frame")


def build_fold_plan(folds: Folds) -> pd.DataFrame:
    """Describe a split with one row for each fold."""
    row_counts = np.bincount(folds.fold, minlength=folds.count)
    return pd.DataFrame(
        {
            "fold": np.arange(len(row_counts)) + 1,
            "rows": row_counts,
            "training_rows": folds.train_fold_mask @ row_counts,
            "learns_from_itself": folds.train_fold_mask.diagonal(),
        }
    )


FOLD_PLAN_SCHEMA = pa.DataFrameSchema(
    {
        "fold": pa.Column(int, unique=True),
        "rows": pa.Column(int, pa.Check.gt(0)),
        "training_rows": pa.Column(int),
        "learns_from_itself": pa.Column(bool, pa.Check.eq(False)),
    },
    strict=True,
    name="fold plan",
)

_UNIT_INTERVAL_COLUMN = pa.Column(float, pa.Check.in_range(0, 1), nullable=True)
SCORE_FRAME_SCHEMA = pa.DataFrameSchema(
    {
        "variable": pa.Column(unique=True),
        "source": pa.Column(),
        "coder": pa.Column(),
        "outcome_class": pa.Column(nullable=True),
        "cross_fitted": pa.Column(bool),
        "moves": pa.Column(bool),
        "rsq": _UNIT_INTERVAL_COLUMN,
        "naive_significance": _UNIT_INTERVAL_COLUMN,
        "significance": _UNIT_INTERVAL_COLUMN,
        "leaks": pa.Column(bool),
        "recommended": pa.Column(bool),
    },
    checks=pa.Check(
        lambda scores: bool((~scores["recommended"] | (scores["moves"] & ~scores["leaks"])).all()),
        error="recommends only columns that move and do not leak",
    ),
    strict=True,
    ordered=True,
    name="score frame",
)


def _check_row_rule(rule: RowRule, values: "pd.Series[Any] | pd.DataFrame") -> "pd.Series[bool]":
    frame = FrameAdapter(values.to_frame(rule.column) if isinstance(values, pd.Series) else values)
    return pd.Series(~rule.find_violations(frame, rule.column), values.index)


def _check_parseable(input_: Input, values: "pd.Series[Any]") -> "bool | pd.Series[bool]":
    if not (input_.type == "number" and pd.api.types.is_numeric_dtype(values)):
        try:
            read_inputs(FrameAdapter(values.to_frame(input_.column)), [input_])
        except UnparseableValuesError as error:
            return pd.Series(~error.mask, values.index)
    return True
