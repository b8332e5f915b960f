"""The server of the reports, and the retries in front of the local Prefect server."""

import shutil
import socket

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.testclient import TestClient
from helpers import FIXTURES, HTTP_CLIENT

import crossframe as cf
from crossframe.deployments.report_server import ReportAddress, run_report_server
from crossframe.deployments.write_conflicts import RetryWriteConflicts


@pytest.fixture
def registry(store):
    return cf.Store(shutil.copytree(FIXTURES / "store-format-2", store))


def test_only_reports_are_served(registry):
    name = registry.names()[0]
    version = registry.get(name)
    with run_report_server(registry, [name], ReportAddress("127.0.0.1", 0, 0, None)) as url:
        for reference in (name, version):
            assert f"<h1>{version}</h1>" in HTTP_CLIENT.get(f"{url}/reports/{reference}").text
        plan_path = f"plans/{name}/{version.entry.folder}/plan.json"
        for path in ("", plan_path, f"reports/{name}@99", f"reports/{version}/plan.json", "reports/..%2Ftoken"):
            assert HTTP_CLIENT.get(f"{url}/{path}").status_code == 404
        assert HTTP_CLIENT.get(f"{url}/reports/{name}", headers={"Host": "example.invalid"}).status_code == 400
    with run_report_server(registry, ["another"], ReportAddress("127.0.0.1", 0, 0, None)) as url:
        assert HTTP_CLIENT.get(f"{url}/reports/{name}").status_code == 404


def test_busy_port_is_an_error_only_if_it_was_requested(registry):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with run_report_server(registry, [], ReportAddress("127.0.0.1", None, port, None)) as url:
            assert not url.endswith(f":{port}")
        address = ReportAddress("127.0.0.1", port, 0, None)
        with pytest.raises(cf.CrossframeError, match="--report-port"), run_report_server(registry, [], address):
            pass


def test_unavailable_response_is_retried_with_its_body():
    app, bodies = FastAPI(), []

    @app.post("/")
    async def write(request: Request):
        bodies.append(await request.body())
        return Response("done", 201) if len(bodies) == 3 else Response("locked", 503)

    response = TestClient(RetryWriteConflicts(app)).post("/", content=b"run")
    assert (response.status_code, response.text, bodies) == (201, "done", [b"run"] * 3)
