"""Reduce a cross-fitted feature to the plan's fit (the last training set), clipped to the cross-frame's range."""

from dataclasses import replace

import numpy as np

from crossframe.coders.level.interpolation import build_interpolation_terms
from crossframe.pipeline.score import Scores
from crossframe.plan.bases import MULTI_BUCKET_KINDS, BasisKey
from crossframe.plan.features import Feature, Lookup, Number
from crossframe.training.context import FitContext


def finalize_feature(context: FitContext, feature: Feature, bounds: tuple[float, float] | None) -> Feature:
    if not feature.is_cross_fitted:
        return replace(feature, bounds=bounds)
    terms = [Lookup(term.basis, term.table[-1:].copy()) if isinstance(term, Lookup) else term for term in feature.terms]
    if len(terms) > 1:
        terms = [term for term in terms if not isinstance(term, Lookup) or term.table.any()] or terms[:1]
    scaling = None if feature.scaling is None else feature.scaling[-1:]
    unseen_effects = feature.unseen_lookup.table[0] if feature.unseen_lookup else np.zeros(0)
    if len(terms) == 1 and isinstance(lookup := terms[0], Lookup):
        if bounds and scaling is None and lookup.basis.kind not in MULTI_BUCKET_KINDS:
            # Clipping the table once avoids clipping every row at serving time.
            np.clip(lookup.table, *bounds, out=lookup.table)
            if unseen_effects.any():
                unseen_effects = unseen_effects.clip(*bounds)
            bounds = None
        if unseen_effects.any() and isinstance(lookup.basis, BasisKey):
            terms = list(build_interpolation_terms(context, lookup.basis, lookup.table[0], unseen_effects))
    return replace(
        feature, terms=tuple(terms), scaling=scaling, leave_one_out_values=None, bounds=bounds, unseen_lookup=None
    )


def get_clip_bounds(context: FitContext, feature: Feature, scores: Scores, index: int) -> tuple[float, float] | None:
    """Return the range of the feature's cross-frame values, widened by one standard deviation, or None for no clipping.

    A singleton level is always unseen in the cross-frame, so its effect in the plan can be far outside the range that
    a model was trained on. The range of a period effect's forecast is added. `index` is the feature's in `scores`.
    """
    has_number = any(isinstance(term, Number) for term in feature.terms)
    if not context.screen.clips_to_training_range or not feature.is_cross_fitted or has_number:
        return None
    margin = scores.standard_deviation[index]
    slope = 1.0 if feature.scaling is None else abs(feature.scaling[-1, 1])
    for term in feature.terms:
        if isinstance(term, Lookup) and term.basis.kind == "periods":
            margin += slope * np.abs(term.table[-1]).max()
    return float(scores.low[index] - margin), float(scores.high[index] + margin)
