"""The gate's entry point: match the challenger's rows to the champion's, check its data, and compare their skill."""

from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.errors import CrossframeError, format_list
from crossframe.gate.evaluation import VersionEvaluator
from crossframe.gate.matched_versions import MatchedVersions
from crossframe.gate.new_inputs import find_invalid_inputs, find_leaked_input
from crossframe.gate.promotion import (
    MIN_COMPARISON_ROWS,
    PairedComparison,
    compute_default_margin,
    decide_promotion,
    run_column_checks,
)
from crossframe.gate.row_matching import RowMatching
from crossframe.gate.training_rows import PartitionReader
from crossframe.io.partitions import Partition, read_training_partition
from crossframe.monitoring.batch_counts import count_batch
from crossframe.monitoring.drift import compare_columns, tabulate_drift
from crossframe.options import DriftLimits, ReadOptions
from crossframe.registry.decision import GateDecision
from crossframe.registry.state import ReasonCode
from crossframe.registry.version import Version
from crossframe.serving.plan import Plan
from crossframe.settings import Settings
from crossframe.stats.families import get_family
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import read_inputs
from crossframe.table.outcome import Outcome
from crossframe.table.pending_labels import Cutoff

_MAX_ROWS = 30_000
_MAX_EARLIER_VERSIONS = 5
_NO_OUTCOME_DECISION = GateDecision("promoted", "there is no outcome to compare on", code=ReasonCode.NO_OUTCOME)
_NO_NEW_ROWS_DECISION = GateDecision(
    "rejected",
    "drift started the run, and no row is new",
    code=ReasonCode.NO_NEW_ROWS,
    is_final=False,
    should_alert=False,
)


@dataclass(frozen=True)
class TrainingData:
    """The snapshot of the location `data` that was taken at `read_time`, and how to read and train on it."""

    data: str
    read_time: datetime
    partitions: list[Partition]
    read_options: ReadOptions
    settings: Settings


@dataclass(frozen=True)
class Comparison:
    """The gate's decision, and the drift of the new rows from the champion's training data."""

    decision: GateDecision
    drift: pd.DataFrame | None = None


def compare_versions(
    challenger: Version, promoted: list[Version], data: TrainingData, requires_new_rows: bool
) -> Comparison:
    """Decide whether `challenger`, which was trained on `data`, replaces the current version.

    `promoted` lists the current version and then its predecessors. The first with valid checksums is the champion.
    With `requires_new_rows`, a challenger that has only the champion's rows is rejected.
    """
    if promoted and promoted[0].entry.data_read > data.read_time:
        reason = f"superseded: {promoted[0]} was trained on data read later"
        return Comparison(
            GateDecision("rejected", reason, code=ReasonCode.SUPERSEDED, is_final=False, should_alert=False)
        )
    if revealing_inputs := challenger.manifest.get("revealing_inputs"):
        reason = (
            f"{format_list(revealing_inputs)} reveals the outcome; "
            "name it in exclude, or in variables if it is known before the outcome"
        )
        return Comparison(GateDecision("held", reason, code=ReasonCode.INPUT_REVEALS_OUTCOME))
    if runaway_rate := challenger.manifest.get("runaway_rate"):
        return Comparison(GateDecision("held", runaway_rate, code=ReasonCode.RUNAWAY_RATE))
    if not promoted:
        return Comparison(GateDecision("promoted", "the first version", code=ReasonCode.FIRST_VERSION))
    current = promoted[0]
    champion = next((version for version in promoted if version.is_whole()), None)
    if champion is None or champion.number == challenger.number:
        return Comparison(GateDecision("promoted", f"{current} is damaged", code=ReasonCode.CHAMPION_CORRUPT))
    try:
        comparison = _compare_with_history(challenger, promoted[promoted.index(champion) :], data, requires_new_rows)
    except CrossframeError as error:
        for partition in data.partitions:  # If the data changed during the run, fail instead of holding the version.
            partition.check_unchanged()
        reason = f"it cannot be compared with {champion}. {error}".rstrip(".")
        return Comparison(GateDecision("held", reason, code=ReasonCode.NOT_COMPARABLE))
    if champion is current:
        return comparison
    return replace(comparison, decision=replace(comparison.decision, forward_skill=None, is_final=False))


