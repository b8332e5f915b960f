"""The agreement test on near-duplicates, repeated text and entities, and the settings that overrule it."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_churn_table, make_duplicated_table, make_noise_table

import crossframe as cf


def design_table(table, **settings):
    return cf.design(table, "y", coders=["impact", "clean"], **settings)


def compute_intact_fraction(result, groups):
    """Return the fraction of the groups with several rows that are in one fold."""
    folds = pd.Series(result.folds).groupby(np.asarray(groups))
    return (folds.nunique()[folds.size() > 1] == 1).mean()


OUTCOMES = {
    "float": lambda y: y,
    "rounded": lambda y: y.round(1),
    "binary": lambda y: y > 0,
    "rare": lambda y: y > 2.2,
    "classes": lambda y: np.array(list("abc"))[np.digitize(y, [-0.5, 1])],
}
IDENTIFIERS = {
    "text": lambda rng, count: {"patient": np.char.add("p", np.arange(count).astype(str))},
    "integer": lambda rng, count: {"income": rng.integers(20_000, 90_000, count)},
    "float": lambda rng, count: {"height": rng.normal(size=count)},
    "combination": lambda rng, count: {
        "age": rng.integers(20, 80, count),
        "town": np.char.add("t", rng.integers(40, size=count).astype(str)),
        "job": np.char.add("j", rng.integers(30, size=count).astype(str)),
    },
}


def make_entity_table(identifier="text", outcome="binary", has_dates=False, entity_count=800, seed=0):
    """Return shuffled visits of entities that each have one outcome, and each row's entity."""
    rng = np.random.default_rng(seed)
    entity = rng.permutation(np.repeat(np.arange(entity_count), rng.integers(1, 8, entity_count)))
    risk = rng.normal(size=entity_count)
    attributes = IDENTIFIERS[identifier](rng, entity_count) | {
        "y": OUTCOMES[outcome](risk + rng.normal(size=entity_count))
    }
    table = pd.DataFrame({name: values[entity] for name, values in attributes.items()})
    table["x"] = (risk[entity] + rng.normal(0, 0.4, len(table))).round(2)
    table["clinic"] = rng.choice(list("abcdef"), len(table))
    if has_dates:
        table["visit"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(
            entity // 2 + rng.integers(10, size=len(table)), "D"
        )
    return table, entity


@pytest.mark.parametrize("has_dates", [False, True])
@pytest.mark.parametrize("outcome", OUTCOMES)
@pytest.mark.parametrize("identifier", IDENTIFIERS)
def test_entity_with_one_outcome_shares_fold(identifier, outcome, has_dates):
    table, entity = make_entity_table(identifier, outcome, has_dates)
    result = design_table(table)
    assert compute_intact_fraction(result, entity) > 0.98
    expected_roles = {"text": {"patient": "group"}, "integer": {"income": "group"}}.get(identifier, {})
    assert result.split.roles == expected_roles
    assert set(result.split.uncoded) >= set(expected_roles)


def test_entities_are_detected_despite_label_noise_and_missing_ids():
    table, entity = make_entity_table()
    rng = np.random.default_rng(1)
    table["y"] ^= rng.random(len(table)) < 0.02
    has_id = entity % 4 > 0
    result = design_table(table.assign(patient=table["patient"].where(has_id)))
    assert (result.split.name, result.split.by) == ("grouped", "patient")
    assert compute_intact_fraction(result, np.where(has_id, entity, -1 - table.index)) == 1
    assert len(set(result.folds[~has_id])) == len(set(result.folds))


def test_entities_are_detected_in_sample_of_large_table():
    table, entity = make_entity_table("combination", entity_count=20_000)
    table["region"] = np.random.default_rng(1).integers(200, size=20_000)[entity]
    assert compute_intact_fraction(design_table(table), entity) > 0.98


@pytest.mark.parametrize("duplicate_fraction", [0.1, 1])
@pytest.mark.parametrize("changed_columns", [["views"], ["views", "price", "x0"]])
@pytest.mark.parametrize("outcome", ["float", "rounded", "binary"])
def test_near_duplicates_share_fold(outcome, changed_columns, duplicate_fraction):
    rng = np.random.default_rng(1)
    table = make_noise_table(2000, 60, n_columns=5).assign(views=rng.integers(300, size=2000), price=rng.random(2000))
    table["y"] = OUTCOMES[outcome](table["y"])
    copies = table.sample(frac=duplicate_fraction, random_state=0)
    table = pd.concat([table, copies.assign(**{name: rng.permutation(copies[name]) for name in changed_columns})])
    assert compute_intact_fraction(design_table(table.reset_index(drop=True)), table.index) == 1


def test_copies_without_id_share_fold_beside_entities():
    table, entity = make_entity_table()
    table["patient"] = table["patient"].where(entity % 4 > 0)
    table["weight"] = np.random.default_rng(1).normal(size=len(table))
    table = pd.concat([table, table[table["patient"].isna()].head(20)])
    result = design_table(table.reset_index(drop=True))
    assert (result.split.by, compute_intact_fraction(result, table.index)) == ("patient", 1)


def test_single_copy_is_detected_by_float_outcome():
    table = make_noise_table(2000, 150, n_columns=3)
    assert design_table(pd.concat([table, table.head(1)])).split.reason.startswith("1 duplicate rows")


def test_repeated_text_shares_fold():
    rng = np.random.default_rng(0)
    texts = np.array([" ".join(f"w{word}" for word in rng.integers(500, size=8)) for _ in range(1500)])
    review = np.concatenate([np.arange(1500), rng.integers(200, size=400)])
    table = pd.DataFrame(
        {"review": texts[review], "product": rng.integers(50, size=1900), "y": (rng.random(1500) < 0.7)[review]}
    )
    assert compute_intact_fraction(design_table(table), review) == 1


@pytest.mark.parametrize("row_count", [2000, 70_000])
def test_single_copy_from_another_batch_shares_fold(row_count):
    table = make_duplicated_table(n_rows=row_count, duplicate_fraction=1 / row_count, binary=True)
    table = table.assign(batch=table.index // (row_count // 2), store=(table["size"] * 1e6).astype(int) % 40)
    result = design_table(table)
    assert compute_intact_fraction(result, table["size"]) == 1
    assert result.split.roles == {"batch": "metadata"}


@pytest.mark.parametrize("outcome", ["float", "binary"])
@pytest.mark.parametrize("level_probabilities", [np.ones(60), 1 / np.arange(1, 601)], ids=["uniform", "zipf"])
def test_category_that_determines_outcome_stays_encoded(outcome, level_probabilities):
    rng = np.random.default_rng(0)
    product = rng.choice(len(level_probabilities), 3000, p=level_probabilities / level_probabilities.sum())
    table = make_noise_table(3000, 20, n_columns=2).assign(product=np.char.add("p", product.astype(str)))
    result = design_table(table.assign(y=OUTCOMES[outcome](rng.normal(size=600))[product]))
    assert (result.split.name, result.split.uncoded) == ("stratified", {})


@pytest.mark.parametrize("outcome", ["float", "binary"])
def test_function_of_inputs_is_not_grouped(outcome):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"a": rng.integers(1000, size=3000), "b": rng.integers(70, size=3000), "c": rng.integers(70, size=3000)}
    )
    effects = rng.normal(size=70)
    for y in (table["a"] - 500.5, effects[table["b"]] - 2 * effects[table["c"]]):
        assert design_table(table.assign(y=OUTCOMES[outcome](y))).split.name == "stratified"


