"""Time zones as tables of UTC offsets, shared by the frame, record and SQL back ends."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from itertools import pairwise
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.utils.arrays import Floats

_SECONDS_PER_WEEK = 7 * 86_400
# 1900 to 2100. Outside this range, the nearest offset applies.
_WEEKLY_TIMESTAMPS = range(-2_208_988_800, 4_102_444_800, _SECONDS_PER_WEEK)
_UTC_OFFSET_PATTERN = (
    r"(?::\d\d|\d{6})(?:[.,]\d+)?(?: ?[ap]m)? ?(?:z|utc|gmt|(?P<sign>[+-])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?)$"
)


@cache
def compute_zone_offsets(zone: str) -> tuple[Floats, Floats]:
    """Return the instants at which a zone's offset from UTC changes, and the offsets before and after them."""
    get_offset = _make_offset_lookup(zone)
    weekly_offsets = list(map(get_offset, _WEEKLY_TIMESTAMPS))
    transitions, offsets = [], weekly_offsets[:1]
    for start, (before, after) in zip(_WEEKLY_TIMESTAMPS, pairwise(weekly_offsets), strict=False):
        if before != after:
            week = range(start, start + _SECONDS_PER_WEEK + 1)
            transitions.append(week[bisect_left(week, True, key=lambda instant: get_offset(instant) == after)])
            offsets.append(after)
    return np.array(transitions, np.float64), np.array(offsets)


def to_local_seconds(seconds: Floats, zone: str | None) -> Floats:
    """Add the UTC offset of `zone` to epoch seconds."""
    if zone is None:
        return seconds
    transitions, offsets = compute_zone_offsets(zone)
    return seconds + offsets[np.searchsorted(transitions, seconds, "right")]


def compute_local_transitions(zone: str) -> tuple[Floats, Floats]:
    """Like `compute_zone_offsets`, in local time. A repeated or skipped time has the earlier offset."""
    transitions, offsets = compute_zone_offsets(zone)
    return transitions + np.maximum(offsets[:-1], offsets[1:]), offsets


def to_utc_seconds(local_seconds: Floats, zone: str | None) -> Floats:
    if zone is None:
        return local_seconds
    transitions, offsets = compute_local_transitions(zone)
    return local_seconds - offsets[np.searchsorted(transitions, local_seconds, "right")]


def get_column_zone(column: pa.ChunkedArray) -> str | None:
    """Return the zone of the column's type, or None for UTC or no zone."""
    zone: str | None = getattr(column.type, "tz", None)
    return None if zone in ("UTC", "+00:00") else zone


def extract_utc_offsets(tokens: pa.Array) -> Floats:
    """Return the UTC offset in seconds that ends each lower-case date, or NaN where there is none."""
    fields = pc.extract_regex(tokens, _UTC_OFFSET_PATTERN)
    hours, minutes = (pc.utf8_lpad(fields.field(name), 1, "0").cast(pa.float64()) for name in ("hours", "minutes"))
    signs = np.where(np.asarray(pc.equal(fields.field("sign"), "-").fill_null(False)), -1, 1)
    offsets: Floats = signs * (3600 * np.asarray(hours) + 60 * np.asarray(minutes))
    return np.where(np.asarray(fields.is_valid()), offsets, np.nan)


def format_utc_offset(offset: float) -> str:
    return "" if np.isnan(offset) else datetime.now(timezone(timedelta(seconds=offset))).strftime("%:z")


def _make_offset_lookup(zone: str) -> Callable[[float], float]:
    tzinfo = pa.scalar(0, pa.timestamp("s", zone)).as_py().tzinfo
    epoch = datetime(1970, 1, 1, tzinfo=UTC)

    def get_offset(instant: float) -> float:
        local_time = (epoch + timedelta(seconds=instant)).astimezone(tzinfo)
        return cast(timedelta, local_time.utcoffset()).total_seconds()

    return get_offset
