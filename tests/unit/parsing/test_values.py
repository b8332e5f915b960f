"""Text is parsed identically in files, frames and records, and the plan stores the inferred formats."""

import uuid
import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import make_mixed_table, make_sales_table

import crossframe as cf

pytestmark = pytest.mark.filterwarnings("error::crossframe.CrossframeWarning")
DAYS = pd.date_range("2023-01-01", periods=60, freq="11D")
AGES = [*map(str, range(20, 77)), *["Unknown"] * 3]


@contextmanager
def expect_one_warning(*substrings):
    """Assert that exactly one CrossframeWarning is emitted, and that it contains all `substrings`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", cf.CrossframeWarning)
        yield
    messages = [str(warning.message) for warning in caught if warning.category is cf.CrossframeWarning]
    assert len(messages) == 1, messages
    assert [substring for substring in substrings if substring not in messages[0]] == []


@pytest.fixture(params=["file", "frame"])
def load_table(request, tmp_path):
    """Return a function that returns a frame either unchanged or after a CSV round trip."""

    def load_frame(frame, **options):
        if request.param == "frame":
            return frame
        frame.to_csv(tmp_path / "table.csv", index=False)
        return cf.read_table(tmp_path / "table.csv", **options)

    return load_frame


def parse_with_plan(load_table, texts, **settings):
    """Design a plan on a column of `texts`, and return the parsed numbers or dates, or None for levels."""
    frame = pd.DataFrame({"x": texts, "y": np.arange(len(texts)) % 7 + 0.5})
    options = {"types": settings["types"]} if "types" in settings else {}
    plan = cf.design(
        load_table(frame, **options), variables="x", coders=["clean", "date", "missing", "prevalence"], **settings
    ).plan
    if plan.inputs[0].type == "text":
        return None
    with warnings.catch_warnings(action="ignore", category=cf.TrainingRowsWarning):
        prepared = plan.prepare(load_table(frame, plan=plan))
    assert prepared[-5:].to_dict("records") == [plan.prepare_record({"x": text}) for text in texts[-5:]]
    name = plan.inputs[0].name
    values = prepared[name].mask(prepared.get("x_missing", prepared[name] * 0) == 1)
    return list(pd.to_datetime(values, unit="s") if plan.inputs[0].type == "date" else values)


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["$1,200.00", "($35.00)", "£12", "-$4.50"], [1200, -35, 12, -4.5]),
        (["52.5%", "-3%", "100 %", "0.25%"], [52.5, -3, 100, 0.25]),
        (["1.234,50 €", "12,00 €", "-7,5 €", "3 €"], [1234.5, 12, -7.5, 3]),
        (["USD 5", "1 200.5", "1'000", "12-"], [5, 1200.5, 1000, -12]),
        (["$1.5k", "$2M", "₹1,20,000", "\u22127"], [1500, 2e6, 120_000, -7]),
        (["1.5", "2.25", " 3", "1e-3", "\uff11\uff0e\uff18"], [1.5, 2.25, 3, 0.001, 1.8]),
        (["1:30", "26:00:05", "0:45", "-2:00"], [5400, 93_605, 2700, -7200]),
        ([f"{n}.5 kg" for n in range(20)], [n + 0.5 for n in range(20)]),
    ],
)
def test_formatted_numbers_are_parsed(texts, numbers, load_table):
    assert parse_with_plan(load_table, texts * 8) == numbers * 8


@pytest.mark.parametrize(
    "texts",
    [["512E3", "77E12", "48213"], ["02139", "10001", "94110"], ["1", "2", "X"], ["2010-11", "2011-12", "2012-13"]],
)
def test_codes_are_levels(texts, load_table):
    assert parse_with_plan(load_table, [texts[0], *texts] * 10) is None


@pytest.mark.parametrize(
    "date_format",
    [
        "%b %-d %Y", "%A, %B %-d, %Y", "%-d %B %Y", "%d-%b-%y", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%-m/%-d/%Y",
        "%a %b %d 00:00:00 UTC %Y", "%a, %d %b %Y 00:00:00 GMT", "%d%b%Y", "%Y-%m-%dT00:00:00.000Z", "%b. %d, %Y",
        "%Y %b %d", "%d. %m. %Y", "%d-%b-%y 12.00.00.000 AM", "00:00 %d/%m/%Y", "%b %d '%y", "%Y年%-m月%-d日",
        "%G-W%V-%u",
    ],
)  # fmt: skip
def test_date_formats_are_inferred(date_format, load_table):
    assert parse_with_plan(load_table, list(DAYS.strftime(date_format))) == list(DAYS)


@pytest.mark.parametrize("date_format", ["%Y-%m", "%b %Y", "%m/%Y", "%b-%y", "%YM%m", "%Y %B"])
def test_months_are_dates(date_format, load_table):
    months = pd.date_range("2019-01-01", periods=40, freq="MS")
    assert parse_with_plan(load_table, list(months.strftime(date_format))) == list(months)


def test_quarters_are_dates(load_table):
    quarters = pd.period_range("2010Q1", periods=40, freq="Q")
    assert parse_with_plan(load_table, list(quarters.strftime("Q%q %Y"))) == list(quarters.start_time)


def test_two_digit_years_form_contiguous_range(load_table):
    births = pd.date_range("1950-07-13", "1994-07-27", periods=60).normalize()
    assert parse_with_plan(load_table, list(births.strftime("%d/%m/%y"))) == list(births)


@pytest.mark.parametrize(("token", "count"), [("Still open", 2), ("today", 1), ("now", 1)])
def test_unparseable_dates_become_missing(token, count, load_table):
    with expect_one_warning("'x'", f"{count} cell", repr(token)):
        parsed = parse_with_plan(load_table, [*DAYS.strftime("%Y-%m-%d"), *[token] * count])
    assert parsed == [*DAYS, *[pd.NaT] * count]


def test_unparseable_numbers_become_missing(load_table):
    with expect_one_warning("'x'", "3 cell", "'Unknown'"):
        assert np.array_equal(parse_with_plan(load_table, AGES), [*range(20, 77), *[np.nan] * 3], equal_nan=True)


def test_unparseable_outcome_raises():
    with pytest.raises(cf.CrossframeError, match=r"'y'.*Unknown"):
        cf.design(pd.DataFrame({"x": np.arange(60) % 3, "y": AGES}), "y")


def test_unparseable_outcome_is_pending_after_read_table(tmp_path):
    """`read_table` cannot know which column is the outcome, so it warns as for any other."""
    pd.DataFrame({"x": np.arange(60) % 3, "y": AGES}).to_csv(tmp_path / "table.csv", index=False)
    with expect_one_warning("'y'", "3 cell", "'Unknown'"):
        table = cf.read_table(tmp_path / "table.csv")
    with warnings.catch_warnings(action="ignore"):
        assert list(cf.design(table, "y").cross_frame.index) == list(range(57))


def test_unknown_date_format_warns_unless_set_in_types(load_table):
    texts = list(DAYS.strftime("%Y|%m|%d"))
    with expect_one_warning("'x'", "120 values", texts[0], "types"):
        assert parse_with_plan(load_table, texts * 2) is None
    assert parse_with_plan(load_table, texts, types={"x": "%Y|%m|%d"}) == list(DAYS)


@pytest.mark.parametrize(
    ("texts", "kind", "expected"),
    [
        (["007", "010", "1E3"], "number", [7, 10, 1000]),
        (["1.5", "2.5", "1.50"], "text", None),
        (["1.234", "5.678", "9.000"], "decimal_comma", [1234, 5678, 9000]),
        (["01/02/2024", "03/02/2024"], "%d/%m/%Y", list(pd.to_datetime(["2024-02-01", "2024-02-03"]))),
        (["45292", "45300"], "date", list(pd.to_datetime(["2024-01-01", "2024-01-09"]))),
    ],
)
def test_types_setting_overrides_inference(texts, kind, expected, load_table):
    assert parse_with_plan(load_table, [*texts, texts[0]] * 10, types={"x": kind}) == (
        expected and [*expected, expected[0]] * 10
    )


def test_levels_and_column_names_match_case_insensitively(load_table):
    table = pd.DataFrame({"shop": ["North Bay", "south", "ab", "AB"] * 20, "y": [1.0, 2, 3, 4] * 20})
    with warnings.catch_warnings(action="ignore"):
        plan = cf.design(table, "y", coders=["impact"], smoothing=0).plan
    new_table = pd.DataFrame({"SHOP": ["NORTH BAY", "North Bay ", "AB", "Ab"]})
    with expect_one_warning("'Ab' beside 'ab'"):
        assert plan.prepare(load_table(new_table, plan=plan))["shop_impact"].tolist() == [-1.5, -1.5, 1.5, 0]
    assert plan.prepare_record({"Shop": "north  bay"}) == {"shop_impact": -1.5}
    with pytest.raises(cf.CrossframeError, match="no column 'shop'"):
        plan.prepare(new_table.assign(Shop="south"))


@pytest.mark.parametrize("variant", ["green.", "\uff47reen"])
def test_near_duplicate_level_warns(variant, load_table):
    table, plan = make_mixed_table(), cf.design(make_mixed_table(seed=1), "y").plan
    table.loc[:1, "colour"] = variant
    with expect_one_warning("'colour'", "2 row", f"{variant!r} beside 'green'", "kept apart"):
        cf.design(load_table(table), "y")
    with expect_one_warning("'colour'", "2 row", f"{variant!r} beside 'green'", "unseen"):
        plan.prepare(load_table(table, plan=plan))


def test_padded_levels_are_trimmed_in_files_and_frames(load_table):
    table = make_mixed_table().drop(columns="size")
    padded = table.assign(colour=table["colour"] + np.resize(["", " ", "\u00a0"], len(table)))
    pd.testing.assert_frame_equal(cf.design(load_table(padded), "y").cross_frame, cf.design(table, "y").cross_frame)


def test_prepare_warns_about_excess_unseen_levels():
    plan, new_table = cf.design(make_sales_table(3000), "y").plan, make_sales_table(400, seed=1)
    plan.prepare(new_table)
    with expect_one_warning("'shop'", "200 of 400", "'shop-"):
        plan.prepare(new_table.assign(shop=new_table["shop"].mask(new_table.index < 200, "shop-" + new_table["shop"])))


def test_outcome_with_case_variants_is_binary(load_table):
    table = make_mixed_table(kind="binary")
    table.loc[table.index[table["y"] == "yes"][:5], "y"] = "Yes"
    with expect_one_warning("'y'", "5", "'Yes'"):
        result = cf.design(load_table(table), "y")
    assert result.plan.outcome.kind == "binary"
    pd.testing.assert_frame_equal(
        result.cross_frame, cf.design(load_table(make_mixed_table(kind="binary")), "y").cross_frame
    )


def test_arrow_and_polars_types_encode_like_strings():
    names = [f"v{index}" for index in range(200)]
    string_table = pa.table({"x": names * 3, "y": np.arange(600) % 200 + np.arange(600) / 2})
    int8_dictionary = pa.dictionary(pa.int8(), pa.string())
    chunks = pa.chunked_array([pa.array(half).cast(int8_dictionary) for half in (names[:100], names[100:]) * 3])
    categorical = pl.from_arrow(string_table).cast({"x": pl.Categorical})
    ids = pa.array([uuid.UUID(int=index).bytes for index in range(200)] * 3, pa.uuid())
    expected = cf.design(string_table, "y", coders=["impact"]).cross_frame["x_impact"].to_numpy()
    for table in (
        pa.table(categorical),
        categorical.lazy(),
        string_table.set_column(0, "x", chunks),
        string_table.set_column(0, "x", ids),
    ):
        assert np.allclose(cf.design(table, "y", coders=["impact"]).cross_frame["x_impact"], expected)
