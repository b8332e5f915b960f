"""Killed, failing and concurrent processes leave the store consistent."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import (
    BLOCKING_CODER_SOURCE,
    CLI_EXECUTABLE,
    assert_serving,
    compute_level_mean,
    design_cross_frame,
    find_free_port,
    get_cached_task_names,
    get_last_tasks,
    start_prefect_server,
    start_process,
    wait_until,
)

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")

# Runs the train flow, and sends itself SIGKILL before the `count`th rename or link of a path that contains `target`.
KILLED_RUN_SCRIPT = """
import os, signal, sys
from crossframe import flows

def wrap_with_kill(function):
    def call_or_kill(*arguments, **keywords):
        if target in str(arguments) and (seen.append(1) or len(seen) == int(count)):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)
    return call_or_kill

data, store, target, count = sys.argv[1:]
seen = []
os.replace, os.link = wrap_with_kill(os.replace), wrap_with_kill(os.link)
flows.train(data, "y", store=store, seed=1, max_pairs=3)
"""


@pytest.mark.parametrize(
    ("target", "count", "reused"),
    [
        ("cache/objects", 1, "validate"),
        ("cache/keys", 2, "split"),
        ("cache/keys", 7, "choose-coders"),
        ("cache/keys", 11, "score"),
        ("cross_frame.parquet", 1, "choose-columns"),
        ("manifest.json", 1, "choose-columns"),
        ("/registry/", 1, "choose-columns"),
    ],
)
def test_sigkill_keeps_store_consistent_and_cache_reusable(target, count, reused, data, store, server, run):
    first = flows.train(data, "y", store=store)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, data, store, target, str(count)]).returncode
        == -signal.SIGKILL
    )
    assert_serving(store, first)
    run("plans --store store clean --cache-gb 1")
    leftovers = [*store.glob("cache/staging/*"), *store.glob("cache/runs/*"), *store.rglob("*.partial")]
    assert (leftovers, len(list(store.glob("plans/data/*/plan.json")))) == ([], 1)
    second = flows.train(data, "y", store=store, seed=1, max_pairs=3)
    assert reused in get_cached_task_names(get_last_tasks(server))
    assert second.cross_frame.equals(design_cross_frame(seed=1, max_pairs=3))


def test_file_size_limit_keeps_previous_output(data, store, tmp_path):
    flows.train(data, "y", store=store)
    (tmp_path / "out.csv").write_text("old")
    completed = subprocess.run(
        [CLI_EXECUTABLE, "prepare", data, "--plan", "data", "--store", store, "--out", tmp_path / "out.csv"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert (completed.returncode, "Traceback" in completed.stderr, "too large" in completed.stderr) == (1, False, True)
    assert (tmp_path / "out.csv").read_text() == "old"


def test_concurrent_runs_share_store(data, store):
    command = [CLI_EXECUTABLE, "train", data, "--outcome", "y", "--store", store, "--cache-gb", "0", "--seed"]
    runs = [subprocess.Popen([*command, seed], stdout=subprocess.DEVNULL) for seed in "01"]
    assert [run.wait() for run in runs] == [0, 0]
    versions = cf.Store(store).versions("data")
    assert sorted(version.manifest["settings"]["seed"] for version in versions) == [0, 1]
    assert all(
        version.cross_frame.equals(design_cross_frame(seed=version.manifest["settings"]["seed"]))
        for version in versions
    )


def test_clean_spares_active_run(data, store, run):
    def clean_during_fit(*arguments):
        run("plans --store store clean")
        return compute_level_mean(*arguments)

    one_worker = cf.RunOptions(workers=1)
    assert flows.train(data, "y", store=store, custom_coders={"m": clean_during_fit}, options=one_worker).is_whole()


def test_server_exit_during_run_is_short_error(data, store, tmp_path):
    (tmp_path / "waiting.py").write_text(BLOCKING_CODER_SOURCE)
    command = [CLI_EXECUTABLE, "train", data, "--outcome", "y", "--store", store, "--custom-coders", "m=waiting:mean"]
    with ExitStack() as serving:
        url = serving.enter_context(start_prefect_server(tmp_path / "home"))
        with start_process(
            *command, env={"PREFECT_API_URL": url}, cwd=tmp_path, stderr=subprocess.PIPE, text=True
        ) as training:
            wait_until((tmp_path / "started").exists)
            serving.close()
            (tmp_path / "go").touch()
            errors = training.communicate(timeout=240)[1]
    assert (training.returncode, "Traceback" in errors) == (1, False)
    assert f"crossframe: The Prefect server at {url} does not answer" in errors
    assert len(errors.splitlines()) < 12


def test_embedded_server_ignores_empty_profile_and_unreachable_proxy(data, store, tmp_path):
    (tmp_path / "profiles.toml").write_text('active = "mine"\n[profiles.mine]\n')
    environment = {
        name: value for name, value in os.environ.items() if name.upper() not in ("PREFECT_API_URL", "NO_PROXY")
    }
    environment |= {"PREFECT_HOME": str(tmp_path), "http_proxy": f"http://127.0.0.1:{find_free_port()}"}
    completed = subprocess.run(
        [CLI_EXECUTABLE, "train", data, "--outcome", "y", "--store", store],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (completed.returncode, "Published data@1" in completed.stdout, "Traceback" in completed.stderr) == (
        0,
        True,
        False,
    )
