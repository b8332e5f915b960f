"""Detect how a delimited text file separates, quotes and escapes its fields."""

import csv
import io
import re
from collections.abc import Buffer, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from operator import and_
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.errors import CrossframeError, format_value
from crossframe.io.layout import HEAD_ROWS
from crossframe.options import ReadOptions
from crossframe.utils.arrays import make_chunk_slices

_SNIFFED_CHARACTERS = 20_000
_ALIGNED_NUMBERS_PATTERN = re.compile(r"\d\.? {2,}[-+]?\d")
_NUMBER_PATTERN = re.compile(r"[-+.,\de]+|NA")


@dataclass(frozen=True)
class CsvDialect:
    """If `is_padded`, spaces before a field are not part of it."""

    delimiter: str = ","
    quote: str = '"'
    escape: str | None = None
    is_padded: bool = False

    def iter_rows(self, content: Buffer) -> Any:
        lines = iter_lines(content)
        if self.is_padded and self.delimiter == " ":
            lines = (line.strip(" \n") + "\n" for line in lines)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote,
            escapechar=self.escape,
            skipinitialspace=self.is_padded,
        )


def resolve_dialect(content: memoryview, options: ReadOptions) -> tuple[memoryview, CsvDialect]:
    """Return `content`, rewritten if it has spaces between fields, which Arrow cannot skip, and then its dialect."""
    delimiter = "\t" if options.delimiter in ("\\t", "tab") else options.delimiter
    if delimiter is not None and len(delimiter.encode()) != 1:
        raise CrossframeError(f"delimiter must be one ASCII character, not {format_value(delimiter)}.")
    lines = list(islice(iter_lines(content), options.skip_rows, HEAD_ROWS + (options.skip_rows or 0)))
    dialect = _detect_dialect(content, "".join(lines)[:_SNIFFED_CHARACTERS], delimiter)
    is_one_column = len(next(dialect.iter_rows("".join(lines).encode()), ())) < 2
    mixes_tabs_and_spaces = dialect.delimiter == "\t" and all(map(_ALIGNED_NUMBERS_PATTERN.search, lines[1:] or [""]))
    rows = None
    if delimiter == " " or (delimiter is None and (is_one_column or mixes_tabs_and_spaces)):
        spaced = memoryview(bytes(content).replace(b"\t", b" ")) if mixes_tabs_and_spaces else content
        rows = _split_on_spaces(spaced, options, replace(dialect, delimiter=" ", is_padded=False))
    if rows is None and dialect.is_padded:
        rows = dialect.iter_rows(content)
    if rows is None:
        return content, dialect
    csv.writer(rewritten := io.StringIO(), delimiter=dialect.delimiter).writerows(rows)
    return memoryview(rewritten.getvalue().encode()), CsvDialect(dialect.delimiter)


def _detect_dialect(content: memoryview, sample: str, delimiter: str | None) -> CsvDialect:
    from clevercsv import Detector

    has_double_quotes = contains_text(content, '"')
    if has_escapes := has_double_quotes and contains_text(content, '\\"'):  # The first one may be far below the head.
        escaped_lines = islice((line for line in iter_lines(content) if '\\"' in line), HEAD_ROWS)
        sample = sample.rpartition("\n")[0] + "\n" + "".join(escaped_lines)[:_SNIFFED_CHARACTERS]
    detected = Detector().detect(sample, delimiters=[delimiter] if delimiter else [",", ";", "\t", "|"])
    delimiter = delimiter or (detected and detected.delimiter) or ","
    quote = "'" if detected and detected.quotechar == "'" and not has_double_quotes else '"'
    escape = "\\" if has_escapes and detected and detected.escapechar == "\\" else None
    is_padded = (has_double_quotes or quote != '"') and contains_text(content, f"{delimiter} {quote}")
    return CsvDialect(delimiter, quote, escape, is_padded)


def _split_on_spaces(content: memoryview, options: ReadOptions, dialect: CsvDialect) -> Iterable[Sequence[str]] | None:
    """Return the rows of columns that spaces separate or align, or None if the text is one column, such as of names."""
    lines = list(islice(iter_lines(content), options.skip_rows, HEAD_ROWS + (options.skip_rows or 0)))
    # A blank line sets a title apart.
    start = max((index for index, line in enumerate(lines[: len(lines) // 2]) if not line.strip()), default=0)
    if len(lines := [line for line in lines[start:] if line.strip()]) < 2:
        return None
    is_aligned, is_quoted = all("  " in line for line in lines), lines[0][0] == dialect.quote
    # With one space between fields, two spaces enclose an empty field. Otherwise they are padding.
    for candidate in (dialect, replace(dialect, is_padded=True)):
        header, *rows = candidate.iter_rows("".join(lines).encode())
        width, widths = len(header), {len(row) for row in rows}
        has_row_names = widths == {width + 1} and (width > 1 or is_quoted) and all(row[0] and row[-1] for row in rows)
        fits_header = widths == {width} or (widths == {width - 1, width} and width > 2 and not candidate.is_padded)
        if all(header) and (has_row_names or (fits_header and width > 1)):
            has_numbers = any(all(map(_NUMBER_PATTERN.fullmatch, column)) for column in zip(*rows, strict=False))
            if has_numbers or is_aligned or is_quoted or options.delimiter:
                split_rows: Iterable[Sequence[str]] = candidate.iter_rows(content)
                return split_rows
    if not is_aligned:
        return None
    text = io.StringIO(str(content, "utf-8"))
    table = pd.read_fwf(text, header=None, dtype=str, keep_default_na=False, infer_nrows=len(content))
    return table.fillna("").itertuples(index=False)


def contains_text(content: memoryview, text: str) -> bool:
    """Search `content` without copying it. `bytes.find` needs a copy, and is slow for frequent characters."""
    values, pattern = np.asarray(content), text.encode()
    shifted = [values[index : len(values) - len(pattern) + index + 1] for index in range(len(pattern))]
    return any(
        reduce(and_, (window[chunk] == byte for window, byte in zip(shifted, pattern, strict=True))).any()
        for chunk in make_chunk_slices(len(values) - len(pattern) + 1)
    )


def iter_lines(content: Buffer) -> Iterable[str]:
    """Iterate over lines, ignoring decoding errors, since a file's prefix may end inside a character."""
    return io.TextIOWrapper(pa.BufferReader(content), "utf-8", "ignore")
