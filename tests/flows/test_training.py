"""The train flow, its cache and its artifacts."""

import base64
import json
import os
import re
import threading

import numpy as np
import pandas as pd
import pandera.pandas as pa
import pytest
from helpers import (
    compute_level_mean,
    get_cached_task_names,
    get_last_artifacts,
    get_last_tasks,
    make_mixed_table,
    make_noise_table,
    query_api,
    wait_until,
)

import crossframe as cf
from crossframe import flows
from crossframe.tasks import cache

pytestmark = pytest.mark.usefixtures("server")

READING_TASKS = {"validate", "split", "summarise"}


FITTING_TASKS = {"choose-coders", "fit-all-rows", *(f"fit-fold-{fold}" for fold in range(1, 6)), "score", "audit"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("numeric", {"keep": ["colour", "y"]}),
        ("binary", {"scale": True, "split": "time", "split_by": "sold"}),
        ("multiclass", {"weights": "code", "prune": 0.05, "dtype": "float32"}),
        ("numeric", {"outcome": None}),
        (
            "numeric",
            {
                "split": "leave_one_out",
                "allow_leaks": True,
                "variables": ["shop"],
                "custom_coders": {"m": compute_level_mean},
            },
        ),
    ],
)
def test_flow_matches_design(kind, settings, store, server):
    table, settings = make_mixed_table(150, kind=kind).set_axis(range(300, 0, -2)), {"outcome": "y"} | settings
    version, result = flows.train(table, store=store, **settings), cf.design(table, **settings)
    pd.testing.assert_frame_equal(version.cross_frame, result.cross_frame, check_exact=True)
    pd.testing.assert_frame_equal(version.score_frame, result.score_frame, check_exact=True)
    new = make_mixed_table(20, seed=1)
    pd.testing.assert_frame_equal(version.plan.prepare(new), result.plan.prepare(new), check_exact=True)
    folds = range(1, 6) if settings["outcome"] else ()
    fits = {name for name in get_last_tasks(server) if name.startswith("fit-")}
    assert fits == {"fit-all-rows", *(f"fit-fold-{fold}" for fold in folds)}


def test_folds_are_fitted_concurrently(store, server):
    barrier = threading.Barrier(2, timeout=30)
    waiting_threads = set()

    def wait_for_other_fold(name, x, y, weights):
        if len(waiting_threads) < 2 and threading.get_ident() not in waiting_threads:
            waiting_threads.add(threading.get_ident())
            barrier.wait()
        return compute_level_mean(name, x, y, weights)

    flows.train(make_noise_table(100, 5), "y", store=store, custom_coders={"meets": wait_for_other_fold})
    tasks = get_last_tasks(server)
    first, second = tasks["fit-all-rows"], tasks["fit-fold-1"]
    assert max(first["start_time"], second["start_time"]) < min(first["end_time"], second["end_time"])


def test_unchanged_rerun_computes_nothing(data, store, server):
    first, repeated = (flows.train(data, "y", store=store) for _ in range(2))
    assert (first.is_new, repeated.is_new, repeated.folder) == (True, False, first.folder)
    assert set(get_last_tasks(server, "find-published")) == {"locate", "find-published"}
    flows.train(data, "y", store=store, name="other")
    assert get_cached_task_names(get_last_tasks(server)) == READING_TASKS | FITTING_TASKS | {"choose-columns"}


def test_changed_setting_recomputes_only_dependent_steps(data, store, server):
    flows.train(data, "y", store=store)
    for change, reused in [
        ({"prune": True}, READING_TASKS | FITTING_TASKS),
        ({"smoothing": 3}, READING_TASKS),
        ({"seed": 1}, {"validate"}),
    ]:
        version = flows.train(data, "y", store=store, **change)
        assert get_cached_task_names(get_last_tasks(server)) == reused
        assert version.cross_frame.equals(cf.design(make_mixed_table(), "y", **change).cross_frame)


