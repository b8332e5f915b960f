"""Takes the pictures of the Prefect UI, the report and a plot in images/. It needs the test extra, and Chromium."""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

import crossframe as cf
from crossframe.deployments.environment import NO_TELEMETRY

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

from harness import DeploymentHarness, open_browser_page, open_form, open_status, start_quick_run, submit_action  # noqa: E402


def save_screenshot(page, name, height=900):
    page.set_viewport_size({"width": 1280, "height": height})
    page.wait_for_timeout(3000)
    page.screenshot(path=ROOT / f"docs/images/{name}.png")


if __name__ == "__main__":
    os.environ |= NO_TELEMETRY
    orders = pd.read_csv(ROOT / "examples/orders.csv", dtype=str)
    earlier = cf.read_table(ROOT / "examples/export.csv").sort_values(["ordered", "order_id"])[:1600]
    cf.design(earlier, "spend").plot_effects("basket").savefig(ROOT / "docs/images/basket.png")
    with tempfile.TemporaryDirectory() as directory:
        harness = DeploymentHarness(Path(directory))
        datasets = {"orders": {"data": "orders.csv", "settings": {"outcome": "spend"}}}
        with harness.start_server(datasets), open_browser_page(harness) as page:
            for table, image_name in [(orders[:1400], None), (orders, None), (pd.concat([orders] * 2), "flow-run")]:
                table.to_csv(harness.directory / "orders.csv", index=False)
                start_quick_run(page, harness, "retrain", "orders")
                if image_name:
                    save_screenshot(page, image_name, 1100)
            page.goto(f"{harness.ui_url}/runs")
            save_screenshot(page, "runs", 1000)
            page.goto(f"{harness.report_url}/reports/orders")
            save_screenshot(page, "report", 1330)
            open_form(page, harness, "manage", "orders")
            submit_action(page, harness, "roll back", "the loader repeated old orders")
            open_status(page, harness, "orders")
            save_screenshot(page, "status")
