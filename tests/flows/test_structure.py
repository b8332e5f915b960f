"""The default split in the flows, whole and on partitions."""

import html
import json

import numpy as np
import pandas as pd
import pytest
from helpers import (
    get_cached_task_names,
    get_last_artifacts,
    get_last_tasks,
    make_churn_table,
    make_duplicated_table,
    make_noise_table,
    make_panel_table,
)

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")

# Each table, in the order of its partitions, with the split that it needs and the rows that must stay together.
TABLES = {
    "copies": (lambda: make_duplicated_table().assign(number=lambda table: table.index), "size"),
    "periods": (make_panel_table, "date"),
    "grouped": (lambda: make_churn_table().sort_values("month", kind="stable", ignore_index=True), "customer"),
}


def write_quarters(directory, table, numbers):
    directory.mkdir(exist_ok=True)
    for number in numbers:
        table.iloc[np.array_split(table.index, 4)[number]].to_parquet(directory / f"{number}.parquet", index=False)
    return directory


@pytest.mark.parametrize("name", TABLES)
def test_flow_selects_and_reports_same_split_as_design(name, store, server):
    table = TABLES[name][0]()
    version, result = flows.train(table, "y", store=store), cf.design(table, "y")
    assert version.cross_frame.equals(result.cross_frame)
    assert (version.split, version.split.name) == (result.split, name)
    assert [test.tolist() for _, test in version.cv] == [test.tolist() for _, test in result.cv]
    assert json.loads(get_last_artifacts(server)["table-audit"])[0]["split"] == str(result.split)
    assert result.split.reason in html.unescape((store / version.folder / "report.html").read_text())


@pytest.mark.parametrize("name", TABLES)
def test_new_partition_keeps_groups_and_existing_folds(name, tmp_path, store, server):
    table, group_column = TABLES[name][0](), TABLES[name][1]
    earlier = flows.train(write_quarters(tmp_path / "parts", table, range(3)), "y", store=store)
    version = flows.train(write_quarters(tmp_path / "parts", table, [3]), "y", store=store)
    assert {"summarise-part-1", "summarise-part-3"} <= get_cached_task_names(get_last_tasks(server))
    assert version.folds[: len(earlier.folds)].tolist() == earlier.folds.tolist()
    assert version.split.name == name
    assert (pd.Series(version.folds).groupby(table[group_column]).nunique() == 1).all()
    assert version.score_frame["recommended"].any() == (name == "periods")


def test_groups_are_detected_in_partition_samples(tmp_path, store, monkeypatch):
    monkeypatch.setattr("crossframe.pipeline.partitions._MAX_PROBE_VALUES", 1)
    table = make_churn_table(4000).sort_values("month", ignore_index=True)
    assert flows.train(write_quarters(tmp_path / "parts", table, range(4)), "y", store=store).split.by == "customer"


def test_chance_duplicates_get_stratified_split(tmp_path, store):
    directory = write_quarters(
        tmp_path / "parts", make_noise_table(2000, 3).assign(y=lambda table: table["y"] > 0), range(4)
    )
    auto, stratified = (flows.train(directory, "y", store=store, split=split) for split in ("auto", "stratified"))
    assert auto.cross_frame.equals(stratified.cross_frame)


def test_time_split_detects_date_on_partitions(tmp_path, store):
    table = make_panel_table()
    version = flows.train(write_quarters(tmp_path / "parts", table, range(4)), "y", store=store, split="time")
    assert all(table["date"][train].max() < table["date"][test].min() for train, test in version.cv)
    assert (version.cross_frame["store_impact"] == 0).mean() < 0.03


@pytest.mark.parametrize("flow", [flows.train, flows.retrain])
def test_empty_pruned_plan_is_not_published(flow, store):
    with pytest.raises(cf.CrossframeError, match=r"prune keeps no column.*Nothing was published"):
        flow(make_noise_table(300, 5, seed=1), "y", store=store, prune=True)
    assert cf.Store(store).names() == []


@pytest.mark.parametrize("id_type", [str, float])
def test_entities_share_fold_across_partitions(id_type, tmp_path, store):
    rng = np.random.default_rng(0)
    entity = rng.permutation(np.repeat(np.arange(500), 4))
    ids = np.char.add("p", entity.astype(str)) if id_type is str else rng.normal(size=500)[entity]
    table = pd.DataFrame({"id": ids, "x": rng.normal(size=2000), "y": (rng.random(500) < 0.4)[entity]})
    version = flows.train(write_quarters(tmp_path / "parts", table, range(4)), "y", store=store)
    assert (pd.Series(version.folds).groupby(entity).nunique() == 1).all()