def test_changed_data_or_code_invalidates_cache(tmp_path, store, server, monkeypatch):
    path = tmp_path / "data.csv"
    path.write_text("x,y\n" + "a,1\nb,2\na,3\nb,9\n" * 9)
    first, before = flows.train(path, "y", store=store), path.stat()
    path.write_text(path.read_text().replace("b,9", "b,0"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = flows.train(path, "y", store=store)
    assert first.plan.prepare_record({"x": "b"})["x_impact"] > 0 > second.plan.prepare_record({"x": "b"})["x_impact"]
    monkeypatch.setattr(cache, "compute_code_digest", lambda: "edited")
    assert not flows.train(path, "y", store=store).is_new
    assert get_cached_task_names(get_last_tasks(server)) == set()


def test_custom_coder_is_cached_by_declared_version(store, monkeypatch):
    def scale_level_mean(name, x, y, weights):
        return float(os.environ["FACTOR"]) * compute_level_mean(name, x, y, weights)

    def compute_code_std(multiple, version):
        monkeypatch.setenv("FACTOR", str(multiple))
        versioned_coder = cf.coder(version=version)(scale_level_mean)
        return (
            flows.train(make_noise_table(100, 5), "y", store=store, custom_coders={"c": versioned_coder})
            .cross_frame["x_c"]
            .std()
        )

    stds = [
        compute_code_std(1, None),
        compute_code_std(2, None),
        compute_code_std(3, "a"),
        compute_code_std(4, "a"),
        compute_code_std(5, "b"),
    ]
    np.testing.assert_allclose(np.divide(stds, stds[0]), [1, 2, 3, 3, 5])


def test_leak_publishes_nothing(store, server):
    with pytest.raises(cf.LeakError):
        flows.train(make_noise_table(2000, 5), "y", store=store, split="leave_one_out")
    assert cf.Store(store).names() == []
    assert {"column": "x_impact", "leaks": "yes"} in json.loads(get_last_artifacts(server)["table-audit"])


def test_validation_failures_are_collected_in_artifact(store, server):
    with pytest.raises(cf.CrossframeError, match=r"(?s)'y' has inf in row 4.*'w' has -1"):
        flows.train(
            make_mixed_table().assign(w=-1, y=lambda t: t["y"].mask(t.index == 3, np.inf)),
            "y",
            weights="w",
            store=store,
        )
    assert [row["rows"] for row in json.loads(get_last_artifacts(server)["table-validation-failures"])] == [1, 600]


def test_user_schema_is_applied_to_unchanged_data(data, store, tmp_path):
    flows.train(data, "y", store=store)
    schema = pa.DataFrameSchema({"code": pa.Column(int, pa.Check.lt(1100))})
    schema.to_json(tmp_path / "schema.json")
    for user_schema in (schema, str(tmp_path / "schema.json")):
        with pytest.raises(cf.CrossframeError, match=r"'code' has 11\d\d in row \d+.*less_than\(1100\)"):
            flows.train(data, "y", store=store, schema=user_schema)


def test_user_text_is_escaped_in_artifacts_and_reports(store, server):
    markup = "<img src=x>|[a](b)"
    table = make_noise_table(200, 3).replace("v1", markup).rename(columns={"x": markup}).assign(**{"<i>": 1})
    version, artifacts = flows.train(table, "y", store=store), get_last_artifacts(server)
    assert set(artifacts) == {
        f"table-{key}" for key in ("progress", "audit", "score-frame", "strongest-columns", "dropped", "report")
    }
    assert json.loads(artifacts["table-score-frame"])[0]["source"] == markup
    chart = base64.b64decode(artifacts["table-strongest-columns"].split(",")[1][:-1]).decode()
    report = (store / version.folder / "report.html").read_text()
    for page in (chart, report, cf.design(table, "y")._repr_html_()):
        assert "&lt;img src=x&gt;" in page
        assert "<img" not in page


def test_cache_trim_keeps_versions(data, store):
    version = flows.train(data, "y", store=store, options=cf.RunOptions(cache_gb=1e-5))
    assert sum(path.stat().st_size for path in (store / "cache").rglob("*") if path.is_file()) <= 10_000
    assert version.is_whole()


def test_demo_flow_writes_plot_and_regressions(tmp_path, server):
    from crossframe.flows.demo import demo_flow

    demo_flow(str(tmp_path))
    assert (tmp_path / "constant-leak.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "constant-leak.txt").read_text().count("OLS Regression Results") == 3
    assert wait_until(lambda: query_api(server, "artifacts", artifacts={"key": {"any_": ["demo-plot"]}}))


def test_version_has_effects_and_report_header_follows_registry(store, server):
    first, second = (flows.train(make_mixed_table(rows), "y", name="orders", store=store) for rows in (500, 600))
    result = cf.design(make_mixed_table(600), "y")
    pd.testing.assert_frame_equal(second.importance, result.importance)
    for column in ("shop", "size", "sold"):
        pd.testing.assert_frame_equal(second.effects(column), result.effects(column))

    def search_report(version, pattern):
        return re.search(pattern, (store / version.report_path).read_text(), re.DOTALL)

    assert search_report(first, "<title>orders@1</title>.*Not live: a later promotion.*replaced by orders@2")
    assert search_report(
        second, r"<h1>orders@2</h1>.*Live: trained.*As of \d{4}-.*What changed since orders@1.*500 then, 600 now"
    )
    cf.Store(store).roll_back("orders")
    assert search_report(first, "Live, and pinned: a rollback from orders@2")
    assert search_report(second, r"Not live: it was rolled back.*\d\d:\d\d replaced by orders@1")
