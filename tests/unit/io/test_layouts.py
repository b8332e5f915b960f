"""Read files with titles, footers, unusual encodings and other irregular layouts."""

import gzip
import json
import zipfile
from datetime import datetime, timedelta

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import crossframe as cf
from crossframe.io.partitions import find_partitions
from crossframe.table.text_parsing import ReadSchema

pytestmark = pytest.mark.filterwarnings("error::crossframe.CrossframeWarning")
TABLE = pd.DataFrame(
    {
        "town": ["Café", "Bay", "Mill", "Park"] * 5,
        "size": [n + 0.5 for n in range(20)],
        "sold": [n * 7 % 11 for n in range(20)],
    }
)
HEADER, ROWS = TABLE.to_csv(index=False).split("\n", 1)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return cf.read_table(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", f"{HEADER}\n" + ROWS.replace("\n", ",\n")),
        ("t.csv", f",Measures,\n{HEADER}\n{ROWS}"),
        ("t.csv", f"Place,Measures,\n{HEADER}\n{ROWS}"),
        ("t.csv", f"# made by a script\n# on Monday\n{HEADER}\n{ROWS}"),
        ("t.csv", f"sep=;\n{HEADER}\n{ROWS}".replace(",", ";")),
        ("t.dat", f"{HEADER}\n{ROWS}"),
        ("t.data", f"{HEADER}\n{ROWS}"),
        ("t.json", json.dumps(TABLE.to_dict("records"), indent=1)),
    ],
    ids=range(8),
)
def test_common_layouts_read_without_options_or_warnings(name, content, read_content):
    pd.testing.assert_frame_equal(read_content(content, name), TABLE)


def test_windows_1252_csv_reads_with_warning(read_content):
    with pytest.warns(cf.CrossframeWarning, match="windows-1252.*'Café'"):
        pd.testing.assert_frame_equal(read_content(f"{HEADER}\n{ROWS}".encode("cp1252")), TABLE)


@pytest.mark.parametrize(
    ("subheader", "footer", "example"),
    [
        ("", "Source: the office,\n", "Source: the office"),
        ("", "\nFigures are provisional\n", "Figures are"),
        ("", "Total,200,97\n", "Total"),
        ("", "Grand total,,97\nNote: in kg,,\n", "Grand total"),
        ("", "(20 rows affected)\n", "20 rows"),
        (",m2,units\n", "", "m2"),
        ("----,----,----\n", "", "----"),
    ],
)
def test_non_data_rows_are_dropped_with_warning(subheader, footer, example, read_content):
    for plan in (None, cf.design(TABLE, "sold").plan):
        with pytest.warns(cf.CrossframeWarning, match=rf"Left out \d row.*{example}.*column") as warnings:
            pd.testing.assert_frame_equal(read_content(f"{HEADER}\n{subheader}{ROWS}{footer}", plan=plan), TABLE)
        assert len(warnings) == 1


@pytest.mark.parametrize("final_row", ["Total Wine,3.5,2", "Oak,,", "All,1.5,3", ",2.5,1"])
def test_final_data_row_is_kept(final_row, read_content):
    assert len(read_content(f"{HEADER}\n{ROWS}{final_row}\n")) == 21


def test_headerless_file_requires_header_option(read_content):
    with pytest.raises(cf.CrossframeError, match=r"no header.*header to false"):
        read_content(ROWS)
    assert read_content(ROWS, header=False).values.tolist() == TABLE.values.tolist()


def test_space_after_delimiter_is_skipped(read_content):
    assert read_content('a, b, c\n1, "p, q", 2\n3, "r", 4\n').to_dict("list") == {
        "a": [1, 3],
        "b": ["p, q", "r"],
        "c": [2, 4],
    }


def test_long_field_and_max_timestamp_are_read(read_content):
    table = read_content(f'note,until\n"{"x" * 200_000}",9999-12-31 23:59:59.9999999\ny,2024-01-01 00:00:00\n')
    assert (len(table["note"][0]), table["until"][0]) == (200_000, datetime(9999, 12, 31, 23, 59, 59))


@pytest.mark.parametrize("quote", ["", '"'])
def test_long_row_between_short_rows_is_read(read_content, quote):
    long_field = ("x" * 99 + ("\n" if quote else " ")) * 50_000 + "end"
    table = read_content("n,note\n" + "1,short\n" * 150 + f"2,{quote}{long_field}{quote}\n" + "3,short\n" * 150)
    assert (len(table), table["note"][150]) == (301, long_field)


