"""Infer the kind of an outcome, and encode it as a [target, row] matrix."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe import limits
from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.parsing.formats import DEFAULT_NA_VALUES
from crossframe.parsing.levels import (
    as_levels,
    as_normalized_levels,
    casefold_text,
    format_level,
    is_date,
    is_number,
    is_text,
    normalize_text_array,
)
from crossframe.parsing.numbers import as_numbers, parse_numbers
from crossframe.settings import ColumnSettings, Kind
from crossframe.table.checks import raise_if_invalid_rows
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.utils.arrays import Floats, gather_values
from crossframe.utils.data_warnings import DataWarning, WarningCode

_EVENT_LABELS = ("1", "true", "yes", "y", "t")


@dataclass(frozen=True)
class Outcome:
    """The outcome's columns, kind and classes.

    A numeric outcome has one target. A binary one has a target for its positive class, and a multiclass one for each
    class. A multioutput one has a target for each of `names`, of which `name` is the first. For survival, the target
    is the event class. If `ignores_case`, the label `Yes` matches the class `yes`.
    """

    name: str | None = None
    kind: Kind = "none"
    classes: tuple[str, ...] = ()
    ignores_case: bool = field(default=False, repr=False, compare=False)
    names: tuple[str, ...] = field(default=(), repr=False)
    exposure: str | None = field(default=None, repr=False)
    duration: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.name is None:
            return "none"
        details = []
        if self.classes and self.kind == "multiclass":
            details.append(f"{len(self.classes)} classes")
        elif self.classes:
            details.append(f"for {format_list(self.classes[1:])}")
        if self.exposure is not None:
            details.append(f"per {format_value(self.exposure)}")
        if self.duration is not None:
            details.append(f"within {format_value(self.duration)}")
        return ", ".join([format_list(self.names or [self.name]), self.kind, *details])

    @property
    def columns(self) -> tuple[str, ...]:
        """The outcome, exposure and duration columns, which new data does not need."""
        return tuple(name for name in (*(self.names or [self.name]), self.exposure, self.duration) if name is not None)

    @property
    def targets(self) -> tuple[str | None, ...]:
        if self.classes or self.name is None:
            return self.classes if self.kind == "multiclass" else self.classes[1:]
        return self.names or (None,)

    def map_to_classes(self, labels: pa.Array) -> list[str]:
        """Replace each label with the class that it matches. Other labels are unchanged."""
        class_by_casefold = {casefold_text(label): label for label in self.classes} if self.ignores_case else {}
        return [label and class_by_casefold.get(casefold_text(label), label) for label in labels.to_pylist()]


@dataclass(frozen=True)
class OutcomeValues:
    """Up to `MAX_CLASSES + 1` distinct values of an outcome. The counts are row counts only for text."""

    value_counts: dict[str, int]
    is_numeric: bool

    @property
    def are_few_integers(self) -> bool:
        return len(self.value_counts) <= limits.MAX_CLASSES and all(
            text.lstrip("-").isdigit() for text in self.value_counts
        )

    def merge(self, other: "OutcomeValues") -> "OutcomeValues":
        value_counts = Counter(self.value_counts) + Counter(other.value_counts)
        return OutcomeValues(
            dict(list(value_counts.items())[: limits.MAX_CLASSES + 1]), self.is_numeric and other.is_numeric
        )


def count_outcome_values(column: pa.ChunkedArray, name: str) -> OutcomeValues:
    if is_date(column.type):
        raise CrossframeError(f"The outcome {format_value(name)} holds dates. Convert it to a number, such as days.")
    if is_number(column.type):
        leading_values = pc.unique(column.slice(0, 2 * limits.MAX_CLASSES))
        distinct_values = (
            leading_values if len(leading_values) > limits.MAX_CLASSES else pc.unique(_downcast_to_int8(column))
        )
        if len(distinct_values) > limits.MAX_CLASSES:  # Too many for classes, so their formatting is irrelevant.
            return OutcomeValues(
                dict.fromkeys(map(str, distinct_values[: limits.MAX_CLASSES + 1].to_pylist()), 1), True
            )
        column = pa.chunked_array([distinct_values])
    levels = as_normalized_levels(column)
    order = np.arange(len(levels.dictionary))
    if len(order) > limits.MAX_CLASSES:  # Sort non-numeric values first, so that truncation keeps them.
        order = np.argsort(~np.isnan(parse_numbers(levels.dictionary)[0]), kind="stable")[: limits.MAX_CLASSES + 1]
    value_counts = zip(
        levels.dictionary.take(order).to_pylist(), np.bincount(levels.codes)[order].tolist(), strict=True
    )
    return OutcomeValues(dict(value_counts), is_number(column.type))


def _merge_case_variants(value_counts: dict[str, int]) -> tuple[str, ...]:
    """Keep the most frequent of each set of case variants, unless case distinguishes the classes, as in a and A."""
    most_frequent = {
        casefold_text(value): value for value in sorted(value_counts, key=lambda value: (value_counts[value], value))
    }
    are_letters = len(most_frequent) > 2 and all(len(value) == 1 for value in most_frequent)
    if len(most_frequent) < 2 or are_letters:
        return tuple(value_counts)
    return tuple(value for value in value_counts if most_frequent[casefold_text(value)] == value)


def get_outcome_warnings(outcome_values: OutcomeValues, outcome: Outcome) -> tuple[DataWarning, ...]:
    warnings = tuple(
        DataWarning(
            WarningCode.MISSING_VALUE_CLASS,
            f"The outcome {format_value(outcome.name)} has the class {format_value(label)}. "
            "If that means missing, drop those rows.",
        )
        for label in outcome.classes
        if label.lower() in DEFAULT_NA_VALUES and label.lower() != "none"
    )
    classes = (
        dict(
            zip(outcome_values.value_counts, outcome.map_to_classes(pa.array(outcome_values.value_counts)), strict=True)
        )
        if outcome.classes
        else {}
    )
    if variants := [value for value in classes if classes[value] != value]:
        row_count = sum(outcome_values.value_counts[value] for value in variants)
        warnings += (
            DataWarning(
                WarningCode.CLASS_CASE_VARIANTS,
                f"The outcome {format_value(outcome.name)} has case variants of a class in {row_count:,} rows, such as "
                f"{format_value(variants[0])} for {format_value(classes[variants[0]])}. They are treated as one class. "
                f"To keep them apart, train with types={ {outcome.name: 'text'} }.",
                outcome.name,
            ),
        )
    return warnings


def suggest_outcome_kind(outcome_values: OutcomeValues, settings: ColumnSettings) -> str:
    """Return a sentence that suggests a better `kind` for an outcome inferred as numeric, or an empty string."""
    if settings.kind != "auto" or not outcome_values.is_numeric or len(outcome_values.value_counts) < 3:
        return ""
    values = np.array(list(outcome_values.value_counts), np.float64)
    if values.min() == 0 and (values == np.floor(values)).all():
        return " Its values are non-negative integers: if they count events, kind='count' would suit better."
    is_skewed = values.min() >= 0 and values.mean() > 1.25 * np.median(values)
    return " Its values are skewed and never negative, so kind='amount' may suit better." if is_skewed else ""


def infer_outcome(values_by_column: Sequence[OutcomeValues], settings: ColumnSettings) -> Outcome:
    if len(values_by_column) == 1:
        return _infer_single_outcome(values_by_column[0], settings.outcomes[0], settings)
    for outcome_values, column in zip(values_by_column, settings.outcomes, strict=True):
        _infer_single_outcome(outcome_values, column, settings.model_copy(update={"kind": "numeric"}))
    return Outcome(settings.outcomes[0], "multioutput", names=settings.outcomes)


def _infer_single_outcome(outcome_values: OutcomeValues, column: str, settings: ColumnSettings) -> Outcome:
    name, are_labels = format_value(column), settings.types.get(column) == "text"
    is_case_sensitive = are_labels or outcome_values.is_numeric or len(outcome_values.value_counts) > limits.MAX_CLASSES
    values = (
        tuple(outcome_values.value_counts) if is_case_sensitive else _merge_case_variants(outcome_values.value_counts)
    )
    if settings.kind == "survival":
        return Outcome(
            column,
            "survival",
            _resolve_survival_classes(values, settings),
            not is_case_sensitive,
            duration=settings.duration,
        )
    # A constant non-zero count still gives a rate that varies with exposure.
    if len(values) < 2 and (settings.exposure is None or values == ("0",)):
        raise CrossframeError(
            f"The outcome {name} is {format_list(values)} in every row, from row 1 on, so nothing can be learnt. "
            "Choose another outcome, or add rows where it differs."
        )
    if settings.kind in ("count", "amount"):
        return Outcome(column, settings.kind, exposure=settings.exposure)
    if (
        outcome_values.is_numeric
        and not are_labels
        and len(values) > 2
        and settings.kind in ("auto", "numeric")
        and settings.positive_class is None
    ):
        return Outcome(column, "numeric")
    numbers, is_unparseable = parse_numbers(pa.array(values))
    non_numeric = [value for value, number in zip(values, numbers, strict=True) if np.isnan(number)]
    kind: Kind
    if settings.kind != "auto":
        kind = settings.kind
    elif len(values) == 2 or settings.positive_class is not None:
        kind = "binary"
    elif are_labels:
        kind = "multiclass"
    elif not non_numeric and len(values) > 20:
        kind = "numeric"
    elif non_numeric and len(non_numeric) * 3 <= len(values):
        problem = "is not a number" if is_unparseable.any() else "marks a missing value"
        raise CrossframeError(
            f"The outcome {name} holds numbers, but also {format_list(non_numeric)}, which {problem}. "
            "Correct or drop those rows, or set kind to multiclass if these are labels."
        )
    else:
        kind = "multiclass"
    ignores_case = not is_case_sensitive and len({*map(casefold_text, values)}) == len(values)
    were_merged = len(values) < len(outcome_values.value_counts)
    if not non_numeric:
        order = np.argsort(numbers)
    else:
        order = np.argsort(list(map(casefold_text, values)) if were_merged else values)
    classes = () if kind == "numeric" else _resolve_classes([values[index] for index in order], kind, settings)
    return Outcome(column, kind, classes, ignores_case)


def _resolve_survival_classes(values: tuple[str, ...], settings: ColumnSettings) -> tuple[str, ...]:
    """Return the (censored, event) classes. Text order does not identify the event, and all rows may be events."""
    event = settings.positive_class
    if event is None and len(values) <= 2:
        numbers = parse_numbers(pa.array(values))[0]
        are_two_numbers = len(values) == 2 and not np.isnan(numbers).any()
        event = (
            values[numbers.argmax()]
            if are_two_numbers
            else next((value for value in values if casefold_text(value) in _EVENT_LABELS), None)
        )
    if event is None:
        raise CrossframeError(
            f"The outcome {format_value(settings.outcome)} holds {format_list(values)}. Set positive_class to the "
            "value that means the event was seen; some row must have it."
        )
    return _resolve_classes(list(values), "binary", settings.model_copy(update={"positive_class": event}))


def _resolve_classes(values: list[str], kind: Kind, settings: ColumnSettings) -> tuple[str, ...]:
    name = format_value(settings.outcome)
    if len(values) > limits.MAX_CLASSES:
        raise CrossframeError(
            f"The outcome {name} has more than {limits.MAX_CLASSES} distinct values ({format_list(values, 3)}), which "
            "is the limit on classes. Choose another outcome, merge rare classes, or set kind to numeric."
        )
    if kind == "multiclass":
        return tuple(values)
    if settings.positive_class is None:
        if len(values) > 2:
            raise CrossframeError(
                f"The outcome {name} has {len(values)} values ({format_list(values)}), so it is not binary. "
                "Set positive_class to test one against the rest, or set kind to multiclass."
            )
        return tuple(values)
    positive = str(format_level(settings.positive_class))
    matches = [value for value in values if casefold_text(value) == casefold_text(positive)]
    positive = matches[0] if len(matches) == 1 else positive
    if positive not in values:
        raise CrossframeError(
            f"positive_class {format_value(positive)} is not a value of {name}. {suggest_name(positive, values)}"
        )
    negatives = [value for value in values if value != positive]
    return negatives[0] if len(negatives) == 1 else f"not {positive}", positive


def read_outcome(frame: FrameAdapter, outcome: Outcome) -> Floats:
    """Return a [target, row] matrix of the numeric values, or of 0/1 class indicators."""
    if outcome.name is None:
        return np.empty((0, frame.n_rows))
    if outcome.classes:
        levels = as_normalized_levels(_downcast_to_int8(frame.get_column(outcome.name)))
        matches = np.array(outcome.targets, object)[:, None] == np.array(
            outcome.map_to_classes(levels.dictionary), object
        )
        matrix = np.empty((len(matches), frame.n_rows))
        for level_indicators, target_row in zip(matches.astype(np.float64), matrix, strict=True):
            gather_values(level_indicators, levels.codes, out=target_row)
        return matrix
    targets = {name: as_numbers(frame.get_column(name), name) for name in outcome.names or [outcome.name]}
    for name, numbers in targets.items():
        raise_if_invalid_rows(np.isnan(numbers), f"The outcome {format_value(name)}", "missing or infinite")
    return np.stack(list(targets.values())) if outcome.names else targets[outcome.name][None]


def normalize_class_labels(column: pa.ChunkedArray, outcome: Outcome) -> Any:
    """Return the outcome column with whitespace and case variants replaced by their class label."""
    if not (outcome.classes and is_text(getattr(column.type, "value_type", column.type))):
        return column
    levels = as_levels(column)
    classes = pa.array(outcome.map_to_classes(normalize_text_array(levels.dictionary)), pa.large_string())
    return column if classes.equals(levels.dictionary) else classes.take(levels.codes)


def _downcast_to_int8(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast small integers to int8, which Arrow indexes directly. Wider 0 and 1 collide in its hash table."""
    if pa.types.is_integer(column.type):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int8())
    return column
