import numpy as np
import pandas as pd
import pytest

import crossframe as cf

SETTINGS = {"kind": "count", "exposure": "years", "model": "linear", "coders": ["adjusted"]}
TRADES = [f"{adjective} {trade}" for adjective in ("junior", "senior", "retired", "trainee") for trade in range(30)]


def make_policies(rows=6000, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "area": random.choice(["town", "country", "coast", None], rows),
            "trade": random.choice(TRADES, rows),
            "age": random.integers(18, 80, rows),
            "power": np.where(random.random(rows) < 0.1, np.nan, random.gamma(5, 20, rows)),
            "group": random.integers(12, size=rows),
            "years": random.uniform(0.1, 3, rows),
        }
    )
    link = 0.5 * (table["area"] == "town") - table["age"] / 50 + table["power"].fillna(0) / 200
    link += 0.6 * table["trade"].str.startswith("trainee") + 0.5 * (table["group"] % 3 == 0)
    return table.assign(claims=random.poisson(np.exp(link) * table["years"]))


def find_rating_rows(rows, value):
    """The documented lookup: the value's own row, or else its range, or else (other) with the substrings in it."""
    if pd.isna(value):
        matches = rows[rows["level"] == "(missing)"]
    elif isinstance(value, str):
        matches = rows[rows["level"] == value]
    else:
        matches = rows[(rows["low"] == value) & (rows["high"] == value)]
        matches = matches if len(matches) else rows[(rows["low"] < value) & (value <= rows["high"])]
    other = rows[rows["level"] == "(other)"]
    text = "^" + str(value).lower().replace(" ", "").replace("-", "")
    return matches if len(matches) else other[[pd.isna(part) or part in text for part in other["contains"]]]


def multiply_relativities(rating, table):
    product = rating["relativity"].iloc[0]
    for column, rows in rating[1:].groupby("column"):
        product = product * np.array([find_rating_rows(rows, value)["relativity"].prod() for value in table[column]])
    return product


@pytest.mark.parametrize(
    "settings", [{}, {"monotone": {"age": "decreasing"}, "scale": True}, {"kind": "amount", "weights": "age"}]
)
def test_product_is_the_prediction(settings):
    policies = make_policies()
    result = cf.design(policies, "claims", **SETTINGS | settings)
    rating, new_rows = result.rating_table(), make_policies(150, seed=1).drop(columns="years")
    new_rows.loc[:2, ["area", "trade", "age", "group"]] = ["moon", "trainee pilot", 99, 50]
    expected = result.predict(new_rows)["prediction"]
    np.testing.assert_allclose(multiply_relativities(rating, new_rows), expected, rtol=1e-10)

    exposure = policies["years"] * policies.get(settings.get("weights"), 1)
    np.testing.assert_allclose(rating.groupby("column")["exposure"].sum(), exposure.sum())
    assert rating.set_index("level").loc["town", "exposure"] == pytest.approx(
        exposure[policies["area"] == "town"].sum()
    )
    assert (rating.loc[rating[1:].groupby("column")["exposure"].idxmax(), "relativity"] == 1).all()
    if "monotone" in settings:
        relativities = rating.query("column == 'age' and level != '(missing)'")["relativity"]
        assert relativities.is_monotonic_decreasing
        assert relativities.max() > 2 * relativities.min()


def test_product_over_date_parts_is_the_odds():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=6000), "D")})
    table = table.assign(area=random.choice([*"ab"], 6000))
    table["y"] = random.random(6000) < 0.1 + 0.2 * (table["sold"].dt.day_of_week == 5) + 0.1 * (table["area"] == "a")
    result = cf.design(table, "y", model="linear", coders=["adjusted"], time=False)
    rating, rows = result.rating_table(), table[:40].assign(sold=lambda t: t["sold"] + pd.Timedelta(days=1))
    dates = rows["sold"].dt
    parts = {"sold_weekday": dates.day_of_week, "sold_month": dates.month, "sold_day": dates.day}
    odds = multiply_relativities(rating, rows.assign(sold=(rows["sold"] - pd.Timestamp(0)).dt.total_seconds(), **parts))
    assert {"sold", "sold_weekday"} <= set(rating["column"])
    np.testing.assert_allclose(odds / (1 + odds), result.predict(rows)["probability_True"], rtol=1e-10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "has no model"),
        ({"model": "lightgbm"}, "'lightgbm' is not a product"),
        ({"coders": ["adjusted", "clean"]}, "uses the coders 'clean'"),
        ({"kind": "numeric", "exposure": None}, 'set kind="count"'),
    ],
)
def test_other_models_are_refused(settings, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.design(make_policies(500), "claims", **SETTINGS | settings).rating_table()
