"""The coordinates of the report's calibration plot."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crossframe.report.axes import build_linear_axis
from crossframe.stats.robust_intervals import CRITICAL_Z


def build_calibration_plot(bins: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Return `points` as (predicted, low, observed, high) and `ticks` as (position, label), scaled from 0 to 1."""
    predicted, observed, error = (
        np.array([row[key] for row in bins]) for key in ("predicted", "observed", "standard_error")
    )
    values = np.array([predicted, observed - CRITICAL_Z * error, observed, observed + CRITICAL_Z * error])
    margin = 0.05 * np.ptp(values) or abs(values.max()) or 1.0
    axis = build_linear_axis(values.min() - margin, values.max() + margin, 20)
    return {
        "points": (axis.locate(values.T) / 100).round(3).tolist(),
        "ticks": [(round(position / 100, 3), label) for position, label in axis.ticks],
    }
