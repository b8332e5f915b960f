"""The parity suite: frames, records, the reloaded file and each database give the same values."""

import pickle
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import get_args

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from databases import DIALECTS, run_plan_in_database
from helpers import compute_level_mean, make_listings_table, make_mixed_table
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import crossframe as cf
from crossframe.coders.registry import BUILT_IN_CODERS
from crossframe.plan.bases import Basis

SPECIAL_LEVELS = [
    "it's",
    'a "b"',
    "<b>",
    "a|b",
    "=1+1",
    "line\nbreak",
    "back\\",
    "%s ?",
    "'); DROP TABLE t; --",
    "",
    " é ",
    "NA",
    "007",
    "${env:HOME}",
    "cr\r\nlf",
    "bucket_1",
]


pytestmark = pytest.mark.filterwarnings("ignore:.*(training predicts|looks like another)")


@cf.coder(takes="numbers")
def compute_tanh_code(name, x, y, weights):
    return np.tanh(x - x.mean()) * y.std()


@cache
def make_plan(case):
    table = make_mixed_table(900, kind=case if case in ("binary", "multiclass") else "numeric").rename(
        columns={"size": 'net "size" (%)'}
    )
    table["odd"], table["flag"] = np.resize(SPECIAL_LEVELS, 900), np.arange(900) % 3 == 0
    table["y"] = table["y"] + table["code"] / 40 if case == "numeric" else table["y"]  # Neighbouring codes are alike.
    table.loc[::17, ["sold", "code"]] = None
    options = {
        "custom": {
            "custom_coders": {"mean": compute_level_mean, "bend": compute_tanh_code},
            "variables": ["odd", "code"],
            "coders": ["clean", "impact", "deviation", "quantile", "pair"],
        },
        "scaled": {"scale": True, "collar": 0.05, "rare_count": 4, "monotone": {"code": "increasing"}},
    }.get(case, {})
    coder_names = [
        coder.name
        for coder in BUILT_IN_CODERS
        if coder.name not in ("text", "impact", "logit", "deviation", "quantile")
    ]
    options = (
        {"coders": [*coder_names, "logit"]} if case in ("binary", "multiclass") else options
    )  # Text is slow in Spark.
    return cf.design(table, "y", pairs=[("odd", "code")], **options).plan


@cache
def make_listings_plan():
    formulas = {"worth": "(`price (€)` - 2 * area) / -area", "days": "sold - listed", "square": "area * area * 1e-30"}
    coders = ["text", "tags", "coordinates", "formula", "pair"]
    return cf.design(make_listings_table(), "y", formulas=formulas, coders=coders, time=False).plan


def make_rows_strategy(**columns):
    return st.lists(
        st.fixed_dictionaries({name: st.none() | values for name, values in columns.items()}), min_size=1, max_size=8
    )


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6)


NEW_ROWS = make_rows_strategy(
    shop=st.sampled_from(["s1", "s2", "s30", "S1"]) | TEXT,
    colour=st.sampled_from(["red", "blue", "mauve"]),
    street=st.sampled_from(["Mill river", "NORTH-gate", "oldtown GRÖßE", "O'Hare x"]) | TEXT,
    size=st.floats(-4, 4, allow_subnormal=False).map(lambda x: round(x, 9))
    | st.sampled_from([np.inf, -np.inf, np.nan, 1e30]),
    code=st.sampled_from([1000, 1007, 1133, 5]),
    sold=st.datetimes(pd.Timestamp("1950-01-01"), pd.Timestamp("2050-01-01")).map(
        lambda timestamp: timestamp.replace(microsecond=0)
    ),
    odd=st.sampled_from([*SPECIAL_LEVELS, "7", "é"]),
    flag=st.booleans(),
).map(
    lambda rows: [{'net "size" (%)' if name == "size" else name: value for name, value in row.items()} for row in rows]
)


TYPES = [*[pa.string()] * 3, pa.float64(), pa.int32(), pa.timestamp("us"), pa.string(), pa.bool_()]
SCHEMA = pa.schema(
    zip(["shop", "colour", "street", 'net "size" (%)', "code", "sold", "odd", "flag"], TYPES, strict=True)
)
CASES = ["numeric", "binary", "multiclass", "custom", "scaled"]


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9, atol=1e-9)