def _compare_with_history(
    challenger: Version, promoted: list[Version], data: TrainingData, requires_new_rows: bool
) -> Comparison:
    """Compare with the champion, `promoted[0]`, or with an earlier version if the challenger repairs its rows."""
    champion, read_partition = promoted[0], _make_partition_reader(challenger, data)
    old_outcome, new_outcome = champion.plan.outcome, challenger.plan.outcome
    if not _are_outcomes_comparable(old_outcome, new_outcome):
        raise CrossframeError(f"Its outcome is {new_outcome}, and that of {champion} is {old_outcome}.")
    if champion.manifest.get("model") and not challenger.manifest.get("model"):
        raise CrossframeError(f"It has no model, and {champion} serves predictions. Set model, or promote it.")
    if new_outcome.name is None and not (champion.files("rows") and challenger.files("rows")):
        return Comparison(_NO_NEW_ROWS_DECISION if requires_new_rows else _NO_OUTCOME_DECISION)
    matched = MatchedVersions.match(challenger, champion, read_partition, data.settings)
    if matched.hold:
        comparison = Comparison(matched.hold)
    elif requires_new_rows and not matched.matching.added.any():
        return Comparison(_NO_NEW_ROWS_DECISION)
    elif new_outcome.name is None:
        return Comparison(_NO_OUTCOME_DECISION)
    else:
        comparison = _compare_skill(matched, data.settings)
    if (repair := _REPAIRS.get(comparison.decision.code)) is None:
        return comparison
    subject, is_repair = repair
    for earlier in filter(Version.is_whole, promoted[1 : 1 + _MAX_EARLIER_VERSIONS]):
        # A version that was forced past the gate may hold the very corruption that the challenger repeats.
        is_trusted = earlier.entry.reason_code is not ReasonCode.MANUAL_PROMOTION
        if not (is_trusted and earlier.files("rows") and earlier.plan.outcome == old_outcome == new_outcome):
            continue
        rematched = MatchedVersions.match(challenger, earlier, read_partition, data.settings)
        if rematched.hold is None and is_repair(matched, rematched):
            comparison = _compare_skill(rematched, data.settings)
            reason = f"it repairs the {subject} of {champion}; {comparison.decision.reason}"
            return replace(comparison, decision=replace(comparison.decision, reason=reason, forward_skill=None))
    return comparison


def _make_partition_reader(challenger: Version, data: TrainingData) -> PartitionReader:
    """Return a reader of the rows that are in each of the challenger's files."""
    cutoff = (challenger.manifest.get("labels") or {}).get("cutoff")
    partitions = [
        replace(partition, cutoff=Cutoff(**cutoff) if cutoff else None)
        for partition in data.partitions
        if partition.key not in challenger.manifest["empty"]
    ]

    @lru_cache(1)
    def read_partition(index: int) -> FrameAdapter:
        return read_training_partition(partitions[index], data.read_options, data.settings, challenger.plan.inputs)

    return read_partition


def _repairs_inputs(matched: MatchedVersions, rematched: MatchedVersions) -> bool:
    """Return whether the changed columns agree with an earlier version, and the champion never passed the gate."""
    champion, changed_columns = matched.old_rows.version, {*matched.matching.changed_columns}
    was_forced = champion.entry.reason_code in (ReasonCode.MANUAL_PROMOTION, ReasonCode.TRAINED)
    has_columns = {*champion.plan.required} <= matched.new_rows.version.plan.known_columns
    restores_columns = len(rematched.matching.old_indices) > 0 and not changed_columns <= {
        *rematched.matching.changed_columns
    }
    return was_forced and has_columns and restores_columns


def _repairs_outcomes(matched: MatchedVersions, rematched: MatchedVersions) -> bool:
    """Return whether an earlier version predicts the rewritten outcomes better than those that they replace."""
    matching, earlier = matched.matching, VersionEvaluator(rematched.old_rows)
    old, new = matching.old.take(matching.old_indices), matching.new.take(matching.new_indices)
    is_modified = old.outcome_hashes != new.outcome_hashes
    old_indices, new_indices = old.row_indices[is_modified], new.row_indices[is_modified]
    order = np.argsort(new_indices)
    order = order[matched.new_rows.subsample_indices(new_indices[order], _MAX_ROWS)]
    old_indices, new_indices = old_indices[order], new_indices[order]
    table = matched.new_rows.read_source_rows(new_indices, earlier.plan.known_columns)
    predictions = earlier.predict_new_rows(_blank_columns(table, _find_unreadable_columns(earlier.plan, table)))
    old_sample = VersionEvaluator(matched.old_rows).load_sample(np.sort(old_indices))
    new_sample = VersionEvaluator(matched.new_rows).load_sample(new_indices)
    old_loss = old_sample.weights @ old_sample.family.compute_loss(
        old_sample.outcome, predictions[:, np.argsort(old_indices)]
    )
    return bool(new_sample.weights @ new_sample.family.compute_loss(new_sample.outcome, predictions) < old_loss)


# For each hold that a repair can cause, what is repaired and the test for it.
_REPAIRS = {
    ReasonCode.OUTCOMES_MODIFIED: ("outcomes", _repairs_outcomes),
    ReasonCode.COLUMN_DEGRADED: ("inputs", _repairs_inputs),
}


def _are_outcomes_comparable(old: Outcome, new: Outcome) -> bool:
    has_same_columns = (old.name, old.names, old.exposure) == (new.name, new.names, new.exposure)
    return has_same_columns and type(get_family(old.kind)) is type(get_family(new.kind))


