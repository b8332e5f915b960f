"""Which training tables the gate promotes, holds and rejects. The retrain flow's steps run without a Prefect server."""

import shutil
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    FIXTURES,
    assert_held,
    assert_promoted,
    concat_frames,
    make_mixed_table,
    make_noise_table,
    make_panel_table,
    make_sales_table,
    shuffle_values,
    write_partitions,
)

import crossframe as cf
from crossframe.gate import row_matching
from crossframe.registry.state import ReasonCode

OLD, NEW = make_sales_table(2000), make_sales_table(400, seed=1)
EXTENDED = concat_frames(OLD, NEW)
LEAKED_OUTCOME = EXTENDED.y + np.random.default_rng(3).normal(0, 0.3, len(EXTENDED))
PANEL = make_panel_table(n_days=200, shock_sd=0.3)


def add_load_metadata(table, month):
    return table.assign(exported=pd.Timestamp(2026, month, 1), row=np.arange(len(table)))


def make_discrete_table(row_count, seed):
    """Return a table with only 24 distinct rows."""
    table = make_sales_table(row_count, seed, n_shops=12)
    return table.drop(columns="x").assign(y=table.y > 0)


BAD_LOADS = {
    "all rows duplicated": (concat_frames(OLD, OLD), "held", ReasonCode.ROWS_DUPLICATED, "more than once: 50%"),
    "new rows duplicated": (concat_frames(EXTENDED, NEW), "held", ReasonCode.ROWS_DUPLICATED, "more than once: 14%"),
    "all outcomes rescaled": (EXTENDED.assign(y=EXTENDED.y * 100), "held", ReasonCode.OUTCOMES_MODIFIED, "in 100%"),
    "a third of outcomes negated": (
        EXTENDED.assign(y=EXTENDED.y.mask(EXTENDED.index % 3 == 0, -EXTENDED.y)),
        "held",
        ReasonCode.OUTCOMES_MODIFIED,
        "in 33%",
    ),
    "new column leaks": (EXTENDED.assign(refund=LEAKED_OUTCOME), "held", ReasonCode.SUSPECTED_LEAKAGE, "'refund'"),
    "changed column leaks": (EXTENDED.assign(x=LEAKED_OUTCOME), "held", ReasonCode.SUSPECTED_LEAKAGE, "column 'x'"),
    "truncated": (OLD[:1500], "held", ReasonCode.ROWS_REMOVED, "rows were lost: 25%"),
    "subsampled": (EXTENDED.sample(frac=0.7, random_state=0), "held", ReasonCode.ROWS_REMOVED, "rows were lost"),
    "only new rows": (NEW, "held", ReasonCode.ROWS_REMOVED, "it has 400"),
    "column dropped": (EXTENDED.drop(columns="shop"), "held", ReasonCode.COLUMN_DEGRADED, "'shop' is missing"),
    "new outcomes rescaled": (
        concat_frames(OLD, NEW.assign(y=NEW.y * 100)),
        "held",
        ReasonCode.OUTCOME_SHIFT,
        "may be in another unit",
    ),
    "new outcomes negated": (
        concat_frames(OLD, NEW.assign(y=-NEW.y)),
        "rejected",
        ReasonCode.SIGNAL_LOST,
        "negatively correlated",
    ),
    "new outcomes shuffled": (
        concat_frames(OLD, NEW.assign(y=shuffle_values(NEW.y))),
        "rejected",
        ReasonCode.SIGNAL_LOST,
        "neither version can predict the new rows",
    ),
    "all outcomes shuffled": (
        make_sales_table(2000, seed=5).assign(y=lambda table: shuffle_values(table.y)),
        "rejected",
        ReasonCode.SIGNAL_LOST,
        "the inputs no longer predict the outcome",
    ),
    "outcome kind changed": (
        EXTENDED.assign(y=EXTENDED.y > 0),
        "held",
        ReasonCode.NOT_COMPARABLE,
        "cannot be compared",
    ),
}


@pytest.mark.parametrize(("table", "status", "code", "text"), BAD_LOADS.values(), ids=BAD_LOADS)
def test_bad_load_is_not_promoted(table, status, code, text, train_champion, retrain, store):
    train_champion(OLD)
    version = retrain(table)
    assert (version.is_current, version.entry.status, version.entry.reason_code) == (False, status, code)
    assert text in version.entry.reason
    assert version.entry.reason in unescape(Path(version.report_path).read_text())
    assert cf.Store(store).get("plan").entry.forward_skill is None


