"""Test whether two source columns hold the same information, without the outcome."""

import numpy as np
import pandas as pd

from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, Ints, make_stride_slice

_MAX_ROWS = 20_000
_TOLERANCE = 1e-3


def are_duplicate_columns(context: FitContext, left: str, right: str) -> bool:
    """Whether their levels determine each other, or their numbers have the same order or its reverse."""
    input_names = {input_.column: input_.name for input_ in context.spec.inputs if input_.is_primary}
    if not {left, right} <= input_names.keys():
        return False
    names, columns = (input_names[left], input_names[right]), context.table.columns
    rows = make_stride_slice(context.table.n_rows, _MAX_ROWS)
    if all(name in context.screen.level_inputs for name in names):
        left_codes, right_codes = (columns.levels[name].codes[rows] for name in names)
        return _determines_levels(left_codes, right_codes) and _determines_levels(right_codes, left_codes)
    if all(name in columns.numbers for name in names):
        return _have_same_order(*(columns.numbers[name][rows] for name in names))
    return False


def _determines_levels(source: Ints, target: Ints) -> bool:
    """Whether `source` removes nearly all the errors of guessing the mode of `target` (Goodman and Kruskal's λ)."""
    counts = pd.DataFrame({"source": source, "target": target}).value_counts(sort=False)
    error_count = len(source) - counts.groupby("source").max().sum()
    return bool(error_count <= _TOLERANCE * (len(target) - np.bincount(target).max()))


def _have_same_order(left: Floats, right: Floats) -> bool:
    if np.mean(np.isnan(left) != np.isnan(right)) > _TOLERANCE:
        return False
    correlation = pd.DataFrame({"left": left, "right": right}).corr("spearman").to_numpy()[0, 1]
    return bool(1 - correlation**2 <= _TOLERANCE)
