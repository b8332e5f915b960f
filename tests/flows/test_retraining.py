"""The registry under retraining: pins, repeated inputs, corruption, retention, columns and events."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from threading import Event

import httpx
import numpy as np
import pytest
from helpers import (
    compute_level_mean,
    concat_frames,
    get_event_payloads,
    get_last_run,
    get_last_state,
    make_mixed_table,
    make_sales_table,
    make_status_handler,
    query_api,
    start_http_server,
    wait_until,
)
from prefect.settings import PREFECT_API_URL, temporary_settings

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")


def make_months(count):
    return concat_frames(*(make_sales_table(800, seed) for seed in range(count)))


def list_version_numbers(store):
    return [version.number for version in cf.Store(store).versions("plan")]


def get_status(url, name):
    (artifact,) = query_api(url, "artifacts", artifacts={"key": {"any_": [f"{name}-status"]}})
    return artifact["description"], artifact["data"]


def test_rollback_pins_until_unpin_or_promote(retrain, store, server):
    registry = cf.Store(store)
    retrain(make_months(1)), retrain(make_months(2))
    assert registry.roll_back("plan").is_pinned
    with pytest.raises(cf.CrossframeError, match="no earlier version"):
        registry.roll_back("plan")
    assert "plan@1 is pinned" in retrain(make_months(3)).entry.reason
    assert get_last_state(server)[:2] == ("FAILED", "Held")
    assert not flows.train(make_months(4), "y", name="plan", store=store).is_current

    registry.unpin("plan")
    assert (retrain(make_months(2)).entry.reason, registry.get("plan").number) == ("rolled back", 1)
    assert (retrain(make_months(3)).number, registry.get("plan").number) == (3, 3)
    registry.pin(registry.get("plan"))
    assert not registry.promote(registry.get("plan@1"), "by hand").is_pinned
    assert not retrain(make_months(3)).is_current
    assert retrain(make_months(5)).is_current


def test_repeated_input_creates_no_version(retrain, store, tmp_path):
    doubled = concat_frames(make_months(2), make_months(2))
    assert [retrain(table).number for table in [make_months(1), make_months(2), doubled] * 2] == [1, 2, 3] * 2
    assert cf.Store(store).get("plan").number == 2
    make_months(1).to_parquet(tmp_path / "same.parquet")
    again = flows.train(tmp_path / "same.parquet", "y", name="plan", store=store)
    assert (again.number, again.is_new, again.is_current, list_version_numbers(store)) == (1, False, True, [1, 2, 3])


def test_earlier_settings_restore_their_version(retrain):
    versions = [retrain(make_months(2), seed=seed) for seed in (0, 1, 0)]
    assert [(version.number, version.is_current) for version in versions] == [(1, True), (2, True), (1, True)]


@pytest.mark.parametrize(
    ("file", "member"), [("cross_frame.parquet", "cross_frame"), ("plan.json", "plan"), ("manifest.json", "outcome")]
)
def test_corrupt_version_is_refused_and_rebuilt(file, member, retrain, store):
    first, registry = retrain(make_months(1)), cf.Store(store)
    Path(first.folder, file).write_text("{}")
    with pytest.raises(cf.CrossframeError, match=f"plan@1 is damaged: {file}"):
        getattr(registry.get("plan"), member)
    rebuilt = retrain(make_months(1))
    assert (rebuilt.number, rebuilt.is_current, rebuilt.is_whole()) == (1, True, True)

    Path(first.folder, file).unlink()
    assert retrain(make_months(2)).is_current
    for make_current in (
        lambda: registry.roll_back("plan"),
        lambda: registry.promote(registry.get("plan@1"), "by hand"),
    ):
        with pytest.raises(cf.CrossframeError, match="cannot be made current"):
            make_current()


def test_bad_load_does_not_replace_corrupt_version(retrain):
    retrain(make_months(1))
    Path(retrain(make_months(2)).cross_frame_path).unlink()
    assert retrain(make_months(3).assign(y=lambda t: -t.y)).entry.status == "held"


def test_retention_and_delete_remove_versions(retrain, store, run):
    keep_two = cf.RunOptions(keep_versions=2)
    directories = [retrain(make_months(count)).folder for count in (1, 2, 3)]
    assert list_version_numbers(store) == [1, 2, 3]
    for factor in (10, 20, 30):
        retrain(make_months(3).assign(y=lambda t, factor=factor: t.y * factor), options=keep_two)
    assert list_version_numbers(store) == [2, 3, 5, 6]
    assert [Path(directory).exists() for directory in directories] == [False, True, True]

    run("plans --store store rollback plan")
    assert "current and pinned" in run("plans --store store delete plan@5 plan@2", status=1)
    assert "Deleted plan@6" in run("plans --store store delete plan@6")
    run("plans --store store clean --keep-versions 1")
    assert list_version_numbers(store) == [2, 5]
    run("plans --store store unpin plan")
    assert retrain(make_months(4)).number == 7


def make_coloured_table(count, **shares):
    table = make_months(count)
    return table.assign(colour=np.random.default_rng(0).choice(list(shares), len(table), p=list(shares.values())))


def test_promotion_lists_column_changes_and_same_columns_prevents_them(retrain, store, server):
    old = make_coloured_table(1, red=0.5, blue=0.3, teal=0.1, grey=0.1)
    new = make_coloured_table(1, red=0.5, blue=0.29, teal=0.01, pink=0.2).assign(**make_sales_table(800, seed=7))
    first = retrain(old, pairs=[("colour", "x")])
    same = retrain(new, options=cf.RunOptions(same_columns=True))
    assert (same.is_current, same.plan.columns) == (True, first.plan.columns)
    assert list(same.cross_frame) == list(same.plan.prepare_record(new.iloc[0].to_dict())) == first.plan.columns
    assert same.cross_frame["colour_is_teal"].equals((new.colour == "teal") * 1.0)
    assert (same.cross_frame["colour_is_grey"].any(), same.cross_frame["colour_x_x_impact"].any()) == (False, True)
    assert "'colour_is_grey'" in same.manifest["warnings"][0]

    assert retrain(new, options=cf.RunOptions(same_columns=True)).number == same.number

    retrain(new)
    change = cf.Store(store).history("plan")[-1]
    assert "colour_is_pink" in change.added
    assert {"colour_is_teal", "colour_is_grey"} <= set(change.removed)
    assert "added 'colour_is_pink'" in get_last_state(server)[2]


def test_same_columns_derives_number_that_defaults_would_omit(store, server):
    table = make_mixed_table()
    first = flows.train(table, "y", name="plan", store=store, variables=["sold", "size"])
    same_columns = cf.RunOptions(same_columns=True)
    second = flows.train(table[["sold", "size", "y"]], "y", name="plan", store=store, options=same_columns)
    assert second.cross_frame["sold_elapsed"].equals(first.cross_frame["sold_elapsed"])


def test_verdicts_set_states_events_and_status_artifact(retrain, store, server, run):
    retrain(make_months(1), "gated"), retrain(make_months(2), "gated")
    assert get_last_state(server)[:2] == ("COMPLETED", "Promoted")
    for table, settings, state in [
        (concat_frames(make_months(2), make_months(2)), {}, "Held"),
        (make_months(2), {"variables": "x"}, "Rejected"),
    ]:
        version = retrain(table, "gated", **settings)
        message = f"{version} was {state.lower()}: {version.entry.reason}. gated@2 is live."
        assert get_last_state(server)[:2] == ("FAILED", state)
        assert get_last_state(server)[2].startswith(message)
        (payload,) = wait_until(
            lambda state=state: get_event_payloads(server, f"crossframe.plan.{state.lower()}", "gated")
        )
        assert (payload["version"], payload["current"], payload["reason"]) == (version.number, 2, version.entry.reason)
    with pytest.raises(cf.Alert, match="gated@4 was rejected") as raised:
        retrain(make_months(2), "gated", variables="x", options=cf.RunOptions(strict=True))
    assert raised.value.result.number == 4
    make_months(2).to_parquet("two.parquet")
    command = "retrain two.parquet --outcome y --name gated --store store --variables x"
    assert "gated@2 is live" in run(command)
    assert "was rejected" in run(f"{command} --strict", status=3)

    run("plans --store store rollback gated")
    live, page = get_status(server, "gated")
    assert live == "gated@1 is live, and pinned."
    assert re.findall(r"\*\*(gated@\d \w+)\*\*", page)[:4] == [
        "gated@1 pinned",
        "gated@1 promoted",
        "gated@4 rejected",
        "gated@3 held",
    ]
    assert re.search(rf"on 800 rows.*{cf.Store(store).get('gated').report_path}.*History", page, re.DOTALL)

    cf.Store(store).promote(cf.Store(store).get("gated@2"), "see ![this](http://example.invalid/a.png) ` <b>")
    retrain(make_months(2), "gated")
    assert "`` see ![this](http://example.invalid/a.png) ` <b> ``" in get_status(server, "gated")[1]


def wait_for_promotions(url, name, count):
    wait_until(lambda: len(get_event_payloads(url, "crossframe.plan.promoted", name)) >= count)
    return [payload["version"] for payload in get_event_payloads(url, "crossframe.plan.promoted", name)]


def test_event_unsent_at_crash_is_sent_by_next_run(data, store, server, tmp_path):
    code = "import os, sys; from crossframe import flows; from crossframe.tasks import events\n"
    code += "events.emit_event = lambda *_: os._exit(9)\nflows.retrain(sys.argv[1], 'y', name='cut', store=sys.argv[2])"
    assert subprocess.run([sys.executable, "-c", code, data, store]).returncode == 9
    assert get_event_payloads(server, "crossframe.plan.promoted", "cut") == []
    flows.prepare(make_mixed_table(50, seed=1), "cut", tmp_path / "out.csv", store=store)
    flows.retrain(data, "y", name="cut", store=store)
    assert wait_for_promotions(server, "cut", 1) == [1]


def test_event_refused_by_server_is_sent_by_next_run(retrain, server, run):
    retrain(make_months(1), "refused"), retrain(make_months(2), "refused")
    with (
        start_http_server(make_status_handler(401)) as address,
        temporary_settings({PREFECT_API_URL: f"http://{address}/api"}),
    ):
        assert "The change is saved" in run("plans --store store rollback refused", status=1)
    retrain(make_months(2), "refused")
    assert wait_for_promotions(server, "refused", 3) == [1, 2, 1]
    assert get_status(server, "refused")[0] == "refused@1 is live, and pinned."


def test_run_completes_when_event_is_refused(retrain, server, monkeypatch):
    def raise_forbidden(*arguments):
        httpx.Response(403, request=httpx.Request("POST", f"{server}/events")).raise_for_status()

    with monkeypatch.context() as patch:
        patch.setattr("crossframe.tasks.events.emit_event", raise_forbidden)
        assert [retrain(make_months(count), "unheard").is_current for count in (1, 2)] == [True, True]
    retrain(make_months(2), "unheard")
    assert wait_for_promotions(server, "unheard", 2) == [1, 2]


def test_drift_does_not_loop_with_nondeterministic_coder(data, store, server):
    random = np.random.default_rng(0)
    coders = {"r": lambda name, x, y, weights: random.random(len(y))}
    settings = cf.Settings(outcome="y", variables=["shop"], custom_coders=coders)
    versions = [flows.retrain_flow(str(data), "plan", settings, str(store), cause="drift") for _ in range(2)]
    assert [version.number for version in versions] == [1, 1]


def test_drift_retrain_reports_whether_batch_is_included(store, server, tmp_path):
    data, batch = str(tmp_path / "data.parquet"), make_sales_table(800, seed=1)
    batch.drop(columns="y").to_csv(tmp_path / "batch.csv", index=False)
    for table, expected_message in [
        (make_months(1), "'batch.csv' is not in the training data"),
        (make_months(2), "'batch.csv' is in the"),
    ]:
        table.to_parquet(data)
        flows.retrain_flow(
            data, "plan", cf.Settings(outcome="y"), str(store), cause="drift", batch=str(tmp_path / "batch.csv")
        )
        assert expected_message in get_last_state(server)[2]


def test_user_error_is_logged_without_traceback(retrain, server):
    with pytest.raises(cf.CrossframeError, match="no column 'shops'") as raised:
        retrain(make_months(1), exclude="shops")
    assert get_last_state(server) == ("FAILED", "Failed", str(raised.value))

    def get_final_logs():
        records = query_api(server, "logs", logs={"flow_run_id": {"any_": [get_last_run(server)["id"]]}})
        text = "\n".join(log["message"] for log in records)
        return text.count("Finished in state Failed") == 2 and text

    assert "Traceback" not in wait_until(get_final_logs)


def test_slow_run_on_older_data_is_superseded(retrain, store):
    started, newer_is_done = Event(), Event()

    def block_until_newer_run(*arguments):
        started.set()
        assert newer_is_done.wait(60)
        return compute_level_mean(*arguments)

    with ThreadPoolExecutor(1) as pool:
        older = pool.submit(copy_context().run, retrain, make_months(1), custom_coders={"slow": block_until_newer_run})
        assert started.wait(60)
        newer = retrain(make_months(2))
        newer_is_done.set()
    assert older.result().entry.reason.startswith("superseded")
    assert cf.Store(store).get("plan").number == newer.number
