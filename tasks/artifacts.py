"""Artifacts for the Prefect UI. User-supplied text goes only into table cells, escaped SVG and code spans."""

import base64
import json
import math
import re
import zlib
from typing import Any
from uuid import UUID

from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run, task_run

from crossframe.monitoring.drift import DriftReport
from crossframe.pipeline.select import Selection
from crossframe.registry.decision import GateDecision
from crossframe.registry.version import Version
from crossframe.report.formatting import format_display_value, format_records
from crossframe.report.importance import compute_importance, sort_by_score
from crossframe.report.page import render_chart
from crossframe.splits.folds import SplitChoice
from crossframe.tasks.client import is_in_flow_run, open_api_client

_MAX_TABLE_ROWS = 200


def build_artifact_key(name: str, subject: str) -> str:
    """Keys allow no uppercase letters or underscores, so a `name` that has them gets a checksum suffix."""
    slug = re.sub("[^a-z0-9]+", "-", name.lower())
    return f"{slug}-{subject}" if slug == name else f"{slug}-{subject}-{zlib.crc32(name.encode()):08x}"


def create_artifact(artifact_type: str, key: str, description: str, data: str | float) -> UUID:
    """Create an artifact of the current run. Unlike `prefect.artifacts`, the client is synchronous in any context."""
    artifact = ArtifactCreate(
        key=key,
        type=artifact_type,
        description=description,
        data=data,
        flow_run_id=flow_run.id,
        task_run_id=task_run.id,
    )
    with open_api_client() as client:
        return client.create_artifact(artifact).id


def show_progress(name: str, artifact_id: UUID | None, percent: float, message: str) -> UUID:
    """Update the progress artifact, or create it if `artifact_id` is None. Return its ID."""
    if artifact_id is None:
        return create_artifact("progress", build_artifact_key(name, "progress"), message, float(percent))
    with open_api_client() as client:
        client.update_artifact(artifact_id, ArtifactUpdate(description=message, data=float(percent)))
    return artifact_id


def show_table(name: str, subject: str, description: str, rows: list[dict[str, Any]]) -> None:
    if is_in_flow_run():
        table = [
            {column: _format_table_value(value) for column, value in row.items()} for row in rows[:_MAX_TABLE_ROWS]
        ]
        create_artifact("table", build_artifact_key(name, subject), description, json.dumps(table))


def _format_table_value(value: Any) -> Any:
    formatted: Any = format_display_value(value)
    return None if isinstance(formatted, float) and math.isnan(formatted) else formatted  # JSON has no NaN.


def show_image(name: str, subject: str, description: str, media_type: str, content: bytes) -> None:
    data_url = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    create_artifact("markdown", build_artifact_key(name, subject), description, f"![{description}]({data_url})")


def show_audit(name: str, description: str, split: SplitChoice) -> None:
    show_table(name, "audit", "The split, and the leak audit.", [{"split": str(split), "audit": description}])


def show_scores(name: str, selection: Selection) -> None:
    score_frame, dropped = selection.score_frame, selection.dropped
    top_scores = sort_by_score(score_frame).head(_MAX_TABLE_ROWS).dropna(axis=1, how="all")
    leading_columns = [column for column in ("variable", "rsq", "significance", "recommended") if column in top_scores]
    top_scores = top_scores[[*leading_columns, *top_scores.columns.drop(leading_columns)]]
    description = f"The strongest {len(top_scores)} of {len(score_frame)} derived columns."
    show_table(name, "score-frame", description, format_records(top_scores))
    if score_frame["rsq"].notna().any():
        chart = render_chart(compute_importance(score_frame, selection.drop_column_importance))
        show_image(name, "strongest-columns", "The strongest columns.", "image/svg+xml", chart.encode())
    if dropped:
        rows = [{"column": column, "reason": reason} for column, reason in dropped.items()]
        show_table(name, "dropped", "Columns that were left out, and why.", rows)


def show_model(name: str, summary: dict[str, Any]) -> None:
    rows = [{"model": model_name, **metrics} for model_name, metrics in summary["metrics"].items()]
    show_table(name, "model", "The model's out-of-fold metrics, and those of its parts.", rows)


def show_gate_decision(version: Version, decision: GateDecision) -> None:
    measures = {
        "version": str(version),
        "verdict": version.entry.status,
        "reason": version.entry.reason,
        "rows that the current version never saw": decision.n_rows or None,
        "this version's skill on them": decision.candidate_skill,
        "the current version's skill on them": decision.forward_skill,
        "standard error of the difference": decision.standard_error,
    }
    rows = [{"measure": measure, "value": value} for measure, value in measures.items() if value is not None]
    show_table(version.name, "gate", "The gate's verdict.", rows)


def show_drift(name: str, report: DriftReport) -> None:
    ranked = report.columns.sort_values(["drifted", "shift"], ascending=False)
    description = f"Drift from the training data: {len(report.drifted)} of {len(ranked)} columns are past the limits."
    show_table(name, "drift", description, format_records(ranked))
