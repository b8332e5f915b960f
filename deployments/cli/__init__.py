"""Argument parsing and dispatch. NumPy, pandas and Prefect are not imported until a command runs."""

import argparse
import os
import sys
from pathlib import Path
from pkgutil import resolve_name

from crossframe import __version__
from crossframe.deployments.environment import NO_TELEMETRY, QUIET_TERMINAL, add_import_path, set_environment_defaults
from crossframe.errors import Alert, CrossframeError, ServerError
from crossframe.io.credentials import redact_secrets
from crossframe.utils.imports import suspend_gc_for_imports

# The handler and help text of each command. Handlers are import paths, so that `--help` does not import them.
_COMMANDS = {
    "train": ("commands:run_train", "design a plan for a table, and publish it as the current version"),
    "retrain": ("commands:run_train", "like train, but promote the new version only if it passes the gate"),
    "prepare": ("commands:run_prepare", "apply a plan to new data, and report drift"),
    "predict": ("commands:run_prepare", "predict for new data with a version's model, and report drift"),
    "api": ("commands:run_api", "serve the live version's predictions over HTTP"),
    "backtest": ("commands:run_backtest", "measure a model on later rows, period by period"),
    "demo": ("commands:run_demo", "show how cross-validation can leak the outcome, and how to prevent it"),
    "serve": ("commands:run_serve", "run schedules and triggers, with the Prefect UI"),
    "notify": ("commands:run_notify", "signal that a data set has new data, which triggers retraining"),
    "plans": ("plans:list_versions", "list, show, compare, promote, roll back, delete and export versions"),
}


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return the exit status: 0, 1 for an error, 3 for an `Alert`, or 130 if interrupted."""
    is_entry_point = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="crossframe", description="Encode tables as numeric columns for modelling, without target leakage."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (handler, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=_to_sentence(summary), allow_abbrev=False)
        command.set_defaults(handler=handler)
        if arguments[:1] == [name]:
            _add_arguments(name, command)
    args = parser.parse_args(arguments)
    set_environment_defaults(NO_TELEMETRY if args.command == "serve" else NO_TELEMETRY | QUIET_TERMINAL)
    add_import_path(Path.cwd())
    if is_entry_point and args.command in ("train", "retrain", "demo") and not os.environ.get("PREFECT_API_URL"):
        from crossframe.tasks.embedded_server import embedded_server

        embedded_server.warm_up({})
    try:
        with suspend_gc_for_imports():
            run_command = resolve_name(f"{__name__}.{args.handler}")
        run_command(args)
    except (CrossframeError, OSError) as error:
        print(f"crossframe: {redact_secrets(str(error))}", file=sys.stderr)
        if isinstance(error, ServerError) and is_entry_point:
            sys.stdout.flush()
            os._exit(1)  # Skip Prefect's exit handler, which retries each queued event for seconds.
        return 3 if isinstance(error, Alert) else 1
    except KeyboardInterrupt:
        print("crossframe: Interrupted. Finished steps are cached.", file=sys.stderr)
        return 130
    return 0


def _add_arguments(name: str, command: argparse.ArgumentParser) -> None:
    from crossframe.deployments.cli.flags import add_flags
    from crossframe.options import DriftLimits, ReadOptions, RunOptions
    from crossframe.settings import Settings

    is_batch = name in ("prepare", "predict")
    if is_batch or name in ("train", "retrain"):
        command.add_argument(
            "data",
            metavar="DATA",
            nargs=None if is_batch else "?",
            help="a file, a directory or glob of partitions, or a database URL",
        )
        source_group = command.add_mutually_exclusive_group()
        source_group.add_argument(
            "--table", help="the database's table or view, which may also follow its URL as #TABLE"
        )
        source_group.add_argument("--query", metavar="SQL", help="a SELECT statement, instead of --table")
        _add_store_argument(command)
        command.add_argument("--config", metavar="FILE", help="a YAML file of settings, or a config file for serve")
        command.add_argument("--schema", help="a custom pandera schema, as module:name or a YAML file")
        if is_batch:
            command.add_argument("--plan", required=True, metavar=f"{'FILE_OR_' * (name == 'prepare')}NAME[@VERSION]")
            command.add_argument("--out", required=True, help="Parquet, Feather, CSV, TSV, a directory, or URL#TABLE")
            add_flags(command, "drift limits", DriftLimits, "max-")
        else:
            command.add_argument("--name", help="the plan's name (default: derived from DATA)")
            command.add_argument("--out", help="also write the cross-frame to this file, or to URL#TABLE")
            add_flags(command, "settings", Settings)
        add_flags(command, "reading", ReadOptions)
        add_flags(
            command,
            "running",
            RunOptions,
            excluded_fields=("keep_versions", "same_columns") if is_batch else (),
        )
    elif name == "backtest":
        command.add_argument("data", metavar="DATA", nargs="?", help="a file, a directory or glob, or a database URL")
        command.add_argument("--config", metavar="FILE", help="a YAML file of settings, or a config file for serve")
        command.add_argument("--name", help="the config's data set")
        command.add_argument("--periods", type=int, default=5, help="the number of periods (default: %(default)s)")
        command.add_argument("--horizon", metavar="DURATION", help="the length of a period, such as 30D")
        command.add_argument("--out", metavar="FILE", help="also write the table by period to this file")
        command.add_argument("--plot", default="backtest.png", metavar="FILE", help="the plot (default: %(default)s)")
        command.set_defaults(store=None)
        add_flags(command, "settings", Settings)
        add_flags(command, "reading", ReadOptions)
    elif name == "api":
        command.add_argument("--plan", metavar="NAME[@VERSION]", help="needed only if the store has several plans")
        _add_store_argument(command)
        command.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
        command.add_argument("--port", type=int, default=8000, help="the port (default: %(default)s)")
        command.add_argument("--max-bytes", type=int, default=1_000_000, help="per request (default: %(default)s)")
        command.add_argument("--max-records", type=int, default=1_000, help="per request (default: %(default)s)")
    elif name == "demo":
        command.add_argument(
            "--out", default="crossframe-demo", metavar="DIR", help="the output directory (default: %(default)s)"
        )
        command.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    elif name == "serve":
        command.add_argument("--config", required=True, metavar="FILE")
        command.add_argument("--port", type=int, default=4200, help="the local server's port (default: %(default)s)")
        command.add_argument(
            "--prefect-yaml", metavar="FILE", help="write the deployments for a work pool to FILE, and exit"
        )
        command.add_argument(
            "--take-over", action="store_true", help="replace another store's deployments of the same names"
        )
        command.add_argument("--pool", default="crossframe", help="the work pool's name (default: %(default)s)")
        reports = command.add_argument_group("reports")
        reports.add_argument(
            "--report-host", default="127.0.0.1", metavar="HOST", help="the address to listen on (default: %(default)s)"
        )
        reports.add_argument(
            "--report-port", type=int, metavar="PORT", help="the port (default: the one after --port, or any free one)"
        )
        reports.add_argument("--report-url", metavar="URL", help="the base URL of the UI's links, behind a proxy")
        reports.add_argument("--reports-only", action="store_true", help="serve only the reports, beside a work pool")
    elif name == "notify":
        command.add_argument("name", metavar="NAME")
    else:
        _add_plan_actions(command)


def _add_plan_actions(command: argparse.ArgumentParser) -> None:
    _add_store_argument(command)
    command.set_defaults(name=None)
    actions = command.add_subparsers(metavar="ACTION")

    def add_action(name: str, handler: str, summary: str, *positionals: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=_to_sentence(summary))
        parser.set_defaults(handler=handler)
        _add_store_argument(parser, argparse.SUPPRESS)
        for positional in positionals:
            parser.add_argument(positional, metavar="NAME" if positional == "name" else "NAME[@VERSION]")
        return parser

    add_action("list", "plans:list_versions", "list versions").add_argument("name", nargs="?", metavar="NAME")
    add_action("show", "plans:show_version", "summarise a version", "plan")
    add_action("compare", "plans:compare_versions", "show what differs between two versions", "plan", "other")
    for action in (
        ("promote", "plans:promote_version", "make a version current, and remove any pin", "plan"),
        ("rollback", "plans:roll_back_version", "return to the version that was current before, and pin it", "name"),
        ("pin", "plans:pin_version", "make a version current, and prevent training from replacing it", "plan"),
        ("unpin", "plans:unpin_version", "let training replace the current version again", "name"),
    ):
        add_action(*action).add_argument("--reason", default="", metavar="TEXT", help="why, for the history")
    add_action(
        "history", "plans:show_history", "list promotions, rejections and pins, with the columns that changed", "name"
    )
    add_action("delete", "plans:delete_versions", "delete versions other than the current one").add_argument(
        "plans", nargs="+", metavar="NAME@VERSION"
    )
    export = add_action("export", "plans:export_plan", "write a plan as SQL or as its JSON file", "plan")
    export.add_argument("--out", metavar="FILE", help="a .sql or .json file (default: SQL on standard output)")
    export.add_argument("--table", default="data", help="the table that the SQL reads (default: %(default)s)")
    export.add_argument("--dialect", default="duckdb", help="duckdb, postgres, sqlite or spark (default: %(default)s)")
    export.add_argument(
        "--lookups",
        metavar="WHERE",
        help="a .parquet file or URL#TABLE for the lookup tables (default: inside the SQL)",
    )
    export.add_argument("--lookups-name", metavar="TABLE", help="the table that you will load that file into")
    clean = add_action("clean", "plans:clean_store", "trim the cache, and remove the files of killed runs")
    clean.add_argument(
        "--keep-versions", type=int, metavar="N", help="also delete all but each plan's latest N versions"
    )
    clean.add_argument("--cache-gb", type=float, default=0, help="the cache's target size in GB (default: %(default)s)")


def _add_store_argument(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--store", metavar="DIR", default=default, help="a directory or URL (default: crossframe-store)"
    )


def _to_sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."
