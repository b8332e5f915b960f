"""Detect an outcome whose rate collapses in the latest periods, as it does if labels that are still pending are used.

Pending rows that hold a placeholder dilute the events. If they were dropped, only the early labels remain.
"""

import numpy as np
import pandas as pd
from scipy import special

from crossframe.errors import format_value
from crossframe.stats.selection import SELECTION_ALPHA
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Bools, Floats, sum_by_group

_MIN_RATIO = 3
_MIN_EARLIER_WINDOWS = 3
_WIDTH_COUNT = 8
_MAX_RETAINED_RATE = 0.8
_MIN_WINDOW_PERIODS = 4  # Fewer can be a holiday or a storm.


def find_runaway_rate(context: FitContext) -> str | None:
    """Describe a collapse of the events, or of the non-events, unless the settings say when labels arrive."""
    spec, table = context.spec, context.table
    if spec.time is None or table.times is None or spec.has_label_timing or spec.outcome.kind == "survival":
        return None
    is_event, event_name = _find_events(context)
    if is_event.all() or not is_event.any():
        return None
    period, periods = pd.factorize(spec.time.to_periods(table.times), sort=True)
    exposure = np.ones(table.n_rows) if table.exposure is None else table.exposure
    # Periods are in descending order. A missing time has the code -1, and so gets a last group that is removed.
    sums = sum_by_group(np.array([exposure, is_event]), len(periods) - 1 - period, len(periods) + 1)[:, :-1]
    min_width = min(_MIN_WINDOW_PERIODS, max(len(periods) // _MIN_WINDOW_PERIODS**2, 1))
    max_width = len(periods) // (_MIN_EARLIER_WINDOWS + 1)
    if max_width < min_width:
        return None
    widths = np.unique(np.geomspace(min_width, max_width, _WIDTH_COUNT).round().astype(int))
    for width in widths:
        sizes, events = np.add.reduceat(sums, np.arange(0, len(periods) - width + 1, width), axis=1)
        # With an exposure, rows without an event have no rate.
        is_binomial = table.exposure is None
        for counts in [events, sizes - events] if is_binomial else [events]:
            if _has_collapsed(counts, sizes, is_binomial, SELECTION_ALPHA / (2 * len(widths))):
                return (
                    f"the rate at which the outcome {format_value(spec.outcome.name)} is {event_name} runs away in "
                    f"the last {width} {spec.time.period_name}s, to {events[0] / sizes[0]:.3g} from "
                    f"{_compute_median_rate(events[1:], sizes[1:]):.3g}; if labels arrive late, set label_delay or "
                    "label_time, and otherwise set label_delay to 0"
                )
    return None


def _find_events(context: FitContext) -> tuple[Bools, str]:
    """Mark the rows whose outcome differs from the likely placeholder: 0, or the most frequent of many classes."""
    outcome, values = context.spec.outcome, context.table.outcome
    if outcome.kind == "multiclass":
        index = int(values.sum(axis=1).argmax())
        return values[index] == 0, f"not {format_value(outcome.classes[index])}"
    is_event = values[0] != -context.spec.outcome_offsets[0]
    return is_event, format_value(outcome.classes[1]) if outcome.classes else "not 0"


def _has_collapsed(counts: Floats, sizes: Floats, is_binomial: bool, alpha: float) -> bool:
    """Return whether the first window's odds are `_MIN_RATIO` times below the median, significantly by its root.

    A collapse does not count if the rate has recovered from an earlier one, as a seasonal rate does.
    """
    if not sizes.all():
        return False
    rates, median = counts / sizes, _compute_median_rate(counts[1:], sizes[1:])

    def divide_odds(ratio: float) -> float:
        # Near 1 a large change of the odds is a negligible one of the rate, so the rate must also fall by a margin.
        return (
            min(median / (median + ratio * (1 - median)), median * _MAX_RETAINED_RATE)
            if is_binomial
            else median / ratio
        )

    null_rate = divide_odds(np.sqrt(_MIN_RATIO))
    p_values = (
        special.bdtr(counts, sizes.astype(np.int64), null_rate)
        if is_binomial
        else special.pdtr(counts, sizes * null_rate)
    )
    is_collapsed = (p_values < alpha) & (rates < divide_odds(_MIN_RATIO))
    return bool(is_collapsed[0] and not is_collapsed[(rates >= median).argmax() :].any())


def _compute_median_rate(counts: Floats, sizes: Floats) -> float:
    return float(np.quantile(counts / sizes, 0.5, weights=sizes, method="inverted_cdf"))
