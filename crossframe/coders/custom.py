"""Custom coders with vtreat's signature. Their scores become lookup tables, so serving needs no user code."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from crossframe.coders.base import (
    SUPERVISED_KINDS,
    Coder,
    TrainingSetBatch,
    get_source_columns,
    list_numeric_bases,
    list_text_bases,
    make_target_names,
)
from crossframe.errors import CrossframeError, format_value
from crossframe.limits import MAX_MAGNITUDE
from crossframe.plan.bases import BasisKey, KnotBasis, LevelBasis
from crossframe.plan.features import Feature, Lookup
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats, Ints, safe_divide
from crossframe.utils.names import make_unique_name


def coder[Function: Callable[..., Any]](
    *, takes: Literal["levels", "numbers"] = "levels", version: str | None = None
) -> Callable[[Function], Function]:
    """Set the options of a custom coder, `function(name, x, y, weights)`, which returns one score per row.

    Parameters
    ----------
    takes : {"levels", "numbers"}
        The columns that it is applied to. An undecorated function takes levels.
    version : str, optional
        A cache key. Change it whenever the coder, or anything it calls, changes. The flows cache a coder's
        results only if it has a version.

    Returns
    -------
    callable
        A decorator, which returns the function itself.

    Examples
    --------
    >>> import pandas as pd, crossframe as cf
    >>> @cf.coder(version="1")
    ... def median(name, x, y, weights):
    ...     return y.groupby(x).transform("median")
    >>> sales = pd.DataFrame({"shop": ["a", "b"] * 10, "spend": range(20)})
    >>> cf.design(sales, "spend", coders=[], custom_coders={"median": median}).plan.columns
    ['shop_median']
    """
    if takes not in ("levels", "numbers"):
        raise CrossframeError(f"takes must be 'levels' or 'numbers', not {format_value(takes)}.")

    def set_options(function: Function) -> Function:
        vars(function).update(takes=takes, version=version)
        return function

    return set_options


def make_custom_coder(name: str, function: Callable[..., Any]) -> Coder[BasisKey]:
    def list_inputs(context: CoderContext) -> list[BasisKey]:
        if getattr(function, "takes", "levels") == "numbers":
            return list_numeric_bases(context, "fine")
        return list_text_bases(context)

    return Coder(
        name, list_inputs, partial(_fit_custom, name, function), SUPERVISED_KINDS, needs_rows=True, trusted=False
    )


def _fit_custom(
    name: str, function: Callable[..., Any], context: CoderContext, key: BasisKey, batch: TrainingSetBatch
) -> list[Feature]:
    adapter = _CustomCoderAdapter(name, function, context, key)
    all_rows = np.arange(context.table.n_rows)
    features = []
    for target, feature_name in enumerate(make_target_names(context, f"{key.input}_{name}")):
        table = [
            adapter.fit_table(
                all_rows[mask.take(context.folds.fold)], target, _describe_training_set(context, set_index)
            )
            for set_index, mask in zip(batch.training_set_indices, batch.get_masks(context), strict=True)
        ]
        left_out_codes = [
            np.interp(
                adapter.buckets[row],
                adapter.bucket_indices,
                adapter.fit_table(np.delete(all_rows, row), target, f"fold {row + 1}"),
            )
            for row in batch.left_out_rows
        ]
        term = Lookup(key, np.reshape(table, (len(table), len(adapter.bucket_indices))))
        leave_one_out_values = np.array(left_out_codes) if left_out_codes else None
        features.append(
            Feature(
                feature_name,
                get_source_columns(context, key),
                name,
                (term,),
                target,
                per_fit=True,
                leave_one_out_values=leave_one_out_values,
            )
        )
    return features


def _describe_training_set(context: CoderContext, set_index: int) -> str:
    training_sets = context.folds.training_sets
    if set_index == len(training_sets.masks) - 1:
        return "the fit on all folds"
    set_index_by_fold = (
        training_sets.oof_set_index if set_index in training_sets.oof_set_index else training_sets.prequential_set_index
    )
    return f"fold {np.argmax(set_index_by_fold == set_index) + 1}"


class _CustomCoderAdapter:
    """Calls a custom coder on a subset of one input's rows, and reduces its scores to one value per bucket."""

    def __init__(self, name: str, function: Callable[..., Any], context: CoderContext, key: BasisKey) -> None:
        self.name = name
        self.function = function
        self.context = context
        self.input_name = key.input
        self.basis = context.get_basis(key)
        self.buckets = context.index.get_buckets(key)
        self.bucket_indices = np.arange(self.basis.size)
        self.weights = context.row_stats.weight[0]
        self.usable_mask = self.weights > 0
        if isinstance(self.basis, LevelBasis):
            # Label missing values, which `groupby` would otherwise drop.
            levels = self.basis.levels.to_pylist()
            used_names = {level.lower() for level in levels if level}
            labels = [make_unique_name("(missing)", used_names) if level is None else level for level in levels]
            self.x = np.array([*labels, make_unique_name("(rare)", used_names)], object)[self.buckets]
        else:
            self.x = context.table.columns.numbers[self.input_name]
            self.usable_mask &= ~np.isnan(self.x)

    def fit_table(self, rows: Ints, target: int, fit_label: str) -> Floats:
        """Return the weighted mean score per bucket or knot. `fit_label` names the fit in error messages."""
        rows = rows[self.usable_mask[rows]]
        if not len(rows):
            return np.zeros(self.basis.size)
        weights = self.weights[rows] / self.weights[rows].mean()
        scores = self._compute_scores(rows, target, weights, fit_label)
        mean = np.average(scores, weights=weights)
        centered = scores - mean
        if np.ptp(scores) <= 1e-13 * abs(mean):
            centered[:] = 0  # Otherwise the rounding error would leak the training set's mean.
        if isinstance(self.basis, KnotBasis):
            distinct_values, codes = np.unique(self.x[rows], return_inverse=True)
            mean_scores = np.bincount(codes, centered * weights) / np.bincount(codes, weights)
            table = np.append(np.interp(self.basis.knots, distinct_values, mean_scores), 0)
        else:
            buckets = self.buckets[rows]
            size = self.basis.size
            table = safe_divide(np.bincount(buckets, centered * weights, size), np.bincount(buckets, weights, size))
        return table if self.context.settings.center_custom else table + mean

    def _compute_scores(self, rows: Ints, target: int, weights: Floats, fit_label: str) -> Floats:
        error_prefix = (
            f"Custom coder {format_value(self.name)} on column {format_value(self.input_name)} in {fit_label}"
        )
        y = self.context.table.outcome[target, rows] + self.context.spec.outcome_offsets[target]
        try:
            x = pd.Series(self.x[rows], dtype=self.x.dtype)
            scores = np.asarray(self.function(self.input_name, x, pd.Series(y), pd.Series(weights)), np.float64)
        except Exception as error:
            raise CrossframeError(
                f"{error_prefix} failed with {error!r}. It must take (name, x, y, weights) and return numbers."
            ) from error
        if scores.shape != rows.shape:
            raise CrossframeError(
                f"{error_prefix} returned shape {scores.shape} for {len(rows):,} rows. Return one score per row."
            )
        if (is_invalid := ~(np.abs(scores) < MAX_MAGNITUDE)).any():
            raise CrossframeError(
                f"{error_prefix} returned {is_invalid.sum():,} non-finite or huge scores, "
                f"first {scores[is_invalid][0]} for {format_value(self.x[rows][is_invalid].tolist()[0])}. "
                "Return a finite score for every row."
            )
        return scores
