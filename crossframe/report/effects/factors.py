"""The factors whose effects are reported: each input's levels, ranges or tokens, and the pairs, formulas and places."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from crossframe.coders.registry import get_coder
from crossframe.plan.backends.arrays import sum_terms
from crossframe.plan.bases import AnyBasisKey, BasisKey, BinBasis, GridKey, PairKey, TokenBasis
from crossframe.plan.features import Feature, Lookup
from crossframe.plan.spec import PlanSpec, collect_basis_keys
from crossframe.plan.tokens import UNSEGMENTED_SCRIPT_PATTERN
from crossframe.report.effects.labels import BucketLabels, make_basis_labels, make_range_labels, make_token_labels
from crossframe.report.effects.places import PlaceGrid
from crossframe.stats.sufficient import Sums, Totals
from crossframe.training.binning import build_binned_bases
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Floats, Ints, sum_by_group

_MAX_TOKENS = 2_000
_MIN_ROWS_PER_LEVEL = 3


@dataclass(frozen=True)
class Factor:
    """An assignment of rows to buckets, with the `sums` by bucket and the `totals` over all rows.

    `source` is the source column, or None if there are several. `row_codes` has the bucket of each row of the
    in-memory sample. For tokens, a row has many buckets: `row_codes` then has its document index, and
    `incidence_matrix`, with shape [document, bucket], is 1 where a document contains a token.
    """

    name: str
    source: str | None
    kind: Literal["levels", "ranges", "tokens", "places"]
    sums: Sums
    totals: Totals
    row_codes: Ints
    make_labels: Callable[[Ints], BucketLabels]
    key: AnyBasisKey | None = None
    incidence_matrix: csr_array | None = None

    @property
    def bucket_count(self) -> int:
        return len(self.sums.weight[0])

    def sum_by_bucket(self, values: Floats, rows: Ints | slice) -> Floats:
        """Sum `values` by bucket. It has shape [statistic, row], for `rows`."""
        if self.incidence_matrix is None:
            return sum_by_group(values, self.row_codes[rows], self.bucket_count)
        return np.asarray(
            sum_by_group(values, self.row_codes[rows], self.incidence_matrix.shape[0]) @ self.incidence_matrix
        )


def build_factors(context: FitContext, plan: PlanSpec) -> list[Factor]:
    """Return the input factors, then the pair and formula factors. A column's first factor is its primary one."""
    token_keys = {key.input: key for key in collect_basis_keys(plan.features) if key.kind in ("tokens", "tags")}
    factors = [factor for name in context.inputs for factor in _iter_input_factors(context, name, token_keys.get(name))]
    multi_source = [feature for feature in plan.features if get_coder(feature.coder).source_scope == "several"]
    return factors + [factor for feature in multi_source for factor in _iter_combination_factors(context, feature)]


def _iter_input_factors(context: FitContext, name: str, token_key: BasisKey | None) -> Iterator[Factor]:
    screen, column = context.screen, context.inputs[name].column
    has_levels = name in screen.level_inputs and not (token_key and token_key.kind == "tags")
    # A date's own effect is reported even if only its calendar parts are output.
    is_date = context.inputs[name].part == "elapsed" and not screen.is_constant(name)
    has_ranges = (name in screen.number_inputs or is_date) and context.table.n_rows > 0
    if has_levels and token_key:
        has_levels = bool(screen.get_level_counts(name).mean() >= _MIN_ROWS_PER_LEVEL)
    if has_levels and has_ranges:
        has_levels = (
            context.inputs[name].type == "number"
            and not screen.get_monotone_direction(name)
            and context.relevance.is_nominal(name)
        )
    if has_levels or has_ranges:
        factor_name = column if context.inputs[name].is_primary else name
        yield _build_basis_factor(context, factor_name, column, BasisKey("levels" if has_levels else "bins", name))
    if token_key:
        yield _build_token_factor(context, f"{name}_text" if has_levels else name, token_key)


def _build_basis_factor(context: FitContext, name: str, source: str | None, key: AnyBasisKey) -> Factor:
    kind: Literal["ranges", "levels"] = "ranges" if key.kind == "bins" else "levels"
    sums = context.sums.get_sums(key).sum_all_folds()
    make_labels = partial(make_basis_labels, context, key)
    return Factor(
        name, source, kind, sums, context.sums.get_totals(key), context.index.get_buckets(key), make_labels, key
    )


def _build_token_factor(context: FitContext, name: str, key: BasisKey) -> Factor:
    """Build the factor of whole words and tags, and of n-grams in scripts that are written without spaces."""
    basis = context.get_basis(key)
    assert isinstance(basis, TokenBasis)
    token_indices = [
        index
        for index, token in enumerate(basis.tokens)
        if token[0] == token[-1] == " " or UNSEGMENTED_SCRIPT_PATTERN.search(token)
    ][:_MAX_TOKENS]
    document_pieces, piece_tokens = context.index.get_design_matrix(key).factors
    incidence_matrix = csr_array((document_pieces @ piece_tokens[:, token_indices] > 0).astype(np.float64))
    row_codes = context.index.get_buckets(key)
    document_sums = context.row_stats.sum_by_bucket(row_codes, incidence_matrix.shape[0])
    sums = document_sums.replace_data((document_sums.data[:, 0] @ incidence_matrix)[:, None])
    make_labels = partial(make_token_labels, [basis.tokens[index] for index in token_indices])
    source = context.inputs[key.input].column
    return Factor(name, source, "tokens", sums, context.row_totals, row_codes, make_labels, None, incidence_matrix)


def _get_full_name(context: FitContext, feature: Feature) -> str:
    get_full_name = get_coder(feature.coder).get_full_name
    return (get_full_name(context, feature) if get_full_name else None) or feature.name


def _iter_combination_factors(context: FitContext, feature: Feature) -> Iterator[Factor]:
    match feature.terms:
        case (Lookup(PairKey() as key),) if not feature.target:  # All targets share the pair, so yield it once.
            yield _build_basis_factor(context, " x ".join(key.inputs), None, key)
        case (Lookup(GridKey() as grid_key),) if not feature.target:
            coordinates = [context.table.columns.numbers[name] for name in grid_key.inputs]
            grid = PlaceGrid.from_points(*coordinates)
            row_codes = grid.find_buckets(*coordinates)
            sums = context.row_stats.sum_by_bucket(row_codes, grid.size)
            name = ", ".join(grid_key.inputs)
            yield Factor(name, None, "places", sums, context.row_totals, row_codes, grid.make_labels)
        case _ if feature.target is None and feature.columns:
            values = sum_terms(feature, context.index, None)
            basis = build_binned_bases(feature.name, values)["bins"]
            assert isinstance(basis, BinBasis)
            row_codes = np.searchsorted(basis.edges, values)
            sums = context.row_stats.sum_by_bucket(row_codes, basis.size)
            make_labels = partial(make_range_labels, values, row_codes, None)
            name = _get_full_name(context, feature)
            yield Factor(name, None, "ranges", sums, context.row_totals, row_codes, make_labels)
