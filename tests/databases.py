"""Real databases for tests, each with a table of new rows."""

import json
import os
import shutil
import sqlite3
import uuid
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from urllib.parse import urlencode

import duckdb
import pandas as pd
import psycopg
import pytest
from adbc_driver_postgresql import dbapi
from psycopg.conninfo import conninfo_to_dict

import crossframe as cf

TABLE_NAME = 'new "rows"'
POSTGRES = pytest.param("postgres", marks=pytest.mark.server)
DIALECTS = ["duckdb", "sqlite", POSTGRES, pytest.param("spark", marks=[pytest.mark.server, pytest.mark.slow])]


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


def get_postgres_parameters():
    """Return the test server's connection parameters, or skip the test."""
    if "CROSSFRAME_TEST_POSTGRES" not in os.environ:
        pytest.skip("no PostgreSQL: set CROSSFRAME_TEST_POSTGRES to a connection string")
    return conninfo_to_dict(os.environ["CROSSFRAME_TEST_POSTGRES"])


@contextmanager
def create_postgres_schema():
    """Yield the URL of a temporary schema."""
    connection_parameters, schema = get_postgres_parameters(), f"test_{uuid.uuid4().hex}"
    with psycopg.connect(**connection_parameters, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {schema}")
        try:
            options = f"-c%20search_path%3D{schema}%20-c%20jit%3Doff%20-c%20timezone%3DAsia/Tokyo"
            yield f"postgresql:///?{urlencode(connection_parameters)}&options={options}"
        finally:
            admin.execute(f"DROP SCHEMA {schema} CASCADE")


@cache
def get_spark_session():
    if not shutil.which("java"):
        pytest.skip("no Java, which Spark needs")
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {"ui.enabled": "false", "ui.showConsoleProgress": "false", "sql.session.timeZone": "Asia/Tokyo"}
    settings |= {"driver.host": "127.0.0.1", "driver.memory": "2g", "sql.timestampType": "TIMESTAMP_NTZ"}
    settings |= {"sql.codegen.wholeStage": "false", "driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}  # Few rows.
    settings |= {"sql.shuffle.partitions": "1", "sql.adaptive.enabled": "false"}
    settings |= {"buffer.pageSize": "1m"}  # Each lookup takes a page, which by default is tens of megabytes.
    builder = pytest.importorskip("pyspark.sql", reason="no Spark: install the spark-test extra").SparkSession.builder
    return (
        builder.master("local[2]").config(map={f"spark.{key}": value for key, value in settings.items()}).getOrCreate()
    )


def run_plan_in_database(dialect, plan, rows, directory, external_lookups=False, view=None):
    """Run the plan's query on the Arrow table `rows`, or on a `view` of it, with inline or external lookups."""

    def build_query(url=None):
        lookups = cf.Database(url, table="lookups") if url else directory / "lookups.parquet"
        return plan.to_sql("input_view" if view else TABLE_NAME, dialect, lookups=lookups if external_lookups else None)

    def fetch_result(connection, sql):
        if view:
            connection.execute(f"CREATE VIEW input_view AS SELECT {view} FROM {quote_identifier(TABLE_NAME)}")
        cursor = connection.execute(sql)
        return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])

    if dialect == "duckdb":
        with duckdb.connect() as connection:
            connection.execute("SET TimeZone = 'Asia/Tokyo'").register(TABLE_NAME, rows)
            return fetch_result(connection, build_query())
    if dialect == "sqlite":
        file = directory / f"{uuid.uuid4().hex}.db"
        with closing(sqlite3.connect(file, isolation_level=None)) as connection:
            connection.execute(
                f"CREATE TABLE {quote_identifier(TABLE_NAME)} ({', '.join(map(quote_identifier, rows.column_names))})"
            )
            insert = f"INSERT INTO {quote_identifier(TABLE_NAME)} VALUES ({', '.join('?' * rows.num_columns)})"
            connection.execute("BEGIN").executemany(
                insert, ([*map(_to_sqlite_value, row.values())] for row in rows.to_pylist())
            )
            connection.commit()
            return fetch_result(connection, build_query(f"sqlite:///{file}"))
    if dialect == "postgres":
        with create_postgres_schema() as url:
            with dbapi.connect(url, autocommit=True) as loader, loader.cursor() as cursor:
                cursor.adbc_ingest(TABLE_NAME, rows)
            with psycopg.connect(url) as connection:
                if "COLLATE case_insensitive" in (view or ""):
                    connection.execute(
                        "CREATE COLLATION case_insensitive "
                        "(provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
                    )
                return fetch_result(connection, build_query(url))
    spark = get_spark_session()  # Spark rows are unordered, so add a row number.
    rows = rows.append_column("row", [range(len(rows))])
    if isinstance(plan, cf.Model):
        plan = replace(plan, plan=replace(plan.plan, keep=(*plan.plan.keep, "row")))
    else:
        plan = replace(plan, keep=(*plan.keep, "row"))
    spark.createDataFrame(rows).createOrReplaceTempView(f"`{TABLE_NAME}`")
    if view:
        spark.sql(f"SELECT {view}, row FROM `{TABLE_NAME}`").createOrReplaceTempView("input_view")
    return spark.sql(build_query()).toArrow().sort_by("row").drop_columns("row").to_pandas()


def _to_sqlite_value(value):
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, timedelta | Decimal):
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    return str(value) if isinstance(value, date | time) else value
