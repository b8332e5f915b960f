"""Render the header of a version's report, with its status and history.

It uses no template engine, since a serving installation has none.
"""

import re
from contextlib import suppress
from html import escape

from crossframe.io import paths
from crossframe.registry.state import Change, ReasonCode, RegistryState, get_utc_now
from crossframe.registry.version import Version

_MAX_LISTED_CHANGES = 10


def find_affected_versions(before: RegistryState, after: RegistryState) -> set[int]:
    """Return the numbers of the versions whose report header differs between two states."""
    numbers = {change.number for change in after.history if change not in before.history[::-1]}
    numbers |= {entry.number for entry in after.versions[len(before.versions) :]}
    if before.promotions != after.promotions:
        numbers.update(before.promotions[-1:])
    return numbers


def update_report_header(version: Version, state: RegistryState) -> None:
    """Rewrite the report's header and title. Do nothing if the report is missing or has no header."""
    with suppress(FileNotFoundError):
        page = paths.read_bytes(version.report_path).decode(errors="replace")
        page, match_count = re.subn(
            "<header>.*?</header>", lambda _: _render_header(version, state), page, count=1, flags=re.DOTALL
        )
        if match_count:
            page = re.sub("<title>.*?</title>", f"<title>{version}</title>", page, count=1)
            paths.write_bytes(version.report_path, page.encode(), durable=False)


def _render_header(version: Version, state: RegistryState) -> str:
    history = [
        f"{version.entry.created:%Y-%m-%d %H:%M} trained",
        *_format_version_history(version, state.history)[-_MAX_LISTED_CHANGES:],
    ]
    css_class = "flag good" if version.is_current else "flag"
    return (
        f'<header><h1>{version}</h1><p class="{css_class}">{escape(_format_status(version), quote=False)}.'
        f"<small>As of {get_utc_now():%Y-%m-%d %H:%M} UTC.</small></p>"
        '<details class="note"><summary>History (UTC)</summary><ul>'
        f"{''.join(f'<li>{escape(line)}</li>' for line in history)}</ul></details></header>"
    )


def _format_status(version: Version) -> str:
    entry = version.entry
    if version.is_current:
        return f"Live, and pinned: {entry.reason}" if version.is_pinned else f"Live: {entry.reason}"
    if entry.status == "promoted":
        return "Not live: a later promotion replaced it"
    if entry.status == "candidate":
        return "Not live: it has not been evaluated yet"
    if entry.reason_code is ReasonCode.ROLLED_BACK:
        return "Not live: it was rolled back"
    return f"Not live, {entry.status}: {entry.reason}"


def _format_version_history(version: Version, history: list[Change]) -> list[str]:
    """Return one line for each change to `version`, and for each promotion that replaced it."""
    lines, current_number = [], None
    for change in history:
        timestamp = f"{change.when:%Y-%m-%d %H:%M}"
        reason = f": {change.reason}" if change.reason else ""
        if change.number == version.number:
            lines.append(f"{timestamp} {change.action}{reason}")
        elif change.action == "promoted" and current_number == version.number:
            lines.append(f"{timestamp} replaced by {version.name}@{change.number}{reason}")
        if change.action == "promoted":
            current_number = change.number
    return lines
