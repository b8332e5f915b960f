"""The range of plausible values of an input, outside which drift detection counts a value as an outlier."""

import re

from crossframe.parsing.dates import SECONDS_PER_DAY
from crossframe.utils.arrays import Floats

_SECONDS_PER_YEAR = 365 * SECONDS_PER_DAY
_TAIL_DENOMINATOR = 200
_CALENDAR_NAME_PATTERN = re.compile(
    r"(^|[^a-z])(year|quarter|month|week|weekday|day|dow)(_?of_?(the_?)?(week|month|year))?$", re.I
)


def is_calendar_name(name: str) -> bool:
    return _CALENDAR_NAME_PATTERN.search(name) is not None


def get_extreme_quantiles(sorted_values: Floats) -> tuple[float, float, float]:
    """Return the low quantile, the median and the high quantile that outlier bounds are derived from."""
    tail_size = len(sorted_values) // _TAIL_DENOMINATOR
    low, median, high = sorted_values[[tail_size, len(sorted_values) // 2, -1 - tail_size]].tolist()
    return low, median, high


def compute_outlier_bounds(
    low: float, median: float, high: float, is_date: bool = False, is_nonstationary: bool = False
) -> tuple[float, float]:
    """Return the range of plausible values, given the median and extreme quantiles `low` and `high`."""
    span = high - low
    if is_date:
        return low - max(span, _SECONDS_PER_YEAR), high + 10 * max(span, _SECONDS_PER_YEAR)
    if is_nonstationary:
        return low - 10 * max(span, 10), high + 10 * max(span, 10)
    lower_bound = low - max(median - low, span / 4)
    if low >= 0:
        # A non-negative column must stay so, and a positive column gets a multiplicative lower bound.
        lower_bound = max(lower_bound, low * low / (2 * median) if low else 0)
    return lower_bound, high + max(high - median, span / 4)
