"""PostgreSQL and SQLite as sources and outputs."""

import sqlite3
import uuid
from contextlib import closing

import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
from adbc_driver_postgresql import dbapi as postgres
from adbc_driver_sqlite import dbapi as sqlite
from databases import create_postgres_schema
from helpers import assert_no_leaked_secrets, make_mixed_table

import crossframe as cf
from crossframe import flows
from crossframe.deployments.config import load_config
from crossframe.io.databases import write_to_table

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.filterwarnings("ignore::crossframe.CrossframeWarning")]
QUERY = "SELECT * FROM sales WHERE colour <> 'none'"


class Warehouse:
    def __init__(self, url):
        self.url, self.file = url, url.removeprefix("sqlite:///") if url.startswith("sqlite") else None

    def add(self, frame, table="sales"):
        with (sqlite if self.file else postgres).connect(self.file or self.url) as connection:
            with connection.cursor() as cursor:
                cursor.adbc_ingest(table, pa.Table.from_pandas(frame, preserve_index=False), "create_append")
            connection.commit()

    def run(self, sql):
        with closing(sqlite3.connect(self.file) if self.file else psycopg.connect(self.url)) as connection:
            cursor = connection.execute(sql)
            rows = cursor.description and pd.DataFrame(cursor.fetchall(), columns=[c[0] for c in cursor.description])
            connection.commit()
            return rows


@pytest.fixture(params=["postgres", "sqlite"])
def warehouse(request, tmp_path):
    if request.param == "sqlite":
        yield Warehouse(f"sqlite:///{tmp_path}/shop.db")
        return
    with create_postgres_schema() as url:
        yield Warehouse(url)


@pytest.fixture
def postgres_warehouse():
    with create_postgres_schema() as url:
        yield Warehouse(url)


@pytest.mark.parametrize("partition_rows", [None, 250])
def test_query_trains_same_plan_as_parquet(partition_rows, warehouse, store, tmp_path):
    warehouse.add(make_mixed_table())
    make_mixed_table().to_parquet(tmp_path / "sales.parquet", row_group_size=250)
    options, new = cf.RunOptions(partition_rows=partition_rows), make_mixed_table(50, seed=3)
    sources = {"file": tmp_path / "sales.parquet", "query": cf.Database(warehouse.url, query=QUERY)}
    expected, actual = (
        flows.train(data, "y", name=name, store=store, options=options) for name, data in sources.items()
    )
    pd.testing.assert_frame_equal(actual.plan.prepare(new), expected.plan.prepare(new))
    pd.testing.assert_frame_equal(actual.cross_frame, expected.cross_frame)


def test_reordered_rows_create_no_version(warehouse, store, retrain):
    warehouse.add(make_mixed_table(1500))
    retrain(cf.Database(warehouse.url, query=QUERY), name="sales")
    retrain(cf.Database(warehouse.url, query=f"{QUERY} ORDER BY y DESC"), name="sales")
    assert len(cf.Store(store).versions("sales")) == 1
    warehouse.add(make_mixed_table(1500, seed=1))
    retrain(cf.Database(warehouse.url, query=QUERY), name="sales")
    assert (cf.Store(store).get("sales").number, cf.Store(store).get("sales").entry.rows) == (2, 3000)


def test_cli_prepares_into_table(warehouse, run):
    warehouse.add(make_mixed_table().assign(id=range(600)))
    warehouse.add(new := make_mixed_table(40, seed=1).assign(id=range(40)), "later")
    run(f"train {warehouse.url} --table sales --outcome y --keep id --store store")
    for _ in range(2):
        run(f"prepare {warehouse.url} --table later --plan sales --out {warehouse.url}#prepared --store store")
        actual = warehouse.run("SELECT * FROM prepared ORDER BY id")
        pd.testing.assert_frame_equal(actual, cf.Store("store").get("sales").plan.prepare(new))
    warehouse.add(new, "foreign_table")
    for table, message in [("sales", "would overwrite"), ("foreign_table", "exists and is not an earlier output")]:
        command = f"prepare {warehouse.url}#later --plan sales --out {warehouse.url}#{table} --store store"
        assert message in run(command, status=1)
    assert "absent" in run(f"train {warehouse.url} --table absent --outcome y --store store", status=1)


