"""Measure a version's logged predictions against the labels in a later version's training rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from crossframe.gate.evaluation import VersionEvaluator
from crossframe.gate.promotion import MIN_COMPARISON_ROWS, align_to_targets, compute_default_margin
from crossframe.gate.training_rows import TrainingRows, is_in
from crossframe.io.parquet import read_parquet, read_parquet_metadata
from crossframe.modelling.metrics import compute_metrics
from crossframe.registry.prediction_log import read_logged_rates
from crossframe.registry.state import LiveMetrics
from crossframe.registry.version import Version
from crossframe.utils.arrays import Hashes

_MAX_ROWS = 100_000


def measure_live_metrics(version: Version, labelled: Version, margin: float | None) -> LiveMetrics | None:
    """Return None if too few of the logged keys are in `labelled`, apart from those that `version` was trained on."""
    outcome, new_outcome = version.plan.outcome, labelled.plan.outcome
    is_comparable = (outcome.columns, outcome.kind) == (new_outcome.columns, new_outcome.kind)
    if (
        version.model is None
        or not is_comparable
        or version.manifest["settings"]["key"] != labelled.manifest["settings"]["key"]
    ):
        return None
    log = read_logged_rates(version.folder)
    for hashes in _iter_key_hashes(version):
        log = log[~is_in(log.index.to_numpy(), hashes)]
    positions = [log.index.get_indexer(pd.Index(hashes)) for hashes in _iter_key_hashes(labelled)]
    log_positions = np.concatenate([np.empty(0, np.intp), *positions])
    row_indices = np.flatnonzero(log_positions >= 0)[-_MAX_ROWS:]
    if len(row_indices) < MIN_COMPARISON_ROWS:
        return None
    sample = VersionEvaluator(TrainingRows(labelled)).load_sample(row_indices)
    if not sample.weights.any():
        return None
    ensemble = version.model.ensemble
    predictions = align_to_targets(log.to_numpy()[log_positions[row_indices]].T, outcome, new_outcome)
    baseline = align_to_targets(ensemble.baseline[:, None], outcome, new_outcome)
    metrics = compute_metrics(outcome.kind, sample.outcome, predictions, sample.weights, baseline[:, 0])
    skill = sample.compute_loss_reduction(baseline, predictions, baseline, recalibrate=outcome.kind == "survival")
    validated_skill = ensemble.summary["metrics"][ensemble.summary["name"]]["skill"]
    margin = compute_default_margin(validated_skill, version.entry.rows) if margin is None else margin
    return LiveMetrics(
        rows=len(row_indices),
        metrics=metrics,
        validated_skill=validated_skill,
        has_fallen=skill.upper_bound < validated_skill - margin,
    )


def _iter_key_hashes(version: Version) -> Iterator[Hashes]:
    for file in version.files("rows"):
        if "key" in read_parquet_metadata(file).schema.names:
            yield read_parquet(file)["key"].to_numpy()
