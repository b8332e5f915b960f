"""`crossframe serve` with a Prefect server of its own, and a browser on its UI."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import yaml
from helpers import (
    CLI_EXECUTABLE,
    HTTP_CLIENT,
    SERVER_BATCHING_ENV,
    find_free_port,
    get_event_payloads,
    is_healthy,
    query_api,
    start_process,
    wait_until,
)

import crossframe as cf

FAST_POLLING_ENV = SERVER_BATCHING_ENV | {
    "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "2",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
}
UI_TIMEOUT_MS = 120_000
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class DeploymentHarness:
    def __init__(self, directory):
        self.directory, self.port, self.store = directory, find_free_port(), cf.Store(directory / "store")
        self.ui_url = f"http://127.0.0.1:{self.port}"
        self.api_url = f"{self.ui_url}/api"
        self.report_port = find_free_port()
        self.report_url = f"http://127.0.0.1:{self.report_port}"

    def configure(self, datasets):
        (self.directory / "config.yaml").write_text(yaml.safe_dump({"store": "store", "datasets": datasets}))

    @contextmanager
    def start_server(self, datasets):
        self.configure(datasets)
        command = [CLI_EXECUTABLE, "serve", "--config", self.directory / "config.yaml", "--port", self.port]
        command += ["--report-port", self.report_port]
        environment = FAST_POLLING_ENV | {"PREFECT_HOME": str(self.directory / "home")}
        with self.log_path.open("w") as log, start_process(*command, env=environment, stdout=log, stderr=log) as serve:
            wait_until(lambda: "In other shells" in self.log_path.read_text() or serve.poll())
            assert serve.poll() is None, self.log_path.read_text()
            wait_until(
                lambda: (
                    is_healthy(f"{self.api_url}/health")
                    and len(query_api(self.api_url, "automations")) >= 2 * len(datasets)
                )
            )
            wait_until(
                lambda: all(deployment["status"] == "READY" for deployment in query_api(self.api_url, "deployments"))
            )
            yield serve

    @property
    def log_path(self):
        return self.directory / "serve.log"

    def run_command(self, *command):
        environment = os.environ | {"PREFECT_API_URL": self.api_url}
        completed = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True)
        assert completed.returncode == 0, completed.stdout + completed.stderr
        return completed.stdout

    def get_deployment(self, flow, name):
        return HTTP_CLIENT.get(f"{self.api_url}/deployments/name/crossframe-{flow}/{name}").json()

    def list_runs(self, name, *types):
        """The runs whose names contain `name` and that have ended, or are in these states, oldest first."""
        api_filter = {"name": {"like_": name}, "state": {"type": {"any_": types or ["COMPLETED", "FAILED"]}}}
        return query_api(self.api_url, "flow_runs", flow_runs=api_filter, sort="START_TIME_ASC")

    def get_event_payloads(self, event, name):
        return get_event_payloads(self.api_url, f"crossframe.{event}", name)


@contextmanager
def open_browser_page(harness=None):
    """A page that can reach the harness's server and nothing else."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=UI_TIMEOUT_MS)
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=offline_flags).new_page(
            viewport={"width": 1280, "height": 900}
        )
        page.set_default_timeout(UI_TIMEOUT_MS)
        page.route(
            lambda url: not url.startswith((harness.ui_url, harness.report_url, "file:") if harness else "file:"),
            lambda route: route.abort(),
        )
        yield page


def open_deployment(page, harness, flow, name):
    page.goto(f"{harness.ui_url}/deployments/deployment/{harness.get_deployment(flow, name)['id']}")


def open_form(page, harness, flow, name):
    open_deployment(page, harness, flow, name)
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_role("menuitem", name="Custom run").click()
    page.locator("fieldset").first.wait_for()


def click_and_expect_write(page, click_button, url_pattern):
    """Call `click_button` once, and return the successful response to the write that it sends."""
    with page.expect_response(lambda r: re.search(url_pattern, r.url) and r.request.method != "GET") as response_info:
        click_button()
    assert response_info.value.ok, response_info.value.text()
    return response_info.value


def open_every_tab(page):
    """Click each tab of a parameter form, including those that earlier clicks reveal. Return their count."""
    tabs, index = page.locator("fieldset").get_by_role("tab"), 0
    tabs.first.wait_for()  # A dialog renders its form after its other fields.
    while index < tabs.count():
        tabs.nth(index).click()
        index += 1
    return index


def save_schedule(page, open_dialog):
    """Save the dialog that `open_dialog` opens and fills in."""

    def click_button():
        open_dialog()
        page.get_by_role("dialog").get_by_role("button", name="Save").click()

    click_and_expect_write(page, click_button, "/schedules")


def start_quick_run(page, harness, flow, name):
    def click_button():
        open_deployment(page, harness, flow, name)
        page.get_by_role("button", name="Run", exact=True).click()
        page.get_by_role("menuitem", name="Quick run").click()

    open_finished_run(page, harness, click_and_expect_write(page, click_button, "/create_flow_run").json()["id"])


def open_finished_run(page, harness, run_id):
    wait_until(lambda: HTTP_CLIENT.get(f"{harness.api_url}/flow_runs/{run_id}").json()["end_time"])
    page.goto(f"{harness.ui_url}/runs/flow-run/{run_id}")
    page.get_by_role("tab", name="Details").click()


def submit_form(page, harness):
    """Press the form's button, wait for the run to end, and open its details."""
    response = click_and_expect_write(page, page.get_by_role("button", name="Submit").click, "/create_flow_run")
    assert response.request.post_data_json["enforce_parameter_schema"]
    open_finished_run(page, harness, response.json()["id"])


def open_status(page, harness, name):
    """Go from the deployment to the plan's status, as a person would."""
    open_deployment(page, harness, "retrain", name)
    page.get_by_role("tab", name="Description").click()
    page.get_by_role("link", name="Which version is live").click()


def submit_action(page, harness, action, reason, version=None):
    """Fill in and submit the form of a manage deployment, which must be open."""
    page.get_by_role("button", name="Select Action").click()
    page.get_by_role("option", name=action, exact=True).click()
    page.get_by_role("textbox", name="Reason").fill(reason)
    if version:
        page.get_by_role("spinbutton", name="Version").fill(str(version))
    submit_form(page, harness)
