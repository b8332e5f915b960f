"""Retraining on labels that arrive late."""

import numpy as np
import pytest
from helpers import assert_held, assert_promoted, make_late_label_table, make_order_table, write_partitions

from crossframe.registry.state import ReasonCode


def make_table(month_count, form):
    return make_late_label_table(month_count, form).drop(columns="known")


@pytest.mark.parametrize(
    ("form", "settings"), [("null", {}), ("zero", {"label_delay": "60D"}), ("dropped", {"label_time": "known"})]
)
def test_each_cycle_is_promoted_with_mature_rate(form, settings, retrain):
    for month_count in (5, 6):
        version = retrain(make_late_label_table(month_count, form), exclude="known", **settings)
        assert_promoted(version)
        mature_rate = make_order_table(month_count - 2, is_binary=True)["y"].mean()
        assert version.outcome["y"].mean() == pytest.approx(mature_rate, abs=0.01)


@pytest.mark.parametrize("form", ["zero", "dropped"])
def test_runaway_rate_holds_first_version(form, retrain):
    assert_held(retrain(make_table(6, form)), ReasonCode.RUNAWAY_RATE, "label_delay")


def test_setting_label_delay_replaces_version_with_pending_labels(retrain):
    retrain(make_table(4, "zero"), label_delay=0)
    assert_held(retrain(make_table(7, "zero"), label_delay=0), ReasonCode.OUTCOMES_MODIFIED, "set label_delay")
    assert_promoted(retrain(make_table(7, "zero"), label_delay="60D"))


def test_rewritten_mature_outcomes_are_held(retrain):
    retrain(make_table(6, "zero"), label_delay="60D")
    table = make_table(7, "zero")
    assert_held(retrain(table.assign(y=1 - table["y"]), label_delay="60D"), ReasonCode.OUTCOMES_MODIFIED)


@pytest.mark.parametrize(("form", "settings"), [("null", {}), ("zero", {"label_delay": "60D"})])
def test_partitions_leave_out_same_rows_as_one_file(form, settings, retrain, tmp_path):
    for month_count in (5, 6):
        table = make_table(month_count, form)
        version = retrain(write_partitions(tmp_path / str(month_count), table.assign(code=1), 7), **settings)
    assert_promoted(version, "on 400 new rows")
    assert version.row_indices.tolist() == np.arange(1600).tolist()
    assert version.outcome["y"].equals(table["y"][:1600])
