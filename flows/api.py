"""Run the flows from Python, on a path or on an in-memory table."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import pandas as pd
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import DeploymentResponse
from prefect.logging import disable_run_logger

from crossframe.coders.registry import check_coders
from crossframe.errors import CrossframeError, format_value, suggest_name
from crossframe.flows.build import configure_full_table_cache
from crossframe.flows.connection import connect_to_server, require_server
from crossframe.flows.decorator import RedactingFlow
from crossframe.flows.preparing import Prepared, predict_flow, prepare_flow
from crossframe.flows.retraining import retrain_flow
from crossframe.flows.run_queue import list_deployments, recover_crashed_runs
from crossframe.flows.training import train_flow
from crossframe.io import credentials, paths
from crossframe.io.credentials import redact_secrets
from crossframe.io.databases import Database, parse_database_url
from crossframe.io.leases import acquire_lease, get_rows_directory
from crossframe.io.partitions import list_data_files
from crossframe.io.table_formats import is_delta_table
from crossframe.io.write import save_frame
from crossframe.keywords import add_field_keywords, merge_settings
from crossframe.options import DEFAULT_STORE, DriftLimits, ReadOptions, RunOptions, check_plan_name
from crossframe.registry.version import Version
from crossframe.registry.writable import WritableStore
from crossframe.settings import Settings
from crossframe.tasks import events, reading
from crossframe.tasks.cache import Cache
from crossframe.tasks.client import get_configured_url, is_in_flow_run, open_api_client
from crossframe.tasks.deployment_record import RETRAIN_FLOW, find_deployment, get_record

_MAX_PREFLIGHT_BYTES = 10_000_000  # A larger file is too slow to read twice.


_TRAINING_DOCSTRING = """
    Parameters
    ----------
    data : str, path, Database, or pandas, Polars or Arrow table
        A file, a directory or glob of partitions, a table or query in a database, or an in-memory table.
    outcome : str, optional
        The column to predict. Without one, the treatment uses no outcome.
    name : str, optional
        The plan's name in the store. By default, derived from the name of `data`.
    store : str or path
        The directory or URL that holds plans and the cache.
    settings : Settings, optional
        Base settings, which the keywords override.
    read : ReadOptions
        Options for parsing the data.
    options : RunOptions
        Options for the run, such as its runner and workers.
    schema : pandera schema or str, optional
        Your own checks of the table: a schema, its import path as module:name, or a file that pandera wrote.
    {fields}

    Returns
    -------
    Version
        The version that was published, or the one that this data and these settings made before. `is_current` says
        whether it is live, and `entry.status` and `entry.reason` why.

    Raises
    ------
    Alert
        If `options.strict` is set, and the version was rejected or held.
    """


def _add_training_docstring[Function: Callable[..., Any]](function: Function) -> Function:
    function.__doc__ = f"{function.__doc__}\n{_TRAINING_DOCSTRING}"
    return add_field_keywords(Settings)(function)


@_add_training_docstring
def train(
    data: Any,
    outcome: Any = None,
    *,
    name: str | None = None,
    store: paths.AnyPath = DEFAULT_STORE,
    settings: Settings | None = None,
    read: ReadOptions = ReadOptions(),
    options: RunOptions = RunOptions(),
    schema: Any = None,
    **keywords: Any,
) -> Version:
    """Design a treatment in the train flow, and make it the current version unless another is pinned."""
    return _run_training_flow(
        train_flow, data, name, store, merge_settings(settings, outcome, keywords), read, options, schema
    )


@_add_training_docstring
def retrain(
    data: Any,
    outcome: Any = None,
    *,
    name: str | None = None,
    store: paths.AnyPath = DEFAULT_STORE,
    settings: Settings | None = None,
    read: ReadOptions = ReadOptions(),
    options: RunOptions = RunOptions(),
    schema: Any = None,
    **keywords: Any,
) -> Version:
    """Design a treatment in the retrain flow, and make it current only if it passes the gate."""
    return _run_training_flow(
        retrain_flow, data, name, store, merge_settings(settings, outcome, keywords), read, options, schema
    )


def prepare(
    data: Any,
    plan: paths.AnyPath | Version,
    out: paths.AnyPath | Database,
    *,
    store: paths.AnyPath = DEFAULT_STORE,
    read: ReadOptions = ReadOptions(),
    drift: DriftLimits = DriftLimits(),
    options: RunOptions = RunOptions(),
    schema: Any = None,
) -> Prepared:
    """Treat new data in the prepare flow, and report how far it has drifted.

    Parameters
    ----------
    data : str, path, Database, or pandas, Polars or Arrow table
        A file, a directory or glob of partitions, a table or query in a database, or an in-memory table.
    plan : str, path or Version
        NAME for the current version, NAME@VERSION to pin one, a plan file, or a version.
    out : str, path or Database
        A Parquet, Feather, CSV or TSV file, a directory for Parquet partitions, or a table.
    store : str or path
        The directory or URL that holds plans and the cache.
    read : ReadOptions
        Options for parsing the data.
    drift : DriftLimits
        How far the data may differ from the training data.
    options : RunOptions
        Options for the run, such as its runner and workers.
    schema : pandera schema or str, optional
        Your own checks of the table: a schema, its import path as module:name, or a file that pandera wrote.

    Returns
    -------
    Prepared
        The output path, the plan that was used, and the drift report.

    Raises
    ------
    Alert
        If `options.strict` is set, and the batch has drifted. The output is still written.
    """
    return _run_batch_flow(prepare_flow, data, plan, out, store, read, drift, options, schema)


def predict(
    data: Any,
    plan: str | Version,
    out: paths.AnyPath | Database,
    *,
    store: paths.AnyPath = DEFAULT_STORE,
    read: ReadOptions = ReadOptions(),
    drift: DriftLimits = DriftLimits(),
    options: RunOptions = RunOptions(),
    schema: Any = None,
) -> Prepared:
    """Predict for new data in the predict flow, log the predictions by `key`, and report drift.

    The output has the key and kept columns, the predictions, and `model_version`.

    Parameters
    ----------
    data : str, path, Database, or pandas, Polars or Arrow table
        A file, a directory or glob of partitions, a table or query in a database, or an in-memory table.
    plan : str or Version
        NAME for the current version, NAME@VERSION to pin one, or a version.
    out : str, path or Database
        A Parquet, Feather, CSV or TSV file, a directory for Parquet partitions, or a table.
    store : str or path
        The directory or URL that holds plans and the cache.
    read : ReadOptions
        Options for parsing the data.
    drift : DriftLimits
        How far the data may differ from the training data.
    options : RunOptions
        Options for the run, such as its runner and workers.
    schema : pandera schema or str, optional
        Your own checks of the table: a schema, its import path as module:name, or a file that pandera wrote.

    Returns
    -------
    Prepared
        The output path, the plan that was used, and the drift report.

    Raises
    ------
    Alert
        If `options.strict` is set, and the batch has drifted. The output is still written.
    """
    return _run_batch_flow(predict_flow, data, plan, out, store, read, drift, options, schema)


def _run_batch_flow(
    flow: RedactingFlow[..., Prepared],
    data: Any,
    plan: paths.AnyPath | Version,
    out: paths.AnyPath | Database,
    store: paths.AnyPath,
    read: ReadOptions,
    drift: DriftLimits,
    options: RunOptions,
    schema: Any,
) -> Prepared:
    store = plan.store if isinstance(plan, Version) else paths.to_absolute(store)
    out = paths.to_absolute(str(out))
    with _materialize_data(data, store) as path:
        # Skip the embedded server unless it is needed for remote I/O retries, Secret blocks or another runner.
        is_local_run = options.runner == "threads" and all(map(paths.is_local, (path, str(plan), out, store)))
        needs_server = not is_local_run or get_configured_url() or is_in_flow_run()
        run = flow if needs_server else flow.run_without_server
        return run(path, str(plan), out, store, read, drift, options, schema)


def notify_data_arrived(name: str) -> None:
    """Send `crossframe.data.arrived`, which retrains `name` on its data as it then is.

    Prefect silently drops an event that no trigger matches, so this first checks that `name` is deployed.

    Parameters
    ----------
    name : str
        A data set in the config that `crossframe serve` was given.
    """
    check_plan_name(name)
    with _connect_to_configured_server() as client:
        deployment = _get_retrain_deployment(client, name)
        recover_crashed_runs(client, deployment)
        record = get_record(deployment)  # A user's own deployment of the flow has none.
        events.emit_event(events.DATA_ARRIVED, name, record.store_id if record else None, {})


def get_event_match(name: str | None = None, *, store: paths.AnyPath | None = None) -> dict[str, list[str]]:
    """Return the `match` of a Prefect trigger that fires for a plan's events from one store, and not from others.

    Parameters
    ----------
    name : str, optional
        The plan's name. Every plan, if not given.
    store : str or path, optional
        The plan's store. If not given, the one that `name` is deployed with on the configured Prefect server.

    Returns
    -------
    dict
        The values to match, by resource label: `prefect.resource.id` and `crossframe.store.id`.
    """
    resource_id = events.RESOURCE_ID_TEMPLATE.format("*" if name is None else check_plan_name(name))
    if store is not None:
        store_ids = {WritableStore(store).get_id()}
    else:
        with _connect_to_configured_server() as client:
            if name is None:
                deployments = list_deployments(client, [RETRAIN_FLOW])
            else:
                deployments = [_get_retrain_deployment(client, name)]
            store_ids = {record.store_id for record in map(get_record, deployments) if record}
    if not store_ids:
        raise CrossframeError(
            "No config has deployed the plan on this server. Run crossframe serve first, or set store."
        )
    return {events.RESOURCE_ID_LABEL: [resource_id], events.STORE_ID_LABEL: sorted(store_ids)}


@contextmanager
def _connect_to_configured_server() -> Iterator[SyncPrefectClient]:
    if not get_configured_url():
        raise CrossframeError("No Prefect server is configured. Set PREFECT_API_URL as crossframe serve prints it.")
    with connect_to_server(), open_api_client() as client:
        yield client


def _get_retrain_deployment(client: SyncPrefectClient, name: str) -> DeploymentResponse:
    if deployment := find_deployment(RETRAIN_FLOW, name):
        return deployment
    names = [deployment.name for deployment in list_deployments(client, [RETRAIN_FLOW])]
    url = redact_secrets(str(get_configured_url()))
    raise CrossframeError(f"No data set {format_value(name)} is deployed on {url}. {suggest_name(name, names)}")


def _run_training_flow(
    flow: Callable[..., Version],
    data: Any,
    name: str | None,
    store: paths.AnyPath,
    settings: Settings,
    read: ReadOptions,
    options: RunOptions,
    schema: Any,
) -> Version:
    check_coders(settings)
    name = check_plan_name(_derive_plan_name(data) if name is None else name)
    with _materialize_data(data, paths.to_absolute(credentials.resolve_url(str(store)))) as path:
        # A remote file would be fetched twice, and its credentials may be on the server.
        if paths.is_local(path) and not get_configured_url() and not is_delta_table(path):
            _run_preflight_checks(path, paths.to_absolute(store), read, settings, options, schema)
        version = flow(path, name, settings, paths.to_absolute(store), read, options, schema)
    return replace(version, index=data.index) if isinstance(data, pd.DataFrame) else version


@contextmanager
def _materialize_data(data: Any, store: str) -> Iterator[str]:
    """Yield a path for `data`. Flow parameters are sent as JSON, so an in-memory table goes into a temporary file."""
    if isinstance(data, str | PathLike | Database):
        if paths.is_database(path := paths.to_absolute(str(data))):
            parse_database_url(path)  # Reject a URL with no table before a server starts.
        yield path
        return
    with acquire_lease(store) as lease:
        yield save_frame(data, get_rows_directory(store, lease))


def _derive_plan_name(data: Any) -> str:
    if isinstance(data, str | Database) and paths.is_database(str(data)):
        data = paths.get_file_name(paths.to_absolute(str(data)))
    path = re.sub(r"^.*@|\?.*", "", redact_secrets(data)) if isinstance(data, str) and "://" in data else data
    stems = (part.split(".")[0] for part in PurePath(path).parts[::-1]) if isinstance(data, str | PathLike) else ()
    names = (re.sub("[^A-Za-z0-9_]+", "-", stem).strip("-_")[:80] for stem in stems if "*" not in stem)
    return next(filter(None, names), "table")


def _run_preflight_checks(
    path: str, store: str, read: ReadOptions, settings: Settings, options: RunOptions, schema: Any
) -> None:
    """Hide the embedded server's startup time: validate a small file before it, or read a large one during it."""
    if Path(list_data_files(path)[0]).stat().st_size < _MAX_PREFLIGHT_BYTES:
        reading.validate_first_partition(path, read, settings, options.partition_rows, schema)
    elif paths.is_local(store) and not is_in_flow_run():
        with ThreadPoolExecutor(1) as pool, disable_run_logger():
            server_start = pool.submit(copy_context().run, require_server)
            reading.warm_validation_cache(
                configure_full_table_cache(Cache(store), options), path, read, settings, options.partition_rows
            )
        server_start.result()
