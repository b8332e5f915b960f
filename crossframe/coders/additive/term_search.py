"""Select an additive model's terms: the strongest main effects, their substring terms, and candidate pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from math import comb

import numpy as np

from crossframe.coders.additive.model import AdditiveModel
from crossframe.coders.base import SearchBaseline
from crossframe.plan.bases import BasisKey, PairKey
from crossframe.stats.selection import compute_chi_square_z, compute_critical_z
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import (
    Bools,
    make_chunk_slices,
    make_stride_slice,
    safe_divide,
    sum_by_groupings,
)

MAX_MAIN_EFFECTS = 64
_UNBLOCKED_TERM_COUNT = 16
_MAX_SCREENED_INPUTS = 20
MAX_SCREENED_PAIRS = comb(_MAX_SCREENED_INPUTS, 2)
_MAX_SCREENED_BUCKETS = 2_000
_MAX_SCREENED_ROWS = 20_000
_MAX_EFFECTS_PER_ROW = 10

BasisKeyPair = tuple[BasisKey, BasisKey]


@dataclass(frozen=True)
class MainEffects:
    """A `model` fitted with the main effects `terms`, and the candidate `pairs` to add to it.

    `ranked_bases` has the basis that each input uses in a pair, strongest first. Selection uses only the model's
    training rows, so it cannot leak the outcome of a held-out row.
    """

    model: AdditiveModel
    terms: list[BasisKey]
    ranked_bases: list[BasisKey]
    pairs: list[PairKey]

    def build_search_baseline(self) -> SearchBaseline:
        """Return a snapshot for the searches, which further fitting of `model` does not change."""
        row_slice = _make_screening_slice(self.model)
        residuals = self.model.residual[:, row_slice]
        curvature = self.model.curvature[:, row_slice]
        dispersion = safe_divide((residuals**2).sum(axis=1, keepdims=True), curvature.sum(axis=1, keepdims=True))
        return SearchBaseline(
            tuple(self.ranked_bases),
            tuple(self.pairs),
            self.model.rows[row_slice],
            residuals.copy(),
            curvature * dispersion,
        )


def list_encodable_bases(context: CoderContext, training_set: Bools) -> list[BasisKey]:
    return [
        key for key in context.screen.list_main_effect_bases() if context.screen.is_encodable(key.input, training_set)
    ]


def rank_main_effects(model: AdditiveModel, keys: Sequence[BasisKey]) -> dict[BasisKey, float]:
    """Return the `MAX_MAIN_EFFECTS` strongest `keys` with their marginal likelihood ratios, in descending order."""
    likelihood_ratios = model.compute_likelihood_ratios(keys)
    return dict(sorted(likelihood_ratios.items(), key=lambda item: -item[1])[:MAX_MAIN_EFFECTS])


def fit_baseline_main_effects(context: CoderContext) -> MainEffects:
    """Fit on all folds of the search subsample. The searches and the plan's joint model start from the result."""
    mask = context.folds.training_sets.masks[-1]
    return fit_main_effects(context.get_search_subsample(), mask, list_encodable_bases(context, mask))


def fit_main_effects(context: CoderContext, mask: Bools, keys: Sequence[BasisKey]) -> MainEffects:
    """Fit the strongest of `keys` on the folds in `mask` with two backfitting sweeps, and select candidate pairs."""
    model = AdditiveModel(context, mask)
    marginal_ratios = rank_main_effects(model, keys)
    substring_keys = [
        BasisKey("words", key.input)
        for key in marginal_ratios
        if key.kind == "levels" and context.has_common_substrings(key.input)
    ]
    model.backfit_terms([*marginal_ratios, *substring_keys], unblocked_count=_UNBLOCKED_TERM_COUNT)
    model.backfit_terms([*marginal_ratios, *substring_keys])

    def compute_strength(key: BasisKey) -> float:
        """Multiply the marginal and partial likelihood ratios, so that a redundant input ranks lower."""
        input_terms = [key, BasisKey("words", key.input)] if key.kind == "levels" else [key]
        partial_ratio = sum(model.effects[term].likelihood_ratio for term in input_terms if term in model.effects)
        return marginal_ratios[key] * max(partial_ratio, 1)

    pair_bases: dict[str, BasisKey] = {}
    for key in sorted(marginal_ratios, key=compute_strength, reverse=True):
        if not context.screen.get_monotone_direction(key.input):  # A pair could violate the monotone constraint.
            pair_bases.setdefault(key.input, BasisKey("coarse", key.input) if key.kind == "bins" else key)
    ranked_bases = list(pair_bases.values())
    return MainEffects(model, [*marginal_ratios], ranked_bases, _find_pairs(model, ranked_bases))


