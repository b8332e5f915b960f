"""The config's description of a deployment, saved in its job variables.

Parameters cannot hold it, because the UI copies them into schedules and replaces them with its forms' values.
"""

from functools import lru_cache
from typing import Any
from uuid import UUID

from prefect.client.schemas.responses import DeploymentResponse
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from pydantic import BaseModel

from crossframe.tasks.client import open_api_client

RECORD_KEY = "crossframe"
RETRAIN_FLOW = "crossframe-retrain"
PREPARE_FLOW = "crossframe-prepare"
PREDICT_FLOW = "crossframe-predict"
MANAGE_FLOW = "crossframe-manage"


class DeploymentDefinition(BaseModel):
    """One deployment, as the config file at `config` defines it.

    `parameters` are the base of every run. `protected_paths` are the whole config's sources, which no output may
    replace. `schedule` has a `cron` and a `timezone`, and `causes` names the events that start a run.
    `report_url` is the base URL of the server that has the reports.
    """

    flow: str
    name: str
    config: str
    store: str
    description: str
    parameters: dict[str, Any]
    protected_paths: list[str] = []
    schedule: dict[str, str] | None = None
    causes: list[str] = []
    report_url: str | None = None


class AppliedTrigger(BaseModel):
    """The `id` of an automation, and the `digest` of the trigger that it was created from."""

    id: str
    digest: str


class DeploymentRecord(DeploymentDefinition):
    """A definition as last applied. `triggers` has an item for each of its `causes`."""

    store_id: str
    triggers: dict[str, AppliedTrigger] = {}
    is_paused_by_serve: bool = False


def get_record(deployment: DeploymentResponse | None) -> DeploymentRecord | None:
    """Return None for a deployment that was not made from a config."""
    saved = deployment and deployment.job_variables.get(RECORD_KEY)
    return DeploymentRecord.model_validate(saved) if saved else None


def get_base_parameters(deployment: DeploymentResponse) -> dict[str, Any]:
    """Return the parameters that a run's parameters override."""
    record = get_record(deployment)
    return deployment.parameters if record is None else record.parameters


def find_deployment(flow: str, name: str) -> DeploymentResponse | None:
    with open_api_client() as client:
        try:
            return client.read_deployment_by_name(f"{flow}/{name}")
        except ObjectNotFound:
            return None


def get_current_deployment() -> DeploymentResponse | None:
    """Return the current flow run's deployment. It is read once per run."""
    context = FlowRunContext.get()
    if not context or not context.flow_run or not context.flow_run.deployment_id:
        return None
    return _read_deployment(context.flow_run.deployment_id, context.flow_run.id)


@lru_cache(1)
def _read_deployment(deployment_id: UUID, flow_run_id: UUID) -> DeploymentResponse:
    with open_api_client() as client:
        return client.read_deployment(deployment_id)
