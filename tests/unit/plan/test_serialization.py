import hashlib
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from helpers import FIXTURES, make_mixed_table
from hypothesis import given, settings
from hypothesis import strategies as st

import crossframe as cf
from crossframe import limits

PLAN_PATH = FIXTURES / "plan-format-1.json"


@pytest.mark.parametrize(
    ("format_version", "basis_kinds"),
    [
        (1, {"levels", "bins", "knots", "pair", "words"}),
        (2, {"levels", "bins", "knots", "pair", "tokens", "grid"}),
    ],
)
def test_released_plan_prepares_expected_values(format_version, basis_kinds):
    plan = cf.load_plan(FIXTURES / f"plan-format-{format_version}.json")
    expected = json.loads((FIXTURES / f"plan-format-{format_version}.expected.json").read_text())
    rows = pd.DataFrame(expected["rows"])
    pd.testing.assert_frame_equal(plan.prepare(rows), pd.DataFrame(expected["prepared"]), rtol=1e-12)
    assert {basis.kind for basis in plan.axes.values()} == basis_kinds
    assert plan.drift(rows).drifted == []


def test_saving_format_2_plan_preserves_its_document(tmp_path):
    path = FIXTURES / "plan-format-2.json"
    cf.load_plan(path).save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_bytes())
    assert saved["version"] == 3
    assert saved["plan"].pop("roles") == cf.load_plan(path).roles
    for profile in saved["plan"]["profiles"]:
        assert [profile.pop(key) for key in ("interval_counts", "interval_times", "unknown_texts")] == [[], [], 0.5]
    for saved_input in saved["plan"]["inputs"]:
        assert [saved_input.pop(key) for key in ("local_time", "is_binary")] == [False, False]
    assert saved["plan"] == json.loads(path.read_bytes())["plan"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(PLAN_PATH.read_bytes().replace(b'"version":1', b'"version":4'), "Upgrade", id="newer format"),
        pytest.param(b"\x80\x04", "not a crossframe plan", id="pickle"),
    ],
)
def test_load_rejects_unknown_format(content, message, tmp_path):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(cf.CrossframeError, match=message):
        cf.load_plan(tmp_path / "plan.json")


def test_load_rejects_oversized_file(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PLAN_FILE_BYTES", 1)
    with pytest.raises(cf.CrossframeError, match="past the limit"):
        cf.load_plan(PLAN_PATH)


@settings(max_examples=100)
@given(position=st.floats(0, 0.999), truncate=st.booleans(), bit_mask=st.integers(1, 255))
def test_load_rejects_corrupt_file(position, truncate, bit_mask, tmp_path):
    content = bytearray(PLAN_PATH.read_bytes())
    offset = int(position * len(content))
    content[offset] ^= bit_mask
    (tmp_path / "plan.json").write_bytes(content[:offset] if truncate else content)
    with pytest.raises(cf.CrossframeError, match=r"damaged|newer than this release"):
        cf.load_plan(tmp_path / "plan.json")


@settings(max_examples=150)
@given(data=st.data(), value=st.sampled_from([None, -1, 0.5, 10**30, "x", [], [[]], {}]))
def test_edited_plan_with_valid_checksum_works_or_is_rejected(data, value, tmp_path):
    document = node = json.loads(PLAN_PATH.read_bytes())["plan"]
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = value
    body = json.dumps(document)
    header = re.match(r'.*?"sha256":', PLAN_PATH.read_text())[0]
    (tmp_path / "plan.json").write_text(f'{header}"{hashlib.sha256(body.encode()).hexdigest()}","plan":{body}}}')
    try:
        prepared = cf.load_plan(tmp_path / "plan.json").prepare(make_mixed_table(5, seed=1))
    except cf.CrossframeError as error:
        # The checksum is valid, so the error must come from validating the plan or the input table.
        assert re.search(r"is damaged \((?!its checksum)|no column 'x'|is not a (number|date|format)", str(error)), (
            error
        )
        return
    assert np.isfinite(prepared).all(axis=None)


def test_pickle_embeds_plan_file_and_references_no_submodule(tmp_path):
    plan = cf.load_plan(PLAN_PATH)
    plan.save(tmp_path / "plan.json")
    pickled = pickle.dumps(plan)
    assert (tmp_path / "plan.json").read_bytes() in pickled
    assert b"crossframe." not in pickled
    assert pickle.loads(pickled).prepare(make_mixed_table(5, seed=1)).equals(plan.prepare(make_mixed_table(5, seed=1)))
