"""Warnings about a user's data, as values that can be compared and deduplicated without reading their text."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto


class WarningCode(StrEnum):
    CLASS_CASE_VARIANTS = auto()
    EMPTY_OUTPUT = auto()
    GUESSED_ENCODING = auto()
    INPUT_REVEALS_OUTCOME = auto()
    MISSING_VALUE_CLASS = auto()
    NEAR_DUPLICATE_LEVELS = auto()
    PERCENT_SCALE = auto()
    PLACEHOLDER_COLUMNS = auto()
    POSSIBLE_SERIAL_DATES = auto()
    RUNAWAY_RATE = auto()
    SERIAL_DATES = auto()
    SHORT_ROWS = auto()
    SKIPPED_ROWS = auto()
    SWAPPED_DATES = auto()
    TRAINING_ROWS = auto()
    UNKNOWN_DATE_FORMAT = auto()
    UNNAMED_COLUMN = auto()
    UNORDERED_OUTCOME = auto()
    UNPARSED_VALUES = auto()
    UNSEEN_LEVELS = auto()
    ZONE_ABBREVIATIONS = auto()


@dataclass(frozen=True)
class DataWarning:
    """`column` is set if the warning is a count or an example of something in that column."""

    code: WarningCode
    message: str
    column: str | None = None


def deduplicate_warnings(warnings: Iterable[DataWarning]) -> tuple[DataWarning, ...]:
    """Keep the first warning for each code and column, since partitions repeat it with their own counts.

    Warnings with no column are all kept, unless they are identical.
    """
    unique: dict[object, DataWarning] = {}
    for warning in warnings:
        unique.setdefault(warning if warning.column is None else (warning.code, warning.column), warning)
    return tuple(unique.values())