def test_groups_do_not_depend_on_order_or_names():
    table, _ = make_entity_table("combination")
    shuffled = table.sort_values(["y", "x"]).iloc[:, ::-1].rename(columns={"age": "batch", "town": "source"})
    reasons = [design_table(frame).split.reason for frame in (table, shuffled)]
    assert len({reason.split(" rows")[0] for reason in reasons}) == 1


def test_file_order_is_no_evidence_of_informative_groups():
    rng = np.random.default_rng(0)
    town, size = rng.integers(300, size=4500), rng.lognormal(4.7, 0.45, 4500).round()
    table = pd.DataFrame(
        {"town": np.char.add("t", town.astype(str)), "size": size, "y": size + rng.normal(0, 15, 4500)}
    )
    assert design_table(table.sort_values(["town", "size"]).assign(row=range(4500))).split.name == "stratified"


def test_messages_name_overruling_settings():
    split = design_table(make_entity_table()[0]).split
    assert "split='stratified' or roles={'patient': 'input'}" in str(split)
    assert "roles={'patient': 'input'}" in split.uncoded["patient"]


@pytest.mark.parametrize("column", ["patient", "customer"])
def test_declared_input_is_not_grouped(column):
    table = make_entity_table()[0] if column == "patient" else make_churn_table()
    split = design_table(table, roles={column: "input"}).split
    assert (split.name, split.uncoded, split.roles) == ("stratified", {}, {})


def test_copies_share_fold_despite_declared_inputs():
    table = make_duplicated_table()
    assert compute_intact_fraction(design_table(table, roles={"size": "input", "x": "input"}), table["size"]) == 1


@pytest.mark.parametrize("convert", [str, lambda level: int(level[1:]) / 7], ids=["text", "float"])
def test_declared_group_defines_folds(convert):
    table = make_noise_table(1000, 30, n_columns=2).assign(x0=lambda table: table["x0"].map(convert))
    result = design_table(table, roles={"x0": "group"})
    assert (result.split.name, result.split.by) == ("grouped", "x0")
    assert compute_intact_fraction(result, table["x0"]) == 1


def test_declared_metadata_is_ignored_when_matching_rows():
    table = make_duplicated_table(duplicate_fraction=1 / 2000, binary=True)
    table = table.assign(
        **{f"load{index}": np.random.default_rng(index).integers(900, size=2001) for index in range(6)}
    )
    roles = {f"load{index}": "metadata" if index else "id" for index in range(6)}
    assert design_table(table, roles=roles).split.reason.startswith("1 duplicate rows")
