"""Apply a schema, and convert pandera's report into a short, picklable error."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import pandas as pd
import pandera.pandas as pa
from pandera.errors import SchemaErrors

from crossframe.errors import CrossframeError, format_value, suggest_name

_MAX_REPORTED_FAILURES = 8


class ValidationFailed(CrossframeError):
    """`failures` has one dict for each column and failed check."""

    def __init__(self, message: str, failures: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.failures = list(failures)


def validate_frame(frame: pd.DataFrame, schema: Any) -> None:
    """Raise `ValidationFailed` if `frame` fails `schema`. `frame` is not modified, even if the schema coerces."""
    try:
        if is_polars := _is_polars_schema(schema):
            schema.validate(import_module("polars").from_pandas(frame), lazy=True)
        else:
            schema.validate(frame.copy(deep=False), lazy=True, inplace=True)
    except SchemaErrors as error:
        cases = error.failure_cases.to_pandas() if is_polars else error.failure_cases
        failures = _summarize_failures(cases, [str(name) for name in frame])
        lines = [f"The table fails the {getattr(schema, 'name', None) or 'given'} schema."]
        lines += map(_format_failure, failures[:_MAX_REPORTED_FAILURES])
        raise ValidationFailed("\n".join(lines), failures) from None


def load_schema(schema: Any) -> Any:
    """Load a pandera schema or model from an object, an import path, or a YAML or JSON file that pandera wrote."""
    loaded = schema
    if isinstance(schema, str | Path):
        readers: dict[str, Any] = {".yaml": pa.DataFrameSchema.from_yaml, ".json": pa.DataFrameSchema.from_json}
        try:
            reader = readers.get(Path(schema).suffix.replace(".yml", ".yaml"))
            loaded = reader(Path(schema).resolve(strict=True)) if reader else resolve_name(str(schema))
        except Exception as error:
            raise CrossframeError(
                f"Cannot load the schema {format_value(str(schema))}: {error}. "
                "Give module:name, or a YAML or JSON file."
            ) from None
    if not hasattr(loaded, "validate"):
        raise CrossframeError(
            f"{format_value(schema)} is not a pandera schema. Give a DataFrameSchema or DataFrameModel."
        )
    return loaded


def _is_polars_schema(schema: Any) -> bool:
    base_classes = (schema if isinstance(schema, type) else type(schema)).__mro__
    return any(base_class.__module__.startswith("pandera.api.polars") for base_class in base_classes)


def _summarize_failures(cases: pd.DataFrame, columns: list[str]) -> list[dict[str, Any]]:
    is_missing_column = cases["check"] == "column_in_dataframe"
    failures = [
        {"column": name, "rule": f"it is absent. {suggest_name(name, columns)}", "rows": 0, "examples": ""}
        for name in map(str, cases.loc[is_missing_column, "failure_case"])
    ]
    # pandera reports a row-level check once for each value in the row.
    is_row_check = (cases["schema_context"] == "DataFrameSchema") & cases["index"].notna()
    is_duplicate = is_row_check & cases.duplicated(["schema_context", "check", "index"])
    cases = cases.assign(
        column=cases["column"].mask(is_row_check), failure_case=cases["failure_case"].mask(is_row_check)
    )
    for (column, rule), rule_cases in (
        cases[~(is_missing_column | is_duplicate)].fillna({"column": ""}).groupby(["column", "check"], sort=False)
    ):
        first_cases = rule_cases.head(3)
        examples = [
            _format_example(value, row_index, is_column_check=bool(column))
            for value, row_index in zip(
                first_cases["failure_case"].tolist(), first_cases["index"].tolist(), strict=True
            )
        ]
        failures.append(
            {"column": str(column), "rule": f"{rule}.", "rows": len(rule_cases), "examples": ", ".join(examples)}
        )
    return failures


def _format_example(value: Any, row_index: Any, is_column_check: bool) -> str:
    missing_text = "nothing" if is_column_check else "a fault"
    text = missing_text if pd.isna(value) is True else format_value(value)  # `isna` of a list is an array.
    return f"{text} in row {int(row_index) + 1}" if pd.notna(row_index) else text


def _format_failure(failure: dict[str, Any]) -> str:
    subject = f"Column {format_value(failure['column'])}" if failure["column"] else "The table"
    details = f" has {failure['examples']} ({failure['rows']:,} in all)" if failure["rows"] else ""
    return f"{subject}{details}: {failure['rule']}"
