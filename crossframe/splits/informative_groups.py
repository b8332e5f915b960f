"""Detect informative cluster size: inputs whose rows per level depend on the outcome, as with customer churn.

Target-encoding such an input leaks future information, since the row count alone predicts the outcome. The order
of a level's rows is taken from the time column or from a counter, never from the file.
"""

from functools import reduce
from itertools import compress

import numpy as np

from crossframe.parsing.levels import Levels
from crossframe.table.encoded import EncodedTable
from crossframe.table.schema_inference import TableSpec
from crossframe.utils.arrays import Bools, Floats, Ints, safe_divide, winsorize_values
from crossframe.utils.parallel import map_parallel

_SAMPLE_ROWS = 15_000
_MIN_LEVELS = 20
_MAX_GROUP_ROWS = 2_000
_Z_THRESHOLD = 5.0
_MIN_VARIANCE_FRACTION = 0.01  # Of the outcome's variance.
_MIN_EFFECT_SIZE = 0.35  # In standard deviations of a step.
_TIME_BIN_COUNT = 32
_MAX_RANK = 50
_MAX_TARGETS = 5


def find_informative_groups(table: EncodedTable, spec: TableSpec, row_mask: Bools | None) -> list[str]:
    """Return the informative inputs, by descending level count. `row_mask` lets the caller exclude duplicates."""
    sizes = {name: len(levels.dictionary) for name, levels in table.columns.levels.items()}
    min_levels = max(_MIN_LEVELS, table.n_rows / _MAX_GROUP_ROWS)
    names = [
        input_.name
        for input_ in spec.inputs
        if input_.type != "date"
        and input_.column not in spec.declared_roles
        and min_levels <= sizes.get(input_.name, 0) < table.n_rows
    ]
    # A row number is no counter: it only records the order of the file.
    counters = [
        table.columns.numbers[input_.name]
        for input_ in spec.inputs
        if input_.type == "number" and 2 < sizes.get(input_.name, 0) <= table.n_rows / 2
    ]
    is_informative = map_parallel(
        lambda name: _has_informative_group_size(table, table.columns.levels[name], counters, row_mask),
        names,
        table.n_rows,
    )
    return sorted(compress(names, is_informative), key=lambda name: -sizes[name])