def _compare_skill(matched: MatchedVersions, settings: Settings) -> Comparison:
    """Check the inputs of the new and the edited rows, and then compare the versions' skill."""
    challenger, champion = VersionEvaluator(matched.new_rows), VersionEvaluator(matched.old_rows)
    matching = matched.matching
    input_columns = {input_.column for input_ in challenger.plan.inputs}
    old_columns = {*matching.old.value_hashes, *(input_.column for input_ in champion.plan.inputs)}
    missing_columns = old_columns - {*input_columns, *matching.new.value_hashes}
    changed_columns = (input_columns - old_columns) | {*matching.changed_columns}
    unseen, drift, input_hold = None, None, None
    if len(indices := np.flatnonzero(matching.unseen)) >= MIN_COMPARISON_ROWS:
        indices = indices[challenger.rows.subsample_indices(matching.new.row_indices[indices], _MAX_ROWS)]
        row_indices = matching.new.row_indices[indices]
        table = challenger.rows.read_source_rows(row_indices, champion.plan.known_columns)
        drifts = compare_columns(champion.plan, count_batch(champion.plan, table), DriftLimits())
        drift = tabulate_drift(drifts).drop(columns="unseen_examples")
        missing_columns = _find_unreadable_columns(champion.plan, table)
        readable_table = _blank_columns(table, missing_columns)
        # A column that the user has excluded or retyped since cannot corrupt the challenger.
        checked_columns = (input_columns & {*champion.plan.required}) - _list_retyped_columns(
            champion.rows.version, settings
        )
        sample = challenger.load_sample(row_indices)
        if reason := find_invalid_inputs(table, [item for item in drifts if item.column in checked_columns], champion):
            input_hold = GateDecision("held", reason, code=ReasonCode.NEW_ROWS_INVALID)
        elif reason := find_leaked_input(readable_table, sample, champion, checked_columns - changed_columns):
            input_hold = GateDecision("held", reason, code=ReasonCode.SUSPECTED_LEAKAGE)
        # The champion was fitted on the outcomes of the edited rows.
        if (is_new := ~matching.edited[indices]).sum() >= MIN_COMPARISON_ROWS:
            sample = sample if is_new.all() else challenger.load_sample(row_indices[is_new])
            predictions = champion.predict_new_rows(readable_table)[:, is_new]
            unseen = PairedComparison.from_evaluators(challenger, champion, sample, predictions)

    if (margin := settings.skill_margin) is None:
        margin = compute_default_margin(champion.oof_skill.value, challenger.rows.n_rows)
    if hold := run_column_checks(challenger, champion, changed_columns, missing_columns, margin) or input_hold:
        return Comparison(hold, drift)
    compare_matched_rows = partial(_compare_on_matched_rows, challenger, champion, matching)
    decision = decide_promotion(challenger, champion, unseen, compare_matched_rows, margin)
    # The champion's skill is out of sample only if the rows are known to be new, and valid only if it can read them.
    if not matching.is_identifiable or missing_columns or champion.rows.max_time is not None:
        decision = replace(decision, forward_skill=None)
    return Comparison(decision, drift)


def _list_retyped_columns(champion: Version, settings: Settings) -> set[str]:
    old_settings = champion.manifest["settings"]
    old_types = dict.fromkeys(old_settings.get("categorical", ()), "text") | old_settings.get("types", {})
    return {name for name, _ in old_types.items() ^ settings.column_types.items()}


def _blank_columns(table: FrameAdapter, columns: set[str]) -> FrameAdapter:
    return table.override_columns(dict.fromkeys(columns, pa.nulls(table.n_rows)))


def _find_unreadable_columns(plan: Plan, table: FrameAdapter) -> set[str]:
    """Return the columns used by `plan` that are absent from `table` or have an incompatible type."""

    def is_readable(column: str) -> bool:
        try:
            table.require_columns([column], "needed by the plan")
            read_inputs(table, [input_ for input_ in plan.used_inputs if input_.column == column])
        except CrossframeError:
            return False
        return True

    return {column for column in {input_.column for input_ in plan.used_inputs} if not is_readable(column)}


def _compare_on_matched_rows(
    challenger: VersionEvaluator, champion: VersionEvaluator, matching: RowMatching
) -> PairedComparison | None:
    """Compare out-of-fold predictions for the rows of both cross-frames. None if the splits differ or rows are few."""
    splits = [evaluator.rows.version.split for evaluator in (challenger, champion)]
    if len({split and (split.name, split.by) for split in splits}) > 1:
        return None
    old, new = matching.old, matching.new
    is_weighted = (new.weight[matching.new_indices] > 0) & (old.weight[matching.old_indices] > 0)
    pairs = np.stack(  # [champion or challenger, pair]
        [old.row_indices[matching.old_indices[is_weighted]], new.row_indices[matching.new_indices[is_weighted]]]
    )
    for side, evaluator in enumerate((champion, challenger)):
        pairs = pairs[:, np.argsort(pairs[side])]
        pairs = pairs[:, evaluator.rows.subsample_indices(pairs[side], _MAX_ROWS)]
    if pairs.shape[1] < MIN_COMPARISON_ROWS:
        return None
    order = np.argsort(pairs[0])  # load_sample requires sorted indices.
    predictions = champion.predict_training_rows(champion.load_sample(pairs[0, order]))[:, np.argsort(order)]
    return PairedComparison.from_evaluators(challenger, champion, challenger.load_sample(pairs[1]), predictions)
