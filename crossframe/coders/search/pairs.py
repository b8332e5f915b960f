"""The pair coder: impact codes for the interactions that improve on their columns' main effects.

Pairs are selected using the outcome of all folds. Their values are cross-fitted like other codes, and their p-values
are corrected for multiple testing.
"""

from math import comb

import numpy as np
import pandas as pd
from scipy import special

from crossframe.coders.additive.term_search import MAX_SCREENED_PAIRS, is_within_size_limit
from crossframe.coders.base import SUPERVISED_KINDS, Coder, InputSearch, SearchBaseline, TrainingSetBatch
from crossframe.coders.level.effects import LINK_IMPACT
from crossframe.errors import CrossframeError, format_value
from crossframe.plan.bases import AnyBasisKey, BasisKey, PairKey
from crossframe.plan.features import Feature
from crossframe.plan.spec import collect_basis_keys
from crossframe.stats.families import Family
from crossframe.stats.regression import fit_least_squares, sum_over_chunks
from crossframe.stats.selection import compute_critical_z
from crossframe.stats.significance import compute_cluster_variance
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Floats, Ints, compute_flat_index, make_stride_slice, safe_divide
from crossframe.utils.parallel import MemoCache, map_parallel

_MAX_ROWS = 200_000
_CRITICAL_Z = compute_critical_z(2 * MAX_SCREENED_PAIRS)  # The test is two-sided.
_MAX_INTERACTION_ORDER = 6
_BEAM_WIDTH = 3
_MAX_EXTENSION_INPUTS = 7


def _list_configured_pairs(context: CoderContext) -> list[PairKey]:
    def get_basis_key(name: str) -> BasisKey:
        name = next(input_.name for input_ in context.spec.inputs if name in (input_.name, input_.column))
        if name not in context.screen.level_inputs + context.screen.number_inputs:
            reason = (
                context.screen.unusable_reasons.get(name)
                or context.split_choice.uncoded.get(name)
                or "it is constant or an ID"
            )
            raise CrossframeError(
                f"pairs names {format_value(name)}, which cannot be coded ({reason}). Remove that pair."
            )
        return BasisKey("levels" if name in context.screen.level_inputs else "coarse", name)

    return list(
        dict.fromkeys(PairKey(get_basis_key(left), get_basis_key(right)) for left, right in context.settings.pairs)
    )


def _compute_multiplicity_correction(context: CoderContext, feature: Feature) -> float:
    """Return the number of possible interactions divided by the null selection probability, or 1 if configured."""
    if (pair := collect_basis_keys([feature])[-1]) in _list_configured_pairs(context):
        return 1.0
    input_count = len({key.input for key in context.screen.list_main_effect_bases()})
    # Out-of-fold codes count each pair of rows twice, which doubles the null variance of the z-score.
    null_selection_probability = float(2 * special.ndtr(-_CRITICAL_Z / np.sqrt(2)))
    return comb(input_count, len(pair.inputs)) / null_selection_probability


def _is_search_enabled(context: CoderContext) -> bool:
    return bool(context.settings.max_pairs) and len(context.screen.list_main_effect_bases()) > 1


def _search_pairs(context: CoderContext, baseline: SearchBaseline) -> list[PairKey]:
    """Return at most `max_pairs` significant interactions, excluding the configured pairs."""
    configured_pairs = _list_configured_pairs(context)
    sample = context.get_search_subsample()
    candidates = [
        key for key in baseline.candidate_pairs if not any({*key.inputs} == {*pair.inputs} for pair in configured_pairs)
    ]
    evaluator = _PairEvaluator(sample)
    additions = evaluator.select_significant_pairs(candidates, [])
    if additions and sample is not context:
        # Interactions exist, and those with many buckets may be detectable only on all rows.
        evaluator = _PairEvaluator(context)
        additions = evaluator.select_significant_pairs(candidates, [])
    selected = [key for key in candidates if key in additions]
    # Beam search for higher-order interactions, adding one input at a time.
    while (
        additions and len(additions[0].inputs) < _MAX_INTERACTION_ORDER and len(selected) < context.settings.max_pairs
    ):
        extensions = {
            frozenset([*key.inputs, basis_key.input]): PairKey(key, basis_key)
            for key in reversed(additions[:_BEAM_WIDTH])
            for basis_key in baseline.ranked_bases[:_MAX_EXTENSION_INPUTS]
            if basis_key.input not in key.inputs
        }
        candidates = [key for key in extensions.values() if is_within_size_limit(sample, key)]
        additions = evaluator.select_significant_pairs(candidates, selected)[:_BEAM_WIDTH]
        selected += additions
    return selected[: context.settings.max_pairs]


