"""Select and lay out one factor's effects on one target, for both the report and the plot."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from crossframe.report.axes import Axis, build_linear_axis, build_log_axis, build_range_axis
from crossframe.report.scales import EffectScale, make_outcome_scale, make_relative_scale
from crossframe.stats.robust_intervals import CRITICAL_Z
from crossframe.table.outcome import Outcome
from crossframe.utils.arrays import Floats

# Rows of the effects table, all of one factor. A page has hundreds of views, and frames would be slow to slice.
EffectRows = np.recarray[Any, Any]

# The columns of each series' lower bound, estimate and upper bound.
_SERIES_COLUMNS = {
    "marginal": ("lower", "robust_effect", "upper"),
    "adjusted": ("adjusted_lower", "adjusted_effect", "adjusted_upper"),
}
_MIN_SPIKE_FRACTION = 0.1
_MIN_MAP_ASPECT = 0.6
_MAP_OUTLIER_FRACTION = 0.02


@dataclass(frozen=True)
class EffectView:
    """`curve` has the ranges to draw as a line, and `cells` the places to draw as a map.

    `levels` has the buckets to draw individually, out of `level_count`. `series` names the estimates to draw.
    """

    target: str | None
    kind: str
    scale: EffectScale
    series: tuple[str, ...]
    curve: EffectRows
    cells: EffectRows
    levels: EffectRows
    level_count: int

    def iter_series(self, rows: EffectRows) -> Iterator[tuple[str, Floats]]:
        """Yield the name and the values [(lower, estimate, upper), row] of each series that was estimated."""
        for name in self.series:
            if np.isfinite(effects := _get_series(rows, name)).all():
                yield name, self.scale.convert(effects)

    def build_value_axis(self, rows: EffectRows, min_spacing: float, margin: float = 0) -> Axis:
        """Cover the estimates with a typical interval, so that the wide interval of a tiny bucket sets no limit."""
        effects = [0.0]
        for name, _ in self.iter_series(rows):
            lower, estimate, upper = _get_series(rows, name)
            effects += [
                max(lower.min(), estimate.min() - np.median(estimate - lower)),
                min(upper.max(), estimate.max() + np.median(upper - estimate)),
            ]
        padding = np.ptp(effects) / 25
        low, high = self.scale.convert(np.array([min(effects) - padding, max(effects) + padding])).tolist()
        build_axis = build_log_axis if self.scale.is_logarithmic else build_linear_axis
        return build_axis(low, high, min_spacing, margin, self.scale.format_tick)

    @cached_property
    def range_axis(self) -> Axis:
        return build_range_axis(self.curve["center"], self.curve["rows"], self.kind == "dates")

    @cached_property
    def map_axes(self) -> tuple[Axis, Axis, float]:
        """The axes of longitude and latitude, and the width over the height that makes the cells square."""
        low, high = (np.array([self.cells[x], self.cells[y]]) for x, y in (("west", "south"), ("east", "north")))
        step, middle = high[:, 0] - low[:, 0], (high.max(axis=1) + low.min(axis=1)) / 2
        counts = (high.max(axis=1) - low.min(axis=1)) / step
        counts = np.maximum(counts, _MIN_MAP_ASPECT * counts.max())
        x_axis, y_axis = (
            build_linear_axis(center - size / 2, center + size / 2, 27, 5)
            for center, size in zip(middle.tolist(), (counts * step).tolist(), strict=True)
        )
        return x_axis, y_axis, float(counts[0] / counts[1])

    @cached_property
    def color_limit(self) -> float:
        """The absolute effect at which the map's colours saturate."""
        return float(np.quantile(np.abs(self.cells["robust_effect"]), 1 - _MAP_OUTLIER_FRACTION)) or 1.0


def rank_targets(effects: pd.DataFrame) -> list[EffectRows]:
    """Split one factor's `effects` by target, in descending order of their sum of squared z-scores."""
    rows = effects.to_records(index=False)
    codes, targets = pd.factorize(rows["outcome_class"], use_na_sentinel=False)
    groups: list[Any] = [rows[codes == code] for code in range(len(targets))]
    return sorted(groups, key=lambda group: -(compute_abs_z_scores(group) ** 2).sum())


def compute_abs_z_scores(rows: EffectRows) -> Floats:
    """Return the z-scores of the first series that is drawn for `rows`."""
    lower, estimate, upper = _get_series(rows, _list_series(rows)[0])
    inner_width = np.where(estimate > 0, estimate - lower, upper - estimate)
    z_scores: Floats = np.nan_to_num(CRITICAL_Z * np.abs(estimate) / np.where(inner_width > 0, inner_width, np.inf))
    return z_scores


def is_interaction(source: Any, kind: Any) -> bool:
    """Whether the factor with this `source` and `kind` is a pair."""
    return bool(pd.isna(source) and kind == "levels")


def build_view(rows: Any, outcome: Outcome, means: Mapping[str | None, float], max_levels: int) -> EffectView:
    """`rows` are `EffectRows` of one target, and `means` the overall means by target."""
    series, first_row = _list_series(rows), rows[0]
    target = None if pd.isna(first_row.outcome_class) else str(first_row.outcome_class)
    if is_interaction(first_row.source, first_row.kind):
        scale = make_relative_scale(outcome, target)
    else:
        scale = make_outcome_scale(outcome, target, means.get(target))
    rows = rows[np.argsort(rows["low"], kind="stable")]
    is_cell, is_range = ~np.isnan(rows["south"]), ~np.isnan(rows["low"])
    # A value that many rows share, such as 0, need not lie on the curve through the other values.
    is_single_value = rows["low"] == rows["high"]
    is_frequent = rows["rows"] >= _MIN_SPIKE_FRACTION * rows["rows"].sum()
    is_spike = is_single_value & is_frequent & (is_single_value.mean() < 0.5)
    is_curve = is_range & ~is_spike & (len(rows) > max_levels)
    shown_levels = levels = rows[~is_curve & ~is_cell]
    if not is_range.any():
        lower, estimate, upper = _get_series(levels, series[0])
        highest, remaining = np.split(np.argsort(-lower, kind="stable"), [max_levels // 2])
        indices = np.append(highest, remaining[np.argsort(upper[remaining], kind="stable")[: max_levels // 2]])
        shown_levels = levels[indices[np.argsort(-estimate[indices], kind="stable")]]
    return EffectView(target, first_row.kind, scale, series, rows[is_curve], rows[is_cell], shown_levels, len(levels))


def _get_series(rows: EffectRows, name: str) -> Floats:
    return np.array([rows[column] for column in _SERIES_COLUMNS[name]])


def _list_series(rows: EffectRows) -> tuple[str, ...]:
    """A pair's marginal effects repeat its columns' main effects, and a place's adjusted ones omit its coordinates'."""
    if is_interaction(rows["source"][0], rows["kind"][0]):
        return ("adjusted",)
    return ("marginal",) if rows["kind"][0] == "places" else ("marginal", "adjusted")
