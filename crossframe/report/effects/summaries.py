"""The summaries table, which is stored with each version beside its effects. Its `kind` says what a row covers.

- `overall`: all rows.
- `cells`: the values of the input `name` from `position` to `position + 1`, in units of 10 ** `exponent`, or for a date
  of that many days. The cells of any two designs nest, unlike their quantile bins, so designs can be compared.
- `levels`, `bins`: the bucket at `position` in that basis of an input, for the rating table.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from crossframe.parsing.dates import SECONDS_PER_DAY
from crossframe.plan.spec import PlanSpec, collect_basis_keys
from crossframe.report.effects.estimates import Estimate
from crossframe.report.effects.factors import Factor
from crossframe.report.effects.observed import ObservedMeans, ObservedOutcome
from crossframe.stats.sufficient import Sums
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, safe_divide, take_sorted_sample

_MAX_CELLS = 300
_MAX_SAMPLED_VALUES = 20_000

Block = dict[str, Any]


def iter_summary_blocks(
    context: FitContext, plan: PlanSpec, observed: ObservedOutcome, marginal: Iterable[tuple[Factor, Estimate]]
) -> Iterator[Block]:
    """Yield the columns of each block of rows. Arrays broadcast to [target, bucket]."""
    totals = context.summary.totals.sums.sum_all_folds()
    yield {"name": "", "kind": "overall"} | build_observed_columns(context, observed.summarize_all(), totals)
    for factor, estimate in marginal:
        if factor.kind == "ranges" and factor.source and factor.key:
            cells = _summarize_cells(context, observed, factor.key.inputs[0], estimate.design_effect)
            yield {"name": factor.name, "kind": "cells"} | cells
    for key in collect_basis_keys(feature for feature in plan.features if feature.coder == "adjusted"):
        if key.kind in ("levels", "bins"):
            sums = context.sums.get_sums(key).sum_all_folds()
            means = observed.summarize_codes(context.index.get_buckets(key), context.get_basis(key).size, 1.0)
            block = {"name": key.inputs[0], "kind": key.kind, "position": np.arange(len(means.rows))}
            yield block | build_observed_columns(context, means, sums)


def build_observed_columns(context: FitContext, means: ObservedMeans, sums: Sums) -> Block:
    """Combine the `means` of the rows in memory with the `sums` of all rows, which differ for partitioned data."""
    rows, weight = sums.counts[0], sums.weight[0]
    mean = safe_divide(sums.outcome[:, 0], weight) + np.array(context.spec.outcome_offsets)[:, None]
    is_survival = context.spec.outcome.kind == "survival"
    if is_survival:  # `sums` have no time at risk.
        weight = means.weight * safe_divide(rows, means.rows)
    return {
        "rows": rows,
        "weight": weight * context.spec.weight_unit,
        "mean": mean,
        "observed": means.mean if is_survival else mean,
        "observed_error": np.where(means.rows, means.standard_error * np.sqrt(safe_divide(means.rows, rows)), np.nan),
    }


def _summarize_cells(
    context: FitContext, observed: ObservedOutcome, input_name: str, design_effect: Floats | float
) -> Block:
    numbers = context.table.columns.numbers[input_name]
    if context.inputs[input_name].part == "elapsed":
        numbers = numbers / SECONDS_PER_DAY
    exponent = _choose_exponent(take_sorted_sample(numbers, _MAX_SAMPLED_VALUES))
    codes, positions = pd.factorize(_find_cells(numbers, exponent), use_na_sentinel=False)
    means = observed.summarize_codes(codes, len(positions), design_effect)
    return {
        "position": positions,
        "exponent": exponent,
        "rows": means.rows,
        "weight": means.weight,
        "observed": means.mean,
        "observed_error": means.standard_error,
    }


def _choose_exponent(sorted_sample: Floats) -> int:
    """Return the exponent of the narrowest cells of which at most `_MAX_CELLS` have values."""
    distinct_values = np.unique(sorted_sample)
    if len(distinct_values) < 2:
        return 0
    exponent = max(int(np.floor(np.log10(np.median(np.diff(distinct_values))))), -100)
    while len(np.unique(_find_cells(distinct_values, exponent))) > _MAX_CELLS:
        exponent += 1
    return exponent


def _find_cells(numbers: Floats, exponent: int) -> Floats:
    return np.floor(numbers * 10.0**-exponent + 1e-9)  # In binary, 0.29 * 100 is just under 29.
