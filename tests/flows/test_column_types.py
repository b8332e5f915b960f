"""Kept columns leave with the types that they came with, and PostgreSQL's types are read without loss."""

from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pyarrow.parquet
import pytest
from databases import create_postgres_schema
from helpers import make_mixed_table

import crossframe as cf
from crossframe import flows

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.filterwarnings("ignore::crossframe.CrossframeWarning")]


def assert_one_schema(directory, expected_ids):
    schemas = [pa.parquet.read_schema(path) for path in sorted(directory.glob("*.parquet"))]
    assert len(schemas) > 1
    assert all(schema.equals(schemas[0]) for schema in schemas)
    assert pl.read_parquet(f"{directory}/*.parquet")["id"].to_list() == expected_ids
    assert duckdb.sql(f"SELECT count(id) FROM '{directory}/*.parquet'").fetchall()[0][0] == len(
        set(expected_ids) - {None}
    )
    assert len(pd.read_parquet(directory)) == len(expected_ids)
    return schemas[0].field("id").type


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_partitions_share_the_kept_type(suffix, store, tmp_path):
    (source := tmp_path / "parts").mkdir()
    ids = [*range(399), None] if suffix == "parquet" else [*map(str, range(399)), "A399"]
    id_type = pa.int32() if suffix == "parquet" else pa.string()
    table = pa.Table.from_pandas(make_mixed_table(400)).append_column("id", pa.array(ids, id_type))
    for index in range(2):
        part, path = table.slice(200 * index, 200), source / f"{index}.{suffix}"
        pa.parquet.write_table(part, path) if suffix == "parquet" else part.to_pandas().to_csv(path, index=False)
    version = flows.train(
        source, "y", name="parts", store=store, keep=["id"], options=cf.RunOptions(partition_rows=200)
    )
    assert len(pd.read_parquet(version.cross_frame_path)) == 400
    flows.prepare(source, "parts", tmp_path / "out", store=store)
    output_type = assert_one_schema(tmp_path / "out", ids)
    assert output_type == id_type or (suffix == "csv" and output_type == pa.large_string())


@pytest.fixture
def postgres():
    with create_postgres_schema() as url, psycopg.connect(url, autocommit=True) as connection:
        yield url, connection


def create_table(connection, **expressions):
    columns = "".join(f", {expression} AS {name}" for name, expression in expressions.items())
    connection.execute(f"CREATE TABLE sales AS SELECT mod(i, 4) + sin(i) AS y{columns} FROM generate_series(1, 400) i")


def test_kept_columns_keep_their_database_types(postgres, store):
    url, connection = postgres
    connection.execute("CREATE TYPE mood AS ENUM ('good', 'bad')")
    keys = {"id": "md5(i::text)::uuid", "account": "(1e18 + i)::numeric(38, 9)", "price": "(i / 100.0)::numeric(9, 2)"}
    keys |= {"gap": "i * interval '90 minutes'", "code": "i::text", "cost": "i::money"}
    keys |= {"mood": "'good'::mood", "small": "nullif(i, 7)::int2", "payload": "jsonb_build_object('i', i)"}
    create_table(connection, shop="'s' || mod(i, 4)", **keys)
    source = cf.Database(url, table="sales")
    flows.train(source, "y", name="sales", store=store, keep=list(keys))
    for _ in range(2):  # The second run replaces the rows of the first.
        flows.prepare(source, "sales", cf.Database(url, table="prepared"), store=store)
        assert connection.execute(f"SELECT count(*) FROM sales JOIN prepared USING ({', '.join(keys)})").fetchone() == (
            399,
        )
    types = ", ".join(f"pg_typeof({name})::text" for name in keys)
    assert connection.execute(f"SELECT DISTINCT {types} FROM prepared").fetchall() == [
        ("uuid", "numeric", "numeric", "interval", "text", "money", "mood", "smallint", "jsonb")
    ]


@pytest.mark.parametrize(
    "expression",
    [
        "ARRAY[md5(mod(i, 4)::text)::uuid]",
        "ARRAY[mod(i, 4) + 0.5, 9]::numeric[]",
        "(12345678901234560 + mod(i, 4))::numeric(38, 9)",
        "jsonb_build_array('t' || mod(i, 4), 'all')",
        "decode(md5(mod(i, 4)::text), 'hex')",
        "convert_to('shop' || mod(i, 4), 'UTF8')",
    ],
)
def test_types_give_distinct_levels_in_frames_and_sql(expression, postgres):
    url, connection = postgres
    create_table(connection, x=expression)
    table = cf.read_table(cf.Database(url, table="sales"))
    plan = cf.design(table, "y").plan
    prepared = plan.prepare(table)
    assert len(prepared.drop_duplicates()) == 4
    in_sql = pd.DataFrame(connection.execute(plan.to_sql("sales", "postgres")).fetchall(), columns=prepared.columns)
    pd.testing.assert_frame_equal(in_sql.astype(float), prepared)
    cursor = connection.execute("SELECT x FROM sales LIMIT 4")
    records = [plan.prepare_record({"x": value}) for (value,) in cursor]
    pd.testing.assert_frame_equal(pd.DataFrame(records), prepared[:4])


def test_long_decimal_ids_in_a_frame_stay_distinct():
    ids = [Decimal(12345678901234560 + index % 4).quantize(Decimal("1e-9")) for index in range(400)]
    result = cf.design(pa.table({"x": pa.array(ids, pa.decimal128(38, 9))}))
    assert len(result.cross_frame.to_pandas().drop_duplicates()) == 4


@pytest.mark.parametrize("expression", ["time '24:00'", "date '0044-03-15 BC'"])
def test_unrepresentable_value_names_its_column(expression, postgres, store):
    url, connection = postgres
    create_table(connection, closing=expression)
    with pytest.raises(cf.CrossframeError, match="'closing'"):
        cf.read_table(cf.Database(url, table="sales"))
    with pytest.raises(cf.CrossframeError, match="'closing'"):
        flows.train(cf.Database(url, table="sales"), "y", name="sales", store=store)


def test_too_wide_output_is_refused_before_reading(postgres, tmp_path):
    url, connection = postgres
    table = pd.DataFrame({f"x{index}": [0.5, 1.5, index + 2.0] * 4 for index in range(1100)})
    cf.design(table, coders=["clean"]).plan.save(tmp_path / "plan.json")
    (tmp_path / "corrupt.parquet").write_bytes(b"not read")
    with pytest.raises(cf.CrossframeError, match=r"8,160.*Write Parquet"):
        flows.prepare(
            tmp_path / "corrupt.parquet",
            tmp_path / "plan.json",
            cf.Database(url, table="wide"),
            store=tmp_path / "store",
        )
    assert connection.execute("SELECT to_regclass('wide')").fetchone() == (None,)


def test_retraining_matches_rows_with_changing_offsets(retrain, tmp_path):
    table = make_mixed_table(1500).assign(sent=pd.date_range("2024-01-01", periods=1500, freq="5h", tz="Europe/Berlin"))
    for row_count in (300, 1500):  # The first rows are all in winter time.
        table[:row_count].to_csv(tmp_path / "t.csv", index=False)
        version = retrain(tmp_path / "t.csv", time=False)
    assert version.number == 2
    assert "on 1,200 new rows" in version.entry.reason
