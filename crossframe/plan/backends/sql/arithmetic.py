"""Compile expressions to SQL, with one stage per tree depth so that range checks do not repeat subexpressions."""

from collections.abc import Callable
from dataclasses import dataclass, field

from crossframe.plan.backends.sql.dialects import Dialect, format_double
from crossframe.plan.backends.sql.stages import Stage
from crossframe.plan.expressions import (
    MAX_OPERAND_MAGNITUDE,
    MIN_OPERAND_MAGNITUDE,
    Expression,
    Leaf,
    Operator,
    TextLength,
    evaluate_expression,
)

# A column name, and the index of the first stage that can read it.
_Operand = tuple[str, int]


@dataclass
class ExpressionCompiler:
    """`get_input_column(name, form)` returns the SQL column that holds an input in that form."""

    dialect: Dialect
    get_input_column: Callable[[str, str], str]
    stages: list[Stage] = field(default_factory=list)

    def compile_expression(self, expression: Expression) -> str:
        """Return the name of the column that holds the expression's value after `stages`."""
        return evaluate_expression(expression, self._compile_leaf, self._compile_operation)[0]

    def _compile_leaf(self, leaf: Leaf) -> _Operand:
        if not isinstance(leaf, TextLength):
            return self._add_operand(
                self.get_input_column(leaf, "input") if isinstance(leaf, str) else format_double(leaf), 0
            )
        if leaf.measure == "characters":
            return self._add_operand(f"LENGTH({self.get_input_column(leaf.input, 'input')})", 0)
        text = self.get_input_column(leaf.input, "folded")
        return self._add_operand(f"LENGTH({text}) - LENGTH(REPLACE({text}, ' ', '')) + 1", 0)

    def _compile_operation(self, operator: Operator, left: _Operand, right: _Operand) -> _Operand:
        right_sql = f"NULLIF({right[0]}, 0)" if operator == "/" else right[0]
        return self._add_operand(f"{left[0]} {operator} {right_sql}", max(left[1], right[1]))

    def _add_operand(self, value: str, depth: int) -> _Operand:
        if depth == len(self.stages):
            self.stages.append(Stage())
        name = f"operand_{sum(len(stage.columns) for stage in self.stages)}"
        value = f"CAST({value} AS {self.dialect.double_type})"
        self.stages[depth].columns[name] = (
            f"CASE WHEN ABS({value}) < {format_double(MIN_OPERAND_MAGNITUDE)} THEN {format_double(0)} "
            f"WHEN ABS({value}) <= {format_double(MAX_OPERAND_MAGNITUDE)} THEN {value} END"
        )
        return name, depth + 1