def _find_pairs(model: AdditiveModel, ranked_bases: list[BasisKey]) -> list[PairKey]:
    """Return at most `max_pairs` candidates: up to half from a chi-square screen, and the remainder by input rank."""
    context = model.context
    max_pairs = context.settings.max_pairs
    ranked_pairs = [(stronger, weaker) for rank, weaker in enumerate(ranked_bases) for stronger in ranked_bases[:rank]]
    # Inputs with weak main effects can still interact, so screen the lower-ranked pairs that have small tables.
    lower_ranked_pairs = ranked_pairs[max_pairs:MAX_SCREENED_PAIRS] if max_pairs else []
    sizes = {key: context.get_basis(key).size for key in ranked_bases[:_MAX_SCREENED_INPUTS]}
    max_buckets = min(_MAX_SCREENED_BUCKETS, len(model.rows) / 2)  # A single-row bucket is uninformative.
    screened_pairs = [pair for pair in lower_ranked_pairs if sizes[pair[0]] * sizes[pair[1]] <= max_buckets]
    screened_pairs.sort(key=lambda pair: sizes[pair[0]] * sizes[pair[1]])  # Puts similar sizes in the same chunk.
    z_scores = _compute_pair_z_scores(model, screened_pairs)
    critical_z = compute_critical_z(MAX_SCREENED_PAIRS)
    significant_pairs = sorted((-z, pair) for z, pair in zip(z_scores, screened_pairs, strict=True) if z > critical_z)
    selected_pairs = islice([pair for _, pair in significant_pairs[: (max_pairs + 1) // 2]] + ranked_pairs, max_pairs)
    input_order = {name: index for index, name in enumerate(context.inputs)}
    pairs = [PairKey(*sorted(pair, key=lambda key: input_order[key.input])) for pair in selected_pairs]
    return [key for key in pairs if is_within_size_limit(context, key)]


def is_within_size_limit(context: CoderContext, key: PairKey) -> bool:
    """Return whether `key` has at most `_MAX_EFFECTS_PER_ROW` effects per row. Only many targets can exceed that."""
    max_buckets_per_row = _MAX_EFFECTS_PER_ROW / len(context.table.outcome)
    return max_buckets_per_row >= 1 or context.get_basis(key).size - 1 <= max_buckets_per_row * context.table.n_rows


def _make_screening_slice(model: AdditiveModel) -> slice:
    return make_stride_slice(len(model.rows), int(_MAX_SCREENED_ROWS / np.sqrt(len(model.residual))))


def _compute_pair_z_scores(model: AdditiveModel, pairs: list[BasisKeyPair]) -> list[float]:
    """Return the chi-square z-score of the residuals in each pair's buckets."""
    index = model.context.index
    row_slice = _make_screening_slice(model)
    residuals = model.residual[:, row_slice]
    sizes = {key: index.get_basis(key).size for key in {*chain(*pairs)}}
    buckets = {key: index.get_buckets(key).take(model.rows[row_slice]).astype(np.int16) for key in sizes}
    statistics = np.asfortranarray(np.vstack([residuals, residuals**2]))
    z_scores: list[float] = []
    for chunk in make_chunk_slices(len(pairs), residuals.shape[1] // 2 + 1):
        pair_buckets = np.array([buckets[left] * sizes[right] + buckets[right] for left, right in pairs[chunk]])
        sums, variances = np.split(sum_by_groupings(statistics, pair_buckets, int(pair_buckets.max()) + 1), 2)
        z_scores += compute_chi_square_z(sums, variances).tolist()
    return z_scores
