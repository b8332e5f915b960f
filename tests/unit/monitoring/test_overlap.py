import pytest
from helpers import make_mixed_table, make_noise_table

import crossframe as cf


@pytest.mark.parametrize("fraction", [1, 0.5])
def test_preparing_training_rows_warns(fraction):
    table = make_mixed_table(5000)
    plan = cf.design(table, "y", coders=["impact"]).plan
    with pytest.warns(cf.TrainingRowsWarning, match="cross-frame"):
        plan.prepare(table.sample(frac=fraction, random_state=0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level_count", [3, 30, 60])
def test_similar_new_rows_do_not_warn(level_count):
    plan = cf.design(make_noise_table(2000, level_count, n_columns=2), "y").plan
    assert len(plan.prepare(make_noise_table(4000, level_count, seed=1, n_columns=2))) == 4000