def test_cases_cover_every_coder_and_basis():
    plans = [*map(make_plan, CASES), make_listings_plan()]
    assert {item.coder for plan in plans for item in plan.features} == {item.name for item in BUILT_IN_CODERS} | {
        "mean",
        "bend",
    }
    assert any(feature.bounds for plan in plans for feature in plan.features)
    assert "neighbours" in {key.kind for plan in plans for key in plan.axes}
    assert {type(basis) for plan in plans for basis in plan.axes.values()} == {*get_args(Basis)}
    assert any(len(key.inputs) > 2 for plan in plans for key in plan.axes)


@pytest.mark.parametrize("case", CASES)
def test_frame_record_and_file_agree(case, tmp_path):
    plan = make_plan(case)
    plan.save(tmp_path / "plan.json")
    reloaded = cf.load_plan(tmp_path / "plan.json")

    @settings(max_examples=25)
    @given(NEW_ROWS)
    def check_parity(rows):
        expected = plan.prepare(pd.DataFrame(rows))
        assert np.isfinite(expected).all(axis=None)
        assert reloaded.prepare(pd.DataFrame(rows)).equals(expected)
        assert_frames_close(pd.DataFrame(map(reloaded.prepare_record, rows)), expected)

    check_parity()
    assert pickle.loads(pickle.dumps(reloaded)).columns == plan.columns


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("case", CASES)
def test_sql_agrees(case, dialect, tmp_path):
    plan, rows = make_plan(case), []

    @settings(max_examples=40, phases=[Phase.generate])
    @given(NEW_ROWS)
    def collect_rows(examples):
        rows.extend(examples)

    collect_rows()
    rows += [rows[-1] | {"odd": level} for level in SPECIAL_LEVELS]
    expected, table = plan.prepare(pd.DataFrame(rows)), pa.Table.from_pylist(rows, SCHEMA)
    also_test_inline = case == "custom" or (case == "numeric" and dialect != "spark")  # Spark is slow to parse them.
    for external_lookups in {True, not also_test_inline}:
        assert_frames_close(run_plan_in_database(dialect, plan, table, tmp_path, external_lookups), expected)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_backends_agree_on_formulas_text_tags_and_coordinates(dialect, tmp_path):
    make_listings_plan().save(tmp_path / "plan.json")
    plan, new_rows = cf.load_plan(tmp_path / "plan.json"), make_listings_table(40, seed=1).drop(columns="y")
    texts = [
        *SPECIAL_LEVELS,
        None,
        "BRIGHT, bright!!  Garden\tview",
        "GRÖßE größe",
        "とても明るい。広い",
        "...",
        "a " * 400,
    ]
    new_rows["about"] = [*texts, *new_rows["about"][len(texts) :]]
    new_rows["genres"] = ["Drama | COMEDY|drama", "|", None, "unseen", 'a"b|\\', *new_rows["genres"][5:]]
    new_rows["extras"] = [None, [], ["Pool", None, "pool"], ["x,y", "lift"], *new_rows["extras"][4:]]
    new_rows.loc[:5, "area"] = [0, np.nan, np.inf, 1e300, 1e-300, -1e-90]
    new_rows.loc[3:7, ["pickupLat", "pickup_lon"]] = [[np.nan, 5], [50, np.nan], [0, 0], [-1e300, 1e300], [90, -180]]
    new_rows.loc[8, "sold"] = None
    expected = assert_backends_agree(
        dialect, plan, pa.Table.from_pandas(new_rows), tmp_path, external_lookups=dialect != "sqlite"
    )
    assert np.isfinite(expected).all(axis=None)
    assert (expected.nunique() > 1).all()


def make_decimals(*texts):
    return pa.array([text and Decimal(text) for text in texts], pa.decimal128(25, 2))