class TestRevealingInput:
    table = EXTENDED.assign(refund=np.exp(EXTENDED.y))

    @pytest.mark.parametrize("has_champion", [False, True])
    @pytest.mark.parametrize(
        "settings", [{"exclude": "refund"}, {"variables": ["shop", "x", "refund"]}, {"roles": {"refund": "input"}}]
    )
    def test_version_is_held_until_column_is_named(self, has_champion, settings, train_champion, retrain):
        if has_champion:
            train_champion(OLD)
        for _ in range(2):
            version = retrain(self.table)
            assert_held(version, ReasonCode.INPUT_REVEALS_OUTCOME, "'refund' reveals the outcome")
            assert version.number == 1 + has_champion
        assert version.entry.reason in unescape(Path(version.report_path).read_text())
        assert_promoted(retrain(self.table, **settings))

    def test_exclusion_replaces_manually_promoted_version(self, retrain, store):
        cf.Store(store).promote(retrain(self.table[:2000]), "accepted")
        assert_promoted(retrain(self.table, exclude="refund"))

    def test_partitions_are_tested_when_no_coder_needs_rows(self, retrain, tmp_path):
        directory = write_partitions(tmp_path / "partitions", self.table.assign(code=self.table.index % 3))
        assert_held(retrain(directory, coders=["clean", "impact"]), ReasonCode.INPUT_REVEALS_OUTCOME, "'refund'")

    def test_confirmed_column_that_starts_to_leak_is_held(self, retrain):
        retrain(OLD, variables=["shop", "x"])
        assert_held(retrain(EXTENDED.assign(x=EXTENDED.y), variables=["shop", "x"]), ReasonCode.SUSPECTED_LEAKAGE)


def test_corrected_load_is_promoted_after_hold_and_rejection(train_champion, retrain):
    train_champion(OLD)
    assert retrain(OLD[:1500]).entry.status == "held"
    assert retrain(concat_frames(OLD, NEW.assign(y=-NEW.y))).entry.status == "rejected"
    assert_promoted(retrain(EXTENDED))


@pytest.mark.parametrize("kind", ["binary", "multiclass"])
class TestClassOutcomes:
    @pytest.fixture
    def tables(self, kind, train_champion):
        old, new = make_mixed_table(1500, kind=kind), make_mixed_table(1500, seed=1, kind=kind)
        train_champion(old)
        return old, new

    def test_swapped_labels_are_held(self, tables, retrain):
        table, swaps = concat_frames(*tables), {"yes": "no", "no": "yes", "a": "b", "b": "c", "c": "a"}
        assert_held(retrain(table.assign(y=table.y.map(swaps))), ReasonCode.OUTCOMES_MODIFIED)

    def test_shuffled_new_labels_are_not_promoted(self, tables, retrain):
        old, new = tables
        assert not retrain(concat_frames(old, new.assign(y=shuffle_values(new.y)))).is_current

    def test_appended_rows_are_promoted(self, tables, retrain):
        assert_promoted(retrain(concat_frames(*tables)))


GOOD_LOADS = {
    "load metadata": (add_load_metadata(OLD, 1), add_load_metadata(EXTENDED.sample(frac=1, random_state=0), 2), {}),
    "ID column dropped": (OLD.assign(ref=[f"r{row}" for row in range(2000)]), EXTENDED, {}),
    "rolling window": (OLD, EXTENDED[400:].sample(frac=1, random_state=0), {}),
    "dtypes changed": (OLD, EXTENDED.astype({"x": "float32", "shop": "category"})[["y", "x", "shop"]], {}),
    "made categorical": (OLD.assign(k=OLD.index % 7), EXTENDED.assign(k=EXTENDED.index % 7), {"categorical": "k"}),
    "few outcomes corrected": (OLD, EXTENDED.assign(y=EXTENDED.y.mask(EXTENDED.index % 100 == 0, 0)), {}),
    "useful column added": (OLD.drop(columns="x"), EXTENDED, {}),
    "key": (
        OLD.assign(id=OLD.index),
        EXTENDED.assign(id=EXTENDED.index.astype(str), x=EXTENDED.x + 1e-3),
        {"key": "id"},
    ),
}


