import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import make_mixed_table

import crossframe as cf


def test_adjusted_features_match_joint_model_contributions():
    table, new_rows = make_mixed_table(2000).drop(columns="sold"), make_mixed_table(50, seed=1)
    result = cf.design(table, "y", coders=["adjusted"])
    assert list(result.cross_frame) == [f"{name}_adjusted" for name in table.columns[:-1]]
    slopes = sm.OLS(table["y"], sm.add_constant(result.cross_frame)).fit().params
    assert slopes[["shop_adjusted", "size_adjusted", "code_adjusted"]].between(0.75, 1.25).all()
    contributions = cf.design(table, "y").plan.explain(new_rows)
    np.testing.assert_allclose(result.plan.prepare(new_rows)["code_adjusted"], contributions["code"], atol=0.1)


@cf.coder(takes="numbers")
def compute_mean_by_value(name, x, y, weights):
    return y.groupby(x).transform("mean")


@pytest.mark.parametrize("direction", ["increasing", "decreasing"])
@pytest.mark.parametrize(
    ("is_binary", "settings"),
    [
        (False, {}),
        (True, {}),
        (
            False,
            {
                "coders": ["impact", "quantile", "curve", "adjusted", "joint"],
                "custom_coders": {"value_mean": compute_mean_by_value},
            },
        ),
        (True, {"coders": ["logit", "pair", "formula", "joint"]}),
    ],
)
def test_monotone_constraint_applies_to_all_features(direction, is_binary, settings):
    rng = np.random.default_rng(0)
    age, other, town = 2 * rng.integers(40, size=3000), rng.normal(size=3000), rng.choice([*"abc"], 3000)
    y = (age if direction == "increasing" else -age) / 30 + np.sin(age / 4) * (1 + other + (town == "a"))
    y += rng.normal(size=3000)
    table = pd.DataFrame({"age": age, "other": other, "town": town, "y": y > np.median(y) if is_binary else y})
    result = cf.design(table, "y", monotone={"age": direction}, **settings)
    for fixed_values in ({"other": -1.0, "town": "a"}, {"other": 1.5, "town": "b"}):
        prepared = result.plan.prepare(pd.DataFrame({"age": np.arange(-5, 90, 0.5), **fixed_values}))
        differences = prepared.drop(columns="age", errors="ignore").diff()[1:] * (
            1 if direction == "increasing" else -1
        )
        assert differences.min().min() > -1e-9
        assert differences["joint_impact"].sum() > 1
