"""Data quality checks that compare the challenger's rows (`new`) with the champion's (`old`)."""

import math
from functools import partial

import numpy as np
import pandas as pd

from crossframe.errors import format_list
from crossframe.gate.new_outcomes import check_new_outcomes
from crossframe.gate.row_matching import RowMatching, compute_duplicate_rate, draw_coordinated_samples
from crossframe.gate.training_rows import RowSample, TrainingRows
from crossframe.registry.decision import GateDecision
from crossframe.registry.state import ReasonCode
from crossframe.utils.arrays import Hashes

_MAX_REMOVED_FRACTION = 0.05
_MAX_OUTCOME_CHANGE_RATIO = 0.1


def run_data_quality_checks(old: TrainingRows, new: TrainingRows, matching: RowMatching) -> GateDecision | None:
    """Return a decision to hold the challenger for the first check that fails, or None if all pass."""
    if reason := _check_modified_outcomes(old, matching):
        return GateDecision("held", reason, code=ReasonCode.OUTCOMES_MODIFIED)
    if reason := _check_added_duplicates(old, new, matching):
        return GateDecision("held", reason, code=ReasonCode.ROWS_DUPLICATED)
    if reason := _check_removed_rows(old, new, matching):
        return GateDecision("held", reason, code=ReasonCode.ROWS_REMOVED)
    if reason := check_new_outcomes(matching.old, matching.new.take(matching.added)):
        return GateDecision("held", reason, code=ReasonCode.OUTCOME_SHIFT)
    return None


def _check_modified_outcomes(old: TrainingRows, matching: RowMatching) -> str | None:
    """Compare the change in matched rows' outcomes with that of a random permutation, so a few corrections pass."""
    if not len(matching.old_indices):
        return None
    before, after = matching.old.take(matching.old_indices), matching.new.take(matching.new_indices)
    is_modified = before.outcome_hashes != after.outcome_hashes
    random_change: float
    if before.has_numeric_outcome:
        change = np.abs(after.outcome_values - before.outcome_values).mean()
        permuted = np.roll(np.random.default_rng(0).permutation(before.outcome_values), 1)
        random_change = np.abs(before.outcome_values - permuted).mean()
        index = is_modified.argmax()
        example = f", such as {before.outcome_values[index]:.6g} to {after.outcome_values[index]:.6g}"
    else:
        change = is_modified.mean()
        random_change = 1 - (pd.Series(before.outcome_hashes).value_counts(normalize=True) ** 2).sum()
        example = ""
    if is_modified.sum() > 2 and change > _MAX_OUTCOME_CHANGE_RATIO * random_change:
        reason = f"outcomes were rewritten in {is_modified.mean():.0%} of the rows shared with {old.version}{example}"
        is_recent = np.mean(before.time[is_modified] > np.median(before.time)) > 0.5
        return f"{reason}; if labels arrive late, set label_delay" if is_recent else reason
    return None


def _check_added_duplicates(old: TrainingRows, new: TrainingRows, matching: RowMatching) -> str | None:
    """Count duplicates with and then without load metadata, since a repeated load may get new timestamps or IDs."""
    column_sets = [matching.columns]
    if not matching.is_key:
        column_sets.append(_list_content_columns(old, new, matching))
    for columns in filter(None, dict.fromkeys(column_sets)):
        hash_rows = partial(RowSample.hash_rows, columns=columns, with_outcome=not matching.is_key)
        before, after = matching.old, matching.new
        if len(after) < new.n_rows:  # Sample on these columns, so that duplicates are sampled together.
            before, after = draw_coordinated_samples(old, new, hash_rows)
        if fraction := _estimate_excess_duplicate_fraction(hash_rows(before), hash_rows(after), matching.added.mean()):
            relation = f"have the same {format_list(columns)} as" if matching.is_key else "are duplicates of"
            return (
                f"rows were loaded more than once: {fraction:.0%} of them {relation} others, "
                f"in excess of the duplicates in {old.version}"
            )
    return None


