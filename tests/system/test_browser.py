"""The Prefect UI in a real browser: each deployment's form is submitted, and the outcome read from the page."""

import re

import pytest
from harness import CHROMIUM, DeploymentHarness, open_browser_page, open_form, open_status, start_quick_run, submit_form
from helpers import CLI_EXECUTABLE, concat_frames, make_sales_table, query_api, wait_until
from playwright.sync_api import expect

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium: put chromium on PATH")


def make_months(count):
    return concat_frames(*(make_sales_table(1000, seed) for seed in range(count)))


def assert_run_state(page, state, message):
    expect(page.get_by_text(state, exact=True).first).to_be_visible()
    expect(page.get_by_text(re.compile(message)).first).to_be_visible()


def start_custom_run(page, harness, flow, name):
    open_form(page, harness, flow, name)
    submit_form(page, harness)


def test_ui_runs_show_states_messages_and_status(tmp_path):
    harness = DeploymentHarness(tmp_path)
    dataset = {"data": "sales.csv", "new_data": "batch.csv", "out": "out.csv"}
    with harness.start_server({"sales": dataset | {"settings": {"outcome": "y"}}}), open_browser_page(harness) as page:
        for count, start_run in [(1, start_quick_run), (2, start_custom_run)]:
            make_months(count).to_csv(tmp_path / "sales.csv", index=False)
            start_run(page, harness, "retrain", "sales")
            assert_run_state(page, "Promoted", f"sales@{count} is now live")

        open_form(page, harness, "retrain", "sales")
        assert page.evaluate("document.documentElement.scrollHeight") < 2800
        page.get_by_role("tab", name="Common").click()
        for _ in range(2):  # Under "Columns to leave out". The second item stays blank.
            page.get_by_role("button", name="Add item").first.click()
        page.get_by_role("tabpanel", name="Common").get_by_role("textbox").nth(1).fill("shop")
        submit_form(page, harness)
        assert_run_state(page, "Rejected", "sales@3 was rejected: worse than .* sales@2 is live")
        assert_run_state(
            page, "Rejected", r"overrides settings.exclude=\['shop'\]. The next scheduled run will not have"
        )
        assert harness.store.get("sales@3").manifest["settings"]["outcome"] == "y"

        for shift, start_run, state in [(0, start_custom_run, "Completed"), (3, start_quick_run, "Drifted")]:
            make_sales_table(500, seed=9).assign(x=lambda t, shift=shift: t.x + shift).to_csv(
                tmp_path / "batch.csv", index=False
            )
            start_run(page, harness, "prepare", "sales")
            assert_run_state(page, state, "Prepared 500 rows with sales@2, into .*out.csv")
        assert_run_state(page, "Drifted", "Drift: 'x'")

        harness.run_command(CLI_EXECUTABLE, "plans", "rollback", "sales", "--store", "store")
        open_status(page, harness, "sales")
        expect(page.get_by_role("heading", name="sales@1 is live, and pinned.").first).to_be_visible()
        for pattern in ("sales@1 promoted.*a rollback from sales@2", "sales@3 rejected", "Report of sales@3"):
            expect(page.get_by_role("listitem").filter(has_text=re.compile(pattern)).first).to_be_visible()

        # What is done where no server is configured reaches the page too.
        harness.store.promote(harness.store.get("sales@2"), "from Python")
        key = {"key": {"any_": ["sales-status"]}}
        wait_until(
            lambda: (
                [artifact["description"] for artifact in query_api(harness.api_url, "artifacts", artifacts=key)]
                == ["sales@2 is live."]
            )
        )
        wait_until(
            lambda: (
                [payload["version"] for payload in harness.get_event_payloads("plan.promoted", "sales")] == [1, 2, 1, 2]
            )
        )
