"""The commands that run flows. Prefect is imported only once the arguments have been validated."""

import re
import signal
import threading
from argparse import Namespace
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from crossframe.deployments.cli import terminal
from crossframe.deployments.cli.flags import apply_flags
from crossframe.deployments.config import Dataset, load_config, read_mapping
from crossframe.errors import Alert, CrossframeError, format_list
from crossframe.io import credentials, paths
from crossframe.io.credentials import redact_secrets
from crossframe.io.databases import Database
from crossframe.io.overwrites import check_no_overwrite
from crossframe.io.partitions import list_data_files, read_parsed_partition
from crossframe.io.sources import resolve_source
from crossframe.io.table_formats import is_delta_table
from crossframe.io.write import check_writable, concat_parquet_files, write_table
from crossframe.options import DEFAULT_STORE
from crossframe.registry.writable import WritableStore
from crossframe.report.formatting import format_records
from crossframe.settings import Settings
from crossframe.utils.imports import suspend_gc_for_imports

_PLOT_FORMATS = ("png", "svg", "pdf")


def run_train(args: Namespace) -> None:
    """Run the train or the retrain flow, according to `args.command`."""
    name, dataset, store = _load_dataset_config(args, args.name)
    settings, read, options = (apply_flags(group, args) for group in (dataset.settings, dataset.read, dataset.options))
    if not (data := args.data or dataset.data):
        raise CrossframeError("Give DATA: a file, a directory or glob of partitions, or a database.")
    data = _resolve_data_argument(data, args)
    if args.out:
        check_writable(paths.to_absolute(args.out))
        check_no_overwrite(
            paths.to_absolute(args.out),
            [paths.to_absolute(data), *_list_inputs(args), *WritableStore(store).list_protected_paths()],
        )
        if not dict(options)["write_cross_frame"]:
            raise CrossframeError("--out needs the cross-frame. Leave out --no-write-cross-frame.")
    schema = args.schema or dataset.table_schema
    version, alert = _run_flow(
        args.command, data, name=name, store=store, settings=settings, read=read, options=options, schema=schema
    )
    if args.out:
        provenance = {"plan": str(version), "name": version.name, "version": version.number}
        concat_parquet_files(
            list(map(version.verified, version.files("cross_frame"))), paths.to_absolute(args.out), provenance
        )
    prefix = "Published" if version.is_current else "Saved"
    if not version.is_new:
        prefix = "Nothing has changed since"
    terminal.show_version(version, prefix, args.out and redact_secrets(args.out))
    if alert:
        raise alert


def run_prepare(args: Namespace) -> None:
    """Run the prepare or the predict flow, according to `args.command`."""
    _, dataset, store = _load_dataset_config(args, args.plan.partition("@")[0])
    read = apply_flags(dataset.read, args)
    drift = apply_flags(dataset.drift, args)
    options = apply_flags(dataset.options, args)
    data = _resolve_data_argument(args.data, args)
    check_no_overwrite(paths.to_absolute(args.out), _list_inputs(args))
    schema = args.schema or dataset.new_data_schema
    prepared, alert = _run_flow(
        args.command, data, args.plan, args.out, store=store, read=read, drift=drift, options=options, schema=schema
    )
    terminal.print_line(
        f"{'Predicted' if args.command == 'predict' else 'Prepared'} {prepared.rows:,} rows with {prepared.plan}."
    )
    terminal.show_drift(prepared.drift)
    terminal.show_warnings(prepared.warnings)
    terminal.show_paths({"Output": prepared.path})
    if alert:
        raise alert


def run_backtest(args: Namespace) -> None:
    from crossframe.pipeline.backtesting import backtest

    _, dataset, store = _load_dataset_config(args, args.name)
    settings, read = apply_flags(dataset.settings, args), apply_flags(dataset.read, args)
    if not (data := args.data or dataset.data):
        raise CrossframeError("Give DATA: a file, a directory or glob of partitions, or a database.")
    data, plot_path = paths.to_absolute(data), paths.to_absolute(args.plot)
    if (plot_format := Path(plot_path).suffix[1:].lower()) not in _PLOT_FORMATS:
        raise CrossframeError(f"--plot cannot be {args.plot!r}. Give a file that ends in {format_list(_PLOT_FORMATS)}.")
    for output in filter(None, (args.out, args.plot)):
        check_no_overwrite(
            paths.to_absolute(output), [data, *_list_inputs(args), *WritableStore(store).list_protected_paths()]
        )
    if args.out:
        check_writable(paths.to_absolute(args.out))
    with terminal.collect_warnings(), TemporaryDirectory() as scratch_directory:
        partitions = resolve_source(credentials.resolve_url(data)).take_snapshot(scratch_directory, None).partitions
        frames = [read_parsed_partition(partition, read, settings) for partition in partitions]
        frame = pd.concat([part.take(np.arange(part.n_rows)) for part in frames], ignore_index=True)
        result = backtest(frame, periods=args.periods, horizon=args.horizon, settings=settings)
    table = result.by_period.reset_index()
    terminal.show_table("Backtest", format_records(table.astype({"start": str, "end": str})))
    with paths.write_atomically(plot_path) as file:
        result.plot().savefig(file, format=plot_format)
    if args.out:
        write_table([table], paths.to_absolute(args.out))
    terminal.show_paths({"Plot": redact_secrets(args.plot), "Table": args.out and redact_secrets(args.out)})