TIMESTAMPS = [datetime(2024, 1, 1), datetime(2024, 3, 31, 10, 30), datetime(1969, 10, 27, 23, 0, 1, 500_000), None]
DURATIONS = [timedelta(seconds=5), timedelta(days=2, hours=3), timedelta(minutes=-90), None]
COLUMNS_BY_TYPE = {
    "timestamps": pa.array(TIMESTAMPS, pa.timestamp("us")),
    "zoned": pa.array(TIMESTAMPS, pa.timestamp("us", "America/New_York")),
    "dates": pa.array([date(2024, 1, 1), date(2024, 3, 31), date(1960, 5, 5), None]),
    "large": pa.array([1e16, 3e22, 1.2345678901234567e18, 12345678.0]),
    "small": pa.array([1e-7, 0.1 + 0.2, 0.3, float("nan")]),
    "single": pa.array([0.1, 2.7, -3.0, None], pa.float32()),
    "decimals": make_decimals("1.50", "2.00", "-2.25", None),
    "ids": pa.array([Decimal(2**60 + step) for step in range(4)], pa.decimal128(25, 0)),
    "integers": pa.array([-1, 0, 70_000, None], pa.int64()),
    "truths": pa.array([True, False, True, None]),
    "spans": pa.array(DURATIONS, pa.duration("us")),
}


def design_plan_on(values, **options):
    """Design a plan in which each row of `values` has a distinct mean outcome."""
    index = np.arange(60 * len(values)) % len(values)
    table = values.take(index).append_column("y", [index + np.random.default_rng(0).normal(0, 0.3, len(index))])
    return cf.design(table, "y", time=False, split="random", allow_leaks=True, **options).plan


