"""Fitted features as plain data: each derived column is a rescaled sum of terms.

Lookup tables have one row per training set. A plan keeps only the row fitted on all the data.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from crossframe.plan.bases import AnyBasisKey, flatten_key
from crossframe.plan.expressions import Expression, get_expression_inputs
from crossframe.utils.arrays import Floats, Ints

# The coders whose feature is a whole additive model. The plan file records only a feature's coder, not this property.
_ADDITIVE_MODEL_CODERS = frozenset({"joint"})


@dataclass(frozen=True, eq=False)
class Number:
    """A numeric input, with missing values replaced by `fill`, and clipped to `low` and `high` if they are set."""

    input: str
    fill: float
    low: float | None = None
    high: float | None = None
    kind: Literal["number"] = "number"


@dataclass(frozen=True, eq=False)
class ExpressionTerm:
    """The value of an expression, imputed and clipped like a `Number`."""

    expression: Expression
    fill: float
    low: float | None = None
    high: float | None = None
    kind: Literal["computed"] = "computed"


@dataclass(frozen=True, eq=False)
class Indicator:
    """1 for rows in `bucket` of `basis`, and 0 for all others."""

    basis: AnyBasisKey
    bucket: int
    kind: Literal["indicator"] = "indicator"


@dataclass(frozen=True, eq=False)
class Lookup:
    """A table of shape [training set, bucket]. On a knot basis, values are interpolated linearly."""

    basis: AnyBasisKey
    table: Floats
    kind: Literal["lookup"] = "lookup"


Term = Number | ExpressionTerm | Indicator | Lookup


@dataclass(frozen=True, eq=False)
class Feature:
    """One derived column, computed from the source `columns` for `target`, or for all targets if that is None.

    If `per_fit`, its tables differ between training sets. `scaling` has shape [training set, (center, slope)].
    `leave_one_out_values` has one value per training row. A plan clips the feature to `bounds`, if set. In training,
    `unseen_lookup` holds the last training set's values for numbers that are not levels of the feature's only table.
    """

    name: str
    columns: tuple[str, ...]
    coder: str
    terms: tuple[Term, ...]
    target: int | None = None
    per_fit: bool = False
    scaling: Floats | None = None
    leave_one_out_values: Floats | None = field(default=None, repr=False)
    bounds: tuple[float, float] | None = None
    unseen_lookup: Lookup | None = None

    @property
    def is_cross_fitted(self) -> bool:
        return self.per_fit or self.scaling is not None

    @property
    def is_additive_model(self) -> bool:
        """Whether the feature models the target from all inputs, so that attribution splits it by term."""
        return self.coder in _ADDITIVE_MODEL_CODERS

    @property
    def inputs(self) -> tuple[str, ...]:
        def get_term_inputs(term: Term) -> tuple[str, ...]:
            if isinstance(term, ExpressionTerm):
                return get_expression_inputs(term.expression)
            return (term.input,) if isinstance(term, Number) else term.basis.inputs

        return tuple(dict.fromkeys(name for term in self.terms for name in get_term_inputs(term)))

    @property
    def table_size(self) -> int:
        return sum(term.table.size for term in self.terms if isinstance(term, Lookup))


def stack_terms(
    term_groups: Sequence[tuple[Term, ...]], training_sets: Sequence[Ints], training_set_count: int
) -> tuple[Term, ...]:
    """Merge separately fitted terms, where `term_groups[i]` covers `training_sets[i]`. Absent lookups are zero."""
    tables: dict[tuple[AnyBasisKey, int], Floats] = {}
    for terms, set_indices in zip(term_groups, training_sets, strict=True):
        occurrences: Counter[AnyBasisKey] = Counter()
        for term in terms:
            if isinstance(term, Lookup):
                slot = term.basis, occurrences[term.basis]
                occurrences[term.basis] += 1
                if slot not in tables:
                    tables[slot] = np.zeros((training_set_count, term.table.shape[1]))
                tables[slot][set_indices] = term.table
    lookups = (Lookup(basis, table) for (basis, _), table in tables.items())
    return sort_terms([*(term for term in term_groups[0] if not isinstance(term, Lookup)), *lookups])


def sort_terms(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Sort terms so that their floating-point sum does not depend on how fitting was batched."""
    return tuple(sorted(terms, key=lambda term: flatten_key(term.basis) if isinstance(term, Lookup) else ()))
