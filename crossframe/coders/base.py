"""The protocol that built-in and custom coders implement, for every outcome kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from crossframe.plan.bases import AnyBasisKey, BasisKey, BasisKind, PairKey
from crossframe.plan.expressions import Expression, get_expression_inputs
from crossframe.plan.features import Feature
from crossframe.settings import Kind
from crossframe.training.coder_context import CoderContext
from crossframe.utils.arrays import Bools, Floats, Ints

CLASSIFICATION_KINDS: tuple[Kind, ...] = ("binary", "multiclass")
REGRESSION_KINDS: tuple[Kind, ...] = ("numeric", "multioutput")
RATE_KINDS: tuple[Kind, ...] = ("count", "amount", "survival")
SUPERVISED_KINDS: tuple[Kind, ...] = (*REGRESSION_KINDS, *CLASSIFICATION_KINDS, *RATE_KINDS)
ALL_KINDS: tuple[Kind, ...] = (*SUPERVISED_KINDS, "none")


@dataclass(frozen=True)
class InputSet:
    """Inputs that a coder reads directly, without a basis."""

    inputs: tuple[str, ...]


@dataclass(frozen=True)
class FormulaSpec:
    """A named expression. `is_discovered` is true if a search selected it using the outcome."""

    name: str
    expression: Expression
    is_discovered: bool

    @property
    def inputs(self) -> tuple[str, ...]:
        return get_expression_inputs(self.expression)


@dataclass(frozen=True)
class GroupCentered:
    """`numeric_input` minus its mean within the row's level of `group_input`."""

    numeric_input: str
    group_input: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.numeric_input, self.group_input


# What a coder is applied to.
CoderInput = AnyBasisKey | InputSet | FormulaSpec | GroupCentered


@dataclass(frozen=True)
class TrainingSetBatch:
    """The training sets to fit together, and the rows that need leave-one-out values."""

    training_set_indices: Ints
    left_out_rows: Ints

    @classmethod
    def from_context(cls, context: CoderContext) -> "TrainingSetBatch":
        n_rows = context.table.n_rows if context.folds.leave_one_out else 0
        return cls(np.arange(len(context.folds.training_sets.masks)), np.arange(n_rows))

    def get_masks(self, context: CoderContext) -> Bools:
        """Return the folds of each training set, as a mask of shape [training set, fold]."""
        return context.folds.training_sets.masks[self.training_set_indices]


@dataclass(frozen=True)
class SearchBaseline:
    """The main-effects fit on all folds of `context.get_search_subsample()`, from which the searches start.

    `ranked_bases` has one basis per input, strongest first. `residuals` and their expected `variances` have shape
    [target, row], for the subsample's rows at the indices `rows`.
    """

    ranked_bases: tuple[BasisKey, ...]
    candidate_pairs: tuple[PairKey, ...]
    rows: Ints
    residuals: Floats
    variances: Floats


@dataclass(frozen=True)
class InputSearch[Input: CoderInput]:
    """A search for inputs that add to the main effects. `find_inputs` is called only if `is_enabled`."""

    is_enabled: Callable[[CoderContext], bool]
    find_inputs: Callable[[CoderContext, SearchBaseline], Sequence[Input]]


# The effects of each term of an additive model, with shape [target, bucket].
EffectTables = dict[AnyBasisKey, Floats]


@dataclass(frozen=True)
class JointModelReader:
    """Builds features from the joint model's tables, one `EffectTables` per training set of a batch.

    The model is fitted once per batch for all such coders. With `includes_weak_terms`, every main effect has a table.
    """

    build_features: Callable[[CoderContext, CoderInput, Sequence[EffectTables]], list[Feature]]
    includes_weak_terms: bool = False


@dataclass(frozen=True)
class Coder[Input: CoderInput]:
    """A coder's functions and properties. Other code must read these fields and never branch on `name`."""

    name: str
    list_inputs: Callable[[CoderContext], Sequence[Input]]
    """Lists the inputs that it applies to, apart from those that `search` finds."""
    fit: Callable[[CoderContext, Input, TrainingSetBatch], list[Feature]] | JointModelReader
    """Builds the features of one input. Each lookup table has one row per training set of the batch.

    Every batch must yield the same features, apart from their values.
    """
    default_for: tuple[Kind, ...] = ALL_KINDS
    """The outcome kinds for which it is enabled when the `coders` setting is None."""
    optional_for: tuple[Kind, ...] = ()
    """Additional outcome kinds for which the `coders` setting may list it."""
    per_fit: bool = True
    """False if every training set gets the same features."""
    source_scope: Literal["one", "several", "all"] = "one"
    """How many source columns a feature has. Only single-source features rank their column in `importance`."""
    signed: bool = False
    """Its features should correlate positively with their target, so the significance test is one-sided."""
    multiplicity_correction: Callable[[CoderContext, Feature], float] | None = None
    """Returns the Bonferroni factor for the p-value of a feature that was selected using the outcome."""
    depends_on_sample_size: bool = False
    """Its values depend on the training set's size, so it is disabled by default under a time split."""
    needs_rows: bool = False
    """It reads individual rows as well as the summary, so a partitioned design must keep a sample."""
    needs_squares: bool = False
    """It reads each level's Σ w·y²."""
    setting_names: tuple[str, ...] = ()
    """The settings that it reads. Setting one raises an error if no selected coder reads it."""
    keeps_name: bool = False
    """Its feature is the source column itself, and takes that name in a name collision."""
    reads_values: bool = True
    """False if it reads only missingness, so that its source column is still reported as dropped."""
    trusted: bool = True
    """It is known to be leak-free and thread-safe. Untrusted coders are always audited, and run serially."""
    search: InputSearch[Input] | None = None
    """Finds further inputs, which follow those of `list_inputs`."""
    interpolates_bins: bool = False
    """Its input is a number's bin basis, and its features are lookups on that number's knots."""
    get_full_name: Callable[[CoderContext, Feature], str | None] | None = None
    """Returns a feature's name before it was shortened for the output, or None to use the output name."""


def list_level_bases(context: CoderContext) -> list[BasisKey]:
    """Return the level basis of each encodable input that has levels."""
    return [BasisKey("levels", name) for name in context.screen.level_inputs if context.screen.is_encodable(name)]


def list_numeric_bases(context: CoderContext, kind: BasisKind) -> list[BasisKey]:
    """Return the basis of the given `kind` for each encodable numeric input."""
    return [BasisKey(kind, name) for name in context.screen.number_inputs if context.screen.is_encodable(name)]


def list_text_bases(context: CoderContext) -> list[BasisKey]:
    return [key for key in list_level_bases(context) if context.inputs[key.input].type == "text"]


def get_source_columns(context: CoderContext, coder_input: CoderInput) -> tuple[str, ...]:
    return tuple(dict.fromkeys(context.inputs[name].column for name in coder_input.inputs))


def make_target_names(context: CoderContext, stem: str) -> list[str]:
    """Return one feature name per target: `stem`, with the target as a suffix if there are several."""
    outcome = context.spec.outcome
    return [f"{stem}_{target}" for target in outcome.targets] if len(outcome.targets) > 1 else [stem]
