import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table

import crossframe as cf


def test_date_coder_extracts_date_parts():
    record = cf.design(make_mixed_table(), "y", coders=["date"]).plan.prepare_record(
        {"sold": pd.Timestamp("1969-12-30 17:20")}
    )
    assert record == {"sold_elapsed": -110400, "sold_month": 12, "sold_day": 30, "sold_weekday": 1, "sold_hour": 17}


@pytest.mark.parametrize(
    ("impute", "expected_fill"),
    [("mean", 4), ("median", 2.5), (-1, -1), ({"a": 7}, 7), (lambda values, weights: values.max(), 10)],
)
def test_imputation_fills_values_without_outcome(impute, expected_fill):
    result = cf.design(
        pd.DataFrame({"a": [1, 2, 3, 10, np.inf], "b": [*"ppqq", None]}), impute=impute, coders=["clean", "missing"]
    )
    assert result.cross_frame.iloc[-1].to_dict() == {"a": expected_fill, "a_missing": 1, "b_missing": 1}
