"""Applying a config to a server: ownership, the operator's changes, and a run's overrides."""

import shutil
import uuid

import httpx
import pytest
import yaml
from helpers import make_mixed_table, query_api, wait_until
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.events import Resource, ResourceSpecification
from prefect.events.schemas.automations import AutomationCore
from prefect.flow_engine import run_flow

import crossframe as cf
from crossframe import flows
from crossframe.deployments.config import load_config
from crossframe.deployments.definition import define_deployments
from crossframe.deployments.sync import FLOWS, apply_definition, claim_names, pause_deployment
from crossframe.tasks.deployment_record import PREPARE_FLOW, RETRAIN_FLOW, find_deployment

pytestmark = pytest.mark.usefixtures("server")

DATASET = {"data": "data.parquet", "settings": {"outcome": "y", "exclude": ["colour"], "coders": ["impact"]}}


@pytest.fixture
def name():
    return f"set-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def client():
    with get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def deploy(tmp_path, data):
    """Apply a config as `serve` does, and return what it would print."""

    def apply_config(datasets, store="store", file_name="config.yaml", take_over=False):
        path = tmp_path / file_name
        path.write_text(yaml.safe_dump({"store": store, "datasets": datasets}))
        config = load_config(str(path))
        messages = claim_names(str(path), config.store, list(datasets), take_over)
        return messages + [
            reset for item in define_deployments(config, path) for reset in apply_definition(item, take_over)[1]
        ]

    return apply_config


def run_deployment(client, name, flow=RETRAIN_FLOW, **parameters):
    flow_run = client.create_flow_run_from_deployment(find_deployment(flow, name).id, parameters=parameters)
    return run_flow(FLOWS[flow], flow_run, parameters=flow_run.parameters, return_type="state")


def get_automations(client, name):
    resource_id = f"prefect.deployment.{find_deployment(RETRAIN_FLOW, name).id}"
    return {item.name.rpartition("-")[2]: item for item in client.read_resource_related_automations(resource_id)}


def test_empty_parameters_keep_configured_values(deploy, client, name, store):
    deploy({name: DATASET})
    blank_settings = {"outcome": None, "exclude": [None], "coders": [], "types": {}, "weights": "", "folds": 5}
    state = run_deployment(client, name, data="", settings=blank_settings, read={}, table_schema=None)
    assert (state.name, "override" in state.message) == ("Promoted", False)
    expected = cf.Settings(**DATASET["settings"]).model_dump(mode="json")
    assert cf.Store(store).get(name).manifest["settings"] == expected


def test_override_applies_to_one_run_and_is_reported(deploy, client, name, store):
    deploy({name: DATASET})
    state = run_deployment(client, name, settings={"exclude": ["shop"], "folds": 3})
    assert "settings.exclude=['shop'] (configured: ['colour']), settings.folds=3. The next scheduled" in state.message
    assert "override" not in run_deployment(client, name).message
    used = [version.manifest["settings"] for version in cf.Store(store).versions(name)]
    assert [(item["outcome"], item["exclude"], item["folds"]) for item in used] == [
        ("y", ["shop"], 3),
        ("y", ["colour"], 5),
    ]


def test_user_deployment_parameters_are_the_base(client, name, data, store):
    parameters = {"data": str(data), "name": name, "store": str(store), "settings": DATASET["settings"]}
    flows.retrain_flow.to_deployment(name, parameters=parameters).apply()
    assert run_deployment(client, name, settings={"outcome": None, "folds": 3}).name == "Promoted"
    settings = cf.Store(store).get(name).manifest["settings"]
    assert (settings["outcome"], settings["exclude"], settings["folds"]) == ("y", ["colour"], 3)


def test_unconfigured_required_parameter_is_named(deploy, client, name):
    deploy({name: DATASET})
    assert "'data' is required" in run_deployment(client, name, PREPARE_FLOW).message


