"""Check the inputs of the new rows for corruption. A shift or a new level is no fault: retraining adapts to it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from crossframe.errors import format_value
from crossframe.gate.evaluation import EvaluationSample, VersionEvaluator
from crossframe.gate.promotion import MIN_COMPARISON_ROWS, SKILL_TOLERANCE
from crossframe.monitoring.batch_counts import count_batch
from crossframe.monitoring.drift import ColumnDrift, DriftCode, compare_columns
from crossframe.options import DriftLimits
from crossframe.serving.plan import Plan
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import read_inputs
from crossframe.utils.arrays import Floats, Ints, safe_divide, sum_by_group

_FAULTS = (
    DriftCode.TYPE_CHANGED,
    DriftCode.OUT_OF_RANGE,
    DriftCode.MORE_MISSING,
    DriftCode.PILED_UP,
    DriftCode.UNKNOWN_TOKENS,
)
_MIN_AFFECTED_FRACTION = 0.75
_MAX_SWAP_CANDIDATES = 16
_MIN_SWAP_GAIN = 0.05
_MAX_BUCKETS = 32
_MAX_ERROR_RATIO = 0.25


def find_invalid_inputs(table: FrameAdapter, drifts: Sequence[ColumnDrift], champion: VersionEvaluator) -> str | None:
    """Describe the faults among `drifts`, which compare the new rows `table` with the champion's plan."""
    drifts = [drift for drift in drifts if drift.column in table.labels]
    if swapped := _find_swapped_columns(champion.plan, table, drifts):
        return f"in the new rows, {' and '.join(map(format_value, swapped))} appear to be swapped"
    minor_columns = _list_minor_columns(champion)
    faults = [
        f"{format_value(drift.column)}: {drift.reasons[code]}"
        for drift in drifts
        for code in _FAULTS
        if code in drift.reasons and (drift.column not in minor_columns or _affects_most_rows(drift))
    ]
    return f"the new rows fail the drift checks ({'; '.join(faults[:3])})" if faults else None


def _list_minor_columns(champion: VersionEvaluator) -> set[str]:
    """List the columns that are weak alone, and that add a negligible part of the champion's skill."""
    importance = champion.rows.version.importance.set_index("source")
    is_weak = ~(importance["rsq"] > importance["rsq"].max() / 2)
    return set(importance.index[is_weak & (importance["adds"] < SKILL_TOLERANCE * champion.oof_skill.value)])


def _affects_most_rows(drift: ColumnDrift) -> bool:
    fractions = drift.distance, drift.statistics["missing"], drift.statistics["out_of_range"]
    return DriftCode.UNKNOWN_TOKENS in drift.reasons or bool(max(fractions) > _MIN_AFFECTED_FRACTION)


def _find_swapped_columns(plan: Plan, table: FrameAdapter, drifts: Sequence[ColumnDrift]) -> tuple[str, str] | None:
    """Return two columns that are both significantly closer to the other's training values."""
    min_gain = max(_MIN_SWAP_GAIN, 2 / np.sqrt(table.n_rows))
    candidates = sorted((drift for drift in drifts if drift.distance > min_gain), key=lambda drift: -drift.distance)
    column_by_input = {input_.name: input_.column for input_ in plan.inputs}
    for left, right in combinations(candidates[:_MAX_SWAP_CANDIDATES], 2):
        distances = {left.column: left.distance, right.column: right.distance}
        swapped = table.override_columns(dict(zip(distances, map(table.get_column, reversed(distances)), strict=True)))
        pair_plan = replace(
            plan, profiles=tuple(item for item in plan.profiles if column_by_input[item.input] in distances)
        )
        swapped_drifts = compare_columns(pair_plan, count_batch(pair_plan, swapped), DriftLimits())
        if all(drift.distance < distances[drift.column] - min_gain for drift in swapped_drifts):
            return left.column, right.column
    return None


def find_leaked_input(
    table: FrameAdapter, rows: EvaluationSample, champion: VersionEvaluator, checked_columns: Collection[str]
) -> str | None:
    """Describe an input that alone predicts the new `rows` far better than the champion predicted its own rows."""
    plan = champion.plan
    ranks, old_ranks = (stats.rankdata(sample.outcome, axis=1) for sample in (rows, champion.sample))
    is_mode = rows.outcome == np.median(rows.outcome, axis=1, keepdims=True)
    bucket_count = min(_MAX_BUCKETS, len(rows.weights) // (MIN_COMPARISON_ROWS // 2))
    if np.count_nonzero(~is_mode.all(axis=0)) < MIN_COMPARISON_ROWS // 2:
        return None
    # Each target is predicted by its own predictions.
    old_errors = [
        _compute_mean_squares(target[None], _bin_values(predictions, bucket_count))
        for target, predictions in zip(old_ranks, champion.oof_predictions, strict=True)
    ]
    old_error = float(safe_divide(*np.sum(old_errors, axis=0)))
    # An input that is constant within periods predicts their effects, which the champion could not.
    names = {profile.input for profile in plan.profiles if profile.intraclass_correlation < 0.5}
    inputs = [
        replace(input_, coded=False)
        for input_ in plan.used_inputs
        if input_.name in names and input_.type != "date" and input_.column in checked_columns
    ]
    columns = read_inputs(table, inputs)
    for input_ in inputs:
        if input_.type == "text":
            buckets = columns.levels[input_.name].codes
        else:
            buckets = _bin_values(columns.numbers[input_.name], bucket_count)
        if len(pd.unique(buckets)) > bucket_count + 1:
            continue
        error = float(safe_divide(*_compute_mean_squares(ranks, buckets)))
        if error < _MAX_ERROR_RATIO * old_error:
            return (
                f"possible leakage: in the new rows, the column {format_value(input_.column)} alone has an R² of "
                f"{1 - error:.2f} on the outcome's ranks, where {champion.rows.version} had {1 - old_error:.2f}"
            )
    return None


def _bin_values(values: Floats, bucket_count: int) -> Ints:
    """Return quantile bins that never split a tie, with one more for missing values."""
    ranks = stats.rankdata(values, nan_policy="omit")
    bins: Ints = np.nan_to_num((ranks - 1) * bucket_count // len(values), nan=bucket_count).astype(np.intp)
    return bins


def _compute_mean_squares(ranks: Floats, buckets: Ints) -> tuple[float, float]:
    """Return the mean squares of `ranks` [target, row] within `buckets`, and in total."""
    counts = np.bincount(buckets)
    centered = ranks - ranks.mean(axis=1, keepdims=True)
    total = (centered**2).sum()
    within = total - safe_divide(sum_by_group(centered, buckets, len(counts)) ** 2, counts).sum()
    return float(within / (len(buckets) - np.count_nonzero(counts))), float(total / (len(buckets) - 1))
