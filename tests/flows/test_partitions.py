"""Tables in partitions, on every runner."""

import numpy as np
import pandas as pd
import pytest
from helpers import (
    EXACT_SETTINGS,
    PARTITION_TABLE,
    VTREAT_CODERS,
    assert_version_matches_result,
    compute_level_mean,
    get_cached_task_names,
    get_last_tasks,
    make_listings_table,
    make_mixed_table,
    write_partitions,
)

import crossframe as cf
from crossframe import flows
from crossframe.pipeline import partitions

pytestmark = pytest.mark.usefixtures("server")


@pytest.mark.parametrize("runner", ["threads", "processes", "dask"])
def test_partitions_match_in_memory_design(runner, tmp_path, store):
    version = flows.train(
        write_partitions(tmp_path / "parts"), store=store, options=cf.RunOptions(runner=runner), **EXACT_SETTINGS
    )
    assert_version_matches_result(version, cf.design(PARTITION_TABLE, **EXACT_SETTINGS))


def test_all_coders_match_when_sample_has_all_rows(tmp_path, store):
    table = PARTITION_TABLE.assign(y=np.array(list("abc"))[np.searchsorted([1, 4], PARTITION_TABLE["y"])]).sort_values(
        "y", ignore_index=True
    )
    settings = EXACT_SETTINGS | {"coders": None, "custom_coders": {"mean": compute_level_mean}, "keep": ["colour"]}
    assert_version_matches_result(
        flows.train(write_partitions(tmp_path / "parts", table, 8), store=store, **settings),
        cf.design(table, **settings),
    )


def test_formula_and_text_coders_match_in_memory_design(tmp_path, store):
    table = make_listings_table().assign(fold=np.arange(1200) % 5, code=1)
    settings = {"outcome": "y", "split": "given", "split_by": "fold", "time": False}
    version = flows.train(write_partitions(tmp_path / "parts", table), store=store, **settings)
    assert {"formula", "text", "tags", "coordinates"} <= {*version.score_frame["coder"]}
    assert_version_matches_result(version, cf.design(table, **settings), make_listings_table(50, seed=1))

    # A search that would now find nothing still gives the columns that a model was fitted on.
    shuffled, same_columns = table.assign(y=table["y"].to_numpy()[::-1]), cf.RunOptions(same_columns=True)
    retrained = flows.train(shuffled, name=version.name, store=store, options=same_columns, **settings)
    assert retrained.plan.columns == version.plan.columns
    assert (retrained.cross_frame.nunique() > 1).all()


def test_large_file_is_streamed_by_row_group(tmp_path, store, server):
    PARTITION_TABLE.to_parquet(tmp_path / "huge.parquet", row_group_size=200)
    version = flows.train(
        tmp_path / "huge.parquet", store=store, options=cf.RunOptions(partition_rows=400), **EXACT_SETTINGS
    )
    assert "summarise-part-3" in get_last_tasks(server)
    assert_version_matches_result(version, cf.design(PARTITION_TABLE, **EXACT_SETTINGS))


@pytest.mark.parametrize("split", [{"split": "grouped", "split_by": "code"}, {"split": "time", "split_by": "code"}])
def test_sampled_fit_excludes_encoded_group_or_period(split, tmp_path, store, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_SAMPLE_ROWS", 700)
    monkeypatch.setattr("crossframe.io.partitions.Partition.seed", 0)
    is_in_group = PARTITION_TABLE["code"] == 1070
    before, after = (
        flows.train(
            write_partitions(tmp_path / "parts", PARTITION_TABLE.assign(y=PARTITION_TABLE["y"] + shift * is_in_group)),
            "y",
            store=store,
            max_pairs=0,
            **split,
        ).cross_frame
        for shift in (0, 50)
    )
    assert "joint_impact" in before
    shared = before.columns.intersection(after.columns)
    assert before.loc[is_in_group, shared].equals(after.loc[is_in_group, shared])
    assert not before[~is_in_group].equals(after[~is_in_group])


def test_new_partition_reuses_cached_summaries(tmp_path, store, server):
    directory, settings = (
        write_partitions(tmp_path / "parts", partition_count=7),
        {"outcome": "y", "coders": VTREAT_CODERS},
    )
    options = cf.RunOptions(write_cross_frame=False)
    flows.train(directory, store=store, options=options, **settings)
    PARTITION_TABLE.sample(100, random_state=0).to_parquet(directory / "part-99.parquet", index=False)
    warm = flows.train(directory, store=store, options=options, **settings)
    reused = get_cached_task_names(get_last_tasks(server))
    assert {f"summarise-part-{index}" for index in range(1, 8)} | {"merge-1-to-6-of-8"} <= reused
    assert "summarise-part-8" not in reused
    cold = flows.train(directory, store=tmp_path / "cold", options=options, **settings)
    assert (warm.cross_frame_path, warm.manifest["files"]) == (None, cold.manifest["files"])


def test_prepare_writes_directory_or_file(tmp_path, store):
    version, new = flows.train(make_mixed_table(), "y", store=store), make_mixed_table(90, seed=1)
    directory = write_partitions(tmp_path / "new", new)
    for out in ("out", "out", "out.parquet"):
        flows.prepare(directory, version, tmp_path / out)
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / out), version.plan.prepare(new))
    with pytest.raises(cf.CrossframeError, match="not an earlier output"):
        flows.prepare(directory, version, write_partitions(tmp_path / "precious"))


def test_validation_error_names_partition(tmp_path, store):
    directory = write_partitions(tmp_path / "parts")
    PARTITION_TABLE.assign(y=np.inf).to_parquet(directory / "part-01.parquet")
    with pytest.raises(cf.CrossframeError, match=r"(?s)part-01.*'y'"):
        flows.train(directory, "y", store=store)


def test_cached_partitions_get_no_task_runs_when_many(tmp_path, store, server):
    directory, options = (
        write_partitions(tmp_path / "parts", PARTITION_TABLE[:1100], partition_count=24),
        cf.RunOptions(write_cross_frame=False),
    )
    flows.train(directory, store=store, options=options, **EXACT_SETTINGS)
    assert sum(name.startswith("summarise-part") for name in get_last_tasks(server)) == 24
    PARTITION_TABLE[1100:].to_parquet(directory / "part-99.parquet", index=False)
    version = flows.train(directory, store=store, **EXACT_SETTINGS)
    steps = {name for name in get_last_tasks(server) if name.startswith(("validate", "summarise", "merge"))}
    assert steps == {"validate-part-26", "summarise-part-25", "merge-1-to-5-of-5"}
    assert_version_matches_result(version, cf.design(PARTITION_TABLE, **EXACT_SETTINGS))
