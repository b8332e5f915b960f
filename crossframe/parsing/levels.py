"""Convert an Arrow column or a Python scalar to categorical levels."""

import math
import re
import unicodedata
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import UnparseableValuesError, format_value
from crossframe.utils.arrays import Floats, Ints

WHITESPACE = " \t\n\v\f\r\u00a0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
INNER_WHITESPACE = "\t\n\r\u00a0"
LIST_SEPARATOR = "|"
_INNER_WHITESPACE_PATTERN = re.compile(f"[ {INNER_WHITESPACE}]{{2,}}|[{INNER_WHITESPACE}]")


@dataclass(frozen=True)
class Levels:
    """A dictionary-encoded column: `codes[row]` indexes `dictionary`, in which null is the missing level."""

    codes: Ints
    dictionary: pa.Array

    def take(self, rows: Ints | slice) -> "Levels":
        """Select `rows`, and drop the levels that they do not use."""
        used_codes = factorize_column(pa.array(self.codes[rows]))
        return Levels(used_codes.codes, self.dictionary.take(used_codes.dictionary))


def is_text(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)
    )


def is_number(data_type: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(data_type) for check in (*checks, pa.types.is_duration, pa.types.is_time))


def is_date(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def is_list(data_type: pa.DataType) -> bool:
    """Return whether the type is a list of tags, which are strings or integers."""
    if not (pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)):
        return False
    item_type = (
        data_type.value_type.value_type if pa.types.is_dictionary(data_type.value_type) else data_type.value_type
    )
    return bool(is_text(item_type) or pa.types.is_integer(item_type) or pa.types.is_null(item_type))


