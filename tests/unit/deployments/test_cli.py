"""Command-line behaviour that needs no Prefect server."""

import subprocess
import sys

import pandas as pd
import pytest
from helpers import make_mixed_table

import crossframe as cf


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train dat.parquet --outcome y", "Did you mean 'data.parquet'"),
        ("train data.parquet --outcome why", "no column 'why'"),
        ("train data.parquet --outcome y --weights size", "'size' has -"),
        ("train data.parquet --outcome y --folds one", "folds cannot be 'one'"),
        ("train data.parquet --outcome y --coders logit", "does not suit"),
        ("train data.parquet --outcome y --split grouped --split-by colour", "3 groups"),
        ("train data.parquet --outcome y --out data.parquet", "would overwrite"),
        ("train data.parquet --outcome y --out out.doc", "which format"),
        ("train data.parquet --config absent.yaml", "Cannot read the config"),
        ("prepare data.parquet --plan absent --out out.csv", "no plan 'absent'"),
        ("plans show absent", "no plan 'absent'"),
        ("notify orders", "No Prefect server"),
    ],
)
def test_invalid_arguments_fail_before_server_starts(command, message, run, data, monkeypatch):
    monkeypatch.setattr(
        "crossframe.tasks.embedded_server.embedded_server.start", lambda *_, **__: pytest.fail("started")
    )
    assert message in run(command, status=1)


def test_prepare_needs_no_server(run, monkeypatch):
    monkeypatch.setattr(
        "crossframe.tasks.embedded_server.embedded_server.start", lambda *_, **__: pytest.fail("started")
    )
    plan, new = cf.design(make_mixed_table(), "y").plan, make_mixed_table(300, seed=1)
    plan.save("plan.json")
    new.assign(size=new["size"] + 9).to_parquet("drifted.parquet")
    new.assign(size="big").to_parquet("bad.parquet")
    command = "prepare {}.parquet --plan plan.json --out out.parquet"
    assert "'size'" in run(command.format("drifted") + " --strict", status=3)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), plan.prepare(pd.read_parquet("drifted.parquet")))
    assert "'big'" in run(command.format("bad"), status=1)


def test_help_does_not_import_pandas_or_prefect():
    code = "import sys\nfrom crossframe.deployments.cli import main\n"
    code += "try: main(['train', '--help'])\nfinally: print({'pandas', 'numpy', 'prefect'} & set(sys.modules))"
    stdout = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=True).stdout
    assert stdout.endswith("set()\n")
    assert all(f"--{name.replace('_', '-')}" in stdout for name in cf.Settings.model_fields)
