"""Validate the nominated terms, and fit the period effect, separately on each training set.

Each set uses only its own rows, so that a row's outcome does not choose the terms that encode it. Only whether there is
a period effect is decided once, on all rows, since the folds' features must have the same meaning.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crossframe.plan.backends.buckets import BucketIndex
from crossframe.plan.bases import BasisKey, KnotBasis
from crossframe.splits.time_structure import Timeline
from crossframe.stats.families import Family
from crossframe.training.holdout_model import Nominee, ValidationResult, validate_terms
from crossframe.training.period_model import Forecast, PeriodModel, PeriodTable
from crossframe.training.rows import TrainingRows
from crossframe.training.validation_sample import Term, ValidationSample, list_terms
from crossframe.utils.arrays import Bools, Ints
from crossframe.utils.parallel import MemoCache, limit_blas_threads


@dataclass(frozen=True)
class SetValidation:
    """The nominees' terms that pass on one training set, and its period effect if the design has one."""

    accepted: frozenset[Term]
    period_table: PeriodTable | None = None
    forecast: Forecast | None = None


class Validator:
    """`bases` has each usable input's bases. `required_rows` are always sampled.

    A period effect is tried on `period_key`, if set. With `forces_period_effect`, it is fitted even if it has no gain.
    """

    def __init__(
        self,
        rows: TrainingRows,
        index: BucketIndex,
        family: Family,
        bases: Mapping[str, Sequence[BasisKey]],
        nominees: Sequence[Nominee],
        timeline: Timeline | None,
        required_rows: Ints,
        period_key: BasisKey | None,
        forces_period_effect: bool,
    ) -> None:
        self._rows, self._index, self._family, self._bases = rows, index, family, bases
        self._timeline, self._required_rows, self._forces_period_effect = timeline, required_rows, forces_period_effect
        time_name = period_key and period_key.input
        self._nominees = [nominee for nominee in nominees if nominee.name != time_name]
        excluded_names = {time_name, *(nominee.name for nominee in nominees)}
        self._covariates = [name for name in bases if bases[name] and name not in excluded_names]
        self._results: MemoCache[bytes, SetValidation] = MemoCache()
        with limit_blas_threads():
            self.all_folds_result = self._validate_set(rows.folds.training_sets.masks[-1], period_key)
        self.period_key = period_key if self.all_folds_result.period_table else None

    def get_result(self, mask: Bools) -> SetValidation:
        """Return the result for the training set with the folds in `mask`."""
        if mask.all():
            return self.all_folds_result
        return self._results.get_or_compute(mask.tobytes(), lambda _: self._validate_set(mask, self.period_key))

    def is_in_joint_model(self, term: Term, mask: Bools) -> bool:
        """Return whether the training set `mask` accepts `term`. The plan's set follows the majority of the folds.

        A term that only the plan had would break the collinearity that a linear model learnt from the cross-frame.
        """
        masks = self._rows.folds.train_fold_mask if mask.all() else mask[None]
        return 2 * sum(term in self.get_result(fold_mask).accepted for fold_mask in masks) > len(masks)

    def _validate_set(self, mask: Bools, period_key: BasisKey | None) -> SetValidation:
        """Without an outcome or a holdout there is no evidence, and no term is accepted."""
        # The sets of the significance test are small, and omitting the nominees there only costs power.
        nominees = [] if self._rows.folds.training_sets.is_prequential_only(mask) else self._nominees
        if not ((nominees or period_key) and self._rows.table.outcome.size):
            return SetValidation(frozenset())
        sample = ValidationSample(
            self._rows, mask, self._index, self._family, self._bases, self._timeline, self._required_rows
        )
        period_model = None
        if period_key is not None:
            basis = self._index.get_basis(period_key)
            assert isinstance(basis, KnotBasis)
            period_model = PeriodModel(sample, self._rows.table.columns.numbers[period_key.input], basis.knots)
        covariates = sample.select_covariates(self._covariates) if len(sample.rows) else []
        result = ValidationResult(frozenset())
        if sample.holdouts and (nominees or mask.all()):
            result = validate_terms(sample, covariates, nominees, period_model)
        if period_model is None or (mask.all() and not (result.is_forecast_significant or self._forces_period_effect)):
            return SetValidation(result.accepted)
        covariates += [term for nominee in nominees for term in list_terms(nominee.name) if term in result.accepted]
        return SetValidation(result.accepted, period_model.fit_table(covariates, result.forecast), result.forecast)
