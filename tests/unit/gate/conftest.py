import shutil
from uuid import uuid4

import pandas as pd
import pytest

import crossframe as cf
from crossframe.flows import retrain_flow
from crossframe.registry.state import ReasonCode


@pytest.fixture
def retrain(store, tmp_path):
    def run_retrain(data, name="plan", outcome="y", cause="request", **settings):
        path = data
        if isinstance(data, pd.DataFrame):
            path = tmp_path / f"{uuid4().hex}.parquet"
            data.to_parquet(path, index=False)
        return retrain_flow.run_without_server(
            str(path), name, cf.Settings(outcome=outcome, **settings), str(store), cause=cause
        )

    return run_retrain


@pytest.fixture(scope="module")
def champion_stores():
    return {}


@pytest.fixture
def train_champion(retrain, store, champion_stores, tmp_path_factory):
    """Publish a table as the first version. Each distinct table is trained once, and its store is then copied."""

    def train(table):
        key = (*table.columns, pd.util.hash_pandas_object(table).to_numpy().tobytes())
        if key in champion_stores:
            shutil.copytree(champion_stores[key], store / "plans")
        else:
            assert retrain(table).entry.reason_code is ReasonCode.FIRST_VERSION
            champion_stores[key] = shutil.copytree(store / "plans", tmp_path_factory.mktemp("champion") / "plans")
        return cf.Store(store).get("plan")

    return train
