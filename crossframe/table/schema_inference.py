"""Scan each partition of a table, and infer the `TableSpec` with which all partitions are encoded."""

import logging
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

import numpy as np

from crossframe import limits
from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.parsing.dates import DatePart
from crossframe.parsing.formats import ParseFormat
from crossframe.parsing.numbers import as_numbers
from crossframe.settings import ColumnSettings
from crossframe.table.checks import build_row_rules
from crossframe.table.column_scan import (
    ID_SAMPLE_ROWS,
    ColumnScan,
    choose_offset,
    merge_column_scans,
    scan_column,
    scan_time,
)
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import Input
from crossframe.table.outcome import (
    Outcome,
    OutcomeValues,
    count_outcome_values,
    get_outcome_warnings,
    infer_outcome,
    suggest_outcome_kind,
)
from crossframe.table.roles import Role
from crossframe.table.text_parsing import build_training_schema, parse_text_columns
from crossframe.table.time_column import (
    TimeSpec,
    detect_time_column,
    find_snapshot_dates,
    infer_time_spec,
)
from crossframe.utils.data_warnings import DataWarning, deduplicate_warnings
from crossframe.utils.names import make_unique_name
from crossframe.utils.parallel import map_parallel

log = logging.getLogger("crossframe")


@dataclass(frozen=True)
class TableScan:
    """Properties of one partition. `snapshot_dates` are the date columns whose age is in another column."""

    n_rows: int
    columns: dict[str, ColumnScan]
    outcomes: tuple[OutcomeValues, ...]
    outcome_offsets: tuple[float, ...]
    weight_unit: float
    explicit_time: ColumnScan | None
    snapshot_dates: tuple[str, ...]
    warnings: tuple[DataWarning, ...]


@dataclass(frozen=True)
class TableSpec:
    """How to encode a table: its inputs and outcome, and the offsets and weight unit that keep sums precise.

    `serial_columns` are row IDs with too many values to encode as levels. `explicit_variables` are the columns listed
    in `variables`. `outcome_kind_hint` suggests a more suitable outcome kind. `declared_roles` is the `roles` setting.
    `has_label_timing` is true if the settings say when outcomes become known.
    """

    inputs: tuple[Input, ...]
    offsets: dict[str, float]
    outcome: Outcome
    outcome_offsets: tuple[float, ...]
    weight_unit: float
    warnings: tuple[DataWarning, ...]
    time: TimeSpec | None
    serial_columns: tuple[str, ...]
    explicit_variables: tuple[str, ...]
    outcome_kind_hint: str
    declared_roles: dict[str, Role] = field(default_factory=dict)
    has_label_timing: bool = False
    may_have_classes: bool = False


def resolve_input_columns(frame: FrameAdapter, settings: ColumnSettings) -> list[str]:
    """Check that every named column exists, and return the input columns."""
    frame.require_columns(settings.outcomes, "named as outcome")
    for role in ("exposure", "duration", "weights", "split_by", "time", "label_time"):
        frame.require_columns([name] if isinstance(name := getattr(settings, role), str) else [], f"named as {role}")
    for role in ("variables", "exclude", "categorical", "types", "roles", "keep", "key"):
        frame.require_columns(getattr(settings, role) or (), f"named in {role}")
    if settings.variables is None:
        non_inputs = {*settings.measured, settings.split_by} - {settings.time_column} | {
            *settings.keep,
            *settings.exclude,
            settings.label_time,
        }
        variables = [name for name in frame.labels if name not in non_inputs]
    else:
        variables = list(settings.variables)
    for name, role in settings.roles.items():
        if role in ("input", "group") and name not in (*variables, settings.split_by):
            raise CrossframeError(
                f"roles gives {format_value(name)} the role {role!r}, but variables, exclude or keep leaves it out of "
                "the inputs. Name it in variables, or remove it from roles"
                + (" and set split='grouped' and split_by." if role == "group" else ".")
            )
    if not variables:
        raise CrossframeError("There are no input columns. Add some, or name them in variables.")
    limits.check_limit(len(variables), limits.MAX_COLUMNS, "input columns", "Name fewer in variables.")
    return variables


