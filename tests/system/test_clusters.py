"""A Dask cluster, and object storage."""

import signal
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from deltalake import write_deltalake
from helpers import (
    EXACT_SETTINGS,
    PARTITION_TABLE,
    ROOT,
    assert_version_matches_result,
    find_free_port,
    is_healthy,
    kill_worker_once,
    make_mixed_table,
    start_http_server,
    start_process,
    wait_until,
    write_partitions,
)

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")


def test_dask_worker_loss_gives_same_plan(tmp_path, store):
    from distributed import Client

    address, dask = f"tcp://127.0.0.1:{find_free_port()}", Path(sys.executable).with_name("dask")
    loopback_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    environment = {"KILL_MARKER_PATH": str(tmp_path / "died"), "PYTHONPATH": str(ROOT / "tests")}
    settings = EXACT_SETTINGS | {"custom_coders": {"mean": kill_worker_once}}
    with ExitStack() as cluster:
        cluster.enter_context(
            start_process(dask, "scheduler", "--port", address.split(":")[-1], *loopback_flags, env=environment)
        )
        workers = [
            cluster.enter_context(
                start_process(dask, "worker", address, "--no-nanny", "--nthreads", 1, *loopback_flags, env=environment)
            )
            for _ in range(2)
        ]
        with Client(address, timeout=180) as client:
            client.wait_for_workers(2, timeout=180)
        version = flows.train(
            write_partitions(tmp_path / "parts"), store=store, options=cf.RunOptions(runner=address), **settings
        )
        assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert_version_matches_result(version, cf.design(PARTITION_TABLE, **settings))


def test_dask_matches_threads_exactly(tmp_path):
    threads, dask = (
        flows.train(make_mixed_table(21_000), "y", store=tmp_path / runner, options=cf.RunOptions(runner=runner))
        for runner in ("threads", "dask")
    )
    pd.testing.assert_frame_equal(dask.cross_frame, threads.cross_frame, check_exact=True)


@pytest.fixture(scope="module")
def s3_port():
    port = find_free_port()
    with start_process(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port):
        wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}"))
        yield port


@pytest.fixture
def connect_s3(monkeypatch):
    def create_bucket(address, bucket):
        # Explicit keys and address, so that the clients look nowhere else for either.
        options = {"key": "test", "secret": "test", "endpoint_url": f"http://{address}"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "eu-west-1"}})
        variables = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "ENDPOINT_URL": f"http://{address}"}
        variables |= {"REGION": "eu-west-1", "ALLOW_HTTP": "true", "EC2_METADATA_DISABLED": "true"}
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        files = fsspec.filesystem("s3")
        files.mkdir(bucket)
        return files

    return create_bucket


@pytest.mark.parametrize("protocol", ["s3", "s3a"])
def test_data_and_store_work_on_s3(protocol, tmp_path, s3_port, connect_s3):
    bucket, root = f"{protocol}-bucket", f"{protocol}://{protocol}-bucket"
    files = connect_s3(f"127.0.0.1:{s3_port}", bucket)
    files.put(str(write_partitions(tmp_path / "parts")), f"{bucket}/parts", recursive=True)
    first, repeated = (flows.train(f"{root}/parts", store=f"{root}/store", **EXACT_SETTINGS) for _ in range(2))
    assert_version_matches_result(first, cf.design(PARTITION_TABLE, **EXACT_SETTINGS))
    assert (first.is_new, repeated.is_new) == (True, False)
    assert flows.prepare(f"{root}/parts/*.parquet", "parts", f"{root}/out", store=f"{root}/store").rows == 1200
    assert list(cf.read_table(f"{root}/out/part-00000.parquet")) == first.plan.columns
    with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
        flows.prepare(PARTITION_TABLE, "parts", f"s3://{bucket}/parts/part-00.parquet", store=f"{root}/store")


def test_delta_table_on_s3_reads_current_version(tmp_path, s3_port, connect_s3):
    for row_count in (200, 90):
        write_deltalake(tmp_path / "table", make_mixed_table(row_count), mode="overwrite")
    connect_s3(f"127.0.0.1:{s3_port}", "lake").put(str(tmp_path / "table"), "lake/table", recursive=True)
    assert len(cf.read_table("s3://lake/table")) == 90


def test_rollback_applies_once_when_s3_response_is_lost(store, s3_port, connect_s3):
    conditional_statuses = []

    class LossyProxy(BaseHTTPRequestHandler):
        """Forwards requests to the mock, and closes the connection instead of answering the first conditional write."""

        protocol_version = "HTTP/1.1"

        def forward_request(self):
            with closing(HTTPConnection("127.0.0.1", s3_port)) as upstream:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                content = response.read()
            self.close_connection = True
            if "If-None-Match" in self.headers:
                conditional_statuses.append(response.status)
                if len(conditional_statuses) == 1:
                    return
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = forward_request

    for seed in range(3):
        flows.train(make_mixed_table(100, seed), "y", coders="impact", store=store)
    connect_s3(f"127.0.0.1:{s3_port}", "lossy").put(str(store / "plans"), "lossy/store/plans", recursive=True)
    with start_http_server(LossyProxy) as address:
        connect_s3(address, "unused")
        assert cf.Store("s3://lossy/store").roll_back("table").number == 2
        assert cf.Store("s3://lossy/store").get("table").number == 2
    assert conditional_statuses == [200, 412]
