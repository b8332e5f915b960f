"""Axes that map values to positions from 0 to 100, with ticks at round values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossframe.report.formatting import format_tick
from crossframe.utils.arrays import Floats

_STEP_FACTORS = (1, 1.5, 2, 2.5, 4, 5, 10)
_MAX_TICKS_BY_DATE_UNIT = {"Y": 5, "M": 4, "D": 3, "m": 3, "s": 2}
_RANK_TICK_POSITIONS = (6.0, 28.0, 50.0, 72.0, 94.0)
_TICK_TOLERANCE = 4
_MIN_LOG_RATIO = 4
# A linear axis is unreadable if the central 80% of rows take less of it than this.
_MIN_CENTRAL_FRACTION = 0.25

Formatter = Callable[[float], str]


@dataclass(frozen=True)
class Axis:
    """A piecewise linear map from `values` to `positions`. `ticks` are (position, label)."""

    values: Floats
    positions: Floats
    ticks: list[tuple[float, str]]
    is_linear: bool = True

    def locate(self, values: Any) -> Any:
        """Return the positions of `values`, clipped to the axis."""
        return np.interp(values, self.values, self.positions).round(1)


def build_linear_axis(
    low: float, high: float, min_spacing: float, margin: float = 0, format_label: Formatter = format_tick
) -> Axis:
    """Ticks are at least `min_spacing` apart, and `margin` from the ends."""
    if not high - low > 1e-9 * max(abs(low), abs(high)):
        low, high = low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10
    min_step = (high - low) * min_spacing / 100
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(magnitude * factor for factor in _STEP_FACTORS if magnitude * factor >= min_step)
    inset = (high - low) * margin / 100
    values = np.arange(math.ceil((low + inset) / step), math.floor((high - inset) / step) + 1) * step
    ticks = [(round(100 * (value - low) / (high - low), 1), format_label(value)) for value in values.tolist()]
    return Axis(np.array([low, high]), np.array([0.0, 100.0]), ticks)


def build_range_axis(centers: Floats, row_counts: Floats, is_date: bool) -> Axis:
    """Return an axis over ascending ranges: linear in the value or, if that hides most rows, in the rank."""
    ranks = np.cumsum(row_counts) - row_counts / 2
    ranks = 100 * (ranks - ranks[0]) / (np.ptp(ranks) or 1)
    low, high = float(centers[0]), float(centers[-1])
    if np.ptp(np.interp([10, 90], ranks, centers)) >= _MIN_CENTRAL_FRACTION * (high - low):
        axis = build_linear_axis(low, high, 18)
        if not is_date:
            return axis
        ticks = [(float(axis.locate(seconds)), label) for seconds, label in _list_date_ticks(low, high)]
        return Axis(axis.values, axis.positions, ticks)
    if is_date:
        dates = np.interp(_RANK_TICK_POSITIONS[::2], ranks, centers).astype("M8[s]").astype("M8[D]")
        return Axis(centers, ranks, list(zip(_RANK_TICK_POSITIONS[::2], map(str, dates), strict=True)), is_linear=False)
    return _add_round_ticks(centers, ranks, _RANK_TICK_POSITIONS, format_tick)


def build_log_axis(low: float, high: float, min_spacing: float, margin: float, format_label: Formatter) -> Axis:
    """Return a logarithmic axis, or a linear one if the range is too narrow for the difference to matter."""
    if not (low > 0 and high > _MIN_LOG_RATIO * low):
        return build_linear_axis(low, high, min_spacing, margin, format_label)
    positions, inset = np.linspace(0, 100, 201), margin + _TICK_TOLERANCE
    tick_count = 1 + int((100 - 2 * inset) // (min_spacing + _TICK_TOLERANCE))
    tick_positions = np.linspace(inset, 100 - inset, tick_count).tolist()
    return _add_round_ticks(np.geomspace(low, high, len(positions)), positions, tick_positions, format_label)


def _add_round_ticks(values: Floats, positions: Floats, targets: Sequence[float], format_label: Formatter) -> Axis:
    """Return a nonlinear axis with a tick near each of the positions `targets`, at the roundest value there."""

    def find_tick(target: float) -> tuple[float, str]:
        value = float(np.interp(target, positions, values))
        for digits in range(1, 16):
            rounded = float(f"{value:.{digits}g}")
            position = float(np.interp(rounded, values, positions, left=np.inf, right=np.inf))
            if abs(position - target) < _TICK_TOLERANCE:
                return round(position, 1), format_label(rounded)
        return target, format_label(value)

    return Axis(values, positions, list(map(find_tick, targets)), is_linear=False)


def _list_date_ticks(low: float, high: float) -> list[tuple[int, str]]:
    """Return (seconds, label) at the starts of the longest calendar unit that has two in the range."""
    for unit, max_count in _MAX_TICKS_BY_DATE_UNIT.items():
        first, last = (np.datetime64(int(bound), "s").astype(f"M8[{unit}]") for bound in (low - 1, high))
        if (count := int((last - first).astype(np.int64))) >= 2:
            dates = first + np.arange(1, count + 1, math.ceil(count / max_count)).astype(f"m8[{unit}]")
            labels = [str(date).replace("T", " ")[5 if unit in "ms" else 0 :] for date in dates]
            return list(zip(dates.astype("M8[s]").astype(np.int64).tolist(), labels, strict=True))
    return []
