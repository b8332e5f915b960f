"""Compile a plan to one SQL query: parse the inputs, join and sum each basis's lookup tables, then scale the sums."""

import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import count, cycle, pairwise, zip_longest
from typing import Any, assert_never

import numpy as np

from crossframe.errors import CrossframeError
from crossframe.parsing.levels import is_text
from crossframe.plan.backends.sql.arithmetic import ExpressionCompiler
from crossframe.plan.backends.sql.dialects import Dialect, format_double
from crossframe.plan.backends.sql.lookups import LookupTables, build_level_keys
from crossframe.plan.backends.sql.reading import (
    build_number_steps,
    build_punctuation_steps,
    build_text_steps,
    quote_source_column,
)
from crossframe.plan.backends.sql.stages import Stage, build_cte_chain
from crossframe.plan.backends.sql.tokens import build_token_sum_ctes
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
from crossframe.plan.features import ExpressionTerm, Feature, Indicator, Lookup, Number
from crossframe.plan.grids import CORNER_OFFSETS, GRID_STRIDE
from crossframe.plan.spec import PlanSpec, collect_basis_keys
from crossframe.utils.arrays import Floats

_MAX_JOINS_PER_STAGE = 40  # SQLite allows 64 tables in one join.

# Replaces the features' SQL by other output columns, and may append to the stages.
OutputCompiler = Callable[[Dialect, list[Stage], list[str]], dict[str, str]]


