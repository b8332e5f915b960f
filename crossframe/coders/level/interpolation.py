"""Interpolate the effects of unseen integer levels, scaled by the lag-1 autocorrelation of the seen effects."""

import numpy as np

from crossframe.plan.bases import BasisKey, KnotBasis, LevelBasis
from crossframe.plan.features import Lookup, Term
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools, Floats

_Z_THRESHOLD = 1.5


def interpolate_unseen_levels(context: CoderContext, key: BasisKey, table: Floats, is_seen: Bools) -> Floats:
    """Fill the unseen buckets of `table` in place, and return the effects at the knots.

    `table` and `is_seen` have shape [training set, bucket]. The result has shape [training set, knot + 1].
    """
    level_basis, knot_basis = _get_bases(context, key)
    levels, knots = level_basis.levels.to_numpy(zero_copy_only=False), knot_basis.knots
    buckets = np.flatnonzero(~np.isnan(levels))
    nearest_knot = np.searchsorted(knots[1:] / 2 + knots[:-1] / 2, levels[buckets])
    knot_effects = np.zeros((len(table), len(knots) + 1))
    for effects, seen_mask, knot_row in zip(table, is_seen[:, buckets], knot_effects, strict=True):
        counts = np.bincount(nearest_knot, seen_mask, len(knots))
        means = np.bincount(nearest_knot, effects[buckets] * seen_mask, len(knots))[counts > 0] / counts[counts > 0]
        if autocorrelation := _compute_autocorrelation(means):
            knot_row[:-1] = autocorrelation * np.interp(knots, knots[counts > 0], means)
            effects[buckets[~seen_mask]] = np.interp(levels[buckets[~seen_mask]], knots, knot_row[:-1])
    return knot_effects


def build_interpolation_terms(
    context: CoderContext, key: BasisKey, effects: Floats, knot_effects: Floats
) -> tuple[Term, ...]:
    """Return two terms that sum to `effects`: each level's offset from the interpolant, and the interpolant."""
    offsets = effects - interpolate_at_levels(*_get_bases(context, key), knot_effects)
    return Lookup(key, offsets[None]), Lookup(BasisKey("neighbours", key.input), knot_effects[None])


def _get_bases(context: CoderContext, key: BasisKey) -> tuple[LevelBasis, KnotBasis]:
    level_basis, knot_basis = context.get_basis(key), context.get_basis(BasisKey("neighbours", key.input))
    assert isinstance(level_basis, LevelBasis) and isinstance(knot_basis, KnotBasis)
    return level_basis, knot_basis


def _compute_autocorrelation(effects: Floats) -> float:
    """Return the lag-1 autocorrelation from von Neumann's ratio, or 0 if it is insignificant, as for nominal codes."""
    if len(effects) < 3 or not effects.var():
        return 0.0
    correlation = float(1 - np.mean(np.diff(effects) ** 2) / (2 * effects.var(ddof=1)))
    return correlation if correlation > _Z_THRESHOLD / np.sqrt(len(effects)) else 0.0


def interpolate_at_levels(level_basis: LevelBasis, knot_basis: KnotBasis, knot_effects: Floats) -> Floats:
    """Return the interpolant's value in each level bucket, with 0 for the missing and pooled buckets."""
    levels = level_basis.levels.to_numpy(zero_copy_only=False)
    return np.append(np.nan_to_num(np.interp(levels, knot_basis.knots, knot_effects[:-1])), 0)
