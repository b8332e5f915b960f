"""Drift detection: compare a batch with the training data, discounting sampling error."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError, format_value, suggest_name
from crossframe.monitoring.batch_counts import ColumnCounts
from crossframe.monitoring.sampling_error import DRIFT_ALPHA, HEAVY_TAIL_FACTOR, SamplingError
from crossframe.options import DriftLimits
from crossframe.parsing.dates import SECONDS_PER_DAY
from crossframe.plan.spec import PlanSpec, Profile
from crossframe.table.inputs import Input
from crossframe.utils.arrays import Floats, Ints, safe_divide

_MAX_UNSEEN_EXAMPLES = 5
_TESTS_PER_COLUMN = 5
_SECONDS_PER_YEAR = 365.25 * SECONDS_PER_DAY
_MAX_MODE_FRACTION_INCREASE = 0.5
_SENTINEL_PATTERN = re.compile(r"0|-1|-?99+8?|(1970-01-01|1900-01-01|1899-12-3[01])( .*)?")


class DriftCode(Enum):
    UNREADABLE = auto()  # The batch is empty, or the column is absent.
    TYPE_CHANGED = auto()
    UNSEEN_LEVELS = auto()
    UNKNOWN_TOKENS = auto()
    MORE_MISSING = auto()
    FEWER_MISSING = auto()
    SHIFT = auto()
    OUT_OF_RANGE = auto()
    PILED_UP = auto()


@dataclass(frozen=True)
class ColumnDrift:
    """The `reasons` for which a column drifted, and its `statistics` for the report.

    `distance` is the fraction of its values that would have to change to match some stretch of the training period.
    """

    column: str
    reasons: dict[DriftCode, str]
    statistics: dict[str, Any]
    distance: float


@dataclass(frozen=True)
class DriftReport:
    """How a batch differs from the training data.

    Attributes
    ----------
    rows : int
        The size of the batch.
    columns : pandas.DataFrame
        A row for each training column: its shift, missing rate, unseen levels and outliers, and `reasons`, which
        are empty unless it drifted.
    """

    rows: int
    columns: pd.DataFrame

    @property
    def drifted(self) -> list[str]:
        """The columns that exceed the limits. For an empty batch, all columns."""
        return list(self.columns.loc[self.columns["drifted"], "column"])

    def _repr_html_(self) -> str:
        return self.columns.to_html(index=False, float_format="{:.3f}".format)


def check_limits(plan: PlanSpec, limits: DriftLimits) -> None:
    training_columns = [input_.column for input_ in plan.inputs]
    for name in sorted({*limits.columns, *limits.ignore} - {*training_columns}):
        raise CrossframeError(
            f"The drift limits name {format_value(name)}, which the plan was not trained on. "
            f"{suggest_name(name, training_columns)}"
        )


def report_drift(plan: PlanSpec, partitions: Sequence[Sequence[ColumnCounts]], limits: DriftLimits) -> DriftReport:
    counts = [reduce(ColumnCounts.__add__, partition_counts) for partition_counts in zip(*partitions, strict=True)]
    row_count = max(column_counts.n_rows for column_counts in counts)
    return DriftReport(row_count, tabulate_drift(compare_columns(plan, counts, limits)))


def tabulate_drift(columns: Sequence[ColumnDrift]) -> pd.DataFrame:
    return pd.DataFrame(
        {"column": drift.column, "drifted": bool(drift.reasons), "reasons": "; ".join(drift.reasons.values())}
        | drift.statistics
        for drift in columns
    )


def compare_columns(plan: PlanSpec, counts: Sequence[ColumnCounts], limits: DriftLimits) -> list[ColumnDrift]:
    """Compare `counts`, which has an element for each of the plan's profiles, with the training data."""
    check_limits(plan, limits)
    inputs = {input_.name: input_ for input_ in plan.inputs}
    required_columns = {*plan.required}
    time_counts = (
        column_counts
        for profile, column_counts in zip(plan.profiles, counts, strict=True)
        if inputs[profile.input].type == "date" and plan.roles.get(inputs[profile.input].column) == "time"
    )
    mean_time = next((item.total / item.bucket_counts.sum() for item in time_counts if item.bucket_counts.any()), None)
    drifts = []
    for profile, column_counts in zip(plan.profiles, counts, strict=True):
        column = inputs[profile.input].column
        comparison = _ColumnComparison(plan, inputs[profile.input], profile, column_counts, limits, mean_time)
        is_metadata = plan.roles.get(column) == "metadata" and column not in limits.columns and column_counts.n_rows > 0
        # Columns that the plan does not read may be absent.
        is_exempt = column not in required_columns and (is_metadata or column_counts.is_absent)
        reasons = {} if is_exempt or column in limits.ignore else dict(comparison.iter_reasons())
        drifts.append(ColumnDrift(column, reasons, comparison.get_statistics(), comparison.distance))
    return drifts


