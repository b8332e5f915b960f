"""Bring the server's deployments up to date with a config, and keep what an operator changed in the UI.

Each deployment records the definition that was last applied. Only what differs from that record is written.
"""

import json
from operator import attrgetter
from typing import Any

from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import ConcurrencyLimitStrategy, ConcurrencyOptions, DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import DeploymentEventTrigger

from crossframe.errors import CrossframeError, format_list, format_value
from crossframe.flows import manage_flow, predict_flow, prepare_flow, retrain_flow
from crossframe.flows.overrides import (
    extract_overrides,
    flatten_parameters,
    format_overrides,
    nest_parameters,
)
from crossframe.flows.run_queue import list_deployments
from crossframe.io import checksums
from crossframe.registry.writable import WritableStore
from crossframe.tasks.client import open_api_client
from crossframe.tasks.deployment_record import (
    MANAGE_FLOW,
    PREDICT_FLOW,
    PREPARE_FLOW,
    RECORD_KEY,
    RETRAIN_FLOW,
    AppliedTrigger,
    DeploymentDefinition,
    DeploymentRecord,
    find_deployment,
    get_base_parameters,
    get_record,
)
from crossframe.tasks.events import DATA_ARRIVED, DATA_DRIFTED, build_resource_labels
from crossframe.tasks.status_artifact import find_or_create_status_path, show_status

FLOWS: dict[str, Flow[..., Any]] = {
    RETRAIN_FLOW: retrain_flow,
    PREPARE_FLOW: prepare_flow,
    PREDICT_FLOW: predict_flow,
    MANAGE_FLOW: manage_flow,
}
# Prefect's default queue is not first in, first out. That is safe, since every run reads the latest data.
CONCURRENCY_LIMIT = 1
_SCHEDULE_SLUG = "config"
_DEBOUNCE_SECONDS = 10
_EVENT_BY_CAUSE = {"arrival": DATA_ARRIVED, "drift": DATA_DRIFTED}


def get_entrypoint(flow: str) -> str:
    return f"{FLOWS[flow].fn.__module__}.{FLOWS[flow].fn.__name__}"


def claim_names(config_path: str, store: str, names: list[str], take_over: bool) -> list[str]:
    """Check that no other store has deployed any of `names`, and delete the deployments that the config has dropped.

    A deployment belongs to a store and a config path together. Return the messages to print.
    """
    store_id, removed_names = WritableStore(store).get_id(), set()
    with open_api_client() as client:
        deployments = list_deployments(client, list(FLOWS))
        for deployment in deployments:
            if deployment.name in names and not take_over:
                _check_owner(deployment, store, store_id)
        for deployment in deployments:
            record = get_record(deployment)
            # A duplicate that was made in the UI has its original's record under another name.
            is_owned = record and (record.store_id, record.config, record.name) == (
                store_id,
                config_path,
                deployment.name,
            )
            if is_owned and deployment.name not in names:
                _sync_automations(client, deployment, [], store_id)
                client.delete_deployment(deployment.id)
                removed_names.add(deployment.name)
    if not removed_names:
        return []
    return [f"Removed the deployments of {format_list(sorted(removed_names))}, which the config no longer has."]


def apply_definition(definition: DeploymentDefinition, take_over: bool = False) -> tuple[DeploymentResponse, list[str]]:
    """Create or update a deployment. Return it, and a message for each change of the operator's that was reset."""
    store = WritableStore(definition.store)
    store_id = store.get_id()
    with open_api_client() as client:
        deployment = find_deployment(definition.flow, definition.name) or _create_deployment(
            client, definition, store_id
        )
        if not take_over:  # Another store may have deployed the name since `claim_names` checked.
            _check_owner(deployment, definition.store, store_id)
        previous = get_record(deployment)
        triggers, automation_resets = _sync_automations(client, deployment, definition.causes, store_id)
        record = DeploymentRecord(**dict(definition), store_id=store_id, triggers=triggers)
        record.description += f" [Which version is live]({find_or_create_status_path(store, definition.name)})"

        # Without a record, the deployment's parameters are its former config, not overrides.
        parameters, resets = _reset_overrides(deployment.parameters if previous else {}, deployment, record)
        resets += _sync_schedules(client, deployment, previous, record) + automation_resets
        resets += _remove_predict_deployment(client, record) if record.flow == RETRAIN_FLOW else []
        is_description_current = previous and previous.description == record.description
        update = DeploymentUpdate(
            description=deployment.description if is_description_current else record.description,
            parameters=parameters,
            paused=deployment.paused and previous is not None and not previous.is_paused_by_serve,
            job_variables=deployment.job_variables | {RECORD_KEY: record.model_dump()},
            parameter_openapi_schema=FLOWS[definition.flow].parameters.model_dump(exclude_unset=True),
        )
        client.update_deployment(deployment.id, update)
        show_status(store, definition.name)
        prefix = f"The config of {definition.flow}/{definition.name} has changed"
        return client.read_deployment(deployment.id), [f"{prefix}: {reset}." for reset in resets]


