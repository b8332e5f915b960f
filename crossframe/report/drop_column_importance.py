"""Drop-column importance: the R² that a ridge regression on the cross-frame loses without a source column."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from crossframe.coders.registry import get_coder
from crossframe.plan.features import Feature
from crossframe.report.duplicate_columns import are_duplicate_columns
from crossframe.report.importance import DropColumnImportance
from crossframe.report.importance_model import ImportanceModel
from crossframe.training.context import FitContext
from crossframe.utils.arrays import Bools, Floats
from crossframe.utils.parallel import limit_blas_threads

_MAX_FEATURES = 400
_MIN_ROWS_PER_FEATURE = 3
# A cross-fitted feature with a larger p-value is mostly between-fold noise, which a linear model would exploit.
_SCREENING_ALPHA = 0.05
_IMPORTANCE_ALPHA = 1e-4
_MIN_DUPLICATE_CORRELATION = 0.95  # Only nominates a pair of columns for the test on their values.


def compute_drop_column_importance(
    context: FitContext,
    features: Sequence[Feature],
    is_usable: Bools,
    rsq: Floats,
    p_values: Floats,
    is_recommended: Bools,
) -> dict[str, DropColumnImportance]:
    """Return the importance of each source column. The arrays have one element per feature.

    If there are too many usable features, the model takes the strongest, and columns with none of those are omitted.
    """
    n_rows = int(context.row_totals.sums.counts.sum())
    if not (len(context.table.outcome) and n_rows):
        return {}
    indices_by_column = _group_features_by_column(features, is_usable, rsq, p_values)
    # Select round-robin: every column's best feature precedes any column's second best.
    ranked = sorted(
        (rank, -rsq[index], index) for indices in indices_by_column.values() for rank, index in enumerate(indices)
    )
    selected = [*dict.fromkeys(index for *_, index in ranked)][: min(_MAX_FEATURES, n_rows // _MIN_ROWS_PER_FEATURE)]
    importances = {
        column: DropColumnImportance(adds=0.0, partners=[], significance=1.0)
        for column, indices in indices_by_column.items()
        if not indices
    }
    if not selected:
        return importances
    model_positions = {index: position for position, index in enumerate(selected)}
    positions_by_column = {
        column: positions
        for column, indices in indices_by_column.items()
        if (positions := [model_positions[index] for index in indices if index in model_positions])
    }
    model_features = [features[index] for index in selected]
    # With a code that has no signal as a control, a regression could recover the outcome from its folds.
    is_control = [is_recommended[index] or not features[index].per_fit for index in selected]
    with limit_blas_threads():
        model = ImportanceModel(context, model_features)
        for column, positions in positions_by_column.items():
            r2_loss, p_value = model.compute_r2_loss(positions)
            interactions = [
                index
                for index in indices_by_column[column]
                if p_value < _IMPORTANCE_ALPHA and is_recommended[index] and len(features[index].columns) > 1
            ]
            partners = dict.fromkeys(
                partner for index in interactions for partner in features[index].columns if partner != column
            )
            importances[column] = DropColumnImportance(
                adds=r2_loss, partners=list(partners), significance=float(p_values[interactions].min(initial=1))
            )
        for group in _group_duplicate_columns(context, model, model_features, positions_by_column):
            positions = sorted({position for column in group for position in positions_by_column[column]})
            for column in group[1:]:
                importances[column]["duplicate_of"] = group[0]
                importances[group[0]]["group_adds"] = model.compute_r2_loss(positions)[0]
            indices = (index for column in group for index in indices_by_column[column])
            if any(is_recommended[index] and len(features[index].columns) == 1 for index in indices):
                continue
            tested = [position for position in positions if is_conditional_candidate(model_features[position])]
            if tested and model.compute_r2_loss(positions)[1] < _IMPORTANCE_ALPHA:
                controls = [position for position in np.flatnonzero(is_control).tolist() if position not in tested]
                if (p_value := model.compute_conditional_p_value(tested, controls)) < _IMPORTANCE_ALPHA:
                    for column in group:
                        importances[column]["conditional_significance"] = p_value
    return importances


def is_conditional_candidate(feature: Feature) -> bool:
    """Whether `feature` is recommended if its column matters given the others. A marginal code would not show that."""
    return len(feature.columns) == 1 and not feature.per_fit


def _group_features_by_column(
    features: Sequence[Feature], is_usable: Bools, rsq: Floats, p_values: Floats
) -> dict[str, list[int]]:
    """Return the indices of each column's eligible features. Columns and indices are in descending order of `rsq`."""
    indices_by_column: dict[str, list[int]] = {}
    scopes = {name: get_coder(name).source_scope for name in {feature.coder for feature in features}}
    for index in np.argsort(-rsq, kind="stable").tolist():
        if not is_usable[index] or scopes[features[index].coder] == "all":
            continue
        for column in features[index].columns:
            indices = indices_by_column.setdefault(column, [])
            if p_values[index] < _SCREENING_ALPHA or not features[index].per_fit:
                indices.append(index)
    return indices_by_column


def _group_duplicate_columns(
    context: FitContext,
    model: ImportanceModel,
    features: Sequence[Feature],
    positions_by_column: Mapping[str, list[int]],
) -> list[list[str]]:
    """Partition the columns into groups of duplicates, each in the order of the table."""
    own_positions = [position for position, feature in enumerate(features) if len(feature.columns) == 1]
    is_correlated = np.abs(model.correlation[np.ix_(own_positions, own_positions)]) > _MIN_DUPLICATE_CORRELATION
    nominees = {
        (features[own_positions[left]].columns[0], features[own_positions[right]].columns[0])
        for left, right in np.argwhere(is_correlated).tolist()
    }
    columns = [*dict.fromkeys(item.column for item in context.spec.inputs if item.column in positions_by_column)]
    groups, grouped_columns = {column: [column] for column in columns}, set[str]()
    for left, right in combinations(columns, 2):
        is_nominated = (left, right) in nominees and not grouped_columns & {left, right}
        if is_nominated and are_duplicate_columns(context, left, right):
            groups[left].append(right)
            grouped_columns.add(right)
    return [group for column, group in groups.items() if column not in grouped_columns]
