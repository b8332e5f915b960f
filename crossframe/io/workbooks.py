"""Read the cells of a spreadsheet, before type inference."""

import io
import re
import zipfile
from collections.abc import Iterator
from datetime import date
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, SheetVisibleEnum

from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.io.layout import HEAD_ROWS, as_row, build_table, parse_header
from crossframe.io.text_formats import RawTable, to_arrow_array
from crossframe.options import ReadOptions
from crossframe.utils.data_warnings import DataWarning, WarningCode

# A cell of type "str" has a saved result, which may be empty.
_UNCALCULATED_CELL_PATTERN = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*?(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_TEXT_DATE_PATTERN = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d\d")


def read_workbook(content: memoryview, options: ReadOptions) -> RawTable:
    is_ods = b"opendocument.spreadsheet" in bytes(content[:200])
    name, sheet = _select_sheet(CalamineWorkbook.from_filelike(io.BytesIO(content)), options.sheet, not is_ods)
    if zipfile.is_zipfile(file := io.BytesIO(content)):
        _check_unreadable_cells(zipfile.ZipFile(file), name)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    warnings: list[DataWarning] = []
    header, start = parse_header(list(map(as_row, rows[: HEAD_ROWS + (options.skip_rows or 0)])), options, warnings)
    for (top, left), (bottom, right) in [] if is_ods else sheet.merged_cell_ranges:
        # A range that is alone in its row is a note or a caption.
        if start <= top < len(rows) and left < len(header) and (left == right or len({*rows[top]} - {""}) > 1):
            for row in rows[top : bottom + 1]:
                row[left : right + 1] = [rows[top][left]] * len(row[left : right + 1])
    columns = [[row[index] for row in rows[start:]] for index in range(len(header))]
    warnings += (warning for pair in zip(header, columns, strict=True) for warning in _iter_swap_warnings(*pair))
    return RawTable(build_table(header, list(map(to_arrow_array, columns)), [], warnings), warnings)


def _select_sheet(workbook: CalamineWorkbook, requested_name: str | None, load_merged_cells: bool) -> tuple[str, Any]:
    """Return the requested sheet, or else the only visible one that holds a table."""
    if requested_name is not None and requested_name not in workbook.sheet_names:
        hint = suggest_name(requested_name, workbook.sheet_names)
        raise CrossframeError(f"There is no sheet {format_value(requested_name)}. {hint}")
    visible_names = [item.name for item in workbook.sheets_metadata if item.visible == SheetVisibleEnum.Visible]
    names = [requested_name] if requested_name else visible_names or workbook.sheet_names
    sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=load_merged_cells) for name in names}
    nonempty_names = [name for name, sheet in sheets.items() if sheet.height > 1 and sheet.width > 1] or names[:1]
    if len(nonempty_names) > 1:
        raise CrossframeError(f"Several sheets hold data: {format_list(nonempty_names)}. Set sheet to one of them.")
    return nonempty_names[0], sheets[nonempty_names[0]]


def _check_unreadable_cells(archive: zipfile.ZipFile, sheet_name: str) -> None:
    """Raise for the cells that calamine reads as empty: formulas with no saved result, and merged rows in ODS."""
    names = archive.namelist()
    if "content.xml" in names and re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
        raise CrossframeError("Its merged cells cannot be read in this format. Save it as .xlsx.")
    if "xl/workbook.xml" not in names:
        return
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
    relation_id = next(value for key, value in attributes.items() if key.endswith("}id"))
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(relation.attrib["Target"] for relation in relations if relation.get("Id") == relation_id)
    if cells := _UNCALCULATED_CELL_PATTERN.findall(archive.read(target[1:] if target[0] == "/" else f"xl/{target}")):
        raise CrossframeError(
            f"{len(cells):,} formula(s) have no saved result, such as that in {cells[0].decode()}. Open the workbook "
            "in a spreadsheet program, recalculate it, and save it."
        )


def _iter_swap_warnings(name: str, values: list[Any]) -> Iterator[DataWarning]:
    """A program that imports dates in the wrong order converts those with a day up to 12, and leaves the others."""
    if len(set(map(type, values))) < 2:
        return
    dates = [value for value in values if isinstance(value, date)]
    texts = [value for value in values if isinstance(value, str) and _TEXT_DATE_PATTERN.match(value)] if dates else []
    if texts and all(value.day <= 12 for value in dates) and any(value.day != value.month for value in dates):
        yield DataWarning(
            WarningCode.SWAPPED_DATES,
            f"Column {format_value(name)} has {len(dates):,} date cells such as {dates[0]:%Y-%m-%d}, all with a day up "
            f"to 12, beside text such as {format_value(texts[0])}. Their day and month are probably swapped. Import "
            "the source into the spreadsheet again with this column as text, or read the source itself.",
            name,
        )
