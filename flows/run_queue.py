"""A deployment's run queue: coalesce duplicate retrains, and recover from crashed runs."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any
from uuid import UUID

from prefect import get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from crossframe.errors import CrossframeError
from crossframe.flows.overrides import RUN_METADATA, extract_overrides
from crossframe.io import credentials, paths
from crossframe.io.leases import list_leases
from crossframe.options import DEFAULT_STORE
from crossframe.tasks.client import open_api_client
from crossframe.tasks.deployment_record import get_base_parameters

_EVENT_CAUSES = ("arrival", "drift", "restart")


def coalesce_queued_runs() -> list[str | None]:
    """Delete the deployment's scheduled, event-triggered runs that have this run's parameters.

    Call this before reading the data, so that this run covers them. Return the `batch` of each drift-triggered one.
    """
    context = FlowRunContext.get()
    if not context or not context.flow_run or not context.flow_run.deployment_id:
        return []
    current_run = context.flow_run
    with open_api_client() as client:
        duplicate_runs = [
            run
            for run in _list_flow_runs(client, context.flow_run.deployment_id, "SCHEDULED")
            if run.parameters.get("cause") in _EVENT_CAUSES
            and _extract_config_overrides(run.parameters) == _extract_config_overrides(current_run.parameters)
        ]
        for run in duplicate_runs:
            with suppress(ObjectNotFound):
                client.delete_flow_run(run.id)
    if duplicate_runs:
        get_run_logger().info("Coalesced %d queued runs into this run.", len(duplicate_runs))
    batches = [run.parameters.get("batch") for run in duplicate_runs if run.parameters["cause"] == "drift"]
    return [batch and credentials.replace_secrets_with_references(batch) for batch in batches]


def _extract_config_overrides(parameters: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in extract_overrides(parameters).items() if key not in RUN_METADATA}


def recover_crashed_runs(
    client: SyncPrefectClient, deployment: DeploymentResponse, suspected_run_ids: Collection[UUID] | None = ()
) -> set[UUID]:
    """Mark runs whose process died as Crashed, free their concurrency slots, and queue one replacement retrain.

    A run is dead if its lease is. A run with no lease may be starting or ending, so its ID is returned, and it counts
    as dead if a later call has it in `suspected_run_ids`. None, passed when `serve` restarts, suspects every run.
    """
    started_runs = _list_flow_runs(client, deployment.id, "PENDING", "RUNNING", "CANCELLING")
    is_alive: dict[str | None, bool] = {}
    configured_store = get_base_parameters(deployment).get("store", DEFAULT_STORE)
    for store in {run.parameters.get("store") or configured_store for run in started_runs}:
        with suppress(CrossframeError, OSError):  # The sender of an event may have no access to the store.
            is_alive |= {lease.flow_run_id: lease.is_live for lease in list_leases(paths.to_absolute(store))}
    dead_runs = [
        run
        for run in started_runs
        if not is_alive.get(str(run.id), suspected_run_ids is not None and run.id not in suspected_run_ids)
    ]
    for run in dead_runs:
        client.set_flow_run_state(run.id, Crashed(message="Its process died. No version is harmed."), force=True)
    if limit := deployment.global_concurrency_limit:
        # A killed server keeps the count of active slots, but not which runs hold them.
        if limit.active_slots and len(dead_runs) == len(started_runs):
            client.update_global_concurrency_limit(limit.name, GlobalConcurrencyLimitUpdate(active_slots=0))
        if dead_runs:
            client.create_flow_run_from_deployment(deployment.id, parameters={"cause": "restart"})
    return {run.id for run in started_runs if run.state_name == "Running" and str(run.id) not in is_alive}


def list_deployments(client: SyncPrefectClient, flows: list[str]) -> list[DeploymentResponse]:
    deployments: list[DeploymentResponse] = []
    flow_filter = FlowFilter.model_validate({"name": {"any_": flows}})
    while page := client.read_deployments(flow_filter=flow_filter, offset=len(deployments)):
        deployments += page
    return deployments


def _list_flow_runs(client: SyncPrefectClient, deployment_id: UUID, *state_types: str) -> list[FlowRun]:
    run_filter = {"deployment_id": {"any_": [deployment_id]}, "state": {"type": {"any_": state_types}}}
    return client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(run_filter))
