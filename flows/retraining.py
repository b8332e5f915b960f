"""The retrain flow: train a candidate, and promote it only if it passes the gate."""

from collections.abc import Mapping
from typing import Any, Literal

from crossframe.errors import CrossframeError
from crossframe.flows.build import find_or_build_version, finish_run, make_request
from crossframe.flows.decorator import FlowOutcome, crossframe_flow
from crossframe.flows.run_queue import coalesce_queued_runs
from crossframe.flows.runtime import Run, open_run
from crossframe.options import DEFAULT_STORE, ReadOptions, RunOptions
from crossframe.registry.prediction_log import list_prediction_logs
from crossframe.registry.version import Version
from crossframe.settings import Settings
from crossframe.tasks import artifacts, gating, publishing
from crossframe.tasks.deployment_record import RETRAIN_FLOW
from crossframe.tasks.publishing import TrainingRequest


def _format_run_name(parameters: Mapping[str, Any]) -> str:
    return f"retrain-{parameters.get('name')}-on-{parameters.get('cause', 'request')}"


@crossframe_flow(RETRAIN_FLOW, _format_run_name)
def retrain_flow(
    data: str,
    name: str,
    settings: Settings = Settings(),
    store: str = DEFAULT_STORE,
    read: ReadOptions = ReadOptions(),
    options: RunOptions = RunOptions(),
    table_schema: Any = None,
    cause: Literal["request", "schedule", "arrival", "drift", "restart"] = "request",
    batch: str | None = None,
) -> FlowOutcome[Version]:
    """Train on the data as it is now. The new version is promoted unless it fails a data check or performs worse.

    The flow is idempotent: data and settings that were already trained on create no new version.

    Args:
        data: A file, a directory or glob of partitions, or a database as URL#TABLE or URL#QUERY.
        name: The plan's name in the store.
        settings: How to treat the table.
        store: The directory or URL that holds plans and the cache.
        read: Options for parsing the data.
        options: Options for the run, such as its runner and workers.
        table_schema: Your own pandera schema, as module:name or a YAML file.
        cause: What started this run.
        batch: The batch that drifted, if the cause is drift.
    """
    if settings.outcome is not None and not options.write_cross_frame:
        raise CrossframeError("The gate fits its model on the cross-frame. Leave write_cross_frame on, or use train.")
    with open_run(name, store, options) as run:
        drifted_batches = [batch] if cause == "drift" else []
        drifted_batches += coalesce_queued_runs()
        request = make_request(run, data, read, settings, table_schema)
        # Only new data can cure drift. Other settings or code would change the live version, and could loop forever.
        needs_new_data = cause == "drift"
        version = find_or_build_version(run, request, ignore_settings=needs_new_data)
        is_gated = not needs_new_data or version.entry.status == "candidate"
        was_decided = is_gated and _apply_promotion_gate(run, request, version, needs_new_data)
        _monitor_predictions(run, version, settings)
        note = (
            gating.describe_drifted_batch(version, drifted_batches[-1], run.scratch_directory, read)
            if drifted_batches
            else ""
        )
        return finish_run(run, version, was_decided, note)


def _monitor_predictions(run: Run, labelled: Version, settings: Settings) -> None:
    """Record the live metrics of each version that has logged predictions, on the labels in `labelled`."""
    candidates = run.store.versions(run.name) if settings.key else []
    if versions := [version for version in candidates if list_prediction_logs(version.folder)]:
        gating.record_live_metrics(versions, labelled, settings.skill_margin)
        run.submit_registry_updates()


def _apply_promotion_gate(run: Run, request: TrainingRequest, version: Version, requires_new_rows: bool) -> bool:
    """Gate an undecided `version`, retrying if the current version changes. Return whether this call decided it."""
    while (state := run.store.read_state(run.name)).is_undecided(state.get_entry(version.number)):
        run.report_progress(90, "Checking it against the current version")
        promoted = run.store.list_promoted_versions(run.name)
        comparison = gating.run_gate(run.cache, version, promoted, request, requires_new_rows)
        decision = run.cache.load(comparison).decision
        champion = promoted[0] if promoted else None
        if run.store.record_decision(version, champion, decision, request.read_time):
            decided_version = run.store.get(str(version))
            publishing.write_gate_report(run.cache, decided_version, champion, comparison)
            run.submit_report(artifacts.show_gate_decision, decided_version, decision)
            return True
    return False
