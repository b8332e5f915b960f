"""`crossframe plans`: the commands that inspect and change the registry."""

from argparse import Namespace

from crossframe.deployments.cli import terminal
from crossframe.errors import CrossframeError, ServerError, format_list
from crossframe.io import paths
from crossframe.io.credentials import redact_secrets
from crossframe.io.overwrites import check_no_overwrite
from crossframe.options import DEFAULT_STORE, RunOptions
from crossframe.registry.status import (
    format_column_changes,
    format_forward_skill,
    format_live_status,
    format_promotion_columns,
    format_version_status,
    get_full_history,
)
from crossframe.registry.version import Version, format_plans_command
from crossframe.registry.writable import WritableStore
from crossframe.report.changes import compute_rsq_changes
from crossframe.serving.plan import load_plan

_MAX_DISPLAYED_CHANGES = 15


def list_versions(args: Namespace) -> None:
    store = _open_store(args)
    if args.name and not store.versions(args.name):
        store.get(args.name)  # Raises the error for an unknown plan.
    rows = [
        {
            "version": str(version),
            "status": format_version_status(version),
            "created (UTC)": f"{version.entry.created:%Y-%m-%d %H:%M}",
            "rows": f"{version.entry.rows:,}",
            "columns": version.entry.columns,
            "skill on later rows": format_forward_skill(version),
            "reason": version.entry.reason,
        }
        for name in ([args.name] if args.name else store.names())
        for version in store.versions(name)
    ]
    terminal.show_table("", rows)
    if not rows:
        terminal.print_line(f"There are no plans in {store.root}.")


def show_version(args: Namespace) -> None:
    terminal.show_version(_open_store(args).get(args.plan), "Version")


def compare_versions(args: Namespace) -> None:
    old, new = (_open_store(args).get(reference) for reference in (args.plan, args.other))
    before, after = (
        {
            "data": redact_secrets(version.manifest["data"]),
            "data digest": version.entry.data[:12],
            "rows": version.entry.rows,
        }
        | version.manifest["settings"]
        for version in (old, new)
    )
    changed_keys = [name for name in before | after if before.get(name) != after.get(name)]
    terminal.show_table(
        "Changed inputs", [{"": name, str(old): before.get(name), str(new): after.get(name)} for name in changed_keys]
    )
    for label, version, other in (("Added", new, old), ("Removed", old, new)):
        columns = sorted(set(version.plan.columns) - set(other.plan.columns))
        terminal.print_line(f"{label} columns: {format_list(columns, _MAX_DISPLAYED_CHANGES) or 'none'}")
    rsq_changes = compute_rsq_changes(old.importance, new.importance).head(_MAX_DISPLAYED_CHANGES).to_dict("records")
    rows = [{"column": row["source"], str(old): row["rsq_before"], str(new): row["rsq"]} for row in rsq_changes]
    terminal.show_table("Largest changes in R²", rows)


def show_history(args: Namespace) -> None:
    store = _open_store(args)
    if not store.versions(args.name):
        store.get(args.name)  # Raises the error for an unknown plan.
    terminal.print_line(format_live_status(store, args.name))
    rows = [
        {
            "time (UTC)": f"{change.when:%Y-%m-%d %H:%M}",
            "version": f"{args.name}@{change.number}",
            "action": change.action,
            "reason": change.reason,
            "columns": format_column_changes(change),
        }
        for change in get_full_history(store, args.name)
    ]
    terminal.show_table("", rows)


def promote_version(args: Namespace) -> None:
    store = _open_store(args)
    before = store.get(args.plan)
    _report_current_version(store, store.promote(before, args.reason), is_change=not before.is_current)


def pin_version(args: Namespace) -> None:
    store = _open_store(args)
    before = store.get(args.plan)
    _report_current_version(store, store.pin(before, args.reason), is_change=not before.is_current)


def unpin_version(args: Namespace) -> None:
    _report_current_version(store := _open_store(args), store.unpin(args.name, args.reason), is_change=False)


def delete_versions(args: Namespace) -> None:
    store = _open_store(args)
    versions = [store.get(reference) for reference in dict.fromkeys(args.plans)]
    # Deleting a current version raises, so try those first, before anything is deleted.
    for version in sorted(versions, key=lambda version: not version.is_current):
        store.delete(version)
        terminal.print_line(f"Deleted {version}.")
    _notify_server(store, {version.name for version in versions})


def roll_back_version(args: Namespace) -> None:
    _report_current_version(store := _open_store(args), store.roll_back(args.name, args.reason), is_change=True)


def export_plan(args: Namespace) -> None:
    is_file = paths.is_path_like(args.plan)
    plan = load_plan(args.plan) if is_file else _open_store(args).get(args.plan).plan
    plan_files = [paths.to_absolute(args.plan)] if is_file else []
    for output_path in filter(None, (args.out, args.lookups)):
        check_no_overwrite(paths.to_absolute(output_path), [*_open_store(args).list_protected_paths(), *plan_files])
    if args.out and args.out.lower().endswith(".json"):
        plan.save(args.out)
    else:
        query = plan.to_sql(args.table, args.dialect, lookups=args.lookups, lookups_name=args.lookups_name)
        if args.out is None:
            print(query)
            return
        paths.write_bytes(args.out, f"{query}\n".encode())
    terminal.print_line(f"Wrote {args.out}.")


def clean_store(args: Namespace) -> None:
    from crossframe.tasks.cache import Cache

    store = _open_store(args)
    keep_count = RunOptions(keep_versions=args.keep_versions).keep_versions  # The model validates it.
    expired = [version for name in store.names() if keep_count for version in store.apply_retention(name, keep_count)]
    for version in expired:
        terminal.print_line(f"Deleted {version}.")
    if orphan_count := store.remove_orphans(include_unregistered=True):
        terminal.print_line(f"Removed {orphan_count} file(s) or directories left by killed runs.")
    terminal.print_line(f"The cache now holds {Cache(store.root).trim(args.cache_gb) / 1e9:.2f} GB.")
    _notify_server(store, {version.name for version in expired})


def _open_store(args: Namespace) -> WritableStore:
    return WritableStore(args.store or DEFAULT_STORE)


def _report_current_version(store: WritableStore, version: Version, is_change: bool) -> None:
    message = f"{version} is now current." if is_change else f"{version} is current."
    if version.is_pinned:
        message += f" It is pinned until you promote another, or run: {format_plans_command('unpin', version)}"
    terminal.print_line(message)
    if is_change and (changes := format_promotion_columns(store, version)):
        terminal.print_line(changes)
    _notify_server(store, {version.name})


def _notify_server(store: WritableStore, names: set[str]) -> None:
    """Publish the pending registry events of the plans `names`, if a Prefect server is configured."""
    if not names:
        return
    from crossframe.flows.connection import connect_to_server
    from crossframe.flows.runtime import publish_registry_updates
    from crossframe.tasks.client import get_configured_url

    hint = "The change is saved. Its event will be sent by the next run that reaches a server, or by crossframe serve."
    if not get_configured_url():
        if any(store.read_state(name).unsent for name in names):
            terminal.print_line(f"No Prefect server is configured. {hint}")
        return
    try:
        with connect_to_server():
            for name in names:
                publish_registry_updates(store, name)
    except ServerError as error:
        raise CrossframeError(f"{error} {hint}") from None
