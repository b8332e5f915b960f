import json
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table, make_noise_table

import crossframe as cf
from crossframe.report.page import render_chart


def test_scale_gives_unit_slope_in_log_odds():
    import statsmodels.api as sm

    table = make_mixed_table(kind="binary")
    with pytest.warns(cf.TrainingRowsWarning):
        scaled = cf.design(table, "y", scale=True).plan.prepare(table)
    for name in ("size", "colour_is_red", "shop_logit"):
        assert scaled[name].mean() == pytest.approx(0, abs=1e-9)
        assert sm.Logit(table["y"] == "yes", sm.add_constant(scaled[name])).fit(disp=0).params[name] == pytest.approx(
            1, abs=1e-4
        )


def test_prune_keep_and_variables_select_columns():
    table = make_mixed_table().assign(note=range(600))
    result = cf.design(table, "y", prune=True, keep=["note"])
    scores = result.score_frame
    assert result.plan.columns == [*scores["variable"][scores["recommended"]], "note"] == list(result.cross_frame)
    assert result.dropped["sold_day"].startswith("pruned")
    assert cf.design(table, "y", prune=0.5, keep=["note"]).plan.columns[:-1] == list(
        scores["variable"][scores["significance"] <= 0.5]
    )
    subset = result.plan.prepare(table[["shop", "note"]].head(), variables=["shop"], coders=["impact"])
    assert list(subset) == ["shop_impact", "note"]


def test_sparse_and_float32_output():
    dense, sparse = (
        cf.design(make_mixed_table(), "y", **settings).cross_frame
        for settings in ({}, {"sparse": True, "dtype": "float32"})
    )
    assert sparse["colour_is_red"].dtype == pd.SparseDtype("float32", 0)
    assert sparse["size"].dtype == "float32"
    np.testing.assert_allclose(sparse.to_numpy(float), dense, rtol=1e-6)


def test_id_column_is_dropped_and_not_saved(tmp_path):
    result = cf.design(make_noise_table(500, 5).assign(id=[f"id{row}" for row in range(499)] + [None]), "y")
    result.plan.save(tmp_path / "plan.json")
    assert result.dropped["id"].startswith("an ID")
    assert not result.score_frame["recommended"].any()
    assert "id7" not in json.dumps(json.loads((tmp_path / "plan.json").read_text()))


def test_constant_columns_are_dropped():
    result = cf.design(make_mixed_table().assign(one=1, same="a"), "y", time=False)
    assert result.dropped == {"one": "constant", "same": "constant"}


def test_names_are_unique_safe_and_traceable():
    table = make_noise_table(200, 2).assign(u=["v_is_w", "k"] * 100, u_is_v=["w", "w", "K", "k"] * 50)
    for name in ("x_impact", "net cost (%)", "größe", 0, "a" * 200, "[<{:,}>]"):
        table[name] = np.random.default_rng(len(str(name))).normal(size=200)
    scores = cf.design(table, "y").score_frame.set_index("variable")
    assert scores.index.str.lower().is_unique
    assert all(re.fullmatch(r"\w+", name) and len(name.encode()) < 64 for name in scores.index)
    names = ["u_is_v_is_w", "u_is_v_is_w_2", "x_impact", "x_impact_2", "net_cost", "größe", "0"]
    assert scores.loc[names, "source"].tolist() == ["u", "u_is_v", "x_impact", "x", "net cost (%)", "größe", "0"]
    with pytest.raises(cf.CrossframeError, match="'u' repeat"):
        cf.design(table.rename(columns={"x": "u"}), "y")


def test_exclude_removes_columns():
    assert cf.design(make_mixed_table(), "y", exclude=["sold", "street"]).plan.required == [
        "shop",
        "colour",
        "size",
        "code",
    ]


def test_prune_warns_on_empty_output():
    with pytest.warns(cf.CrossframeWarning, match="prune keeps no column"):
        assert cf.design(make_noise_table(300, 5, seed=1), "y", prune=True).cross_frame.shape == (300, 0)


def test_chart_escapes_column_names():
    table = make_mixed_table().rename(columns={"shop": 'Customer\'s "shop" <b>'})
    chart = render_chart(cf.design(table, "y").importance)
    assert 'Customer\'s "shop" <b>' in [text.text for text in ElementTree.fromstring(chart).iter()]
