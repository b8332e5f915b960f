"""Unique, repeatable column names that every model library and database accepts."""

import re
import zlib
from collections.abc import Iterable

_MAX_NAME_BYTES = 58  # PostgreSQL truncates names at 63 bytes; the rest is for a numeric suffix.


def make_unique_name(requested_name: str, used_names: set[str]) -> str:
    """Return `requested_name`, suffixed if it is in `used_names`, and add it there. Case-insensitive, as in SQL."""
    name, suffix = requested_name, 1
    while name.lower() in used_names:
        suffix += 1
        name = f"{requested_name}_{suffix}"
    used_names.add(name.lower())
    return name


def make_output_names(stems: list[str], priority_indices: Iterable[int], reserved: Iterable[str]) -> list[str]:
    """Return a valid, unique name per stem. On collision, unchanged stems take precedence, then `priority_indices`."""
    used_names = {name.lower() for name in reserved}
    names = [_sanitize_name(stem) for stem in stems]
    priority = set(priority_indices)
    for index in sorted(
        range(len(stems)), key=lambda stem_index: (names[stem_index] != stems[stem_index], stem_index not in priority)
    ):
        names[index] = make_unique_name(names[index], used_names)
    return names


def _sanitize_name(stem: str) -> str:
    name = (
        stem
        if stem.isidentifier() and stem.isascii()
        else "_".join(filter(None, re.split(r"_?\W+_?", stem))) or "column"
    )
    encoded = name.encode()
    if len(encoded) <= _MAX_NAME_BYTES:
        return name
    return f"{encoded[:28].decode(errors='ignore')}_{zlib.crc32(encoded):08x}_" + encoded[-20:].decode(errors="ignore")
