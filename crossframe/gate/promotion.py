"""Decide by predictive skill whether a challenger that passed the data checks replaces the champion."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from crossframe.errors import format_list, format_value
from crossframe.gate.evaluation import Estimate, EvaluationSample, VersionEvaluator
from crossframe.registry.decision import GateDecision
from crossframe.registry.state import ReasonCode
from crossframe.registry.version import Version
from crossframe.report.importance import rank_sources
from crossframe.table.outcome import Outcome
from crossframe.utils.arrays import Floats

MIN_COMPARISON_ROWS = 20
SKILL_TOLERANCE = 0.05  # A loss of this fraction of the skill is negligible.
_MIN_GROUPS = 5
# A column is suspected of leakage if it removes this fraction of the champion's loss.
_LEAKAGE_THRESHOLD = 0.4  # For a new or changed column.
_UNCHANGED_LEAKAGE_THRESHOLD = 0.9


@dataclass(frozen=True)
class PairedComparison:
    """Both versions' predictions [target, row] for the same `rows`, and the constant prediction `baseline`."""

    rows: EvaluationSample
    challenger: Floats
    champion: Floats
    baseline: Floats

    @classmethod
    def from_evaluators(
        cls,
        challenger: VersionEvaluator,
        champion: VersionEvaluator,
        rows: EvaluationSample,
        champion_predictions: Floats,
    ) -> PairedComparison:
        """The challenger predicts `rows` out of fold, so no holdout is needed and its plan is fitted on every row."""
        old_outcome, new_outcome = champion.plan.outcome, challenger.plan.outcome
        return cls(
            rows,
            challenger.predict_training_rows(rows),
            align_to_targets(champion_predictions, old_outcome, new_outcome),
            align_to_targets(champion.model.mean, old_outcome, new_outcome),
        )

    def compute_skill(self, predictions: Floats, recalibrate: bool = False) -> Estimate:
        return self.rows.compute_loss_reduction(self.baseline, predictions, self.baseline, recalibrate)

    @cached_property
    def difference(self) -> Estimate:
        """The challenger's skill minus the champion's. A period effect can shift the mean, so both are recalibrated."""
        return self.rows.compute_loss_reduction(self.champion, self.challenger, self.baseline, recalibrate=True)

    def __str__(self) -> str:
        new_skill, old_skill = (self.compute_skill(side, True).value for side in (self.challenger, self.champion))
        return f"skill {new_skill:.3f} against {old_skill:.3f} (standard error {self.difference.standard_error:.3f})"


def run_column_checks(
    challenger: VersionEvaluator,
    champion: VersionEvaluator,
    changed_columns: Collection[str],
    missing_columns: Collection[str],
    margin: float,
) -> GateDecision | None:
    """Return a decision to hold the challenger if a column explains a large change in out-of-fold skill.

    `changed_columns` are new, or differ within matched rows. The champion's plan cannot read `missing_columns`.
    A column that the user confirmed as an input since the champion was trained is not suspected of leakage.
    """
    new_skill, old_skill = challenger.oof_skill, champion.oof_skill
    skill_change = f"from {old_skill.value:.3f} to {new_skill.value:.3f}"
    standard_error = math.hypot(new_skill.standard_error, old_skill.standard_error)
    baseline_skill = max(old_skill.value, 0)
    skill_increase = new_skill.value - baseline_skill
    new_rsq, old_rsq = (
        rank_sources(evaluator.rows.version.score_frame).set_index("source")["rsq"]
        for evaluator in (challenger, champion)
    )
    rsq_increases = new_rsq.sub(old_rsq, fill_value=0).loc[new_rsq.index].sort_values(ascending=False)
    newly_confirmed = _get_confirmed_inputs(challenger.rows.version) - _get_confirmed_inputs(champion.rows.version)
    for name, rsq_increase in rsq_increases.drop(list(newly_confirmed), errors="ignore").items():
        threshold = _LEAKAGE_THRESHOLD if name in changed_columns else _UNCHANGED_LEAKAGE_THRESHOLD
        min_increase = max(threshold * (1 - baseline_skill), 3 * standard_error)
        if skill_increase > min_increase and rsq_increase > skill_increase / 2:
            reason = (
                f"possible leakage: skill rises {skill_change} because of the column {format_value(name)}; "
                "exclude it unless it is known before the outcome"
            )
            return GateDecision("held", reason, code=ReasonCode.SUSPECTED_LEAKAGE)
    affected = [name for name in champion.plan.required if name in missing_columns or name in changed_columns]
    if affected and old_skill.value - new_skill.value > 2 * standard_error + margin:
        reason = f"{format_list(affected)} is missing or has changed values, and skill falls {skill_change}"
        return GateDecision("held", reason, code=ReasonCode.COLUMN_DEGRADED)
    return None


def _get_confirmed_inputs(version: Version) -> set[str]:
    """Return the columns that the version's settings name in `variables`, or give the role of an input."""
    settings = version.manifest["settings"]
    declared_inputs = (name for name, role in settings.get("roles", {}).items() if role == "input")
    return {*(settings["variables"] or ()), *declared_inputs}


