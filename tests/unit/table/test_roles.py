"""The `roles` setting, and the roles in results, plans and drift reports."""

import hashlib
import json
import logging
import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, make_panel_table

import crossframe as cf


def make_table(n_days=60, seed=0):
    table = make_panel_table(n_days=n_days, seed=seed)
    rng = np.random.default_rng(seed)
    return table.assign(
        x=rng.normal(size=len(table)),
        ref=[f"r{seed}-{row}" for row in table.index],
        batch=20250101,
        country="fr",
        worker=rng.choice(list("abc"), len(table)),
    )


def design(table=None, outcome="y", **settings):
    return cf.design(make_table() if table is None else table, outcome, **settings)


def test_inferred_roles_are_reported_and_saved(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "crossframe"):
        result = design()
    expected = dict.fromkeys(["store", "x", "country", "worker"], "input")
    expected |= {"date": "time", "ref": "id", "batch": "metadata"}
    assert result.roles == expected
    assert "Roles: time 'date'; id 'ref'; metadata 'batch'. Set roles to override." in caplog.messages
    result.plan.save(tmp_path / "plan.json")
    assert cf.load_plan(tmp_path / "plan.json").roles == expected
    result.report(tmp_path / "report.html")
    assert "<b>Roles:</b> time &#39;date&#39;" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("role", ["id", "metadata"])
@pytest.mark.parametrize("column", ["store", "x", "date"])
def test_declared_id_or_metadata_yields_no_feature(column, role):
    table = make_table()
    result = design(table.assign(**{column: table[column].mask(table["y"] > 2)}), roles={column: role})
    assert result.roles[column] == role
    assert column not in result.plan.required
    assert "roles" in result.dropped[column]


def test_unique_free_text_is_input():
    words = np.random.default_rng(0).choice([f"word{letter}" for letter in "abcdefghijklmnopqrst"], (1200, 6))
    assert design(make_table().assign(review=list(map(" ".join, words)))).roles["review"] == "input"


def test_declared_input_disables_inference():
    result = design(roles={"date": "input", "batch": "input"})
    assert (result.roles["date"], result.roles["batch"], result.split.time) == ("input", "input", None)


@pytest.mark.parametrize("settings", [{}, {"split": "time"}, {"exclude": "date"}])
def test_declared_time_equals_time_setting(settings):
    table = make_table().assign(date=lambda t: t["date"].dt.day_of_year)
    result = design(table, roles={"date": "time"}, **settings)
    assert result.roles["date"] == "time"
    pd.testing.assert_frame_equal(result.cross_frame, design(table, time="date", **settings).cross_frame)


@pytest.mark.parametrize(
    "settings",
    [
        {"roles": {"store": "group"}},
        {"roles": {"store": "group"}, "split": "grouped", "split_by": "store"},
        {"split": "grouped", "split_by": "store"},
    ],
)
def test_declared_group_shares_fold(settings):
    table = make_table()
    result = design(table, **settings)
    assert result.roles["store"] == "group"
    assert (pd.Series(result.folds).groupby(table["store"]).nunique() == 1).all()
    assert "store_impact" not in result.plan.columns


def test_encoder_accepts_and_reports_roles():
    table = make_table()
    encoder = cf.CrossFrameEncoder(roles={"worker": "metadata"}).fit(table.drop(columns="y"), table["y"])
    assert pickle.loads(pickle.dumps(encoder)).roles_["worker"] == "metadata"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"roles": {"stor": "id"}}, "Did you mean 'store'"),
        ({"roles": {"store": "key"}}, "'input', 'time', 'group', 'id' or 'metadata'"),
        ({"roles": {"y": "input"}}, "it is the outcome"),
        ({"roles": {"date": "time", "x": "time"}}, "give it to one column"),
        ({"roles": {"store": "group", "worker": "group"}}, "give it to one column"),
        ({"roles": {"store": "time"}}, "no order in time"),
        ({"roles": {"date": "time"}, "outcome": None}, "needs an outcome"),
        ({"roles": {"date": "time"}, "time": False}, "conflicts with time=False"),
        ({"roles": {"date": "input"}, "time": "date"}, "conflicts with time='date'"),
        ({"roles": {"x": "time"}, "split": "time", "split_by": "date"}, "split_by='date'"),
        ({"roles": {"worker": "group"}, "split": "grouped", "split_by": "store"}, "split_by='store'"),
        ({"roles": {"store": "id"}, "split": "grouped", "split_by": "store"}, "split_by='store'"),
        ({"roles": {"store": "group"}, "split": "random"}, "does not keep groups together"),
        ({"roles": {"x": "id"}, "variables": ["x"]}, "cannot be an input in variables"),
        ({"roles": {"x": "metadata"}, "pairs": [("store", "x")]}, "cannot be an input in pairs"),
        ({"roles": {"store": "group"}, "exclude": ["store"]}, "set split='grouped' and split_by"),
        ({"roles": {"x": "input"}, "exclude": ["x"]}, "leaves it out of the inputs"),
    ],
)
def test_invalid_roles_raise(settings, message):
    with pytest.raises(cf.CrossframeError, match=message):
        design(**settings)


def test_drift_reads_roles():
    batch = make_table(seed=1).assign(batch=20260101, worker="d", country="de")
    assert design().plan.drift(batch).drifted == ["country", "worker"]
    plan = design(roles={"worker": "metadata", "country": "metadata", "batch": "input"}).plan
    assert plan.drift(batch).drifted == ["batch"]
    assert plan.drift(batch, cf.DriftLimits(columns={"worker": {"shift": 0.1}})).drifted == ["batch", "worker"]


def test_values_overrule_calendar_name_in_drift():
    table = make_table().rename(columns={"x": "visits_per_day"})
    plan = design(table).plan
    assert plan.drift(table.assign(visits_per_day=table["visits_per_day"] + 1)).drifted == ["visits_per_day"]


@pytest.mark.parametrize("format_version", [1, 2])
def test_released_plan_has_role_for_each_column(format_version):
    plan = cf.load_plan(FIXTURES / f"plan-format-{format_version}.json")
    assert plan.roles.keys() == {input_.column for input_ in plan.inputs}
    assert {plan.roles[name] for name in plan.required if name not in plan.keep} <= {"input", "time"}


def test_roles_are_derived_from_format_2_profiles(tmp_path):
    plan, path = design().plan, tmp_path / "plan.json"
    plan.save(path)
    body = json.dumps({key: value for key, value in json.loads(path.read_bytes())["plan"].items() if key != "roles"})
    digest = hashlib.sha256(body.encode()).hexdigest()
    path.write_text(f'{{"format":"crossframe-plan","version":2,"sha256":"{digest}","plan":{body}}}')
    assert cf.load_plan(path).roles == plan.roles


def test_settings_pickled_without_roles_are_usable():
    settings = cf.Settings(outcome="y")
    del settings.__dict__["roles"]
    assert cf.design(make_table(), settings=pickle.loads(pickle.dumps(settings))).roles["date"] == "time"
