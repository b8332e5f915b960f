"""Warn about levels that are probably variants of others, such as "eur." for "EUR". They are never merged."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossframe.errors import format_value
from crossframe.parsing.levels import factorize_column, normalize_unicode
from crossframe.utils.arrays import Floats
from crossframe.utils.data_warnings import DataWarning, WarningCode

MAX_NEAR_DUPLICATE_LEVELS = 2_000  # With more levels, such as IDs, near-duplicates occur by chance.
_PUNCTUATION_REPLACEMENTS = (("[\u2018\u2019]", "'"), ("[\u201c\u201d]", '"'), ("[\u2010-\u2015]", "-"))


def check_near_duplicate_levels(name: str, levels: pa.Array, count_rows: Callable[[], Floats]) -> list[DataWarning]:
    """Return a warning if any level is a near-duplicate of a more frequent one."""
    if len(levels) > MAX_NEAR_DUPLICATE_LEVELS:
        return []
    groups = factorize_column(_normalize_loosely(levels))
    if len(groups.dictionary) == len(levels):
        return []
    row_counts = count_rows()
    order = np.argsort(-row_counts, kind="stable")
    most_frequent = order[np.unique(groups.codes[order], return_index=True)[1]][groups.codes]
    variants = np.flatnonzero(most_frequent != np.arange(len(levels)))
    hint = "They are kept apart. If they mean the same, spell them alike."
    variant, canonical = levels[variants[0]], levels[most_frequent[variants[0]]]
    return [_build_warning(name, row_counts[variants].sum(), variant, canonical, hint)]


def check_unseen_near_duplicates(
    name: str, unseen: pa.Array, row_counts: Floats, training_levels: pa.Array
) -> list[DataWarning]:
    """Return a warning if any unseen level is a near-duplicate of one of `training_levels`."""
    normalized = _normalize_loosely(pa.concat_arrays([unseen, training_levels.cast(unseen.type)]))
    match_indices = pc.index_in(normalized[: len(unseen)], normalized[len(unseen) :], skip_nulls=True)
    if not len(variants := np.flatnonzero(match_indices.is_valid())):
        return []
    hint = "They are treated as unseen. If they mean the same, spell them as in training."
    return [
        _build_warning(
            name,
            row_counts[variants].sum(),
            unseen[variants[0]],
            training_levels[match_indices[variants[0]].as_py()],
            hint,
        )
    ]


def _normalize_loosely(texts: pa.Array) -> pa.Array:
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = normalize_unicode(texts, "NFKC")
        for pattern, replacement in _PUNCTUATION_REPLACEMENTS:
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pc.replace_substring(pc.ascii_rtrim(pc.utf8_lower(texts), "."), "  ", " ")


def _build_warning(name: str, row_count: float, variant: Any, canonical: Any, hint: str) -> DataWarning:
    return DataWarning(
        WarningCode.NEAR_DUPLICATE_LEVELS,
        f"Column {format_value(name)} has {row_count:,.0f} row(s) with a level that looks like another, such as "
        f"{format_value(variant.as_py())} beside {format_value(canonical.as_py())}. {hint}",
        name,
    )
