"""After any failure the current version is intact, and the next run gives the right result."""

import errno
import os
from pathlib import Path

import pytest
from helpers import (
    assert_serving,
    design_cross_frame,
    find_free_port,
    make_mixed_table,
    make_status_handler,
    start_http_server,
)
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.states import Pending, Running

import crossframe as cf
from crossframe import flows
from crossframe.flows.run_queue import recover_crashed_runs
from crossframe.io import checksums, partitions

pytestmark = pytest.mark.usefixtures("server")


@pytest.mark.parametrize("target", ["cache/objects", "cross_frame.parquet", "/registry/"])
def test_full_disk_keeps_current_version(target, data, store, monkeypatch):
    first, originals = (
        flows.train(data, "y", store=store),
        {name: getattr(os, name) for name in ("replace", "link")},
    )

    def make_failing_move(name):
        def move_file(source, destination):
            if target in str(destination):
                raise OSError(errno.ENOSPC, "No space left on device")
            return originals[name](source, destination)

        return move_file

    with monkeypatch.context() as patch:
        for name in originals:
            patch.setattr(os, name, make_failing_move(name))
        with pytest.raises(cf.CrossframeError, match="No space left"):
            flows.train(data, "y", store=store, seed=1)
    assert_serving(store, first)
    assert not list(store.rglob("*.partial"))
    assert flows.train(data, "y", store=store, seed=1).cross_frame.equals(design_cross_frame(seed=1))


@pytest.mark.parametrize("directory", ["objects", "keys"])
@pytest.mark.parametrize("corruption", ["deleted", "truncated", "swapped"])
def test_corrupt_cache_files_are_recomputed(corruption, directory, data, store):
    flows.train(data, "y", store=store, name="first")
    files = sorted((store / "cache" / directory).iterdir())
    contents = [file.read_bytes() for file in files]
    for file, original, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        file.unlink() if corruption == "deleted" else file.write_bytes(
            original[: len(original) // 2] if corruption == "truncated" else other
        )
    assert flows.train(data, "y", store=store).cross_frame.equals(design_cross_frame())


def test_corrupt_version_is_republished(data, store):
    Path(flows.train(data, "y", store=store).cross_frame_path).write_text("damaged")
    assert flows.train(data, "y", store=store).cross_frame.equals(design_cross_frame())


def test_input_modified_during_run_fails(data, store, monkeypatch):
    def digest_then_change(path):
        digest = checksums.compute_file_digest(path)
        make_mixed_table(seed=5).to_parquet(data)
        return digest

    with monkeypatch.context() as patch:
        patch.setattr(partitions, "compute_file_digest", digest_then_change)
        with pytest.raises(cf.CrossframeError, match="changed during the run"):
            flows.train(data, "y", store=store)
    make_mixed_table().to_parquet(data)
    assert flows.train(data, "y", store=store).cross_frame.equals(design_cross_frame())


def test_only_io_errors_are_retried(data, store, monkeypatch):
    failures = [ConnectionError("a transient error"), ValueError("a bug"), ValueError("a bug, tried again")]

    def raise_next_failure(path):
        raise failures.pop(0)

    monkeypatch.setattr(partitions, "compute_file_digest", raise_next_failure)
    with pytest.raises(ValueError, match=r"a bug$"):
        flows.train(data, "y", store=store)


@pytest.mark.parametrize(
    ("status", "message"),
    [(None, "does not answer"), (401, "refuses the credentials"), (502, "HTTP 502"), (503, "is busy")],
)
def test_unavailable_server_fails_fast(status, message, data, store):
    first = flows.train(data, "y", store=store)
    with start_http_server(handler := make_status_handler(status)) as address:
        url = f"http://{address if status else f'127.0.0.1:{find_free_port()}'}/api"
        with temporary_settings({PREFECT_API_URL: url}), pytest.raises(cf.CrossframeError, match=message):
            flows.train(data, "y", store=store, seed=1)
    assert len(handler.posted) <= 3  # No retries.
    assert_serving(store, first)


def test_oversized_parameters_are_named(data, store):
    with pytest.raises(cf.CrossframeError, match=r"HTTP 422: .*parameters must be less than [\d,]+ bytes.*shorten"):
        flows.train(data, "y", store=store, exclude=[f"column {index:050d}" for index in range(10_000)])


def test_unreachable_proxy_is_named(data, store, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://me:hunter22@127.0.0.1:{find_free_port()}")
    with pytest.raises(cf.CrossframeError, match=r"Check the proxy http://me:\*\*\*@127.0.0.1"):
        flows.train(data, "y", store=store)


@pytest.mark.parametrize("name", ["../outside", "a/b", "..", "", "a@1", "x\n"])
def test_plan_name_cannot_escape_store(name, data, store):
    with pytest.raises(cf.CrossframeError, match="cannot name a plan"):
        flows.train(data, "y", store=store, name=name)
    assert not store.exists()


def test_output_cannot_overwrite_input_or_version(data, store, tmp_path):
    version, before = flows.train(data, "y", store=store), data.read_bytes()
    (tmp_path / "link.parquet").symlink_to(data)
    for source, out in [
        (data, data),
        (data, tmp_path / "link.parquet"),
        (data, tmp_path),
        (data, version.cross_frame_path),
        (tmp_path / "*.parquet", tmp_path / "new.parquet"),
    ]:
        with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
            flows.prepare(source, version, out)
    assert data.read_bytes() == before


def test_run_without_lease_is_crashed_on_second_check(store):
    with get_client(sync_client=True) as client:
        flow = client.create_flow_from_name("crossframe-retrain")
        deployment_id = client.create_deployment(
            flow, name="silent", parameters={"store": str(store)}, concurrency_limit=1
        )
        stale_run = client.create_flow_run_from_deployment(deployment_id)
        for state in (Pending(), Running()):
            client.set_flow_run_state(stale_run.id, state)
        suspected_ids = recover_crashed_runs(client, client.read_deployment(deployment_id))
        assert client.read_flow_run(stale_run.id).state_name == "Running"
        recover_crashed_runs(client, client.read_deployment(deployment_id), suspected_ids)
        assert client.read_flow_run(stale_run.id).state_name == "Crashed"
        assert client.read_deployment(deployment_id).global_concurrency_limit.active_slots == 0