def decide_promotion(
    challenger: VersionEvaluator,
    champion: VersionEvaluator,
    unseen: PairedComparison | None,
    compare_matched_rows: Callable[[], PairedComparison | None],
    margin: float,
) -> GateDecision:
    """Promote the challenger unless it has lost the signal, or fails the non-inferiority test with `margin`.

    `unseen` compares them on rows that the champion was not fitted on, and is None if there are too few.
    `compare_matched_rows` compares them on the rows of both cross-frames, and is called only if that is inconclusive.
    """
    current = champion.rows.version
    if unseen is None:
        reason = f"its data passes the checks, and too few rows are new to compare with {current}"
        decision, lower_bound = GateDecision("promoted", reason, code=ReasonCode.TOO_FEW_NEW_ROWS), -math.inf
    else:
        row_count, lower_bound = len(unseen.rows.weights), unseen.difference.lower_bound
        decision = replace(
            _test_non_inferiority(unseen, margin, f"{current} on {row_count:,} new rows"),
            n_rows=row_count,
            candidate_skill=unseen.compute_skill(unseen.challenger).value,
            forward_skill=unseen.compute_skill(unseen.champion).value,
            standard_error=unseen.difference.standard_error,
        )
        if decision.code is ReasonCode.BETTER and unseen.compute_skill(unseen.challenger, True).lower_bound > 0:
            return decision

    if problem := _check_signal_loss(challenger, champion, unseen):
        reason = f"{problem}; check the outcomes"
        return replace(decision, verdict="rejected", code=ReasonCode.SIGNAL_LOST, reason=reason, forward_skill=None)
    if decision.verdict == "promoted" and lower_bound < -margin and (matched := compare_matched_rows()):
        second = _test_non_inferiority(matched, margin, f"{current} on the rows that both have")
        # After concept drift the challenger is worse on the old rows, and the new rows contradict that.
        if unseen is None or (second.verdict == "rejected" and lower_bound < matched.difference.value):
            return replace(decision, verdict=second.verdict, code=second.code, reason=second.reason)
    return decision


def _test_non_inferiority(comparison: PairedComparison, margin: float, subject: str) -> GateDecision:
    """Reject a challenger whose loss of skill is both significant and larger than `margin`."""
    difference, summary = comparison.difference, f"{subject}: {comparison}"
    if difference.lower_bound > 0:
        return GateDecision("promoted", f"better than {summary}", code=ReasonCode.BETTER)
    if difference.upper_bound >= 0:
        relation = "no worse" if difference.lower_bound >= -margin else "not significantly worse"
        return GateDecision("promoted", f"{relation} than {summary}", code=ReasonCode.NO_WORSE)
    if difference.value >= -margin:
        reason = f"worse, within the margin of {margin:.3f}, than {summary}"
        return GateDecision("promoted", reason, code=ReasonCode.WITHIN_MARGIN)
    reason = f"worse than {summary}, beyond the skill_margin of {margin:.3f}"
    return GateDecision("rejected", reason, code=ReasonCode.WORSE)


def compute_default_margin(skill: float, row_count: int) -> float:
    """A cross-frame is fitted on 4/5 of the rows, which understates its skill. 1 / √n is the noise of the fits."""
    return 0.01 + SKILL_TOLERANCE * max(skill, 0) + 1 / math.sqrt(row_count)


def _check_signal_loss(
    challenger: VersionEvaluator, champion: VersionEvaluator, unseen: PairedComparison | None
) -> str | None:
    new_correlation, old_correlation = challenger.oof_correlation, champion.oof_correlation
    if old_correlation.value <= 3 * old_correlation.standard_error:
        return None
    if new_correlation.value < min(old_correlation.value / 3, 3 * new_correlation.standard_error):
        return (
            f"the inputs no longer predict the outcome: skill {challenger.oof_skill.value:.3f}, "
            f"where {champion.rows.version} had {champion.oof_skill.value:.3f}"
        )
    return _check_new_row_labels(unseen, champion) if unseen else None


def _check_new_row_labels(unseen: PairedComparison, champion: VersionEvaluator) -> str | None:
    """Detect shuffled or inverted outcomes in the new rows. Both versions fail on those, so skill would not differ."""
    rows, expected = unseen.rows, champion.oof_correlation.value
    if len(pd.unique(rows.group)) < _MIN_GROUPS:
        return None
    # With a rare class, the effective sample size is that of the minority rows.
    informative_fraction = rows.family.compute_informative_fraction(rows.outcome, unseen.baseline)
    min_standard_error = 1 / math.sqrt(len(rows.weights) * informative_fraction + 1)
    correlation = rows.compute_correlation(unseen.champion)
    upper_bound = correlation.value + 2 * max(correlation.standard_error, min_standard_error)
    if upper_bound < -expected / 4:
        return f"the new rows' outcomes are negatively correlated with the predictions of {champion.rows.version}"
    if upper_bound < expected / 2 and correlation.value < expected / 5 and not _has_signal(unseen):
        return "neither version can predict the new rows"
    return None


def _has_signal(unseen: PairedComparison) -> bool:
    correlation = unseen.rows.compute_correlation(unseen.challenger)
    return correlation.value > 3 * correlation.standard_error


def align_to_targets(predictions: Floats, old: Outcome, new: Outcome) -> Floats:
    """Map `predictions` [target, row] from the targets of `old` to those of `new`. A new class gets probability 0."""
    if not new.classes or new.kind == "survival":
        return predictions
    by_class = dict(zip(old.targets, predictions, strict=True))
    if old.kind == "binary":
        by_class[old.classes[0]] = 1 - predictions[0]
    if not set(by_class) & set(new.targets) and len(old.classes) == len(new.classes):  # Relabelled, as True to 1.
        return predictions
    return np.array([by_class.get(target, np.zeros(predictions.shape[1])) for target in new.targets])
