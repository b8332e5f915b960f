"""Find the latest time up to which labelled rows are a fair sample.

`scan_labels` summarizes one partition, and `assess_maturity` combines the summaries. docs/late-labels.md has the rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from crossframe.errors import CrossframeError, format_value
from crossframe.settings import ColumnSettings, parse_duration
from crossframe.stats.selection import compute_critical_z
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import hash_column
from crossframe.table.pending_labels import Cutoff, find_pending_rows
from crossframe.table.time_column import read_times
from crossframe.utils.arrays import Floats

_MAX_CELLS = 4096
_INTERVAL_COUNT = 32
_BULK_FRACTION = 0.99  # Of the rows' times and delays. The remainder may be errors.


@dataclass(frozen=True)
class LabelScan:
    """The row counts of one partition. Its dated rows are counted in cells, each ending at one of `cell_times`.

    With `label_time`, `delay` is the time within which nearly all labels arrived, and `last_labels` has the latest
    label time for each of the two outcome values that were recorded last, by their hash.
    """

    row_count: int
    pending_count: int
    cell_times: Floats
    cell_counts: Floats  # [all or pending, cell]
    is_datetime: bool | None = None
    delay: float = 0.0
    last_labels: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Maturity:
    """Which of a table's `row_count` rows are left out: the pending ones, and those after any `cutoff`.

    `cause` says why there is a cutoff. `delay` is how long the latest rows wait for their labels, in the time's units.
    """

    row_count: int
    pending_count: int
    cutoff: Cutoff | None = None
    delay: float = 0.0
    cause: str = ""

    def describe(self, mature_count: int) -> str:
        causes = [f"{self.pending_count:,} have no outcome yet"] * bool(self.pending_count) + [self.cause]
        return (
            f"{self.row_count - mature_count:,} of {self.row_count:,} rows are left out of the fit and the "
            f"cross-frame: {'; '.join(filter(None, causes)) or 'every label is mature'}."
        )


def scan_labels(frame: FrameAdapter, settings: ColumnSettings, time_column: str | None) -> LabelScan:
    is_pending = find_pending_rows(frame, settings)
    times, is_datetime = read_times(frame, time_column) if time_column else (np.full(frame.n_rows, np.nan), False)
    is_dated = ~np.isnan(times)
    if not is_dated.any():
        return LabelScan(frame.n_rows, int(is_pending.sum()), np.empty(0), np.empty((2, 0)))
    distinct_times = np.sort(pd.unique(times[is_dated]))
    # Cells are counted from the end, and the last ones are exact, so that the latest rows keep their own times.
    step = -(-len(distinct_times) // _MAX_CELLS)
    cell_times = np.union1d(distinct_times[::-step], distinct_times[-_MAX_CELLS:])
    cells = np.searchsorted(cell_times, times[is_dated])
    cell_counts = np.array([np.bincount(cells), np.bincount(cells, is_pending[is_dated])], np.float64)
    delay = 0.0
    last_labels: tuple[tuple[int, float], ...] = ()
    if settings.label_time is not None and not is_pending.all():
        delay, last_labels = _scan_label_times(frame, settings, np.where(is_pending, np.nan, times), is_datetime)
    return LabelScan(frame.n_rows, int(is_pending.sum()), cell_times, cell_counts, is_datetime, delay, last_labels)


def _scan_label_times(
    frame: FrameAdapter, settings: ColumnSettings, times: Floats, is_datetime: bool
) -> tuple[float, tuple[tuple[int, float], ...]]:
    label_times, are_dates = read_times(frame, str(settings.label_time))
    if not (is_known := ~np.isnan(label_times - times)).any():
        return 0.0, ()
    if are_dates != is_datetime:
        raise CrossframeError(
            f"label_time {format_value(settings.label_time)} and the time column must both hold dates, or both "
            "numbers. Convert one of them, or set time."
        )
    delay = np.quantile((label_times - times)[is_known], _BULK_FRACTION, method="higher")
    outcome_hashes = hash_column(frame.get_column(settings.outcomes[0]))
    last_times = pd.Series(label_times[is_known]).groupby(outcome_hashes[is_known]).max().nlargest(2)
    return max(float(delay), 0.0), tuple(zip(last_times.index.tolist(), last_times.tolist(), strict=True))


def assess_maturity(scans: Sequence[LabelScan], settings: ColumnSettings, time_column: str | None) -> Maturity:
    """Combine the partitions' `scans`. The table is taken to be extracted at the time of its latest row or label."""
    row_count, pending_count = sum(scan.row_count for scan in scans), sum(scan.pending_count for scan in scans)
    if row_count == pending_count > 0:
        raise CrossframeError(
            f"No row has a known outcome: {format_value(settings.outcomes[0])} or its label_time is missing in all "
            f"{row_count:,} rows. Add rows with outcomes."
        )
    if time_column is None:
        if settings.label_delay is not None:
            raise CrossframeError("label_delay needs a time column, and none was detected. Name it in time.")
        return Maturity(row_count, pending_count)
    times, cells = np.unique(np.concatenate([scan.cell_times for scan in scans]), return_inverse=True)
    counts = np.array([np.bincount(cells, row) for row in np.hstack([scan.cell_counts for scan in scans])])
    is_datetime = any(scan.is_datetime for scan in scans)

    if settings.label_delay is not None:
        delay = convert_duration(settings.label_delay, "label_delay", time_column, is_datetime)
        cause = f"label_delay={format_value(settings.label_delay)}"
    else:
        delay = max(scan.delay for scan in scans)
        cause = f"the delays in label_time={format_value(settings.label_time)}"
    end_time = _find_end_time(times, counts[0], delay)
    # Label times that all have one outcome may be due dates of placeholders, so they do not date the table.
    last_labels = dict(sorted((label for scan in scans for label in scan.last_labels), key=lambda label: label[1]))
    end_time = max([end_time, *sorted(last_labels.values())[-2:-1]])
    cutoff_time = end_time - delay if delay else times[-1]
    is_mature = times <= cutoff_time
    if (fair_count := _count_fair_cells(counts[:, is_mature])) < is_mature.sum():
        cutoff_time, cause = times[fair_count - 1], "the outcomes that are missing in the latest periods"
    if not is_mature.any():
        raise CrossframeError(
            f"No row is mature by {cause}: {format_value(time_column)} spans less than the delay. "
            "Add earlier rows, or shorten label_delay."
        )
    if cutoff_time >= times[-1]:
        return Maturity(row_count, pending_count, None, delay)
    last_time = times[times <= cutoff_time][-1]
    time_text = str(pd.Timestamp(cutoff_time, unit="s").floor("s")) + " UTC" if is_datetime else f"{last_time:g}"
    cause = f"rows with {format_value(time_column)} after {time_text} are immature, by {cause}"
    return Maturity(row_count, pending_count, Cutoff(time_column, float(cutoff_time)), end_time - cutoff_time, cause)


