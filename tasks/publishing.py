"""Tasks that stage a version, report on it and publish it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
from prefect import get_run_logger
from prefect.runtime import flow_run

from crossframe.errors import CorruptVersionError
from crossframe.gate.comparison import Comparison, TrainingData
from crossframe.io import checksums, paths
from crossframe.io.write import write_table
from crossframe.pipeline.alignment import FixedColumn
from crossframe.pipeline.manifest import describe_design, describe_labels
from crossframe.pipeline.select import Selection
from crossframe.pipeline.workspace import ContextRefs, Ref
from crossframe.plan.serialization import serialize_plan
from crossframe.prediction.ensemble import Ensemble
from crossframe.prediction.storage import serialize_ensemble
from crossframe.registry.state import Entry, get_utc_now
from crossframe.registry.store import Store
from crossframe.registry.version import Version, compute_content_digest
from crossframe.registry.writable import WritableStore
from crossframe.report.effects.table import build_effect_tables
from crossframe.report.page import render_report
from crossframe.settings import FitSettings
from crossframe.table.outcome import Outcome
from crossframe.tasks.assembling import FileDigests
from crossframe.tasks.cache import Cache, compute_code_digest
from crossframe.tasks.decorators import io_task
from crossframe.training.label_maturity import Maturity


@dataclass(frozen=True)
class TrainingRequest(TrainingData):
    """The inputs of one training run.

    `fixed_columns` are the columns that `same_columns` requires. `input_digest` covers the data, the settings and the
    code, and is None if a setting is uncacheable. `delta_version` is the version that was read from a Delta table.
    """

    data_digest: str
    fixed_columns: Ref[Sequence[FixedColumn]]
    input_digest: str | None
    delta_version: int | None


@io_task("find-published")
def find_published_version(store: str, name: str, request: TrainingRequest, ignore_settings: bool) -> Version | None:
    """Return an intact version with the same `input_digest` or, if `ignore_settings`, the same `data_digest`.

    The gate matches rows by position, so an undecided version must also have the same partition order.
    """
    state = WritableStore(store).read_state(name)
    digests = [partition.digest for partition in request.partitions]
    for version in sorted(Store(store).versions(name), key=lambda version: (version.is_current, version.number))[::-1]:
        entry = version.entry
        is_match = (request.input_digest and entry.recipe == request.input_digest) or (
            ignore_settings and entry.data == request.data_digest
        )
        if not (is_match and version.is_whole()):
            continue
        is_in_order = [partition["digest"] for partition in version.manifest["partitions"]] == digests
        if is_in_order or entry.status == "promoted" or not state.is_undecided(state.get_entry(version.number)):
            get_run_logger().info("%s was made from this data and these settings, so there is no new version.", version)
            return version
    return None


@io_task("write-plan")
def write_plan(cache: Cache, selection_ref: Ref[Selection], staging: str) -> FileDigests:
    selection = cache.load(selection_ref)
    paths.write_bytes(f"{staging}/plan.json", serialize_plan(selection.plan))
    write_table([selection.score_frame], f"{staging}/score_frame.parquet")
    return {
        file_name: checksums.compute_file_digest(f"{staging}/{file_name}")
        for file_name in ("plan.json", "score_frame.parquet")
    }


@io_task("write-model")
def write_model(cache: Cache, ensemble: Ref[Ensemble], staging: str) -> FileDigests:
    files = serialize_ensemble(cache.load(ensemble))
    for file_name, content in files.items():
        paths.write_bytes(f"{staging}/{file_name}", content)
    return {file_name: checksums.compute_digest(content) for file_name, content in files.items()}


@io_task("explain")
def write_effects(
    cache: Cache, refs: ContextRefs, settings: FitSettings, selection_ref: Ref[Selection], staging: str
) -> FileDigests:
    selection = cache.load(selection_ref)
    tables = build_effect_tables(cache.load_context(refs, settings), selection.plan, selection.drop_column_importance)
    for stem, table in tables.items():
        write_table([table], f"{staging}/{stem}.parquet")
    return {f"{stem}.parquet": checksums.compute_file_digest(f"{staging}/{stem}.parquet") for stem in tables}


@io_task("stage")
def stage_version(
    cache: Cache,
    name: str,
    staging: str,
    files: FileDigests,
    selection_ref: Ref[Selection],
    audit_description: Ref[str],
    request: TrainingRequest,
    empty_keys: list[str],
    maturity: Maturity | None,
    ensemble: Ref[Ensemble] | None,
) -> Version:
    """Write the manifest into `staging`. `empty_keys` identifies the partitions that have no mature rows."""
    selection = cache.load(selection_ref)
    created = get_utc_now()
    labels = describe_labels(maturity, selection.plan.training_rows)
    manifest = {
        "name": name,
        **describe_design(
            selection,
            request.settings,
            cache.load(audit_description),
            request.data,
            created,
            labels,
            cache.load(ensemble) if ensemble else None,
        ),
        "partitions": [
            {"path": partition.name, "digest": partition.digest, "row_groups": partition.row_groups}
            for partition in request.partitions
        ],
        "delta_version": request.delta_version,
        "read": request.read_options.model_dump(mode="json"),
        "code": compute_code_digest(),
        "flow_run": flow_run.id,
        "empty": empty_keys,
        "files": files,
    }
    paths.write_bytes(f"{staging}/manifest.json", json.dumps(manifest, indent=1).encode())
    entry = Entry(
        folder=staging.rsplit("/", 1)[1],
        created=created,
        data_read=request.read_time,
        data=request.data_digest,
        recipe=request.input_digest,
        content=compute_content_digest(manifest),
        rows=selection.plan.training_rows,
        columns=len(selection.plan.columns),
        sources=[request.data],
    )
    return Version(name, entry, staging, is_current=False)


@io_task("report")
def write_report(cache: Cache, staged_version: Version, selection_ref: Ref[Selection], current: Version | None) -> None:
    selection = cache.load(selection_ref)
    for warning in selection.warnings:
        get_run_logger().warning("%s", warning.message)
    paths.write_bytes(
        staged_version.report_path, _render_version_report(staged_version, selection.plan.outcome, current).encode()
    )


@io_task("report-verdict")
def write_gate_report(cache: Cache, version: Version, champion: Version | None, comparison: Ref[Comparison]) -> None:
    """Rewrite a version's report to include the gate's comparison."""
    page = _render_version_report(version, version.plan.outcome, champion, cache.load(comparison).drift)
    WritableStore(version.store).replace_report(version, page)


def _render_version_report(
    version: Version, outcome: Outcome, previous_version: Version | None, drift: pd.DataFrame | None = None
) -> str:
    previous = None
    with suppress(CorruptVersionError):  # A corrupt version must not block the training of its replacement.
        previous = None if previous_version is None else (str(previous_version), previous_version._diagnostics)
    return render_report(version.name, outcome, version._diagnostics, previous, drift)


@io_task("publish")
def publish_version(store: str, staged_version: Version) -> Version:
    version = WritableStore(store).publish(staged_version.name, staged_version.folder, staged_version.entry)
    get_run_logger().info("%s %s, in %r.", "Saved" if version.is_new else "The result equals", version, version.folder)
    return version
