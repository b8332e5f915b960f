"""What the train and retrain flows share, from locating the data to publishing a version."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prefect import get_run_logger

from crossframe.coders.registry import check_coders
from crossframe.errors import CorruptVersionError, CrossframeError
from crossframe.flows.decorator import FlowOutcome
from crossframe.flows.executor import TaskExecutor
from crossframe.flows.partitioned import PartitionedSource, summarize_partitions
from crossframe.flows.runtime import Run, build_partition_calls
from crossframe.io import paths
from crossframe.io.partitions import Partition
from crossframe.options import ReadOptions, RunOptions
from crossframe.pipeline.alignment import FixedColumn, get_fixed_columns
from crossframe.pipeline.select import Selection
from crossframe.pipeline.sequence import DesignRefs, fit_and_select, split_and_summarize
from crossframe.pipeline.workspace import ContextRefs, Ref
from crossframe.registry.state import ReasonCode, get_utc_now
from crossframe.registry.status import format_live_status, format_promotion_columns, format_reason_code
from crossframe.registry.version import Version, format_plans_command
from crossframe.settings import Settings
from crossframe.splits.auto_split import create_split
from crossframe.table.roles import format_roles
from crossframe.tasks import artifacts, assembling, publishing, reading
from crossframe.tasks.cache import Cache, compute_cache_key
from crossframe.tasks.decorators import Call
from crossframe.tasks.deployment_record import MANAGE_FLOW, get_current_deployment, get_record
from crossframe.tasks.publishing import TrainingRequest
from crossframe.tasks.status_artifact import show_links
from crossframe.training.label_maturity import Maturity

_MAX_FULL_TABLE_CACHE_BYTES = 4_000_000_000


@dataclass(frozen=True)
class _FullTableSource:
    refs: ContextRefs
    validated: reading.ValidatedTableRefs
    maturity: Maturity | None


def make_request(run: Run, data: str, read: ReadOptions, settings: Settings, schema: Any) -> TrainingRequest:
    """Take a snapshot of `data`, check it against the user's `schema`, and compute the digest of the run's inputs."""
    check_coders(settings)
    data = paths.to_absolute(data)
    read_time = get_utc_now()
    snapshot = reading.locate_data(data, run.scratch_directory, run.options.partition_rows)
    if schema is not None:
        calls = build_partition_calls(
            "check-schema",
            snapshot.partitions,
            lambda partition, _: reading.check_user_schema.build_call(partition, read, settings, schema),
        )
        run.map_calls(calls)
    current = run.store.current(run.name) if run.options.same_columns else None
    fixed_columns: Ref[Sequence[FixedColumn]] = run.cache.save(_get_fixed_columns(current) if current else ())
    input_digest = compute_cache_key(
        "recipe", snapshot.digest, read, settings, run.options.write_cross_frame, fixed_columns
    )
    return TrainingRequest(
        data,
        read_time,
        snapshot.partitions,
        read,
        settings,
        snapshot.digest,
        fixed_columns,
        input_digest,
        snapshot.delta_version,
    )


def _get_fixed_columns(current: Version) -> tuple[FixedColumn, ...]:
    try:
        return get_fixed_columns(current.plan)
    except CorruptVersionError as error:
        raise CrossframeError(
            f"same_columns needs the current version's plan: leave it out this once. {error}"
        ) from None


def find_or_build_version(run: Run, request: TrainingRequest, ignore_settings: bool = False) -> Version:
    """Return the published version that matches `request`, or else build one and publish it as a candidate."""
    version = publishing.find_published_version(run.store.root, run.name, request, ignore_settings)
    if version is None:
        staged_version, selection = _build_version(run, request)
        publishing.write_report(run.cache, staged_version, selection, run.store.current(run.name))
        run.wait_for_background()
        version = publishing.publish_version(run.store.root, staged_version)
    run.store.record_source(version, request.data)
    return version


def finish_run(run: Run, version: Version, was_decided: bool, note: str = "") -> FlowOutcome[Version]:
    """Apply retention, publish the registry's events if `was_decided`, and return the run's outcome."""
    version = replace(run.store.get(str(version)), is_new=version.is_new)
    state_name, message = _describe_outcome(run, version, was_decided)
    if keep_count := run.options.keep_versions:
        for expired in run.store.apply_retention(run.name, keep_count, protected_version=version):
            get_run_logger().info("Deleted %s.", expired)
    if was_decided:
        run.report_progress(100, state_name)
        run.submit_registry_updates()
    run.submit_report(show_links, version)
    is_failed = state_name in ("Rejected", "Held")
    reason = "unchanged" if state_name == "Unchanged" else format_reason_code(version.entry.reason_code)
    return FlowOutcome(
        version,
        state_name,
        f"{note} {message}".strip(),
        is_failed,
        is_failed and run.options.strict,
        summary=f"{version}, {reason}",
    )


def _describe_outcome(run: Run, version: Version, was_decided: bool) -> tuple[str, str]:
    """Return the name and the message of the run's final state."""
    entry = version.entry
    if version.is_current and was_decided:
        return "Promoted", f"{version} is now live: {entry.reason}. {format_promotion_columns(run.store, version)}"
    live_status = format_live_status(run.store, run.name)
    if entry.status == "promoted" or (entry.reason_code == ReasonCode.ROLLED_BACK and not was_decided):
        if version.is_current:
            return "Unchanged", f"Nothing has changed. {live_status}"
        return "Unchanged", f"This data made {version}, which a person replaced. {live_status}"
    if entry.reason_code == ReasonCode.NO_NEW_ROWS:
        return "Unchanged", f"No row is new. {live_status}"
    state_name = "Superseded" if entry.reason_code == ReasonCode.SUPERSEDED else entry.status.capitalize()
    message = f"{version} was {entry.status}: {entry.reason}. {live_status}"
    if state_name == "Held" and get_record(get_current_deployment()):
        message += f" The Artifacts tab links to the report, and to {MANAGE_FLOW}/{run.name}, which approves versions."
    if state_name == "Held" and (command := format_plans_command("promote", version)) not in message:
        message += f" To accept it as it is: {command}"
    return state_name, message


