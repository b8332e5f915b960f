"""Detect inputs that alone determine the outcome, which usually means that they were recorded after it.

The statistic is an out-of-fold form of Chatterjee's rank correlation. Rows are sorted by the input, and adjacent rows
of different folds are paired. The *error ratio* is the pairs' total difference in outcome rank, divided by that of
random pairs. It is 0 if the outcome is a function of the input, and 1 if they are independent. It is about 1 - R² for
a class, and sqrt(1 - R²) for a number. It reads no feature, so it does not depend on the coders.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from crossframe.errors import format_value
from crossframe.plan.bases import BasisKey
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, Ints, make_stride_slice
from crossframe.utils.data_warnings import DataWarning, WarningCode

_MAX_ERROR_RATIO = 0.08
_MIN_BASELINE_ERROR = 10  # In ranges of the target. For a class, this is a number of discordant random pairs.
_SCREENING_ROWS = 1_000
MAX_TEST_ROWS = 100_000


@dataclass(frozen=True)
class _Targets:
    """Aspects of the outcome, as `values` [target, row] of the table's `row_indices`, and their `descriptions`."""

    descriptions: list[str]
    values: Floats
    row_indices: Ints


def find_revealing_inputs(context: FitContext) -> dict[str, str]:
    """Map each source column that reveals the outcome to a description of what it predicts.

    Columns that the user named in `variables`, or declared as inputs, are not tested. Nor are dropped columns.
    """
    spec = context.spec
    confirmed = {*spec.explicit_variables, *(name for name, role in spec.declared_roles.items() if role == "input")}
    names = [
        input_.name
        for input_ in spec.inputs
        if input_.is_primary and input_.column not in confirmed and input_.name not in context.screen.unusable_reasons
    ]
    keys = [BasisKey("bins", name) for name in names if name in context.table.columns.numbers]
    keys += [BasisKey("levels", name) for name in names if name in context.table.columns.levels]
    descriptions: dict[str, str] = {}
    for targets in _iter_targets(context):
        for key, description in _iter_revealed_targets(context, targets, keys):
            descriptions.setdefault(context.inputs[key.input].column, description)
    return dict(sorted(descriptions.items()))


def make_revealing_input_warning(column: str, description: str) -> DataWarning:
    return DataWarning(
        WarningCode.INPUT_REVEALS_OUTCOME,
        f"Column {format_value(column)} reveals the outcome: it alone predicts {description} almost perfectly, so "
        "no column derived from it is recommended. Name it in exclude, or in variables if it is known before the "
        "outcome.",
        column,
    )


def _iter_targets(context: FitContext) -> Iterator[_Targets]:
    table, outcome = context.table, context.spec.outcome
    if outcome.kind == "none" or not table.n_rows:
        return
    row_indices = np.arange(*make_stride_slice(table.n_rows, MAX_TEST_ROWS).indices(table.n_rows))
    if table.outcome_weights is not None:
        row_indices = row_indices[table.outcome_weights[row_indices] > 0]
    values, name = table.outcome.take(row_indices, axis=1), format_value(outcome.name)
    if table.durations is not None:
        is_event = values[0] > 0
        yield _Targets([name], is_event[None].astype(np.float64), row_indices)
        # A censored duration is often a function of the entry date, so only the times of events are tested.
        event_indices = row_indices[is_event]
        yield _Targets([format_value(outcome.duration)], table.durations[None, event_indices], event_indices)
    elif outcome.kind in ("count", "amount"):
        by_description = {name: values[0]}
        if table.exposure is not None:
            totals = (values[0] * table.exposure[row_indices]).astype(np.float32)  # Rounding restores the ties.
            by_description = {name: totals, f"{name} per {format_value(outcome.exposure)}": values[0]}
        by_description[f"whether {name} is zero"] = values[0] > 0
        yield _Targets(list(by_description), np.array(list(by_description.values()), np.float64), row_indices)
    elif outcome.kind == "multiclass":
        yield _Targets([f"whether {name} is {format_value(label)}" for label in outcome.targets], values, row_indices)
    else:
        yield _Targets([format_value(column) for column in outcome.names or [outcome.name]], values, row_indices)


def _iter_revealed_targets(
    context: FitContext, targets: _Targets, keys: Sequence[BasisKey]
) -> Iterator[tuple[BasisKey, str]]:
    """Screen `keys` on a small sample with a looser limit, and test those that pass on all rows of `targets`."""
    row_count = len(targets.row_indices)
    if row_count <= _MIN_BASELINE_ERROR:
        return
    target_indices = np.arange(len(targets.values))
    if row_count > 2 * _SCREENING_ROWS:
        sample = _PairSample(context, targets, target_indices, _draw_screening_sample(targets.values))
        is_suspect = {key: sample.compute_error_ratios(key) < 4 * _MAX_ERROR_RATIO for key in keys}
        keys = [key for key in keys if is_suspect[key].any()]
        if not keys:
            return
        target_indices = np.flatnonzero(np.any(list(is_suspect.values()), axis=0))
    sample = _PairSample(context, targets, target_indices, np.arange(row_count))
    for key in keys:
        if (error_ratios := sample.compute_error_ratios(key)).min() < _MAX_ERROR_RATIO:
            yield key, targets.descriptions[target_indices[error_ratios.argmin()]]