def _has_informative_group_size(
    table: EncodedTable, levels: Levels, counters: list[Floats], row_mask: Bools | None
) -> bool:
    rows, level = _sample_groups(table, levels, row_mask)
    starts = np.flatnonzero(np.diff(level, prepend=-1))
    if len(starts) < _MIN_LEVELS:
        return False
    sizes = np.diff(starts, append=len(rows))
    times = table.times if table.times is not None else _find_counter(counters, rows, starts, sizes)
    controls: list[Ints] = []
    is_uncensored = np.zeros(len(sizes), bool)
    if times is not None:
        # A random tie-break keeps the order of the file from ordering rows of equal time.
        rows = rows[np.lexsort((np.random.default_rng(0).random(len(rows)), times[rows], level))]
        row_times = times[rows]
        sorted_times, last_rows = np.sort(row_times), starts + sizes - 1
        time_bin = np.searchsorted(sorted_times, row_times) * _TIME_BIN_COUNT // len(rows)
        controls = [time_bin, np.minimum(np.arange(len(rows)) - np.repeat(starts, sizes), _MAX_RANK)]
        # Sequences that reach the end of the table are censored, and may share the last period's effect.
        is_uncensored = (sizes < sizes.max()) & (row_times[last_rows] < sorted_times[len(rows) * 9 // 10])

    def has_dependence(y: Floats, groupings: list[Ints]) -> bool:
        residuals = reduce(_subtract_group_means, groupings, y)
        return _has_negative_intraclass_correlation(residuals, starts, sizes) or _has_last_row_effect(
            residuals, starts, sizes, is_uncensored
        )

    # Control for time, rank within the level and low-cardinality inputs, which are possible confounders.
    low_cardinality_inputs = [
        other_levels
        for other_levels in table.columns.levels.values()
        if len(other_levels.dictionary) <= _MAX_RANK and other_levels is not levels
    ]
    outcome = table.outcome[:, rows]
    return any(
        has_dependence(y, controls)
        and has_dependence(y, [*(other_levels.codes[rows] for other_levels in low_cardinality_inputs), *controls])
        for y in map(winsorize_values, outcome[np.argsort(-outcome.sum(axis=1))[:_MAX_TARGETS]])
    )


def _find_counter(counters: list[Floats], rows: Ints, starts: Ints, sizes: Ints) -> Floats | None:
    """Return the integer input that best numbers each level's rows consecutively, if it does so for most levels."""

    def compute_consecutive_fraction(counter: Floats) -> float:
        values = counter[rows]
        values = values - np.repeat(np.minimum.reduceat(values, starts), sizes)
        has_span = np.maximum.reduceat(values, starts) == sizes - 1
        return float(np.mean(has_span & (np.add.reduceat(values, starts) == sizes * (sizes - 1) // 2)))

    fractions = list(map(compute_consecutive_fraction, counters))
    return counters[int(np.argmax(fractions))] if max(fractions, default=0) > 0.5 else None


def _subtract_group_means(y: Floats, group: Ints) -> Floats:
    return y - safe_divide(np.bincount(group, y), np.bincount(group))[group]


def _sample_groups(table: EncodedTable, levels: Levels, row_mask: Bools | None) -> tuple[Ints, Ints]:
    """Return row indices and codes for a sample of repeated levels, sorted by level."""
    stride = max(1, min(table.n_rows // _SAMPLE_ROWS, len(levels.dictionary) // (2 * _MIN_LEVELS)))
    low_bits = 2 ** (stride.bit_length() - 1) - 1
    is_sampled = levels.codes & low_bits == low_bits
    rows = np.flatnonzero(is_sampled if row_mask is None else is_sampled & row_mask)
    level = levels.codes[rows]
    sizes = np.bincount(level, minlength=len(levels.dictionary))
    if levels.dictionary.null_count:
        sizes[np.asarray(levels.dictionary.is_null())] = 0
    rows = rows[((sizes > 1) & (sizes <= _MAX_GROUP_ROWS))[level]]
    keys = np.sort(levels.codes[rows].astype(np.int64) << 32 | np.arange(len(rows)))
    return rows[keys & 0xFFFF_FFFF], keys >> 32


def _has_negative_intraclass_correlation(y: Floats, starts: Ints, sizes: Ints) -> bool:
    """Whether `y` is negatively correlated within levels, regardless of row order.

    A shared level effect never causes negative correlation. Levels are centred among those of equal size, because size
    may be correlated with the level effect.
    """
    size = np.repeat(sizes, sizes)
    n_rows = np.bincount(size).astype(np.float64)
    residuals = _subtract_group_means(y, size)
    squares = residuals**2
    variance = safe_divide(np.bincount(size, squares), n_rows - 1)[sizes]
    pair_counts, is_comparable = sizes * (sizes - 1), n_rows[sizes] > sizes
    products = np.add.reduceat(residuals, starts) ** 2 - np.add.reduceat(squares, starts)
    # Correct the negative bias from centring.
    excess_products = (products + pair_counts * variance / n_rows[sizes]) / sizes
    standard_error = np.sqrt((2 * pair_counts * (variance / sizes) ** 2)[is_comparable].sum())
    return bool(excess_products[is_comparable].sum() < -_Z_THRESHOLD * standard_error < 0)


def _has_last_row_effect(y: Floats, starts: Ints, sizes: Ints, is_uncensored: Bools) -> bool:
    """Whether the last difference of `y` in uncensored levels differs significantly from the other differences."""
    if is_uncensored.sum() < _MIN_LEVELS:
        return False
    last_steps, other_steps = _compute_differences(y, starts, sizes)
    last_steps, variance = last_steps[is_uncensored], np.concatenate([last_steps, other_steps]).var()
    mean_difference = abs(last_steps.mean() - (other_steps.mean() if len(other_steps) else 0))
    standard_error = np.sqrt(
        max(variance, last_steps.var()) / len(last_steps) + (variance / len(other_steps) if len(other_steps) else 0)
    )
    is_large = (
        mean_difference**2 > _MIN_EFFECT_SIZE**2 * variance
        and len(last_steps) * mean_difference**2 > _MIN_VARIANCE_FRACTION * len(y) * y.var()
    )
    return bool(mean_difference > _Z_THRESHOLD * standard_error and is_large)


def _compute_differences(y: Floats, starts: Ints, sizes: Ints) -> tuple[Floats, Floats]:
    """Return the first differences of `y` within levels: each level's last one, and all the others."""
    steps, last_indices = np.diff(y), starts + sizes - 2
    return steps[last_indices], np.delete(steps, np.concatenate([last_indices, starts[1:] - 1]))
