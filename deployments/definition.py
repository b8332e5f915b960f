"""Deployment definitions, shared by `crossframe serve` and the generated prefect.yaml."""

import json
from pathlib import Path
from typing import Any

import yaml
from prefect.client.schemas.schedules import CronSchedule
from pydantic import ValidationError

from crossframe.coders.registry import check_coders
from crossframe.deployments.config import Config, Dataset
from crossframe.deployments.environment import NO_TELEMETRY
from crossframe.deployments.sync import CONCURRENCY_LIMIT, FLOWS, apply_definition, claim_names, get_entrypoint
from crossframe.errors import CrossframeError, format_value
from crossframe.flows.connection import connect_to_server
from crossframe.io.credentials import has_process_local_secrets
from crossframe.tasks.deployment_record import (
    MANAGE_FLOW,
    PREDICT_FLOW,
    PREPARE_FLOW,
    RECORD_KEY,
    RETRAIN_FLOW,
    DeploymentDefinition,
)


def define_deployments(config: Config, config_path: Path, report_url: str | None = None) -> list[DeploymentDefinition]:
    """Define the retrain, prepare and manage deployments of each data set, and a predict one if it has a model."""
    definitions = []
    for name, dataset in config.datasets.items():
        check_coders(dataset.settings)
        shared: dict[str, Any] = {"name": name, "config": str(config_path), "store": config.store}
        retrain_values = _dump_fields(dataset, "data", "settings", "read", "options", "table_schema")
        prepare_values = _dump_fields(
            dataset, "out", "read", "drift", "options", data="new_data", table_schema="new_data_schema"
        )
        definitions += [
            DeploymentDefinition(
                flow=RETRAIN_FLOW,
                description=f"Keeps the plan {name} fresh.",
                parameters={"name": name, "store": config.store} | retrain_values,
                schedule=_define_schedule(dataset.schedule, dataset.timezone),
                causes=["arrival", "drift"] if dataset.retrain_on_drift else ["arrival"],
                report_url=report_url,
                **shared,
            ),
            DeploymentDefinition(
                flow=PREPARE_FLOW,
                description=f"Prepares a batch with the current version of {name}.",
                parameters={"plan": name, "store": config.store} | prepare_values,
                protected_paths=[str(config_path), *config.list_sources()],
                **shared,
            ),
            DeploymentDefinition(
                flow=MANAGE_FLOW,
                description=f"Approves, rolls back, pins or unpins a version of {name}.",
                parameters={"name": name, "store": config.store},
                **shared,
            ),
        ]
        if dataset.settings.model is not None:
            predict_values = {key: value for key, value in prepare_values.items() if key != "out"}
            definitions.append(
                DeploymentDefinition(
                    flow=PREDICT_FLOW,
                    description=f"Predicts for a batch with the current version of {name}.",
                    parameters={"plan": name, "store": config.store}
                    | predict_values
                    | _dump_fields(dataset, out="predictions"),
                    protected_paths=[str(config_path), *config.list_sources()],
                    schedule=_define_schedule(dataset.predict_schedule, dataset.timezone),
                    **shared,
                )
            )
    return definitions


def render_prefect_yaml(config: Config, pool: str, config_path: Path, report_url: str | None = None) -> str:
    """Return a prefect.yaml for the work pool `pool`. Workers run in the config's directory, to import its modules."""
    names = list(config.datasets)
    definitions = define_deployments(config, config_path, report_url)
    entries = [_build_entry(definition, names, pool) for definition in definitions]
    if has_process_local_secrets(json.dumps(entries)):
        raise CrossframeError(
            "A URL in the config holds credentials, which are never stored, and so cannot reach a worker. Write "
            "${VARIABLE} instead and set it on the workers, or ${secret:NAME} for a Prefect Secret block."
        )
    document = {
        "name": "crossframe",
        "pull": [{"prefect.deployments.steps.set_working_directory": {"directory": str(config_path.parent)}}],
        "deployments": entries,
    }
    return "# Written by `crossframe serve --prefect-yaml`. Change the config, not this file.\n" + yaml.safe_dump(
        document, sort_keys=False
    )


def push_deployment(definition: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Apply `definition` as a push step of prefect.yaml. `names` are all the config's data sets.

    `prefect deploy` then overwrites some fields, so the step returns their values for its templates.
    """
    parsed = DeploymentDefinition.model_validate(definition)
    with connect_to_server():
        messages = claim_names(parsed.config, parsed.store, names, take_over=False)
        deployment, resets = apply_definition(parsed)
    for message in messages + resets:
        print(message)
    return {
        "description": deployment.description,
        "tags": deployment.tags,
        "parameters": _get_empty_parameters(parsed.flow) | deployment.parameters,
        "record": deployment.job_variables[RECORD_KEY],
    }


def _build_entry(definition: DeploymentDefinition, names: list[str], pool: str) -> dict[str, Any]:
    """The entry has no schedules or triggers, because `prefect deploy` would replace the operator's with them."""
    arguments = {"id": "pushed", "names": list(names), "definition": definition.model_dump(exclude_defaults=True)}
    entry: dict[str, Any] = {
        "name": definition.name,
        "entrypoint": get_entrypoint(definition.flow),
        "push": [{f"{__name__}.{push_deployment.__name__}": arguments}],
        "description": "{{ pushed.description }}",
        "tags": "{{ pushed.tags }}",
        "parameters": {name: f"{{{{ pushed.parameters.{name} }}}}" for name in _get_empty_parameters(definition.flow)},
        "schedules": None,
        "work_pool": {"name": pool, "job_variables": {"env": dict(NO_TELEMETRY), RECORD_KEY: "{{ pushed.record }}"}},
    }
    if definition.flow == RETRAIN_FLOW:
        entry["concurrency_limit"] = CONCURRENCY_LIMIT
    return entry


def _get_empty_parameters(flow: str) -> dict[str, Any]:
    """A template needs a value for each parameter, and an empty one is no override."""
    schemas = {} if flow == MANAGE_FLOW else FLOWS[flow].parameters.properties  # Its form holds no overrides.
    return {name: "" if "type" in schema else {} for name, schema in schemas.items()}


def _dump_fields(dataset: Dataset, *names: str, **field_by_parameter: str) -> dict[str, Any]:
    """Return the configured values of the fields `names`, and of renamed fields, by parameter name."""
    values = dataset.model_dump(mode="json", exclude_unset=True)
    fields = {name: name for name in names} | field_by_parameter
    return {parameter: values[field] for parameter, field in fields.items() if values.get(field) is not None}


def _define_schedule(cron: str | None, timezone: str) -> dict[str, str] | None:
    if cron is None:
        return None
    try:
        CronSchedule(cron=cron, timezone=timezone)
    except ValidationError:
        raise CrossframeError(
            f"{format_value(cron)} in {format_value(timezone)} is not a schedule. "
            "Give a cron expression such as '0 3 * * *', and a timezone such as Europe/Oslo."
        ) from None
    return {"cron": cron, "timezone": timezone}
