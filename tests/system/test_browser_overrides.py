"""What an operator does in the Prefect UI keeps the configured settings, and survives a restart of `serve`."""

import pytest
from harness import (
    CHROMIUM,
    DeploymentHarness,
    click_and_expect_write,
    open_browser_page,
    open_deployment,
    open_every_tab,
    open_form,
    save_schedule,
    submit_form,
)
from helpers import make_mixed_table, query_api, wait_until

import crossframe as cf

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium: put chromium on PATH")

SETTINGS = {"outcome": "y", "exclude": ["colour"], "folds": 3, "scale": True, "smoothing": 2, "types": {"code": "text"}}
YEARLY, EVERY_MINUTE = "0 3 1 1 *", "* * * * *"


def get_crons(harness, name):
    return [schedule["schedule"]["cron"] for schedule in harness.get_deployment("retrain", name)["schedules"]]


def test_ui_runs_use_configured_settings_across_restart(tmp_path):
    harness = DeploymentHarness(tmp_path)
    datasets = {name: {"data": f"{name}.parquet", "settings": SETTINGS} for name in ("added", "edited", "form")}
    datasets["edited"]["schedule"] = datasets["form"]["schedule"] = YEARLY
    make_mixed_table().to_parquet(tmp_path / "form.parquet")

    with harness.start_server(datasets), open_browser_page(harness) as page:

        def add_schedule():
            open_deployment(page, harness, "retrain", "added")
            page.get_by_role("button", name="Schedule", exact=True).click()
            page.get_by_role("tab", name="Cron").click()

        def edit_schedule(name, cron):
            open_deployment(page, harness, "retrain", name)
            page.get_by_role("complementary").get_by_role("button", name="Open menu").click()
            page.get_by_role("menuitem", name="Edit").click()
            page.get_by_role("textbox", name="Value", exact=True).fill(cron)
            assert open_every_tab(page) > 20

        def disable_automation():
            page.goto(f"{harness.ui_url}/automations")
            page.get_by_role("listitem", name="automation item retrain-added-on-drift").get_by_role("switch").click()

        open_form(page, harness, "retrain", "form")
        assert open_every_tab(page) > 20
        submit_form(page, harness)
        click_and_expect_write(page, disable_automation, "/automations/[0-9a-f-]{36}$")
        save_schedule(page, lambda: edit_schedule("form", "0 4 2 2 *"))
        save_schedule(page, lambda: edit_schedule("edited", EVERY_MINUTE))
        save_schedule(page, add_schedule)

    # Their data appears only now, so their first versions come from schedules that survived the restart.
    for name in ("added", "edited"):
        make_mixed_table().to_parquet(tmp_path / f"{name}.parquet")
    datasets["form"]["schedule"] = "0 5 3 3 *"
    with harness.start_server(datasets):
        assert [get_crons(harness, name) for name in datasets] == [[EVERY_MINUTE], [EVERY_MINUTE], ["0 5 3 3 *"]]
        disabled = [
            automation["name"] for automation in query_api(harness.api_url, "automations") if not automation["enabled"]
        ]
        assert disabled == ["retrain-added-on-drift"]
        for name in ("added", "edited"):
            runs = wait_until(lambda name=name: harness.list_runs(f"retrain-{name}-on-schedule", "COMPLETED"))
            assert "override" not in runs[0]["state"]["message"]

    resets = [line for line in harness.log_path.read_text().splitlines() if "has changed" in line]
    assert resets == [
        "The config of crossframe-retrain/form has changed: "
        "reset the schedule '0 4 2 2 *' in UTC to '0 5 3 3 *' in UTC."
    ]
    for name in datasets:
        assert harness.store.get(f"{name}@1").manifest["settings"] == cf.Settings(**SETTINGS).model_dump(mode="json")
