"""Render the self-contained HTML report, the notebook summary and the SVG chart. Templates escape user text."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from crossframe.errors import escape_control_characters, format_list
from crossframe.report.axes import Axis
from crossframe.report.calibration import build_calibration_plot
from crossframe.report.changes import compare_designs
from crossframe.report.diagnostics import DesignDiagnostics
from crossframe.report.formatting import (
    describe_observed_mean,
    format_display_value,
    format_mean,
    format_observed,
    format_records,
    format_rsq,
)
from crossframe.report.importance import merge_duplicate_sources, sort_by_score
from crossframe.report.panels import build_panels
from crossframe.report.views import EffectView
from crossframe.stats.families import get_family
from crossframe.table.outcome import Outcome
from crossframe.table.roles import format_roles

_MAX_CHART_BARS = 15
_MAX_TABLE_ROWS = 500
_COLOR_CHANNELS = (33, 226, 178), (82, 222, 24), (160, 214, 43)  # Red, green and blue of blue, grey and red.


def render_report(
    title: str,
    outcome: Outcome,
    diagnostics: DesignDiagnostics,
    baseline: tuple[str, DesignDiagnostics] | None = None,
    drift: pd.DataFrame | None = None,
) -> str:
    """Render the HTML report.

    `baseline` is the name and diagnostics of a design to compare with. `drift` is the drift table of the new rows
    against that design's rows.
    """
    column_panels, combination_panels = build_panels(diagnostics, outcome)
    drifted = [] if drift is None else drift[drift["drifted"]].to_dict("records")
    return (
        _get_template_environment()
        .get_template("report.html")
        .render(
            title=title,
            outcome=outcome,
            diagnostics=diagnostics,
            manifest=diagnostics.manifest,
            warnings=list(_iter_warnings(diagnostics, outcome, [row["column"] for row in drifted])),
            sources=_build_importance_bars(diagnostics.importance, _MAX_TABLE_ROWS),
            column_panels=column_panels,
            combination_panels=combination_panels,
            anchors={panel.source: index for index, panel in reversed(list(enumerate(column_panels)))},
            baseline_name=baseline and baseline[0],
            changes=baseline and compare_designs(baseline[1], diagnostics, get_family(outcome.kind)),
            drifted=None if drift is None else drifted,
            scores=sort_by_score(diagnostics.score_frame).head(_MAX_TABLE_ROWS).to_dict("records"),
        )
    )


def render_summary(
    outcome: Outcome,
    row_count: int,
    score_frame: pd.DataFrame,
    importance: pd.DataFrame,
    dropped: dict[str, str],
    split: str,
) -> str:
    """Render the HTML summary that a notebook displays for a `Result`."""
    scores = sort_by_score(score_frame).head(_MAX_CHART_BARS)
    score_records = format_records(scores if len(outcome.targets) > 1 else scores.drop(columns="outcome_class"))
    dropped_records = [{"column": name, "reason": reason} for name, reason in dropped.items()][:_MAX_CHART_BARS]
    return str(
        _get_template_macros().render_summary(
            outcome,
            row_count,
            score_frame,
            _build_importance_bars(importance, _MAX_CHART_BARS),
            score_records,
            dropped_records,
            split,
        )
    )


def render_chart(importance: pd.DataFrame) -> str:
    """Render the most important source columns as an SVG bar chart."""
    return str(_get_template_macros().render_chart(_build_importance_bars(importance, _MAX_CHART_BARS)))


def _iter_warnings(diagnostics: DesignDiagnostics, outcome: Outcome, drifted: list[str]) -> Iterator[str]:
    scores = diagnostics.score_frame
    yield from diagnostics.manifest["warnings"]
    if scores["leaks"].any():
        yield f"The outcome leaks into {format_list(scores['variable'][scores['leaks']])}. Do not train on those."
    if outcome.kind != "none" and not (scores["recommended"].any() or diagnostics.manifest.get("revealing_inputs")):
        yield "No column has a significant effect. A model on this table is unlikely to predict anything."
    if drifted:
        yield f"Drift was detected in {format_list(drifted)}. Check that the new rows are as expected."


def _build_importance_bars(importance: pd.DataFrame, max_count: int) -> list[dict[Any, Any]]:
    """Return a record per group of duplicate sources, with `rsq_bar` and `adds_bar` as percentages of the longest."""
    importance = merge_duplicate_sources(importance).head(max_count)
    rsq_values = importance[["rsq", "adds"]]
    bar_lengths = (100 * rsq_values / (rsq_values.max().max() or 1)).fillna(0).round(1).add_suffix("_bar")
    return importance.join(bar_lengths)[rsq_values.notna().any(axis=1)].to_dict("records")


def _iter_svg_curves(view: EffectView, y_axis: Axis) -> Iterator[tuple[str, str, str]]:
    """Yield the name of each series, and the SVG points of its line and of its interval."""
    x_positions = view.range_axis.locate(view.curve["center"])
    for name, values in view.iter_series(view.curve):
        lower, estimate, upper = (
            [f"{x:g},{100 - y:.1f}" for x, y in zip(x_positions, y_positions, strict=True)]
            for y_positions in y_axis.locate(values)
        )
        yield name, " ".join(estimate), " ".join(upper + lower[::-1])


def _format_color(fraction: float) -> str:
    """Return the map's colour for an effect of `fraction`, from -1 to 1."""
    return "#" + bytes(round(np.interp(fraction, (-1, 0, 1), channel)) for channel in _COLOR_CHANNELS).hex()


@cache
def _get_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("crossframe.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "format_value": format_display_value,
        "format_color": _format_color,
        "escape_controls": escape_control_characters,
        "format_roles": format_roles,
        "format_thousands": "{:,}".format,
    }
    environment.globals |= {
        "build_calibration_plot": build_calibration_plot,
        "describe_observed_mean": describe_observed_mean,
        "format_mean": format_mean,
        "format_observed": format_observed,
        "format_rsq": format_rsq,
        "iter_svg_curves": _iter_svg_curves,
    }
    return environment


def _get_template_macros() -> Any:
    return _get_template_environment().get_template("macros.html").module
