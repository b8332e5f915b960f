import numpy as np
import pandas as pd
import pytest
from helpers import compute_level_mean, make_mixed_table, make_noise_table

import crossframe as cf


@pytest.mark.parametrize("center", [True, False])
def test_level_mean_coder_matches_impact_and_serves_without_user_code(center, tmp_path):
    table = make_mixed_table()[["shop", "y"]]
    result = cf.design(
        table, "y", smoothing=0, custom_coders={"mean": "helpers:compute_level_mean"}, center_custom=center
    )
    result.plan.save(tmp_path / "plan.json")
    assert "compute_level_mean" not in (tmp_path / "plan.json").read_text()
    prepared = cf.load_plan(tmp_path / "plan.json").prepare(pd.DataFrame({"shop": ["s1", None, "unseen"]}))
    np.testing.assert_allclose(
        prepared["shop_mean"], prepared["shop_impact"] + (not center) * table["y"].mean(), atol=1e-12
    )
    assert np.allclose(result.cross_frame["shop_mean"], result.cross_frame["shop_impact"]) == center


def test_numeric_coder_is_interpolated_between_knots():
    @cf.coder(takes="numbers")
    def fit_parabola(name, x, y, weights):
        return np.polyval(np.polyfit(x, y, 2), x)

    table = pd.DataFrame({"x": np.linspace(-3, 3, 900)}).assign(
        y=lambda frame: frame["x"] ** 2 + np.resize([0.5, -0.5], 900)
    )
    plan = cf.design(table, "y", custom_coders={"quadratic": fit_parabola}).plan
    values = plan.prepare(pd.DataFrame({"x": [0, 2, 50, None]}))["x_quadratic"]
    np.testing.assert_allclose(values, [-3, 1, 6, 0], atol=0.02)


def test_multiclass_outcome_gets_one_column_per_class():
    columns = cf.design(
        make_mixed_table(kind="multiclass"),
        "y",
        variables=["colour"],
        coders=[],
        custom_coders={"m": compute_level_mean},
    ).plan.columns
    assert columns == ["colour_m_a", "colour_m_b", "colour_m_c"]


def test_custom_coder_does_not_receive_held_out_rows():
    def detect_sentinel(name, x, y, weights):
        return np.full(len(y), float(42 in y.to_numpy()))

    table = make_noise_table(50, 5)
    table.loc[3, "y"] = 42
    result = cf.design(table, "y", custom_coders={"sentinel": detect_sentinel}, center_custom=False, allow_leaks=True)
    assert result.cross_frame.loc[3, "x_sentinel"] == 0
    assert result.cross_frame["x_sentinel"].sum() == 40


@pytest.mark.parametrize(
    ("coder", "message"),
    [
        (lambda name, x, y, weights: 1 / 0, "ZeroDivisionError"),
        (lambda name, x, y, weights: y[:3], r"shape \(3,\)"),
        (lambda name, x, y, weights: y * np.nan, "non-finite"),
        (lambda x: x, "must take"),
    ],
)
def test_coder_error_names_coder_column_and_fold(coder, message):
    with pytest.raises(cf.CrossframeError, match=f"'faulty' on column 'x' in fold 1 .*{message}"):
        cf.design(make_noise_table(50, 5), "y", custom_coders={"faulty": coder})
