"""The peer encoder, the models and the measure of skill that the accuracy benchmarks share."""

import lightgbm
import numpy as np
from common import list_text_columns
from sklearn import ensemble, metrics, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline

LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.08,
    "num_leaves": 31,
    "colsample_bytree": 0.7,
    "reg_lambda": 1,
    "verbose": -1,
    "n_jobs": 1,
}


def make_target_encoder(kind):
    folds = (KFold if kind == "numeric" else StratifiedKFold)(5, shuffle=True, random_state=0)
    return preprocessing.TargetEncoder(target_type="continuous" if kind == "numeric" else kind, cv=folds)


def encode_with_sklearn(train, test, outcome, kind, one_hot=False):
    x = train.drop(columns=outcome)
    text = list_text_columns(x)
    transformers = [
        (make_target_encoder(kind), text),
        (SimpleImputer(add_indicator=True), list(x.columns.difference(text))),
    ]
    if one_hot:
        encoder = preprocessing.OneHotEncoder(
            min_frequency=0.02, handle_unknown="infrequent_if_exist", sparse_output=False
        )
        transformers.append((encoder, text))
    encoder = make_column_transformer(*transformers)
    return encoder.fit_transform(fill_missing_levels(x), train[outcome]), encoder.transform(
        fill_missing_levels(test[x.columns])
    )


def fill_missing_levels(frame):
    return frame.assign(**{name: frame[name].astype("str").fillna("(missing)") for name in list_text_columns(frame)})


def compute_skill(model, x, y, train_y, kind):
    if kind == "numeric":
        return 1 - np.mean((y - model.predict(x)) ** 2) / np.mean((y - train_y.mean()) ** 2)
    probabilities = np.bincount(train_y) / len(train_y)
    return (
        1
        - metrics.log_loss(y, model.predict_proba(x), labels=range(len(probabilities)))
        / -np.log(probabilities[y]).mean()
    )


def make_linear_model(kind):
    model = RidgeCV(np.logspace(-2, 5, 15)) if kind == "numeric" else LogisticRegression(alpha=10, max_iter=500)
    return make_pipeline(preprocessing.StandardScaler(), model)


def make_lightgbm_model(kind, **extra):
    return (lightgbm.LGBMRegressor if kind == "numeric" else lightgbm.LGBMClassifier)(**LIGHTGBM_PARAMETERS | extra)


def fit_with_early_stopping(x, y, kind, **extra):
    fit_x, stop_x, fit_y, stop_y = train_test_split(x, y, test_size=1 / 7, random_state=0)
    stopping = lightgbm.early_stopping(30, verbose=False)
    return make_lightgbm_model(kind, n_estimators=600, **extra).fit(
        fit_x, fit_y, eval_X=stop_x, eval_y=stop_y, callbacks=[stopping]
    )


def fit_histogram_boosting(x, y, kind):
    model = ensemble.HistGradientBoostingRegressor if kind == "numeric" else ensemble.HistGradientBoostingClassifier
    return model(max_iter=200, learning_rate=0.08, l2_regularization=1, early_stopping=True, random_state=0).fit(x, y)


MODELS = {
    "linear": lambda x, y, kind: make_linear_model(kind).fit(x, y),
    "trees": fit_histogram_boosting,
    "lightgbm": fit_with_early_stopping,
}


def compute_model_skills(train_x, test_x, train_y, test_y, kind, models=tuple(MODELS)):
    return {name: compute_skill(MODELS[name](train_x, train_y, kind), test_x, test_y, train_y, kind) for name in models}
