import numpy as np
import pandas as pd
import pytest
from helpers import make_listings_table, make_mixed_table, make_noise_table

import crossframe as cf
from crossframe.training import coder_context, term_blocks


def test_joint_outperforms_single_columns_and_true_pair_is_selected():
    result = cf.design(make_mixed_table(3000), "y")
    rsq = result.score_frame.set_index("variable")["rsq"]
    assert rsq["joint_impact"] > 0.75 > 0.55 > rsq.drop("joint_impact").max()
    assert [name for name in rsq.index if "_x_" in name] == ["colour_x_size_impact"]


def test_additive_outcome_yields_no_pairs():
    table = make_noise_table(5000, 6, n_columns=5)
    table["y"] += sum(table[f"x{index}"].str[1].astype(int) for index in range(5)) / 2
    assert "pair" not in set(cf.design(table, "y").score_frame["coder"])


def test_unseen_level_uses_substring_effects():
    table = make_noise_table(3000, 600)
    is_north = table["x"].str[1:].astype(int) % 2 == 0
    table = table.assign(x=table["x"] + np.where(is_north, " north", " south"), y=table["y"] + 2 * is_north)
    plan = cf.design(table, "y").plan
    high, low = (plan.prepare_record({"x": level})["joint_impact"] for level in ("new NORTH", "new south"))
    assert high - low == pytest.approx(2, abs=0.3)


def test_joint_recovers_large_log_odds_for_rare_class():
    """At a base rate of 1 in 200, an unclipped Newton step would overshoot by about 100 log-odds."""
    table = make_noise_table(20_000, 5, n_columns=2).assign(y=False)
    table.loc[:199, "x0"] = "risky"
    table.loc[[*range(100), *range(1000, 20_000, 2000)], "y"] = True
    plan = cf.design(table, "y", coders=["joint"]).plan
    risky, baseline = (plan.prepare_record({"x0": level, "x1": "v0"})["joint_impact"] for level in ("risky", "v0"))
    assert risky - baseline == pytest.approx(np.log(19_800 / 10), abs=2)


def test_joint_omits_uninformative_terms():
    table = make_noise_table(2000, 10, n_columns=30)
    table["y"] += table["x0"] == "v1"
    plan = cf.design(table, "y", coders=["joint"], max_pairs=0).plan
    assert "x0" in plan.required
    assert len(plan.required) < 12


def test_pair_basis_keeps_only_most_frequent_combinations():
    table = make_noise_table(130_000, 1000, n_columns=2)
    table.loc[:99, ["x0", "x1"]] = "v1", "v2"
    table.loc[:99, "y"] += 3
    plan = cf.design(table, "y", coders=["pair"], pairs=[("x0", "x1")], max_pairs=0, folds=2).plan
    assert max(basis.size for basis in plan.axes.values()) <= 100_001 < len(table.value_counts(["x0", "x1"]))
    assert plan.prepare_record({"x0": "v1", "x1": "v2"})["x0_x_x1_impact"] > 1


def test_search_finds_three_way_interaction():
    scores = cf.design(make_listings_table()[["a", "b", "c", "town", "y"]], "y").score_frame.set_index("variable")
    assert [{*source.split(" x ")} for source in scores["source"] if source.count(" x ") > 1] == [{"a", "b", "c"}]


