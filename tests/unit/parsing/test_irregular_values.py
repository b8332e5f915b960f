"""Values that are easily misread: times among dates, bounds, bare lists and codes that resemble numbers."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from databases import DIALECTS, run_plan_in_database

import crossframe as cf

DATES = [f"{day:%d/%m/%Y}" for day in pd.date_range("2023-01-01", periods=200)]
NUMBERS = [f"{number:.2f}" for number in np.random.default_rng(0).uniform(0.5, 20, 200)]


def design_plan(values, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cf.CrossframeWarning)
        return cf.design(pd.DataFrame({"x": values}), **settings).plan


def read_column(values, tmp_path):
    pd.DataFrame({"x": values, "n": 1}).to_csv(tmp_path / "table.csv", index=False)
    return cf.read_table(tmp_path / "table.csv")["x"]


@pytest.mark.parametrize("dates", [DATES, [f"{day:%Y-%m-%d %H:%M}" for day in pd.date_range("2023", periods=200)]])
@pytest.mark.parametrize("time", ["11:34", "9:05", "11:34:02"])
def test_time_among_dates_is_missing_in_training_and_an_error_later(dates, time, tmp_path):
    with pytest.warns(cf.CrossframeWarning, match=f"'x'.*{time}"):
        assert read_column([*dates, time], tmp_path).isna().tolist() == [False] * 200 + [True]
    with pytest.raises(cf.CrossframeError, match=f"'x'.*{time}"):
        design_plan(dates).prepare(pd.DataFrame({"x": [dates[0], time]}))


def test_date_error_names_training_format():
    plan = design_plan([f"{month:%b-%y}" for month in pd.date_range("1960-01", periods=100, freq="MS")])
    with pytest.raises(cf.CrossframeError, match="%b-%y"):
        plan.prepare(pd.DataFrame({"x": ["Sep-63", "soon"]}))


@pytest.mark.parametrize("release_year", [2027, 2090])
def test_century_follows_the_release_and_not_the_clock(release_year, tmp_path, monkeypatch):
    monkeypatch.setattr("crossframe.parsing.date_formats.RELEASE_YEAR", release_year)
    years = read_column([f"13/07/{year}" for year in range(60, 85)], tmp_path).dt.year
    assert years.tolist() == list(range(1960, 1985) if release_year == 2027 else range(2060, 2085))


def test_bounds_are_numbers_on_their_own_side(tmp_path):
    above, at_limit, below = read_column([">20", "20", "<0.5", *NUMBERS], tmp_path)[:3]
    assert above > at_limit == 20
    assert below < 0.5
    assert [above, below] == pytest.approx([20, 0.5])


@pytest.mark.parametrize("bound_count", [2, 150])
def test_counts_with_bounds_are_numbers_however_many(bound_count, tmp_path):
    values = read_column(["<=5"] * bound_count + [str(6 + index % 40) for index in range(100)], tmp_path)
    assert values[:bound_count].tolist() == pytest.approx([5] * bound_count)


def test_bounds_give_same_values_in_frames_and_records():
    texts = [">20", "<0.5", ">= 3", "7.5"]
    plan = design_plan([*texts, *NUMBERS], coders=["clean"])
    prepared = plan.prepare(pd.DataFrame({"x": texts}))
    assert prepared["x"].tolist() == pytest.approx([20, 0.5, 3, 7.5])
    assert [plan.prepare_record({"x": text})["x"] for text in texts] == prepared["x"].tolist()


def test_new_word_is_missing_only_where_training_had_words():
    batch = pd.DataFrame({"x": ["haemolysed", *NUMBERS]})
    with pytest.warns(cf.CrossframeWarning, match="'x'.*haemolysed"):
        prepared = design_plan(["clotted", "clotted", *NUMBERS]).prepare(batch)
    assert prepared["x_missing"].tolist() == [1] + [0] * 200
    with pytest.raises(cf.CrossframeError, match="haemolysed"):
        design_plan(NUMBERS).prepare(batch)
    with pytest.raises(cf.CrossframeError, match="haemolysed"):
        design_plan(["clotted", "clotted", *NUMBERS]).prepare(pd.DataFrame({"x": ["haemolysed"] * 100 + NUMBERS[:9]}))


def make_tag_lists():
    rng, tags = np.random.default_rng(0), ["red", "big", "old", "new", "wet", "dry", "hot", "far"]
    return [list(rng.choice(tags, rng.integers(1, 4), replace=False)) for _ in range(400)]


@pytest.mark.parametrize(("template", "separator"), [("{{{}}}", ","), ("[{}]", ", ")])
def test_lists_without_quotes_are_tags(template, separator):
    lists = make_tag_lists()
    texts = [template.format(separator.join(tags)) for tags in lists]
    plan, expected = design_plan(texts), design_plan(lists).prepare(pd.DataFrame({"x": lists}))
    pd.testing.assert_frame_equal(plan.prepare(pd.DataFrame({"x": texts})), expected)
    assert plan.prepare_record({"x": texts[0]}) == expected.iloc[0].to_dict()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_sql_reads_bounds(dialect, tmp_path):
    table = pd.DataFrame({"level": [">20", "<0.5", *NUMBERS]})
    plan = cf.design(table).plan
    prepared = run_plan_in_database(dialect, plan, pa.Table.from_pandas(table), tmp_path)
    pd.testing.assert_frame_equal(prepared.astype(float), plan.prepare(table), rtol=1e-12)


def test_decimal_codes_are_levels(tmp_path):
    codes = ["007.1", "038.11", "345.10", "345.1"]
    assert read_column(codes * 50, tmp_path).unique().tolist() == codes


def make_three_class_table(effects):
    rng = np.random.default_rng(0)
    outcome = rng.integers(0, 3, 1500)
    return pd.DataFrame({"x": np.take(effects, outcome) + rng.normal(0, 0.2, 1500), "y": outcome})


def test_unordered_numeric_outcome_is_warned_about():
    with pytest.warns(cf.CrossframeWarning, match="'y'.*'x'.*kind=\"multiclass\""):
        cf.design(make_three_class_table([0, 3, 0]), "y")


@pytest.mark.parametrize(("effects", "kind"), [([0, 0.3, 0.6], "auto"), ([0, 0, 0], "auto"), ([0, 3, 0], "numeric")])
def test_ordered_or_declared_outcome_is_not_warned_about(effects, kind, recwarn):
    cf.design(make_three_class_table(effects), "y", kind=kind)
    assert not [warning for warning in recwarn if "multiclass" in str(warning.message)]
