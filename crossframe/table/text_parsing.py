"""Parse a table's text columns: by type inference in training, and by the plan's formats in new data."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import AmbiguousDatesError, AmbiguousFormatError, CrossframeError, format_value
from crossframe.options import ReadOptions
from crossframe.parsing.date_formats import is_day_first
from crossframe.parsing.dates import as_seconds
from crossframe.parsing.formats import ParseMetadata
from crossframe.parsing.levels import as_levels, is_date, is_number, is_text, summarize_masked_rows
from crossframe.parsing.numbers import DecimalSeparator, as_numbers, match_regex, parse_numbers
from crossframe.parsing.type_inference import (
    InferredColumn,
    ParseHints,
    build_date_column,
    detect_serial_dates,
    infer_column,
)
from crossframe.settings import ColumnSettings
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import Input
from crossframe.utils.data_warnings import DataWarning, WarningCode
from crossframe.utils.parallel import map_parallel

_MAX_NEW_WORD_FRACTION, _MAX_NEW_WORD_ROWS = 0.05, 3
_DECIMAL_SEPARATOR_BY_TYPE: dict[str, DecimalSeparator] = {"decimal_point": ".", "decimal_comma": ","}


@dataclass(frozen=True)
class ReadSchema:
    """What is known about the columns before reading: the user's `types`, or a plan's inputs.

    `passthrough_columns` become numbers only if that is lossless. In `strict_columns`, unparseable values are never
    treated as missing. Only columns for which `is_used` is true produce warnings or errors. `known_columns` are all
    the column names in the plan.
    """

    types: Mapping[str, str] = field(default_factory=dict)
    plan_inputs: Mapping[str, Input] = field(default_factory=dict)
    passthrough_columns: Collection[str] = ()
    strict_columns: Collection[str | None] = ()
    is_used: Callable[[str], bool] = lambda name: True
    known_columns: Collection[str] = ()


def build_training_schema(settings: ColumnSettings) -> ReadSchema:
    is_numeric = settings.kind in ("numeric", "count", "amount") or len(settings.outcomes) > 1
    numeric_columns = [name for name in settings.measured if is_numeric or name not in settings.outcomes]
    roles = {*settings.measured, settings.split_by, settings.time_column, settings.label_time}
    passthrough = {*settings.keep} - {*(settings.variables or ()), *roles}
    passthrough |= {*settings.outcomes} if settings.kind == "multiclass" else set()
    unused = {*settings.exclude, *settings.keep}

    def is_used(name: str) -> bool:
        return name in roles or (name not in unused if settings.variables is None else name in settings.variables)

    strict = {*settings.measured, settings.split_by}
    return ReadSchema(
        dict.fromkeys(numeric_columns, "number") | settings.column_types, {}, passthrough, strict, is_used
    )


def parse_text_columns(frame: FrameAdapter, schema: ReadSchema, options: ReadOptions | None = None) -> FrameAdapter:
    """Parse the text columns of a typed table, such as a DataFrame."""
    names = [name for name in frame.labels if schema.is_used(name) and name not in schema.passthrough_columns]
    list_columns = [name for name in names if frame.is_list_column(name)]
    for name in set(list_columns) & set(schema.strict_columns):
        raise CrossframeError(
            f"Column {format_value(name)} holds lists, which are supported only in inputs. Provide one value per row."
        )
    schema = replace(
        schema, types={**dict.fromkeys([*frame.parse_metadata.text_columns, *list_columns], "text"), **schema.types}
    )
    columns = dict(zip(names, map(frame.get_column, names), strict=True))
    has_types = not all(is_text(column.type) or column.null_count == len(column) for column in columns.values())
    hints = replace(_build_parse_hints(options or ReadOptions()), default_separator=".", digits_are_labels=has_types)
    return _apply_inferred_columns(
        frame, _infer_columns(columns, schema, hints, frame.n_rows, bool(schema.plan_inputs)), schema
    )


def parse_raw_fields(
    frame: FrameAdapter, schema: ReadSchema, options: ReadOptions, default_separator: DecimalSeparator | None
) -> FrameAdapter:
    """Parse the columns of an untyped file, such as a CSV file."""
    columns = {name: frame.get_column(name) for name in frame.labels if name not in schema.passthrough_columns}
    plan_has_decimal_comma = any(input_.decimal_comma for input_ in schema.plan_inputs.values())
    hints = replace(_build_parse_hints(options), default_separator="," if plan_has_decimal_comma else default_separator)
    inferred_columns = _infer_columns(columns, schema, hints, frame.n_rows, defer_errors=True)
    for name in columns.keys() - {*schema.types, *schema.plan_inputs, *schema.strict_columns}:
        values = columns[name] if name not in inferred_columns else inferred_columns[name].values
        if values is not None and (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            serial_dates = detect_serial_dates(values, name)
            inferred_columns[name] = serial_dates if serial_dates.warning else inferred_columns.get(name, serial_dates)
    # Training emits the warnings for columns that stay text.
    inferred_columns = {name: inferred for name, inferred in inferred_columns.items() if inferred.values is not None}
    inferred_columns |= {
        name: InferredColumn(_cast_numeric_if_lossless(frame.get_column(name)))
        for name in schema.passthrough_columns
        if name in frame.labels
    }
    return _apply_inferred_columns(frame, inferred_columns, schema)


def _build_parse_hints(options: ReadOptions) -> ParseHints:
    na_values = tuple(token.strip().lower() for token in options.missing_words)
    return ParseHints(decimal_separator=options.decimal, date_format=options.date_format, na_values=na_values)


def _infer_columns(
    columns: dict[str, pa.ChunkedArray], schema: ReadSchema, hints: ParseHints, n_rows: int, defer_errors: bool = False
) -> dict[str, InferredColumn]:
    """Infer each column's type.

    Ambiguous columns are parsed again with the decimal separator and day order of the unambiguous ones. If
    `defer_errors`, ambiguous dates and unparseable plan columns stay as text, for a plan or validation to handle.
    """

    def try_infer(name: str, hints: ParseHints) -> InferredColumn | CrossframeError:
        try:
            return _infer_with_schema(columns[name], name, schema, hints)
        except CrossframeError as error:
            return error

    names = [
        name for name in columns if is_text(columns[name].type) or name in schema.types or name in schema.plan_inputs
    ]
    first_pass_hints = replace(hints, default_separator=None)
    first_pass = dict(
        zip(names, map_parallel(lambda name: try_infer(name, first_pass_hints), names, n_rows), strict=True)
    )
    unambiguous = [inferred for inferred in first_pass.values() if isinstance(inferred, InferredColumn)]
    separators = {inferred.decimal_separator for inferred in unambiguous if inferred.decimal_separator}
    day_orders = {is_day_first(inferred.parse_format.date_format) for inferred in unambiguous} - {None}
    separator = (separators.pop() if len(separators) == 1 else None) if separators else hints.default_separator
    second_pass_hints = replace(
        hints, default_separator=separator, day_first=day_orders.pop() if len(day_orders) == 1 else None
    )
    inferred_columns = {}
    for name, inferred in first_pass.items():
        inferred = try_infer(name, second_pass_hints) if isinstance(inferred, AmbiguousFormatError) else inferred
        if isinstance(inferred, InferredColumn):
            is_numeric = (
                inferred.values is not None and is_number(inferred.values.type) and not inferred.decimal_separator
            )
            parse_format = (
                replace(inferred.parse_format, decimal_comma=True)
                if is_numeric and separator == ","
                else inferred.parse_format
            )
            inferred_columns[name] = replace(inferred, parse_format=parse_format)
        elif schema.is_used(name) and not (defer_errors and _is_deferrable(inferred, name in schema.plan_inputs)):
            raise inferred
    return inferred_columns


def _is_deferrable(error: CrossframeError, is_plan_column: bool) -> bool:
    return isinstance(error, AmbiguousDatesError) or (is_plan_column and not isinstance(error, AmbiguousFormatError))


def _infer_with_schema(column: pa.ChunkedArray, name: str, schema: ReadSchema, hints: ParseHints) -> InferredColumn:
    declared = schema.types.get(name)
    if name in schema.plan_inputs and not declared:
        return _parse_plan_column(column, schema.plan_inputs[name], hints)
    hints = replace(hints, strict=name in schema.strict_columns)
    if declared is None:
        return infer_column(column, name, hints)
    column_type = "date" if declared == "date" or "%" in declared else "number"
    if declared == "text" or (is_date if column_type == "date" else is_number)(column.type):
        return InferredColumn()
    levels = as_levels(column)
    date_format = declared if "%" in declared else hints.date_format
    hints = replace(
        hints,
        type=column_type,
        decimal_separator=_DECIMAL_SEPARATOR_BY_TYPE.get(declared, hints.decimal_separator),
        date_format=date_format,
    )
    return infer_column(pa.chunked_array([levels.dictionary.take(levels.codes)]), name, hints)


def _parse_plan_column(column: pa.ChunkedArray, input_: Input, hints: ParseHints) -> InferredColumn:
    """Parse a column with the plan's format, unless its values or `hints` specify another."""
    name, parse_format = input_.column, replace(input_, na_values=(*input_.na_values, *hints.na_values))
    if input_.type == "text" or is_date(column.type):
        return InferredColumn()
    if input_.type == "date":
        seconds = as_seconds(column, name, replace(parse_format, date_format=hints.date_format or input_.date_format))
        return build_date_column(seconds, column, name)
    inferred, warning = InferredColumn(column), None
    hints = replace(hints, default_separator=",") if input_.thousands_point else hints
    if is_text(column.type):
        column, warning = mask_new_words(column, parse_format) if input_.na_values else (column, None)
        inferred = infer_column(
            column, name, replace(hints, type="number", na_values=parse_format.na_values, strict=True, unit=input_.unit)
        )
    return replace(inferred, warning=warning or _get_percent_scale_warning(inferred, input_))


