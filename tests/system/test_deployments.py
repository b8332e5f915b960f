"""Schedules, triggers and work pools, on a real Prefect server."""

import os
import shutil
import signal
import sys
from contextlib import ExitStack

import pytest
from harness import FAST_POLLING_ENV, DeploymentHarness
from helpers import (
    BLOCKING_CODER_SOURCE,
    CLI_EXECUTABLE,
    HTTP_CLIENT,
    ROOT,
    concat_frames,
    is_healthy,
    make_mixed_table,
    make_status_handler,
    query_api,
    start_http_server,
    start_process,
    wait_until,
)
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.settings import PREFECT_API_URL, temporary_settings

import crossframe as cf
from crossframe import flows
from crossframe.coders.registry import BUILT_IN_CODERS

PREFECT = [sys.executable, "-m", "prefect", "--no-prompt"]
SHOPS = {"data": "shops.parquet", "settings": {"outcome": "y"}}


def notify_arrival(harness, name, event_count=1):
    with temporary_settings({PREFECT_API_URL: harness.api_url}):
        for _ in range(event_count):
            flows.notify_data_arrived(name)


def write_and_notify(harness, table, event_count=1):
    table.to_parquet(harness.directory / "shops.parquet")
    run_count = len(harness.list_runs("retrain-shops-on-arrival"))
    notify_arrival(harness, "shops", event_count)
    return wait_until(lambda: harness.list_runs("retrain-shops-on-arrival")[run_count:])[0]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """Shared, so each test keeps to a data set of its own."""
    harness = DeploymentHarness(tmp_path_factory.mktemp("site"))
    make_mixed_table(200).to_parquet(harness.directory / "timed.parquet")
    (harness.directory / "user_coders.py").write_text(BLOCKING_CODER_SOURCE)
    (harness.directory / "go").touch()
    settings = {"outcome": "y", "custom_coders": {"m": "user_coders:mean"}}
    timed = {"data": "timed.parquet", "settings": settings, "schedule": "* * * * *"}
    make_mixed_table(50, seed=1).to_parquet(harness.directory / "batch.parquet")
    scored = {"data": "timed.parquet", "settings": {"outcome": "y", "model": "linear"}, "new_data": "batch.parquet"}
    scored |= {"predictions": "predictions.parquet", "predict_schedule": "0 6 1 1 *"}
    with harness.start_server({"shops": SHOPS, "timed": timed, "scored": scored}), ExitStack() as stack:
        model_flow = [
            sys.executable,
            shutil.copy(ROOT / "examples/model_flow.py", harness.directory),
            "shops",
            "models",
        ]
        stack.enter_context(
            start_process(
                *model_flow, env=FAST_POLLING_ENV | {"PREFECT_API_URL": harness.api_url}, cwd=harness.directory
            )
        )
        wait_until(lambda: len(query_api(harness.api_url, "automations")) == 7)
        yield harness


def make_batches(batches):
    return concat_frames(*(make_mixed_table(1000, seed=seed) for seed in range(batches)))


def test_events_trigger_retraining_alerts_and_model_flow(harness):
    # A burst of events makes one run, whose promotion trains the user's model.
    assert write_and_notify(harness, make_batches(1), event_count=8)["state_name"] == "Promoted"
    wait_until((harness.directory / "models/shops@1.json").exists)
    deployment_filter = {"id": {"any_": [harness.get_deployment("retrain", "shops")["id"]]}}
    assert len(query_api(harness.api_url, "flow_runs", deployments=deployment_filter)) <= 2
    (payload,) = harness.get_event_payloads("plan.promoted", "shops")
    assert (payload["version"], payload["cross_frame"]) == (1, harness.store.get("shops").cross_frame_path)

    # An undrifted batch starts nothing; a drifted one retrains.
    make_batches(2).to_parquet(harness.directory / "shops.parquet")
    for name, shift in (("normal", 0), ("drifted", 3)):
        make_mixed_table(400, seed=9).assign(size=lambda t, shift=shift: t["size"] + shift).to_parquet(
            harness.directory / f"{name}.parquet"
        )
    harness.run_command(
        CLI_EXECUTABLE, "prepare", "normal.parquet", "--config", "config.yaml", "--plan", "shops", "--out", "a.csv"
    )
    paths = [
        f"--param={name}={harness.directory / file}" for name, file in (("data", "drifted.parquet"), ("out", "b.csv"))
    ]
    harness.run_command(*PREFECT, "deployment", "run", "crossframe-prepare/shops", *paths)
    (on_drift,) = wait_until(lambda: harness.list_runs("retrain-shops-on-drift"))
    assert "'drifted.parquet' is not in the training data" in on_drift["state"]["message"]
    assert [payload["columns"] for payload in harness.get_event_payloads("data.drifted", "shops")] == [["size"]]
    assert harness.store.get("shops").number == 2

    # A table loaded twice is held, the webhook is called, and the current version keeps serving.
    with start_http_server(webhook := make_status_handler(200)) as address:
        harness.run_command(
            "env", f"ALERT_WEBHOOK=http://{address}/hook", sys.executable, ROOT / "examples/alert_automation.py"
        )
        assert write_and_notify(harness, concat_frames(make_batches(2), make_batches(2)))["state_name"] == "Held"
        assert (
            "crossframe.plan.held for shops@3: rows were loaded more than once" in wait_until(lambda: webhook.posted)[0]
        )
    assert harness.store.get("shops").number == 2
    assert "Traceback" not in harness.log_path.read_text()

    # A rollback is a promotion too.
    (harness.directory / "models/shops@1.json").unlink()
    harness.run_command(CLI_EXECUTABLE, "plans", "rollback", "shops", "--store", "store")
    wait_until((harness.directory / "models/shops@1.json").exists)


