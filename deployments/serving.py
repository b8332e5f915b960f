"""Serve the deployments, starting a local Prefect server if none is configured."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from itertools import count
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import serve
from prefect.client.schemas.responses import DeploymentResponse
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings
from prefect.types.entrypoint import EntrypointType

from crossframe.deployments.config import Config
from crossframe.deployments.definition import define_deployments
from crossframe.deployments.local_server import run_local_server
from crossframe.deployments.sync import FLOWS, apply_definition, claim_names, pause_deployment
from crossframe.errors import CrossframeError, ServerError
from crossframe.flows.connection import (
    bypass_proxies_on_loopback,
    connect_to_server,
    flush_to_server,
    require_server,
)
from crossframe.flows.run_queue import list_deployments, recover_crashed_runs
from crossframe.flows.runtime import publish_registry_updates
from crossframe.io.credentials import redact_secrets
from crossframe.registry.state import RegistryState
from crossframe.registry.writable import WritableStore
from crossframe.tasks.client import get_configured_url, open_api_client

_POLL_INTERVAL_SECONDS = 3
_POLLS_PER_RECOVERY = 10


def serve_config(config: Config, config_path: Path, port: int, take_over: bool, report_url: str) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    definitions = define_deployments(config, config_path, report_url)
    with ExitStack() as exit_stack:
        server = None
        if url := get_configured_url():
            ui_url = get_current_settings().ui_url or url.removesuffix("/api")
        else:
            print("Starting a Prefect server...", flush=True)
            bypass_proxies_on_loopback()
            ui_url = f"http://127.0.0.1:{port}"
            server = exit_stack.enter_context(run_local_server(port))
            exit_stack.enter_context(temporary_settings({PREFECT_API_URL: f"{ui_url}/api"}))
        with connect_to_server():
            messages = claim_names(str(config_path), config.store, list(config.datasets), take_over)
            deployments = []
            for definition in definitions:
                deployment, resets = apply_definition(definition, take_over)
                deployments.append(_to_runner_deployment(deployment, definition.flow))
                messages += resets
            _recover_deployments(config, suspected_run_ids=None)
        for message in messages:
            print(message)
        print(redact_secrets(f"Serving {', '.join(config.datasets)}. Stop with Ctrl-C.\nPrefect UI: {ui_url}"))
        print(redact_secrets(f"In other shells: export PREFECT_API_URL={get_configured_url()}"), flush=True)
        with _run_monitor_thread(config, server):
            try:
                serve(*deployments, pause_on_shutdown=False, print_starting_message=False)
            except Exception:
                require_server()  # Prefect's runner raises if the server stays unreachable.
                raise
            finally:
                with suppress(ServerError), connect_to_server():
                    for definition in definitions:
                        pause_deployment(definition)
        flush_to_server()


def _to_runner_deployment(deployment: DeploymentResponse, flow: str) -> Any:
    """Convert for Prefect's runner, which reapplies every field that is set. The operator's fields are left unset."""
    runner_deployment: Any = FLOWS[flow].to_deployment(
        name=deployment.name, paused=deployment.paused, entrypoint_type=EntrypointType.MODULE_PATH
    )
    runner_deployment.model_fields_set.intersection_update(
        {"name", "flow_name", "entrypoint", "version", "paused", "work_pool_name"}
    )
    return runner_deployment


def _recover_deployments(config: Config, suspected_run_ids: set[UUID] | None) -> set[UUID]:
    """Recover the crashed runs of the config's deployments. Return the run IDs to check again on the next call."""
    with open_api_client() as client:
        deployments = list_deployments(client, list(FLOWS))
        return {
            run_id
            for deployment in deployments
            if deployment.name in config.datasets
            for run_id in recover_crashed_runs(client, deployment, suspected_run_ids)
        }


@contextmanager
def _run_monitor_thread(config: Config, server: "subprocess.Popen[bytes] | None") -> Iterator[None]:
    """Run a thread that publishes other processes' registry changes, recovers crashed runs and reports outages."""
    store, stopped = WritableStore(config.store), threading.Event()
    published_states: dict[str, RegistryState] = {}
    suspected_run_ids: set[UUID] = set()

    def poll_once(poll_number: int) -> None:
        nonlocal suspected_run_ids
        for name in config.datasets:
            if (state := store.read_state(name)) != published_states.get(name):
                publish_registry_updates(store, name)
                published_states[name] = state
        if poll_number % _POLLS_PER_RECOVERY == 0:
            suspected_run_ids = _recover_deployments(config, suspected_run_ids)

    def run_monitor() -> None:
        last_error_message = ""
        for poll_number in count(1):
            if stopped.wait(_POLL_INTERVAL_SECONDS):
                return
            if server and server.poll() is not None:
                print("crossframe: The local Prefect server has died. Run serve again.", file=sys.stderr, flush=True)
                os._exit(1)  # A clean shutdown would spend minutes trying to reach it.
            try:
                with connect_to_server():
                    poll_once(poll_number)
                last_error_message = ""
            except (CrossframeError, OSError) as error:
                error_message = redact_secrets(str(error))
                if error_message != last_error_message:
                    last_error_message = error_message
                    print(f"crossframe: {error_message}", file=sys.stderr, flush=True)

    threading.Thread(target=copy_context().run, args=[run_monitor], daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