def test_prepare_deployment_refuses_source_of_untrained_dataset(deploy, client, name, tmp_path, data):
    make_mixed_table(50).to_csv(other_source := tmp_path / "other.csv")
    content = other_source.read_bytes()
    deploy({name: DATASET, f"{name}-other": {"data": "other.csv"}})
    run_deployment(client, name)
    assert (
        "would overwrite" in run_deployment(client, name, PREPARE_FLOW, data=str(data), out=str(other_source)).message
    )
    assert other_source.read_bytes() == content


def test_operator_changes_survive_until_config_changes(deploy, client, name):
    dataset = DATASET | {"schedule": "0 3 1 1 *"}
    deploy({name: dataset})
    deployment, automations = find_deployment(RETRAIN_FLOW, name), get_automations(client, name)
    overrides = {"settings": {"exclude": ["shop"], "seed": 1}}
    added = DeploymentScheduleCreate(schedule=CronSchedule(cron="0 4 1 1 *"), parameters=overrides)
    client.delete_deployment_schedule(deployment.id, deployment.schedules[0].id)
    client.create_deployment_schedules(deployment.id, [added])
    client.update_deployment(deployment.id, DeploymentUpdate(paused=True, tags=["team"], parameters=overrides))
    renamed = AutomationCore(
        name="renamed-drift", enabled=False, **automations["drift"].model_dump(include={"trigger", "actions"})
    )
    client.update_automation(automations["drift"].id, renamed)
    client.delete_automation(automations["arrival"].id)

    assert deploy({name: dataset}) == []
    deployment = find_deployment(RETRAIN_FLOW, name)
    assert (deployment.paused, deployment.tags, deployment.parameters) == (True, ["team"], overrides)
    assert [(item.schedule.cron, item.parameters) for item in deployment.schedules] == [("0 4 1 1 *", overrides)]
    assert {cause: item.enabled for cause, item in get_automations(client, name).items()} == {"drift": False}
    assert "The deployment's parameters override settings.exclude=['shop']" in run_deployment(client, name).message

    changes = {"settings": {"outcome": "y", "exclude": ["size"]}, "schedule": "0 5 1 1 *", "retrain_on_drift": False}
    assert [message.partition(": ")[2] for message in deploy({name: dataset | changes})] == [
        "removed the override settings.exclude=['shop'] (configured: ['size']) from the deployment.",
        "removed the override settings.exclude=['shop'] (configured: ['size']) from the schedule '0 4 1 1 *' in UTC.",
        "recreated the deleted schedule as '0 5 1 1 *' in UTC.",
        f"deleted the automation retrain-{name}-on-drift.",
    ]
    deployment, remaining = find_deployment(RETRAIN_FLOW, name), {"settings": {"seed": 1}}
    schedules = {item.schedule.cron: item.parameters for item in deployment.schedules}
    assert (deployment.parameters, schedules) == (remaining, {"0 4 1 1 *": remaining, "0 5 1 1 *": {}})
    assert get_automations(client, name) == {}


def test_reset_message_masks_saved_password(deploy, client, name):
    deploy({name: DATASET})
    saved = {"data": f"postgresql://reader:{'hunter2' * 12}@warehouse/shop#orders"}
    client.update_deployment(find_deployment(RETRAIN_FLOW, name).id, DeploymentUpdate(parameters=saved))
    (message,) = deploy({name: DATASET | {"data": "other.parquet"}})
    assert "data='postgresql://reader:***@warehouse/shop#orders'" in message


@pytest.mark.parametrize("is_paused_by_operator", [False, True])
def test_restart_resumes_only_what_serve_paused(is_paused_by_operator, deploy, client, name, tmp_path):
    deploy({name: DATASET})
    if is_paused_by_operator:
        client.pause_deployment(find_deployment(RETRAIN_FLOW, name).id)
    pause_deployment(define_deployments(load_config(tmp_path / "config.yaml"), tmp_path / "config.yaml")[0])
    assert find_deployment(RETRAIN_FLOW, name).paused
    deploy({name: DATASET})
    assert find_deployment(RETRAIN_FLOW, name).paused == is_paused_by_operator