class QueryBuilder:
    """In the query, input i is input_i, the bucket of basis i is bucket_i, and feature i's lookups add up to sum_i."""

    def __init__(self, plan: PlanSpec, dialect: Dialect, compile_output: OutputCompiler | None = None) -> None:
        self.lookups = LookupTables(dialect)
        self._plan, self._dialect = plan, dialect
        self._input_indices = {input_.name: index for index, input_ in enumerate(plan.used_inputs)}
        self._bucket_columns = {key: f"bucket_{index}" for index, key in enumerate(collect_basis_keys(plan.features))}
        self._characters_by_input: dict[str, set[str]] = defaultdict(set)
        self._numeric_key_inputs: set[str] = set()
        self._expression_compiler = ExpressionCompiler(dialect, self._get_input_column)
        joins = self._build_join_stages()
        values = {
            f"sum_{index}": self._compile_feature(feature, f"sum_{index}")
            for index, feature in enumerate(plan.features)
        }
        self._stages = [*self._build_input_stages(), *joins, *self._expression_compiler.stages]
        self._output = self._build_output(values, compile_output)

    def to_sql(self, table: str, lookups: str | None) -> str:
        """Return the query. `lookups` is the SQL name of the external lookup table, or None to inline the lookups."""
        tables = self.lookups.build_inline_ctes() if lookups is None else self.lookups.build_external_ctes(lookups)
        return build_cte_chain(self._dialect, self._dialect.quote_table(table), tables, self._stages, self._output)

    def _build_input_stages(self) -> list[Stage]:
        by_input = [
            build_text_steps(
                self._dialect,
                input_,
                index,
                self._characters_by_input[input_.name],
                input_.name in self._numeric_key_inputs,
            )
            if input_.type == "text"
            else build_number_steps(self._dialect, input_, index)
            for index, input_ in enumerate(self._plan.used_inputs)
        ]
        for key in self._bucket_columns:
            if key.kind == "tokens":
                by_input[self._input_indices[key.input]] += build_punctuation_steps(
                    self._dialect, self._input_indices[key.input]
                )
        steps = zip_longest([{}], *by_input, fillvalue={})
        return [
            Stage({name: value for step in parallel_steps for name, value in step.items()}) for parallel_steps in steps
        ]

    def _build_join_stages(self) -> list[Stage]:
        lookups_by_basis: dict[AnyBasisKey, list[tuple[str, Floats]]] = defaultdict(list)
        for index, feature in enumerate(self._plan.features):
            for term in feature.terms:
                if isinstance(term, Lookup):
                    lookups_by_basis[term.basis].append((f"sum_{index}", term.table[0]))
        stages = [Stage()]
        addends = [defaultdict[str, list[str]](list)]
        defined_sums: set[str] = set()
        # Token bases go first, since their CTEs read the previous stage again.
        for key, bucket in sorted(
            self._bucket_columns.items(), key=lambda item: item[0].kind not in ("tokens", "tags")
        ):
            basis = self._plan.axes[key]
            component_columns = (
                [self._bucket_columns[basis.left], self._bucket_columns[basis.right]]
                if isinstance(basis, PairBasis)
                else []
            )
            if len(stages[-1].joins) >= _MAX_JOINS_PER_STAGE or stages[-1].columns.keys() & component_columns:
                stages.append(Stage())
                addends.append(defaultdict(list))
            stages[-1].columns[bucket], values = self._compile_lookup(
                basis, [table for _, table in lookups_by_basis[key]], stages[-1]
            )
            for (sum_column, _), value in zip(lookups_by_basis[key], values, strict=True):
                addends[-1][sum_column].append(value)
        for stage, stage_addends in zip(stages, addends, strict=True):
            for sum_column, values in stage_addends.items():
                stage.columns[sum_column] = build_sum([sum_column, *values] if sum_column in defined_sums else values)
            defined_sums |= stage_addends.keys()
        return stages

    def _compile_lookup(self, basis: Basis, tables: list[Floats], stage: Stage) -> tuple[str, list[str]]:
        """Return SQL for a row's bucket, and for its value in each of `tables`."""
        last_bucket = basis.size - 1
        match basis:
            case LevelBasis():
                x, all_tables = self._get_input_column(basis.input), [np.arange(basis.size, dtype=np.float64), *tables]
                values = self._join_lookups(stage, self._build_level_probes(basis), all_tables, last_bucket)
                if (missing_bucket := basis.get_bucket(None)) != last_bucket:
                    values = [
                        f"CASE WHEN {x} IS NULL THEN {format_double(table[missing_bucket])} ELSE {value} END"
                        for value, table in zip(values, all_tables, strict=True)
                    ]
                return values[0], values[1:]
            case PairBasis():
                left, right = self._bucket_columns[basis.left], self._bucket_columns[basis.right]
                probe = f"{left} * {format_double(basis.width)} + {right}"
                bucket_by_key = {pair: bucket for bucket, pair in enumerate(basis.keys.astype(np.float64).tolist())}
                bucket, *values = self._join_lookups(
                    stage, {probe: bucket_by_key}, [np.arange(basis.size, dtype=np.float64), *tables], last_bucket
                )
                return bucket, values
            case BinBasis():
                bucket = _build_bucket_case(self._get_input_column(basis.input), "<=", basis.edges)
                return bucket, self._join_lookups(stage, {bucket: _build_identity_mapping(basis)}, tables)
            case KnotBasis():  # The bucket is the knot at or below the number, or else the first knot.
                x = self._get_input_column(basis.input)
                widths = [above - below or 1.0 for below, above in pairwise(basis.knots)]
                bucket = _build_bucket_case(x, "<", basis.knots[1:])
                slopes = [np.append(np.diff(table[:-1]) / widths, [0, 0]) for table in tables]
                start, *values = self._join_lookups(
                    stage, {bucket: _build_identity_mapping(basis)}, [np.append(basis.knots, 0), *tables, *slopes]
                )
                clipped = self._dialect.clip_value(f"COALESCE({x}, 0)", basis.knots[0], basis.knots[-1])
                pairs = zip(values[: len(tables)], values[len(tables) :], strict=True)
                return bucket, [f"({value} + {slope} * ({clipped} - {start}))" for value, slope in pairs]
            case WordBasis():
                self._characters_by_input[basis.input].update(*basis.substrings)
                text = self._get_input_column(basis.input, "words" if basis.is_casefolded else "ascii")
                conditions = [
                    f"{self._dialect.find_function}({text}, {self._dialect.quote_literal(substring)}) > 0"
                    for substring in basis.substrings
                ]
                effects_by_table = (zip(conditions, map(format_double, table), strict=True) for table in tables)
                return "NULL", [
                    build_sum([f"CASE WHEN {condition} THEN {effect} ELSE 0 END" for condition, effect in addends])
                    for addends in effects_by_table
                ]
            case TokenBasis():
                self._characters_by_input[basis.input].update(*basis.tokens)
                text = self._get_input_column(basis.input, "folded" if basis.separator else "unpunctuated")
                ctes = build_token_sum_ctes(
                    self._dialect, basis, text, str(self.lookups.add(basis.bucket_by_value, tables)), len(tables)
                )
                *_, sums = ctes
                stage.ctes |= ctes
                stage.joins[sums] = f"{sums}.lookup_key = {text}"
                return "NULL", [f"COALESCE({sums}.v{index}, 0)" for index in range(len(tables))]
            case GridBasis():
                by_scale = [self._interpolate_grid(basis, scale, tables, stage) for scale in range(len(basis.steps))]
                latitude, longitude = map(self._get_input_column, (basis.latitude, basis.longitude))
                is_present = f"{latitude} IS NOT NULL AND {longitude} IS NOT NULL"
                return "NULL", [
                    f"CASE WHEN {is_present} THEN {build_sum([*addends])} ELSE 0 END"
                    for addends in zip(*by_scale, strict=True)
                ]
            case _:
                assert_never(basis)

    def _interpolate_grid(self, basis: GridBasis, scale: int, tables: list[Floats], stage: Stage) -> list[str]:
        """Return SQL for each table's bilinear interpolation at one scale. One join fetches all four corners."""
        coordinates = (f"COALESCE({self._get_input_column(name)}, 0)" for name in (basis.latitude, basis.longitude))
        dimensions = zip(coordinates, basis.low, basis.high, basis.steps[scale], strict=True)
        north, east = (
            f"(({self._dialect.clip_value(x, low, high)} - {format_double(low)}) / {format_double(step)})"
            for x, low, high, step in dimensions
        )
        row, column = (self._dialect.floor.format(x=position) for position in (north, east))
        row_fraction, column_fraction = f"({north} - {row})", f"({east} - {column})"
        squares = np.unique(basis.nodes[basis.nodes // GRID_STRIDE**2 == scale, None] - CORNER_OFFSETS).tolist()
        buckets = np.array(
            [[basis.bucket_by_value.get(square + corner, -1) for square in squares] for corner in CORNER_OFFSETS]
        )
        probe = f"({format_double(scale * GRID_STRIDE)} + {row}) * {format_double(GRID_STRIDE)} + {column}"
        by_corner = [np.append(values, 0) for table in tables for values in np.append(table, 0)[buckets]]
        corner_values = self._join_lookups(
            stage, {probe: dict(zip(squares, count(), strict=False))}, by_corner, len(squares)
        )
        weights = (
            f"(1 - {row_fraction}) * (1 - {column_fraction})",
            f"(1 - {row_fraction}) * {column_fraction}",
            f"{row_fraction} * (1 - {column_fraction})",
            f"{row_fraction} * {column_fraction}",
        )
        products = [f"{value} * {weight}" for value, weight in zip(corner_values, cycle(weights), strict=False)]
        return [build_sum(products[index : index + len(weights)]) for index in range(0, len(products), len(weights))]

    def _build_level_probes(self, basis: LevelBasis) -> dict[str, dict[Any, int]]:
        """Return the bucket mapping for each SQL join key, in order of precedence."""
        x = self._get_input_column(basis.input)
        if not is_text(basis.levels.type):
            return {x: {level: bucket for level, bucket in basis.bucket_by_value.items() if level is not None}}
        by_numeric_key, by_exact_text, by_casefolded = build_level_keys(basis)
        self._characters_by_input[basis.input].update("".join(basis.bucket_by_casefolded))
        text_probes: dict[str, dict[Any, int]] = {
            x: by_exact_text,
            self._get_input_column(basis.input, "folded"): by_casefolded,
        }
        if not by_numeric_key:
            return text_probes
        self._numeric_key_inputs.add(basis.input)
        return {self._get_input_column(basis.input, "numeric"): by_numeric_key} | text_probes

    def _join_lookups(
        self, stage: Stage, probes: dict[str, dict[Any, int]], tables: list[Floats], default_bucket: int | None = None
    ) -> list[str]:
        """Return SQL for each table's value in the first matching probe's bucket, or else in `default_bucket`."""
        names = []
        for probe, bucket_by_key in probes.items() if tables else ():
            if name := self.lookups.add(bucket_by_key, tables):
                stage.joins[name] = f"{name}.lookup_key = {probe}"
                names.append(name)

        def build_value(index: int) -> str:
            candidates = [f"{name}.v{index}" for name in names]
            candidates += [] if default_bucket is None else [format_double(tables[index][default_bucket])]
            coalesced = candidates[0] if len(candidates) == 1 else f"COALESCE({', '.join(candidates)})"
            return f"CAST({coalesced} AS {self._dialect.double_type})"  # PostgreSQL's NUMERIC literals are slow.

        return list(map(build_value, range(len(tables))))

    def _get_input_column(self, name: str, form: str = "input") -> str:
        return f"{form}_{self._input_indices[name]}"

    def _build_output(self, values: dict[str, str], compile_output: OutputCompiler | None) -> dict[str, str]:
        plan, dialect = self._plan, self._dialect
        if plan.dtype == "float32":  # Databases raise on float32 overflow and underflow, so clip and flush to zero.
            float32_max = float(np.finfo(np.float32).max)
            self._stages.append(
                Stage({name: dialect.clip_value(value, -float32_max, float32_max) for name, value in values.items()})
            )
            values = {name: f"CASE WHEN ABS({name}) < 1e-45 THEN 0 ELSE {name} END" for name in values}
        sql_type = dialect.float_type if plan.dtype == "float32" else dialect.double_type
        output = {
            feature.name: f"CAST({values[f'sum_{index}']} AS {sql_type})" for index, feature in enumerate(plan.features)
        }
        if compile_output:
            output = compile_output(dialect, self._stages, list(output.values()))
        for index, name in enumerate(name for name in plan.keep if name in plan.required):
            output[name] = f"passthrough_{index}"
            self._stages[0].columns[f"passthrough_{index}"] = quote_source_column(dialect, name)
        if not output:
            raise CrossframeError("The plan has no output columns, so there is no query to write.")
        return output

    def _compile_feature(self, feature: Feature, sum_column: str) -> str:
        terms = [self._compile_term(term) for term in feature.terms if not isinstance(term, Lookup)]
        if len(terms) < len(feature.terms):
            terms.append(sum_column)
        value = build_sum(terms)
        if feature.scaling is not None:
            center, slope = feature.scaling[0].tolist()
            value = f"({value} - {format_double(center)})"
            is_unbounded = any(isinstance(term, Number | ExpressionTerm) for term in feature.terms)
            if abs(slope) > 1 and is_unbounded:  # Scaling could overflow.
                max_magnitude = sys.float_info.max / abs(slope) * (1 - 1e-14)
                value = self._dialect.clip_value(value, -max_magnitude, max_magnitude)
            value = f"{value} * {format_double(slope)}"
        return value if feature.bounds is None else self._dialect.clip_value(value, *feature.bounds)

    def _compile_term(self, term: Number | ExpressionTerm | Indicator) -> str:
        if isinstance(term, Indicator):
            return f"CASE WHEN {self._bucket_columns[term.basis]} = {term.bucket} THEN 1 ELSE 0 END"
        operand = (
            self._get_input_column(term.input)
            if isinstance(term, Number)
            else self._expression_compiler.compile_expression(term.expression)
        )
        value = f"COALESCE({operand}, {format_double(term.fill)})"
        return value if term.low is None or term.high is None else self._dialect.clip_value(value, term.low, term.high)


def _build_identity_mapping(basis: Basis) -> dict[float, int]:
    return {float(bucket): bucket for bucket in range(basis.size)}


def _build_bucket_case(x: str, comparison: str, edges: Floats) -> str:
    """Return a CASE for the index of the first matching edge: `len(edges)` if none matches, one more for null."""
    branches = "".join(
        f" WHEN {x} {comparison} {format_double(edge)} THEN {bucket}" for bucket, edge in enumerate(edges)
    )
    return f"CASE WHEN {x} IS NULL THEN {len(edges) + 1}{branches} ELSE {len(edges)} END"


def build_sum(terms: list[str]) -> str:
    """Sum as a balanced tree, since databases limit expression depth."""
    half = len(terms) // 2
    return f"({build_sum(terms[:half])} + {build_sum(terms[half:])})" if half else terms[0]