def _draw_screening_sample(values: Floats) -> Ints:
    """Return the indices of evenly spaced rows, and of rows that differ from a target's median, as rare classes do."""
    row_slice = make_stride_slice(values.shape[1], _SCREENING_ROWS)
    samples = [np.arange(*row_slice.indices(values.shape[1]))]
    for target_values in values:
        indices = np.flatnonzero(target_values != np.median(target_values[row_slice]))
        samples.append(indices[make_stride_slice(len(indices), 4 * _MIN_BASELINE_ERROR)])
    return np.unique(np.concatenate(samples))


class _PairSample:
    """The rows at `sample_indices` of `targets`, shuffled so that the file's order cannot break an input's ties."""

    def __init__(self, context: FitContext, targets: _Targets, target_indices: Ints, sample_indices: Ints) -> None:
        rng = np.random.default_rng(0)
        sample_indices = rng.permutation(sample_indices)
        self._context, self._row_indices = context, targets.row_indices[sample_indices]
        self._fold = context.folds.fold[self._row_indices]
        self._ranks = np.array([_compute_unit_ranks(targets.values[index, sample_indices]) for index in target_indices])
        self._permutation = rng.permutation(len(sample_indices))
        # The mean error of pairing rows by time. An input that only follows a trend does no better than this.
        self._time_error = np.ones(len(target_indices))
        if context.table.times is not None:
            times = context.table.times[self._row_indices]
            if len(known_times := times[~np.isnan(times)]):
                order = np.argsort(np.where(np.isnan(times), rng.choice(known_times, len(times)), times))
                self._time_error = self._sum_errors(order[:-1], order[1:]) / (len(order) - 1)

    def compute_error_ratios(self, key: BasisKey) -> Floats:
        """Return each target's error ratio, which is infinite if the target varies in too few of the paired rows."""
        left, right = self._pair_by_level(key.input) if key.kind == "levels" else self._pair_by_value(key.input)
        random_error = self._sum_errors(left, right[self._permutation[self._permutation < len(right)]])
        baseline_error = np.maximum(np.minimum(random_error, self._time_error * len(left)), _MIN_BASELINE_ERROR)
        # Even a copy of the target traverses its range once, for an error of 1.
        error_ratios = (self._sum_errors(left, right) - 1) / baseline_error
        return np.where(random_error < _MIN_BASELINE_ERROR, np.inf, error_ratios)

    def _pair_by_value(self, name: str) -> tuple[Ints, Ints]:
        values = self._context.table.columns.numbers[name][self._row_indices]
        # Missing values sort last. The time column reveals the outcome only by being missing.
        order = np.argsort(np.isnan(values) if self._context.screen.is_time(name) else np.fmin(values, np.inf))
        fold = self._fold[order]
        indices = np.flatnonzero(fold[:-1] != fold[1:])
        return order[indices], order[indices + 1]

    def _pair_by_level(self, name: str) -> tuple[Ints, Ints]:
        """Pair rows within each level. Levels that occur in one fold only are unseen out of fold, and are pooled."""
        codes = self._context.table.columns.levels[name].codes[self._row_indices].astype(np.intp)
        last_fold = np.zeros(codes.max() + 1, self._fold.dtype)
        last_fold[codes] = self._fold
        is_shared = np.zeros(len(last_fold), bool)
        is_shared[codes[last_fold[codes] != self._fold]] = True
        codes = np.where(is_shared[codes], codes, -1)
        order = np.argsort(codes * len(codes) + np.arange(len(codes)))  # A stable sort, but faster.
        fold, codes = self._fold[order], codes[order]
        indices = np.flatnonzero((fold[:-1] != fold[1:]) & (codes[:-1] == codes[1:]))
        return order[indices], order[indices + 1]

    def _sum_errors(self, left: Ints, right: Ints) -> Floats:
        errors: Floats = np.abs(self._ranks.take(left, axis=1) - self._ranks.take(right, axis=1)).sum(axis=1)
        return errors


def _compute_unit_ranks(values: Floats) -> Floats:
    """Return the mid-ranks of `values`, scaled to the range [0, 1]."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - counts / 2
    unit_ranks: Floats = (ranks - ranks[0]) / max(ranks[-1] - ranks[0], 1)
    return unit_ranks[inverse]
