"""Each variant of a file reads as the same table, or raises an error that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table

import crossframe as cf
from crossframe.io.write import concat_parquet_files, write_table

EXPECTED = pd.DataFrame(
    {
        "zip": ["02139", "10001", "94110", "02139"],
        "town": ["Zürich", "NA", None, 'a, "b"; c'],
        "price": [1234.5, np.nan, -0.25, 3.0],
        "count": [1, 20, 300, 4000],
        "sold": pd.to_datetime(["2024-03-25", "2024-06-02", None, "2023-12-01"]).as_unit("s"),
    }
)


def make_csv(**options):
    return EXPECTED.to_csv(index=False, **options)


def read_content(tmp_path, content, name="table.csv", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return cf.read_table(tmp_path / name, **options)


def assert_expected_table(frame):
    pd.testing.assert_frame_equal(frame.assign(sold=frame["sold"].dt.as_unit("s")), EXPECTED)


CSV_VARIANTS = {
    "plain": make_csv(),
    "semicolons and decimal commas": make_csv(sep=";", decimal=","),
    "decomposed accents": make_csv().replace("ü", "u\u0308"),
    "tabs": make_csv(sep="\t"),
    "pipes": make_csv(sep="|"),
    "all quoted": make_csv(quoting=1),
    "Windows line ends": make_csv(lineterminator="\r\n"),
    "byte-order mark": make_csv().encode("utf-8-sig"),
    "UTF-16": make_csv(sep="\t").encode("utf-16"),
    "title": "Sales report\n\n" + make_csv(),
    "title padded by a spreadsheet": "Sales report;;;;\n;;;;\n" + make_csv(sep=";"),
    "empty rows": make_csv().replace("\n", "\n\n") + ",,,,\n",
    "padded header": make_csv().replace("zip,town,", " zip , town,"),
    "trailing delimiter": make_csv().replace("\n", ",\n"),
    "day first": make_csv(date_format="%d/%m/%Y"),
    "month first": make_csv(date_format="%m/%d/%y"),
    "dotted dates": make_csv(date_format="%d.%m.%Y"),
    "named months": make_csv(date_format="%d %b %Y"),
    "thousands": make_csv().replace("1234.5", '"1,234.50"').replace("4000", '"4,000"'),
    "NA among numbers": make_csv().replace("NA,,", "NA,NA,"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_read_identically(variant, tmp_path):
    assert_expected_table(read_content(tmp_path, CSV_VARIANTS[variant]))


def test_other_formats_read_identically(tmp_path):
    assert_expected_table(read_content(tmp_path, gzip.compress(make_csv(sep="\t").encode()), "table.tsv.gz"))
    assert_expected_table(
        read_content(tmp_path, EXPECTED.to_json(orient="records", lines=True, date_format="iso"), "table.jsonl")
    )
    EXPECTED.to_excel(tmp_path / "table.xlsx", index=False, startrow=2, startcol=1)
    EXPECTED.set_axis([7, 3, 1, 2]).to_parquet(tmp_path / "table.parquet")
    EXPECTED.to_feather(tmp_path / "table.feather")
    for suffix in ("xlsx", "parquet", "feather"):
        assert_expected_table(cf.read_table(tmp_path / f"table.{suffix}"))


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a;b\n1,234;x\n5,678;y\n", "'1,234'.*Set decimal", {"decimal": ","}, 1.234),
        ("a\tb\n1.234\tx\n5.678\ty\n", "'1.234'.*Set decimal", {"decimal": "."}, 1.234),
        ("a;b\n1.234;x\n5.678;y\n", "'1.234'.*Set decimal", {"decimal": ","}, 1234),
    ],
)
def test_ambiguous_decimal_error_names_option(content, message, options, expected, tmp_path):
    with pytest.raises(cf.CrossframeError, match=message):
        read_content(tmp_path, content)
    assert read_content(tmp_path, content, **options)["a"][0] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "a,b\n" * 99 + "\0,1\n", "NUL"),
        ("t.csv", "a,b\n1,2\n3,4\n5,6,7\n8,9\n", "'5,6,7' has 3 fields"),
        ("t.csv", 'a,b\n1,2\n3,"x\n5,6\n', "never closed"),
        ("t.csv", "a\n1,5\n2,5\n", "header is unclear"),
        ("t.csv", "a,a\n1,2\n", "'a' repeat"),
        ("t.csv.gz", gzip.compress(b"a,b\n1,2\n" * 99)[:-9], "is complete"),
        ("t.parquet", "a,b\n1,2\n", "is complete"),
        ("t.xlsx", "a,b\n1,2\n", "is complete"),
        ("t.jsonl", '{"a": 1}\n[2]\n', "Line 2"),
        ("t.doc", "a", "format"),
    ],
)
def test_corrupt_file_error_names_cause(name, content, message, tmp_path):
    with pytest.raises(cf.CrossframeError, match=message):
        read_content(tmp_path, content, name)


def test_multiple_sheets_require_sheet_option(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        for sheet in ("old", "new"):
            EXPECTED.to_excel(book, sheet_name=sheet, index=False)
    with pytest.raises(cf.CrossframeError, match="Set sheet"):
        cf.read_table(tmp_path / "book.xlsx")
    assert_expected_table(cf.read_table(tmp_path / "book.xlsx", sheet="new"))


def test_read_table_uses_plan_types(tmp_path):
    days = ["25/03/2024", "02/06/2024", "03/07/2024"]
    rows = "".join(f"{('02139', '10001')[row % 2]},{days[row % 3]},{row}\n" for row in range(30))
    cf.design(read_content(tmp_path, "zip,sold,y\n" + rows), "y").plan.save(tmp_path / "plan.json")
    plan, new_content = cf.load_plan(tmp_path / "plan.json"), "zip,sold\n10001,02/06/2024\n"
    for frame in (read_content(tmp_path, new_content, plan=plan), read_content(tmp_path, new_content)):
        assert plan.prepare(frame).loc[0, ["zip_is_10001", "sold_month", "sold_day"]].tolist() == [1, 6, 2]
    assert read_content(tmp_path, new_content, plan=plan)["zip"][0] == "10001"
    with pytest.raises(cf.CrossframeError, match="'06/25/2024' in row 1"):
        plan.prepare(read_content(tmp_path, "zip,sold\n10001,06/25/2024\n", plan=plan))


def test_decimal_separator_is_per_file_and_saved_in_plan(tmp_path):
    assert read_content(tmp_path, "a\tb\n1.234\t1,5\n12.500\t2,25\n")["a"].tolist() == [1234, 12500]
    with pytest.raises(cf.CrossframeError, match="Set decimal"):
        read_content(tmp_path, 'p,a,tags\n1.5,"1,234","1,2"\n2.25,"12,500",3\n')
    plan = cf.design(
        read_content(tmp_path, "a,y\n" + "".join(f'"{row},25",{row % 7}\n' for row in range(30))), "y"
    ).plan
    assert read_content(tmp_path, 'a,b\n"1,250",x\n', plan=plan)["a"][0] == 1.25


def test_kept_columns_preserve_text(tmp_path):
    plan = cf.design(make_mixed_table().assign(id="a", v="b", n=1), "y", variables="size", keep=["id", "v", "n"]).plan
    prepared = plan.prepare(read_content(tmp_path, "size,id,v,n\n1,12E3,1.10,7\n2,NA,1.1,8\n", plan=plan))
    assert prepared[["id", "v", "n"]].to_dict("list") == {"id": ["12E3", "NA"], "v": ["1.10", "1.1"], "n": [7, 8]}
    parts = [str(tmp_path / f"{index}.parquet") for index in range(2)]
    for part, ids, sizes in zip(parts, ([1, 2], ["007", "008"]), ([1, 2], [1.5, 2]), strict=True):
        pd.DataFrame({"id": ids, "size": sizes}).to_parquet(part)
    concat_parquet_files(parts, str(tmp_path / "all.parquet"), {})
    assert pd.read_parquet(tmp_path / "all.parquet").to_dict("list") == {
        "id": ["1", "2", "007", "008"],
        "size": [1, 2, 1.5, 2],
    }


@pytest.mark.parametrize(
    "date_format", ["%m/%d/%Y %I:%M:%S %p", "%d-%b-%Y %H:%M", "%B %d, %Y %I:%M%p", "%d/%m/%y %H:%M", "%Y-%m-%d %H:%M"]
)
@pytest.mark.parametrize("missing_count", [0, 9])
def test_dates_are_detected_after_leading_missing_values(date_format, missing_count, tmp_path):
    dates = pd.date_range("2024-05-01", periods=200, freq="13h")
    content = pd.DataFrame({"when": ["NA"] * missing_count + list(dates.strftime(date_format)), "n": 1}).to_csv(
        index=False
    )
    assert read_content(tmp_path, content)["when"][missing_count:].tolist() == dates.tolist()


@pytest.mark.filterwarnings("ignore:.*read as missing")
@pytest.mark.parametrize("irregular_values", [["08"], ["1000000000000000"], ["unknown", "Unk", "refused", "tbd"]])
def test_numeric_column_tolerates_few_irregular_values(irregular_values, tmp_path):
    numbers = [row % 80 + 50 for row in range(400)]
    assert (
        read_content(tmp_path, "\n".join(["n", *map(str, numbers), *irregular_values]))["n"][:400].tolist() == numbers
    )


def test_header_with_blank_names_is_not_skipped(tmp_path):
    with pytest.warns(cf.CrossframeWarning, match="has no name"):
        assert read_content(tmp_path, ",,y\nu,v,w\nx,y,z\np,q,r\n")["y"].tolist() == ["w", "z", "r"]


def test_design_rejects_ambiguous_dates(tmp_path):
    content = "sold,y\n" + "".join(f"0{row % 9 + 1}/06/2024,{row}\n" for row in range(30))
    with pytest.raises(cf.CrossframeError, match=r"'sold'.*date_format"):
        cf.design(read_content(tmp_path, content), "y")
    assert read_content(tmp_path, content, date_format="%d/%m/%Y")["sold"][0] == pd.Timestamp("2024-06-01")


def test_csv_output_escapes_formulas(tmp_path):
    write_table([pd.DataFrame({"=a": ["=1+1", "@x", "-2", "plain"], "n": [-1, 2, 3, 4]})], str(tmp_path / "out.csv"))
    assert pd.read_csv(tmp_path / "out.csv").to_dict("list") == {
        "'=a": ["'=1+1", "'@x", "-2", "plain"],
        "n": [-1, 2, 3, 4],
    }


def test_feather_output_merges_categories(tmp_path):
    parts = [["b", "a", None], [], ["c", "a"], ["a"]]
    frames = [pd.DataFrame({"kept": pd.Series(part, dtype="string[python]").astype("category")}) for part in parts]
    write_table(frames, str(tmp_path / "out.feather"))
    column = pd.read_feather(tmp_path / "out.feather")["kept"]
    assert (column.dtype, column.dropna().tolist(), len(column)) == ("category", list("bacaa"), 6)
