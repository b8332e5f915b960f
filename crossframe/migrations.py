"""Upgrade what earlier releases saved, on load. No other module knows of older formats, and no file is rewritten.

Release 0.1.0 wrote plan format 1 and store format 1. Release 0.2.0 wrote format 2 of both.

- A format-1 plan has no time zones, clipping bounds or parse formats, and its fields for them take their defaults.
  Its drift profiles have only deciles.
- A format-1 or format-2 plan has no column roles. They are derived from its drift profiles, which have no
  counts by interval.
- A format-1 registry state has no pin, history or outbox, which start empty. Neither release wrote reason codes.
- A format-1 version has one hash per row instead of a fingerprint per value.

Some data cannot be reconstructed, and stays absent: a format-1 version's split, folds, effects and report header,
the summaries of a version from either release, and the `sources` of an older entry.
The code that reads each of these treats it as optional.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.hashing import compute_row_ids, remove_outcome_hash
from crossframe.table.inputs import Input, read_inputs
from crossframe.table.outlier_bounds import compute_outlier_bounds, is_calendar_name
from crossframe.table.roles import Role, infer_constant_column_role
from crossframe.utils.arrays import Hashes

# The pseudo-column that holds a format-1 version's hash of all the inputs of a row.
_ALL_INPUTS = "(all inputs)"

# The keys that formats 2 and 3 added to a drift profile, with their neutral values.
_PROFILE_DEFAULTS: dict[str, Any] = {
    "fences": None,
    "outside": 0.0,
    "peak": 1.0,
    "follows_time": False,
    "turnover": 0.0,
    "clumping": 0.0,
    "period_rows": 1.0,
    "interval_counts": [],
    "interval_times": [],
    "unknown_texts": 0.5,  # Only a batch in which most texts are unknown can exceed it.
}

# The reason texts that releases 0.1.0 and 0.2.0 wrote, by status. The first pattern that matches gives the code.
_REASON_PATTERNS = {
    "candidate": {"undecided": ""},
    "promoted": {
        "trained": "trained$",
        "first_version": "the first version$",
        "champion_corrupt": r"\S+@\d+ is damaged$",
        "no_outcome": "there is no outcome to compare on$",
        "too_few_new_rows": "its data passes the checks",
        "better": r"better than \S+@\d",
        "no_worse": r"no worse than \S+@\d",
        "manual_pin": "pinned by hand$",
        "rollback_target": r"a rollback from \S+@\d+$",
        "manual_promotion": "",
    },
    "rejected": {
        "rolled_back": "rolled back$",
        "superseded": "superseded",
        "signal_lost": "the signal is gone|the new rows go against",
        "worse": "",
    },
    "held": {
        "champion_pinned": r"\S+@\d+ is pinned:",
        "outcomes_modified": "outcomes were rewritten",
        "rows_duplicated": "rows were loaded more than once",
        "rows_removed": "rows were lost",
        "outcome_shift": "the new rows' ",
        "suspected_leakage": "skill leaps",
        "column_degraded": ".* is gone or has other values than before",
        "not_comparable": "",
    },
    "deleted": {"manual_deletion": "deleted by hand$", "expired": ""},
}


def upgrade_profile(document: Any) -> Any:
    """Return a plan file's drift profile with every current key. A malformed one is left for validation to reject."""
    return _PROFILE_DEFAULTS | document if isinstance(document, dict) else document


