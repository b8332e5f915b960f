"""The command line, as a user runs it."""

import pandas as pd
import pytest
from helpers import make_mixed_table, make_noise_table

import crossframe as cf

pytestmark = pytest.mark.usefixtures("server")


def test_cli_trains_prepares_and_manages_plans(run, data, tmp_path, server):
    (tmp_path / "my_coders.py").write_text("def top(name, x, y, weights):\n    return y.groupby(x).transform('max')\n")
    (tmp_path / "settings.yaml").write_text("outcome: y\nfolds: 3\ncustom_coders: {top: 'my_coders:top'}\n")
    run(
        "train data.parquet --config settings.yaml --folds 4 --impute size=0 --pairs shop:colour"
        " --keep y --out cross.csv"
    )
    settings = {
        "folds": 4,
        "impute": {"size": 0},
        "pairs": [("shop", "colour")],
        "custom_coders": {"top": "my_coders:top"},
    }
    pd.testing.assert_frame_equal(
        pd.read_csv("cross.csv"),
        cf.design(make_mixed_table(), "y", keep="y", **settings).cross_frame,
        check_dtype=False,
    )
    run("train data.parquet --outcome y --prune")
    make_mixed_table(400, seed=1).assign(colour="\x1b[31m[bold]").to_csv("new.csv", index=False)
    stdout = run("prepare new.csv --plan data@1 --out prepared.parquet")
    assert "with data@1" in stdout
    assert "\\x1b[31m[bold]" in stdout
    assert "my_coders:top" in run("plans compare data@1 data@2")
    assert "data@1 is now current" in run("plans rollback data")
    assert "rolled back" in run("plans")
    assert "data@2 is now current" in run("plans promote data@2")
    assert "Version data@2" in run("plans show data")
    assert 'FROM "orders"' in run("plans export data --table orders --dialect sqlite")
    run("plans export data@1 --out plan.json")
    run("plans clean")
    assert "with /" in run("prepare new.csv --plan plan.json --out prepared.csv")


def test_cli_reports_leak_as_short_error(run, server):
    make_noise_table(2000, 5).to_csv("noise.csv", index=False)
    assert "leaks the outcome" in run("train noise.csv --outcome y --split leave_one_out", status=1)
