"""Corrupt new rows, their repair, lasting changes, the margin, and runs that drift started."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_held, assert_promoted, concat_frames, make_order_table

import crossframe as cf
from crossframe.gate.evaluation import Estimate
from crossframe.gate.promotion import _test_non_inferiority
from crossframe.registry.state import ReasonCode

TABLE = make_order_table(7)
OLD, NEW = TABLE[:2000], TABLE[2000:2400]
INVALID, LEAKAGE, SHIFT = ReasonCode.NEW_ROWS_INVALID, ReasonCode.SUSPECTED_LEAKAGE, ReasonCode.OUTCOME_SHIFT
CORRUPTIONS = {
    "outcome tripled": ({"y": 3 * NEW.y}, SHIFT, "times that of the earlier rows"),
    "outcome offset": ({"y": NEW.y + 32}, SHIFT, "100% are above"),
    "input in cents": ({"price": 100 * NEW.price}, INVALID, "'price': out of range: 100% above"),
    "numbers swapped": ({"price": NEW.score, "score": NEW.price}, INVALID, "appear to be swapped"),
    "texts swapped": ({"store": NEW.channel, "channel": NEW.store}, INVALID, "appear to be swapped"),
    "input null": ({"score": np.nan}, INVALID, "missing rate rose from 0% to 100%"),
    "input half null": ({"score": NEW.score.mask(NEW.index % 2 == 0)}, INVALID, "to 50%"),
    "number is outcome": ({"score": NEW.y / 2}, LEAKAGE, "'score' alone"),
}


@pytest.mark.parametrize(("columns", "code", "text"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_new_rows_are_held(columns, code, text, train_champion, retrain):
    train_champion(OLD)
    assert_held(retrain(concat_frames(OLD, NEW.assign(**columns))), code, text)


def test_changed_type_is_held(retrain):
    retrain(OLD.assign(size=OLD.index % 5, y=OLD.y + OLD.index % 5))
    table = concat_frames(OLD, NEW).assign(y=lambda rows: rows.y + rows.index % 5)
    table["size"] = [str(row % 5) if row < len(OLD) else "vwxyz"[row % 5] for row in table.index]
    assert_held(retrain(table), INVALID, "'size': was numbers, now text")


def test_text_input_replaced_by_class_is_held(train_champion, retrain):
    table = make_order_table(6, is_binary=True)
    train_champion(table[:2000])
    table.loc[2000:, "channel"] = table.y[2000:].astype(str)
    assert_held(retrain(table), LEAKAGE, "'channel' alone")


def test_excluding_corrupt_column_passes_checks(train_champion, retrain):
    train_champion(OLD)
    assert_promoted(retrain(concat_frames(OLD, NEW.assign(channel=None)), exclude="channel"))


def test_shifted_input_and_new_levels_are_promoted(train_champion, retrain):
    train_champion(OLD)
    shifted = NEW.assign(score=NEW.score + 0.8, y=NEW.y + 0.8, channel=NEW.channel.replace("phone", "chat"))
    assert_promoted(retrain(concat_frames(OLD, shifted)))


@pytest.mark.parametrize("corruption", ["outcome tripled", "input in cents", "number is outcome"])
def test_repair_of_live_corruption_is_promoted(corruption, train_champion, retrain, store):
    train_champion(OLD)
    cf.Store(store).promote(retrain(concat_frames(OLD, NEW.assign(**CORRUPTIONS[corruption][0]))), "a mistake")
    assert_promoted(
        retrain(TABLE), "it repairs the outcomes of plan@2" if "outcome t" in corruption else "400 new rows"
    )


def test_repair_of_leak_that_inflated_skill_is_promoted(retrain, store):
    table = TABLE.assign(id=TABLE.index, y=TABLE.y + np.random.default_rng(0).normal(0, 4, len(TABLE)))
    retrain(table[:800], key="id", exclude="id")
    leaked = table[:2000].assign(score=table.score.mask(table.index >= 800, table.y))
    cf.Store(store).promote(retrain(leaked, key="id", exclude="id"), "a mistake")
    assert_promoted(retrain(table, key="id", exclude="id"), "it repairs the inputs of plan@2")


def test_repeat_of_repaired_corruption_is_not_a_repair(train_champion, retrain, store):
    train_champion(OLD[:400])
    cf.Store(store).promote(retrain(OLD.assign(y=-OLD.y)), "a mistake")
    assert_promoted(retrain(TABLE[:2400]), "it repairs the outcomes")
    assert_held(retrain(TABLE.assign(y=-TABLE.y)), ReasonCode.OUTCOMES_MODIFIED)


def test_corruption_of_latest_outcomes_is_not_a_repair(train_champion, retrain):
    train_champion(OLD)
    assert_promoted(retrain(TABLE[:2400]))
    is_negated = TABLE.index.isin(NEW.index[::2])
    table = TABLE.assign(y=TABLE.y.mask(is_negated, -2 * TABLE.y))
    assert_held(retrain(table), ReasonCode.OUTCOMES_MODIFIED)


def test_lasting_change_reports_held_cycles_and_command(train_champion, retrain, run):
    train_champion(OLD)
    purged = TABLE[TABLE.index % 10 > 0]
    first, second, third = (retrain(purged.loc[:end]) for end in (2200, 2400, 2600))
    assert_held(first, ReasonCode.ROWS_REMOVED)
    assert_held(second, ReasonCode.ROWS_REMOVED, "2 cycles have been held")
    assert_held(third, ReasonCode.ROWS_REMOVED, f"3 cycles have been held, since {first.entry.created:%Y-%m-%d}")
    run(re.search("crossframe (.*)", third.entry.reason)[1])
    assert_promoted(retrain(purged))


@pytest.mark.parametrize(
    ("difference", "code", "text"),
    [
        (Estimate(0.03, 0.01), ReasonCode.BETTER, "better than"),
        (Estimate(-0.005, 0.005), ReasonCode.NO_WORSE, "no worse than"),
        (Estimate(-0.005, 0.02), ReasonCode.NO_WORSE, "not significantly worse than"),
        (Estimate(-0.015, 0.003), ReasonCode.WITHIN_MARGIN, "worse, within the margin of 0.020"),
        (Estimate(-0.025, 0.005), ReasonCode.WORSE, "worse than"),
    ],
)
def test_verdict_follows_interval_and_margin(difference, code, text):
    decision = _test_non_inferiority(SimpleNamespace(difference=difference), 0.02, "plan@1")
    assert (decision.code, decision.reason.startswith(text)) == (code, True)
    assert decision.verdict == ("rejected" if code is ReasonCode.WORSE else "promoted")


def test_skill_margin_decides_worse_version(train_champion, retrain):
    train_champion(OLD)
    assert retrain(TABLE, exclude="price").entry.reason_code is ReasonCode.WORSE
    assert_promoted(retrain(TABLE, exclude="price", skill_margin=0.4), "worse, within the margin of 0.400")


def test_drift_changes_live_version_only_with_new_rows(train_champion, retrain, store):
    train_champion(OLD)
    assert retrain(OLD, cause="drift", seed=1).number == 1
    assert retrain(OLD[::-1], cause="drift").entry.reason_code is ReasonCode.NO_NEW_ROWS
    assert cf.Store(store).get("plan").number == 1
    assert_promoted(retrain(TABLE, cause="drift"))
    assert not retrain(OLD, cause="drift").is_current