def test_schedule_runs_with_custom_coder(harness):
    wait_until(lambda: harness.list_runs("retrain-timed-on-schedule"))
    assert [version.is_current for version in harness.store.versions("timed")] == [True]
    assert "shop_m" in harness.store.get("timed").plan.columns


def test_form_describes_every_setting(harness):
    form = harness.get_deployment("retrain", "shops")["parameter_openapi_schema"]["properties"]["settings"]
    form = form["anyOf"][-1]["properties"]
    assert form["coders"]["items"]["enum"] == [coder.name for coder in BUILT_IN_CODERS]
    assert {name for name, field in form.items() if field["description"]} == set(cf.Settings.model_fields)


def test_process_worker_runs_shipped_prefect_yaml(harness):
    shutil.copy(ROOT / "examples/orders.csv", harness.directory)
    environment = {"PREFECT_API_URL": harness.api_url, "PREFECT_WORKER_QUERY_SECONDS": "1"}
    with start_process(*PREFECT, "worker", "start", "--pool", "crossframe", "--type", "process", env=environment):
        wait_until(lambda: query_api(harness.api_url, "work_pools"))
        shipped = ROOT / "deployments/prefect.yaml"
        harness.run_command(
            "env", f"CROSSFRAME_HOME={harness.directory}", *PREFECT, "deploy", "--all", "--prefect-file", shipped
        )
        harness.run_command(CLI_EXECUTABLE, "notify", "orders")
        assert wait_until(lambda: harness.list_runs("retrain-orders-on-arrival"))[0]["work_pool_name"] == "crossframe"
    assert cf.Store(harness.directory / "crossframe-store").get("orders").entry.rows == 2000


def test_prefect_deploy_removes_dropped_dataset_and_schedule(server, tmp_path):
    harness, nightly = DeploymentHarness(tmp_path), SHOPS | {"schedule": "0 3 * * *"}
    harness.api_url = server
    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name="leaving", type="process"))
    for datasets in ({"stays": nightly, "goes": nightly}, {"stays": SHOPS | {"retrain_on_drift": False}}):
        harness.configure(datasets)
        harness.run_command(
            CLI_EXECUTABLE, "serve", "--config", "config.yaml", "--prefect-yaml", "prefect.yaml", "--pool", "leaving"
        )
        harness.run_command(*PREFECT, "deploy", "--all")
        assert len(harness.get_deployment("retrain", "stays")["schedules"]) == len(datasets) - 1
    assert "id" not in harness.get_deployment("retrain", "goes") | harness.get_deployment("prepare", "goes")
    names = [automation["name"] for automation in query_api(server, "automations")]
    assert [name for name in names if name.startswith(("retrain-stays", "retrain-goes"))] == [
        "retrain-stays-on-arrival"
    ]


