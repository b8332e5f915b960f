import numpy as np
import pytest

from crossframe.stats.shrinkage import choose_smoothing_given_variance


@pytest.mark.parametrize("rate", [0.3, 0.01, 0.001])
def test_singleton_levels_have_negligible_likelihood_ratio(rate):
    outcome = np.arange(20_000) < rate * 20_000
    size, residual_sum = np.full((1, 1, 20_000), rate * (1 - rate)), (outcome - rate)[None, None]
    _, likelihood_ratio = choose_smoothing_given_variance(size, residual_sum, np.ones((1, 1)), allow_zero_variance=True)
    assert likelihood_ratio[0] < 1 + 0.003 * outcome.sum()
