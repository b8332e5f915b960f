"""No output replaces a source of the store's plans or of the config."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import yaml
from helpers import make_mixed_table, write_partitions

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")

SETTINGS = {"outcome": "y", "coders": "impact"}


def test_prepare_refuses_sources_of_every_plan(data, store, tmp_path):
    copy, partition_directory = shutil.copy(data, tmp_path / "copy.parquet"), write_partitions(tmp_path / "parts")
    for source in (data, copy):  # The second run makes no new version.
        version = flows.train(source, name="first", store=store, **SETTINGS)
    flows.train(partition_directory, name="second", store=store, **SETTINGS)
    content = data.read_bytes()
    for plan, plan_store in (("first", store), (f"{version.folder}/plan.json", tmp_path / "another")):
        for out in (data, copy, partition_directory / "part-00.parquet", partition_directory / "new.parquet"):
            with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
                flows.prepare(make_mixed_table(20), plan, out, store=plan_store)
    assert data.read_bytes() == content


def test_prepare_refuses_source_recorded_only_in_manifest(data, store):
    flows.train(data, store=store, **SETTINGS)
    state_path = max(store.glob("plans/data/registry/*.json"))
    state = json.loads(state_path.read_text())
    del state["versions"][0]["sources"]
    state_path.write_text(json.dumps(state))
    with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
        flows.prepare(make_mixed_table(20), "data", data, store=store)


def test_prepare_refuses_directory_with_foreign_file(data, store, tmp_path):
    flows.train(data, store=store, **SETTINGS)
    for _ in range(2):
        flows.prepare(make_mixed_table(20), "data", tmp_path / "out", store=store)
    (tmp_path / "out/notes.txt").write_text("Keep this.")
    with pytest.raises(cf.CrossframeError, match=r"holds 'notes\.txt'"):
        flows.prepare(make_mixed_table(20), "data", tmp_path / "out", store=store)
    assert (tmp_path / "out/notes.txt").exists()


def test_commands_refuse_sources(run, data, tmp_path):
    make_mixed_table(100).to_csv("untrained.csv")
    with closing(sqlite3.connect("shop.db")) as connection:
        make_mixed_table(100).to_sql("sales", connection)
    datasets = {"data": {"data": data.name, "settings": SETTINGS}, "other": {"data": "untrained.csv"}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"datasets": datasets}))
    run("train --config config.yaml --name data")
    run("train sqlite:///shop.db#sales --outcome y --coders impact")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    for command in [
        "prepare data.parquet --config config.yaml --plan data --out untrained.csv",
        "train --config config.yaml --name data --out untrained.csv",
        "train untrained.csv --outcome y --out data.parquet",
        "plans export data --out shop.db",
        "plans export data --lookups data.parquet",
        "serve --config config.yaml --prefect-yaml config.yaml",
    ]:
        assert "would overwrite or join" in run(command, status=1)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
