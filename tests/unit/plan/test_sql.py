"""Large queries: wide plans, many levels and external lookup tables."""

from functools import cache

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from databases import DIALECTS, POSTGRES, run_plan_in_database
from helpers import make_mixed_table, make_noise_table

import crossframe as cf

pytestmark = pytest.mark.filterwarnings("ignore::crossframe.CrossframeWarning")


@cache
def make_wide_plan(shape):
    columns = {"numbers": 340, "classes": 20}[shape]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1020, columns))).add_prefix("x")
    y = table.sum(axis=1) if shape == "numbers" else pd.qcut(table.sum(axis=1), 31, labels=False)
    return cf.design(table.assign(y=y)[:1000], "y", kind="numeric" if shape == "numbers" else "multiclass").plan, table[
        1000:
    ]


@pytest.mark.parametrize("dialect", ["sqlite", POSTGRES])
@pytest.mark.parametrize("shape", ["numbers", "classes"])
def test_wide_plan_stays_within_database_limits(shape, dialect, tmp_path):
    plan, new_rows = make_wide_plan(shape)
    assert np.allclose(
        run_plan_in_database(dialect, plan, pa.table(new_rows.to_dict("list")), tmp_path), plan.prepare(new_rows)
    )


@pytest.mark.parametrize(("dialect", "limit"), [("sqlite", "SQLite is past the limit of 2,000"), ("postgres", "1,664")])
def test_too_many_columns_raises(dialect, limit):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2001))).add_prefix("x")
    plan = cf.design(table, coders=["clean"]).plan
    with pytest.raises(cf.CrossframeError, match=limit):
        plan.to_sql("new", dialect)


@cache
def make_high_cardinality_plan():
    table = make_noise_table(100_000, 2).assign(x=[f"v{row // 2}" for row in range(100_000)], note="kept")
    return cf.design(table, "y", coders=["impact"], keep=["note"]).plan, table[::997].reset_index(drop=True)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_external_lookups_keep_query_short(dialect, tmp_path):
    plan, new_rows = make_high_cardinality_plan()
    for external_lookups in {True, dialect in ("duckdb", "spark")}:  # These two are slow to parse so long a query.
        actual = run_plan_in_database(dialect, plan, pa.table(new_rows.to_dict("list")), tmp_path, external_lookups)
        pd.testing.assert_frame_equal(actual, plan.prepare(new_rows))
    assert len(plan.to_sql("new", dialect, lookups=tmp_path / "lookups.parquet")) < 3000


def test_query_fails_on_lookups_of_another_plan(tmp_path):
    plan, other_plan = (cf.design(make_mixed_table(seed=seed), "y", variables="shop").plan for seed in (0, 1))
    file, database = tmp_path / "lookups.parquet", duckdb.connect().register("new", make_mixed_table(5))
    query = plan.to_sql("new", lookups=file, lookups_name="loaded")
    assert str(file) not in query
    database.execute(f"CREATE VIEW loaded AS FROM '{file}'")
    assert np.allclose(database.sql(query).df(), plan.prepare(make_mixed_table(5)))
    other_plan.to_sql("new", lookups=file)
    with pytest.raises(duckdb.Error):
        database.sql(query).df()


def test_sqlite_raises_on_unparseable_text(tmp_path):
    plan = cf.design(make_mixed_table(), "y", variables=["size", "sold"]).plan
    for size, sold, expected_message in [("$5", "2024-01-01", "number: .5"), (5, "25/03/2024", "date: 25/03/2024")]:
        with pytest.raises(Exception, match=expected_message):
            run_plan_in_database("sqlite", plan, pa.table({"size": [size], "sold": [sold]}), tmp_path)
