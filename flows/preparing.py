"""The prepare and predict flows: apply a plan or a model to new data, and report how far that data has drifted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from prefect import get_run_logger

from crossframe.errors import format_list, format_value
from crossframe.flows.decorator import FlowOutcome, crossframe_flow
from crossframe.flows.runtime import build_partition_calls, open_run
from crossframe.io import paths
from crossframe.io.leases import get_scratch_path
from crossframe.io.overwrites import check_no_overwrite
from crossframe.io.partitions import Partition
from crossframe.io.write import check_writable
from crossframe.monitoring.drift import DriftReport, check_limits, report_drift
from crossframe.options import DEFAULT_STORE, DriftLimits, ReadOptions, RunOptions
from crossframe.registry.writable import WritableStore
from crossframe.tasks import artifacts, events, preparing, reading
from crossframe.tasks.decorators import Call
from crossframe.tasks.deployment_record import PREDICT_FLOW, PREPARE_FLOW, get_current_deployment, get_record
from crossframe.utils.data_warnings import deduplicate_warnings


@dataclass(frozen=True)
class Prepared:
    """What the prepare and predict flows return.

    Attributes
    ----------
    path : str
        The output file, directory or table.
    plan : str
        The plan that was used: NAME@VERSION, or the path of its file.
    rows : int
        How many rows were written.
    drift : DriftReport
        How they differ from the training data.
    warnings : list of str
        Skipped rows, unseen levels, and any sign that these are the training rows.
    """

    path: str
    plan: str
    rows: int
    drift: DriftReport
    warnings: list[str]


def _format_run_name(action: str, parameters: Mapping[str, Any]) -> str:
    if "data" not in parameters:
        return action
    return f"{action}-{paths.get_file_name(paths.to_absolute(parameters['data']))}"


@crossframe_flow(PREPARE_FLOW, partial(_format_run_name, "prepare"))
def prepare_flow(
    data: str,
    plan: str,
    out: str,
    store: str = DEFAULT_STORE,
    read: ReadOptions = ReadOptions(),
    drift: DriftLimits = DriftLimits(),
    options: RunOptions = RunOptions(),
    table_schema: Any = None,
) -> FlowOutcome[Prepared]:
    """Treat new data with a plan, and emit an event if it has drifted past the limits.

    Args:
        data: A file, a directory or glob of partitions, or a database as URL#TABLE or URL#QUERY.
        plan: NAME for the current version, NAME@VERSION to pin one, or a plan file.
        out: A Parquet, Feather, CSV or TSV file, a directory for Parquet partitions, or a database as URL#TABLE.
        store: The directory or URL that holds plans and the cache.
        read: Options for parsing the data.
        drift: How far the data may differ from the training data.
        options: Options for the run, such as its runner and workers.
        table_schema: Your own pandera schema, as module:name or a YAML file.
    """
    return _run_batch(data, preparing.resolve_plan(plan, store), out, store, read, drift, options, table_schema)


@crossframe_flow(PREDICT_FLOW, partial(_format_run_name, "predict"))
def predict_flow(
    data: str,
    plan: str,
    out: str,
    store: str = DEFAULT_STORE,
    read: ReadOptions = ReadOptions(),
    drift: DriftLimits = DriftLimits(),
    options: RunOptions = RunOptions(),
    table_schema: Any = None,
) -> FlowOutcome[Prepared]:
    """Predict for new data with a version's model, log the predictions, and emit an event if the data has drifted.

    Args:
        data: A file, a directory or glob of partitions, or a database as URL#TABLE or URL#QUERY.
        plan: NAME for the current version, or NAME@VERSION to pin one.
        out: A Parquet, Feather, CSV or TSV file, a directory for Parquet partitions, or a database as URL#TABLE.
        store: The directory or URL that holds plans and the cache.
        read: Options for parsing the data.
        drift: How far the data may differ from the training data.
        options: Options for the run, such as its runner and workers.
        table_schema: Your own pandera schema, as module:name or a YAML file.
    """
    return _run_batch(data, preparing.resolve_model(plan, store), out, store, read, drift, options, table_schema)


def _run_batch(
    data: str,
    plan_reference: preparing.PlanReference,
    out: str,
    store: str,
    read: ReadOptions,
    drift: DriftLimits,
    options: RunOptions,
    table_schema: Any,
) -> FlowOutcome[Prepared]:
    data, out = paths.to_absolute(data), paths.to_absolute(out)
    loaded_plan = plan_reference.load()
    feature_types = [] if plan_reference.model_version else [loaded_plan.dtype] * len(loaded_plan.features)
    _check_output(data, plan_reference, out, store, [*feature_types, *["string"] * len(loaded_plan.keep)])
    action = "Predicted" if plan_reference.model_version else "Prepared"
    check_limits(loaded_plan, drift)
    output_directory = None if paths.is_database(out) else out.rsplit("/", 1)[0]
    with open_run(plan_reference.name or "plan-file", store, options, output_directory) as run:
        run.report_progress(0, "Preparing")
        partitions = reading.locate_data(data, run.scratch_directory, options.partition_rows).partitions
        is_single_file = len(partitions) == 1 and preparing.is_file_output(out)
        staging = (
            f"{run.scratch_directory}/prepared"
            if output_directory is None
            else get_scratch_path(output_directory, run.lease)
        )

        def build_call(partition: Partition, index: int) -> Call[preparing.PreparedPartition]:
            file_name = paths.get_file_name(out) if is_single_file else f"part-{index:05d}.parquet"
            return preparing.prepare_partition.build_call(
                run.cache, partition, read, plan_reference, table_schema, f"{staging}/{file_name}"
            )

        results = run.map_calls(build_partition_calls("prepare", partitions, build_call))
        report = report_drift(loaded_plan, [run.cache.load(result.drift_counts) for result in results], drift)
        run.submit_report(artifacts.show_drift, run.name, report)
        unique_warnings = deduplicate_warnings(warning for result in results for warning in result.warnings)
        warnings = [warning.message for warning in unique_warnings]
        for warning in warnings:
            get_run_logger().warning("%s", warning)
        if report.drifted and plan_reference.name:
            payload = {
                "version": plan_reference.version,
                "data": data,
                "columns": report.drifted[:100],
                "reason": _format_drift_summary(report),
            }
            run.submit_report(events.emit_event, events.DATA_DRIFTED, plan_reference.name, run.store.get_id(), payload)

        for error in (result.error for result in results if result.error):
            raise error
        preparing.commit_output(staging, out, plan_reference, is_single_file)
        prepared = Prepared(out, str(plan_reference), sum(result.row_count for result in results), report, warnings)
        summary = {"plan": prepared.plan, "rows": f"{prepared.rows:,}", "data": data, "output": out}
        run.submit_report(artifacts.show_table, run.name, action.lower(), f"What was {action.lower()}.", [summary])
        run.report_progress(100, action)
    message = f"{action} {prepared.rows:,} rows with {plan_reference}, into {out}."
    plan_label = prepared.plan if plan_reference.name else paths.get_file_name(prepared.plan)
    if report.drifted:
        return FlowOutcome(
            prepared,
            "Drifted",
            f"Drift: {_format_drift_summary(report)}. {message}",
            should_raise=options.strict,
            summary=f"{plan_label}, drift in {format_list(report.drifted, 3)}",
        )
    return FlowOutcome(prepared, "Completed", message, summary=f"{plan_label}, {prepared.rows:,} rows")


def _format_drift_summary(report: DriftReport) -> str:
    drifted = report.columns[report.columns["drifted"]]
    if not report.rows:
        return "the batch is empty"
    summary = ", ".join(f"{format_value(row.column)} ({row.reasons})" for row in drifted.head(5).itertuples())
    return f"{summary} and {len(drifted) - 5} more" if len(drifted) > 5 else summary


def _check_output(
    data: str, plan_reference: preparing.PlanReference, out: str, store: str, column_types: list[str]
) -> None:
    """Check that `out` is writable and overwrites no input or store file."""
    record = get_record(get_current_deployment())
    check_no_overwrite(out, [data, plan_reference.path, *(record.protected_paths if record else [])])
    for root in {paths.to_absolute(store), plan_reference.store or paths.to_absolute(store)}:
        check_no_overwrite(out, WritableStore(root).list_protected_paths())
    if paths.is_database(out) or PurePosixPath(out).suffix:
        check_writable(out, column_types)
    else:
        preparing.check_output_directory(out)
