"""Warnings, while preparing rows, about levels that the plan does not know."""

import numpy as np

from crossframe.errors import format_value
from crossframe.monitoring.sampling_error import DRIFT_ALPHA, HEAVY_TAIL_FACTOR, SamplingError
from crossframe.parsing import near_duplicate_levels
from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey, LevelBasis
from crossframe.plan.spec import PlanSpec
from crossframe.utils.data_warnings import DataWarning, WarningCode

_MAX_UNSEEN_RATE_INCREASE = 0.1


def build_unseen_warnings(plan: PlanSpec, index: BucketIndex) -> list[DataWarning]:
    """Return warnings for columns with far more unseen levels than expected, or with near-duplicates of levels."""
    columns = {input_.name: input_.column for input_ in plan.used_inputs if input_.type == "text"}
    warnings = []
    for profile in plan.profiles:
        key, n_rows = BasisKey("levels", profile.input), index.n_rows
        if profile.input not in columns or not index.has_cached_buckets(key):
            continue
        basis, levels, name = plan.axes[key], index.columns.levels[profile.input], columns[profile.input]
        assert isinstance(basis, LevelBasis)
        if not len(codes := levels.codes[index.get_buckets(key) == basis.size - 1]):
            continue
        level_counts = np.bincount(codes, minlength=len(levels.dictionary)).astype(np.float64)
        level_counts *= np.asarray(levels.dictionary.is_valid())
        unseen_count = level_counts.sum()
        limit = _MAX_UNSEEN_RATE_INCREASE + HEAVY_TAIL_FACTOR * profile.new_level_rate
        unseen_codes = np.flatnonzero(level_counts)
        sampling_error = SamplingError.from_profile(profile, DRIFT_ALPHA)
        exceeds_limit = unseen_count > (profile.unseen + limit) * n_rows and not profile.is_nonstationary
        if (
            exceeds_limit
            and sampling_error.compute_excess_change(
                unseen_count, n_rows, profile.unseen, plan.training_rows, clustered=True
            )
            > limit
        ):
            warnings.append(
                DataWarning(
                    WarningCode.UNSEEN_LEVELS,
                    f"Column {format_value(name)} has a level that the plan does not know "
                    f"in {unseen_count:,.0f} of {n_rows:,} rows, "
                    f"such as {format_value(levels.dictionary[unseen_codes[0]].as_py())}, where training predicts "
                    f"{profile.unseen:.0%}. Check how the levels are spelt, or train again.",
                    name,
                )
            )
        elif basis.size <= near_duplicate_levels.MAX_NEAR_DUPLICATE_LEVELS:
            warnings += near_duplicate_levels.check_unseen_near_duplicates(
                name, levels.dictionary.take(unseen_codes), level_counts[unseen_codes], basis.levels
            )
    return warnings