def convert_duration(text: str, setting: str, time_column: str, is_datetime: bool) -> float:
    """Return the duration `text`, the value of `setting`, in the units of the time column."""
    try:
        duration, has_unit = parse_duration(text)
    except ValueError:
        duration, has_unit = -1, False
    if not duration >= 0 or (duration and has_unit != is_datetime):
        holds, example = ("dates", "a duration such as '60D'") if is_datetime else ("numbers", "a number in its units")
        raise CrossframeError(
            f"{setting} cannot be {format_value(text)}, since the time column {format_value(time_column)} "
            f"holds {holds}. Give {example}."
        )
    return duration


def _find_end_time(times: Floats, counts: Floats, delay: float) -> float:
    """Return the latest of `times`, ignoring a few beyond a gap that exceeds `delay` and every earlier gap."""
    bulk_end = int(np.searchsorted(np.cumsum(counts), _BULK_FRACTION * counts.sum()))
    gaps = np.diff(times)
    (outlier_gaps,) = np.nonzero(gaps[bulk_end:] > max(delay, gaps[:bulk_end].max(initial=0)))
    return float(times[bulk_end + outlier_gaps[0] if len(outlier_gaps) else -1])


def _count_fair_cells(counts: Floats) -> int:
    """Return how many leading cells of `counts` [all or pending, cell] precede a final run of pending labels.

    An interval is in the run if its odds of a pending label are over twice, and significantly above, those of some
    prefix of the intervals. A run over half of the table is a lasting change, unless most of its rows are pending.
    """
    if not counts[1].any():
        return len(counts[0])
    positions = np.cumsum(counts[0]) - counts[0]
    starts = np.unique(positions * _INTERVAL_COUNT // counts[0].sum(), return_index=True)[1]
    sizes, pending = np.add.reduceat(counts, starts, axis=1)
    rates, prefix_sizes = pending / sizes, np.cumsum(sizes)
    prefix_rates = np.cumsum(pending) / prefix_sizes
    # As [interval, prefix]. The arcsine transform stabilizes the variance of a proportion.
    angles = 2 * (np.arcsin(np.sqrt(rates))[:, None] - np.arcsin(np.sqrt(prefix_rates)))
    is_higher = angles > compute_critical_z(_INTERVAL_COUNT) * np.sqrt(1 / sizes[:, None] + 1 / prefix_sizes)
    is_higher &= rates[:, None] * (1 - prefix_rates) > 2 * prefix_rates * (1 - rates[:, None])
    is_in_run = np.logical_and.accumulate(np.tril(is_higher, -1).any(axis=1)[::-1])[::-1]
    if 2 * sizes[is_in_run].sum() > sizes.sum() and 2 * pending[is_in_run].sum() < sizes[is_in_run].sum():
        is_in_run = np.logical_and.accumulate((is_in_run & (rates > 0.5))[::-1])[::-1]
    if not is_in_run.any():
        return len(counts[0])
    # Locate the change within the run's first interval and the one before it, by the cumulative sum of the excess.
    first = int(is_in_run.argmax())
    window = slice(starts[first - 1] + 1, starts[first + 1] if first + 1 < len(starts) else None)
    excess = counts[1, window] - counts[0, window] * (rates[first] + prefix_rates[first - 1]) / 2
    return int(window.start + np.cumsum(excess[::-1])[::-1].argmax())
