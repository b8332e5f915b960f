"""Search for arithmetic expressions that explain the residuals of the main-effects model.

Each candidate is split into quantile bins and scored by the chi-square statistic of the binned residuals. Forward
selection adds the candidates that pass a Bonferroni threshold, subtracts their bin means from the residuals, and
repeats.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd

from crossframe.coders.base import GroupCentered, SearchBaseline
from crossframe.coders.search.group_means import compute_group_means, has_within_group_variation
from crossframe.plan.bases import BasisKey
from crossframe.plan.expressions import OPERATORS, Expression, Operation, evaluate_expression, get_expression_inputs
from crossframe.stats.selection import compute_chi_square_z, compute_critical_z
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import (
    Floats,
    Ints,
    make_chunk_slices,
    make_stride_slice,
    safe_divide,
    sum_by_group,
    sum_by_groupings,
)

Candidate = Expression | GroupCentered

_BIN_COUNT = 16
_MAX_QUANTILE_ROWS = 512
_MIN_ROWS = 100
_MIN_BINS = 6
_MAX_SEARCH_VALUES = 10_000_000
_MAX_NUMERIC_INPUTS = 40
_MAX_OPERANDS = 5
_MAX_GROUP_CENTERED_INPUTS = 6
_SHORTLIST_SIZE = 30
_MIN_IMPROVEMENT_RATIO = 1.1
_BEAM_WIDTH = 4
_MAX_FORMULAS_PER_ITERATION = 6
_MAX_CORRELATION = 0.95


def count_candidates(context: CoderContext) -> int:
    """Return an upper bound on the number of initial candidates."""
    return len(OPERATORS) * math.comb(min(len(context.inputs), _MAX_NUMERIC_INPUTS), 2) + _MAX_GROUP_CENTERED_INPUTS**2


def is_formula_search_enabled(context: CoderContext) -> bool:
    if not (context.settings.max_formulas and len(context.table.outcome)):
        return False
    has_operands = bool(_list_continuous_inputs(context)) or len(_list_date_inputs(context)) > 1
    return has_operands and context.table.n_rows >= _MIN_ROWS and len(context.inputs) > 1


def find_formulas(context: CoderContext, baseline: SearchBaseline) -> list[Candidate]:
    """Return at most `max_formulas` significant candidates, in order of selection."""
    dates = _list_date_inputs(context)[:_MAX_GROUP_CENTERED_INPUTS]
    return _FormulaSearch(context.get_search_subsample(), baseline, _list_continuous_inputs(context), dates).run()


def _list_continuous_inputs(context: CoderContext) -> list[str]:
    return [name for name in context.screen.number_inputs if _is_continuous_input(context, name)]


def _list_date_inputs(context: CoderContext) -> list[str]:
    dates = [name for name in context.summary.numbers if context.inputs[name].part == "elapsed"]
    return [name for name in dates if not context.screen.get_monotone_direction(name)]


def _is_continuous_input(context: CoderContext, name: str) -> bool:
    is_number = context.inputs[name].type == "number" and not context.screen.has_new_values(name)
    return (
        is_number and context.screen.is_encodable(name) and context.get_basis(BasisKey("bins", name)).size > _MIN_BINS
    )


@dataclass(frozen=True)
class _BinnedCandidate:
    candidate: Candidate
    bins: Ints


def _select_uncorrelated(
    ranked: list[_BinnedCandidate], previous: list[_BinnedCandidate], count: int
) -> list[_BinnedCandidate]:
    """Return the first `count` of `ranked` whose bins are not highly correlated with `previous` or with each other."""
    selected: list[_BinnedCandidate] = []
    for binned in ranked:
        if len(selected) < count and all(
            abs(np.corrcoef(binned.bins, other.bins)[0, 1]) < _MAX_CORRELATION for other in previous + selected
        ):
            selected.append(binned)
    return selected


class _FormulaSearch:
    """The state of one forward selection. `run` updates its copy of the baseline residuals."""

    def __init__(
        self, context: CoderContext, baseline: SearchBaseline, continuous_inputs: list[str], date_inputs: list[str]
    ) -> None:
        self._context = context
        self._rows = baseline.rows
        self._date_inputs = date_inputs
        self._residuals = baseline.residuals.copy()
        self._variances = baseline.variances
        max_inputs = min(int(math.sqrt(_MAX_SEARCH_VALUES / 2 / max(len(self._rows), 1))) + 1, _MAX_NUMERIC_INPUTS)
        ranked_inputs = [key.input for key in baseline.ranked_bases if key.input in continuous_inputs]
        self._numeric_inputs = ranked_inputs[:max_inputs]
        level_keys = [
            key for key in baseline.ranked_bases if key.kind == "levels" and context.inputs[key.input].type == "text"
        ]
        self._group_inputs = [key.input for key in level_keys[:_MAX_GROUP_CENTERED_INPUTS]]
        self._columns = {
            name: context.table.columns.numbers[name][self._rows] for name in self._numeric_inputs + date_inputs
        }
        self._groups = None if context.groups is None else pd.factorize(context.groups[self._rows])[0]
        self._z_threshold = compute_critical_z(count_candidates(context))

    def run(self) -> list[Candidate]:
        max_formulas = self._context.settings.max_formulas
        selected: list[_BinnedCandidate] = []
        shortlist = self._select_top_candidates(list(self._iter_initial_candidates()), _SHORTLIST_SIZE)
        shortlist = [
            binned for binned in self._select_significant(shortlist) if self._is_valid_candidate(binned.candidate)
        ]
        while len(selected) < max_formulas and (significant := self._select_significant(shortlist)):
            ranked = self._select_significant(self._run_beam_search(significant[:_BEAM_WIDTH]))
            additions = _select_uncorrelated(ranked, selected, _MAX_FORMULAS_PER_ITERATION)
            if not additions:
                break
            selected += additions
            for binned in additions:
                residual_sums = sum_by_group(self._residuals, binned.bins, _BIN_COUNT + 1)
                variance_sums = sum_by_group(self._variances, binned.bins, _BIN_COUNT + 1)
                self._residuals -= safe_divide(residual_sums, variance_sums)[:, binned.bins] * self._variances
        return [binned.candidate for binned in selected[:max_formulas]]

    def _is_valid_candidate(self, candidate: Candidate) -> bool:
        return not isinstance(candidate, GroupCentered) or has_within_group_variation(
            self._context, candidate, self._rows
        )

    def _select_significant(self, candidates: list[_BinnedCandidate]) -> list[_BinnedCandidate]:
        """Return the `candidates` whose robust z-score exceeds the threshold, in descending order of z-score."""
        z_scores = [self._compute_robust_z_score(binned.bins) for binned in candidates]
        return [
            candidates[index]
            for index in np.argsort(np.negative(z_scores), kind="stable")
            if z_scores[index] > self._z_threshold
        ]

    def _iter_initial_candidates(self) -> Iterator[Candidate]:
        """Yield the two-operand expressions, the date differences and the group-centered candidates."""
        # Use column order rather than rank, so that formula names are stable across retraining.
        ordered_inputs = [name for name in self._context.inputs if name in self._numeric_inputs]
        for (left, right), operator in product(combinations(ordered_inputs, 2), OPERATORS):
            # Divide by the input that has fewer zeros.
            should_swap = operator == "/" and self._count_zeros(right) > self._count_zeros(left)
            yield Operation(operator, right, left) if should_swap else Operation(operator, left, right)
        for pair in combinations(self._date_inputs, 2):
            later, earlier = sorted(pair, key=lambda name: -self._context.summary.numbers[name].high)
            yield Operation("-", later, earlier)
        yield from (
            GroupCentered(*pair)
            for pair in product(self._numeric_inputs[:_MAX_GROUP_CENTERED_INPUTS], self._group_inputs)
        )

    def _run_beam_search(self, beam: list[_BinnedCandidate]) -> list[_BinnedCandidate]:
        """Extend `beam` by one operand at a time while the z-score improves. Return the members of every beam."""
        visited = list(beam)
        while beam:
            extensions = [extension for binned in beam for extension in self._extend_candidate(binned)]
            beam = self._select_significant(extensions)[:_BEAM_WIDTH]
            visited += beam
        return visited

    def _extend_candidate(self, binned: _BinnedCandidate) -> list[_BinnedCandidate]:
        """Return up to two one-operand extensions that raise the z-score by the factor `_MIN_IMPROVEMENT_RATIO`."""
        if isinstance(expression := binned.candidate, GroupCentered):
            return []
        used_inputs = get_expression_inputs(expression)
        unused_inputs = [name for name in self._numeric_inputs if name not in used_inputs]
        if len(used_inputs) == _MAX_OPERANDS or used_inputs[0] in self._date_inputs:
            return []
        extensions = self._select_top_candidates(
            [Operation(operator, expression, name) for operator, name in product(OPERATORS, unused_inputs)], 2
        )
        min_z_score = _MIN_IMPROVEMENT_RATIO * self._compute_robust_z_score(binned.bins)
        return [extension for extension in extensions if self._compute_robust_z_score(extension.bins) > min_z_score]

    def _count_zeros(self, name: str) -> int:
        return len(self._rows) - int(np.count_nonzero(self._columns[name]))

    def _evaluate_candidate(self, candidate: Candidate) -> Floats:
        if isinstance(candidate, GroupCentered):
            group_means = compute_group_means(self._context, candidate, self._context.folds.train_fold_mask)
            buckets = self._context.index.get_buckets(BasisKey("levels", candidate.group_input))[self._rows]
            row_means = group_means[self._context.folds.fold[self._rows], buckets]
            centered: Floats = self._columns[candidate.numeric_input] - row_means
            return centered
        with np.errstate(all="ignore"):
            return evaluate_expression(
                candidate,
                lambda name: self._columns[str(name)],
                lambda operator, left, right: OPERATORS[operator](left, right),
            )

    def _compute_bins(self, candidates: Sequence[Candidate]) -> Ints:
        """Return quantile bin indices as [candidate, row]. Non-finite values get the index `_BIN_COUNT`."""
        values = np.array([self._evaluate_candidate(candidate) for candidate in candidates])
        is_missing = ~np.isfinite(values)
        row_slice = make_stride_slice(len(self._rows), _MAX_QUANTILE_ROWS)
        sample = np.sort(np.where(is_missing[:, row_slice], np.nan, values[:, row_slice]))
        finite_counts = np.count_nonzero(~np.isnan(sample), axis=1, keepdims=True)
        bins = np.zeros(values.shape, np.uint8)
        for edge in np.take_along_axis(sample, np.arange(1, _BIN_COUNT) * finite_counts // _BIN_COUNT, axis=1).T:
            bins += (values > edge[:, None]).view(np.uint8)
        bins[is_missing] = _BIN_COUNT
        return bins

    def _select_top_candidates(self, candidates: Sequence[Candidate], count: int) -> list[_BinnedCandidate]:
        """Return the `count` best `candidates` by a fast z-score that assumes independent rows."""
        statistics = np.asfortranarray(np.vstack([self._residuals, self._estimate_row_variances()]))
        binned_candidates: list[_BinnedCandidate] = []
        z_scores: list[float] = []
        for chunk in make_chunk_slices(len(candidates), len(self._rows)):
            bins = self._compute_bins(candidates[chunk])
            binned_candidates += map(_BinnedCandidate, candidates[chunk], bins, strict=True)
            z_scores += _compute_chi_square_z_score(
                *np.split(sum_by_groupings(statistics, bins, _BIN_COUNT + 1), 2)
            ).tolist()
        return [binned_candidates[index] for index in np.argsort(np.negative(z_scores), kind="stable")[:count]]

    def _estimate_row_variances(self) -> Floats:
        """Return the mean of the squared residuals and the model variances, as [target, row].

        Squared residuals alone overstate the significance of a bin without rare events. Model variances alone overstate
        that of a bin with an outlier.
        """
        variances: Floats = (self._residuals**2 + self._variances) / 2
        return variances

    def _compute_robust_z_score(self, bins: Ints) -> float:
        """Return the chi-square z-score of `bins`, with cluster-robust variances if rows are grouped."""
        sums = sum_by_group(self._residuals, bins, _BIN_COUNT + 1)
        variances = sum_by_group(self._estimate_row_variances(), bins, _BIN_COUNT + 1)
        if self._groups is not None:
            cluster_sums = sum_by_group(
                self._residuals,
                self._groups * (_BIN_COUNT + 1) + bins,
                (int(self._groups.max()) + 1) * (_BIN_COUNT + 1),
            )
            variances = np.maximum(variances, (cluster_sums.reshape(len(sums), -1, _BIN_COUNT + 1) ** 2).sum(axis=1))
        return float(_compute_chi_square_z_score(sums, variances))


def _compute_chi_square_z_score(sums: Floats, variances: Floats) -> Floats:
    """Return the z-score of the bins [target, ..., bin], excluding the bin of missing values."""
    return compute_chi_square_z(sums[..., :_BIN_COUNT], variances[..., :_BIN_COUNT])
