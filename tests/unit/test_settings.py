import pytest
from helpers import compute_level_mean, make_mixed_table
from sklearn.model_selection import KFold

import crossframe as cf
from crossframe import limits


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outcome": "Y"}, "Did you mean 'y'"),
        ({"smothing": 1}, "Did you mean 'smoothing'"),
        ({"folds": 1}, "folds cannot be 1"),
        ({"coders": ["logit"]}, "does not suit a numeric outcome"),
        ({"coders": ["impct"]}, "Did you mean 'impact'"),
        ({"coders": ["impact"], "collar": 0.1}, "collar needs the clean or date or formula coder"),
        ({"custom_coders": {"joint": compute_level_mean}}, "a built-in coder's name"),
        ({"split": "given", "split_by": "code", "folds": 3}, "folds does nothing with split='given'"),
        ({"split": KFold(3), "folds": 3}, "folds does nothing"),
        ({"outcome": None, "folds": 3}, "folds needs an outcome"),
        ({"center_custom": False}, "does nothing without custom_coders"),
        ({"coders": ["impact"], "min_fraction": 0.1}, "min_fraction needs the indicator or tags coder"),
        ({"coders": ["impact"], "max_pairs": 3}, "max_pairs needs the adjusted or pair or joint coder"),
        ({"exclude": ["shpo"]}, "Did you mean 'shop'"),
        ({"exclude": ["shop"], "variables": ["shop"]}, "both exclude and variables"),
        ({"split": "time", "split_by": "code", "time": "sold"}, "name it once"),
        ({"split": "time", "time": False}, "name it once"),
        ({"split": "grouped"}, "needs split_by"),
        ({"split_by": "shop"}, "does not use split_by"),
        ({"variables": ["y"]}, "cannot also be in variables"),
        ({"outcome": None, "scale": True}, "scale needs an outcome"),
        ({"impute": {"shop": 0}}, "not a numeric input"),
        ({"custom_coders": {"a": "no.such:thing"}}, "cannot import"),
    ],
)
def test_invalid_settings_raise(keywords, message):
    with pytest.raises(cf.CrossframeError, match=message):
        cf.design(make_mixed_table(), **{"outcome": "y"} | keywords)


@pytest.mark.parametrize(
    ("limit", "keywords"),
    [
        ("MAX_COLUMNS", {}),
        ("MAX_OUTPUT_VALUES", {}),
        ("MAX_LEVEL_FOLD_SUMS", {}),
        ("MAX_FOLDS", {"split": "given", "split_by": "code"}),
        ("MAX_CUSTOM_CODER_FOLDS", {"split": "leave_one_out", "custom_coders": {"mean": compute_level_mean}}),
    ],
)
def test_exceeded_limit_raises(limit, keywords, monkeypatch):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(cf.CrossframeError, match="past the limit of 5"):
        cf.design(make_mixed_table(), "y", **keywords)
