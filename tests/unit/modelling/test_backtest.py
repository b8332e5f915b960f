import numpy as np
import pandas as pd
import pytest
from helpers import make_late_label_table, make_order_table, make_policies_table

import crossframe as cf

ORDERS = make_order_table(6)
SETTINGS = {"periods": 2, "horizon": "30D", "model": "linear", "progress": False, "coders": ["clean", "impact"]}


def test_periods_match_separate_designs():
    table = ORDERS.sample(frac=1, random_state=0)
    result = cf.backtest(table, "y", **SETTINGS)
    assert result.by_period[["rows", "training_rows"]].to_numpy().tolist() == [[400, 1600], [400, 2000]]
    train, test = table[table.index < 2000], table[table.index >= 2000]
    expected = cf.design(train, "y", model="linear", coders=SETTINGS["coders"]).predict(test)["prediction"]
    assert result.predictions["prediction"][test.index].to_numpy() == pytest.approx(expected)
    skill = 1 - ((test["y"] - expected) ** 2).sum() / ((test["y"] - train["y"].mean()) ** 2).sum()
    assert result.by_period.loc[2, "skill"] == pytest.approx(skill)
    assert len(result.plot().axes) == 2


@pytest.mark.parametrize("settings", [{"label_delay": "20D"}, {"label_time": "known"}])
def test_labels_unknown_at_origin_do_not_affect_predictions(settings):
    table = ORDERS.assign(known=ORDERS["date"] + pd.Timedelta("20D")).filter([*ORDERS, *settings.values()])
    result = cf.backtest(table, "y", **SETTINGS | settings | {"periods": 1})
    is_unknown = table["date"] + pd.Timedelta("20D") >= result.by_period.loc[1, "start"]
    altered = cf.backtest(
        table.assign(y=table["y"].mask(is_unknown, -table["y"])), "y", **SETTINGS | settings | {"periods": 1}
    )
    pd.testing.assert_frame_equal(altered.predictions, result.predictions)
    assert result.by_period.loc[1, "training_rows"] == (~is_unknown).sum()


def test_missing_labels_imply_delay():
    table = make_late_label_table(8, "null").drop(columns="known")
    result = cf.backtest(table, "y", **SETTINGS | {"coders": ["clean", "logit"]})
    assert result.by_period["training_rows"].tolist() == [800, 1200]
    assert (result.by_period["auc"] > 0.7).all()


@pytest.mark.parametrize("kind", ["count", "survival"])
def test_rates_are_measured_with_exposure(kind):
    table = make_policies_table(kind)[0].assign(day=np.arange(3000) // 10)
    settings = {"duration" if kind == "survival" else "exposure": "years", "horizon": None, "label_delay": 5}
    periods = cf.backtest(table, "y", kind=kind, time="day", **SETTINGS | settings).by_period
    assert periods["skill"].to_numpy() == pytest.approx(periods["validated_skill"], abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": "date"}, "needs a time column"),
        ({"horizon": "200D"}, "precedes the first period"),
        ({"horizon": "monthly"}, "horizon cannot be 'monthly'"),
        ({"periods": 0}, "from 1 to 100 periods"),
        ({"label_delay": "100D"}, "Before period 1: No row is mature"),
    ],
)
def test_invalid_backtest_raises(settings, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.backtest(ORDERS, "y", **SETTINGS | settings)
