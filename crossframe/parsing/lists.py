"""Parse lists that were serialized as text by JSON, Python, NumPy, PostgreSQL or Spark."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa

from crossframe.parsing.levels import LIST_SEPARATOR, Levels, factorize_column, normalize_text

_ITEM_PATTERN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\b|null|None"""
_LIST_PATTERN = re.compile(rf"\[\s*(?:(?:{_ITEM_PATTERN})(?:,\s*|\s+|(?=\])))*\]")
_BARE_ITEM_PATTERN = r""""(?:[^"\\]|\\.)*"|[^\s,"\[\]{}](?:[^,"\[\]{}]*[^\s,"\[\]{}])?"""
_BARE_LIST_PATTERN = re.compile(rf"[\[{{]\s*(?:(?:{_BARE_ITEM_PATTERN})\s*(?:,\s*|(?=[\]}}]$)))*[\]}}]")
_NULL_ITEMS = ("null", "None", "NULL")


def are_list_literals(texts: Iterable[str]) -> bool:
    """Return whether all texts are list literals. Number pairs are ranges or points, and one bare item is a label."""
    item_lists = [_parse_list_items(text.strip()) for text in texts]
    return None not in item_lists and any(map(_are_tags, filter(None, item_lists)))


def _are_tags(items: list[str]) -> bool:
    if all(re.fullmatch(r"[-+\d.e]+|-?inf", item) for item in items):
        return len(items) != 2 and all(item.lstrip("-").isdigit() for item in items)
    return len(items) > 1 or items[0][0] in "'\""


def normalize_list_text(text: str | None) -> str | None:
    """Format a list literal as `format_level` formats the list. Return other text unchanged."""
    if (items := _parse_list_items(text or "")) is None:
        return text
    return normalize_text(LIST_SEPARATOR.join(_unquote_item(item) for item in items if item not in _NULL_ITEMS))


def normalize_list_levels(levels: Levels) -> Levels:
    normalized = factorize_column(pa.array(map(normalize_list_text, levels.dictionary.to_pylist()), pa.large_string()))
    return Levels(normalized.codes[levels.codes], normalized.dictionary)


def _parse_list_items(text: str) -> list[str] | None:
    if _LIST_PATTERN.fullmatch(text):
        return re.findall(_ITEM_PATTERN, text)
    return re.findall(_BARE_ITEM_PATTERN, text) if _BARE_LIST_PATTERN.fullmatch(text) else None


def _unquote_item(item: str) -> str:
    if item[0] not in "'\"" or item[-1] != item[0]:
        return item
    with suppress(ValueError):
        return str(json.loads(item))
    return re.sub(r"\\(.)", r"\1", item[1:-1])