def test_zip_requires_single_data_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "w") as archive:
        for name in ("a.csv", "__MACOSX/._a.csv", "README.txt"):
            archive.writestr(name, f"{HEADER}\n{ROWS}")
    pd.testing.assert_frame_equal(cf.read_table(tmp_path / "t.csv.zip"), TABLE)
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "a") as archive:
        archive.writestr("b.csv", f"{HEADER}\n{ROWS}")
    with pytest.raises(cf.CrossframeError, match=r"'a\.csv'.*'b\.csv'.*Unzip"):
        cf.read_table(tmp_path / "t.csv.zip")


def test_decompression_above_max_gb_raises(read_content):
    with pytest.raises(cf.CrossframeError, match=r"limit of 0\.02 GB.*max_gb"):
        read_content(gzip.compress(b"a,b\n" * 2**22) * 4000, "t.csv.gz", max_gb=0.02)


@pytest.mark.parametrize("quote", ["", '"'])
def test_long_row_in_later_block_is_read(read_content, quote):
    short_rows, long_field = "a,1\n" * 600_000, "x" * 7_000_000
    table = read_content(f"town,size\n{short_rows}{quote}{long_field}{quote},2\nb,3\n".encode(), "t.csv")
    assert (len(table), table["town"].iloc[-2], table["size"].sum()) == (600_002, long_field, 600_005)


def test_excel_elapsed_times_are_durations(tmp_path):
    workbook, durations = openpyxl.Workbook(), [timedelta(hours=2, minutes=30), timedelta(hours=30)]
    for row in [["took", "n"], *zip(durations, (1, 2), strict=True)]:
        workbook.active.append(row)
    for cell in workbook.active["A"][1:]:
        cell.number_format = "[h]:mm"
    workbook.save(tmp_path / "t.xlsx")
    assert cf.read_table(tmp_path / "t.xlsx")["took"].tolist() == durations


def test_int96_timestamps_support_year_9999(tmp_path):
    pa.parquet.write_table(
        pa.table({"until": [datetime(9999, 12, 31)]}), tmp_path / "t.parquet", use_deprecated_int96_timestamps=True
    )
    assert cf.read_table(tmp_path / "t.parquet")["until"][0] == datetime(9999, 12, 31)


def test_hive_partitions_support_symlinks_and_nulls(tmp_path):
    for directory in ("elsewhere", "data/day=__HIVE_DEFAULT_PARTITION__"):
        (tmp_path / directory).mkdir(parents=True)
        TABLE.to_parquet(tmp_path / directory / "part.parquet")
    (tmp_path / "data/day=Monday").symlink_to(tmp_path / "elsewhere")
    days = [
        partition.read(cf.ReadOptions(), ReadSchema())["day"][0]
        for partition in find_partitions(str(tmp_path / "data"))
    ]
    assert days == ["Monday", None]


def test_partition_read_detects_content_change_but_ignores_chmod(tmp_path):
    (file := tmp_path / "t.csv").write_text(f"{HEADER}\n{ROWS}")
    [partition] = find_partitions(str(file))
    file.chmod(0o600)
    assert len(partition.read(cf.ReadOptions(), ReadSchema())) == 20
    file.write_text(f"{HEADER}\n{ROWS}{ROWS}")
    with pytest.raises(cf.CrossframeError, match="changed during the run"):
        partition.read(cf.ReadOptions(), ReadSchema())


def test_error_names_first_ragged_row(read_content):
    rows = [f"town{index},{index}\n" for index in range(500_000)]
    rows[125_000] = "first,1,2\n"  # At the end of one block, where the next one starts with many.
    rows[135_000:135_050] = ["later,1,2\n"] * 50
    with pytest.raises(cf.CrossframeError, match="'first,1,2' has 3 fields"):
        read_content("town,sold\n" + "".join(rows))


@pytest.mark.parametrize("offset", range(-3, 2))
def test_space_before_quote_is_detected_at_chunk_boundary(read_content, offset):
    padding = "x" * (2**17 + offset - len("a,b\n") - len(",1\n") - len("y"))
    assert read_content(f'a,b\n{padding},1\ny, "2,z"\nw,v\n', delimiter=",")["b"].tolist() == ["1", "2,z", "v"]
