"""Format values for display."""

import math
from typing import Any, assert_never

import pandas as pd

from crossframe.table.outcome import Outcome


def format_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert `frame` to a list of records with values formatted for display."""
    return [{str(name): format_display_value(value) for name, value in row.items()} for row in frame.to_dict("records")]


def format_display_value(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:,.0f}" if 999 < abs(value) < 1e9 else f"{value:.3g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else value


def describe_observed_mean(outcome: Outcome, target: str | None) -> str:
    """Name the mean of `target`, such as "mean claims per years"."""
    match outcome.kind:
        case "numeric" | "multioutput" | "none" | "count" | "amount":
            return f"mean {target or outcome.name}" + (f" per {outcome.exposure}" if outcome.exposure else "")
        case "binary" | "multiclass":
            return f"percentage where {outcome.name} is “{target}”"
        case "survival":
            return f"events per {outcome.duration}"
        case _:
            assert_never(outcome.kind)


def format_observed(outcome: Outcome, row: Any) -> str:
    """Format the `observed` mean of a row of the effects or summaries. For survival, give both of its terms."""
    if outcome.kind == "survival" and not math.isnan(row.observed):
        events, time_at_risk = format_mean(row.observed * row.weight), format_mean(row.weight)
        return f"{events} event{'s' * (events != '1')} in {time_at_risk} {outcome.duration}"
    return format_mean(row.observed, outcome.kind in ("binary", "multiclass"))


def format_mean(value: float, is_percentage: bool = False, digits: int = 4) -> str:
    if math.isnan(value):
        return "n/a"
    if is_percentage:
        return f"{value:.1%}" if value >= 0.01 else f"{100 * value:.2g}%"
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def format_tick(value: float) -> str:
    """Format a round `value` exactly, with a suffix if it is large, such as "1.25M"."""
    for magnitude, suffix, minimum in ((1e12, "T", 1e12), (1e9, "B", 1e9), (1e6, "M", 1e6), (1e3, "k", 1e4)):
        if minimum <= abs(value) < 1e3 * magnitude:
            return f"{value / magnitude:.10g}{suffix}"
    return f"{value + 0.0:.10g}"


def format_rsq(rsq: float) -> str:
    """Give three decimals, or one significant digit for a smaller value that is not negligible."""
    if math.isnan(rsq):
        return "n/a"
    return f"{rsq:.4f}" if 0.00005 <= rsq < 0.001 else f"{rsq:.3f}"