class _PairEvaluator:
    """Score tests of pairs, using out-of-fold impact codes on a strided subsample of the rows."""

    def __init__(self, context: CoderContext) -> None:
        weights = context.row_stats.weight[0]
        rows = np.flatnonzero(weights > 0)
        self._context = context
        self._rows = rows[make_stride_slice(len(rows), _MAX_ROWS // len(context.table.outcome))]
        self._fold = context.folds.fold[self._rows]
        self._groups = None if context.groups is None else pd.factorize(context.groups[self._rows])[0]
        weights = weights[self._rows]
        self._weights = weights * safe_divide(weights.sum(), (weights**2).sum())
        self._code_cache: MemoCache[AnyBasisKey, Floats] = MemoCache()

    def select_significant_pairs(self, pairs: list[PairKey], selected_pairs: list[PairKey]) -> list[PairKey]:
        """Return the `pairs` that improve a model of their main effects and `selected_pairs`, by descending z-score.

        The test is two-sided: a pair with a negative coefficient corrects double counting by its main effects.
        """
        if not pairs:
            return []
        context = self._context
        input_names = {name for key in pairs for name in key.inputs}
        main_effect_keys = [key for key in context.screen.list_main_effect_bases() if key.input in input_names]
        covariate_keys: list[AnyBasisKey] = [
            *main_effect_keys,
            *(BasisKey("coarse", key.input) for key in main_effect_keys if key.kind == "bins"),
            *selected_pairs,
        ]
        keys: list[AnyBasisKey] = [*covariate_keys, *pairs]
        codes = map_parallel(
            lambda key: self._code_cache.get_or_compute(key, self._compute_oof_codes), keys, context.table.n_rows
        )

        def compute_z_scores(target: int) -> Floats:
            y = context.table.outcome[target, self._rows]
            return _compute_score_test_z(
                [code[target] for code in codes], len(covariate_keys), y, self._weights, self._groups, context.family
            )

        z_scores = map_parallel(compute_z_scores, range(len(context.table.outcome)), context.table.n_rows)
        combined_z = np.sum(z_scores, axis=0) / np.sqrt(len(z_scores))
        if not context.family.shares_smoothing:  # Separate outcomes can have different interactions.
            combined_z = np.abs(z_scores).max(axis=0)
        return [
            pairs[index] for index in np.argsort(-combined_z, kind="stable") if abs(combined_z[index]) > _CRITICAL_Z
        ]

    def _compute_oof_codes(self, key: AnyBasisKey) -> Floats:
        """Return the standardized out-of-fold impact codes of `key`, as [target, row]."""
        context = self._context
        tables = LINK_IMPACT.compute_tables(context, key, context.folds.train_fold_mask)
        flat_indices = compute_flat_index(self._fold, context.index.get_buckets(key)[self._rows], tables.shape[1:])
        values = tables.reshape(len(tables), -1).take(flat_indices, axis=1)
        values -= values.mean(axis=1, keepdims=True)
        values *= safe_divide(1, np.sqrt(np.einsum("tr,tr->t", values, values) / len(flat_indices)))[:, None]
        return values


def _compute_score_test_z(
    codes: list[Floats], covariate_count: int, y: Floats, weights: Floats, groups: Ints | None, family: Family
) -> Floats:
    """Return a score test z for each of `codes[covariate_count:]`, with a sandwich variance clustered by `groups`.

    The null model is a GLM of `y` on an intercept and `codes[:covariate_count]`.
    """
    covariates, tested_codes = np.split(np.array([np.ones(len(y)), *codes]), [1 + covariate_count])
    y = y / family.compute_outcome_scale(np.asarray(np.average(y, weights=weights)))
    score, information = family.compute_score_and_information(
        y, family.apply_inverse_link(family.fit_regression(covariates, y, weights) @ covariates)
    )
    slopes = fit_least_squares(covariates, tested_codes, weights * information)
    score = score * weights

    def compute_chunk_sums(rows: slice) -> Floats:
        orthogonalized = tested_codes[:, rows] - slopes @ covariates[:, rows]
        squares = orthogonalized * orthogonalized
        return np.array([orthogonalized @ score[rows], squares @ score[rows] ** 2, squares.sum(axis=1)])

    score_sums, variances, squared_norms = sum_over_chunks(compute_chunk_sums, len(y))
    if groups is not None:
        row_scores = (tested_codes - slopes @ covariates) * score
        variances = np.maximum(variances, compute_cluster_variance(row_scores, groups, int(groups.max()) + 1))
    return safe_divide(score_sums * (squared_norms > 1e-6 * len(y)), np.sqrt(variances))


def _fit_pair(context: CoderContext, key: PairKey, batch: TrainingSetBatch) -> list[Feature]:
    return LINK_IMPACT.fit("pair", context, key, batch, f"{'_x_'.join(key.inputs)}_impact")


PAIR = Coder(
    "pair",
    _list_configured_pairs,
    _fit_pair,
    SUPERVISED_KINDS,
    source_scope="several",
    signed=True,
    multiplicity_correction=_compute_multiplicity_correction,
    needs_rows=True,
    setting_names=("pairs", "max_pairs", "rare_significance"),
    search=InputSearch(_is_search_enabled, _search_pairs),
)
