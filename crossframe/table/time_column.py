"""Detect the time column, and choose the period within which rows are treated as one cluster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from crossframe.errors import CrossframeError, format_value
from crossframe.parsing.dates import SECONDS_PER_DAY, as_seconds
from crossframe.parsing.levels import is_date, is_number
from crossframe.parsing.numbers import as_numbers
from crossframe.parsing.time_zones import to_local_seconds
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.roles import has_load_metadata_name
from crossframe.utils.arrays import Floats, make_stride_slice

MIN_PERIODS = 10
_TIME_SAMPLE_SIZE = 64
_AGE_SAMPLE_ROWS = 1024
_PERIOD_SECONDS = {"day": SECONDS_PER_DAY, "hour": 3600, "minute": 60, "second": 1}
_MAX_MISSING_FRACTION = 0.2
# Irregular dates with a longer span are attributes, such as birth dates, rather than event times.
_MAX_SPAN_DAYS = 30 * 365
# Spans, gaps and slopes that differ by a smaller fraction are treated as equal. Calendar months differ by this much.
_RELATIVE_TOLERANCE = 0.1
_AGE_UNIT_SECONDS = SECONDS_PER_DAY * np.array([1 / 86400, 1 / 1440, 1 / 24, 1, 7, 365.25 / 12, 365.25 / 4, 365.25])


@dataclass(frozen=True)
class TimeScan:
    """A summary of a candidate time column, which does not depend on row order and adds across partitions.

    `times` is a sample of distinct values that includes the extremes. For dates, `days` are all distinct epoch days,
    in ascending order, and `day_counts` their row counts.
    """

    times: Floats
    days: Floats
    day_counts: Floats
    is_datetime: bool

    @classmethod
    def from_times(cls, times: Floats, is_datetime: bool) -> "TimeScan":
        values, counts = np.unique(times[~np.isnan(times)], return_counts=True)
        sample = np.union1d(values[make_stride_slice(len(values), _TIME_SAMPLE_SIZE)], values[-1:])
        if not is_datetime:
            return cls(sample, np.empty(0), np.empty(0), is_datetime)
        return cls(sample, *_sum_by_day(np.floor(values / SECONDS_PER_DAY), counts.astype(float)), is_datetime)

    def __add__(self, other: "TimeScan") -> "TimeScan":
        days, counts = np.concatenate([self.days, other.days]), np.concatenate([self.day_counts, other.day_counts])
        order = np.argsort(days)
        return TimeScan(np.union1d(self.times, other.times), *_sum_by_day(days[order], counts[order]), self.is_datetime)

    @property
    def span(self) -> float:
        return float(self.times[-1] - self.times[0])

    @property
    def trimmed_span_days(self) -> float:
        """The days between the 1st and 99th percentiles, which excludes sentinels such as 1900-01-01."""
        low, high = np.quantile(self.days, [0.01, 0.99], weights=self.day_counts, method="inverted_cdf")
        return float(high - low)

    @property
    def effective_day_count(self) -> float:
        """The inverse of the probability that two rows share a day. It is near 1 if one day has most rows."""
        return float(self.day_counts.sum() ** 2 / np.square(self.day_counts).sum())

    @property
    def is_regular(self) -> bool:
        """Whether the dates are those of a series or a panel, rather than independent draws.

        Either most gaps between days are equal and exceed one day, or row counts one week apart differ less than
        Poisson counts would. Gaps cannot identify a daily series, because enough random dates also fill every day.
        """
        gaps, counts = np.diff(self.days), self.day_counts
        if np.mean(np.isclose(gaps, np.median(gaps), rtol=_RELATIVE_TOLERANCE) & (gaps > 1)) > 0.5:
            return True
        indices = np.searchsorted(self.days, self.days + 7).clip(max=len(counts) - 1)
        later_counts = np.where(self.days[indices] == self.days + 7, counts[indices], 0)
        chi_square = (counts - later_counts) ** 2 / (counts + later_counts)
        return bool(chi_square.clip(max=1).mean() < 1 / 3)  # For Poisson counts, this mean is at least 0.5.

    def count_periods(self, width: float) -> int:
        return len(np.unique(self.times // width))


def _sum_by_day(sorted_days: Floats, counts: Floats) -> tuple[Floats, Floats]:
    starts = np.flatnonzero(np.diff(sorted_days, prepend=-np.inf))
    return sorted_days[starts], np.add.reduceat(counts, starts)


@dataclass(frozen=True)
class TimeSpec:
    """The time column. Rows with equal `time // period` share a period. `period` is None if there are too few."""

    column: str
    period: float | None
    period_name: str
    zone: str | None

    def to_periods(self, times: Floats) -> Floats:
        """Return each row's period index, or its time if `period` is None."""
        return times if self.period is None else np.floor(to_local_seconds(times, self.zone) / self.period)


