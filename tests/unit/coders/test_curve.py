import numpy as np
import pandas as pd
from helpers import make_mixed_table

import crossframe as cf


def test_curve_fits_nonlinear_effect_and_respects_monotone_constraint():
    table, grid = make_mixed_table(3000)[["size", "y"]], pd.DataFrame({"size": np.linspace(-2.5, 2.5, 51)})
    result = cf.design(table, "y")
    assert np.corrcoef(result.plan.prepare(grid)["size_curve"], grid["size"] ** 2)[0, 1] > 0.9
    assert result.importance.loc[0, "variable"] == "size_curve"
    increasing = cf.design(table, "y", monotone={"size": "increasing"}).plan.prepare(grid)["size_curve"]
    assert increasing.diff().min() >= 0 < increasing.diff().max()
