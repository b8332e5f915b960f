"""Parse the `formulas` setting, and format the names of discovered formulas."""

import ast
import re

from crossframe import limits
from crossframe.errors import CrossframeError, format_value
from crossframe.plan.expressions import Expression, Operation, Operator, get_expression_inputs, get_leaves

_OPERATORS: dict[type[ast.operator], Operator] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_OPERATOR_NAMES = {"+": "plus", "-": "minus", "*": "times", "/": "over"}


def parse_formula(name: str, text: str) -> Expression:
    """Parse `text` as arithmetic on columns, without executing it. `name` is used in error messages."""
    limits.check_limit(
        len(text), limits.MAX_FORMULA_CHARACTERS, f"characters in the formula {format_value(name)}", "Shorten it."
    )
    syntax_error = CrossframeError(
        f"The formula {format_value(name)} has the invalid expression {format_value(text)}. "
        "Use columns and numbers joined by + - * / and parentheses, with at least one column. "
        "Enclose a column name that contains spaces or punctuation in backticks."
    )

    def convert_node(node: ast.expr) -> Expression:
        match node:
            case ast.Name(id=column) | ast.Constant(value=str(column)):
                return column
            case ast.Constant(value=int(value) | float(value)) if abs(value) <= limits.MAX_MAGNITUDE:
                return float(value)
            case ast.UnaryOp(op=ast.USub()):
                return Operation("-", 0.0, convert_node(node.operand))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return Operation(_OPERATORS[type(node.op)], convert_node(node.left), convert_node(node.right))
        raise syntax_error

    # Quote every name, so that Python keywords such as `class` are valid column names.
    quoted_text = re.sub(r"`([^`]+)`|(?<![\w.])([^\W\d]\w*)", lambda match: f"({match[1] or match[2]!r})", text.strip())
    try:
        expression = convert_node(ast.parse(quoted_text, mode="eval").body)
    except SyntaxError, ValueError:
        raise syntax_error from None
    limits.check_limit(
        len(get_leaves(expression)),
        limits.MAX_FORMULA_OPERANDS,
        f"operands in the formula {format_value(name)}",
        "Split it.",
    )
    if not get_expression_inputs(expression):
        raise syntax_error
    return expression


def format_expression_name(expression: Expression) -> str:
    """Return a name such as `a_plus_b_over_c`. Discovered formulas are left-associative, so it is unambiguous."""
    if not isinstance(expression, Operation):
        return str(expression)
    left, right = format_expression_name(expression.left), format_expression_name(expression.right)
    return f"{left}_{_OPERATOR_NAMES[expression.operator]}_{right}"
