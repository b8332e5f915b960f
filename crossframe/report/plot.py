"""Plot one factor's effects with Matplotlib."""

import io
import textwrap
from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from crossframe.errors import escape_control_characters
from crossframe.report.axes import Axis
from crossframe.report.views import EffectView, build_view, rank_targets
from crossframe.table.outcome import Outcome

_MAX_LEVELS = 20
_SERIES_STYLES = {"marginal": ("Marginal", "#2f6fb3"), "adjusted": ("Adjusted for the other columns", "#c2571a")}


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Render for Jupyter, which displays figures automatically only after pyplot is imported."""
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def plot_effects(effects: pd.DataFrame, outcome: Outcome, means: Mapping[str | None, float]) -> Figure:
    """Plot one factor's `effects` on the target where they are strongest. `means` are the overall means by target."""
    view = build_view(rank_targets(effects)[0], outcome, means, _MAX_LEVELS)
    parts = [
        (draw, height)
        for draw, height, rows in (
            (_draw_curve, 3.0, view.curve),
            (_draw_map, 5.0, view.cells),
            (_draw_levels, 0.3 + 0.36 * len(view.levels), view.levels),
        )
        if len(rows)
    ]
    heights = [height for _, height in parts]
    figure = NotebookFigure(figsize=(7.5, 1.2 + sum(heights) + 0.5 * len(heights)), layout="constrained")
    subplots = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for (draw, _), axes in zip(parts, subplots, strict=True):
        draw(axes, view)
    heading = _format_label(str(effects["name"].iat[0]), 70)
    if view.level_count > len(view.levels):
        heading += f"\nHighest and lowest of {view.level_count:,} levels, by confidence bound"
    figure.suptitle(heading)
    if not len(view.cells):
        figure.legend(*subplots[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_curve(axes: Axes, view: EffectView) -> None:
    x_axis = view.range_axis
    y_axis, positions = view.build_value_axis(view.curve, 14), x_axis.locate(view.curve["center"])
    for name, values in view.iter_series(view.curve):
        lower, estimate, upper = y_axis.locate(values)
        label, colour = _SERIES_STYLES[name]
        axes.plot(positions, estimate, color=colour, label=label)
        axes.fill_between(positions, lower, upper, color=colour, alpha=0.15, linewidth=0)
    axes.set_xticks(*_split_ticks(x_axis))
    axes.set_yticks(*_split_ticks(y_axis))
    axes.axhline(y_axis.locate(view.scale.reference), color="grey", linewidth=1)
    axes.set(xlabel="" if x_axis.is_linear else "Spaced by rank", ylabel=_format_axis_label(view, 32), ylim=(0, 100))


def _draw_levels(axes: Axes, view: EffectView) -> None:
    x_axis, y_positions = view.build_value_axis(view.levels, 14), -np.arange(len(view.levels))
    for index, (name, values) in enumerate(view.iter_series(view.levels)):
        lower, estimate, upper = x_axis.locate(values)
        label, colour = _SERIES_STYLES[name]
        y = y_positions + 0.15 * (len(view.series) - 1 - 2 * index)
        axes.hlines(y, lower, upper, color=colour)
        axes.plot(estimate, y, "o", markersize=4, color=colour, label=label)
    names = zip(view.levels["level"], view.levels["rows"], strict=True)
    axes.set_yticks(y_positions, [_format_label(f"{level} ({rows:,} rows)", 48) for level, rows in names])
    axes.axvline(x_axis.locate(view.scale.reference), color="grey", linewidth=1)
    axes.set_xticks(*_split_ticks(x_axis))
    axes.set(xlabel=_format_axis_label(view, 60), xlim=(0, 100), ylim=(y_positions[-1] - 0.6, 0.6))


def _draw_map(axes: Axes, view: EffectView) -> None:
    x_axis, y_axis, aspect = view.map_axes
    corners = np.array(
        [view.cells[side] for side in ("west", "south", "east", "south", "east", "north", "west", "north")]
    ).T
    cells = PolyCollection(list(corners.reshape(-1, 4, 2)), cmap="coolwarm", norm=CenteredNorm(0, view.color_limit))
    cells.set_array(view.cells["robust_effect"])
    axes.add_collection(cells)
    axes.set(xlim=x_axis.values, ylim=y_axis.values, box_aspect=1 / aspect)
    formatter = FuncFormatter(lambda effect, _: view.scale.format_effect(effect))
    axes.figure.colorbar(cells, ax=axes, format=formatter, label=_format_label(view.scale.title, 50))


def _split_ticks(axis: Axis) -> tuple[list[float], list[str]]:
    return [position for position, _ in axis.ticks], [label for _, label in axis.ticks]


def _format_axis_label(view: EffectView, width: int) -> str:
    return _format_label(f"{view.scale.title[0].upper()}{view.scale.title[1:]}, with 95% interval", width)


def _format_label(text: str, width: int) -> str:
    """Wrap `text` to `width`, and escape dollar signs, which Matplotlib parses as mathtext."""
    return textwrap.fill(escape_control_characters(text), width, max_lines=3).replace("$", r"\$")
