import json

import pytest
import yaml
from helpers import ROOT

import crossframe as cf
from crossframe.deployments.config import Config, load_config
from crossframe.deployments.definition import render_prefect_yaml
from crossframe.io.paths import to_absolute


def test_shipped_prefect_yaml_matches_example_config():
    file = ROOT / "examples/crossframe.yaml"
    config = load_config(str(file))
    written = json.dumps(yaml.safe_load(render_prefect_yaml(config, "crossframe", file)))
    expected = json.loads(written.replace(str(ROOT.resolve() / "examples"), "{{ $CROSSFRAME_HOME }}"))
    assert yaml.safe_load((ROOT / "deployments/prefect.yaml").read_text()) == expected


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"data": "a", "schedule": "daily"}, "not a schedule"),
        ({"data": "a", "settings": {"outcom": "y"}}, "Did you mean 'outcome'"),
        ({"data": "a", "settings": {"coders": ["impct"]}}, "Did you mean 'impact'"),
        ({"data": to_absolute("https://me:hunter22@example.invalid/a.csv")}, "holds credentials"),
        ({}, "'data' is needed"),
    ],
)
def test_invalid_config_raises(dataset, message):
    with pytest.raises(cf.CrossframeError, match=message):
        render_prefect_yaml(Config(datasets={"a": dataset}), "pool", ROOT / "config.yaml")
