"""A reduced run of benchmarks/calibration.py: error rates on noise, and power on weak effects, with all defaults.

The effects are sized so that power is moderate, where it is most sensitive to a threshold.
"""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import crossframe as cf

ROW_COUNT = 600
NULL_TABLE_COUNT = 12
STRUCTURES = ("independent rows", "day effects", "duplicates", "groups")


def make_inputs(rng, row_count, column_count):
    """Return `column_count` independent inputs of each type."""
    columns = {}
    for index in range(column_count):
        columns[f"float{index}"] = rng.normal(size=row_count)
        columns[f"integer{index}"] = rng.integers(20, size=row_count)
        columns[f"text{index}"] = np.char.add("v", rng.integers((4, 12, 60)[index % 3], size=row_count).astype(str))
    return pd.DataFrame(columns)


def make_null_table(structure, is_binary, rng):
    """Return a table in which no input predicts the outcome of a new day, group or row."""
    table, y = make_inputs(rng, ROW_COUNT, 4), rng.normal(size=ROW_COUNT)
    cluster = np.arange(ROW_COUNT) // 6
    if structure in ("day effects", "groups"):  # A third of the inputs are constant within a cluster.
        table = table.assign(**{name: table[name].to_numpy()[cluster] for name in table.columns[-4:]})
    if structure == "day effects":
        table["date"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(cluster, "D")
        y += rng.normal(size=ROW_COUNT)[cluster]
    elif structure == "groups":
        table["customer"], y = np.char.add("c", cluster.astype(str)), y[cluster]
    table["y"] = y > 0.5 if is_binary else y
    if structure == "duplicates":
        table = pd.concat([table, table[: ROW_COUNT // 2]])
    return table.sample(frac=1, random_state=rng, ignore_index=True)


def design_tables(tables):
    """Return the tables' score frames as one, with each table's index in `table`."""
    return pd.concat(cf.design(table, "y").score_frame.assign(table=index) for index, table in enumerate(tables))


@cache
def compute_null_scores(structure):
    rng = np.random.default_rng(STRUCTURES.index(structure))
    return design_tables(make_null_table(structure, index % 2, rng) for index in range(NULL_TABLE_COUNT)).assign(
        structure=structure
    )


@pytest.fixture(scope="module")
def null_scores():
    return pd.concat(map(compute_null_scores, STRUCTURES))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_false_positive_rate_by_structure(structure):
    scores = compute_null_scores(structure)
    assert (scores.significance < 0.05).mean() < 0.08
    assert scores.table[scores.recommended].nunique() <= 2


def test_overall_false_positive_rate(null_scores):
    """The tests are conservative, and the lower bound keeps them from becoming more so."""
    assert 0.018 < (null_scores.significance < 0.05).mean() < 0.055
    assert (null_scores.significance < 0.01).mean() < 0.016
    assert null_scores.groupby(["structure", "table"]).recommended.any().sum() <= 4


# The maximum number of false discoveries per table, which has 8 numeric inputs and 66 pairs of inputs.
MAX_FALSE_DISCOVERIES = {"number": 0.35, "pair": 0.5, "formula": 0.1}
CODERS_BY_STEP = {"number": ["curve", "impact", "logit"], "pair": ["pair"], "formula": ["formula"]}


@pytest.mark.parametrize("step", CODERS_BY_STEP)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_false_discoveries_by_selection_step(structure, step):
    scores = compute_null_scores(structure)
    is_text = scores.source.str.fullmatch(r"text\d|customer")  # Text is encoded without a test.
    discoveries = scores[scores.coder.isin(CODERS_BY_STEP[step]) & ~is_text].drop_duplicates(["table", "source"])
    assert len(discoveries) / NULL_TABLE_COUNT <= MAX_FALSE_DISCOVERIES[step]


def standardize_values(values):
    return (values - values.mean()) / values.std()


def draw_level_effects(values, rng):
    codes = pd.factorize(values)[0]
    return rng.normal(size=codes.max() + 1)[codes]


# For each effect: the coder and source that should detect it, its norm in noise standard deviations, and its shape.
EFFECTS = {
    "linear": ("clean", "float0", 3.2, lambda table, rng: table.float0),
    "text levels": ("impact", "text1", 5.0, lambda table, rng: draw_level_effects(table.text1, rng)),
    "integer levels": ("impact", "integer0", 6.0, lambda table, rng: draw_level_effects(table.integer0, rng)),
    "curve": ("curve", "float1", 4.8, lambda table, rng: table.float1.abs()),
    "pair": ("pair", "text0 x text3", 6.8, lambda table, rng: (table.text0 < "v2") ^ (table.text3 < "v2")),
    "formula": ("formula", "float2 x float3", 8.0, lambda table, rng: np.sign(table.float2 / table.float3 - 1)),
}


@pytest.fixture(scope="module")
def effect_scores():
    rng = np.random.default_rng(10)

    def make_table():
        table = make_inputs(rng, 2 * ROW_COUNT, 4)
        signal = sum(norm * standardize_values(shape(table, rng)) for *_, norm, shape in EFFECTS.values())
        return table.assign(y=signal / np.sqrt(len(table)) + rng.normal(size=len(table)))

    return design_tables(make_table() for _ in range(24))


# The minimum fractions of tables in which the effect's column is derived, and in which it is recommended.
MIN_POWER = {
    "linear": (1, 0.3),
    "text levels": (1, 0.25),
    "integer levels": (0.5, 0),
    "curve": (0.5, 0),
    "pair": (0.4, 0),
    "formula": (0.6, 0),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_power_on_weak_effect(effect, effect_scores):
    (coder, source, *_), (min_selected, min_recommended) = EFFECTS[effect], MIN_POWER[effect]
    has_source = effect_scores.source.str.split(" x ").map(set) == set(source.split(" x "))
    scores, table_count = effect_scores[has_source & (effect_scores.coder == coder)], effect_scores.table.nunique()
    assert scores.table.nunique() / table_count >= min_selected
    assert scores.table[scores.recommended].nunique() / table_count >= min_recommended


def test_recommendations_control_false_discovery_rate_at_five_percent(effect_scores):
    for _, scores in effect_scores[effect_scores.moves].groupby("table"):
        assert scores.recommended.tolist() == (stats.false_discovery_control(scores.significance) <= 0.05).tolist()
