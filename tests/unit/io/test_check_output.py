import pytest

import crossframe as cf
from crossframe.deployments.config import load_config
from crossframe.io.overwrites import check_output

DATABASE = "postgresql://reader:${PASSWORD}@warehouse/shop"


@pytest.mark.parametrize(
    ("source", "refused_output", "allowed_output"),
    [
        ("/data/*.csv", "/data/out.csv", "/data/out.parquet"),
        ("/data/*/*.parquet", "/data/prepared", "/data/prepared.parquet"),
        ("${SOURCE_FILE}", "/data/train.csv", "/data/out.csv"),
        ("memory://${BUCKET}/train.csv", "memory://lake-01/train.csv", "memory://other/train.csv"),
        ("/data/parts", "/data/parts/out.csv", "/data/parts-out.csv"),
        ("/data/out/train.csv", "/data/out", "/data/out/prepared.csv"),
        ("local://data/train.csv", "LOCAL://data/train.csv", "local://data/out.csv"),
        ("sftp://me:${OLD}@host/train.csv", "sftp://me:${NEW}@host/train.csv", "sftp://me:${NEW}@other/train.csv"),
        ("sqlite:////data/shop.db#sales", "/data/shop.db", "sqlite:////data/shop.db#prepared"),
        (f"{DATABASE}#sales", "postgres://writer@warehouse/shop#public.sales", "postgres://warehouse/other#sales"),
        (f"{DATABASE}#raw.sales", f"{DATABASE}#raw.sales", f"{DATABASE}#prepared.sales"),
        (f"{DATABASE}#SELECT total FROM a JOIN b USING (id)", f"{DATABASE}#b", f"{DATABASE}#total"),
    ],
)
def test_check_output_detects_overlap(source, refused_output, allowed_output, monkeypatch):
    monkeypatch.setenv("SOURCE_FILE", "/data/train.csv")
    monkeypatch.setenv("BUCKET", "lake-01")
    check_output(allowed_output, [source])
    with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
        check_output(refused_output, [source])


def test_check_output_follows_links_in_source_directory(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "january.csv").touch()
    (tmp_path / "parts/1.csv").symlink_to(tmp_path / "january.csv")
    with pytest.raises(cf.CrossframeError, match="would overwrite or join"):
        check_output(str(tmp_path / "january.csv"), [str(tmp_path / "parts")])


def test_config_with_source_as_output_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("datasets: {a: {data: a.csv, out: ./b.csv}, b: {data: b.csv}}")
    with pytest.raises(cf.CrossframeError, match=r"b\.csv' would overwrite"):
        load_config(tmp_path / "config.yaml")