class _ColumnComparison:
    """The tests of one column. Each reason has the direction and the size of the change."""

    def __init__(
        self,
        plan: PlanSpec,
        input_: Input,
        profile: Profile,
        counts: ColumnCounts,
        limits: DriftLimits,
        mean_time: float | None,
    ) -> None:
        self._mean_time = mean_time
        self._input, self._profile, self._counts = input_, profile, counts
        self._overrides = limits.columns.get(input_.column, {})
        self._limits = limits.model_copy(update=self._overrides)
        self._role, self._training_rows = plan.roles.get(input_.column), plan.training_rows
        self._error = SamplingError.from_profile(profile, DRIFT_ALPHA / (_TESTS_PER_COLUMN * len(plan.profiles)))
        self._is_nonstationary = profile.is_nonstationary or input_.type == "date" or self._role == "id"
        self._present_count = float(counts.bucket_counts.sum())
        self._shares = safe_divide(counts.bucket_counts, self._present_count)
        self._missing_count = counts.n_rows - self._present_count
        self._unseen_count = sum(counts.unseen_counts.values())
        self._shift = (
            float(_compute_distance(self._shares, profile.shares)) if self._present_count and profile.rows else 0.0
        )

    @property
    def distance(self) -> float:
        unseen_excess = self._unseen_count / max(self._present_count, 1) - self._profile.unseen
        return 1.0 if self._counts.type_change else max(self._nearest_shift, unseen_excess)

    @cached_property
    def _nearest_shift(self) -> float:
        """The least shift from any run of consecutive training intervals that the batch may resemble."""
        if not (self._shift and len(intervals := self._profile.interval_counts)):
            return self._shift
        totals = np.cumsum(np.vstack([np.zeros(len(self._shares)), intervals[:, :-1]]), axis=0)
        starts, ends = _list_comparable_runs(np.array(self._profile.interval_times), self._mean_time)
        windows = totals[ends] - totals[starts]
        windows = windows[windows.any(axis=1)]
        distances = _compute_distance(self._shares, windows / windows.sum(axis=1, keepdims=True))
        return float(distances.min(initial=self._shift))

    def get_statistics(self) -> dict[str, Any]:
        counts, row_count = self._counts.unseen_counts, max(self._counts.n_rows, 1)
        return {
            "shift": self._shift,
            "missing": self._missing_count / row_count,
            "training_missing": self._profile.missing,
            "out_of_range": (self._counts.low_count + self._counts.high_count) / max(self._present_count, 1),
            "unseen_levels": len(counts),
            "unseen_rows": self._unseen_count,
            "unseen_share": self._unseen_count / row_count,
            "expected_unseen_share": self._profile.unseen,
            "unseen_examples": sorted(counts, key=lambda level: -counts[level])[:_MAX_UNSEEN_EXAMPLES],
        }

    def iter_reasons(self) -> Iterator[tuple[DriftCode, str]]:
        if not self._counts.n_rows or self._counts.is_absent:
            yield DriftCode.UNREADABLE, "absent" if self._counts.n_rows else "the batch is empty"
        elif self._counts.type_change:
            yield DriftCode.TYPE_CHANGED, self._counts.type_change
        else:
            yield from self._check_unseen()
            yield from self._check_missing()
            yield from self._check_shift()
            yield from self._check_range()
            yield from self._check_mode()

    def _check_unseen(self) -> Iterator[tuple[DriftCode, str]]:
        profile, counts = self._profile, self._counts
        limit = self._limits.unseen + HEAVY_TAIL_FACTOR * profile.new_level_rate
        is_checked = not (self._is_nonstationary or self._role == "group") or "unseen" in self._overrides
        for code, subject, count, row_count, expected in (
            (DriftCode.UNSEEN_LEVELS, "unseen levels", self._unseen_count, counts.n_rows, profile.unseen),
            (DriftCode.UNKNOWN_TOKENS, "unknown words", counts.unknown_count, counts.text_count, profile.unknown_texts),
        ):
            excess = self._error.compute_excess_change(count, row_count, expected, self._training_rows, clustered=True)
            if is_checked and profile.rows and excess > limit:
                yield code, f"{subject} in {count / row_count:.0%} of rows, up from {expected:.0%}"

    def _check_missing(self) -> Iterator[tuple[DriftCode, str]]:
        profile, row_count, limit = self._profile, self._counts.n_rows, self._limits.missing
        low = high = profile.missing
        if len(intervals := profile.interval_counts) > 1:  # A rate is usual if two training intervals reached it.
            rates = np.sort(intervals[:, -1] / intervals.sum(axis=1))
            low, high = min(low, rates[1]), max(high, rates[-2])
        change = f"from {profile.missing:.0%} to {self._missing_count / row_count:.0%}"
        increase, decrease = (
            self._error.compute_excess_change(self._missing_count, row_count, rate, self._training_rows)
            for rate in (high, low)
        )
        if increase > limit:
            yield DriftCode.MORE_MISSING, f"missing rate rose {change}"
        elif -decrease > max(limit, low / 2):  # A looser limit, since a backfilled column holds known values.
            yield DriftCode.FEWER_MISSING, f"missing rate fell {change}"

    def _check_shift(self) -> Iterator[tuple[DriftCode, str]]:
        """A batch has shifted if it is unlike the training data, and unlike each comparable stretch of its time."""
        profile = self._profile
        threshold = self._error.compute_shift_threshold(profile, self._present_count, self._limits.shift)
        if self._nearest_shift <= threshold or (self._is_nonstationary and "shift" not in self._overrides):
            return
        changes = self._shares - profile.shares
        if self._input.type == "text":
            index = int(np.abs(changes).argmax())
            level = format_value(profile.common[index]) if index < len(profile.common) else "other levels"
            direction = f"{level} went from {profile.shares[index]:.0%} to {self._shares[index]:.0%}"
            yield DriftCode.SHIFT, f"shift in {self._shift:.0%} of values: {direction}"
        else:
            downward, upward = np.cumsum(changes).max(), -np.cumsum(changes).min()
            direction = "up" if upward > 2 * downward else "down" if downward > 2 * upward else "both ways"
            yield DriftCode.SHIFT, f"shift: {self._shift:.0%} of values moved {direction}"

    def _check_range(self) -> Iterator[tuple[DriftCode, str]]:
        profile, counts = self._profile, self._counts
        excess = self._error.compute_excess_change(
            counts.low_count + counts.high_count, self._present_count, profile.outlier_fraction, profile.rows
        )
        if excess > self._limits.outliers and profile.outlier_bounds:
            sides = zip((counts.low_count, counts.high_count), ("below", "above"), profile.outlier_bounds, strict=True)
            parts = [
                f"{count / self._present_count:.0%} {side} {self._format_value(bound)}"
                for count, side, bound in sides
                if count
            ]
            yield DriftCode.OUT_OF_RANGE, f"out of range: {' and '.join(parts)}"

    def _check_mode(self) -> Iterator[tuple[DriftCode, str]]:
        profile = self._profile
        mode, count = max(self._counts.mode_counts.items(), key=lambda item: item[1], default=(0.0, 0))
        # New dates are later than the training dates, and one day's rows all have the same date.
        is_recent_date = self._input.type == "date" and float(mode) >= profile.edges.max(initial=-np.inf)
        if profile.is_nonstationary or is_recent_date or not count:
            return
        usual_fraction = min(2 * profile.mode_fraction, 1)
        excess = self._error.compute_excess_change(count, self._present_count, usual_fraction, profile.rows)
        text = self._format_value(mode)
        if excess > max(self._limits.outliers, 0 if _SENTINEL_PATTERN.fullmatch(text) else _MAX_MODE_FRACTION_INCREASE):
            change = f"{count / self._present_count:.0%} of values, up from at most {profile.mode_fraction:.0%}"
            yield DriftCode.PILED_UP, f"piled up on {text}: {change}"

    def _format_value(self, value: float | str) -> str:
        if isinstance(value, str):
            return format_value(value)
        if self._input.type == "date":
            return str(np.datetime64(int(value), "s")).replace("T", " ").removesuffix(" 00:00:00")
        return f"{value:.10g}" if value.is_integer() else f"{value:.4g}"


def _list_comparable_runs(times: Floats, batch_time: float | None) -> tuple[Ints, Ints]:
    """Return the start and end indices into `times` of the latest runs, and of those in the batch's season.

    All runs are comparable if the batch's season is unknown, or not in the training period.
    """
    starts, ends = np.triu_indices(len(times), 1)
    if batch_time is None:
        return starts, ends
    covers_season = (batch_time - times[starts]) % _SECONDS_PER_YEAR <= times[ends] - times[starts]
    is_comparable = covers_season | (ends == len(times) - 1) | ~covers_season.any()
    return starts[is_comparable], ends[is_comparable]


def _compute_distance(shares: Floats, reference: Floats) -> Floats:
    """Return the total variation distance."""
    distance: Floats = np.abs(shares - reference).sum(axis=-1) / 2
    return distance
