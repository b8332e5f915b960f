"""Leave the rows whose labels are pending or immature out of an unpartitioned table."""

from crossframe.settings import ColumnSettings
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.pending_labels import select_mature_rows
from crossframe.table.schema_inference import find_time_column, scan_table
from crossframe.training.label_maturity import Maturity, assess_maturity, scan_labels


def drop_immature_rows(frame: FrameAdapter, settings: ColumnSettings) -> tuple[FrameAdapter, Maturity | None]:
    """Return the rows to fit on. The maturity is None if no label is pending, and no setting says that one can be."""
    labelled = select_mature_rows(frame, settings, None)
    if labelled is frame and not settings.has_label_timing:
        return frame, None
    time_column = find_time_column([scan_table(labelled, settings)], settings)
    maturity = assess_maturity([scan_labels(frame, settings, time_column)], settings, time_column)
    return select_mature_rows(frame, settings, maturity.cutoff), maturity
