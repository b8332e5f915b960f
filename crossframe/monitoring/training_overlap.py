"""Detect when a plan is applied to its own training rows."""

from crossframe.errors import CrossframeError
from crossframe.plan.spec import PlanSpec
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import EncodedColumns, read_inputs
from crossframe.utils.data_warnings import DataWarning, WarningCode

_MIN_OVERLAP_FRACTION = 0.25


def build_training_rows_warning(plan: PlanSpec, frame: FrameAdapter, columns: EncodedColumns) -> DataWarning | None:
    """Return a warning if the table holds a large part of the training rows."""
    if (overlap_fraction := _estimate_training_overlap(plan, frame, columns)) < _MIN_OVERLAP_FRACTION:
        return None
    return DataWarning(
        WarningCode.TRAINING_ROWS,
        f"This table holds about {overlap_fraction:.0%} of the rows that the plan was fitted on, so their own outcomes "
        "leak into their values. Train on the cross-frame (result.cross_frame, or fit_transform) instead.",
    )


def _estimate_training_overlap(plan: PlanSpec, frame: FrameAdapter, columns: EncodedColumns) -> float:
    if frame.n_rows < _MIN_OVERLAP_FRACTION * plan.training_rows or not plan.uses_outcome:
        return 0
    unread_names = set(plan.sketch.inputs) - {*columns.numbers, *columns.levels}
    unread_inputs = (input_ for input_ in plan.inputs if input_.name in unread_names and input_.column in frame.labels)
    try:
        extra_columns = read_inputs(frame, unread_inputs)
    except CrossframeError:
        return 0  # These cannot be the training rows, which were readable.
    if unread_names - {*extra_columns.numbers, *extra_columns.levels}:
        return 0
    all_columns = EncodedColumns(
        columns.n_rows, columns.numbers | extra_columns.numbers, columns.levels | extra_columns.levels
    )
    return plan.sketch.estimate_overlap(all_columns, plan.training_rows)
