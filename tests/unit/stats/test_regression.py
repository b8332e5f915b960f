import numpy as np
import pytest
import statsmodels.api as sm

from crossframe.stats.families import Binomial


@pytest.mark.parametrize("seed", range(12))
def test_newton_converges_under_quasi_separation(seed):
    rng = np.random.default_rng(seed)
    rare = rng.random((4, 3000)) < 0.01
    y = (rng.random(3000) < np.where(rare.any(axis=0), 0.9, 0.01)) * 1.0
    columns = rare * rng.lognormal(size=rare.shape)
    design = np.vstack([np.ones(3000), columns / columns.std(axis=1, keepdims=True)])
    coefficients = Binomial().fit_regression(design, y, np.ones(3000))
    model = sm.Logit(y, design.T)
    with np.errstate(all="ignore"):
        reference_fit = model.fit(start_params=np.zeros(5), method="bfgs", maxiter=1000, disp=False)
        assert model.loglike(coefficients) > reference_fit.llf - 0.01
