"""Tasks that compare a candidate with the current version."""

from contextlib import suppress

from prefect import get_run_logger

from crossframe.errors import CorruptVersionError, CrossframeError
from crossframe.gate.comparison import Comparison, TrainingData, compare_versions
from crossframe.gate.live_metrics import measure_live_metrics
from crossframe.gate.training_rows import TrainingRows
from crossframe.io import paths
from crossframe.io.sources import resolve_source
from crossframe.options import ReadOptions
from crossframe.pipeline.workspace import Ref
from crossframe.registry.status import format_live_metrics
from crossframe.registry.version import Version
from crossframe.registry.writable import WritableStore
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.tasks.cache import Cache
from crossframe.tasks.decorators import io_task


@io_task("gate")
def run_gate(
    cache: Cache, challenger: Version, promoted: list[Version], data: TrainingData, requires_new_rows: bool
) -> Ref[Comparison]:
    return cache.save(compare_versions(challenger, promoted, data, requires_new_rows))


@io_task("find-batch")
def describe_drifted_batch(version: Version, batch: str | None, scratch_directory: str, read: ReadOptions) -> str:
    """Describe whether `batch` is in the training data of `version`. If it is not, retraining cannot fix the drift."""
    remedy = "Retraining helps once its rows, with their outcomes, are added to the training data."
    unknown_message = f"The drifted batch may not be in the training data. {remedy}"
    if not batch:
        return unknown_message
    try:
        partition = resolve_source(batch).take_snapshot(f"{scratch_directory}/batch", None).partitions[0]
        frame = FrameAdapter(partition.read(read, version.plan.expected))
        overlap_fraction = TrainingRows(version).compute_overlap_fraction(frame)
    except CrossframeError, FileNotFoundError:
        return unknown_message
    subject = f"The drifted batch {paths.get_file_name(batch)!r}"
    return (
        f"{subject} is in the training data."
        if overlap_fraction > 0.9
        else f"{subject} is not in the training data. {remedy}"
    )


@io_task("measure-predictions")
def record_live_metrics(versions: list[Version], labelled: Version, margin: float | None) -> None:
    """Measure the logged predictions of `versions` on the labels that `labelled` was trained on."""
    for version in versions:
        with suppress(CorruptVersionError):  # A corrupt version must not block the training of its replacement.
            if live := measure_live_metrics(version, labelled, margin):
                WritableStore(version.store).record_live_metrics(version, live)
                get_run_logger().info("Live predictions of %s: %s.", version, format_live_metrics(live))