def _remove_predict_deployment(client: SyncPrefectClient, record: DeploymentRecord) -> list[str]:
    """Delete the predict deployment of a data set that no longer has a model. `record` is its retrain deployment's."""
    deployment = (
        None if record.parameters.get("settings", {}).get("model") else find_deployment(PREDICT_FLOW, record.name)
    )
    owner = get_record(deployment)
    if not (deployment and owner and (owner.store_id, owner.config) == (record.store_id, record.config)):
        return []
    client.delete_deployment(deployment.id)
    return [f"deleted {PREDICT_FLOW}/{record.name}, since there is no model"]


def pause_deployment(definition: DeploymentDefinition) -> None:
    """Pause a deployment until it is next applied, so that no scheduled runs accumulate. An operator's pause stays."""
    deployment = find_deployment(definition.flow, definition.name)
    record = get_record(deployment)
    if deployment and record and not deployment.paused and record.store_id == WritableStore(definition.store).get_id():
        record.is_paused_by_serve = True
        job_variables = deployment.job_variables | {RECORD_KEY: record.model_dump()}
        with open_api_client() as client:
            client.update_deployment(deployment.id, DeploymentUpdate(paused=True, job_variables=job_variables))


def _check_owner(deployment: DeploymentResponse, store: str, store_id: str) -> None:
    record, owner_store = get_record(deployment), get_base_parameters(deployment).get("store")
    if record.store_id == store_id if record else owner_store == store:
        return
    qualifier = " on another machine or since deleted" if owner_store == store else ""
    raise CrossframeError(
        f"The name {format_value(deployment.name)} is already deployed on this server for another store, "
        f"at {owner_store!r}{qualifier}. Rename the data set in the config. "
        f"If {store!r} replaces that store, run serve with --take-over, or delete that name's deployments."
    )


def _create_deployment(
    client: SyncPrefectClient, definition: DeploymentDefinition, store_id: str
) -> DeploymentResponse:
    """The record claims the name, and has no schedule or trigger yet."""
    record = DeploymentRecord(**definition.model_dump(exclude={"schedule"}), store_id=store_id)
    is_limited = definition.flow == RETRAIN_FLOW
    deployment_id = client.create_deployment(
        client.create_flow_from_name(definition.flow),
        definition.name,
        description=definition.description,
        entrypoint=get_entrypoint(definition.flow),
        concurrency_limit=CONCURRENCY_LIMIT if is_limited else None,
        concurrency_options=ConcurrencyOptions(collision_strategy=ConcurrencyLimitStrategy.ENQUEUE)
        if is_limited
        else None,
        job_variables={RECORD_KEY: record.model_dump()},
    )
    return client.read_deployment(deployment_id)


def _reset_overrides(
    parameters: dict[str, Any],
    deployment: DeploymentResponse,
    record: DeploymentRecord,
    owner_label: str = "the deployment",
) -> tuple[dict[str, Any], list[str]]:
    """Remove from `parameters` each override whose configured value has changed."""
    old, new = flatten_parameters(get_base_parameters(deployment)), flatten_parameters(record.parameters)
    overrides = extract_overrides(parameters)
    stale = {key: value for key, value in overrides.items() if old.get(key) != new.get(key)}
    if not stale:
        return parameters, []
    remaining = nest_parameters({key: value for key, value in overrides.items() if key not in stale})
    return remaining, [f"removed the override {format_overrides(stale, new)} from {owner_label}"]


