"""The public MAKE_API: what it imports, and what help() shows of it."""

import doctest
import inspect
import pydoc
import runpy
import subprocess
import sys

import pytest
from helpers import FIXTURES, ROOT
from numpydoc.docscrape import NumpyDocString

import crossframe as cf
from crossframe.encoder import _EXCLUDED_SETTINGS


def test_library_does_not_import_prefect():
    code = "import sys, crossframe as cf; cf.design, cf.read_table, cf.Store; sys.exit('prefect' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


MAKE_API = runpy.run_path(str(ROOT / "docs/make_api.py"))
PUBLIC_OBJECTS = dict(MAKE_API["iter_public_objects"]())


def test_serving_imports_no_training_code():
    code = f"""
import pickle, sys, pandas as pd, crossframe as cf
plan = pickle.loads(pickle.dumps(cf.load_plan({str(FIXTURES / "plan-format-1.json")!r})))
record = dict.fromkeys(plan.required)
plan.prepare_record(record), plan.prepare(pd.DataFrame([record])), plan.drift(pd.DataFrame([record])), plan.to_sql("t")
cf.Store({str(FIXTURES / "store-format-1")!r}).get("tiny").plan, cf.read_table
print(*{{name.split(".")[1] for name in sys.modules if name.startswith("crossframe.")}})
"""
    loaded_packages = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "plan" in loaded_packages
    assert not loaded_packages & {"coders", "splits", "stats", "pipeline"}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_name_documents_all_parameters(name):
    api_object = PUBLIC_OBJECTS[name]
    doc = NumpyDocString(inspect.getdoc(api_object) or "")
    assert doc["Summary"][0]
    if inspect.isfunction(api_object) or doc["Parameters"]:
        documented_names = {
            parameter_name.strip("* ") for item in doc["Parameters"] for parameter_name in item.name.split(",")
        }
        assert documented_names == set(inspect.signature(api_object).parameters) - {"self"}


@pytest.mark.parametrize(
    "name", [name for name, api_object in PUBLIC_OBJECTS.items() if ">>>" in (api_object.__doc__ or "")]
)
def test_docstring_examples(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC_OBJECTS[name]), {}, name, None, None)
    assert doctest.DocTestRunner().run(examples).failed == 0


@pytest.mark.parametrize("name", ["cf.design", "cf.Settings", "cf.CrossFrameEncoder", "flows.train", "flows.retrain"])
def test_help_shows_every_setting(name):
    excluded_settings = set(_EXCLUDED_SETTINGS) if name == "cf.CrossFrameEncoder" else set()
    help_text = pydoc.render_doc(PUBLIC_OBJECTS[name])
    for setting in set(cf.Settings.model_fields) - excluded_settings:
        assert setting in inspect.signature(PUBLIC_OBJECTS[name]).parameters
        assert f" {setting} : " in help_text


def test_api_reference_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text() == MAKE_API["render_page"](), "run python docs/make_api.py"
