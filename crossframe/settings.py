"""The settings of a design, grouped by the step that reads them.

A step's parameter is annotated with its group, so its cache key depends only on that group. To add a setting, add a
field with a docstring: the keyword arguments, command-line flag, UI form and API reference are derived from it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from crossframe import limits
from crossframe.errors import format_list, format_value
from crossframe.utils.models import Flag, Model, Name, Names, as_name, as_tuple, document_model_fields, is_non_default

RequestedKind = Literal["auto", "numeric", "binary", "multiclass", "count", "amount", "survival"]
Kind = Literal["numeric", "binary", "multiclass", "count", "amount", "survival", "multioutput", "none"]
SplitName = Literal["auto", "stratified", "random", "grouped", "time", "given", "leave_one_out"]
Role = Literal["input", "time", "group", "id", "metadata"]


_COLUMN_TYPES = ("text", "number", "date", "decimal_point", "decimal_comma")


def get_import_path(function: Any) -> str:
    """Return the import path of `function` as `module:name`. For a callable instance, return its class's."""
    definition = function if hasattr(function, "__qualname__") else type(function)
    return f"{definition.__module__}:{definition.__qualname__}"


def _resolve_function(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import it ({error}); write it as module:function") from error
    if not callable(value):
        raise ValueError("give a function, or its import path as module:function")
    return value


def _validate_splitter(value: Any) -> Any:
    if not hasattr(value, "get_n_splits"):
        raise ValueError("or give a scikit-learn splitter")
    return value


def _normalize_outcome_names(labels: Any) -> Any:
    if not isinstance(labels, list | tuple):
        return as_name(labels)
    names = tuple(dict.fromkeys(map(str, labels)))
    return names if len(names) > 1 else next(iter(names), None)


def _normalize_time_name(label: Any) -> Any:
    return label if label is False else as_name(label)


def _validate_column_type(name: str) -> str:
    if name not in _COLUMN_TYPES and "%" not in name:
        raise ValueError(f"choose from {', '.join(_COLUMN_TYPES)}, or give a date format such as %d/%m/%Y")
    return name


def parse_duration(text: str) -> tuple[float, bool]:
    """Return a duration in seconds, or a plain number, and whether it had a unit."""
    try:
        return float(text), False
    except ValueError:
        import pandas as pd  # The command line's help imports this module.

        return pd.Timedelta(text).total_seconds(), True


def _normalize_label_delay(value: Any) -> Any:
    if value is None:
        return None
    text = f"{value.total_seconds()}s" if isinstance(value, timedelta) else str(value)
    with suppress(ValueError):
        if 0 <= parse_duration(text)[0] < limits.MAX_MAGNITUDE:
            return text
    raise ValueError("give a non-negative duration such as '60D' or '12h', or a number if the time is numeric")


def _to_python_scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


Function = Annotated[
    Callable[..., Any],
    PlainValidator(_resolve_function),
    PlainSerializer(get_import_path, when_used="json"),
    WithJsonSchema({"type": "string"}),
]
Splitter = Annotated[Any, PlainValidator(_validate_splitter), PlainSerializer(repr, when_used="json")]
_ColumnType = Annotated[str, AfterValidator(_validate_column_type)]
Imputation = Literal["mean", "median"] | FiniteFloat | Function


def is_custom_splitter(split: Any) -> bool:
    """Whether `split` is a splitter object whose folds are used unchanged. `LeaveOneOut` has a closed form."""
    return not (isinstance(split, str) or _is_leave_one_out(split))


def _is_leave_one_out(split: Any) -> bool:
    return split == "leave_one_out" or type(split).__name__ == "LeaveOneOut"


class ColumnSettings(Model):
    """The settings of the step that encodes the columns."""

    outcome: Annotated[str | tuple[str, ...] | None, BeforeValidator(_normalize_outcome_names)] = None
    """The column to predict, or several numeric columns. If not given, the design is unsupervised."""
    kind: RequestedKind = "auto"
    """The type of the outcome. With auto, two distinct values are binary, other numbers are numeric and other text is
    multiclass. Use count for event counts, amount for skewed non-negative values, and survival for an event indicator
    with a duration."""
    exposure: Name | None = None
    """For a count or an amount, the column that the outcome is proportional to, such as the years insured."""
    duration: Name | None = None
    """For survival, the column that holds the time until the event or the end of follow-up."""
    positive_class: Annotated[str | StrictBool | int | float | None, BeforeValidator(_to_python_scalar)] = None
    """The positive class of a binary outcome, or the value that marks the event for survival. If not given, the greater
    value. An outcome with more than two values is treated as this class against all others."""
    variables: Names | None = None
    """The input columns. If not given, all columns except those in outcome, exposure, duration, weights, keep, exclude,
    split_by and label_time; a time split's column remains an input. The outcome and the duration are never inputs."""
    exclude: Names = ()
    """Columns to exclude from the inputs."""
    categorical: Names = ()
    """Columns to treat as categorical, overriding type inference."""
    types: Annotated[dict[Name, _ColumnType], Flag("COLUMN=TYPE,...")] = Field(default_factory=dict)
    """Types by column, overriding type inference: text, number, date, decimal_comma or decimal_point (numbers with that
    decimal separator), or a date format such as %d/%m/%Y."""
    keep: Names = ()
    """Columns to copy to the output unchanged. The outcome may be one of them, and is then optional in new data."""
    weights: Name | None = None
    """The column of relative row weights. Rows of weight 0 are encoded, but not used for fitting."""
    time: Annotated[Literal[False] | str | None, BeforeValidator(_normalize_time_name), Flag("COLUMN|false")] = None
    """The date or numeric column that says when each row occurred. If not given, it is detected among the date columns.
    False disables detection."""
    label_delay: Annotated[str | None, BeforeValidator(_normalize_label_delay), Flag("DURATION")] = None
    """How long after a row's time its outcome is final: a duration such as 60D, or a number if the time is numeric.
    Rows that are not that much older than the latest row are left out. 0 says that outcomes are known at once."""
    label_time: Name | None = None
    """The column that says when each outcome became known, and is missing until then. It is not an input. Without
    label_delay, the delay is estimated from it."""
    roles: Annotated[dict[Name, Role], Flag("COLUMN=ROLE,...")] = Field(default_factory=dict)
    """Roles by column, overriding inference: input (a predictor), time (when each row occurred), group (an entity whose
    rows share a fold), id (a row identifier) or metadata (a property of the load, such as a batch number). No column is
    derived from an id or from metadata."""
    split_by: Name | None = None
    """The column of groups, times or fold labels for a grouped, time or given split."""
    key: Names = ()
    """The columns that identify a row, which retraining uses to match rows between tables. Detected if not given. They
    remain inputs unless excluded."""
    holdout: float = Field(default=0, ge=0, le=0.5)
    """The fraction of rows to give weight 0, so that they are encoded but not used for fitting. Rows are selected by a
    hash of their values."""

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The names of the outcome columns, which is empty if there is no outcome."""
        return () if self.outcome is None else as_tuple(self.outcome)

    @property
    def measured(self) -> tuple[str, ...]:
        """The names of the outcome, exposure, duration and weight columns."""
        return (*self.outcomes, *(name for name in (self.exposure, self.duration, self.weights) if name is not None))

    @property
    def column_types(self) -> dict[str, str]:
        """`types`, with the `categorical` columns as text."""
        return dict.fromkeys(self.categorical, "text") | self.types

    @property
    def time_column(self) -> str | None:
        """The column that `time` or `roles` declares as the time, if any."""
        return self.time or next(iter(self._list_columns_with_role("time")), None)

    @property
    def has_label_timing(self) -> bool:
        """Whether `label_delay` or `label_time` says when outcomes become known."""
        return self.label_delay is not None or self.label_time is not None

    def _list_columns_with_role(self, role: Role) -> list[str]:
        return [name for name in self.roles if self.roles[name] == role]


class SplitSettings(Model):
    """The settings of the step that assigns rows to folds."""

    split: SplitName | SkipJsonSchema[Splitter] = "auto"
    """How rows are assigned to folds. auto puts dependent rows in the same fold (duplicates, rows of one period, or
    rows of an entity whose row count depends on the outcome), and is otherwise stratified. grouped and given need
    split_by. In Python, any scikit-learn splitter is also accepted."""
    folds: int = Field(default=5, ge=2, le=limits.MAX_FOLDS)
    """The number of cross-fitting folds."""
    seed: int = Field(default=0, ge=0)
    """The random seed. The same data, settings and seed give bit-identical results with any number of workers."""


class FitSettings(Model):
    """The settings of the step that fits the coders."""

    coders: Annotated[tuple[str, ...], BeforeValidator(as_tuple)] | None = None
    """The names of the built-in coders to use. If not given, the default coders that apply to each column."""
    custom_coders: Annotated[dict[str, Function], Flag("NAME=MODULE:FUNCTION,...")] = Field(default_factory=dict)
    """Custom coders by name. Each is a function(name, x, y, weights), or its import path as module:function."""
    center_custom: bool = True
    """Subtract each custom coder's mean over the rows that it was fitted on, which prevents the constant leak."""
    smoothing: Literal["auto"] | Annotated[FiniteFloat, Field(ge=0)] = "auto"
    """The prior weight, in rows, that shrinks each level's effect toward 0 in the impact, logit, quantile and pair
    coders. auto estimates it for each column and fold, and clips the codes of new rows to the cross-frame's range."""
    min_fraction: float = Field(default=0.02, ge=0, le=1)
    """The minimum fraction of rows that a level or tag needs to get an indicator column."""
    rare_count: int = Field(default=0, ge=0)
    """Pool the levels that have at most this many rows into one level, which also receives unseen levels."""
    rare_significance: Annotated[float, Field(gt=0, le=1)] | None = None
    """In each fit, set a level's effect to 0 unless an F-test against the other levels is significant at this
    threshold."""
    impute: Annotated[Imputation | dict[Name, Imputation], Flag("RULE|COLUMN=RULE,...")] = "mean"
    """The replacement for missing numbers: mean, median, a constant or a function(values, weights). Give one rule for
    all columns, or a rule by column."""
    collar: float = Field(default=0, ge=0, lt=0.5)
    """Winsorize numbers: clip them to the training quantiles collar and 1 - collar."""
    scale: bool = False
    """In each fit, centre every derived column and rescale it to slope 1 against the outcome (for classes, against its
    log-odds)."""
    monotone: Annotated[dict[Name, Literal["increasing", "decreasing"]], Flag("COLUMN=increasing,...")] = Field(
        default_factory=dict
    )
    """Monotonicity constraints by numeric column: increasing or decreasing. A constraint applies to every code of that
    column."""
    quantiles: Annotated[tuple[Annotated[float, Field(gt=0, lt=1)], ...], BeforeValidator(as_tuple)] = (0.5,)
    """The quantiles of the outcome that the quantile coder computes for each level."""
    pairs: tuple[tuple[Name, Name], ...] = ()
    """Pairs of columns to encode as interactions, in addition to those found automatically."""
    max_pairs: int = Field(default=28, ge=0, le=1000)
    """The maximum number of pairs to find automatically."""
    formulas: Annotated[dict[Name, str], Flag("NAME=FORMULA,...")] = Field(default_factory=dict)
    """Derived columns by name, each an arithmetic expression of inputs, such as (price - cost) / price. Dates are
    measured in days."""
    max_formulas: int = Field(default=12, ge=0, le=30)
    """The maximum number of formulas to find automatically, in addition to those in formulas."""
    text: Names = ()
    """Columns of free text, in addition to those detected automatically."""
    tags: Names = ()
    """Columns of delimited tags, in addition to list columns and those detected automatically."""
    coordinates: Annotated[tuple[tuple[Name, Name], ...], Flag("LATITUDE:LONGITUDE,...")] = ()
    """Pairs of a latitude and a longitude column, in addition to those detected by name."""


class OutputSettings(Model):
    """The settings of the steps that select and assemble the output columns."""

    prune: Annotated[StrictBool | Annotated[float, Field(gt=0, le=1)], Flag("SIGNIFICANCE")] = False
    """True keeps only the recommended columns. A number keeps the columns whose significance (p-value) is at most that
    number. If no column remains, design warns and the flows fail."""
    allow_leaks: bool = False
    """Keep the columns that fail the leak audit and flag them in the score frame, instead of raising LeakError."""
    dtype: Literal["float64", "float32"] = "float64"
    """The data type of the derived columns. float32 halves the size of the output."""
    sparse: bool = False
    """Store indicator columns in sparse format. Applies to pandas and scikit-learn output."""


class ModelSettings(Model):
    """The settings of the steps that fit a model."""

    model: Annotated[
        Literal["auto", "linear", "lightgbm"] | Function | None, Flag("auto|linear|lightgbm|MODULE:FACTORY")
    ] = None
    """The model to fit on the cross-frame: linear (a penalized GLM), lightgbm, auto (a blend of both), or a function
    that returns a scikit-learn estimator, as module:function. If not given, no model is fitted."""


class GateSettings(Model):
    """The settings of the promotion gate."""

    skill_margin: Annotated[float, Field(ge=0)] | None = None
    """The loss of skill that retrain tolerates in a new version, even if it is significant. If not given, 0.01 plus a
    twentieth of the current version's skill, plus 1 / √rows."""


_SUPERVISED_SETTINGS = (
    "kind", "positive_class", "custom_coders", "rare_significance", "scale", "monotone", "pairs", "prune",
    "time", "split", "split_by", "folds", "max_pairs", "allow_leaks", "exposure", "duration", "quantiles",
    "max_formulas", "coordinates", "label_delay", "label_time", "skill_margin", "model",
)  # fmt: skip
# The settings that name columns to derive features from.
_INPUT_SETTINGS = ("variables", "monotone", "pairs", "text", "tags", "coordinates")


@document_model_fields
class Settings(GateSettings, ModelSettings, OutputSettings, FitSettings, SplitSettings, ColumnSettings):
    """The settings of a design.

    These are also the keywords of `design` and the flows, the encoder's parameters, the command-line flags and the
    config file's keys. An unknown or contradictory setting is an error, and so is one that would have no effect.

    Parameters
    ----------
    {fields}

    Examples
    --------
    >>> import crossframe as cf
    >>> cf.Settings(outcome="spend", folds=10).changed(seed=1).folds
    10
    >>> cf.Settings(fold=10)
    Traceback (most recent call last):
    crossframe.errors.CrossframeError: Unknown setting 'fold'. Did you mean 'folds'?
    """

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        for is_violated, message in self._iter_conflicts():
            if is_violated:
                raise ValueError(message)
        if self.split == "time":  # The column steps receive only ColumnSettings, which lacks `split`.
            self.__dict__["time"] = self.split_by if self.time is None else self.time
        return self

    def _iter_conflicts(self) -> Iterable[tuple[object, str]]:
        """Yield, for each rule that relates settings, whether it is violated and the error message."""
        for name in _SUPERVISED_SETTINGS if self.outcome is None else ():
            yield is_non_default(self, name), f"{name} needs an outcome: set outcome, or leave it out"
        for role in ("variables", "categorical", "weights", "time", "split_by", "key", "exposure", "duration"):
            role_columns = as_tuple(getattr(self, role))
            for name in self.outcomes:
                yield (
                    name in role_columns,
                    f"The outcome {format_value(name)} cannot also be in {role}: remove it there",
                )
            if self.duration is not None and role != "duration":
                yield (
                    self.duration in role_columns,
                    f"The duration {format_value(self.duration)} cannot also be in {role}: remove it",
                )
        yield (
            len(self.outcomes) > 1 and (self.kind not in ("auto", "numeric") or self.positive_class is not None),
            "Several outcomes must all be numeric: leave out kind and positive_class, or design for each in turn",
        )
        yield (
            self.exposure is not None and self.kind not in ("count", "amount"),
            "exposure is for counts and amounts: set kind to one of them, or leave it out",
        )
        yield (
            (self.kind == "survival") != (self.duration is not None),
            "kind='survival' and duration require each other: set both, or neither",
        )
        yield (
            self.kind == "survival" and _is_leave_one_out(self.split),
            "Under leave-one-out, a row's event would leak into its code via the baseline hazard: use another split",
        )
        yield (
            self.split in ("grouped", "given") and self.split_by is None,
            f"split={format_value(self.split)} needs split_by: name the column to split by",
        )
        yield (
            self.split in ("auto", "stratified", "random", "leave_one_out") and self.split_by is not None,
            f"split={format_value(self.split)} does not use split_by: set split to grouped, time or given",
        )
        yield (
            self.positive_class is not None and self.kind not in ("auto", "binary", "survival"),
            f"positive_class is for binary outcomes, not kind={format_value(self.kind)}: leave one out",
        )
        yield (
            self.split == "time" and self.time is not None and self.time != (self.split_by or self.time or None),
            f"time={format_value(self.time)} conflicts with split='time': name it once, in time or split_by",
        )
        for role in ("variables", "categorical"):
            for name in set(self.exclude) & set(getattr(self, role) or ()):
                yield True, f"{format_value(name)} is in both exclude and {role}: remove it from one"
        yield (
            is_non_default(self, "folds") and (self.split == "given" or is_custom_splitter(self.split)),
            f"folds does nothing with split={format_value(self.split)}, which defines the folds: leave it out",
        )
        yield (
            not self.center_custom and not self.custom_coders,
            "center_custom does nothing without custom_coders: leave it out",
        )
        for name in self.categorical:
            yield (
                self.column_types[name] != "text",
                f"{format_value(name)} is in categorical, so its type in types must be text",
            )
        for left, right in (*self.pairs, *self.coordinates):
            yield left == right, f"The pair {format_value((left, right))} needs two different columns"
        yield (
            self.label_time in (*self.measured, *(self.variables or ()), *self.roles, self.time_column or ""),
            f"label_time {format_value(self.label_time)} cannot also be an input, the time or the outcome: "
            "name it in label_time only",
        )
        yield (
            self.label_delay is not None and self.time is False,
            "label_delay needs a time column, which time=False disables: remove one of them",
        )
        yield self.coders == () and not self.custom_coders, "coders is empty: name at least one"
        yield from self._iter_role_conflicts()

    def _iter_role_conflicts(self) -> Iterable[tuple[object, str]]:
        for unique_role in ("time", "group"):
            names = self._list_columns_with_role(unique_role)
            yield len(names) > 1, f"roles gives the role {unique_role!r} to {format_list(names)}: give it to one column"
        split_role = {"grouped": "group", "time": "time"}.get(self.split) if isinstance(self.split, str) else None
        for name, role in self.roles.items():
            prefix = f"roles gives {format_value(name)} the role {role!r}"
            yield name in self.measured, f"{prefix}, but it is the outcome, exposure, duration or weights: remove it"
            yield role in ("time", "group") and self.outcome is None, f"{prefix}, which needs an outcome: set outcome"
            yield (
                self.time is not None and (name == self.time) != (role == "time"),
                f"{prefix}, which conflicts with time={format_value(self.time)}: remove one of them",
            )
            yield (
                (name == self.split_by) != (role == split_role) and self.split_by is not None,
                f"{prefix}, which conflicts with split={format_value(self.split)} and "
                f"split_by={format_value(self.split_by)}: remove one of them",
            )
            yield (
                role == "group" and self.split not in ("auto", "grouped"),
                f"{prefix}, but split={format_value(self.split)} does not keep groups together: leave split out",
            )
            for setting in _INPUT_SETTINGS if role in ("id", "metadata") else ():
                items = getattr(self, setting) or ()
                yield (
                    any(name in as_tuple(item) for item in items),
                    f"{prefix}, so it cannot be an input in {setting}: remove it from one",
                )