def mask_new_words(column: pa.ChunkedArray, input_: Input) -> tuple[pa.ChunkedArray, DataWarning | None]:
    """Make a few new words missing, in a numeric column that had words in training. Many suggest another column."""
    levels = as_levels(column)
    is_word = parse_numbers(levels.dictionary, input_)[1] & ~match_regex(levels.dictionary, r"\d")
    if not is_word.any():
        return column, None
    row_count, example = summarize_masked_rows(levels, is_word)
    if row_count > max(_MAX_NEW_WORD_FRACTION * len(column), min(_MAX_NEW_WORD_ROWS, len(column) // 3)):
        return column, None
    message = (
        f"Column {format_value(input_.column)} has {row_count:,} cell(s) with a word that was not in training, such as "
        f"{example}. They are read as missing."
    )
    warning = DataWarning(WarningCode.UNPARSED_VALUES, message, input_.column)
    return pc.if_else(is_word[levels.codes], None, column), warning


def _get_percent_scale_warning(inferred: InferredColumn, input_: Input) -> DataWarning | None:
    """Warn if percent signs differ from training, because a spreadsheet displays 52.5% but stores 0.525."""
    in_percent = inferred.parse_format.unit == "%"
    if (
        inferred.values is None
        or in_percent == (input_.unit == "%")
        or inferred.values.null_count == len(inferred.values)
    ):
        return None
    numbers = as_numbers(pa.chunked_array([inferred.values]), input_.column)
    if not in_percent and np.nanmax(np.abs(numbers)) > 2:
        return None
    example = f"{np.nanmax(numbers):g}{'%' if in_percent else ''}"
    training_sign = "no percent sign" if in_percent else "a percent sign"
    return DataWarning(
        WarningCode.PERCENT_SCALE,
        f"Column {format_value(input_.column)} has {len(numbers):,} values such as {example}, but had {training_sign} "
        "in training. 52.5% is read as 52.5, so check their scale.",
        input_.column,
    )


def _apply_inferred_columns(
    frame: FrameAdapter, inferred_columns: dict[str, InferredColumn], schema: ReadSchema
) -> FrameAdapter:
    parse_metadata = frame.parse_metadata.merge(
        ParseMetadata(
            {
                name: inferred.parse_format
                for name, inferred in inferred_columns.items()
                if inferred.parse_format.get_non_default_fields()
                # Such dates were parsed before, and are now in ISO 8601, which is not the source's format.
                and not (inferred.local_dates is not None and name in frame.parse_metadata.parse_formats)
            },
            tuple(name for name, column_type in schema.types.items() if column_type == "text" and name in frame.labels),
            tuple(
                inferred.warning
                for name, inferred in inferred_columns.items()
                if inferred.warning and schema.is_used(name)
            ),
        )
    )
    return frame.override_columns(
        {name: inferred.values for name, inferred in inferred_columns.items() if inferred.values is not None},
        parse_metadata,
        {name: inferred.local_dates for name, inferred in inferred_columns.items() if inferred.local_dates is not None},
    )


def _cast_numeric_if_lossless(column: pa.ChunkedArray) -> pa.ChunkedArray:
    for column_type in (pa.int64(), pa.float64()) if is_text(column.type) else ():
        with suppress(pa.ArrowInvalid):
            numbers = column.cast(column_type)
            if numbers.cast(column.type).equals(pc.replace_substring_regex(column, r"\.0$", "")):
                return numbers
    return column
