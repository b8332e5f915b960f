"""`save DIRECTORY` trains in the full environment. `serve DIRECTORY` checks the values in the minimal one."""

import shutil
import sqlite3
import sys
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

import crossframe as cf

ROOT = Path(__file__).parent.parent


def save_plan(directory):
    result = cf.design(cf.read_table(ROOT / "examples/orders.csv"), "spend", model="linear")
    result.model.save(directory / "model")
    plan = result.plan
    plan.save(directory / "plan.json")
    new = cf.read_table(ROOT / "examples/new_orders.csv", plan=plan)
    new.to_parquet(directory / "new.parquet")
    plan.prepare(new).to_parquet(directory / "expected.parquet")
    result.predict(new).to_parquet(directory / "predictions.parquet")


def check_serving(directory):
    assert [name for name in ("prefect", "pandera", "sklearn", "statsmodels", "matplotlib") if find_spec(name)] == []
    plan = cf.load_plan(directory / "plan.json")
    new, expected = (pd.read_parquet(directory / f"{name}.parquet") for name in ("new", "expected"))
    new.to_sql("new", database := sqlite3.connect(":memory:"), index=False)
    records = pd.DataFrame(map(plan.prepare_record, new.to_dict("records")))
    for actual in (plan.prepare(new), records, pd.read_sql(plan.to_sql("new", "sqlite"), database)):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)
    predictions = cf.load_model(directory / "model").predict(new)
    pd.testing.assert_frame_equal(predictions, pd.read_parquet(directory / "predictions.parquet"), rtol=1e-9)
    assert plan.drift(new).rows == len(new)
    store = cf.Store(shutil.copytree(next((ROOT / "tests/fixtures").glob("**/plans")).parent, directory / "store"))
    assert store.get(store.names()[0]).plan.columns
    print("Frames, records, SQL, drift, a linear model and a store all work.")


if __name__ == "__main__":
    {"save": save_plan, "serve": check_serving}[sys.argv[1]](Path(sys.argv[2]))
