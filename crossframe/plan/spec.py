"""The data of a plan: everything that the file stores and the back ends read."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from crossframe.plan.bases import AnyBasisKey, Basis, PairKey, flatten_key
from crossframe.plan.features import Feature, Indicator, Lookup
from crossframe.table.hashing import Sketch
from crossframe.table.inputs import Input
from crossframe.table.outcome import Outcome
from crossframe.table.roles import Role
from crossframe.table.text_parsing import ReadSchema
from crossframe.utils.arrays import Floats


@dataclass(frozen=True, eq=False)
class Profile:
    """The training distribution of one input, for drift detection.

    `shares` are the fractions of non-missing values in each of the `common` levels and then in all other levels, or in
    the bins between `edges`. `rows` is their sample size. `unseen` is the expected fraction of new rows with an unseen
    level, and `new_level_rate` is the largest excess over it in any training period.

    For numbers, `outlier_fraction` of the values were outside `outlier_bounds`, and no single value had more than
    `mode_fraction`. An input that `is_nonstationary` is expected to change with time. `intraclass_correlation` is the
    correlation of buckets within a period, which has about `period_rows` rows.

    If the distribution varies with time, `interval_counts` [interval, bucket] has the row counts of successive
    intervals, with missing values last, and `interval_times` their start times and then the last time.
    `unknown_texts` is the expected fraction of texts with mostly unknown words.
    """

    input: str
    rows: float
    missing: float
    unseen: float
    common: tuple[str, ...]
    edges: Floats
    shares: Floats
    outlier_bounds: tuple[float, float] | None = None
    outlier_fraction: float = 0.0
    mode_fraction: float = 1.0
    is_nonstationary: bool = False
    new_level_rate: float = 0.0
    intraclass_correlation: float = 0.0
    period_rows: float = 1.0
    interval_counts: Floats = field(default_factory=lambda: np.empty((0, 0)))
    interval_times: tuple[float, ...] = ()
    unknown_texts: float = 0.0


@dataclass(frozen=True, eq=False, repr=False)
class PlanSpec:
    """The fields are the plan file's keys, which docs/plan-format.md describes."""

    outcome: Outcome
    inputs: tuple[Input, ...]
    axes: dict[AnyBasisKey, Basis]
    features: tuple[Feature, ...]
    keep: tuple[str, ...]
    dtype: Literal["float64", "float32"]
    sparse: bool
    training_rows: int
    profiles: tuple[Profile, ...]
    sketch: Sketch
    roles: dict[str, Role]

    @property
    def columns(self) -> list[str]:
        """The output columns, in order."""
        return [*(feature.name for feature in self.features), *self.keep]

    @cached_property
    def required(self) -> list[str]:
        """The columns that new data must have. A kept outcome is copied only where it is present."""
        passthrough_columns = [name for name in self.keep if name not in self.outcome.columns]
        return list(dict.fromkeys([*(input_.column for input_ in self.used_inputs), *passthrough_columns]))

    @cached_property
    def known_columns(self) -> frozenset[str]:
        """The names of all training columns that the plan records."""
        return frozenset([*(input_.column for input_ in self.inputs), *self.keep, *self.outcome.columns])

    @property
    def expected(self) -> ReadSchema:
        """The schema for reading a file of new rows."""
        input_by_column = {input_.column: input_ for input_ in self.inputs}
        used_columns = {input_.column for input_ in self.used_inputs}
        return ReadSchema(
            {}, input_by_column, {*self.keep} - {*input_by_column}, (), used_columns.__contains__, self.known_columns
        )

    @cached_property
    def uses_outcome(self) -> bool:
        """Whether any column was fitted to the outcome, so that preparing the training rows would leak it."""
        return any(feature.target is not None or feature.scaling is not None for feature in self.features)

    @cached_property
    def used_inputs(self) -> tuple[Input, ...]:
        """The inputs that the features read."""
        names = {name for feature in self.features for name in feature.inputs}
        coded_inputs = {key.inputs[0] for key in collect_basis_keys(self.features) if key.kind == "levels"}
        inputs = (input_ for input_ in self.inputs if input_.name in names)
        return tuple(replace(input_, coded=input_.coded and input_.name in coded_inputs) for input_ in inputs)


def collect_basis_keys(features: Iterable[Feature]) -> list[AnyBasisKey]:
    """Return the keys of the features' bases, including the components of pairs, which precede their pair."""

    def expand_key(key: AnyBasisKey) -> list[AnyBasisKey]:
        return [key, *expand_key(key.left), key.right] if isinstance(key, PairKey) else [key]

    terms = (term for feature in features for term in feature.terms if isinstance(term, Indicator | Lookup))
    keys = {component for key in {term.basis for term in terms} for component in expand_key(key)}
    return sorted(keys, key=lambda key: (len(key.inputs), flatten_key(key)))