def run_api(args: Namespace) -> None:
    from crossframe.deployments.endpoint import serve_predictions

    store = WritableStore(args.store or DEFAULT_STORE)
    if not args.plan and len(names := store.names()) != 1:
        raise CrossframeError(f"The store {store.root!r} has {format_list(names) or 'no plan'}. Name one with --plan.")
    serve_predictions(store, args.plan or names[0], args.host, args.port, args.max_bytes, args.max_records)


def run_demo(args: Namespace) -> None:
    if args.seed < 0:
        raise CrossframeError("--seed cannot be negative.")
    with terminal.show_progress():
        from crossframe.flows.connection import connect_to_server
        from crossframe.flows.demo import demo_flow

        with connect_to_server():
            demo_results = demo_flow(args.out, args.seed)
    print(
        *demo_results,
        f"The model of part 2, by statsmodels:\n{demo_results[1].regression_summary}",
        sep="\n\n",
        end="\n\n",
    )
    terminal.show_paths({"Plot": f"{args.out}/constant-leak.png", "All three models": f"{args.out}/constant-leak.txt"})


def run_serve(args: Namespace) -> None:
    config = load_config(args.config)
    config_path = Path(args.config).resolve()
    report_url = args.report_url and _check_report_url(args.report_url)
    if args.prefect_yaml:
        from crossframe.deployments.definition import render_prefect_yaml

        check_no_overwrite(paths.to_absolute(args.prefect_yaml), _list_inputs(args))
        paths.write_bytes(args.prefect_yaml, render_prefect_yaml(config, args.pool, config_path, report_url).encode())
        terminal.print_line(
            f"Wrote {args.prefect_yaml}. Deploy it with: prefect deploy --all --prefect-file {args.prefect_yaml}"
        )
        return
    from crossframe.deployments.report_server import ReportAddress, run_report_server

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    address = ReportAddress(args.report_host, args.report_port, args.port + 1, report_url)
    with suppress(KeyboardInterrupt), run_report_server(WritableStore(config.store), config.datasets, address) as url:
        print(f"Reports: {url}/reports/NAME", flush=True)
        if args.reports_only:
            threading.Event().wait()
        from crossframe.deployments.serving import serve_config

        with chdir(config_path.parent):  # Runs inherit this directory, so they can import modules from it.
            serve_config(config, config_path, args.port, args.take_over, url)
    print("Stopped.")


def _check_report_url(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:/~%-]+", url):
        raise CrossframeError("--report-url must be like https://reports.example.com/path, with no credentials.")
    return url.rstrip("/")


def run_notify(args: Namespace) -> None:
    from crossframe.flows import notify_data_arrived

    notify_data_arrived(args.name)
    terminal.print_line(f"Sent crossframe.data.arrived for {args.name}.")


def _resolve_data_argument(data: str, args: Namespace) -> str:
    """Combine `data` with --table or --query. For a local path, fail early if it matches no file."""
    if args.table or args.query:
        return str(Database(paths.to_absolute(data).partition("#")[0], args.table, args.query))
    if paths.is_local(data) and not is_delta_table(paths.to_absolute(data)):
        list_data_files(paths.to_absolute(data))
    return data


def _list_inputs(args: Namespace) -> list[str]:
    """List the config file, and the sources of all its data sets."""
    if not args.config:
        return []
    sources = load_config(args.config).list_sources() if "datasets" in read_mapping(args.config) else []
    return [paths.to_absolute(args.config), *sources]


def _run_flow(flow_name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, Alert | None]:
    """Return the flow's result and its `Alert`, if any, so that the caller can print the result before raising."""
    with terminal.show_progress():
        with suspend_gc_for_imports():
            from crossframe import flows

        try:
            return getattr(flows, flow_name)(*args, **kwargs), None
        except Alert as alert:
            return alert.result, alert


def _load_dataset_config(args: Namespace, name: str | None) -> tuple[str | None, Dataset, str]:
    """Return the plan name, data set and store. --config holds either settings alone or a config for serve."""
    content = read_mapping(args.config) if args.config else {}
    if "datasets" not in content:
        return name, Dataset(data="", settings=Settings(**content)), args.store or DEFAULT_STORE
    config = load_config(args.config)
    return *config.select_dataset(name), args.store or config.store
