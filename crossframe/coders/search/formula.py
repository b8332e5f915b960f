"""The formula coder: configured or discovered arithmetic on numbers and dates, and group-centered numbers.

The outcome affects only which formulas are discovered, not their values. Their p-values are corrected for multiple
testing.
"""

import numpy as np

from crossframe.coders.base import (
    Coder,
    FormulaSpec,
    GroupCentered,
    InputSearch,
    SearchBaseline,
    TrainingSetBatch,
    get_source_columns,
)
from crossframe.coders.search.formula_parser import format_expression_name, parse_formula
from crossframe.coders.search.formula_search import count_candidates, find_formulas, is_formula_search_enabled
from crossframe.coders.search.group_means import compute_group_means
from crossframe.coders.unsupervised import compute_fill_value
from crossframe.parsing.dates import SECONDS_PER_DAY
from crossframe.plan.backends.arrays import compute_expression_values
from crossframe.plan.bases import BasisKey
from crossframe.plan.expressions import (
    Expression,
    Leaf,
    Operation,
    Operator,
    evaluate_expression,
    get_expression_inputs,
)
from crossframe.plan.features import ExpressionTerm, Feature, Lookup, Number
from crossframe.stats.selection import compute_selection_correction
from crossframe.table.schema_inference import require_inputs
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import take_sorted_sample

_MAX_QUANTILE_ROWS = 100_000
_CLIP_TAIL_FRACTION = 0.005  # Unclipped, the outliers of a ratio would dominate a linear model.


def _list_configured_formulas(context: CoderContext) -> list[FormulaSpec]:
    formulas = []
    for name, text in context.settings.formulas.items():
        expression = parse_formula(name, text)
        require_inputs(context.spec, list(get_expression_inputs(expression)), f"The formula {name!r}", "numeric")
        formulas.append(FormulaSpec(name, _resolve_inputs(context, expression), is_discovered=False))
    return formulas


def _search_formulas(context: CoderContext, baseline: SearchBaseline) -> list[FormulaSpec | GroupCentered]:
    """Return the discovered formulas that do not duplicate a configured one."""
    discovered = [
        candidate
        if isinstance(candidate, GroupCentered)
        else FormulaSpec(
            _make_formula_name(context, candidate), _resolve_inputs(context, candidate), is_discovered=True
        )
        for candidate in find_formulas(context, baseline)
    ]
    configured_expressions = [formula.expression for formula in _list_configured_formulas(context)]
    return [
        formula
        for formula in discovered
        if isinstance(formula, GroupCentered) or formula.expression not in configured_expressions
    ]


def _make_formula_name(context: CoderContext, expression: Expression) -> str:
    def get_source_column(leaf: Leaf) -> Expression:
        return context.inputs[leaf].column if isinstance(leaf, str) else leaf

    def drop_unit_conversion(operator: Operator, left: Expression, right: Expression) -> Expression:
        return left if isinstance(right, float) else Operation(operator, left, right)

    return format_expression_name(evaluate_expression(expression, get_source_column, drop_unit_conversion))


def _get_full_formula_name(context: CoderContext, feature: Feature) -> str | None:
    """Return a discovered formula's name before truncation to the output name limit, or None for other features."""
    match feature.terms:
        case (Number(numeric_input), Lookup(BasisKey("levels", group_input))):
            return _make_group_centered_name(GroupCentered(numeric_input, group_input))
        case (ExpressionTerm(expression, low=float()),) if feature.name not in context.settings.formulas:
            return _make_formula_name(context, expression)
    return None


def _make_group_centered_name(formula: GroupCentered) -> str:
    return f"{formula.numeric_input}_vs_{formula.group_input}_mean"


def _resolve_inputs(context: CoderContext, expression: Expression) -> Expression:
    """Replace column names in `expression` by input names, and convert dates to days since 1970-01-01."""

    def resolve_leaf(leaf: Leaf) -> Expression:
        input_ = next(
            (candidate for candidate in context.spec.inputs if leaf in (candidate.name, candidate.column)), None
        )
        if input_ is None:
            return leaf
        return Operation("/", input_.name, float(SECONDS_PER_DAY)) if input_.part == "elapsed" else input_.name

    return evaluate_expression(expression, resolve_leaf, _make_operation)


def _make_operation(operator: Operator, left: Expression, right: Expression) -> Expression:
    return Operation(operator, left, right)


def _compute_multiplicity_correction(context: CoderContext, feature: Feature) -> float:
    return 1.0 if feature.name in context.settings.formulas else compute_selection_correction(count_candidates(context))


def _fit_formula(context: CoderContext, formula: FormulaSpec | GroupCentered, batch: TrainingSetBatch) -> list[Feature]:
    columns = get_source_columns(context, formula)
    if isinstance(formula, GroupCentered):
        value_term = Number(formula.numeric_input, compute_fill_value(context, formula.numeric_input))
        negative_mean_term = Lookup(
            BasisKey("levels", formula.group_input), -compute_group_means(context, formula, batch.get_masks(context))
        )
        return [
            Feature(
                _make_group_centered_name(formula), columns, "formula", (value_term, negative_mean_term), per_fit=True
            )
        ]
    values = compute_expression_values(formula.expression, context.table.columns)[context.row_stats.row_weight[0] > 0]
    sample = take_sorted_sample(values, _MAX_QUANTILE_ROWS)
    tail_fraction = max(context.settings.collar, _CLIP_TAIL_FRACTION if formula.is_discovered else 0.0)
    quantiles = [tail_fraction, 0.5, 1 - tail_fraction]
    low, fill_value, high = np.quantile(sample, quantiles).tolist() if len(sample) else (0.0, 0.0, 0.0)
    term = (
        ExpressionTerm(formula.expression, fill_value, low, high)
        if tail_fraction and low < high
        else ExpressionTerm(formula.expression, fill_value)
    )
    return [Feature(formula.name, columns, "formula", (term,))]


FORMULA: Coder[FormulaSpec | GroupCentered] = Coder(
    "formula",
    _list_configured_formulas,
    _fit_formula,
    source_scope="several",
    multiplicity_correction=_compute_multiplicity_correction,
    needs_rows=True,
    setting_names=("formulas", "max_formulas", "collar"),
    search=InputSearch(is_formula_search_enabled, _search_formulas),
    get_full_name=_get_full_formula_name,
)
