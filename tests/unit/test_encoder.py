import pickle
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import make_churn_table, make_mixed_table
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import crossframe as cf
from crossframe.encoder import EXPECTED_FAILED_CHECKS

TABLE = make_mixed_table()


X, Y = TABLE.drop(columns="y"), TABLE["y"]


@pytest.mark.filterwarnings("ignore::crossframe.CrossframeWarning")
@parametrize_with_checks([cf.CrossFrameEncoder()], expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_fit_transform_is_the_cross_frame_and_transform_is_the_plan():
    weights, groups = np.linspace(1, 2, 600), np.arange(600) % 30
    expected = cf.design(TABLE.assign(w=weights, g=groups), "y", weights="w", split="grouped", split_by="g", seed=3)
    encoder = clone(cf.CrossFrameEncoder(seed=3)).set_output(transform="pandas")
    pd.testing.assert_frame_equal(
        encoder.fit_transform(X, Y, sample_weight=weights, groups=groups), expected.cross_frame
    )
    new = make_mixed_table(30, seed=1).set_axis(range(60, 0, -2))
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(encoder)).transform(new), expected.plan.prepare(new))
    assert list(encoder.get_feature_names_out()) == expected.plan.columns


def test_encoder_works_in_column_transformer_and_grid_search():
    columns = make_column_transformer((cf.CrossFrameEncoder(), ["shop", "colour", "size", "code", "street"]))
    grid = {"columntransformer__crossframeencoder__coders": [["clean"], ["impact", "joint"]]}
    search = GridSearchCV(make_pipeline(columns, LinearRegression()), grid, cv=3).fit(X, Y)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.5


def test_sparse_output():
    matrix = cf.CrossFrameEncoder(sparse=True).fit_transform(X, Y)
    assert scipy.sparse.issparse(matrix)
    np.testing.assert_array_equal(matrix.toarray(), cf.CrossFrameEncoder().fit_transform(X, Y))


def test_arrays_align_by_position_and_indexes_must_match():
    reindexed_y, array = Y.set_axis(Y.index[::-1]), X[["colour", "size"]].to_numpy()
    encoder = cf.CrossFrameEncoder()
    np.testing.assert_array_equal(
        encoder.fit_transform(array, reindexed_y), encoder.fit_transform(X[["colour", "size"]], Y)
    )
    with pytest.raises(cf.CrossframeError, match="different indexes"):
        encoder.fit(X, reindexed_y)


def test_unknown_parameter_error_suggests_name():
    with pytest.raises(cf.CrossframeError, match="Did you mean 'folds'"):
        cf.CrossFrameEncoder(fold=3)


def test_unpickling_defaults_missing_parameter():
    encoder = cf.CrossFrameEncoder().fit(X, Y)
    del encoder.max_pairs
    pickled = pickle.dumps(encoder)
    assert set(re.findall(rb"crossframe\.[a-z_.]+", pickled)) == {b"crossframe.encoder"}
    assert clone(pickle.loads(pickled)).max_pairs == cf.Settings().max_pairs


def test_detected_split_survives_pickling():
    table = make_churn_table(400)
    encoder = cf.CrossFrameEncoder().fit(table.drop(columns="y"), table["y"])
    assert (encoder.split_.by, len(encoder.cv_.folds)) == ("customer", len(table))
    assert pickle.loads(pickle.dumps(encoder)).split_ == encoder.split_


def test_feature_names_propagate_through_array_step():
    table = make_mixed_table()[["shop", "colour", "size", "y"]].dropna()
    X, y = table.drop(columns="y"), table["y"]
    pipeline = make_pipeline(SimpleImputer(strategy="most_frequent"), cf.CrossFrameEncoder()).fit(X, y)
    names = list(pipeline.get_feature_names_out())
    assert names == list(cf.CrossFrameEncoder().fit(X, y).get_feature_names_out())
    assert "colour_x_size_impact" in names


def test_encoder_matches_design_on_categorical_outcome():
    table = make_mixed_table().assign(y=pd.Categorical(np.arange(600) % 3), same=1)
    encoder, result = cf.CrossFrameEncoder().fit(table.drop(columns="y"), table["y"]), cf.design(table, "y")
    assert encoder.plan_.outcome.kind == result.plan.outcome.kind == "multiclass"
    assert (encoder.dropped_, encoder.dropped_["same"]) == (result.dropped, "constant")
    pd.testing.assert_frame_equal(encoder.importance_, result.importance)


@pytest.mark.parametrize("kind", ["pandas", "polars"])
def test_kept_text_column_preserves_numeric_dtypes(kind):
    X, encoder = make_mixed_table().drop(columns="y"), cf.CrossFrameEncoder(keep=["street"]).set_output(transform=kind)
    for output in (encoder.fit_transform(X, make_mixed_table()["y"]), encoder.transform(X[:5])):
        assert output["size"].to_numpy().dtype == np.float64
        assert output["street"][0] == X["street"][0]
