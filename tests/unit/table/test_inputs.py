"""Edge cases in input columns: indexes, dtypes, missing values and large IDs."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import make_mixed_table

import crossframe as cf


def design_with_levels(levels, dtype=None, **settings):
    """Design on a column in which the level at index i has mean outcome i."""
    codes = np.arange(30 * len(levels)) % len(levels)
    table = pd.DataFrame(
        {
            "x": pd.Series([levels[code] for code in codes], dtype=dtype),
            "y": codes + np.resize([0.5] * len(levels) + [-0.5] * len(levels), len(codes)),
        }
    )
    return cf.design(table, "y", kind="numeric", smoothing=0, **settings)


def get_impacts(result, values, dtype=None):
    prepared = result.plan.prepare(pd.DataFrame({"x": pd.Series(values, dtype=dtype)}))["x_impact"].tolist()
    assert prepared == [result.plan.prepare_record({"x": value})["x_impact"] for value in values]
    return pytest.approx(prepared)


@pytest.mark.parametrize("index", [pd.Index([3, 1, 1, 0] * 150), pd.MultiIndex.from_product([range(300), ["a", "b"]])])
def test_pandas_index_is_preserved(index):
    table = make_mixed_table().assign(note=range(600))
    unindexed, indexed = (cf.design(frame, "y", keep="note") for frame in (table, table.set_axis(index)))
    pd.testing.assert_frame_equal(indexed.cross_frame, unindexed.cross_frame.set_axis(index))
    assert indexed.plan.prepare(table.set_axis(index).head(9)).index.equals(index[:9])


def test_numbers_match_equivalent_text_levels():
    result = design_with_levels(["1", "2", "z", "02139", "7.0"])
    assert (
        get_impacts(result, [1, 2, 2139, 7]) == get_impacts(result, [1.0, 2.0, 2139.0, 7.0]).expected == [-2, -1, 1, 2]
    )
    assert get_impacts(result, [1.0, np.nan]) == [-2, 0]


@pytest.mark.parametrize(
    ("missing", "dtype"), [(np.nan, object), (pd.NA, object), (pd.NaT, object), (pd.NA, "string"), (np.nan, float)]
)
def test_null_types_share_one_missing_level(missing, dtype):
    assert get_impacts(design_with_levels(["a", "b", None]), [missing], dtype) == [1]


def test_na_and_rare_tokens_are_ordinary_levels():
    levels = ["NA", "None", "_NA_", "rare", None]
    assert get_impacts(design_with_levels(levels, rare_count=2), [*levels, "unseen"]) == [-2, -1, 0, 1, 2, 0]


@pytest.mark.parametrize(
    "dtype", [object, "string[python]", pd.ArrowDtype(pa.string()), pd.CategoricalDtype(["z", "c", "b", "a"])]
)
def test_text_dtypes_encode_identically(dtype):
    result = design_with_levels(["a", "b", None, "c"], dtype)
    pd.testing.assert_frame_equal(result.cross_frame, design_with_levels(["a", "b", None, "c"]).cross_frame)
    assert result.plan.prepare_record({"x": "z"}) == result.plan.prepare_record({"x": "unseen"})


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 1, None], "Int8"),
        ([0, 1, None], "float32[pyarrow]"),
        ([0, 1, None], "float16"),
        ([0, 1, np.nan], "Sparse[float]"),
        ([False, True, None], "boolean"),
        ([False, True, None], object),
        ([0, 1, "n/a"], object),
        ([Decimal(0), Decimal(1), None], object),
        ([pd.Timedelta(0), pd.Timedelta(seconds=1), None], "timedelta64[ms]"),
    ],
)
def test_number_dtypes_encode_identically(values, dtype):
    pd.testing.assert_frame_equal(
        design_with_levels(values, dtype).cross_frame, design_with_levels([0.0, 1.0, None]).cross_frame
    )


def test_ids_beyond_float_precision_stay_distinct():
    assert get_impacts(design_with_levels([2**60, 2**60 + 1, 2**60 + 2]), [2**60, 2**60 + 2]) == [-1, 1]


def test_all_missing_column_is_dropped_and_monitored():
    result, new_table = (
        cf.design(make_mixed_table().assign(later=np.nan), "y"),
        make_mixed_table(50, seed=1).assign(later="text"),
    )
    assert result.dropped["later"] == "always missing"
    assert list(result.plan.prepare(new_table)) == list(result.cross_frame)
    assert result.plan.drift(new_table).drifted == ["later"]


def test_prepare_parses_numeric_text():
    plan = cf.design(make_mixed_table(), "y", variables="size").plan
    prepared = plan.prepare(pd.DataFrame({"size": ["1.5", "n/a", 2]}))
    assert (prepared["size"][[0, 2]].tolist(), prepared["size_missing"].tolist()) == ([1.5, 2], [0, 1, 0])
    with pytest.raises(cf.CrossframeError, match="'size' has 'twelve' in row 2"):
        plan.prepare(pd.DataFrame({"size": ["1", "twelve"]}))


def test_prepare_handles_changed_columns_and_empty_tables():
    plan, new_table = cf.design(make_mixed_table(), "y").plan, make_mixed_table(9, seed=1)
    pd.testing.assert_frame_equal(
        plan.prepare(new_table.iloc[:, ::-1].assign(extra=[[1]] * 9)), plan.prepare(new_table)
    )
    with pytest.raises(cf.CrossframeError, match=r"no column 'shop'.*Did you mean 'Shops'"):
        plan.prepare(new_table.rename(columns={"shop": "Shops"}))
    for empty in (new_table.head(0), pd.DataFrame(columns=new_table.columns)):
        assert plan.prepare(empty).shape == (0, len(plan.columns))
