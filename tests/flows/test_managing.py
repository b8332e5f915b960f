"""The manage flow, the commands that a held run prints, and the names of runs."""

import shlex

import pytest
from helpers import concat_frames, make_sales_table, query_api

import crossframe as cf
from crossframe import flows
from crossframe.deployments.cli import main

TABLE = make_sales_table(500)


@pytest.fixture
def manage(store, retrain):
    """Publish a live version and two held ones, and return a function that runs the flow."""
    for copy_count in (1, 2, 3):
        retrain(concat_frames(*[TABLE] * copy_count), coders=["impact", "clean"])
    return lambda action, reason="why", **options: flows.manage_flow(
        action, reason, "plan", store=str(store), **options
    )


def test_actions_change_the_live_version_and_record_their_reasons(manage, store, server):
    for arguments, message in [
        (["approve"], "Versions 3, 2 of plan are held"),
        (["approve", " "], "reason is blank"),
        (["delete"], "action cannot be 'delete'"),
        (["roll back"], "no earlier version"),
    ]:
        with pytest.raises(cf.CrossframeError, match=message):
            manage(*arguments)
    assert manage("approve", "real rows", version=2).number == 2
    assert manage("approve", "these too").number == 3
    assert manage("roll back", "they were not", version=1).is_pinned
    assert manage("pin", "again", return_state=True).name == "Unchanged"
    assert not manage("unpin", "fixed").is_pinned
    assert [(change.number, change.action, change.reason) for change in cf.Store(store).history("plan")[-5:]] == [
        (2, "promoted", "real rows"),
        (3, "promoted", "these too"),
        (1, "promoted", "they were not"),
        (1, "pinned", ""),
        (1, "unpinned", "fixed"),
    ]
    names = {run["name"] for run in query_api(server, "flow_runs", sort="START_TIME_DESC", limit=15)}
    assert {"retrain-plan-on-request: plan@2, rows duplicated", "manage-plan: plan@2, real rows"} <= names


def test_commands_of_held_versions_work_as_printed(retrain, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    cf.Store(store).pin(retrain(TABLE, coders=["impact", "clean"]))
    reason = retrain(concat_frames(TABLE, make_sales_table(500, seed=1)), coders=["impact", "clean"]).entry.reason
    assert main([*shlex.split(reason.partition("crossframe ")[2]), "--reason", "done"]) == 0
    assert (cf.Store(store).get("plan").is_pinned, cf.Store(store).history("plan")[-1].reason) == (False, "done")
