"""Format a plan's registry state for the command line and the Prefect UI."""

import re
from typing import get_args

from crossframe.errors import escape_control_characters, format_list
from crossframe.registry.state import Change, LiveMetrics, ReasonCode, Verdict
from crossframe.registry.store import Store
from crossframe.registry.version import Version

_MAX_LISTED_CHANGES = 50


def format_live_status(store: Store, name: str) -> str:
    if (current := store.current(name)) is None:
        return f"No version of {name} is live."
    return f"{current} is live, and pinned." if current.is_pinned else f"{current} is live."


def format_reason_code(code: ReasonCode) -> str:
    return code.replace("_", " ").replace("champion", "live version")


def format_report_link(version: Version, report_url: str | None) -> str:
    """Return Markdown: a link to the report on the server at `report_url`, or with no server, the report's path."""
    if report_url is None:
        return f"Report: {_escape_markdown(version.report_path)}"
    return f"[Report of {_escape_underscores(str(version))}]({report_url}/reports/{version})"


def format_version_status(version: Version) -> str:
    if version.is_current:
        return "current, pinned" if version.is_pinned else "current"
    return version.entry.status.replace("promoted", "earlier")


def format_forward_skill(version: Version) -> str:
    skill = version.entry.forward_skill
    return "" if skill is None else f"{skill:.3f} on {version.entry.forward_rows:,} rows"


def format_live_metrics(live: LiveMetrics | None) -> str:
    if live is None:
        return ""
    figures = ", ".join(f"{name.replace('_', ' ')} {value:.3g}" for name, value in live.metrics.items())
    relation = "has fallen from" if live.has_fallen else "was"
    return f"{figures}, on {live.rows:,} rows; skill {relation} {live.validated_skill:.3g} in validation"


def format_column_changes(change: Change) -> str:
    parts = [
        f"{action} {format_list(names, 8)}"
        for action, names in (("added", change.added), ("removed", change.removed))
        if names
    ]
    return "; ".join(parts)


def find_last_promotion(store: Store, version: Version) -> Change | None:
    changes = reversed(store.history(version.name))
    return next((change for change in changes if (change.number, change.action) == (version.number, "promoted")), None)


def format_promotion_columns(store: Store, version: Version) -> str:
    """Return a sentence on the columns that the version's last promotion added and removed, or an empty string."""
    changes = format_column_changes(promotion) if (promotion := find_last_promotion(store, version)) else ""
    return changes and f"Columns {changes}."


def get_full_history(store: Store, name: str) -> list[Change]:
    """Return the changes, newest first. A version with no record in the history gets one made from its entry."""
    changes = store.history(name)
    recorded_numbers = {change.number for change in changes}
    reconstructed = [
        Change(when=entry.created, number=entry.number, action=entry.status, reason=entry.reason)
        for entry in (version.entry for version in store.versions(name))
        if entry.number not in recorded_numbers and entry.status != "candidate"
    ]
    return [*reconstructed, *changes][::-1]


def render_status_page(store: Store, name: str, report_url: str | None, manage_link: str | None) -> str:
    """Return the current version and the history as Markdown. `manage_link` is Markdown too."""
    versions = {version.number: version for version in store.versions(name)}
    lines = [f"## {_escape_underscores(format_live_status(store, name))}", ""]
    if not versions:
        return "\n".join([*lines, "The first run of its retrain deployment will publish one."])
    if current := next((version for version in versions.values() if version.is_current), None):
        lines += [
            f"- Why: {_escape_markdown(current.entry.reason)}",
            *_format_details(find_last_promotion(store, current), current, report_url),
            f"- Trained on {current.entry.rows:,} rows, and gives {current.entry.columns:,} columns",
        ]
    lines += ["", manage_link] if manage_link else []
    lines += ["", "### History (UTC)", ""]
    for change in get_full_history(store, name)[:_MAX_LISTED_CHANGES]:
        reason = f": {_escape_markdown(change.reason)}" if change.reason else ""
        title = f"{_escape_underscores(name)}@{change.number} {change.action}"
        lines.append(f"- {change.when:%Y-%m-%d %H:%M} **{title}**{reason}")
        # A version's details are listed once, under its latest verdict.
        version = versions.pop(change.number, None) if change.action in get_args(Verdict) else None
        lines += [f"  {line}" for line in _format_details(change, None if version is current else version, report_url)]
    return "\n".join(lines)


def _format_details(change: Change | None, version: Version | None, report_url: str | None) -> list[str]:
    details = {}
    if change:
        details["Columns"] = format_column_changes(change)
    if version:
        details["Skill on later rows"] = format_forward_skill(version)
        details["Live predictions"] = format_live_metrics(version.entry.live)
    lines = [f"- {label}: {_escape_markdown(text)}" for label, text in details.items() if text]
    return [*lines, f"- {format_report_link(version, report_url)}"] if version else lines


def _escape_underscores(text: str) -> str:
    return text.replace("_", r"\_")


def _escape_markdown(text: str) -> str:
    """Wrap `text` in a code span if any of it could be rendered as markup or as a link."""
    text = escape_control_characters(text)
    if re.fullmatch(r"[A-Za-z0-9 ,.:;%()@'-]*", text) and not re.search(r"\.[A-Za-z]|www", text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
