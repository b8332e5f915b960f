"""Outcome-aware (y-aware) scaling. Slopes are fitted per training set, so a row's outcome never scales that row."""

from dataclasses import replace

import numpy as np

from crossframe.coders.base import TrainingSetBatch
from crossframe.plan.backends.arrays import sum_terms
from crossframe.plan.features import Feature
from crossframe.training.context import FitContext


def scale_feature(context: FitContext, feature: Feature, batch: TrainingSetBatch) -> Feature:
    """Center `feature`, and scale it to slope 1 on the outcome's link scale (log-odds for a class)."""
    weights, outcome = context.row_stats.weight[0], context.table.outcome
    targets = outcome if feature.target is None else outcome[feature.target, None]
    scaling = np.zeros((len(batch.training_set_indices), 2))
    for set_index, fold_mask in enumerate(batch.get_masks(context)):
        row_mask = fold_mask.take(context.folds.fold) & (weights > 0)
        values = sum_terms(feature, context.index, np.full(len(row_mask), set_index))[row_mask]
        if len(values) and (value_range := np.ptp(values)):
            normalized_weights = weights[row_mask] / weights[row_mask].sum()
            mean = (values * normalized_weights).sum()
            slopes = [
                context.family.fit_slope((values - mean) / value_range, target[row_mask], normalized_weights)
                for target in targets
            ]
            # A feature shared by all classes takes the largest absolute slope, which preserves its sign.
            slope = slopes[0] if len(slopes) == 1 else max(map(abs, slopes))
            scaling[set_index] = mean, slope / value_range
    return replace(feature, scaling=scaling)
