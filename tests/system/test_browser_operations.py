"""An operator approves, rolls back, unpins and reads reports in the Prefect UI, with no shell."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import (
    CHROMIUM,
    DeploymentHarness,
    open_browser_page,
    open_every_tab,
    open_form,
    open_status,
    start_quick_run,
    submit_action,
    submit_form,
)
from helpers import HTTP_CLIENT, concat_frames, make_sales_table, wait_until
from playwright.sync_api import expect

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium: put chromium on PATH")

TABLE = make_sales_table(1000)


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    harness = DeploymentHarness(tmp_path_factory.mktemp("operations"))
    with harness.start_server({"sales": {"data": "sales.csv", "settings": {"outcome": "y"}}}):
        yield harness


@pytest.fixture
def page(harness):
    with open_browser_page(harness) as page:
        yield page


def assert_heading(page, text):
    expect(page.get_by_role("heading", name=text, exact=True).first).to_be_visible()


def test_operator_approves_rolls_back_and_opens_reports(harness, page):
    open_status(page, harness, "sales")
    assert_heading(page, "No version of sales is live.")
    status_url = page.url

    TABLE.to_csv(harness.directory / "sales.csv", index=False)
    start_quick_run(page, harness, "retrain", "sales")
    concat_frames(TABLE, TABLE).to_csv(harness.directory / "sales.csv", index=False)
    open_form(page, harness, "retrain", "sales")
    page.get_by_role("textbox", name="Run Name").fill("second load")
    submit_form(page, harness)
    run_url = page.url
    page.goto(f"{harness.ui_url}/runs")
    expect(page.get_by_role("link", name="second load: sales@2, rows duplicated")).to_be_visible()

    # The held run links to its report, and to the form that approves it.
    page.goto(run_url)
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="sales-report").click()
    page.get_by_role("link", name="Report of sales@2").first.click()
    expect(page.get_by_text("Not live, held: rows were loaded more than once")).to_be_visible()
    page.go_back()
    page.get_by_role("link", name="Approve, roll back").first.click()
    submit_action(page, harness, "approve", "the rows are <b>real</b>")
    assert harness.store.get("sales").number == 2

    for action, reason in (("roll back", "they were not"), ("unpin", "the loader is fixed")):
        page.goto(status_url)
        page.get_by_role("link", name="Approve, roll back").click()
        submit_action(page, harness, action, reason)
    page.goto(status_url)
    assert_heading(page, "sales@1 is live.")
    for pattern in (
        "sales@2 promoted: the rows are <b>real</b>",
        "sales@1 promoted: a rollback from sales@2: they were not",
        "sales@1 unpinned: the loader is fixed",
    ):
        expect(page.get_by_role("listitem").filter(has_text=pattern).first).to_be_visible()
    page.get_by_role("link", name="Report of sales@1").click()
    expect(page.get_by_text("Live: a rollback from sales@2: they were not")).to_be_visible()
    wait_until(lambda: [item["version"] for item in harness.get_event_payloads("plan.promoted", "sales")] == [1, 2, 1])


def test_forms_have_no_internal_fields_or_json_editors(harness, page):
    for flow in ("retrain", "prepare"):
        open_form(page, harness, flow, "sales")
        assert open_every_tab(page) > 5
        fields = page.locator("fieldset")
        assert fields.locator(".cm-editor").count() == 0
        assert not re.search(r"Property is type|(Cause|Batch) \(Optional\)", page.locator("form").inner_text())


def test_concurrent_submits_all_succeed(harness):
    """Prefect's own server answers many of these with HTTP 503."""
    url = f"{harness.api_url}/deployments/{harness.get_deployment('prepare', 'sales')['id']}/create_flow_run"
    later = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}}
    with ThreadPoolExecutor(4) as pool:
        statuses = pool.map(lambda _: HTTP_CLIENT.post(url, json=later, timeout=60).status_code, range(40))
    assert set(statuses) == {201}