def assert_backends_agree(dialect, plan, new_rows, directory, **options):
    expected = plan.prepare(new_rows).to_pandas()
    assert_frames_close(pd.DataFrame(map(plan.prepare_record, new_rows.to_pylist())), expected)
    assert_frames_close(run_plan_in_database(dialect, plan, new_rows, directory, **options), expected)
    return expected


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("as_levels", [False, True])
def test_backends_agree_on_every_column_type(as_levels, dialect, tmp_path):
    # Records and SQLite have no float32. SQLite also has no intervals or long decimals.
    unsupported_columns = ["spans", "ids"] if dialect == "sqlite" else []
    new_rows = pa.table(COLUMNS_BY_TYPE).drop_columns(["single", *unsupported_columns])
    plan = design_plan_on(
        new_rows, categorical=new_rows.column_names if as_levels else [], coders=["impact", "clean", "date", "missing"]
    )
    expected = assert_backends_agree(dialect, plan, new_rows, tmp_path)
    assert {name for feature in plan.features for name in feature.columns} == {*new_rows.column_names}
    assert not as_levels or (expected.filter(like="_impact").nunique() >= 3).all()
    if dialect != "sqlite":
        new_rows = pa.table(COLUMNS_BY_TYPE).select(["single"])
        plan = design_plan_on(new_rows, categorical=["single"] if as_levels else [])
        assert_frames_close(run_plan_in_database(dialect, plan, new_rows, tmp_path), plan.prepare(new_rows).to_pandas())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_levels_match_despite_case_and_spacing(dialect, tmp_path):
    levels = ["North Bay", "Zürich", "ΟΔΟΣ", "İzmir", "Люди", "abc", "ABC", None]
    variants = [
        "NORTH BAY",
        "North Bay ",
        "\tnorth \u00a0 bay",
        "ZU\u0308RICH",
        "οδοσ",
        "izmir",
        "ЛЮДИ",
        "abc ",
        "ABC",
    ]
    plan = design_plan_on(pa.table({"x": levels}), coders=["impact"])
    actual = assert_backends_agree(dialect, plan, pa.table({"x": [*variants, " ", "Abc", "NorthBay"]}), tmp_path)[
        "x_impact"
    ]
    level_impacts = [plan.prepare_record({"x": level})["x_impact"] for level in [*levels, "unseen"]]
    assert actual.tolist() == [level_impacts[index] for index in (0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 8)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_case_insensitive_collation_does_not_duplicate_rows(dialect, tmp_path):
    new_rows = pa.table({"x": ["abc", "ABC", "x"]})
    collation = {"postgres": "case_insensitive", "spark": "UTF8_LCASE"}.get(dialect, "NOCASE")
    assert_backends_agree(
        dialect, design_plan_on(new_rows, coders=["impact"]), new_rows, tmp_path, view=f"x COLLATE {collation} AS x"
    )


@pytest.mark.parametrize("dialect", DIALECTS)
def test_backends_parse_formatted_numbers(dialect, tmp_path):
    texts = {
        "price": ["$1,200.00", "($35.00)", "£12", "-$4.50", "n/a", None, "7", "1e-3"],
        "share": ["52.5%", "-3%", "100 %", "0.5%", "", "7%", "8%", "9%"],
        "age": ["31", "45", "Unknown", "7", "8.5", "90", "12", "13"],
        "euros": ["1.234,50 €", "12,5", "3", "-0,25", "-", "1.000.000", "5,125", "6"],
    }
    new_rows = pa.table(texts)
    with pytest.warns(cf.CrossframeWarning, match="Unknown"):
        plan = design_plan_on(new_rows, coders=["clean", "missing"])
    assert assert_backends_agree(dialect, plan, new_rows, tmp_path).loc[:1, list(texts)].values.tolist() == [
        [1200, 52.5, 31, 1234.5],
        [-35, -3, 45, 12.5],
    ]
    assert_backends_agree(dialect, plan, pa.table(dict.fromkeys(texts, (1234.567, -1.5))), tmp_path)
    with pytest.raises(Exception, match="12x"):
        run_plan_in_database(dialect, plan, pa.table(dict.fromkeys(texts, ("12x",))), tmp_path)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_backends_agree_on_extreme_magnitudes(dtype, dialect, tmp_path):
    new_rows = pa.table({"x": [1.7e308, -1.7e308, 1e39, 1e-60, 0.001]})
    plan = design_plan_on(
        pa.table({"x": [-0.002, -0.001, 0, 0.001, 0.002]}), coders=["clean"], scale=dtype == "float64", dtype=dtype
    )
    expected = plan.prepare(new_rows).to_pandas()
    assert np.isfinite(expected).all(axis=None)
    assert np.allclose(pd.DataFrame(map(plan.prepare_record, new_rows.to_pylist())), expected, rtol=1e-9, atol=0)
    assert np.allclose(run_plan_in_database(dialect, plan, new_rows, tmp_path), expected, rtol=1e-6, atol=1e-40)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_output_type_matches_polars_or_arrow_input(convert):
    table, new_rows = make_mixed_table().assign(note="a"), make_mixed_table(20, seed=1).assign(note="b")
    expected, result = (cf.design(item, "y", keep=["note"]) for item in (table, convert(table)))
    prepared = result.plan.prepare(convert(new_rows))
    assert type(result.cross_frame) is type(prepared) is type(convert(new_rows))
    assert_frames_close(result.cross_frame.to_pandas(), expected.cross_frame)
    assert_frames_close(prepared.to_pandas(), expected.plan.prepare(new_rows))


def test_record_with_absent_column_or_invalid_value_raises():
    plan = cf.design(make_mixed_table(), "y", variables=["size", "shop"]).plan
    with pytest.raises(cf.CrossframeError, match="lacks 'shop'"):
        plan.prepare_record({"size": 1})
    with pytest.raises(cf.CrossframeError, match="'size' has 'twelve'"):
        plan.prepare_record({"size": "twelve", "shop": None})


@pytest.mark.parametrize("convert", [pd.DataFrame.copy, pl.from_pandas])
def test_single_row_matches_batch(convert):
    plan = cf.design(make_mixed_table().assign(note="kept"), "y", keep="note", dtype="float32").plan
    new_rows = make_mixed_table(30, seed=2).assign(note="kept").set_axis(range(30, 0, -1))
    rows = [plan.prepare(convert(new_rows[index : index + 1])) for index in range(30)]
    if convert is pl.from_pandas:
        rows = [row.to_pandas().set_axis([label]) for row, label in zip(rows, new_rows.index, strict=True)]
    pd.testing.assert_frame_equal(pd.concat(rows), plan.prepare(new_rows))
    with pytest.warns(cf.CrossframeWarning, match="'red.'"):
        plan.prepare(new_rows[:1].assign(colour="red."))
    with pytest.raises(cf.CrossframeError, match="'big' in row 1"):
        plan.prepare(new_rows[:1].assign(size="big"))