def parse_training_frame(frame: FrameAdapter, settings: ColumnSettings) -> FrameAdapter:
    """Check a table's columns against the settings, and convert the text that holds numbers or dates."""
    resolve_input_columns(frame, settings)
    return parse_text_columns(frame, build_training_schema(settings))


def scan_table(frame: FrameAdapter, settings: ColumnSettings) -> TableScan:
    """Validate the rows of a frame from `parse_training_frame`, and scan its columns."""
    variables, types = resolve_input_columns(frame, settings), settings.column_types
    for rule in build_row_rules(settings):
        rule.enforce(frame)

    def scan_input(name: str) -> ColumnScan:
        if frame.is_list_column(name):
            return ColumnScan("text", parse_format=ParseFormat(is_list=True))
        return ColumnScan("text") if types.get(name) == "text" else scan_column(frame, name)

    columns = dict(zip(variables, map_parallel(scan_input, variables, frame.n_rows), strict=True))
    values = {name: count_outcome_values(frame.get_column(name), name) for name in settings.outcomes if frame.n_rows}
    offsets = tuple(
        choose_offset(as_numbers(frame.get_column(name)[:ID_SAMPLE_ROWS], name)) if outcome_values.is_numeric else 0.0
        for name, outcome_values in values.items()
    )
    weight_unit = 1.0
    if settings.weights is not None:
        largest = np.nanmax(as_numbers(frame.get_column(settings.weights), settings.weights), initial=0)
        weight_unit = float(np.ldexp(0.5, np.frexp(largest)[1]))
    explicit_time = scan_time(frame, settings.time_column) if settings.time_column and frame.n_rows else None
    dates, numbers = ([name for name in columns if columns[name].type == type_] for type_ in ("date", "number"))
    return TableScan(
        frame.n_rows,
        columns,
        tuple(values.values()),
        offsets,
        weight_unit,
        explicit_time,
        find_snapshot_dates(frame, dates, numbers) if settings.time is None and not explicit_time else (),
        frame.parse_metadata.warnings,
    )


def infer_table_spec(scans: list[TableScan], settings: ColumnSettings) -> TableSpec:
    """Merge partition scans. Offsets come from the first partition, so that later partitions do not change them."""
    scans = [scan for scan in scans if scan.n_rows]
    if not scans:
        raise CrossframeError("The table has no rows. Training requires at least one.")
    first_scan = scans[0]
    for scan in scans:
        if mismatched := set(first_scan.columns) ^ set(scan.columns):
            raise CrossframeError(
                f"Only some partitions have the column {format_list(sorted(mismatched))}. "
                "Add it to the others, or name the inputs in variables."
            )
    inputs: list[Input] = []
    offsets: dict[str, float] = {}
    used_names = {name.lower() for name in first_scan.columns}
    columns = {name: merge_column_scans(name, [scan.columns[name] for scan in scans]) for name in first_scan.columns}
    for name, column in columns.items():
        column_inputs = _build_inputs(name, column, used_names)
        offsets[column_inputs[0].name] = column.offset
        inputs += column_inputs
    outcome = Outcome()
    kind_hint = ""
    warnings = deduplicate_warnings(warning for scan in scans for warning in scan.warnings)
    if outcome_values := [
        reduce(OutcomeValues.merge, partition_values)
        for partition_values in zip(*(scan.outcomes for scan in scans), strict=True)
    ]:
        outcome = infer_outcome(outcome_values, settings)
        warnings += get_outcome_warnings(outcome_values[0], outcome)
        kind_hint = suggest_outcome_kind(outcome_values[0], settings) if outcome.kind == "numeric" else ""
        log.info("Treating the outcome %s as %s.%s", format_list(settings.outcomes), outcome.kind, kind_hint)
    outcome_offsets = (
        first_scan.outcome_offsets if outcome.kind in ("numeric", "multioutput") else (0.0,) * len(outcome.targets)
    )
    return TableSpec(
        inputs=tuple(inputs),
        offsets=offsets,
        outcome=outcome,
        outcome_offsets=outcome_offsets,
        weight_unit=first_scan.weight_unit,
        warnings=warnings,
        time=_resolve_time_spec(scans, columns, settings),
        serial_columns=tuple(name for name in columns if columns[name].is_serial),
        explicit_variables=settings.variables or (),
        outcome_kind_hint=kind_hint,
        declared_roles=settings.roles,
        has_label_timing=settings.has_label_timing,
        may_have_classes=settings.kind == "auto" and outcome.kind == "numeric" and outcome_values[0].are_few_integers,
    )


