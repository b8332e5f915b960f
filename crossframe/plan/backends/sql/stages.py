"""Build a query as a chain of CTEs, each of which selects only the columns that a later one reads."""

import re
from dataclasses import dataclass, field

from crossframe import limits
from crossframe.plan.backends.sql.dialects import Dialect

_GENERATED_COLUMN_PATTERN = re.compile(r"\b[a-z]+_\d+\b")
ROW_NUMBER_COLUMN = "position_0"
PREVIOUS_STAGE = "crossframe_previous_stage"


@dataclass
class Stage:
    """One SELECT. `columns` maps names such as input_7 to SQL over the previous stage, and may redefine a name.

    `joins` maps each joined table to its condition. `ctes` holds the SQL of tables derived from `PREVIOUS_STAGE`.
    """

    columns: dict[str, str] = field(default_factory=dict)
    joins: dict[str, str] = field(default_factory=dict)
    ctes: dict[str, str] = field(default_factory=dict)


def build_cte_chain(
    dialect: Dialect, source: str, tables: dict[str, str], stages: list[Stage], output: dict[str, str]
) -> str:
    """Return the query for `output` (SQL by column name). `tables` holds the SQL of the joined lookup tables."""
    if dialect.is_distributed:  # Rows are unordered, and numbering them would move them all to one machine.
        order_column, as_keyword = "", "AS"
    else:
        stages[0].columns[ROW_NUMBER_COLUMN] = "ROW_NUMBER() OVER ()"
        order_column, as_keyword = ROW_NUMBER_COLUMN, "AS MATERIALIZED"
    names = [f"crossframe_stage_{index}" for index in range(len(stages))]
    available = [set[str]()]
    for stage in stages:
        available.append(available[-1] | stage.columns.keys())
    output_columns = [f"{value} AS {dialect.quote_identifier(name)}" for name, value in output.items()]
    _check_column_count(dialect, len(output_columns) + 1)
    required = _find_referenced_columns([order_column, *output.values()]) & available[-1]
    selects = []
    for index, stage in reversed(list(enumerate(stages))):
        _check_column_count(dialect, len(required))
        computed = {name: value for name, value in stage.columns.items() if name in required}
        columns = [*sorted(required - computed.keys()), *(f"{value} AS {name}" for name, value in computed.items())]
        broadcast_tables = [table for table in stage.joins if table not in stage.ctes]
        hint = ""
        if broadcast_tables and dialect.is_distributed:
            hint = f"/*+ BROADCAST({', '.join(broadcast_tables)}) */ "
        joins = "".join(f"\nLEFT JOIN {table} ON {condition}" for table, condition in stage.joins.items())
        selects.append(
            f"SELECT {hint}{', '.join(columns)}\nFROM {names[index - 1] if index else f'{source} AS source'}{joins}"
        )
        referenced = _find_referenced_columns([*computed.values(), *stage.joins.values()])
        required = (required - computed.keys() | referenced) & available[index]
    ctes = dict(tables)
    for index, select in enumerate(reversed(selects)):
        ctes |= {name: text.replace(PREVIOUS_STAGE, names[index - 1]) for name, text in stages[index].ctes.items()}
        ctes[names[index]] = select
    with_clause = ",\n".join(f"{name} {as_keyword} (\n{select})" for name, select in ctes.items())
    order_by = f" ORDER BY {names[-1]}.{order_column}" if order_column else ""
    return f"WITH {with_clause}\nSELECT {', '.join(output_columns)}\nFROM {names[-1]}{order_by}"


def _find_referenced_columns(expressions: list[str]) -> set[str]:
    """Return the generated column names in `expressions`. A false match in a literal only retains a column."""
    return set(_GENERATED_COLUMN_PATTERN.findall(" ".join(expressions)))


def _check_column_count(dialect: Dialect, column_count: int) -> None:
    if dialect.max_columns:
        hint = "Export the plan in parts with plan.select, train with prune or fewer coders, or use DuckDB or Spark."
        limits.check_limit(column_count, dialect.max_columns, f"columns in one SELECT of {dialect.display_name}", hint)
