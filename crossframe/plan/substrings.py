"""Words and prefixes common to several levels, through which a rare level is pooled with similar ones.

Text is compared in lowercase, without spaces and dashes, and with a ^ prepended to mark its start.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from crossframe.parsing.levels import casefold_text
from crossframe.parsing.numbers import match_regex
from crossframe.plan.bases import WordBasis
from crossframe.utils.arrays import make_stride_slice
from crossframe.utils.parallel import map_parallel

START_ANCHOR = "^"
IGNORED_CHARACTERS = " -"
_MAX_SUBSTRINGS = 150
_MIN_LEVELS_PER_SUBSTRING = 3
_MAX_SAMPLED_LEVELS = 20_000
_PREFIX_LENGTHS = (1, 2, 3)


def normalize_for_matching(texts: pa.Array, is_casefolded: bool = True) -> pa.Array:
    # In printable ASCII, casefolding changes only case and spaces, which the steps below cover.
    if is_casefolded and (needs_casefolding := match_regex(texts, "[^ -~]")).any():
        texts = pc.replace_with_mask(
            texts,
            needs_casefolding,
            pa.array(map(casefold_text, texts.filter(needs_casefolding).to_pylist()), texts.type),
        )
    for character in IGNORED_CHARACTERS:
        texts = pc.replace_substring(texts, character, "")
    return pc.binary_replace_slice(pc.ascii_lower(texts), 0, 0, START_ANCHOR)


def normalize_scalar_for_matching(text: str, is_casefolded: bool) -> str:
    text = casefold_text(text) if is_casefolded else text
    return START_ANCHOR + text.encode(errors="replace").lower().translate(None, IGNORED_CHARACTERS.encode()).decode()


def find_common_substrings(levels: pa.Array) -> tuple[str, ...]:
    """Return the substrings that occur in the most levels, but in under 90% of them. The outcome is not used."""
    texts = levels[make_stride_slice(len(levels), _MAX_SAMPLED_LEVELS)].drop_null()
    # Compiling the Unicode letter class takes longer than splitting a small table.
    letters = "a-z" if pc.all(pc.string_is_ascii(texts)).as_py() else r"\pL"
    lowered = pc.replace_substring(pc.utf8_lower(texts), "\u03c2", "\u03c3")
    words = pc.list_flatten(pc.split_pattern_regex(lowered, f"[^{letters}]+"))
    candidates = [words.filter(pc.greater(pc.utf8_length(words), 2))]
    normalized = normalize_for_matching(texts)
    for length in _PREFIX_LENGTHS:
        long_enough_texts = normalized.filter(pc.greater(pc.utf8_length(normalized), length))
        candidates.append(pc.utf8_slice_codeunits(long_enough_texts, 0, length + 1))
    counts = pc.value_counts(pa.concat_arrays(candidates))
    frequent = counts.filter(pc.greater_equal(counts.field("counts"), _MIN_LEVELS_PER_SUBSTRING)).to_pylist()
    ranked = sorted((-entry["counts"], entry["values"]) for entry in frequent if entry["counts"] < 0.9 * len(texts))
    return tuple(text for _, text in ranked if text.isprintable())[:_MAX_SUBSTRINGS]


def build_incidence_matrix(levels: pa.Array, basis: WordBasis) -> scipy.sparse.csr_array:
    """Return a [level, substring] matrix with 1 where the level contains the substring."""
    texts, substrings = normalize_for_matching(levels, basis.is_casefolded), basis.substrings
    matching_levels = map_parallel(
        lambda substring: pc.indices_nonzero(pc.match_substring(texts, substring)).to_numpy(), substrings, texts.nbytes
    )
    indptr = np.cumsum([0, *map(len, matching_levels)])
    csc_components = (np.ones(indptr[-1]), np.concatenate(matching_levels).astype(np.intp), indptr)
    return scipy.sparse.csc_array(csc_components, shape=(len(levels), len(substrings))).tocsr()
