"""The text format of a column's values, inferred during training and stored in the plan."""

import json
from dataclasses import astuple, dataclass, field, fields
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from crossframe.utils.data_warnings import DataWarning, WarningCode

# Tokens that mean missing in number and date columns. In text columns they are ordinary levels.
DEFAULT_NA_VALUES = (
    "", "-", "--", "\u2013", "\u2014", "?", ".", "..", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "<na>",
    "\\n", "#n/a", "#div/0!", "#value!", "#num!", "#ref!",
)  # fmt: skip
# The serialized key of each `ParseFormat` field that is saved under another name.
PARSE_FORMAT_KEYS = {"formatted": "dressed", "na_values": "stray_words"}


@dataclass(frozen=True, kw_only=True)
class ParseFormat:
    """How to parse one column's text.

    Attributes
    ----------
    date_format : str or None
        The strptime format of dates.
    last_year : int
        Two-digit years fall in the 100 years that end with this one.
    decimal_comma : bool
        The table's decimal separator is a comma.
    thousands_point : bool
        This column had numbers such as 1.234,5.
    formatted : bool
        Numbers had a currency, a percent sign, thousands separators or a unit.
    unit : str
        The suffix that follows each number.
    na_values : tuple of str
        Lower-case tokens that mean missing, in addition to `DEFAULT_NA_VALUES`.
    is_list : bool
        The values were lists of tags.
    is_binary : bool
        The values were bytes that are not text. Their levels are hexadecimal.
    """

    date_format: str | None = None
    last_year: int = 2068
    decimal_comma: bool = False
    thousands_point: bool = False
    formatted: bool = False
    unit: str = ""
    na_values: tuple[str, ...] = ()
    is_list: bool = False
    is_binary: bool = False

    def get_non_default_fields(self) -> dict[str, Any]:
        """Return the `ParseFormat` fields whose values differ from their defaults."""
        values = ((format_field, getattr(self, format_field.name)) for format_field in fields(ParseFormat))
        return {format_field.name: value for format_field, value in values if value != format_field.default}

    def normalize_tokens(self, texts: pa.Array) -> pa.Array:
        """Trim and lower-case `texts`, and replace NA tokens with null."""
        tokens = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
        na_tokens = pa.array([*DEFAULT_NA_VALUES, *self.na_values], tokens.type)
        return pc.if_else(pc.is_in(tokens, na_tokens), None, tokens)


DEFAULT_PARSE_FORMAT = ParseFormat()


@dataclass(frozen=True)
class ParseMetadata:
    """Results of parsing that the parsed values no longer show. Attached to the table as JSON.

    `parse_formats` is keyed by column, `text_columns` were declared as text, and `warnings` are not yet emitted.
    """

    parse_formats: dict[str, ParseFormat] = field(default_factory=dict)
    text_columns: tuple[str, ...] = ()
    warnings: tuple[DataWarning, ...] = ()

    def merge(self, later: "ParseMetadata") -> "ParseMetadata":
        text_columns = tuple(dict.fromkeys(self.text_columns + later.text_columns))
        warnings = tuple(dict.fromkeys(self.warnings + later.warnings))
        return ParseMetadata(self.parse_formats | later.parse_formats, text_columns, warnings)

    def to_json(self) -> str:
        formats = {
            name: {
                PARSE_FORMAT_KEYS.get(field, field): value
                for field, value in parse_format.get_non_default_fields().items()
            }
            for name, parse_format in self.parse_formats.items()
        }
        return json.dumps([formats, self.text_columns, list(map(astuple, self.warnings))])

    @classmethod
    def from_json(cls, saved: str | bytes | None) -> "ParseMetadata":
        formats, text_columns, warnings = json.loads(saved) if saved else ({}, (), ())
        for values in formats.values():
            values |= {field: values.pop(key) for field, key in PARSE_FORMAT_KEYS.items() if key in values}
            values["na_values"] = tuple(values.get("na_values", ()))
        return cls(
            {name: ParseFormat(**values) for name, values in formats.items()},
            tuple(text_columns),
            tuple(DataWarning(WarningCode(code), message, column) for code, message, column in warnings),
        )