def find_snapshot_dates(frame: FrameAdapter, dates: Sequence[str], numbers: Sequence[str]) -> tuple[str, ...]:
    """Return the `dates` whose age at one fixed instant is in one of `numbers`, as with a signup date and a tenure.

    The table is then a snapshot taken at that instant, and the date is an attribute of the row.
    """
    if not (dates and numbers):
        return ()
    rows = np.random.default_rng(0).choice(frame.n_rows, min(frame.n_rows, _AGE_SAMPLE_ROWS), replace=False)
    rows.sort()
    samples = [as_numbers(frame.get_column(name).take(rows), name) for name in numbers]
    seconds = {name: as_seconds(frame.get_column(name).take(rows), name) for name in dates}
    return tuple(name for name in dates if any(_is_age_of(sample, seconds[name]) for sample in samples))


def _is_age_of(numbers: Floats, seconds: Floats) -> bool:
    """Return whether `numbers + seconds / unit` is constant in most rows, up to rounding, for a calendar unit."""
    is_present = ~np.isnan(numbers + seconds)
    numbers, seconds = numbers[is_present], seconds[is_present]
    if len(numbers) < MIN_PERIODS or not (number_spread := _compute_mad(numbers)):
        return False
    spreads = _compute_mad(seconds) / _AGE_UNIT_SECONDS
    index = np.abs(spreads - number_spread).argmin()
    rounding_spread = 0.25  # The median absolute deviation of the error of rounding to whole units.
    tolerance = rounding_spread + _RELATIVE_TOLERANCE / 2 * spreads[index]
    return bool(spreads[index] > 1 and _compute_mad(numbers + seconds / _AGE_UNIT_SECONDS[index]) <= tolerance)


def _compute_mad(values: Floats) -> float:
    return float(np.median(np.abs(values - np.median(values))))


def detect_time_column(dates: Mapping[str, TimeScan], n_rows: int) -> str | None:
    """Select the date column that says when each row occurred, if there is one.

    Other dates of an event are its time plus a random lag, which widens their span. So among the columns with enough
    distinct days, this selects the narrowest. The name decides only between spans that are about equal.
    """
    candidates = {
        name: scan
        for name, scan in dates.items()
        if scan.day_counts.sum() >= (1 - _MAX_MISSING_FRACTION) * n_rows
        and scan.span
        and (scan.trimmed_span_days < _MAX_SPAN_DAYS or scan.is_regular)
    }
    if not candidates:
        return None
    min_day_count = min(MIN_PERIODS, max(scan.effective_day_count for scan in candidates.values()))
    spans = {
        name: scan.trimmed_span_days for name, scan in candidates.items() if scan.effective_day_count >= min_day_count
    }
    return min(
        (name for name, span in spans.items() if span <= (1 + _RELATIVE_TOLERANCE) * min(spans.values())),
        key=lambda name: (has_load_metadata_name(name), dates[name].span, dates[name].times[0], name),
    )


def infer_time_spec(column: str, scan: TimeScan, zone: str | None) -> TimeSpec:
    """Select the longest period that occurs `MIN_PERIODS` times. For numbers it changes only if the span doubles."""
    periods: Mapping[str, float] = _PERIOD_SECONDS
    if not scan.is_datetime:
        periods = {"period": 2.0 ** math.floor(math.log2(scan.span / 256))} if scan.span else {}
    for name, width in periods.items():
        if scan.count_periods(width) >= MIN_PERIODS:
            return TimeSpec(column, width, name, zone)
    return TimeSpec(column, None, "period", zone)


def read_times(frame: FrameAdapter, name: str) -> tuple[Floats, bool]:
    """Return a column as epoch seconds or numbers, and whether it holds dates."""
    column = frame.get_column(name)
    if is_date(column.type) or column.null_count == len(column):
        return as_seconds(column, name), True
    if not is_number(column.type):
        raise CrossframeError(
            f"Column {format_value(name)} holds text such as {format_value(column.drop_null()[0].as_py())}, "
            "so it has no order in time. Convert it, or set its type to date or number in types."
        )
    return as_numbers(column, name), False
