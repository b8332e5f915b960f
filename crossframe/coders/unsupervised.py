"""Unsupervised coders: clean, date, missing and indicator."""

import math
from functools import partial

import numpy as np
import pyarrow.compute as pc

from crossframe.coders.base import Coder, InputSet, TrainingSetBatch, get_source_columns
from crossframe.errors import CrossframeError, format_value
from crossframe.plan.bases import BasisKey, LevelBasis
from crossframe.plan.features import Feature, Indicator, Number
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def _list_numeric_inputs(context: CoderContext, dates: bool) -> list[InputSet]:
    names = (name for name in context.screen.number_inputs if (context.inputs[name].type == "date") == dates)
    return [InputSet((name,)) for name in names if not context.screen.is_replaced_by_trend(name)]


def _fit_clean(coder_name: str, context: CoderContext, input_set: InputSet, batch: TrainingSetBatch) -> list[Feature]:
    (name,) = input_set.inputs
    collar = context.settings.collar
    term = Number(name, compute_fill_value(context, name))
    if collar and len(values := _get_non_missing_values(context, name)[0]):
        low, high = np.quantile(values, [collar, 1 - collar]).tolist()
        term = Number(name, term.fill, low, high)
    return [Feature(name, get_source_columns(context, input_set), coder_name, (term,))]


def compute_fill_value(context: CoderContext, name: str) -> float:
    """Return the value imputed for the numeric input `name`, according to the `impute` setting."""
    rule = context.settings.impute
    if isinstance(rule, dict):
        rule = rule.get(name, rule.get(context.inputs[name].column, "mean"))
    if isinstance(rule, float):
        return rule
    summary = context.summary.numbers[name]
    if rule == "mean" or not len((non_missing := _get_non_missing_values(context, name))[0]):
        weight = summary.sums.row_weight[0, 0]
        return float(context.spec.offsets.get(name, 0.0) + (summary.total / weight if weight > 0 else 0))
    values, weights = non_missing
    if rule == "median":
        # Average the lower and upper weighted medians.
        medians = [sign * np.quantile(sign * values, 0.5, weights=weights, method="inverted_cdf") for sign in (1, -1)]
        return float(np.mean(medians))
    try:
        fill = float(rule(values, weights))
    except Exception as error:
        raise CrossframeError(
            f"The impute function failed on column {format_value(name)}: {error!r}. "
            "It must take (values, weights) and return one number."
        ) from error
    if not math.isfinite(fill):
        raise CrossframeError(
            f"The impute function returned {fill} for column {format_value(name)}. Return a finite number."
        )
    return fill


def _get_non_missing_values(context: CoderContext, name: str) -> tuple[Floats, Floats]:
    """Return the non-missing values of rows with positive weight, and their relative weights."""
    numbers, weights = context.table.columns.numbers[name], context.row_stats.row_weight[0]
    usable = ~np.isnan(numbers) & (weights > 0)
    return numbers[usable], weights[usable] / (weights[weights > 0].mean() if usable.any() else 1)


def _list_missing_value_bases(context: CoderContext) -> list[BasisKey]:
    keys: list[BasisKey] = []
    for name, input_ in context.inputs.items():
        if name in context.screen.unusable_reasons:
            continue
        if input_.type == "text":
            dictionary = context.summary.levels[name].dictionary
            if dictionary.null_count > 0 and len(dictionary) > 1:
                keys.append(BasisKey("levels", name))
        elif input_.is_primary and context.summary.numbers[name].sums.counts.all():
            keys.append(BasisKey("missing", name))
    return keys


def _fit_missing(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    basis, columns = context.get_basis(key), get_source_columns(context, key)
    bucket = pc.index(basis.levels.is_null(), True).as_py() if isinstance(basis, LevelBasis) else 1
    if bucket < 0:
        return []
    return [Feature(f"{columns[0]}_missing", columns, "missing", (Indicator(key, bucket),))]


def _list_indicator_bases(context: CoderContext) -> list[BasisKey]:
    text_inputs = [name for name in context.screen.level_inputs if context.inputs[name].type == "text"]
    weekday_inputs = [name for name in context.screen.number_inputs if context.inputs[name].part == "weekday"]
    return [BasisKey("levels", name) for name in text_inputs + weekday_inputs]


def _fit_indicators(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    basis = context.get_basis(key)
    weight = context.sums.get_sums(key).row_weight.sum(axis=0)
    fractions = weight / weight.sum()
    assert isinstance(basis, LevelBasis)
    min_fraction = context.settings.min_fraction * (1 - 1e-12)  # Tolerate rounding error at the threshold.
    frequent_buckets = np.flatnonzero((fractions >= min_fraction) & (fractions > 0) & (fractions < 1))
    pooled_buckets = frequent_buckets[frequent_buckets == basis.size - 1].tolist()
    level_buckets = frequent_buckets[: len(frequent_buckets) - len(pooled_buckets)]
    level_bucket_pairs = zip(basis.levels.take(level_buckets).to_pylist(), level_buckets.tolist(), strict=True)
    levels = sorted((level, bucket) for level, bucket in level_bucket_pairs if level is not None)
    if context.inputs[key.input].part == "weekday":
        levels = [(_WEEKDAYS[int(level)], bucket) for level, bucket in levels]
    return [
        Feature(f"{key.input}_is_{level}", get_source_columns(context, key), "indicator", (Indicator(key, bucket),))
        for level, bucket in [*levels, *(("rare", bucket) for bucket in pooled_buckets)]
    ]


CLEAN = Coder(
    "clean",
    partial(_list_numeric_inputs, dates=False),
    partial(_fit_clean, "clean"),
    per_fit=False,
    keeps_name=True,
    setting_names=("collar", "impute"),
)
DATE = Coder(
    "date",
    partial(_list_numeric_inputs, dates=True),
    partial(_fit_clean, "date"),
    per_fit=False,
    setting_names=("collar", "impute"),
)
MISSING = Coder("missing", _list_missing_value_bases, _fit_missing, per_fit=False, reads_values=False)
INDICATOR = Coder("indicator", _list_indicator_bases, _fit_indicators, per_fit=False, setting_names=("min_fraction",))