@pytest.mark.parametrize(("before", "after", "settings"), GOOD_LOADS.values(), ids=GOOD_LOADS)
def test_good_load_is_evaluated_on_new_rows_only(before, after, settings, train_champion, retrain):
    train_champion(before)
    assert_promoted(retrain(after, **settings), "on 400 new rows")


def test_deduplicated_load_is_promoted(retrain):
    retrain(concat_frames(OLD, OLD, OLD))
    assert_promoted(retrain(EXTENDED))


@pytest.mark.parametrize(
    ("table", "code"),
    [
        pytest.param(add_load_metadata(concat_frames(OLD, OLD), 2), ReasonCode.ROWS_DUPLICATED, id="one export"),
        pytest.param(
            concat_frames(add_load_metadata(OLD, 1), add_load_metadata(OLD, 2)).assign(row=np.arange(4000)),
            ReasonCode.ROWS_DUPLICATED,
            id="two exports",
        ),
        pytest.param(
            add_load_metadata(EXTENDED.assign(y=EXTENDED.y * 100), 2), ReasonCode.OUTCOMES_MODIFIED, id="rescaled"
        ),
    ],
)
def test_load_metadata_does_not_hide_bad_load(table, code, train_champion, retrain):
    train_champion(add_load_metadata(OLD, 1))
    assert_held(retrain(table), code)


