"""Arithmetic expressions over a row's inputs. An undefined result is missing, and missing values propagate."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from crossframe import limits
from crossframe.parsing.levels import casefold_text

Operator = Literal["+", "-", "*", "/"]

OPERATORS: dict[Operator, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
# Operands become 0 below the minimum and missing above the maximum, since databases raise on underflow and overflow.
MIN_OPERAND_MAGNITUDE, MAX_OPERAND_MAGNITUDE = 1e-100, limits.MAX_MAGNITUDE


@dataclass(frozen=True)
class TextLength:
    """The number of characters or words in a text input."""

    input: str
    measure: Literal["characters", "words"]

    def __call__(self, text: str) -> int:
        return len(text) if self.measure == "characters" else casefold_text(text).count(" ") + 1


@dataclass(frozen=True)
class Operation:
    operator: Operator
    left: "Expression"
    right: "Expression"


# A string names a numeric input.
Leaf = str | float | TextLength
Expression = Leaf | Operation


def evaluate_expression[Value](
    expression: Expression, evaluate_leaf: Callable[[Leaf], Value], combine: Callable[[Operator, Value, Value], Value]
) -> Value:
    """Fold the expression tree bottom-up with a back end's `evaluate_leaf` and `combine`."""
    if not isinstance(expression, Operation):
        return evaluate_leaf(expression)
    left, right = (
        evaluate_expression(operand, evaluate_leaf, combine) for operand in (expression.left, expression.right)
    )
    return combine(expression.operator, left, right)


def get_leaves(expression: Expression) -> list[Leaf]:
    return evaluate_expression(expression, lambda leaf: [leaf], lambda _, left, right: left + right)


def get_expression_inputs(expression: Expression) -> tuple[str, ...]:
    names = (leaf.input if isinstance(leaf, TextLength) else leaf for leaf in get_leaves(expression))
    return tuple(dict.fromkeys(name for name in names if isinstance(name, str)))
