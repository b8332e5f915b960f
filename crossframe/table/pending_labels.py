"""Find the rows whose outcome is not yet known, and leave them out."""

from dataclasses import dataclass

import numpy as np

from crossframe.settings import ColumnSettings
from crossframe.table.checks import find_null_values
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.time_column import read_times
from crossframe.utils.arrays import Bools


@dataclass(frozen=True)
class Cutoff:
    """The last mature `time` in the time `column`."""

    column: str
    time: float


def find_pending_rows(frame: FrameAdapter, settings: ColumnSettings) -> Bools:
    """Mark the rows with a missing outcome, or with a missing `label_time` that no `label_delay` stands in for."""
    names = [*settings.outcomes, *filter(None, [settings.label_time if settings.label_delay is None else None])]
    is_pending = np.zeros(frame.n_rows, bool)
    for name in names:
        is_pending |= find_null_values(frame, name)
    return is_pending


def select_mature_rows(frame: FrameAdapter, settings: ColumnSettings, cutoff: Cutoff | None) -> FrameAdapter:
    is_excluded = find_pending_rows(frame, settings)
    if cutoff is not None:
        is_excluded |= read_times(frame, cutoff.column)[0] > cutoff.time
    return frame.filter_rows(~is_excluded) if is_excluded.any() else frame
