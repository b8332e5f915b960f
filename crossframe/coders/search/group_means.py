"""The mean of a numeric input within each level of another input."""

import numpy as np
import pandas as pd

from crossframe.coders.base import GroupCentered
from crossframe.plan.bases import BasisKey
from crossframe.stats.sufficient import Sums
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools, Floats, Ints, compute_flat_index, safe_divide, sum_by_group

_MIN_VARYING_LEVEL_FRACTION = 0.25


def compute_group_means(context: CoderContext, formula: GroupCentered, training_sets: Bools) -> Floats:
    """Return each level's mean as [training set, bucket], shrunk towards the overall mean with a weight of one row."""
    key = BasisKey("levels", formula.group_input)
    values = context.table.columns.numbers[formula.numeric_input]
    weights = context.row_stats.row_weight[0] * ~np.isnan(values)
    weights = safe_divide(weights, safe_divide(weights.sum(), np.count_nonzero(weights)))
    shape = context.folds.count, context.get_basis(key).size
    flat_indices = compute_flat_index(context.folds.fold, context.index.get_buckets(key), shape)
    fold_sums = sum_by_group(
        np.stack([weights, np.where(weights > 0, weights * values, 0)]), flat_indices, shape[0] * shape[1]
    )
    sizes, sums = Sums(fold_sums.reshape(2, *shape), weighted=False, target_count=1).sum_folds(training_sets).data
    means: Floats = (sums + safe_divide(sums.sum(axis=1), sizes.sum(axis=1))[:, None]) / (sizes + 1)
    return means


def has_within_group_variation(context: CoderContext, formula: GroupCentered, rows: Ints) -> bool:
    """Return whether the numeric input varies within enough of the levels that have several values in `rows`.

    If the level determines the value, the difference from the shrunk mean reflects only the level's frequency.
    """
    values = pd.Series(context.table.columns.numbers[formula.numeric_input][rows])
    values_by_level = values.groupby(context.index.get_buckets(BasisKey("levels", formula.group_input))[rows])
    return bool(
        (values_by_level.nunique() > 1).sum() > _MIN_VARYING_LEVEL_FRACTION * (values_by_level.count() > 1).sum()
    )
