"""Stores saved by earlier releases, and the reason codes of manual operations."""

import json
import shutil

import pandas as pd
import pytest
from helpers import FIXTURES

import crossframe as cf
from crossframe.migrations import upgrade_registry_state
from crossframe.registry.state import ReasonCode


def get_reason_codes(store):
    return [version.entry.reason_code for version in store.versions("tiny")]


def test_format_1_store_opens():
    store = cf.Store(FIXTURES / "store-format-1")
    first, second = store.versions("tiny")
    assert (first.is_current, second.entry.reason) == (True, "rolled back")
    assert get_reason_codes(store) == [ReasonCode.TRAINED, ReasonCode.ROLLED_BACK]
    assert first.is_whole()
    assert first.split is None
    with pytest.raises(cf.CrossframeError, match="Train it again"):
        first.cv.split()
    assert list(first.cross_frame) == first.columns == first.plan.columns == list(first.score_frame["variable"])


def test_format_2_store_keeps_statuses_and_history():
    store = cf.Store(FIXTURES / "store-format-2")
    versions = store.versions("tiny")
    assert all(version.is_whole() for version in versions)
    assert [version.entry.status for version in versions] == ["promoted", "rejected", "held"]
    assert [version.is_pinned for version in versions] == [True, False, False]
    assert get_reason_codes(store) == [ReasonCode.ROLLBACK_TARGET, ReasonCode.ROLLED_BACK, ReasonCode.ROWS_DUPLICATED]
    assert [(change.number, change.action) for change in store.history("tiny")] == [
        (1, "promoted"),
        (2, "promoted"),
        (3, "held"),
        (1, "promoted"),
        (1, "pinned"),
    ]


def test_format_2_version_returns_expected_values():
    version = cf.Store(FIXTURES / "store-format-2").get("tiny")
    expected = json.loads((FIXTURES / "store-format-2.expected.json").read_text())
    prepared = version.plan.prepare(pd.DataFrame(expected["rows"]))
    pd.testing.assert_frame_equal(prepared, pd.DataFrame(expected["prepared"]), rtol=1e-12)
    assert version.cross_frame[:3].to_dict("list") == expected["cross_frame"]
    assert version.folds.tolist() == expected["folds"]
    assert version.entry.forward_skill == expected["forward_skill"]
    assert not version.effects("shop").empty


@pytest.mark.parametrize(
    ("status", "reason", "expected"),
    [
        ("candidate", "", ReasonCode.UNDECIDED),
        ("promoted", "the first version", ReasonCode.FIRST_VERSION),
        ("promoted", "plan@1 is damaged", ReasonCode.CHAMPION_CORRUPT),
        ("promoted", "better than plan@1 on 400 new rows", ReasonCode.BETTER),
        ("promoted", "no worse than plan@1 on 400 new rows", ReasonCode.NO_WORSE),
        ("promoted", "rolled back", ReasonCode.MANUAL_PROMOTION),
        ("rejected", "superseded: plan@2 was trained on data read later", ReasonCode.SUPERSEDED),
        ("rejected", "the signal is gone from the new rows", ReasonCode.SIGNAL_LOST),
        ("rejected", "worse than plan@1 on 400 new rows", ReasonCode.WORSE),
        ("held", "plan@1 is pinned: unpin it", ReasonCode.CHAMPION_PINNED),
        ("held", "skill leaps from 0.1 to 0.9", ReasonCode.SUSPECTED_LEAKAGE),
        ("held", "'shop' is gone or has other values than before", ReasonCode.COLUMN_DEGRADED),
        ("held", "it cannot be compared with plan@1", ReasonCode.NOT_COMPARABLE),
        ("deleted", "only 2 are kept", ReasonCode.EXPIRED),
    ],
)
def test_migration_derives_reason_code(status, reason, expected):
    document = upgrade_registry_state({"format": 2, "versions": [{"status": status, "reason": reason}]})
    assert document["versions"][0]["reason_code"] == expected


def test_manual_operations_record_reason_codes(tmp_path):
    store = cf.Store(shutil.copytree(FIXTURES / "store-format-2", tmp_path / "store"))
    store.promote(store.get("tiny@2"), "rolled back")
    store.pin(store.get("tiny@3"))
    assert get_reason_codes(store)[1:] == [ReasonCode.MANUAL_PROMOTION, ReasonCode.MANUAL_PIN]
    store.roll_back("tiny")
    assert get_reason_codes(store)[1:] == [ReasonCode.ROLLBACK_TARGET, ReasonCode.ROLLED_BACK]
