"""Detection of dependence between rows by the default split, and its false positives."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_churn_table, make_duplicated_table, make_mixed_table, make_noise_table, make_panel_table

import crossframe as cf


def design_table(table, **settings):
    return cf.design(table, "y", coders=["impact", "prevalence", "clean"], **settings)


def has_one_fold_per_group(result, groups):
    return (pd.Series(result.folds).groupby(np.asarray(groups)).nunique() == 1).all()


def test_independent_rows_use_stratified_split():
    auto, stratified = (cf.design(make_mixed_table(), "y", split=split) for split in ("auto", "stratified"))
    assert (auto.split.name, stratified.split.reason) == ("stratified", "as requested")
    assert auto.cross_frame.equals(stratified.cross_frame)


METADATA_CASES = {
    "nothing": lambda table: table,
    "a row number": lambda table: table.assign(number=range(len(table))),
    "a text ID and a load date": lambda table: table.assign(
        ref=[f"r{row}" for row in table.index], seen=pd.to_datetime(table.index // 2000, unit="D")
    ),
    "a batch": lambda table: table.assign(batch=table.index // 2000),
    "a sparse key": lambda table: table.assign(key=np.random.default_rng(0).integers(10**12, size=len(table))),
}


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("metadata_case", METADATA_CASES)
def test_duplicates_share_fold_despite_different_metadata(metadata_case, binary):
    table = METADATA_CASES[metadata_case](make_duplicated_table(binary=binary)).sample(frac=1, random_state=0)
    result = design_table(table)
    assert "600 duplicate rows" in str(result.split)
    assert has_one_fold_per_group(result, table["size"])
    assert not has_one_fold_per_group(design_table(table, split="stratified"), table["size"])


def test_single_duplicate_is_detected_in_large_table():
    table = make_duplicated_table(n_rows=70_000, duplicate_fraction=1 / 70_000).assign(number=lambda table: table.index)
    assert has_one_fold_per_group(design_table(table), table["size"])
    assert "1 duplicate rows" in design_table(table).split.reason


def test_oversampled_rows_are_duplicates():
    table = make_duplicated_table(duplicate_fraction=0, binary=True)
    table = pd.concat([table, table[table["y"]].head(100).sample(1500, replace=True, random_state=0)])
    assert has_one_fold_per_group(design_table(table), table["size"])


def test_duplicates_cause_no_false_positives():
    def has_recommended_feature(seed, split):
        return cf.design(make_duplicated_table(seed), "y", split=split).score_frame["recommended"].any()

    assert sum(has_recommended_feature(seed, "auto") for seed in range(5)) == 0
    assert sum(has_recommended_feature(seed, "stratified") for seed in range(5)) == 5


@pytest.mark.parametrize("levels", [3, 300, 1000])
@pytest.mark.parametrize("outcome", [lambda y: y > 0, lambda y: y.round(), lambda y: y.round(2)])
def test_chance_matches_are_not_duplicates(levels, outcome):
    table = make_noise_table(2000, levels)
    effect = np.random.default_rng(1).normal(size=levels)[table["x"].str[1:].astype(int)]
    assert design_table(table.assign(y=outcome(table["y"] + effect), number=table.index)).split.name == "stratified"


def test_metadata_like_name_causes_no_false_duplicates():
    table = make_noise_table(4000, 400, n_columns=2).rename(columns={"x1": "source"})
    effect = np.random.default_rng(1).normal(size=400)[table["x0"].str[1:].astype(int)]
    assert design_table(table.assign(y=table["y"] + effect > 1.5, size=effect)).split.name == "stratified"


CHURN_CASES = {
    "in order": make_churn_table,
    "shuffled": lambda: make_churn_table().drop(columns="month").sample(frac=1, random_state=0),
    "most still there": lambda: make_churn_table(rate=0.02).query("month < 24").sort_values("month"),
    "numbered": lambda: make_churn_table().assign(customer=lambda table: table["customer"].str[1:].astype(int)),
    "loaded twice": lambda: pd.concat([make_churn_table(), make_churn_table().head(2000)]),
    "after a bad month": lambda: make_churn_table().assign(
        y=lambda t: t["size"] - 1.5 * t["y"] + t["customer"].str[-1].astype(int) / 2
    ),
}


@pytest.mark.parametrize("case", CHURN_CASES)
def test_informative_groups_share_fold_and_are_not_encoded(case):
    table = CHURN_CASES[case]()
    result = design_table(table)
    assert (result.split.name, result.split.by) == ("grouped", "customer")
    assert has_one_fold_per_group(result, table["customer"])
    assert "customer" not in result.plan.required
    assert "because of the outcome" in result.dropped["customer"]


def test_all_informative_group_columns_are_unencoded():
    table = make_churn_table().assign(account=lambda table: table["customer"] + "a")
    assert set(design_table(table).split.uncoded) == {"customer", "account"}


@pytest.mark.parametrize("order", [["y"], ["x", "y"]])
def test_sorted_table_has_no_informative_groups(order):
    table = make_noise_table(2000, 300)
    table["y"] += table["x"].str[1:].astype(int) % 3
    assert design_table(table.sort_values(order)).split.name == "stratified"


def test_panel_with_period_shocks_has_no_informative_groups():
    table = (
        make_panel_table(n_days=8, n_stores=300, shock_sd=2)
        .sample(frac=0.7, random_state=0)
        .sort_values(["store", "date"])
    )
    assert design_table(table.assign(date=table["date"].dt.day)).split.name == "stratified"


def test_period_split_makes_daily_shocks_insignificant():
    table = make_panel_table(weekend_effect=0)
    result = cf.design(table, "y")
    assert (result.split.name, result.split.by, result.split.time) == ("periods", "date", "date")
    assert has_one_fold_per_group(result, table["date"])
    assert not result.score_frame.query("source == 'date'")["recommended"].any()
    assert cf.design(table, "y", split="stratified").score_frame.query("source == 'date'")["recommended"].any()


def test_log_and_summary_report_selected_split(caplog):
    with caplog.at_level("INFO", "crossframe"):
        result = design_table(make_churn_table())
    assert "grouped by 'customer': its group sizes vary" in caplog.text
    assert "its group sizes vary because of the outcome, so each group is kept in one fold" in result._repr_html_()
