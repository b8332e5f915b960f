import lightgbm
import numpy as np
import pytest
from helpers import make_churn_table, make_mixed_table, make_panel_table
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_predict

import crossframe as cf


def test_cv_works_with_scikit_learn_and_lightgbm():
    table = make_churn_table(400)
    result = cf.design(table, "y")
    for train, test in result.cv:
        assert len(set(result.folds[test])) == 1
        assert not set(table["customer"][train]) & set(table["customer"][test])
    assert len(cross_val_predict(Ridge(), result.cross_frame, table["y"], cv=result.cv)) == len(table)
    assert GridSearchCV(Ridge(), {"alpha": [1, 9]}, cv=result.cv).fit(result.cross_frame, table["y"]).n_splits_ == 5
    parameters = {"objective": "binary", "metric": "auc", "verbose": -1, "num_threads": 1}
    aucs = lightgbm.cv(parameters, lightgbm.Dataset(result.cross_frame, table["y"]), 10, folds=result.cv)
    assert aucs["valid auc-mean"][-1] < 0.55


def test_time_split_cv_validates_on_later_rows():
    table = make_panel_table()
    splits = list(cf.design(table, "y", split="time").cv)
    assert len(splits) == 4
    assert all(table["date"][train].max() < table["date"][test].min() for train, test in splits)


def test_cv_rejects_wrong_row_count_and_missing_outcome():
    with pytest.raises(cf.CrossframeError, match="600 rows, but there are 50"):
        cf.design(make_mixed_table(), "y").cv.split(np.zeros((50, 2)))
    with pytest.raises(cf.CrossframeError, match="Design with an outcome"):
        cf.design(make_mixed_table()).cv.split()