def derive_profile_fields(input_: Input, fields: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 did not save to a validated profile's `fields`: nonstationarity, and outlier bounds.

    Bounds derived from the deciles are wider, and some training values are assumed to lie outside them.
    """
    edges = fields["edges"]
    if fields["outlier_bounds"] or not fields["rows"]:
        return fields
    fields = fields | {"is_nonstationary": fields["is_nonstationary"] or is_calendar_name(input_.column)}
    if len(edges) < 2:
        return fields
    first_decile, median, last_decile = edges[0], edges[len(edges) // 2], edges[-1]
    margin = 0 if input_.type == "date" else 2 * (last_decile - first_decile)
    bounds = compute_outlier_bounds(
        first_decile - margin, median, last_decile + margin, input_.type == "date", fields["is_nonstationary"]
    )
    return fields | {"outlier_bounds": bounds, "outlier_fraction": 0.04}


def derive_roles(
    inputs: Mapping[str, Input], profiles: Iterable[dict[str, Any]], used_inputs: Collection[str]
) -> dict[str, Role]:
    """Return the roles that the validated `profiles` of a format-1 or format-2 plan imply. Groups are not recoverable.

    The time column is known only if exactly one date is nonstationary. Unused text whose levels never recur is an ID.
    """
    roles: dict[str, Role] = {input_.column: "input" for input_ in inputs.values()}
    nonstationary_dates = []
    for profile in profiles:
        input_ = inputs[profile["input"]]
        if input_.type == "date" and profile["is_nonstationary"]:
            nonstationary_dates.append(input_.column)
        if input_.name in used_inputs:
            continue
        if input_.type == "text" and profile["unseen"] == 1:
            roles[input_.column] = "id"
        elif np.count_nonzero(profile["shares"]) == 1:
            roles[input_.column] = infer_constant_column_role(input_.column)
    if len(nonstationary_dates) == 1:
        roles[nonstationary_dates[0]] = "time"
    return roles


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that a format-1 manifest lacks. Empty `columns` means that they must be read from the plan."""
    defaults: dict[str, Any] = {"columns": [], "additions": {}, "empty": []}
    return manifest | {key: value for key, value in defaults.items() if key not in manifest}


def upgrade_effects(effects: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that the effects of release 0.2.0 lack. Its intervals were symmetric."""
    if "lower" in effects:
        return effects
    bounds = {
        f"{prefix}{bound}": effects[f"{prefix}effect"] + z_score * effects[f"{prefix}standard_error"]
        for prefix in ("", "adjusted_")
        for bound, z_score in (("lower", -1.96), ("upper", 1.96))
    }
    unknown = dict.fromkeys(("south", "north", "west", "east", "weight", "observed", "observed_error"), np.nan)
    center = effects["low"] / 2 + effects["high"] / 2
    return effects.assign(center=center, robust_effect=effects["effect"], **bounds, **unknown)


def upgrade_registry_state(document: dict[str, Any]) -> dict[str, Any]:
    """Return a registry state document in the current format."""
    return document | {"format": 2, "versions": [_upgrade_entry(entry) for entry in document.get("versions", [])]}


def _upgrade_entry(entry: dict[str, Any]) -> dict[str, Any]:
    if "reason_code" in entry:
        return entry
    patterns = _REASON_PATTERNS[entry.get("status", "candidate")]
    code = next(code for code, pattern in patterns.items() if re.match(pattern, entry.get("reason", "")))
    return entry | {"reason_code": code}


def recover_row_fingerprints(rows: pa.Table, outcome: pa.ChunkedArray) -> dict[str, Hashes]:
    """Return the fingerprints of a format-1 version: one pseudo-column, from the row IDs in its `rows` table."""
    return {_ALL_INPUTS: remove_outcome_hash(rows["identity"].to_numpy(), outcome)}


def compute_row_fingerprints(
    frame: FrameAdapter, inputs: Iterable[Input], outcome: pa.ChunkedArray
) -> dict[str, Hashes]:
    """Fingerprint `frame` as a format-1 version with these `inputs` would, for matching against that version.

    If an input column is absent from `frame`, all hashes differ and no row matches.
    """
    available_inputs = [input_ for input_ in inputs if input_.column in frame.labels]
    row_ids = compute_row_ids(read_inputs(frame, available_inputs), outcome)
    return {_ALL_INPUTS: remove_outcome_hash(row_ids, outcome)}