def find_time_column(scans: list[TableScan], settings: ColumnSettings) -> str | None:
    """Return the time column that `infer_table_spec` would select."""
    scans = [scan for scan in scans if scan.n_rows]
    names = dict.fromkeys(name for scan in scans for name, column in scan.columns.items() if column.time)
    dates = {
        name: merge_column_scans(name, [scan.columns[name] for scan in scans if name in scan.columns]) for name in names
    }
    time = _resolve_time_spec(scans, dates, settings) if scans else None
    return time.column if time else None


def _resolve_time_spec(
    scans: list[TableScan], columns: dict[str, ColumnScan], settings: ColumnSettings
) -> TimeSpec | None:
    if settings.outcome is None or settings.time is False:
        return None
    name = settings.time_column
    if name is None:
        n_rows = sum(scan.n_rows for scan in scans)
        dates = {
            name: column.time
            for name, column in columns.items()
            if column.time
            and name not in settings.roles
            and 2 * sum(scan.n_rows for scan in scans if name in scan.snapshot_dates) <= n_rows
        }
        name = detect_time_column(dates, n_rows)
    else:
        columns = {name: merge_column_scans(name, [scan.explicit_time for scan in scans if scan.explicit_time])}
    if name is None:
        return None
    if (scan := columns[name].time) is None:
        raise CrossframeError(
            f"The time column {format_value(name)} is always missing. Name another, or set time to False."
        )
    return infer_time_spec(name, scan, columns[name].zone)


def get_time_range(scans: list[TableScan], time: TimeSpec) -> tuple[float, float]:
    columns = [scan.explicit_time or scan.columns[time.column] for scan in scans if scan.n_rows]
    times = np.concatenate([column.time.times for column in columns if column.time])
    return float(times.min()), float(times.max())


def require_inputs(
    spec: TableSpec, names: list[str], setting: str, kind: Literal["numeric", "text"] | None = None
) -> None:
    """Raise `CrossframeError` if any of `names`, listed in `setting`, is not an input of the required `kind`."""
    valid_names = {input_.name for input_ in spec.inputs if kind != ("numeric" if input_.type == "text" else "text")}
    valid_names |= {input_.column for input_ in spec.inputs if input_.name in valid_names}
    for name in names:
        if name not in valid_names:
            raise CrossframeError(
                f"{setting} names {format_value(name)}, which is not {f'a {kind}' if kind else 'an'} input. "
                + suggest_name(name, sorted(valid_names))
            )


def _build_inputs(name: str, column: ColumnScan, used_names: set[str]) -> list[Input]:
    coded, format_fields = column.is_integer and column.has_duplicates, column.parse_format.get_non_default_fields()
    if column.type != "date":
        return [Input(name, name, column.type or "text", coded, is_normalized=column.type != "number", **format_fields)]
    parts: list[DatePart] = ["elapsed", "month", "day", "weekday", "hour"]
    is_coded_by_part = {"elapsed": coded, "weekday": True}
    return [
        Input(
            make_unique_name(f"{name}_{part}", used_names),
            name,
            "date",
            is_coded_by_part.get(part, False),
            part,
            column.zone,
            local_time=True,
            **format_fields,
        )
        for part in parts[: 5 if column.has_times else 4]
    ]
