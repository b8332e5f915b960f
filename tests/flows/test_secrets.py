"""No credential is stored or shown."""

import base64
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import assert_no_leaked_secrets, make_mixed_table, start_http_server
from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow

import crossframe as cf
from crossframe import flows
from crossframe.io.credentials import resolve_secret_references

pytestmark = pytest.mark.usefixtures("server")

PASSWORD, SIGNATURE = "hunter2-pass", "X-Amz-Credential=AKIDEXAMPLE%2F2026&X-Amz-Signature=5ec2e7%2Bf00d%3D"
FILES = {"/t.csv": make_mixed_table(300).to_csv(index=False).encode(), "/t.parquet": make_mixed_table(300).to_parquet()}


class AuthenticatedHandler(BaseHTTPRequestHandler):
    """Like a presigned URL, it supports only GET. It has no Range support."""

    def do_GET(self):
        path, _, signature = self.path.partition("?")
        basic = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if signature != SIGNATURE and self.headers["Authorization"] != basic:
            return self.send_error(403)
        self.send_response(200)
        self.send_header("Content-Length", str(len(FILES[path])))
        self.end_headers()
        return self.wfile.write(FILES[path])

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def host():
    with start_http_server(AuthenticatedHandler) as address:
        yield address


@pytest.mark.parametrize(
    ("url", "runner"),
    [
        (f"http://me:{PASSWORD}@HOST/t.csv", "threads"),
        (f"http://HOST/t.parquet?{SIGNATURE}", "processes"),
        ("http://me:${SITE_PASSWORD}@HOST/t.csv", "threads"),
        ("http://me:${secret:site-password}@HOST/t.parquet", "threads"),
        ("${SIGNED_LINK}", "threads"),
    ],
)
def test_url_credentials_are_not_stored_or_shown(url, runner, host, server, store, tmp_path, monkeypatch, run):
    monkeypatch.setenv("SITE_PASSWORD", PASSWORD)
    monkeypatch.setenv("SIGNED_LINK", f"http://{host}/t.csv?{SIGNATURE}")
    Secret(value=PASSWORD).save("site-password", overwrite=True)
    url = url.replace("HOST", host)
    stdout = run(f"train {url} --outcome y --name web --store store")
    assert cf.Store(store).get("web").entry.rows == 300
    assert_no_leaked_secrets(server, tmp_path, stdout)
    prepared = flows.prepare(url, "web", tmp_path / "out.csv", store=store, options=cf.RunOptions(runner=runner))
    assert prepared.rows == 300
    assert_no_leaked_secrets(server, tmp_path, prepared)


@pytest.mark.parametrize("url", ["http://me:hunter2-old@HOST/t.csv", "http://HOST/t.csv?sig=5ec2e7-old"])
def test_fetch_error_hides_credentials(url, host, server, tmp_path, run):
    stdout = run(f"train {url.replace('HOST', host)} --outcome y", status=1)
    assert "Cannot fetch" in stdout
    assert_no_leaked_secrets(server, tmp_path, stdout)


def test_credentials_in_run_parameters_are_removed(host, server, store, tmp_path):
    parameters = {"data": f"http://me:{PASSWORD}@{host}/t.csv", "name": "web", "store": str(store)}
    with get_client(sync_client=True) as client:
        stored = client.create_flow_run(flows.retrain_flow, parameters=parameters)
    assert run_flow(flows.retrain_flow, stored, return_type="state").name == "Promoted"
    assert_no_leaked_secrets(server, tmp_path)


def test_missing_variable_or_block_is_named(host, store):
    for reference, message in [("${NOT_SET}", "NOT_SET is not set"), ("${secret:absent}", "no Secret block 'absent'")]:
        with pytest.raises(cf.CrossframeError, match=message):
            flows.train(f"http://me:{reference}@{host}/t.csv", "y", store=store)


@pytest.mark.parametrize("text", ["1234.50", "007", "true", "null", '"quoted"'])
def test_secret_block_gives_text_as_stored(text):
    Secret(value=text).save("stored-text", overwrite=True)
    assert resolve_secret_references("${secret:stored-text}") == text
