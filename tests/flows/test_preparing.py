import json

import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import (
    compute_level_mean,
    get_event_payloads,
    get_last_artifacts,
    get_last_state,
    make_mixed_table,
    wait_until,
)

import crossframe as cf
from crossframe import flows
from crossframe.plan.backends import arrays as assembly

pytestmark = pytest.mark.usefixtures("server")


def test_prepare_records_and_can_pin_version(data, store, tmp_path):
    versions, new = (
        [flows.train(data, "y", store=store, smoothing=value) for value in (1, 50)],
        make_mixed_table(40, seed=1),
    )
    for reference, version in zip(["data@1", "data"], versions, strict=True):
        prepared = flows.prepare(new, reference, tmp_path / "out.parquet", store=store)
        pd.testing.assert_frame_equal(pd.read_parquet(prepared.path), version.plan.prepare(new))
        assert json.loads(pq.read_metadata(prepared.path).metadata[b"crossframe"])["version"] == version.number
    flows.prepare(new, versions[0], tmp_path / "out.csv")
    assert json.loads((tmp_path / "out.csv.origin.json").read_text())["plan"] == "data@1"
    assert "training data" in flows.prepare(data, "data", tmp_path / "out.csv", store=store).warnings[0]


def test_unparseable_batch_reports_drift_and_writes_nothing(data, store, tmp_path, server):
    flows.train(data, "y", store=store)
    with pytest.raises(cf.CrossframeError, match="'size' has 'twelve' in row 2"):
        flows.prepare(make_mixed_table(2).assign(size=["1", "twelve"]), "data", tmp_path / "out.csv", store=store)
    assert json.loads(get_last_artifacts(server)["data-drift"])[0]["reasons"] == "was numbers, now text"
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"scale": True},
        {
            "split": "leave_one_out",
            "allow_leaks": True,
            "variables": ["shop"],
            "custom_coders": {"m": compute_level_mean},
        },
    ],
)
def test_chunked_outputs_match_design(settings, store, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "_VALUES_PER_CHUNK", 1)
    monkeypatch.setattr(assembly, "_MIN_CHUNK_ROWS", 64)
    # The kept column has no value in the first chunk to tell its type by.
    table, new = (
        make_mixed_table(150, seed).assign(day=lambda t: t["sold"].dt.date.where(t.index > 99, None)) for seed in (0, 1)
    )
    version = flows.train(table, "y", store=store, keep=["day"], **settings)
    assert pq.read_metadata(version.cross_frame_path).num_row_groups == 3
    expected = cf.design(table, "y", keep=["day"], **settings)
    pd.testing.assert_frame_equal(version.cross_frame, expected.cross_frame, check_exact=True)
    prepared = pd.read_parquet(flows.prepare(new, version, tmp_path / "out.parquet").path)
    pd.testing.assert_frame_equal(prepared, expected.plan.prepare(new), check_exact=True)


def test_run_reports_output_and_drift(data, store, tmp_path, server, run):
    flows.train(data, "y", store=store, name="batches")
    flows.prepare(make_mixed_table(400, seed=1), "batches", tmp_path / "out.csv", store=store)
    assert get_last_state(server) == (
        "COMPLETED",
        "Completed",
        f"Prepared 400 rows with batches@1, into {tmp_path}/out.csv.",
    )
    assert json.loads(get_last_artifacts(server)["batches-prepared"])[0]["plan"] == "batches@1"

    make_mixed_table(400, seed=1).assign(size=lambda t: t["size"] + 1).to_parquet("moved.parquet")
    command = "prepare moved.parquet --plan batches --store store --out moved.csv"
    assert "% of values moved up)" in run(f"{command} --strict", status=3)
    assert (get_last_state(server)[:2], len(pd.read_csv("moved.csv"))) == (("FAILED", "Drifted"), 400)
    assert wait_until(lambda: get_event_payloads(server, "crossframe.data.drifted", "batches"))[0]["columns"] == [
        "size"
    ]
    run(command)
    assert get_last_state(server)[:2] == ("COMPLETED", "Drifted")
    assert "No drift" in run(f"{command} --strict --column-limits size.shift=0.9")
    assert flows.prepare(make_mixed_table()[:0], "batches", tmp_path / "out.csv", store=store).rows == 0
    assert get_last_state(server)[2].startswith("Drift: the batch is empty.")
