"""Delta tables are read by their logs. Iceberg and Hudi tables are refused."""

import sys

import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake
from helpers import make_mixed_table

import crossframe as cf
from crossframe import flows

pytestmark = pytest.mark.usefixtures("server")

SETTINGS = {"outcome": "y", "coders": "impact", "keep": "id"}


@pytest.fixture
def delta_path(tmp_path):
    """Version 2 has 900 rows, and the directory's files have 3,900."""
    path = tmp_path / "lake/sales"
    write_deltalake(path, make_mixed_table(2000).assign(id=range(2000)), partition_by="colour")
    write_deltalake(path, make_mixed_table(1000, seed=1).assign(id=range(1000)), mode="overwrite")
    DeltaTable(path).delete("id >= 900")
    return path


def test_delta_table_trains_on_current_version(delta_path, store, tmp_path, run):
    expected = make_mixed_table(1000, seed=1).assign(id=range(1000))[:900]
    actual = cf.read_table(delta_path)
    pd.testing.assert_frame_equal(actual, cf.read_table(delta_path))
    pd.testing.assert_frame_equal(actual.sort_values("id", ignore_index=True), expected, check_dtype=False)

    version = flows.train(delta_path, store=store, **SETTINGS)
    assert (sorted(version.cross_frame["id"]), version.manifest["delta_version"]) == (list(range(900)), 2)
    assert "Prepared 900 rows" in run(f"prepare {delta_path} --plan sales --store {store} --out out.csv")

    write_deltalake(delta_path, make_mixed_table(100, seed=2).assign(id=range(900, 1000)), mode="append")
    version = flows.train(delta_path, store=store, options=cf.RunOptions(partition_rows=400), **SETTINGS)
    assert (version.entry.rows, version.manifest["delta_version"], len(version.files("rows"))) == (1000, 3, 3)
    DeltaTable(delta_path).optimize.compact()
    assert not flows.train(delta_path, store=store, options=cf.RunOptions(partition_rows=400), **SETTINGS).is_new


@pytest.mark.parametrize("relative_path", ["**/*.parquet", "colour=red", ".."])
def test_files_of_delta_table_are_refused(relative_path, delta_path, store):
    with pytest.raises(cf.CrossframeError, match=f"Delta format.* Give '{delta_path}' itself"):
        flows.train(delta_path / relative_path, name="sales", store=store, **SETTINGS)


def test_delta_table_without_extra_is_refused(delta_path, store, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(cf.CrossframeError, match=r"is a Delta table.* delta extra"):
        flows.train(delta_path, store=store, **SETTINGS)


def test_delta_table_with_missing_file_is_refused(delta_path):
    for path in delta_path.glob("colour=red/*.parquet"):
        path.unlink()
    with pytest.raises(cf.CrossframeError, match="Cannot read the Delta table"):
        cf.read_table(delta_path)


@pytest.mark.parametrize("relative_path", ["", "data", "data/*.parquet"])
@pytest.mark.parametrize(
    ("table_format", "marker"),
    [
        ("Iceberg", "metadata/00001-0a1b2c3d-0000-4000-8000-0123456789ab.metadata.json"),
        ("Iceberg", "metadata/v2.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
def test_iceberg_and_hudi_tables_are_refused(table_format, marker, relative_path, tmp_path, run):
    for path in (tmp_path / "table" / marker, tmp_path / "table/data/part-0.parquet"):
        path.parent.mkdir(parents=True)
        path.touch()
    assert f"in the {table_format} format" in run(f"train table/{relative_path} --outcome y", status=1)
