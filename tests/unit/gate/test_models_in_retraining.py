"""A version's model in the gate, the predict flow, the live metrics and the endpoint, with no server."""

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from helpers import assert_held, assert_promoted, make_order_table, write_partitions
from sklearn.dummy import DummyRegressor

import crossframe as cf
from crossframe import flows
from crossframe.deployments.endpoint import create_app
from crossframe.deployments.live_model import LiveModel
from crossframe.registry.state import ReasonCode
from crossframe.registry.status import render_status_page
from crossframe.registry.writable import WritableStore

TABLE = make_order_table(4).rename_axis("id").reset_index()
OLD, NEW = TABLE[:1200], TABLE[1200:]
SETTINGS = {"model": "linear", "key": "id", "exclude": "id"}


def test_gate_compares_real_predictions(retrain, store):
    champion = retrain(OLD, **SETTINGS | {"model": "auto"})
    assert retrain(TABLE, **SETTINGS | {"model": DummyRegressor}).entry.reason_code is ReasonCode.WORSE
    errors = NEW["y"] - champion.predict(NEW)["prediction"]
    skill = 1 - (errors**2).sum() / ((NEW["y"] - OLD["y"].mean()) ** 2).sum()
    assert cf.Store(store).get("plan").entry.forward_skill == pytest.approx(skill)
    assert_held(retrain(TABLE, **SETTINGS | {"model": None}), ReasonCode.NOT_COMPARABLE, "It has no model")
    assert_promoted(retrain(TABLE, **SETTINGS))
    assert cf.Store(store).roll_back("plan").predict(NEW).equals(champion.predict(NEW))


def test_version_equals_design_and_detects_damage(retrain, store):
    version = retrain(OLD, model="auto", exclude="id")
    expected = cf.design(OLD, "y", model="auto", exclude="id").predict(NEW)
    pd.testing.assert_frame_equal(version.predict(NEW), expected)
    (store / "plans/plan" / version.entry.folder / "model/1.lightgbm.txt").write_text("tree")
    assert not cf.Store(store).get("plan").is_whole()
    with pytest.raises(cf.CrossframeError, match="plan@1 is missing or damaged"):
        cf.Store(store).get("plan").predict(NEW)


def test_partitions_state_their_sample(retrain, tmp_path, monkeypatch):
    monkeypatch.setattr("crossframe.pipeline.partitions.MAX_SAMPLE_ROWS", 900)
    for name, rows in (("old", OLD), ("new", TABLE)):
        version = retrain(write_partitions(tmp_path / name, rows.assign(code=1)), **SETTINGS)
    assert_promoted(version, "on 400 new rows")
    assert "of the 1,600 rows" in repr(version.model)


@pytest.mark.parametrize("sign", [1, -1])
def test_logged_predictions_are_measured_when_labels_arrive(sign, retrain, store, tmp_path):
    version = retrain(OLD, **SETTINGS)
    TABLE[1000:].drop(columns="y").astype({"id": str}).to_csv(tmp_path / "batch.csv", index=False)
    for _ in range(2):
        predicted = flows.predict(tmp_path / "batch.csv", "plan", tmp_path / "out.parquet", store=store)
    output, expected = pd.read_parquet(predicted.path)[200:], version.predict(NEW)["prediction"]
    assert (output["id"].tolist(), {*output["model_version"]}) == (NEW["id"].tolist(), {"plan@1"})
    assert output["prediction"].to_numpy() == pytest.approx(expected)

    labelled = TABLE.assign(y=TABLE["y"].mask(TABLE.index >= 1200, sign * TABLE["y"]))
    for _ in range(2):
        retrain(labelled, **SETTINGS)
    live = cf.Store(store).get("plan@1").entry.live
    assert (live.rows, live.has_fallen) == (400, sign < 0)
    assert live.metrics["mae"] == pytest.approx(np.abs(sign * NEW["y"] - expected).mean())
    assert "on 400 rows; skill" in render_status_page(cf.Store(store), "plan", None, None)
    events = WritableStore(store).read_state("plan").unsent
    assert [event.payload["version"] for event in events if event.verdict == "degraded"] == [1] * (sign < 0)


def test_predict_needs_model_and_key_and_reports_drift(retrain, store, tmp_path):
    retrain(OLD, "bare", exclude="id"), retrain(OLD, **SETTINGS)
    out = tmp_path / "out.csv"
    with pytest.raises(cf.CrossframeError, match="bare@1 has no model"):
        flows.predict(NEW, "bare", out, store=store)
    with pytest.raises(cf.CrossframeError, match="no column 'id'"):
        flows.predict(NEW.drop(columns="id"), "plan", out, store=store)
    assert flows.predict(NEW.assign(price=100 * NEW["price"]), "plan", out, store=store).drift.drifted == ["price"]


class TestEndpoint:
    records = NEW[:3].drop(columns="y").astype({"date": str}).to_dict("records")

    @pytest.fixture
    def live_model(self, retrain, store):
        retrain(OLD, **SETTINGS)
        return LiveModel(cf.Store(store), "plan")

    @pytest.fixture
    def client(self, live_model):
        return TestClient(create_app(live_model, max_bytes=2000, max_records=3))

    def test_responses_follow_promotion_and_rollback(self, client, live_model, retrain, store):
        def assert_serves(reference):
            live_model.refresh()
            expected = cf.Store(store).get(reference).predict(NEW[:3])["prediction"].tolist()
            single, batch = (client.post("/predict", json=body).json() for body in (self.records[0], self.records))
            assert single == {"version": reference, "prediction": pytest.approx(expected[0])}
            assert [row["prediction"] for row in batch["predictions"]] == pytest.approx(expected)

        retrain(TABLE, **SETTINGS)
        assert_serves("plan@2")
        cf.Store(store).roll_back("plan")
        assert_serves("plan@1")
        assert client.get("/health").json() == {"version": "plan@1", "status": "ok"}
        cf.Store(store).promote(retrain(TABLE, exclude="id"), "no model")
        assert_serves("plan@1")
        assert client.get("/health").json()["status"] == "stale"

    def test_invalid_requests_name_field_and_version(self, client):
        record = self.records[0]
        for body, status, location in [
            (record | {"price": "cheap"}, 422, ["price"]),
            (record | {"store": {"name": "s1"}}, 422, ["store"]),
            ([record, {name: record[name] for name in record if name != "score"}], 422, [1, "score"]),
            ([5], 422, [0]),
            ([record] * 4, 413, []),
            (record | {"store": "s" * 2000}, 413, []),
        ]:
            response = client.post("/predict", json=body)
            assert (response.status_code, response.headers["crossframe-version"]) == (status, "plan@1")
            assert [fault["loc"] for fault in response.json()["detail"]] == [["body", *location]]
        assert client.post("/predict", content=b"{").status_code == 422
        schema = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
        assert "price" in schema["content"]["application/json"]["schema"]["oneOf"][0]["required"]
