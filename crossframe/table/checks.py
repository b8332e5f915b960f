"""Row-level rules for a training table, applied by both the engine and the pandera schemas."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from crossframe.errors import CrossframeError, format_value
from crossframe.parsing.levels import is_text, normalize_text_array
from crossframe.parsing.numbers import as_numbers
from crossframe.settings import ColumnSettings
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.utils.arrays import Bools


@dataclass(frozen=True)
class RowRule:
    """A constraint on `column`. `find_violations` returns a mask of the rows that have `problem`."""

    role: str
    column: str
    problem: str
    find_violations: Callable[[FrameAdapter, str], Bools]
    reads_other_columns: bool = False

    def enforce(self, frame: FrameAdapter) -> None:
        is_invalid = frame.expand_to_source_rows(self.find_violations(frame, self.column))
        raise_if_invalid_rows(is_invalid, f"The {self.role} {format_value(self.column)}", self.problem)


def build_row_rules(settings: ColumnSettings) -> list[RowRule]:
    required = ("missing or infinite", _is_missing)
    non_negative = ("negative, missing or infinite", _is_negative_or_missing)
    # Rows with a missing outcome are pending, and are removed before these rules apply.
    is_rate = settings.kind in ("count", "amount")
    outcome_check = ("negative or infinite", _is_negative_or_missing) if is_rate else ("infinite", _is_missing)
    rules = [RowRule("outcome", name, *outcome_check) for name in settings.outcomes]
    column_by_role = {"weight": settings.weights, "exposure": settings.exposure, "duration": settings.duration}
    rules += [RowRule(role, name, *non_negative) for role, name in column_by_role.items() if name is not None]
    if settings.split_by is not None:
        rules.append(RowRule("split_by column", settings.split_by, *required))
    if settings.exposure is not None:
        problem = f"0 where the outcome {format_value(settings.outcome)} is not"
        find_violations = partial(_has_outcome_without_exposure, settings.outcomes[0])
        rules.append(RowRule("exposure", settings.exposure, problem, find_violations, reads_other_columns=True))
    return rules


def raise_if_invalid_rows(
    is_invalid: Bools, subject: str, problem: str, hint: str = "Correct or drop those rows."
) -> None:
    if is_invalid.any():
        rows = np.flatnonzero(is_invalid) + 1
        raise CrossframeError(
            f"{subject} is {problem} in {len(rows):,} of {len(is_invalid):,} rows, first in row "
            f"{', '.join(map(str, rows[:5]))} (counting from 1). {hint}"
        )


def find_null_values(frame: FrameAdapter, name: str) -> Bools:
    """Mark the nulls, NaN and blank text in a column."""
    values = _decode_dictionary(frame.get_column(name))
    return np.asarray((normalize_text_array(values) if is_text(values.type) else values).is_null(nan_is_null=True))


def _is_missing(frame: FrameAdapter, name: str) -> Bools:
    values = _decode_dictionary(frame.get_column(name))
    return np.isnan(as_numbers(values, name)) if pa.types.is_floating(values.type) else find_null_values(frame, name)


def _decode_dictionary(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values


def _is_negative_or_missing(frame: FrameAdapter, name: str) -> Bools:
    return ~(as_numbers(frame.get_column(name), name) >= 0)


def _has_outcome_without_exposure(outcome: str, frame: FrameAdapter, name: str) -> Bools:
    has_no_exposure: Bools = as_numbers(frame.get_column(name), name) == 0
    return has_no_exposure & (as_numbers(frame.get_column(outcome), outcome) > 0)
