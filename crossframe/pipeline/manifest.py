"""Describe a design as JSON-compatible values, for a version's manifest and for reports."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from crossframe.pipeline.select import Selection
from crossframe.prediction.ensemble import Ensemble
from crossframe.release import RELEASE
from crossframe.settings import Settings
from crossframe.training.label_maturity import Maturity


def describe_labels(maturity: Maturity | None, mature_count: int) -> dict[str, Any] | None:
    return None if maturity is None else asdict(maturity) | {"description": maturity.describe(mature_count)}


def describe_design(
    selection: Selection,
    settings: Settings,
    audit: str,
    data: str,
    created: datetime,
    labels: dict[str, Any] | None,
    ensemble: Ensemble | None,
) -> dict[str, Any]:
    return {
        "created": created.isoformat(timespec="seconds"),
        "data": data,
        "settings": settings.model_dump(mode="json"),
        "crossframe": RELEASE,
        "outcome": str(selection.plan.outcome),
        "split": asdict(selection.split) | {"description": str(selection.split)},
        "roles": selection.plan.roles,
        "learns_from": ["".join(map(str, mask_row)) for mask_row in selection.train_fold_mask.astype(int).tolist()],
        "audit": audit,
        "dropped": selection.dropped,
        "warnings": [warning.message for warning in selection.warnings],
        "revealing_inputs": list(selection.revealing_inputs),
        "runaway_rate": selection.runaway_rate,
        "labels": labels,
        "model": ensemble and ensemble.summary,
        "columns": selection.plan.columns,
        "additions": selection.drop_column_importance,
    }
