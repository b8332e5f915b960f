"""The installed program, and the wheel."""

import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from helpers import CLI_EXECUTABLE, ROOT

from crossframe.deployments.environment import NO_TELEMETRY


@pytest.fixture(scope="module")
def serverless_env(tmp_path_factory):
    """An environment with no API URL, and a Prefect home that the module's tests share."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    return environment | NO_TELEMETRY | {"PREFECT_HOME": str(tmp_path_factory.mktemp("home"))}


def list_task_runs(environment):
    with closing(sqlite3.connect(f"{environment['PREFECT_HOME']}/prefect.db")) as database:
        return database.execute("SELECT name, state_type, state_name FROM task_run ORDER BY start_time").fetchall()


def test_embedded_server_records_task_runs_and_exits_quietly(tmp_path, serverless_env):
    command = [CLI_EXECUTABLE, "train", ROOT / "examples/orders.csv", "--outcome", "spend"]
    completed = subprocess.run(command, cwd=tmp_path, env=serverless_env, capture_output=True, text=True)
    assert completed.returncode == 0
    assert all(line.endswith("...") for line in completed.stderr.splitlines()), completed.stderr
    for expected_text in ("Published orders@1", "Strongest columns", "an ID", "constant", "report.html"):
        assert expected_text in completed.stdout
    states = {name: state for name, state, _ in list_task_runs(serverless_env)}
    assert {"validate", "fit-fold-5", "publish"} <= set(states)
    assert set(states.values()) == {"COMPLETED"}


@pytest.mark.parametrize("runner", ["processes", "dask"])
def test_worker_processes_report_to_embedded_server(tmp_path, serverless_env, runner):
    before = len(list_task_runs(serverless_env)) if any(Path(serverless_env["PREFECT_HOME"]).iterdir()) else 0
    command = [CLI_EXECUTABLE, "train", ROOT / "examples/orders.csv", "--outcome", "spend", "--runner", runner]
    # A second, ephemeral server must not be needed, since it could outlive the command.
    environment = serverless_env | {"PREFECT_SERVER_EPHEMERAL_ENABLED": "false"}
    completed = subprocess.run(
        [*command, "--workers", "1"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "Published orders@1" in completed.stdout, completed.stderr
    assert ("fit-fold-5", "COMPLETED", "Completed") in list_task_runs(serverless_env)[before:]


NO_SERVER_SCRIPT = """
import os, prefect
from crossframe import flows
from crossframe.flows import api
from crossframe.tasks.embedded_server import embedded_server

data = os.environ["DATA"]
inside = prefect.flow(lambda: str(flows.train(data, "spend", name="inside", coders=["impact"])), name="own")
print(inside(), embedded_server.url)
api._MAX_PREFLIGHT_BYTES = 0
print(flows.train(data, "spend", name="large", store="other", coders=["impact"]))
"""


def test_outer_flow_server_is_reused_and_large_file_is_prefetched(tmp_path, serverless_env):
    timeout_setting = {"PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180"}
    environment = serverless_env | timeout_setting | {"DATA": str(ROOT / "examples/orders.csv")}
    completed = subprocess.run(
        [sys.executable, "-c", NO_SERVER_SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert completed.stdout.splitlines() == ["inside@1 None", "large@1"], completed.stderr
    assert [state for name, _, state in list_task_runs(serverless_env) if name == "validate"][-2:] == [
        "Completed",
        "Cached",
    ]


def test_wheel_has_every_file_under_crossframe(tmp_path):
    packages = {"crossframe": "crossframe"} | {
        name: f"crossframe/{name}" for name in ("flows", "tasks", "schemas", "deployments")
    }
    for name in [*packages, "pyproject.toml", "README.md", "LICENSE"]:
        (shutil.copytree if name in packages else shutil.copy)(ROOT / name, tmp_path / name)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True, capture_output=True
    )
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert wheel_files == {
        f"{package_path}/{file.relative_to(ROOT / directory)}"
        for directory, package_path in packages.items()
        for file in (ROOT / directory).rglob("*.*")
        if "__pycache__" not in file.parts
    }
