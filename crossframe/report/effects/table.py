"""The effects and the summaries in long format, which are stored with each version and are the source of the report."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from crossframe.plan.spec import PlanSpec
from crossframe.report.effects.adjusted import estimate_adjusted_effects
from crossframe.report.effects.estimates import Estimate, estimate_marginal_effects
from crossframe.report.effects.factors import Factor, build_factors
from crossframe.report.effects.observed import ObservedOutcome
from crossframe.report.effects.summaries import Block, build_observed_columns, iter_summary_blocks
from crossframe.report.importance import DropColumnImportance
from crossframe.table.frame_adapter import make_string_array
from crossframe.training.context import FitContext
from crossframe.utils.parallel import limit_blas_threads, map_parallel

_MAX_ROWS_PER_COLUMN = 200_000  # Per source column, summed over targets.
_MAX_COMBINATIONS = 1_000
_TEXT_COLUMNS = ("name", "source", "kind", "outcome_class", "level")
_OBSERVED_COLUMNS = ("rows", "weight", "mean", "observed", "observed_error")
_EFFECT_COLUMNS = (
    *_TEXT_COLUMNS,
    *("low", "high", "center", "south", "north", "west", "east"),
    *_OBSERVED_COLUMNS,
    *("effect", "standard_error", "robust_effect", "lower", "upper"),
    *("adjusted_effect", "adjusted_standard_error", "adjusted_lower", "adjusted_upper"),
)
_SUMMARY_COLUMNS = ("name", "kind", "outcome_class", "position", "exponent", *_OBSERVED_COLUMNS)


def build_effect_tables(
    context: FitContext, plan: PlanSpec, importance: Mapping[str, DropColumnImportance]
) -> dict[str, pd.DataFrame]:
    """Return the tables `effects` and `summaries`.

    The first has a row per factor, target and non-empty bucket. Large factors keep their most frequent buckets.
    """
    effect_blocks, summary_blocks = [], []
    if len(context.table.outcome):
        factors, observed = build_factors(context, plan), ObservedOutcome(context)
        originals = {column: entry["duplicate_of"] for column, entry in importance.items() if "duplicate_of" in entry}
        with limit_blas_threads():
            marginal = map_parallel(partial(estimate_marginal_effects, context), factors, context.summary.n_rows)
            adjusted = estimate_adjusted_effects(context, factors, originals) if factors else []
        effect_blocks = [
            _build_factor_block(context, observed, *arguments)
            for arguments in zip(factors, marginal, adjusted, strict=True)
        ]
        summary_blocks = list(iter_summary_blocks(context, plan, observed, zip(factors, marginal, strict=True)))
    targets = context.spec.outcome.targets
    return {
        "effects": _concat_blocks(effect_blocks, _EFFECT_COLUMNS, targets),
        "summaries": _concat_blocks(summary_blocks, _SUMMARY_COLUMNS, targets),
    }


def _concat_blocks(blocks: Iterable[Block], names: tuple[str, ...], targets: tuple[str | None, ...]) -> pd.DataFrame:
    """A block's values broadcast to [target, bucket], and a column that it lacks is null."""
    parts: dict[str, list[Any]] = {name: [[]] for name in names}
    for block in blocks:
        block = block | {"outcome_class": [[target] for target in targets]}
        for name in names:
            values = np.array(block.get(name), object) if name in _TEXT_COLUMNS else block.get(name, np.nan)
            parts[name].append(np.broadcast_to(values, (len(targets), len(block["rows"]))).ravel())
    columns = {name: np.concatenate(values) for name, values in parts.items()}
    table = pd.DataFrame(
        {
            name: make_string_array(values.tolist()) if name in _TEXT_COLUMNS else values
            for name, values in columns.items()
        }
    )
    return table.astype({"rows": np.int64})


def _build_factor_block(
    context: FitContext, observed: ObservedOutcome, factor: Factor, marginal: Estimate, adjusted: Estimate
) -> Block:
    row_counts, targets = factor.sums.counts[0], context.spec.outcome.targets
    max_buckets = _MAX_ROWS_PER_COLUMN // len(targets) if factor.source else _MAX_COMBINATIONS
    buckets = np.sort(np.argsort(-row_counts, kind="stable")[: min(max_buckets, np.count_nonzero(row_counts))])
    means = observed.summarize(factor.sum_by_bucket, marginal.design_effect)
    by_bucket = build_observed_columns(context, means, factor.sums) | {
        "effect": marginal.effect,
        "standard_error": marginal.interval.compute_standard_error(marginal.effect),
        "robust_effect": marginal.interval.mean,
        "lower": marginal.interval.lower,
        "upper": marginal.interval.upper,
        "adjusted_effect": adjusted.interval.mean,
        "adjusted_standard_error": adjusted.interval.compute_standard_error(adjusted.interval.mean),
        "adjusted_lower": adjusted.interval.lower,
        "adjusted_upper": adjusted.interval.upper,
    }
    labels = factor.make_labels(buckets)
    is_date = factor.key is not None and factor.source and context.inputs[factor.key.inputs[0]].part == "elapsed"
    return (
        {"name": factor.name, "source": factor.source, "kind": "dates" if is_date else factor.kind}
        | {"level": labels.texts, **labels.bounds}
        | {name: values[..., buckets] for name, values in by_bucket.items()}
    )
