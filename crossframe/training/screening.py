"""Decide which inputs are output, and which are target-encoded. Patterns nominate, and validation decides."""

from functools import cached_property

import numpy as np

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey
from crossframe.settings import FitSettings
from crossframe.splits.time_structure import Timeline
from crossframe.stats.families import get_family
from crossframe.table.roles import Role, infer_constant_column_role
from crossframe.table.schema_inference import TableSpec
from crossframe.training.holdout_model import Nominee
from crossframe.training.level_counts import LevelCounts
from crossframe.training.nominations import Nominator
from crossframe.training.rows import TrainingRows
from crossframe.training.validation_sample import Term, list_terms
from crossframe.training.validator import Validator
from crossframe.utils.arrays import Bools, Floats


class InputScreen:
    """The usable inputs, the roles of their columns, and the period effect. `index` has the level and bin buckets."""

    def __init__(
        self, spec: TableSpec, rows: TrainingRows, settings: FitSettings, level_counts: LevelCounts, index: BucketIndex
    ) -> None:
        self._spec, self._settings, self._level_counts, self._index = spec, settings, level_counts, index
        self._rows, self._summary, self._folds = rows, rows.summary, rows.folds
        self._inputs = {input_.name: input_ for input_ in spec.inputs}
        self.timeline = None if spec.time is None else Timeline(rows.table, spec.time)
        self._nominator = Nominator(spec, rows, level_counts, index, self.timeline, self.clips_to_training_range)
        self._bases = {name: self._list_bases(name) for name in self._inputs}
        self._nominees = self._list_nominees()
        self._period_key = self._find_period_key()
        self.validator = Validator(
            rows,
            index,
            get_family(spec.outcome.kind),
            self._bases,
            [Nominee(name, self._nominator.is_time_index(name)) for name in self._nominees],
            self.timeline,
            self._nominator.find_sparse_rows(),
            self._period_key,
            forces_period_effect=settings.coders is not None,
        )

    def list_main_effect_bases(self) -> list[BasisKey]:
        """List the bin and level bases of the usable inputs. A monotone input has only a bin basis."""
        level_keys = [BasisKey("levels", name) for name in self.level_inputs if not self.get_monotone_direction(name)]
        return [BasisKey("bins", name) for name in self.number_inputs] + level_keys

    @cached_property
    def level_inputs(self) -> list[str]:
        """The inputs to treat as categorical: non-constant text, and numbers with repeated values. IDs are omitted."""
        return [
            name
            for name in self._summary.levels
            if BasisKey("levels", name) in self._bases[name] and name not in self.unusable_reasons
        ]

    @cached_property
    def number_inputs(self) -> list[str]:
        """The numeric inputs that are usable and non-constant."""
        return [
            name
            for name in self._summary.numbers
            if BasisKey("bins", name) in self._bases[name] and name not in self.unusable_reasons
        ]

    @cached_property
    def unusable_reasons(self) -> dict[str, str]:
        """The reason for dropping each input that has the role of an ID or metadata, or that failed validation."""
        reasons = {}
        for name, input_ in self._inputs.items():
            if (role := self._spec.declared_roles.get(input_.column)) in ("id", "metadata"):
                reasons[name] = f"roles makes it {role!r}"
            elif self._nominees.get(name) and self.validator.all_folds_result.accepted.isdisjoint(list_terms(name)):
                evidence = ", and the model is no worse without it" if self._rows.table.outcome.size else ""
                reasons[name] = f"{self._nominees[name]}{evidence}. Name it in variables to keep it"
        return reasons

    @cached_property
    def roles(self) -> dict[str, Role]:
        """The role of each source column."""
        roles: dict[str, Role] = {}
        for name, input_ in self._inputs.items():
            if input_.is_primary:
                roles[input_.column] = self._infer_role(name)
        if (choice := self._rows.split_choice).name == "grouped" and choice.by is not None:
            roles[choice.by] = "group"
        if self._spec.time is not None:
            roles[self._spec.time.column] = "time"
        return roles | self._spec.declared_roles

    @property
    def clips_to_training_range(self) -> bool:
        """Whether new rows are clipped to the cross-frame's range. A fixed `smoothing` gives vtreat's exact values."""
        return self._settings.smoothing == "auto" and self._folds.count > 1

    @property
    def prunes_weak_features(self) -> bool:
        """Whether weak features are dropped. Tree models mistake their between-fold variation for signal."""
        return self._settings.coders is None and self.clips_to_training_range

    @property
    def excludes_size_dependent_coders(self) -> bool:
        """Whether training sets are expanding windows, in which size-dependent features would reveal the fold."""
        return (
            self._settings.coders is None
            and self._folds.count > 1
            and not self._folds.train_fold_mask.any(axis=1).all()
        )

    def is_excluded(self, name: str) -> bool:
        """Return whether the input is excluded from level encoding, whatever its level counts."""
        return self.is_time(name) or name in self._rows.split_choice.uncoded or name in self.unusable_reasons

    def is_replaced_by_trend(self, name: str) -> bool:
        """Return whether the input is the time, and is output only through the period effect, if at all."""
        return self._period_key is not None and self.is_time(name) and not self._is_requested(name)

    def is_encodable(self, name: str, training_set: Bools | None = None) -> bool:
        """Return False if the input's effects fail validation: on all rows, or for a joint model's `training_set`."""
        if self._period_key is not None and self.is_time(name):
            return bool(self.get_monotone_direction(name))
        if name not in self._nominees:
            return True
        if training_set is None:
            return Term(name, "effects") in self.validator.all_folds_result.accepted
        return self.validator.is_in_joint_model(Term(name, "effects"), training_set)

    def was_validated(self, name: str, is_encoded: bool) -> bool:
        """Return whether the input, or its encoding, was selected from the outcome, which biases its p-value."""
        return name in self._nominees if is_encoded else bool(self._nominees.get(name))

    def is_nonstationary(self, name: str) -> bool:
        """Return whether the input's distribution is expected to change with time."""
        return self._nominator.depends_on_time(name) or self._nominator.is_serial(name)

    def has_new_values(self, name: str) -> bool:
        return self._nominator.has_new_values(name)

    def has_high_new_level_rate(self, name: str) -> bool:
        return self.timeline is not None and self.timeline.has_high_new_level_rate(name)

    def is_time(self, name: str) -> bool:
        input_ = self._inputs[name]
        return self._spec.time is not None and input_.column == self._spec.time.column and input_.is_primary

    def get_monotone_direction(self, name: str) -> str | None:
        """Return the direction of the input's monotonicity constraint, or None if it has none."""
        monotone = self._settings.monotone
        return monotone.get(name, monotone.get(self._inputs[name].column))

    def is_constant(self, name: str) -> bool:
        if (summary := self._summary.numbers.get(name)) is not None:
            return not summary.low < summary.high
        return bool(np.count_nonzero(self.get_level_counts(name)) <= 1)

    def is_id(self, name: str) -> bool:
        return self._level_counts.is_id(name)

    def get_level_counts(self, name: str) -> Floats:
        return self._level_counts.get_counts(name)

    def _list_bases(self, name: str) -> list[BasisKey]:
        """List the bases on which the input varies, before validation."""
        input_, keys = self._inputs[name], []
        if self._spec.declared_roles.get(input_.column) in ("id", "metadata"):
            return []
        if (summary := self._summary.numbers.get(name)) is not None and summary.low < summary.high:
            keys.append(BasisKey("bins", name))
        if name in self._summary.levels and not (self.is_time(name) or name in self._rows.split_choice.uncoded):
            counts = self.get_level_counts(name)
            level_count = np.count_nonzero(counts)
            is_categorical = (
                level_count > 1 if input_.type == "text" else input_.is_primary and 3 <= level_count <= counts.sum() / 2
            )
            # A numeric time index has no level that recurs, and its code would diverge from its curve on later rows.
            is_time_index = input_.type != "text" and self._nominator.is_time_index(name)
            if is_categorical and not (self.is_id(name) or is_time_index):
                keys.append(BasisKey("levels", name))
        return keys

    def _is_requested(self, name: str) -> bool:
        column = self._inputs[name].column
        is_named = column in self._spec.explicit_variables or self._spec.declared_roles.get(column) == "input"
        is_named = is_named or any(column in pair for pair in self._settings.pairs)
        return (is_named and self._inputs[name].is_primary) or bool(self.get_monotone_direction(name))

    def _list_nominees(self) -> dict[str, str | None]:
        """Return the inputs to validate, each with the pattern for dropping it, or None to test only its encoding."""
        nominees: dict[str, str | None] = {}
        for name in self._inputs:
            if self.get_monotone_direction(name) or not (self._bases[name] or self._nominator.is_sparse(name)):
                continue
            pattern = None if self._is_requested(name) or self.is_time(name) else self._nominator.find_pattern(name)
            if pattern or self._nominator.depends_on_time(name):
                nominees[name] = pattern
        return nominees

    def _find_period_key(self) -> BasisKey | None:
        """Return the basis of the period effect, if the time is an input and the trend coder is enabled."""
        coders = self._settings.coders
        is_enabled = self.clips_to_training_range if coders is None else "trend" in coders
        if not (is_enabled and self.timeline is not None and self.timeline.supports_validation):
            return None
        return next(
            (BasisKey("periods", name) for name in self._inputs if self.is_time(name) and self._bases[name]), None
        )

    def describe_safeguards(self) -> str | None:
        """Return a sentence for the log about the period effect, or about what a numeric `smoothing` disables."""
        if self._settings.smoothing != "auto":
            return (
                "A numeric smoothing gives vtreat's values. It disables the period effect, the clipping and "
                "interpolation of codes on new rows, and the removal of weak, sparse and fold-dependent columns."
            )
        if (forecast := self.validator.all_folds_result.forecast) is None:
            return None
        return f"Codes are net of a period effect, forecast with {forecast.trend} trend (to overrule, set time=False)."

    def _infer_role(self, name: str) -> Role:
        input_ = self._inputs[name]
        split_role = self._rows.split_choice.roles.get(input_.column)
        if split_role == "group":
            return split_role
        if name in self.unusable_reasons and not self._nominator.is_sparse(name):
            return "id" if self._nominator.is_serial(name) else split_role or "input"
        if input_.type == "text" and self.is_id(name):
            return "id"
        return infer_constant_column_role(input_.column) if self.is_constant(name) else "input"