@pytest.mark.parametrize("kind", ["numeric", "binary"])
def test_subsampled_search_is_accurate_and_does_not_leak(kind, monkeypatch):
    table = make_mixed_table(4000, kind=kind).drop(columns="sold")
    table["fold"] = np.random.default_rng(0).integers(5, size=4000)

    def design_with_given_folds(table):
        return cf.design(table, "y", split="given", split_by="fold")

    full_rsq = design_with_given_folds(table).score_frame.set_index("variable")["rsq"]
    monkeypatch.setattr(coder_context, "_SEARCH_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(coder_context, "_MIN_SEARCH_SAMPLE_ROWS", 1000)
    sampled = design_with_given_folds(table)
    rsq = sampled.score_frame.set_index("variable")["rsq"]
    assert "colour_x_size_impact" in rsq
    assert full_rsq["joint_impact"] != rsq["joint_impact"] > full_rsq["joint_impact"] - 0.03
    for fold in (0, 2, 4):  # Folds 0 and 2 share one warm start, and fold 4 uses the other.
        is_held_out = table["fold"] == fold
        changed = design_with_given_folds(table.assign(y=table["y"].mask(is_held_out, table["y"][is_held_out].iloc[0])))
        np.testing.assert_allclose(
            changed.cross_frame["joint_impact"][is_held_out], sampled.cross_frame["joint_impact"][is_held_out]
        )


def test_warm_start_skips_folds_with_few_rows(monkeypatch):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(list("abcd"), 4000) for name in "xz"})
    table["y"] = (table["x"] == table["z"]) + rng.normal(0, 0.5, 4000)
    table["fold"] = rng.choice(4, 4000, p=[0.005, 0.005, 0.495, 0.495])
    monkeypatch.setattr(coder_context, "_SEARCH_SAMPLE_ROWS", 1000)
    monkeypatch.setattr(coder_context, "_MIN_SEARCH_SAMPLE_ROWS", 1000)
    coded = cf.design(table, "y", split="given", split_by="fold", coders=["joint"]).cross_frame["joint_impact"]
    assert coded.corr(table["x"] == table["z"]) > 0.95


# A subsampled fit runs only one sweep on all rows, so it needs a wider tolerance.
@pytest.mark.parametrize(("sample_rows", "tolerance"), [(6000, 0.02), (2000, 0.05)])
@pytest.mark.parametrize("kind", ["numeric", "multiclass"])
def test_blocked_backfitting_matches_unblocked(kind, sample_rows, tolerance, monkeypatch):
    monkeypatch.setattr(coder_context, "_SEARCH_SAMPLE_ROWS", sample_rows)
    monkeypatch.setattr(coder_context, "_MIN_SEARCH_SAMPLE_ROWS", sample_rows)
    table = make_noise_table(6000, 6, n_columns=5)
    table["near_duplicate"] = table["x0"].where(np.arange(6000) % 50 > 0, "rare")  # Leaves most block buckets empty.
    table["y"] += sum(table[f"x{index}"].str[1].astype(int) for index in range(5)) / 4
    table["y"] = table["y"] if kind == "numeric" else pd.qcut(table["y"], 3, labels=list("abc"))
    blocked = cf.design(table, "y", coders=["joint"], max_pairs=0).cross_frame
    monkeypatch.setattr(term_blocks, "_MAX_BUCKETS", 1)
    unblocked = cf.design(table, "y", coders=["joint"], max_pairs=0).cross_frame
    assert 0 < ((blocked - unblocked).std() / unblocked.std()).max() < tolerance  # Only the order of the terms differs.


@pytest.mark.parametrize(
    ("kind", "level_count"), [("binary", 2000), ("binary", 6666), ("count", 6666), ("amount", 6666)]
)
def test_noise_levels_have_small_effects_with_rare_events(kind, level_count):
    effect_ranges = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        signal, group = rng.normal(size=20_000), rng.integers(8, size=20_000)
        rate = 0.0035 * np.exp(signal + rng.normal(0, 0.7, 8)[group] - 0.7)
        table = pd.DataFrame({"signal": signal, "group": group, "noise": rng.integers(level_count, size=20_000)})
        table["y"] = (rng.random(20_000) < rate).astype(int)
        plan = cf.design(table, "y", kind=kind, categorical=["group", "noise"], coders=["joint"]).plan
        new_rows = pd.DataFrame({"signal": 0.0, "group": 0, "noise": np.arange(level_count)})
        effect_ranges.append(np.ptp(plan.prepare(new_rows)["joint_impact"]))
    assert max(effect_ranges) < 1.5


def test_large_pair_is_skipped_with_many_classes():
    table = make_noise_table(1500, 30, n_columns=2)
    table["y"] = pd.factorize(table["x0"] + table["x1"])[0] % 40
    plan = cf.design(table, "y", kind="multiclass", coders=["joint", "pair"]).plan
    assert "pair" not in {key.kind for key in plan.axes}