def test_failed_write_keeps_previous_table(warehouse):
    def iterate_parts(start, should_fail):
        yield pa.table({"n": np.arange(start, start + 1000)})
        if should_fail and warehouse.file:
            raise KeyboardInterrupt
        if should_fail:
            writer = "state = 'idle in transaction' AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')"
            assert (
                len(warehouse.run(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {writer}")) == 1
            )
        yield pa.table({"n": [start]})

    out, failure = cf.Database(warehouse.url, table="out"), KeyboardInterrupt if warehouse.file else cf.CrossframeError
    with pytest.raises(failure):
        write_to_table(iterate_parts(0, should_fail=True), out, {})
    with pytest.raises(Exception, match=r"no such table|does not exist"):
        warehouse.run("SELECT * FROM out")
    write_to_table(iterate_parts(0, should_fail=False), out, {})
    with pytest.raises(failure):
        write_to_table(iterate_parts(5000, should_fail=True), out, {})
    assert warehouse.run("SELECT count(*), max(n) FROM out").values.tolist() == [[1001, 999]]


def test_connection_lost_during_read_raises(postgres_warehouse):
    terminate = "CASE WHEN n = 400000 THEN pg_terminate_backend(pg_backend_pid()) END"
    query = f"SELECT n % 7 AS x, n % 5 AS y, {terminate} AS z FROM generate_series(1, 900000) AS n"
    with pytest.raises(cf.CrossframeError, match="Cannot read"):
        cf.read_table(cf.Database(postgres_warehouse.url, query=query))


def test_postgres_types_are_converted(postgres_warehouse):
    columns = {
        "12.50::numeric": 12.5,
        "12345678901234567890::numeric": "12345678901234567890",
        "'3.5'::money": 3.5,
        "interval '1 day 2 hours'": 93_600,
        "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
        "'10.0.0.1'::inet": "10.0.0.1/32",
        "'2024-03-01 12:00+01'::timestamptz": pd.Timestamp("2024-03-01 11:00Z"),
        "true": True,
    }
    query = "SELECT " + ", ".join(f"{column} AS c{index}" for index, column in enumerate(columns))
    assert cf.read_table(cf.Database(postgres_warehouse.url, query=query)).iloc[0].tolist() == list(columns.values())


def test_sqlite_column_type_uses_all_rows(tmp_path):
    database = Warehouse(f"sqlite:///{tmp_path}/late.db")
    count = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000)"
    late_columns = "CASE WHEN i = 3000 THEN 'x' END AS a, CASE WHEN i = 3000 THEN 0.5 ELSE i END AS b"
    database.run(f"CREATE TABLE t AS {count} SELECT {late_columns} FROM n")
    assert cf.read_table(cf.Database(database.url, table="t")).iloc[-1].tolist() == ["x", 0.5]


@pytest.mark.parametrize("password", ["hunter2%40pass", "${DB_PASSWORD}"])
def test_password_is_not_stored_or_shown(password, postgres_warehouse, server, tmp_path, monkeypatch, run):
    monkeypatch.setenv("DB_PASSWORD", "hunter2@pass")
    postgres_warehouse.add(make_mixed_table())
    url = postgres_warehouse.url.replace("://", f"://postgres:{password}@")
    assert_no_leaked_secrets(server, tmp_path, run(f"train {url} --table sales --outcome y --store store"))
    assert_no_leaked_secrets(server, tmp_path, run(f"prepare {url}#sales --plan sales --out {url}#out --store store"))
    assert_no_leaked_secrets(server, tmp_path, run(f"train {url} --table absent --outcome y --store store", status=1))


def test_config_accepts_database_mapping(tmp_path):
    dataset = "{data: {url: 'sqlite:///shop.db', query: SELECT * FROM sales}, settings: {outcome: y}}"
    (tmp_path / "config.yaml").write_text(f"datasets: {{sales: {dataset}}}")
    config = load_config(tmp_path / "config.yaml")
    assert config.datasets["sales"].data == f"sqlite:///{tmp_path}/shop.db#SELECT * FROM sales"


@pytest.fixture
def reader_role(postgres_warehouse):
    role = f"reader_{uuid.uuid4().hex}"
    postgres_warehouse.run(f"CREATE ROLE {role}")
    yield role
    postgres_warehouse.run(f"DROP OWNED BY {role}; DROP ROLE {role}")


def write_columns(warehouse, **columns):
    write_to_table([pa.table(columns)], cf.Database(warehouse.url, table="out"), {})


@pytest.mark.parametrize("key_type", ["smallint", "integer", "bigint"])
def test_null_in_kept_key_keeps_type_and_table(key_type, postgres_warehouse, store):
    postgres_warehouse.add(make_mixed_table().assign(id=range(600)))
    postgres_warehouse.run(
        f"ALTER TABLE sales ALTER id TYPE {key_type}; CREATE TABLE batch AS SELECT * FROM sales LIMIT 9"
    )
    sales, batch, out = (cf.Database(postgres_warehouse.url, table=table) for table in ("sales", "batch", "out"))
    flows.train(sales, "y", keep="id", coders="impact", store=store)
    flows.prepare(batch, "sales", out, store=store)
    postgres_warehouse.run("CREATE VIEW downstream AS SELECT * FROM out")  # A table with a view cannot be recreated.
    for null_count in (1, 9):
        postgres_warehouse.run(f"UPDATE batch SET id = NULL WHERE id < {null_count}")
        flows.prepare(batch, "sales", out, store=store)
        actual = postgres_warehouse.run(
            "SELECT pg_typeof(id)::text, count(*) FROM downstream WHERE id IS NULL GROUP BY 1"
        )
        assert actual.values.tolist() == [[key_type, null_count]]


def test_changed_columns_keep_grants_and_constraints(postgres_warehouse, reader_role):
    def describe_table():
        return postgres_warehouse.run(
            "SELECT relacl::text, attacl::text, attnotnull, relowner, reloptions, relreplident, "
            "col_description(oid, attnum), "
            "(SELECT array_agg(conname::text ORDER BY conname) FROM pg_constraint WHERE conrelid = attrelid) "
            "FROM pg_class JOIN pg_attribute ON attrelid = oid WHERE oid = 'out'::regclass AND attname = 'id'"
        ).values.tolist()

    write_columns(postgres_warehouse, a=[0.5], id=[1])
    postgres_warehouse.run(
        f"GRANT SELECT ON out TO {reader_role} WITH GRANT OPTION; GRANT UPDATE (id) ON out TO {reader_role}; "
        "GRANT REFERENCES ON out TO PUBLIC; ALTER TABLE out ADD PRIMARY KEY (id), ADD CHECK (id > 0); "
        "ALTER TABLE out REPLICA IDENTITY FULL, SET (fillfactor = 50); COMMENT ON COLUMN out.id IS 'The key'; "
        f"ALTER DEFAULT PRIVILEGES IN SCHEMA {postgres_warehouse.run('SELECT current_schema()').iloc[0, 0]} "
        f"GRANT DELETE ON TABLES TO {reader_role}"
    )
    expected = describe_table()
    write_columns(postgres_warehouse, b=[1.5], id=[2])
    assert describe_table() == expected
    assert postgres_warehouse.run("SELECT * FROM out").to_dict("list") == {"b": [1.5], "id": [2]}


def test_changed_columns_keep_indexes_or_are_refused(warehouse):
    write_columns(warehouse, a=[0.5], id=[1])
    warehouse.run("CREATE UNIQUE INDEX by_id ON out (id)")
    write_columns(warehouse, b=[1.5], id=[2])
    with pytest.raises(Exception, match=r"(?i)unique"):
        warehouse.run("INSERT INTO out VALUES (0, 2)")
    with pytest.raises(cf.CrossframeError, match=r"by_id.* Nothing was written"):
        write_columns(warehouse, b=[2.5])
    assert warehouse.run("SELECT * FROM out").to_dict("list") == {"b": [1.5], "id": [2]}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("CREATE VIEW downstream AS SELECT id FROM out", "view downstream"),
        ("CREATE POLICY own_rows ON out USING (id > 0)", "policy own_rows"),
        ("ALTER TABLE out ENABLE ROW LEVEL SECURITY", "row-level security"),
    ],
)
def test_changed_columns_with_unrestorable_dependent_are_refused(statement, message, postgres_warehouse):
    write_columns(postgres_warehouse, a=[0.5], id=[1])
    postgres_warehouse.run(statement)
    with pytest.raises(cf.CrossframeError, match=message):
        write_columns(postgres_warehouse, b=[1.5], id=[2])
    assert postgres_warehouse.run("SELECT * FROM out").to_dict("list") == {"a": [0.5], "id": [1]}
