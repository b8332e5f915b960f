"""The curve coder: a numeric input's bin effects, smoothed across adjacent bins and linearly interpolated."""

from itertools import compress

from crossframe.coders.base import (
    SUPERVISED_KINDS,
    Coder,
    TrainingSetBatch,
    get_source_columns,
    list_numeric_bases,
    make_target_names,
)
from crossframe.coders.level.effects import FoldStats
from crossframe.plan.bases import BasisKey
from crossframe.plan.features import Feature, Lookup
from crossframe.stats.families import Family
from crossframe.stats.selection import compute_selection_correction
from crossframe.stats.shrinkage import GroupStats
from crossframe.stats.smoothers import shrink_effects
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats
from crossframe.utils.parallel import map_parallel


def compute_smoothed_effects(stats: FoldStats, family: Family, ordered: bool = True) -> tuple[Floats, Floats]:
    """Return the shrunk effects on the link scale, with shape [target, training set, bucket], and the smoothing."""
    groups = GroupStats.from_sums(stats.bucket_sums, stats.total, effective=True)
    row_variance, shared = stats.estimate_row_variance(family), family.shares_smoothing
    shrunk = shrink_effects(
        groups.size, groups.residual_sum, row_variance, ordered=ordered, allow_zero_variance=False, shared=shared
    )
    return family.to_link_effects(shrunk.effects, groups.mean, min_fraction=0.02), shrunk.smoothing


def _list_bin_bases(context: CoderContext) -> list[BasisKey]:
    keys = list_numeric_bases(context, "bins")
    keys = [key for key in keys if context.get_basis(key).size > 3]  # A curve through two values is linear.

    def is_relevant(key: BasisKey) -> bool:
        return not _needs_relevance_test(context, key.input) or context.relevance.is_curve_relevant(key.input)

    return list(compress(keys, map_parallel(is_relevant, keys, context.table.n_rows)))


def _needs_relevance_test(context: CoderContext, name: str) -> bool:
    return context.screen.prunes_weak_features and not context.screen.get_monotone_direction(name)


def _compute_multiplicity_correction(context: CoderContext, feature: Feature) -> float:
    return compute_selection_correction() if _needs_relevance_test(context, *feature.inputs) else 1.0


def _fit_curve(context: CoderContext, key: BasisKey, batch: TrainingSetBatch) -> list[Feature]:
    masks = batch.get_masks(context)
    stats = FoldStats.from_context(context, key, masks).subtract_period_effect(context, key, masks)
    tables, _ = compute_smoothed_effects(stats, context.family)
    knot_key, columns = BasisKey("knots", key.input), get_source_columns(context, key)
    names = make_target_names(context, f"{key.input}_curve")
    return [
        Feature(name, columns, "curve", (Lookup(knot_key, table),), target, per_fit=True)
        for target, (name, table) in enumerate(zip(names, tables, strict=True))
    ]


CURVE = Coder(
    "curve",
    _list_bin_bases,
    _fit_curve,
    SUPERVISED_KINDS,
    signed=True,
    multiplicity_correction=_compute_multiplicity_correction,
    depends_on_sample_size=True,
    needs_rows=True,
    interpolates_bins=True,
    setting_names=("monotone",),
)