def _list_content_columns(old: TrainingRows, new: TrainingRows, matching: RowMatching) -> tuple[str, ...]:
    """Return the matched columns that a repeated load would leave unchanged.

    These exclude the IDs and load metadata of either version, and the champion's constant or unused unique columns.
    """
    required_columns = old.version.plan.required
    roles = [old.version.roles, new.version.roles]
    # A column that differs between duplicates remains an input if it is predictive, so only the split records it.
    if (split := new.version.split) is not None:
        roles.append(split.roles)

    def is_content(name: str) -> bool:
        hashes = matching.old.value_hashes[name]
        if any(role_by_column.get(name) in ("id", "metadata") for role_by_column in roles):
            return False
        is_row_id = name not in required_columns and compute_duplicate_rate(hashes.astype(np.uint64)) < 0.01
        return not (is_row_id or (hashes == hashes[:1]).all())

    return tuple(filter(is_content, matching.columns))


def _estimate_excess_duplicate_fraction(old: Hashes, new: Hashes, added_fraction: float) -> float:
    """Return the fraction of `new` that are additional duplicates, or 0 if chance collisions explain them."""
    old_counts, new_counts = (pd.Series(hashes).value_counts().to_numpy() for hashes in (old, new))
    # A common divisor of all counts reveals a repeated table, even if its rows have few distinct values.
    if len(new_counts) >= 10 and (repeat_count := np.gcd.reduce(new_counts)) > np.gcd.reduce(old_counts):
        return float(1 - 1 / repeat_count)
    added_duplicates = (len(new) - len(new_counts)) - (len(old) - len(old_counts))
    added_count = added_fraction * len(new)
    expected_count = added_count * (1 - (1 - compute_duplicate_rate(old)) ** max(len(new) / max(len(old), 1), 1))
    tolerance = max(10, min(added_count / 4, 0.02 * len(new))) + 3 * math.sqrt(expected_count)
    return added_duplicates / len(new) if added_duplicates > expected_count + tolerance else 0.0


def _check_removed_rows(old: TrainingRows, new: TrainingRows, matching: RowMatching) -> str | None:
    """Allow a rolling window, which drops its oldest rows and adds about as many, but no other large removal."""
    removed, added_count = matching.removed, matching.added.sum()
    if 2 * new.n_rows < old.n_rows and removed.any() and old.max_time is None:
        return f"rows were lost: it has {new.n_rows:,}, where {old.version} had {old.n_rows:,}"

    old_split, new_split = old.version.split, new.version.split
    time_column = old_split.time if old_split else None
    if time_column and new_split and time_column == new_split.time and time_column not in matching.changed_columns:
        old_times, new_times = matching.old.time, matching.new.time
        start, end = np.fmin.reduce(new_times, initial=np.inf), np.fmax.reduce(old_times, initial=-np.inf)
        expired_count = np.sum(removed & (old_times <= start))
        # An updated row counts as both removed and added, but does not change the row count of the shared period.
        shortfall = np.sum(old_times > start) - np.sum((new_times > start) & (new_times <= end))
        interior_count = int(min(removed.sum() - expired_count, shortfall))
    else:  # With no time column, the oldest rows are a run at either end of the table.
        expired_count = max(np.cumprod(removed).sum(), np.cumprod(removed[::-1]).sum())
        interior_count = 0

    allowed_count = added_count * (3 if expired_count > 0.9 * removed.sum() else 1.5)
    tolerance = _MAX_REMOVED_FRACTION * len(matching.old)
    if not matching.is_identifiable or max(removed.sum() - allowed_count, interior_count) <= tolerance:
        return None
    if interior_count > tolerance:
        detail = "not only the oldest"
    else:
        detail = f"and only {added_count * old.n_rows // len(removed):,} are new"
    return f"rows were lost: {removed.mean():.0%} of the {old.n_rows:,} rows of {old.version} are missing, {detail}"