def test_stores_at_one_path_keep_their_own_deployments(deploy, client, name, store):
    deploy({name: DATASET})
    shutil.rmtree(store)  # The second team has the same paths, on another machine.
    assert deploy({f"{name}-second": DATASET}) == []
    assert set(get_automations(client, name)) == {"arrival", "drift"}
    assert "is not the one that was deployed" in run_deployment(client, name).message

    with pytest.raises(cf.CrossframeError, match=f"'{name}' is already deployed .* --take-over"):
        deploy({name: DATASET})
    assert find_deployment(RETRAIN_FLOW, f"{name}-second")
    assert f"Removed the deployments of '{name}-second'" in deploy({name: DATASET}, take_over=True)[0]
    expected_ids = flows.get_event_match(name, store=store)["crossframe.store.id"]
    assert [item.trigger.match["crossframe.store.id"] for item in get_automations(client, name).values()] == [
        expected_ids
    ] * 2


def test_configs_of_one_store_keep_their_own_deployments(deploy, client, name):
    deploy({name: DATASET})
    original = find_deployment(RETRAIN_FLOW, name)
    client.create_deployment(original.flow_id, f"{name}-duplicate", job_variables=original.job_variables)
    assert deploy({f"{name}-second": DATASET}, file_name="second.yaml") == deploy({name: DATASET}) == []
    assert all(find_deployment(RETRAIN_FLOW, f"{name}{suffix}") for suffix in ("", "-second", "-duplicate"))


def test_deployment_without_record_is_adopted_for_its_store(deploy, client, name, store):
    stale_parameters = {"name": name, "store": str(store), "settings": {"outcome": "y", "exclude": ["shop"]}}
    schedule = DeploymentScheduleCreate(schedule=CronSchedule(cron="0 3 1 1 *"), parameters={"cause": "schedule"})
    flow_id = client.create_flow_from_name(RETRAIN_FLOW)
    client.create_deployment(flow_id, name, parameters=stale_parameters, schedules=[schedule])
    with pytest.raises(cf.CrossframeError, match="already deployed"):
        deploy({name: DATASET}, store="another")
    deploy({name: DATASET | {"schedule": "0 3 1 1 *"}})
    deployment = find_deployment(RETRAIN_FLOW, name)
    assert (deployment.parameters, [item.slug for item in deployment.schedules]) == ({}, ["config"])


def test_other_stores_match_no_trigger_and_keep_status(deploy, client, name, data, store, tmp_path, server):
    deploy({name: DATASET})
    client.create_artifact(ArtifactCreate(key=f"{name}-status", type="markdown", data="The user's own."))
    flows.train(data, name=name, store=store, **DATASET["settings"])
    shutil.copytree(store, tmp_path / "copy")
    for other_store in (tmp_path / "laptop", tmp_path / "copy"):
        flows.train(data, name=name, store=other_store, seed=1, **DATASET["settings"])
    flows.train(data, name=name, store=store, seed=2, **DATASET["settings"])

    def get_promotions():
        event_filter = {"resource": {"id": [f"crossframe.plan.{name}"]}, "order": "ASC"}
        events = httpx.post(f"{server}/events/filter", json={"filter": event_filter}).json()["events"]
        return len(events) == 4 and events

    resources = [Resource(event["resource"]) for event in wait_until(get_promotions)]
    matches = [flows.get_event_match(name), flows.get_event_match(), flows.get_event_match(name, store=store)]
    for match in [*map(ResourceSpecification, matches), get_automations(client, name)["drift"].trigger.match]:
        assert [match.matches(resource) for resource in resources] == [True, False, False, True]
    artifacts = query_api(server, "artifacts", artifacts={"key": {"any_": [f"{name}-status"]}}, sort="UPDATED_DESC")
    assert [(item["description"], item["data"][:15]) for item in artifacts] == [
        (f"{name}@2 is live.", f"## {name}"),
        (None, "The user's own."),
    ]


def test_form_entries_become_mappings(deploy, client, name, store):
    deploy({name: DATASET})
    run_deployment(client, name, settings={"types": [{"name": "code", "value": "text"}, None]})
    assert cf.Store(store).get(name).manifest["settings"]["types"] == {"code": "text"}
    assert "Setting types cannot be None" in run_deployment(client, name, settings={"types": [{"name": "a"}]}).message