def _sync_schedules(
    client: SyncPrefectClient,
    deployment: DeploymentResponse,
    previous: DeploymentRecord | None,
    record: DeploymentRecord,
) -> list[str]:
    resets, configured = [], None
    # With no record, the config's schedule has no slug, and is the oldest with its cause.
    for schedule in sorted(deployment.schedules, key=attrgetter("created"), reverse=True):
        owner_label = f"the schedule {_format_schedule(schedule)}"
        parameters, removals = _reset_overrides(schedule.parameters, deployment, record, owner_label)
        if removals:
            client.update_deployment_schedule(deployment.id, schedule.id, parameters=parameters)
        resets += removals
        if schedule.slug == _SCHEDULE_SLUG or (previous is None and schedule.parameters.get("cause") == "schedule"):
            configured = schedule
    if previous and previous.schedule == record.schedule:
        return resets

    cron = None if record.schedule is None else CronSchedule.model_validate(record.schedule)
    if configured and cron:
        client.update_deployment_schedule(deployment.id, configured.id, schedule=cron, slug=_SCHEDULE_SLUG)
    elif configured:
        client.delete_deployment_schedule(deployment.id, configured.id)
    elif cron:
        client.create_deployment_schedules(
            deployment.id, [DeploymentScheduleCreate(schedule=cron, slug=_SCHEDULE_SLUG)]
        )
    replacement = "none" if cron is None else f"'{cron.cron}' in {cron.timezone}"
    if configured and configured.schedule != cron:
        resets.append(f"reset the schedule {_format_schedule(configured)} to {replacement}")
    elif not configured and cron and previous and previous.schedule:
        resets.append(f"recreated the deleted schedule as {replacement}")
    return resets


def _format_schedule(schedule: DeploymentSchedule) -> str:
    timing = schedule.schedule
    rule = getattr(timing, "cron", None) or getattr(timing, "rrule", None) or f"every {getattr(timing, 'interval', '')}"
    return f"{format_value(rule)} in {getattr(timing, 'timezone', None) or 'UTC'}"


def _define_trigger(name: str, cause: str, store_id: str) -> dict[str, Any]:
    batch = {"batch": "{{ event.payload.get('data', '') }}"} if cause == "drift" else {}
    return {
        "name": f"retrain-{name}-on-{cause}",
        "expect": [_EVENT_BY_CAUSE[cause]],
        "match": build_resource_labels(name, store_id),
        # Debounce: later events in the window are ignored, and the run is delayed until it ends to read their data.
        "within": _DEBOUNCE_SECONDS,
        "schedule_after": _DEBOUNCE_SECONDS,
        "parameters": {"cause": cause} | batch,
    }


def _sync_automations(
    client: SyncPrefectClient, deployment: DeploymentResponse, causes: list[str], store_id: str
) -> tuple[dict[str, AppliedTrigger], list[str]]:
    """Replace the automations whose definitions have changed. One that the operator disabled stays disabled.

    Return what is now applied, by cause, and a message for each reset.
    """
    record = get_record(deployment)
    existing = client.read_resource_related_automations(f"prefect.deployment.{deployment.id}")
    applied, resets = {}, []
    for cause in _EVENT_BY_CAUSE:
        trigger = _define_trigger(deployment.name, cause, store_id)
        digest = checksums.compute_digest(json.dumps(trigger).encode())
        previous = record and record.triggers.get(cause)
        if cause in causes and previous and previous.digest == digest:
            applied[cause] = previous
            continue
        # The operator may have renamed it, so match by name only if no ID was recorded.
        matches = [
            item for item in existing if (str(item.id) == previous.id if previous else item.name == trigger["name"])
        ]
        for automation in matches:
            client.delete_automation(automation.id)
        if cause in causes:
            is_enabled = all(automation.enabled for automation in matches)
            applied[cause] = AppliedTrigger(
                id=_create_automation(client, deployment, trigger, is_enabled), digest=digest
            )
        if matches or (previous and cause in causes):
            resets.append(f"{'recreated' if cause in causes else 'deleted'} the automation {trigger['name']}")
    return applied, resets


def _create_automation(
    client: SyncPrefectClient, deployment: DeploymentResponse, definition: dict[str, Any], is_enabled: bool
) -> str:
    trigger = DeploymentEventTrigger(**definition, enabled=is_enabled)
    trigger.set_deployment_id(deployment.id)
    # Prefect deletes the automations that a deployment owns whenever that deployment is applied.
    return str(client.create_automation(trigger.as_automation().model_copy(update={"owner_resource": None})))
