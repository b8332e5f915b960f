"""Run the searches that use the outcome: for pairs and formulas, and for the joint model's warm starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crossframe.coders.additive.joint_model import JointStart, fit_all_folds_start, fit_fold_starts
from crossframe.coders.additive.term_search import fit_baseline_main_effects
from crossframe.coders.base import CoderInput, InputSearch, JointModelReader
from crossframe.training.coder_context import CoderContext
from crossframe.utils.parallel import map_parallel, run_parallel_pair


@dataclass(frozen=True)
class SearchResults:
    """The inputs that each search found, by coder name, and the joint model's start if any coder reads that model."""

    inputs: dict[str, Sequence[CoderInput]]
    joint_start: JointStart | None


def run_searches(
    context: CoderContext, searches: Mapping[str, InputSearch[Any]], readers: Sequence[JointModelReader]
) -> SearchResults:
    """Fit the main effects once, and start both `searches` and the joint model of `readers` from them."""
    if not (searches or readers):
        return SearchResults({}, None)
    row_count, includes_weak_terms = context.table.n_rows, any(reader.includes_weak_terms for reader in readers)

    def search_all_folds() -> SearchResults:
        main_effects = fit_baseline_main_effects(context)
        baseline = main_effects.build_search_baseline()
        inputs, start = run_parallel_pair(
            lambda: map_parallel(lambda search: search.find_inputs(context, baseline), searches.values(), row_count),
            lambda: fit_all_folds_start(context, main_effects, includes_weak_terms) if readers else None,
            row_count,
        )
        return SearchResults(dict(zip(searches, inputs, strict=True)), start)

    results, fold_starts = run_parallel_pair(
        search_all_folds, lambda: fit_fold_starts(context) if readers else JointStart({}), row_count
    )
    return SearchResults(results.inputs, results.joint_start and results.joint_start.merge(fold_starts))