def join_list_items(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Join each list's items with `LIST_SEPARATOR`, as `format_level` does."""
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    items = pc.list_flatten(lists).cast(pa.large_string())
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    offsets = np.searchsorted(rows[np.asarray(items.is_valid())], np.arange(len(lists) + 1))
    non_null_lists = pa.LargeListArray.from_arrays(offsets, items.drop_null(), mask=pa.array(np.diff(offsets) == 0))
    return pc.binary_join(non_null_lists, pa.scalar(LIST_SEPARATOR, pa.large_string()))


def format_level(value: Any) -> str | None:
    """Format a value as a level, independently of its type: 1, 1.0 and "1" are the same level."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA or pd.isna(value) is True:
        return None
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return LIST_SEPARATOR.join(text for text in map(format_level, value) if text is not None) or None
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, float | np.floating | Decimal):
        return str(int(value)) if math.isfinite(value) and value == int(value) else str(float(str(value)))
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def factorize_column(column: pa.Array | pa.ChunkedArray) -> Levels:
    """Dictionary-encode a column, in order of first appearance."""
    column = column if len(column) else pa.array([], column.type)
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.chunk(0) if encoded.num_chunks == 1 else encoded.combine_chunks()
    return Levels(encoded.indices.to_numpy(), encoded.dictionary)


def as_levels(column: pa.ChunkedArray) -> Levels:
    """Convert a column of any type to text levels."""
    if pa.types.is_dictionary(column.type):
        dictionary_array = column.combine_chunks()
        used_codes = factorize_column(dictionary_array.indices)
        levels = Levels(used_codes.codes, dictionary_array.dictionary.take(used_codes.dictionary))
    else:
        levels = factorize_column(_cast_to_supported_type(column))
        if is_text(column.type):
            return Levels(levels.codes, levels.dictionary.cast(pa.large_string()))
    if is_text(levels.dictionary.type) or pa.types.is_integer(levels.dictionary.type):
        text_levels = factorize_column(levels.dictionary.cast(pa.large_string()))
    else:
        values = levels.dictionary.to_pylist()
        if pa.types.is_float32(levels.dictionary.type):  # Format 0.1 as "0.1", not "0.10000000149".
            values = levels.dictionary.to_numpy(zero_copy_only=False)
        text_levels = factorize_column(pa.array(map(format_level, values), pa.large_string()))
    has_merged_levels = len(text_levels.dictionary) < len(levels.dictionary)
    return Levels(text_levels.codes[levels.codes] if has_merged_levels else levels.codes, text_levels.dictionary)


def has_opaque_bytes(column: pa.ChunkedArray) -> bool:
    """Return whether the column holds bytes that are not all printable text, such as hashes."""
    if not _is_binary(column.type):
        return False
    return not all(
        value.decode(errors="surrogateescape").isprintable() for value in column.unique().drop_null().to_pylist()
    )


def as_hex_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if not _is_binary(column.type):
        return column
    return pa.chunked_array([[None if value is None else value.hex() for value in column.to_pylist()]], pa.string())


def _is_binary(data_type: pa.DataType) -> bool:
    return "binary" in str(data_type) and not pa.types.is_nested(data_type)


def normalize_text_array(texts: Any) -> Any:
    """Trim whitespace, replace no-break spaces, compose accents (NFC), and replace empty strings with null."""
    if not all(map(_is_unspaced_ascii, getattr(texts, "chunks", [texts]))):
        texts = pc.utf8_trim(texts, WHITESPACE)
        if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
            texts = pc.replace_substring(normalize_unicode(texts, "NFC"), "\u00a0", " ")
    is_empty = pc.equal(texts, "")
    return pc.if_else(is_empty, None, texts) if pc.any(is_empty).as_py() else texts


def _is_unspaced_ascii(texts: pa.Array) -> bool:
    """Return whether all bytes are ASCII above the space character. This check is much faster than trimming."""
    data_buffer = texts.buffers()[-1] if texts.type in (pa.string(), pa.large_string()) else None
    return data_buffer is not None and bool(np.frombuffer(data_buffer, np.int8).min(initial=127) > ord(" "))


def normalize_unicode(texts: Any, form: Literal["NFC", "NFKC"]) -> Any:
    """Apply Unicode normalization. Arrow's own function does not compose in every supported version."""
    levels = factorize_column(texts)
    originals = levels.dictionary.to_pylist()
    normalized = [text and unicodedata.normalize(form, text) for text in originals]
    return texts if normalized == originals else pa.array(normalized, texts.type).take(levels.codes)


def normalize_text(text: str | None) -> str | None:
    """Scalar equivalent of `normalize_text_array`."""
    text = text and text.strip(WHITESPACE)
    return (text if text.isascii() else unicodedata.normalize("NFC", text).replace("\u00a0", " ")) if text else None


def as_normalized_levels(column: pa.ChunkedArray) -> Levels:
    """Convert a column to text levels, merging those that are equal after `normalize_text_array`."""
    levels = as_levels(column)
    normalized = normalize_text_array(levels.dictionary)
    if normalized.equals(levels.dictionary):
        return levels
    merged = factorize_column(normalized)
    return Levels(merged.codes[levels.codes], merged.dictionary)


def casefold_text(text: str) -> str:
    """Lower-case `text` and collapse its whitespace. Case mapping is per character, so that SQL can reproduce it."""
    if text.isascii() and text.isprintable() and "  " not in text:
        return text.strip().lower()
    return (
        _INNER_WHITESPACE_PATTERN.sub(" ", normalize_text(text) or "")
        .replace("\u0130", "i")
        .lower()
        .replace("\u03c2", "\u03c3")
    )


def factorize_numbers(numbers: Floats) -> Levels:
    """Dictionary-encode numbers. Adding zero makes -0.0 and 0.0 the same level."""
    return factorize_column(pa.array(numbers + 0.0, from_pandas=True))


def summarize_masked_rows(levels: Levels, level_mask: Any) -> tuple[int, str]:
    """Return the number of rows whose level is in `level_mask`, and a description of the first such row."""
    rows = np.flatnonzero(np.asarray(level_mask)[levels.codes])
    return len(rows), f"{format_value(levels.dictionary[levels.codes[rows[0]]].as_py())} in row {rows[0] + 1}"


def raise_if_unparseable(levels: Levels, is_unparseable: Any, name: str, expected: str) -> None:
    """Raise `UnparseableValuesError` if any level is flagged in `is_unparseable`, naming the first affected row."""
    level_mask = np.asarray(is_unparseable)
    if level_mask.any():
        count, example = summarize_masked_rows(levels, level_mask)
        count_suffix = f" ({count:,} rows in all)" if count > 1 else ""
        raise make_parse_error(name, example + count_suffix, expected, level_mask[levels.codes])


def make_parse_error(name: str, value: str, expected: str, mask: Any = None) -> UnparseableValuesError:
    return UnparseableValuesError(
        f"Column {format_value(name)} has {value}, which is not {expected}. "
        "Correct it or leave it empty, or list it in the read option missing_words. If the column holds labels, "
        "train with it in categorical.",
        mask,
    )


def _cast_to_supported_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_null(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.large_string())
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
