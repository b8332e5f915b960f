"""Detect a numeric outcome whose few integer values behave as classes with no order."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from crossframe.errors import format_value
from crossframe.plan.bases import BasisKey
from crossframe.stats.selection import SELECTION_ALPHA
from crossframe.training.context import FitContext
from crossframe.utils.arrays import make_stride_slice, safe_divide, sum_by_group
from crossframe.utils.data_warnings import DataWarning, WarningCode

_MAX_ROWS = 5_000
_MAX_CLASSES = 20
_MIN_CLASS_RSQ = 0.1
_MIN_RSQ_RATIO = 2


def iter_unordered_outcome_warnings(context: FitContext) -> Iterator[DataWarning]:
    """Yield one warning if an input explains an inner value of the outcome far better than it explains the number."""
    if not (context.spec.may_have_classes and context.table.n_rows):
        return
    rows = make_stride_slice(context.table.n_rows, _MAX_ROWS)
    outcome = context.table.outcome[0, rows]
    if len(values := np.unique(outcome)) > _MAX_CLASSES or len(values) < 3:
        return
    # An input that predicts an end value predicts the number too.
    targets = np.vstack([outcome, outcome == values[1:-1, None]])
    targets -= targets.mean(axis=1, keepdims=True)
    keys = [
        key if key.kind == "levels" else BasisKey("coarse", key.input)
        for key in context.screen.list_main_effect_bases()
    ]
    for key in keys:
        buckets = np.unique(context.index.get_buckets(key)[rows], return_inverse=True)[1]
        counts = np.bincount(buckets)
        if not 1 < len(counts) < len(outcome) / 10:
            continue
        rsq = safe_divide(
            (sum_by_group(targets, buckets, len(counts)) ** 2 / counts).sum(axis=1), (targets**2).sum(axis=1)
        )
        adjusted = 1 - (1 - rsq) * (len(outcome) - 1) / (len(outcome) - len(counts))
        best = 1 + int(adjusted[1:].argmax())
        p_value = special.chdtrc(len(counts) - 1, len(outcome) * rsq[best]) * len(keys) * len(values)
        if adjusted[best] > max(_MIN_CLASS_RSQ, _MIN_RSQ_RATIO * adjusted[0]) and p_value < SELECTION_ALPHA:
            name, value = format_value(context.spec.outcome.name), values[best] + context.spec.outcome_offsets[0]
            yield DataWarning(
                WarningCode.UNORDERED_OUTCOME,
                f"The outcome {name} is treated as a number, but {format_value(context.inputs[key.input].column)} "
                f"predicts its value {value:g} far better than its size (R² {adjusted[best]:.2f} against "
                f"{max(adjusted[0], 0):.2f}). If its {len(values)} values are classes with no order, set "
                'kind="multiclass". Otherwise set kind="numeric".',
            )
            return