def configure_full_table_cache(cache: Cache, options: RunOptions) -> Cache:
    """Raise the cache's memory limit for the thread runner, which holds the whole table until the run ends anyway."""
    return replace(cache, max_memory_bytes=_MAX_FULL_TABLE_CACHE_BYTES) if options.runner == "threads" else cache


def _build_version(run: Run, request: TrainingRequest) -> tuple[Version, Ref[Selection]]:
    """Run the design, and return the staged, unpublished version with its selection."""
    run.report_progress(0, "Validating and splitting")
    source = _summarize_full_table(run, request) if len(request.partitions) == 1 else summarize_partitions(run, request)
    design = fit_and_select(TaskExecutor(run), source.refs, request.settings, request.fixed_columns)
    selection = run.cache.load(design.selection)
    if source.maturity:
        get_run_logger().info("%s", source.maturity.describe(selection.plan.training_rows))
    get_run_logger().info("Split: %s", selection.split)
    get_run_logger().info("Roles: %s", format_roles(selection.plan.roles))
    if selection.safeguards:
        get_run_logger().info("%s", selection.safeguards)
    run.report_progress(70, "Assembling the cross-frame")
    return _stage_version(run, request, source, design), design.selection


def _summarize_full_table(run: Run, request: TrainingRequest) -> _FullTableSource:
    run.cache = configure_full_table_cache(run.cache, run.options)
    settings = request.settings
    split = create_split(settings)
    validated = reading.validate_table(
        run.cache, request.partitions[0], request.read_options, settings, reading.should_hold_out_groups(settings)
    )
    refs = split_and_summarize(TaskExecutor(run), validated.spec, validated.table, split, settings)
    return _FullTableSource(refs, validated, run.cache.load(validated.maturity))


def _stage_version(
    run: Run, request: TrainingRequest, source: _FullTableSource | PartitionedSource, design: DesignRefs
) -> Version:
    """Write the version's files into its staging directory."""
    cache = run.cache
    selection = cache.load(design.selection)
    staging = run.store.get_staging_directory(run.lease)
    plan_files = run.submit_background(publishing.write_plan, cache, design.selection, staging)
    run.submit_report(artifacts.show_audit, run.name, cache.load(design.audit_description), selection.split)
    run.submit_report(artifacts.show_scores, run.name, selection)
    effects_files = run.submit_background(
        publishing.write_effects, cache, source.refs, request.settings, design.selection, staging
    )
    empty_keys: set[str] = set()
    if isinstance(source, PartitionedSource):
        effects_files.result()
        cache.shared_context.clear()  # The sample and a partition must not be in memory together.
        empty_keys = {partition.key for partition in request.partitions}
        empty_keys -= {partition.key for partition in source.nonempty_partitions}
    row_files = _write_cross_frame(run, request, source, design, staging) if run.options.write_cross_frame else {}
    files = row_files | plan_files.result() | effects_files.result()
    if design.ensemble:
        files |= publishing.write_model(cache, design.ensemble, staging)
        run.submit_report(artifacts.show_model, run.name, cache.load(design.ensemble).summary)
    return publishing.stage_version(
        cache,
        run.name,
        staging,
        files,
        design.selection,
        design.audit_description,
        request,
        sorted(empty_keys),
        source.maturity,
        design.ensemble,
    )


def _write_cross_frame(
    run: Run, request: TrainingRequest, source: _FullTableSource | PartitionedSource, design: DesignRefs, staging: str
) -> assembling.FileDigests:
    cache, read, settings = run.cache, request.read_options, request.settings
    if isinstance(source, _FullTableSource):
        return assembling.assemble_cross_frame(cache, source.refs, settings, design, source.validated, staging)

    def build_call(partition: Partition, index: int) -> Call[assembling.FileDigests]:
        first_row = source.first_rows[index] if source.maturity else None
        return assembling.assemble_partition.build_call(
            cache, partition, read, settings, source.spec_refs, source.baseline, design, staging, index, first_row
        )

    partition_files = run.map_calls(build_partition_calls("assemble", source.nonempty_partitions, build_call))
    digests = {file_name: digest for files in partition_files for file_name, digest in files.items()}
    return assembling.unify_cross_frame(staging, digests) if settings.keep else digests
