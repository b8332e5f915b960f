"""Files as spreadsheets, R, Spark and Polars save them."""

import csv
from datetime import datetime

import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import crossframe as cf

pytestmark = pytest.mark.filterwarnings("error::crossframe.CrossframeWarning")
TABLE = pd.DataFrame(
    {
        "region": [name for name in ("North", "South", "West") for _ in range(10)],
        "size": [index + 0.5 for index in range(30)],
        "sold": [index * 7 % 11 for index in range(30)],
    }
)
ROWS = TABLE.to_numpy().tolist()


def save_workbook(path, rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(path)
    return path


def read_text(text, tmp_path, **options):
    (tmp_path / "table.txt").write_text(text)
    return cf.read_table(tmp_path / "table.txt", **options)


def test_merged_cells_fill_their_rows(tmp_path):
    path = save_workbook(tmp_path / "t.xlsx", [list(TABLE), *ROWS], ["A2:A11", "A12:A21", "A22:A31"])
    pd.testing.assert_frame_equal(cf.read_table(path), TABLE)


@pytest.mark.parametrize("layout", ["merged", "repeated", "blank csv", "repeated csv"])
def test_two_header_rows_name_the_columns(layout, tmp_path):
    upper = ["region", "2023", "2023", "2024", "2024"] if "repeated" in layout else ["region", "2023", "", "2024", ""]
    rows = [upper, ["", "size", "sold", "size", "sold"], *([*row, *row[1:]] for row in ROWS)]
    if "csv" in layout:
        table = read_text("".join(",".join(map(str, row)) + "\n" for row in rows), tmp_path)
    else:
        table = cf.read_table(
            save_workbook(tmp_path / "t.xlsx", rows, ["A1:A2", "B1:C1", "D1:E1"] * (layout == "merged"))
        )
    expected = TABLE[["region", "size", "sold", "size", "sold"]]
    pd.testing.assert_frame_equal(
        table, expected.set_axis(["region", "2023 size", "2023 sold", "2024 size", "2024 sold"], axis=1)
    )


@pytest.mark.parametrize(
    "notes", [[["Sales by region"], ["Prepared by", "Finance", "March"], []], [["Report"], [], ["Draft", "v2"], []]]
)
def test_notes_around_a_table_are_skipped(notes, tmp_path):
    rows = [*notes, list(TABLE), *ROWS, [], ["Checked"], ["Figures", "are", "provisional"]]
    path = save_workbook(tmp_path / "t.xlsx", rows)
    for options in ({}, {"skip_rows": len(notes)}):
        with pytest.warns(cf.CrossframeWarning, match="Left out 2 row.*'Checked'"):
            pd.testing.assert_frame_equal(cf.read_table(path, **options), TABLE)


def test_formulas_with_no_result_are_refused(tmp_path):
    rows = [[*TABLE, "total"], *([*row, f"=B{index}*C{index}"] for index, row in enumerate(ROWS, 2))]
    with pytest.raises(cf.CrossframeError, match=r"30 formula.* D2\..*recalculate it, and save"):
        cf.read_table(save_workbook(tmp_path / "t.xlsx", rows))


def test_hidden_sheet_is_read_only_by_name(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        TABLE.to_excel(writer, sheet_name="Data", index=False)
        TABLE[:5].to_excel(writer, sheet_name="Lookup", index=False)
        writer.sheets["Lookup"].sheet_state = "hidden"
    pd.testing.assert_frame_equal(cf.read_table(tmp_path / "t.xlsx"), TABLE)
    assert len(cf.read_table(tmp_path / "t.xlsx", sheet="Lookup")) == 5


def test_dates_that_a_spreadsheet_swapped_are_warned_about(tmp_path):
    days = pd.date_range("2023-01-01", periods=120)
    rows = [[datetime(2023, day.day, day.month) if day.day <= 12 else f"{day:%d/%m/%Y}", 1] for day in days]
    with pytest.warns(cf.CrossframeWarning, match="'sold' has 48 date cells.*'13/01/2023'.*as text"):
        cf.read_table(save_workbook(tmp_path / "t.xlsx", [["sold", "n"], *rows]))


@pytest.mark.parametrize("period", [2, 10])
def test_omitted_last_field_is_missing(period, tmp_path):
    expected = TABLE.assign(note=["late" if index % period == 1 else None for index in range(30)])
    pd.testing.assert_frame_equal(read_text(expected.to_csv(index=False).replace(",\n", "\n"), tmp_path), expected)


@pytest.mark.parametrize("region", ["North", "New North"])
@pytest.mark.parametrize("layout", ["separated", "aligned", "R"])
def test_spaces_separate_or_align_columns(layout, region, tmp_path):
    table = TABLE.replace("North", region)
    text = {
        "separated": table.to_csv(sep=" ", index=False),
        "aligned": table.to_string(index=False),
        "R": table.rename(str).to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    }[layout]
    if layout == "R":
        with pytest.warns(cf.CrossframeWarning, match="saved row index"):
            pd.testing.assert_frame_equal(read_text(text, tmp_path), table)
    else:
        pd.testing.assert_frame_equal(read_text(text, tmp_path), table)


def test_title_above_space_separated_columns_is_skipped(tmp_path):
    pd.testing.assert_frame_equal(read_text(f"Weekly sales\n\n{TABLE.to_csv(sep=' ', index=False)}", tmp_path), TABLE)


def test_tabs_and_aligning_spaces_may_be_mixed(tmp_path):
    text = "".join(f'{size}   {sold}\t"{region}"\n' for region, size, sold in ROWS)
    table = read_text(text, tmp_path, header=False).set_axis(["size", "sold", "region"], axis=1)
    pd.testing.assert_frame_equal(table[TABLE.columns], TABLE)


@pytest.mark.parametrize("options", [{}, {"delimiter": " "}])
def test_two_spaces_enclose_an_empty_field_unless_columns_are_aligned(options, tmp_path):
    table = TABLE.assign(size=TABLE["size"].mask(TABLE.index % 4 == 1))
    for text in (table.to_csv(sep=" ", index=False), table.to_string(index=False, na_rep="")):
        pd.testing.assert_frame_equal(read_text(text, tmp_path, **options), table)


def test_names_with_spaces_stay_one_column(tmp_path):
    assert read_text("full name\nAda King\nAlan Turing\n", tmp_path).to_dict("list") == {
        "full name": ["Ada King", "Alan Turing"]
    }


@pytest.mark.parametrize("row_count", [3, 5000])
def test_backslash_escapes_quotes(row_count, tmp_path):
    table = read_text("note,n\n" + "plain,1\n" * row_count + '"the \\"big\\" one",2\n', tmp_path)
    assert table["note"].iloc[-1] == 'the "big" one'


def test_backslash_that_ends_a_quoted_path_is_no_escape(tmp_path):
    table = read_text("path,n\n" + '"C:\\data\\",1\n"D:\\a,b\\",2\n' * 5, tmp_path)
    assert table["path"][:2].tolist() == ["C:\\data\\", "D:\\a,b\\"]


def test_spark_directory_and_file_uri_are_read(tmp_path):
    (directory := tmp_path / "my output.csv").mkdir()
    (directory / "_SUCCESS").touch()
    for index in range(2):
        TABLE[15 * index : 15 * (index + 1)].to_csv(directory / f"part-0000{index}-c000.csv", index=False)
        (directory / f".part-0000{index}-c000.csv.crc").write_bytes(b"crc\0")
    for path in (directory, directory.as_uri()):
        pd.testing.assert_frame_equal(cf.read_table(path), TABLE)
    pd.testing.assert_frame_equal(cf.read_table((directory / "part-00000-c000.csv").as_uri()), TABLE[:15])


def test_polars_ipc_lists_are_tags(tmp_path):
    lists = [["red", "big"], ["red"], [], ["old", "big"]] * 50
    pl.DataFrame({"tags": lists}).write_ipc(tmp_path / "t.ipc")
    pd.testing.assert_frame_equal(
        cf.design(cf.read_table(tmp_path / "t.ipc")).cross_frame, cf.design(pd.DataFrame({"tags": lists})).cross_frame
    )


TEXTS = st.from_regex(r"""[A-Zé][a-z]{2,5}(?:(?:[,;|'"\t ]|, |\n)[a-z]{2,5}){0,2}x""", fullmatch=True)
CELLS = {
    "text": TEXTS,
    "count": st.integers(-999, 999),
    "amount": st.integers(-9999, 9999).map(lambda number: number + 0.25),
    "day": st.dates(datetime(1990, 1, 1).date(), datetime(2030, 1, 1).date()).map(
        lambda day: pd.Timestamp(day).as_unit("us")
    ),
}


@st.composite
def draw_table(draw):
    row_count = draw(st.integers(4, 12))
    kinds = ["count", *draw(st.lists(st.sampled_from(list(CELLS)), min_size=2, max_size=4))]
    columns = {
        f"{kind}_{'abcde'[index]}": draw(st.lists(CELLS[kind], min_size=row_count, max_size=row_count))
        for index, kind in enumerate(kinds)
    }
    table = pd.DataFrame(columns)
    table.iloc[:, 0] = range(row_count)
    missing_rows = draw(st.lists(st.integers(1, row_count - 1), max_size=2))
    return table.assign(**{table.columns[-1]: table.iloc[:, -1].mask(table.index.isin(missing_rows))})


def assert_same_values(actual, expected):
    date_types = dict.fromkeys(expected.select_dtypes("datetime"), "datetime64[us]")
    assert actual.select_dtypes("datetime").columns.tolist() == list(date_types)
    pd.testing.assert_frame_equal(actual.astype(date_types), expected.astype(date_types), check_dtype=False)


@settings(max_examples=120)
@given(
    table=draw_table(),
    delimiter=st.sampled_from([",", ";", "\t", "|", " "]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    has_escapes=st.booleans(),
    omits_last_field=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_random_table_survives_csv(
    table, delimiter, quoting, has_escapes, omits_last_field, line_end, encoding, tmp_path_factory
):
    escaping = {"doublequote": False, "escapechar": "\\"} if has_escapes else {}
    text = table.to_csv(sep=delimiter, index=False, quoting=quoting, lineterminator=line_end, **escaping)
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    path.write_bytes((text.replace(delimiter + line_end, line_end) if omits_last_field else text).encode(encoding))
    assert_same_values(cf.read_table(path), table)


@settings(max_examples=40)
@given(table=draw_table(), has_title=st.booleans(), merged_row_count=st.integers(1, 3))
def test_random_table_survives_excel(table, has_title, merged_row_count, tmp_path_factory):
    table.iloc[:merged_row_count, 1] = table.iloc[0, 1]
    head = [["Quarterly report"], []] * has_title + [list(table)]
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    merged_range = f"B{len(head) + 1}:B{len(head) + merged_row_count}"
    path = save_workbook(tmp_path_factory.mktemp("excel") / "t.xlsx", [*head, *rows], [merged_range])
    assert_same_values(cf.read_table(path), table)