@pytest.mark.parametrize(
    ("convert", "settings"),
    [
        pytest.param(lambda lot: lot, {}, id="number"),
        pytest.param(lambda lot: pd.to_datetime(20_000 + lot, unit="D"), {}, id="date"),
        pytest.param(lambda lot: lot, {"roles": {"lot": "metadata"}}, id="declared"),
    ],
)
def test_repeated_load_is_held_if_metadata_varies_in_training(convert, settings, retrain):
    old = OLD.assign(lot=convert(OLD.index // 100))
    retrain(old, **settings)
    version = retrain(concat_frames(old, old[-100:].assign(lot=convert(20))), **settings)
    assert_held(version, ReasonCode.ROWS_DUPLICATED)
    assert version.roles == version.plan.roles == version.manifest["roles"]


def test_key_detects_duplicates_with_different_values(retrain):
    retrain(OLD.assign(id=OLD.index), key="id")
    table = concat_frames(OLD, OLD.assign(x=OLD.x + 1)).assign(id=lambda table: table.index % 2000)
    assert_held(retrain(table, key="id"), ReasonCode.ROWS_DUPLICATED, "have the same 'id' as others")


class TestFewDistinctRows:
    old = make_discrete_table(2000, seed=0)
    extended = concat_frames(old, make_discrete_table(400, seed=1))

    @pytest.fixture(autouse=True)
    def publish_champion(self, train_champion):
        train_champion(self.old)

    def test_inverted_outcomes_are_held(self, retrain):
        assert_held(retrain(self.extended.assign(y=~self.extended.y)), ReasonCode.OUTCOMES_MODIFIED)

    def test_shuffled_duplicates_are_held(self, retrain):
        table = concat_frames(self.old, self.old).sample(frac=1, random_state=0)
        assert_held(retrain(table), ReasonCode.ROWS_DUPLICATED)

    def test_rolling_window_is_matched_by_position(self, retrain):
        assert_promoted(retrain(self.extended[400:]), "on 400 new rows")

    def test_independent_sample_is_promoted(self, retrain):
        assert_promoted(retrain(make_discrete_table(2000, seed=2)))


def test_panel_with_missing_period_is_held(train_champion, retrain):
    train_champion(PANEL[:2000])
    assert_held(retrain(concat_frames(PANEL[:800], PANEL[1200:2600])), ReasonCode.ROWS_REMOVED, "not only the oldest")


def test_panel_with_rolling_window_is_promoted(train_champion, retrain):
    train_champion(PANEL[:2000])
    assert_promoted(retrain(PANEL[600:2600]))


def test_panel_units_on_later_days_are_new_rows(train_champion, retrain):
    train_champion(PANEL[600:2600])
    assert "on 1,400 new rows" in retrain(PANEL[2600:]).entry.reason


def test_concept_drift_is_promoted(retrain, store):
    retrain(make_sales_table(3000, n_shops=60, effect_seed=0, noise_sd=0.8))
    drifted = make_sales_table(3000, seed=1, n_shops=60, effect_seed=1, noise_sd=2.4)
    version = retrain(drifted)
    assert_promoted(version, "better than")
    assert version.entry.reason_code is ReasonCode.BETTER
    assert cf.Store(store).get("plan@1").entry.forward_skill < 0
    assert_promoted(retrain(concat_frames(drifted, make_sales_table(1000, seed=2, n_shops=60, effect_seed=2))))


def test_forward_skill_matches_least_squares_on_new_rows(train_champion, retrain, store):
    champion = train_champion(OLD)
    retrain(EXTENDED)
    x, new_x = (
        np.column_stack([np.ones(len(table)), table]) for table in (champion.cross_frame, champion.plan.prepare(NEW))
    )
    errors = NEW.y - new_x @ np.linalg.lstsq(x, OLD.y)[0]
    entry = cf.Store(store).get("plan@1").entry
    assert entry.forward_rows == 400
    assert entry.forward_skill == pytest.approx(1 - (errors**2).sum() / ((NEW.y - OLD.y.mean()) ** 2).sum(), abs=0.01)


def test_promoted_plan_is_fitted_on_all_rows(train_champion):
    assert train_champion(OLD).plan.prepare(NEW).equals(cf.design(OLD, "y").plan.prepare(NEW))


@pytest.mark.parametrize("row_count", [2000, 2025])
def test_worse_settings_are_rejected_on_matched_rows(row_count, train_champion, retrain):
    train_champion(OLD)
    entry = retrain(EXTENDED[:row_count], variables=["x"]).entry
    assert (entry.status, entry.reason_code) == ("rejected", ReasonCode.WORSE)
    assert entry.reason.startswith("worse than")


def test_equivalent_versions_are_promoted_on_matched_rows(train_champion, retrain):
    train_champion(OLD)
    assert_promoted(retrain(OLD[::-1], seed=1))
    assert_promoted(retrain(EXTENDED[:2001]))


@pytest.mark.parametrize(
    ("table", "status", "text"),
    [
        pytest.param(EXTENDED.assign(y=-EXTENDED.y), "held", "rewritten", id="negated"),
        pytest.param(concat_frames(OLD, OLD), "held", "more than once", id="duplicated"),
        pytest.param(EXTENDED, "promoted", "new rows", id="extended"),
    ],
)
def test_partitioned_tables_are_matched_on_samples(table, status, text, retrain, tmp_path, monkeypatch):
    monkeypatch.setattr(row_matching, "_MAX_ROWS", 1200)
    for name, rows in (("old", OLD), ("new", table)):
        version = retrain(write_partitions(tmp_path / name, rows.assign(code=rows.x.round().astype(int)), 4))
    assert (version.entry.status, version.is_current) == (status, status == "promoted")
    assert text in version.entry.reason


def test_rows_are_checked_without_outcome(retrain):
    versions = [retrain(table.drop(columns="y"), outcome=None) for table in (OLD, concat_frames(OLD, OLD), EXTENDED)]
    assert [(version.is_current, version.entry.reason_code) for version in versions] == [
        (True, ReasonCode.FIRST_VERSION),
        (False, ReasonCode.ROWS_DUPLICATED),
        (True, ReasonCode.NO_OUTCOME),
    ]


def test_rows_of_format_1_version_are_matched(retrain, store):
    shutil.copytree(FIXTURES / "store-format-1", store)
    old, new = make_noise_table(30, 2), make_noise_table(25, 2, seed=1)
    assert_held(retrain(concat_frames(old, old, old), "tiny"), ReasonCode.ROWS_DUPLICATED)
    version = retrain(concat_frames(old, new), "tiny")
    assert_promoted(version, "on 25 new rows")
    assert version.number == 4
    assert all(version.is_whole() for version in cf.Store(store).versions("tiny"))
    assert cf.Store(store).roll_back("tiny").number == 1


def test_pinned_format_2_version_holds_passing_candidate(retrain, store):
    shutil.copytree(FIXTURES / "store-format-2", store)
    table = concat_frames(make_sales_table(60, n_shops=3), make_sales_table(40, seed=2, n_shops=3))
    assert_held(retrain(table, "tiny"), ReasonCode.CHAMPION_PINNED, "tiny@1 is pinned")
    assert cf.Store(store).get("tiny").entry.forward_rows == 40
