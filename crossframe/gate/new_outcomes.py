"""Compare the outcomes of the new rows with those of the champion's rows."""

import math

import numpy as np
import pandas as pd

from crossframe.gate.promotion import MIN_COMPARISON_ROWS
from crossframe.gate.training_rows import RowSample
from crossframe.monitoring.sampling_error import DRIFT_ALPHA, SamplingError
from crossframe.options import DriftLimits
from crossframe.splits.time_structure import BLOCK_COUNT
from crossframe.stats.selection import compute_critical_z
from crossframe.table.outlier_bounds import compute_outlier_bounds, get_extreme_quantiles
from crossframe.utils.arrays import Floats

_MAX_SPREAD_RATIO = 2


def check_new_outcomes(old: RowSample, added: RowSample) -> str | None:
    """Detect a change of unit or origin, or swapped class labels, that affects only the `added` rows."""
    if min(len(old), len(added)) < MIN_COMPARISON_ROWS:
        return None
    if old.has_numeric_outcome:
        old_values = old.outcome_values[np.argsort(old.time, kind="stable")]
        return _check_spread(old_values, added.outcome_values) or _check_range(old_values, added.outcome_values)
    before, after = (pd.Series(rows.outcome_hashes).value_counts(normalize=True) for rows in (old, added))
    distance = after.sub(before, fill_value=0).abs().sum() / 2
    if distance > 0.5 + math.sqrt(len(before) / len(added)):
        return f"the new rows' class frequencies differ from the earlier rows': total variation distance {distance:.0%}"
    return None


def _check_spread(old: Floats, new: Floats) -> str | None:
    """The spread must have doubled or halved, and be significantly beyond that of every block of `old`."""
    (old_spread, old_error), (new_spread, new_error) = _estimate_log_spread(old), _estimate_log_spread(new)
    blocks = np.array_split(old, min(BLOCK_COUNT, max(len(old) // len(new), 1)))
    block_spreads = [_estimate_log_spread(block)[0] for block in blocks]
    excess = max(new_spread - np.fmax.reduce(block_spreads), np.fmin.reduce(block_spreads) - new_spread)
    if abs(new_spread - old_spread) > math.log(_MAX_SPREAD_RATIO) and excess > compute_critical_z() * math.hypot(
        old_error, new_error
    ):
        return (
            "the new rows' outcomes may be in another unit: "
            f"their spread is {math.exp(new_spread - old_spread):.3g} times that of the earlier rows"
        )
    return None


def _estimate_log_spread(values: Floats) -> tuple[float, float]:
    """Return the mean log of the nonzero deviations from the median, and its standard error, or NaN if they are few.

    This tolerates outliers and zero-inflated outcomes, and unlike a median it does not jump between integers.
    """
    deviations = np.abs(values - np.median(values))
    logs = np.log(deviations[deviations > 0])
    if len(logs) < MIN_COMPARISON_ROWS / 2:
        return math.nan, math.nan
    return float(logs.mean()), float(logs.std() / math.sqrt(len(logs)))


def _check_range(old: Floats, new: Floats) -> str | None:
    low, high = compute_outlier_bounds(*get_extreme_quantiles(np.sort(old)))
    is_below, is_above = new < low, new > high
    old_fraction = float(np.mean((old < low) | (old > high)))
    excess = SamplingError(DRIFT_ALPHA).compute_excess_change(
        int(np.count_nonzero(is_below | is_above)), len(new), old_fraction, len(old)
    )
    if excess <= DriftLimits().outliers:
        return None
    description = (
        f"{is_above.mean():.0%} are above {high:.4g}"
        if is_above.sum() > is_below.sum()
        else f"{is_below.mean():.0%} are below {low:.4g}"
    )
    return f"the new rows' outcomes are out of range: {description}"
