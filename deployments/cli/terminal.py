"""Terminal output. Text from users' data is escaped, so it is never interpreted as markup or control codes."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from crossframe.errors import CrossframeWarning, escape_control_characters
from crossframe.monitoring.drift import DriftReport
from crossframe.prediction.model import describe_model
from crossframe.registry.state import ReasonCode
from crossframe.registry.status import (
    format_forward_skill,
    format_live_metrics,
    format_live_status,
    format_promotion_columns,
    format_version_status,
)
from crossframe.registry.store import Store
from crossframe.registry.version import Version
from crossframe.report.formatting import format_display_value, format_records
from crossframe.table.roles import format_roles

_MAX_TABLE_ROWS = 10


def print_line(line: str, style: str = "") -> None:
    Console().print(_to_escaped_text(line), style=style, soft_wrap=True)


def show_table(title: str, rows: list[dict[str, Any]], total_rows: int = 0) -> None:
    """Print `rows`, if any. If `total_rows` is greater than their number, the title says so."""
    if rows:
        table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
        for name in rows[0]:
            table.add_column(_to_escaped_text(name), overflow="fold")
        for row in rows:
            table.add_row(*(_to_escaped_text(str(format_display_value(value))) for value in row.values()))
        if title:
            print_line("")
            print_line(f"{title} ({len(rows)} of {total_rows})" if total_rows > len(rows) else title, "bold")
        console = Console()
        (console if console.is_terminal else Console(width=200)).print(table)


def show_paths(paths: dict[str, str | None]) -> None:
    print_line("")
    for label, path in paths.items():
        if path:
            print_line(f"{label + ':':<13} {path}")


def show_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print_line(f"Warning: {message}", "yellow")


def show_version(version: Version, prefix: str, cross_frame_path: str | None = None) -> None:
    """Print a summary that starts with `prefix`. `cross_frame_path` overrides the path in the store."""
    scores, entry, manifest = version.score_frame, version.entry, version.manifest
    print_line(
        f"{prefix} {version}: {entry.rows:,} rows, {entry.columns} columns, {scores['recommended'].sum()} recommended.",
        "bold",
    )
    print_line(f"Outcome: {manifest['outcome']}.")
    if "split" in manifest:
        print_line(f"Split: {manifest['split']['description']}")
    print_line(f"Roles: {format_roles(version.roles)}")
    if manifest.get("labels"):
        print_line(f"Labels: {manifest['labels']['description']}")
    store = Store(version.store)
    if entry.reason_code is not ReasonCode.TRAINED or not version.is_current:
        print_line(f"It is {format_version_status(version)}: {entry.reason}.", "" if version.is_current else "yellow")
    if not version.is_current:
        print_line(format_live_status(store, version.name))
    elif changes := format_promotion_columns(store, version):
        print_line(changes)
    if skill := format_forward_skill(version):
        print_line(f"Skill on later rows: {skill}.")
    if live_metrics := format_live_metrics(entry.live):
        print_line(f"Live predictions: {live_metrics}.")
    sources = (
        version.importance.dropna(subset=["rsq", "adds"], how="all")
        .filter(["source", "variable", "rsq", "significance", "recommended", "adds"])
        .rename(columns={"source": "column", "variable": "best derived", "rsq": "R²"})
    )
    show_table("Strongest columns", format_records(sources.head(_MAX_TABLE_ROWS)), len(sources))
    dropped = [{"column": name, "reason": reason} for name, reason in manifest["dropped"].items()]
    show_table("Dropped", dropped[:_MAX_TABLE_ROWS], len(dropped))
    if manifest.get("model"):
        print_line("")
        print_line(f"Model: {describe_model(manifest['model'])}.", "bold")
    show_warnings(manifest["warnings"])
    files = {"Plan": "plan.json", "Score frame": "score_frame.parquet", "Report": "report.html"}
    paths = {label: f"{version.folder}/{file}" for label, file in files.items()}
    show_paths({"Cross-frame": cross_frame_path or version.cross_frame_path, **paths})


def show_drift(report: DriftReport) -> None:
    drifted = report.columns[report.columns["drifted"]]
    details = drifted[["column", "reasons", "shift", "missing", "out_of_range", "unseen_share", "unseen_examples"]]
    show_table("Drift past the limits", format_records(details.head(_MAX_TABLE_ROWS)), len(drifted))
    if drifted.empty:
        print_line("No drift past the limits.")


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the flow's progress on standard error: a status line on a terminal, and otherwise one line per step."""
    console = Console(stderr=True)
    status = console.status("Starting")

    class ProgressHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            (status.update if console.is_terminal else console.print)(_to_escaped_text(f"{record.getMessage()}..."))

    logger = logging.getLogger("crossframe.progress")
    handler = ProgressHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with collect_warnings(), status:
            yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def collect_warnings() -> Iterator[None]:
    """Print each distinct `CrossframeWarning` after the block."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        yield
    show_warnings(
        dict.fromkeys(
            str(warning.message) for warning in caught_warnings if issubclass(warning.category, CrossframeWarning)
        )
    )


def _to_escaped_text(line: str) -> Text:
    return Text(escape_control_characters(line))
