"""The record back end, which prepares one record in pure Python, in time independent of the number of levels."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, assert_never

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError, format_list
from crossframe.parsing.dates import parse_date_scalar
from crossframe.parsing.levels import format_level, normalize_text
from crossframe.parsing.lists import normalize_list_text
from crossframe.parsing.near_duplicate_levels import MAX_NEAR_DUPLICATE_LEVELS
from crossframe.parsing.numbers import parse_number_scalar
from crossframe.plan.bases import (
    AnyBasisKey,
    Basis,
    BinBasis,
    GridBasis,
    KnotBasis,
    LevelBasis,
    PairBasis,
    TokenBasis,
    WordBasis,
)
from crossframe.plan.expressions import (
    MAX_OPERAND_MAGNITUDE,
    MIN_OPERAND_MAGNITUDE,
    OPERATORS,
    Leaf,
    Operator,
    TextLength,
    evaluate_expression,
)
from crossframe.plan.features import ExpressionTerm, Feature, Indicator, Lookup, Number, Term
from crossframe.plan.grids import compute_node_weights
from crossframe.plan.spec import PlanSpec, collect_basis_keys
from crossframe.plan.substrings import normalize_scalar_for_matching
from crossframe.plan.tokens import compute_token_weights
from crossframe.table.frame_adapter import FrameAdapter, match_column_names
from crossframe.table.inputs import Input

# Intermediate values for one record: each input's value by name, and each bucket by its basis's slot.
RecordState = dict[str | int, Any]
Slots = dict[AnyBasisKey, int]
Evaluator = Callable[[RecordState], Any]


class RecordPreparer:
    """A plan compiled to closures. None represents a missing level or number."""

    def __init__(self, plan: PlanSpec) -> None:
        self._required, self._keep, self._known_columns = plan.required, plan.keep, plan.known_columns
        self._inputs = [(input_.name, input_.column, _compile_reader(input_)) for input_ in plan.used_inputs]
        # An integer slot hashes faster than a basis key.
        slots = {key: slot for slot, key in enumerate(collect_basis_keys(plan.features))}
        self._bucket_locators = [(slot, _compile_bucket_locator(plan.axes[key], slots)) for key, slot in slots.items()]
        self._features = [
            (feature.name, _compile_clip(_compile_feature(feature, plan.axes, slots), feature.bounds))
            for feature in plan.features
        ]
        self._feature_names, self._dtype = pd.Index([feature.name for feature in plan.features]), plan.dtype
        self._text_columns = [input_.column for input_ in plan.used_inputs if input_.type == "text"]
        self._low_cardinality_slots = [
            (slot, plan.axes[key].size - 1)
            for key, slot in slots.items()
            if key.kind == "levels"
            and key.input in self._text_columns
            and plan.axes[key].size <= MAX_NEAR_DUPLICATE_LEVELS
        ]

    def __call__(self, record: Mapping[Any, Any]) -> dict[str, Any]:
        if not isinstance(record, dict) and not hasattr(record, "items"):
            raise CrossframeError(f"A record is a dict by column name, not {type(record).__name__}.")
        if not all(map(record.__contains__, self._required)):
            record = {str(name): value for name, value in record.items()}
            record |= {
                plan_name: record[record_name]
                for record_name, plan_name in match_column_names(record, self._known_columns).items()
            }
            if missing_columns := [name for name in self._required if name not in record]:
                raise CrossframeError(
                    f"The record lacks {format_list(missing_columns)}. Give None for a missing value."
                )
        prepared = self._compute_features(self._build_state(record))
        prepared.update((name, record[name]) for name in self._keep if name in record)
        return prepared

    def prepare_single_row(self, frame: FrameAdapter) -> pd.DataFrame | None:
        """Return the derived columns, or None if the array back end must warn, raise or check column types."""
        record = frame.get_first_record()
        try:
            state = self._build_state(record)
        except CrossframeError, KeyError:
            return None
        has_simple_types = all(
            isinstance(record[name], str | int) or state[name] is None for name in self._text_columns
        )
        if not has_simple_types or any(
            state[slot] == unseen_bucket for slot, unseen_bucket in self._low_cardinality_slots
        ):
            return None
        return pd.DataFrame(
            np.array([[*self._compute_features(state).values()]], self._dtype),
            columns=self._feature_names.view(),
            copy=False,
        )

    def _build_state(self, record: Mapping[Any, Any]) -> RecordState:
        state: RecordState = {name: read(record[column]) for name, column, read in self._inputs}
        for slot, locate in self._bucket_locators:
            state[slot] = locate(state)
        return state

    def _compute_features(self, state: RecordState) -> dict[str, Any]:
        prepared = {name: evaluate(state) for name, evaluate in self._features}
        if self._dtype == "float32":
            float32_max = np.finfo(np.float32).max
            values = np.clip(list(prepared.values()), -float32_max, float32_max).astype(np.float32)
            prepared = dict(zip(prepared, values.tolist(), strict=True))
        return prepared


def _compile_reader(input_: Input) -> Callable[[Any], Any]:
    def read_number(value: Any) -> float | None:
        if input_.part is None:
            parsed = parse_number_scalar(value, input_.column, input_)
        else:
            seconds, offset = parse_date_scalar(value, input_.column, input_)
            offsets = None if math.isnan(offset) else np.array([offset])
            parsed = input_.extract_part(*input_.resolve_times(np.array([seconds]), offsets)).item()
        return None if math.isnan(parsed) else parsed

    if input_.type != "text":
        return read_number
    if input_.is_binary:
        return lambda value: normalize_text(
            value.hex() if isinstance(value, bytes | memoryview) else format_level(value)
        )
    if input_.is_list:
        return lambda value: normalize_list_text(normalize_text(format_level(value)))
    return (lambda value: normalize_text(format_level(value))) if input_.is_normalized else format_level


def _compile_bucket_locator(basis: Basis, slots: Slots) -> Evaluator:
    last_bucket = basis.size - 1
    match basis:
        case LevelBasis(input=name):
            return lambda state: basis.get_bucket(state[name])
        case BinBasis(input=name):
            edges = basis.edges.tolist()
            return lambda state: last_bucket if state[name] is None else bisect_left(edges, state[name])
        case KnotBasis(input=name):
            knots = basis.knots.tolist()
            return lambda state: last_bucket if state[name] is None else _interpolate_knot_position(knots, state[name])
        case WordBasis(input=name):
            return lambda state: _match_substrings(basis, state[name])
        case TokenBasis(input=name):
            return lambda state: compute_token_weights(state[name] or "", basis)
        case GridBasis(latitude=latitude, longitude=longitude):
            return lambda state: (
                [] if None in (point := (state[latitude], state[longitude])) else compute_node_weights(basis, *point)
            )
        case PairBasis(width=width):
            left, right = slots[basis.left], slots[basis.right]
            bucket_by_key = {key: bucket for bucket, key in enumerate(basis.keys.tolist())}
            return lambda state: bucket_by_key.get(state[left] * width + state[right], last_bucket)
        case _:
            assert_never(basis)


def _match_substrings(basis: WordBasis, level: str | None) -> list[tuple[int, float]]:
    text = "" if level is None else normalize_scalar_for_matching(level, basis.is_casefolded)
    return [(bucket, 1.0) for bucket, substring in enumerate(basis.substrings) if substring in text]


def _interpolate_knot_position(knots: list[float], value: float) -> float:
    upper_knot = bisect_right(knots, value)
    if upper_knot in (0, len(knots)):
        return max(upper_knot - 1, 0)
    return upper_knot - 1 + (value - knots[upper_knot - 1]) / (knots[upper_knot] - knots[upper_knot - 1])


def _compile_feature(feature: Feature, bases: dict[AnyBasisKey, Basis], slots: Slots) -> Evaluator:
    terms = [_compile_term(term, bases, slots) for term in feature.terms]
    evaluate_sum: Evaluator = terms[0] if len(terms) == 1 else lambda state: sum(term(state) for term in terms)
    if feature.scaling is None:
        return evaluate_sum
    center, slope = feature.scaling[0].tolist()
    return _compile_clip(
        lambda state: (evaluate_sum(state) - center) * slope, (-sys.float_info.max, sys.float_info.max)
    )


def _compile_clip(evaluate: Evaluator, bounds: tuple[float, float] | None) -> Evaluator:
    if bounds is None:
        return evaluate
    low, high = bounds
    return lambda state: min(max(evaluate(state), low), high)


def _compile_term(term: Term, bases: dict[AnyBasisKey, Basis], slots: Slots) -> Evaluator:
    match term:
        case Number(fill=fill) | ExpressionTerm(fill=fill):
            read = (
                itemgetter(term.input)
                if isinstance(term, Number)
                else evaluate_expression(term.expression, _compile_leaf, _compile_operation)
            )
            low, high = (-math.inf, math.inf) if term.low is None or term.high is None else (term.low, term.high)
            return lambda state: min(max(fill if (value := read(state)) is None else value, low), high)
        case Indicator(bucket=bucket):
            slot = slots[term.basis]
            return lambda state: float(state[slot] == bucket)
        case Lookup():
            return _compile_lookup([*term.table[0].tolist(), 0.0], bases[term.basis], slots[term.basis])
        case _:
            assert_never(term)


def _compile_leaf(leaf: Leaf) -> Evaluator:
    if isinstance(leaf, TextLength):
        return lambda state: None if state[leaf.input] is None else float(leaf(state[leaf.input]))
    return lambda state: _limit_operand(state[leaf] if isinstance(leaf, str) else leaf)


def _compile_operation(operator: Operator, left: Evaluator, right: Evaluator) -> Evaluator:
    def evaluate(state: RecordState) -> float | None:
        left_value, right_value = left(state), right(state)
        is_missing = left_value is None or right_value is None or (operator == "/" and not right_value)
        return None if is_missing else _limit_operand(OPERATORS[operator](left_value, right_value))

    return evaluate


def _limit_operand(value: float | None) -> float | None:
    if value is None or abs(value) > MAX_OPERAND_MAGNITUDE:
        return None
    return value if abs(value) >= MIN_OPERAND_MAGNITUDE else value * 0  # Multiplying preserves the sign.


def _compile_lookup(table: list[float], basis: Basis, slot: int) -> Evaluator:
    def interpolate(state: RecordState) -> float:
        lower_knot = int(state[slot])
        return float(table[lower_knot] + (table[lower_knot + 1] - table[lower_knot]) * (state[slot] - lower_knot))

    match basis:
        case LevelBasis() | BinBasis() | PairBasis():
            return lambda state: table[state[slot]]
        case KnotBasis():
            return interpolate
        case WordBasis() | TokenBasis() | GridBasis():
            return lambda state: sum((table[bucket] * weight for bucket, weight in state[slot]), 0.0)
        case _:
            assert_never(basis)