def test_prefect_deploy_keeps_operator_changes(server, tmp_path):
    harness = DeploymentHarness(tmp_path)
    harness.api_url = server
    harness.configure({"kept": SHOPS | {"schedule": "0 3 1 1 *"}})
    harness.run_command(
        CLI_EXECUTABLE, "serve", "--config", "config.yaml", "--prefect-yaml", "prefect.yaml", "--pool", "keeping"
    )
    with get_client(sync_client=True) as client:
        client.create_work_pool(WorkPoolCreate(name="keeping", type="process"))
        harness.run_command(*PREFECT, "deploy", "--all")
        deployment = client.read_deployment_by_name("crossframe-retrain/kept")
        client.create_deployment_schedules(deployment.id, [(CronSchedule(cron="0 4 1 1 *"), True)])
        update = DeploymentUpdate(paused=True, tags=["team"], parameters={"settings": {"folds": 3}})
        client.update_deployment(deployment.id, update)
        client.pause_automation(client.read_automations_by_name("retrain-kept-on-drift")[0].id)
        harness.run_command(*PREFECT, "deploy", "--all")
        deployment = client.read_deployment(deployment.id)
        assert [item.enabled for item in client.read_automations_by_name("retrain-kept-on-drift")] == [False]
    assert sorted(item.schedule.cron for item in deployment.schedules) == ["0 3 1 1 *", "0 4 1 1 *"]
    assert (deployment.paused, deployment.tags, deployment.parameters["settings"]) == (True, ["team"], {"folds": 3})


def test_notify_finds_deployment_beyond_first_page(server):
    with get_client(sync_client=True) as client:
        flow = client.create_flow_from_name("crossframe-retrain")
        for number in range(202):
            client.create_deployment(flow, name=f"set-{number:03d}")
    flows.notify_data_arrived("set-201")
    with pytest.raises(cf.CrossframeError, match="Did you mean 'set-201'"):
        flows.notify_data_arrived("set_201")


def test_serve_recovers_after_sigkill_and_stops_on_sigint(tmp_path):
    harness = DeploymentHarness(tmp_path)
    make_mixed_table(200).to_parquet(tmp_path / "shops.parquet")
    (tmp_path / "user_coders.py").write_text(BLOCKING_CODER_SOURCE)
    slow = {"data": "shops.parquet", "settings": {"outcome": "y", "custom_coders": {"m": "user_coders:mean"}}}
    with harness.start_server({"shops": slow | {"schedule": "0 3 1 1 *"}, "goes": SHOPS}) as serve:
        notify_arrival(harness, "shops")
        wait_until((tmp_path / "started").exists)
        os.killpg(serve.pid, signal.SIGKILL)  # The server is in another group, and must exit by itself.
    (tmp_path / "go").touch()
    with harness.start_server({"shops": slow}) as serve:
        assert wait_until(lambda: harness.list_runs("retrain-shops-on-restart"))[0]["state_name"] == "Promoted"
        assert len(harness.list_runs("retrain-shops-on-arrival", "CRASHED")) == 1
        assert harness.get_deployment("retrain", "shops")["schedules"] == []
        assert "id" not in harness.get_deployment("retrain", "goes")

        # Events that come during a run queue up behind it, and are coalesced into one run.
        for marker in ("go", "started"):
            (tmp_path / marker).unlink()
        shops = harness.get_deployment("retrain", "shops")["id"]
        # Prefect's client tries again when the server's database is busy, as it is while a run records its tasks.
        with temporary_settings({PREFECT_API_URL: harness.api_url}), get_client(sync_client=True) as client:
            for _ in range(5):
                client.create_flow_run_from_deployment(shops, parameters={"cause": "arrival"})
                wait_until((tmp_path / "started").exists)
        (tmp_path / "go").touch()
        unfinished = {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}}
        wait_until(lambda: not query_api(harness.api_url, "flow_runs", flow_runs=unfinished))
        assert len(harness.list_runs("retrain-shops-on-arrival")) == 2

        serve.send_signal(signal.SIGINT)
        assert serve.wait(60) == 0
    assert f"Prefect UI: {harness.ui_url}" in harness.log_path.read_text()
    assert "Traceback" not in harness.log_path.read_text()
    assert not is_healthy(f"{harness.api_url}/health")


def test_predict_deployment_uses_model_that_went_live_with_plan(harness):
    harness.run_command(CLI_EXECUTABLE, "retrain", "--config", "config.yaml", "--name", "scored")
    deployment = harness.get_deployment("predict", "scored")
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 6 1 1 *"
    run_url = f"{harness.api_url}/deployments/{deployment['id']}/create_flow_run"
    HTTP_CLIENT.post(run_url, json={"name": "scored-batch"}).raise_for_status()
    (run,) = wait_until(lambda: harness.list_runs("scored-batch"))
    assert run["state"]["message"].startswith("Predicted 50 rows with scored@1")
    expected = harness.store.get("scored").predict(make_mixed_table(50, seed=1))["prediction"]
    assert cf.read_table(harness.directory / "predictions.parquet")["prediction"].to_numpy() == pytest.approx(expected)
