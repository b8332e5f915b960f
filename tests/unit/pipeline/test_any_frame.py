import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossframe as cf

VALUE_STRATEGIES = {
    "float64": st.floats(),
    "float32": st.floats(width=32),
    "Int64": st.integers(-(2**63), 2**63 - 1) | st.integers(0, 3),
    "boolean": st.booleans(),
    "str": st.sampled_from(["a", "b", "", "1", "2024-01-05", "01/02/2024"]) | st.text(max_size=3),
    "category": st.sampled_from(["a", "b", "c"]),
    "datetime64[us]": st.datetimes(),
    "object": st.integers() | st.text(max_size=2) | st.floats() | st.booleans() | st.dates() | st.binary(max_size=2),
}


def list_values(table):
    return [value for _, values in table.items() for value in values]


# Each error pattern pattern that a generated frame may cause, and the condition on the frame that justifies it.
EXPECTED_ERRORS = {
    "has no rows": lambda table: table.empty,
    "too few for . folds": lambda table: len(table) < 3,
    "in every row": lambda table: table["outcome"].nunique() == 1,
    "needs an outcome": lambda table: True,
    "must be unique": lambda table: len(set(map(str, table))) < table.shape[1],
    "weight of zero": lambda table: not table["weight"].any(),
    "beyond the limit": lambda table: any(
        isinstance(value, float | int) and abs(value) > 1e45 for value in list_values(table)
    ),
    "which fit both|not a date like": lambda table: any(
        re.match(r"\d+[-/]\d+[-/]\d", str(value)) for value in list_values(table)
    ),
}


@st.composite
def draw_frame(draw):
    row_count = draw(st.integers(0, 14))

    def draw_column(dtype, values):
        return pd.Series(draw(st.lists(values, min_size=row_count, max_size=row_count)), dtype=dtype)

    names = draw(st.lists(st.text(max_size=3) | st.integers(0, 2), min_size=1, max_size=4))
    dtypes = [draw(st.sampled_from(sorted(VALUE_STRATEGIES))) for _ in names]
    table = pd.DataFrame(
        {
            name: draw_column(dtype, st.none() | VALUE_STRATEGIES[dtype])
            for name, dtype in zip(names, dtypes, strict=True)
        }
    )
    table["outcome"] = draw_column(
        None, draw(st.sampled_from([st.floats(-1e9, 1e9), st.booleans(), st.sampled_from("abcd")]))
    )
    table["weight"] = draw_column(float, st.sampled_from([0, 1e-9, 1, 5]))
    return table.set_axis(draw_column(int, st.integers(0, 5)))


@pytest.mark.filterwarnings("ignore::crossframe.CrossframeWarning")
@settings(max_examples=400)
@given(
    table=draw_frame(),
    options=st.fixed_dictionaries(
        {"folds": st.integers(2, 3)},
        optional={
            "outcome": st.none(),
            "weights": st.just("weight"),
            "scale": st.booleans(),
            "collar": st.just(0.2),
            "rare_count": st.just(1),
            "smoothing": st.just(0),
            "impute": st.just("median"),
            "prune": st.booleans(),
            "dtype": st.just("float32"),
            "split": st.just("leave_one_out"),
        },
    ),
)
def test_design_returns_finite_values_or_raises_expected_error(table, options, tmp_path):
    try:
        result = cf.design(table, **{"outcome": "outcome"} | options)
    except cf.CrossframeError as error:
        assert any(
            re.search(pattern, str(error)) and condition(table) for pattern, condition in EXPECTED_ERRORS.items()
        ), error
        return
    result.plan.save(tmp_path / "plan.json")
    prepared = cf.load_plan(tmp_path / "plan.json").prepare(table)
    for output in (result.cross_frame, prepared):
        assert output.index.equals(table.index)
        assert list(output) == result.plan.columns
        assert np.isfinite(output.to_numpy(float)).all()
    record = result.plan.prepare_record({name: values.iloc[0] for name, values in table.items()})
    np.testing.assert_allclose(list(record.values()), prepared.to_numpy(float)[0], rtol=1e-5, atol=1e-6)
    assert "outcome" in options or result.score_frame["significance"].between(0, 1).all()
    assert len(result.plan.drift(table).columns) >= 1
