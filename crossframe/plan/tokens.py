"""Tokenization of free text and tag lists.

Text is casefolded and split into distinct terms: its tags, or its words and bigrams. Each term, padded with spaces, is
a token, and so is each character n-gram of a padded word.
"""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from crossframe.parsing.levels import casefold_text, factorize_column
from crossframe.plan.bases import TokenBasis
from crossframe.plan.design_matrix import DesignMatrix
from crossframe.utils.arrays import Ints, make_stride_slice

PUNCTUATION = string.punctuation + (
    "\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2013\u2014\u2018\u2019\u201c\u201d\u201e\u2026"
    "\u3000\u3001\u3002\u300c\u300d\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f"
)
# Thai to Myanmar, Khmer, kana, Han and Hangul: scripts in which spaces do not delimit single words.
UNSEGMENTED_SCRIPT_PATTERN = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0002ffff]"
)

_PUNCTUATION_TO_SPACES = str.maketrans(PUNCTUATION, " " * len(PUNCTUATION))
_NGRAM_LENGTH = 4
_MAX_SAMPLED_TEXTS = 20_000
_MAX_TOKENS = 30_000
_MAX_TAGS = 5_000


def split_words(text: str, separator: str | None = None) -> list[str]:
    """Return the words of `text` in order, or its tags if `separator` is set."""
    parts = _normalize_for_tokenizing(text, separator).split(separator or " ")
    return [word for part in parts if (word := part.strip(" "))]


def iter_ngrams(term: str, lengths: Iterable[int]) -> Iterator[str]:
    return (term[start : start + length] for length in lengths for start in range(len(term) - length + 1))


def compute_token_weights(text: str, basis: TokenBasis) -> list[tuple[int, float]]:
    """Return the (bucket, weight) pairs of one text."""
    words = split_words(text, basis.separator)
    terms = [f" {word} " for word in dict.fromkeys(words)]
    bigrams = (f" {left} {right} " for left, right in dict.fromkeys(pairwise(words)) if basis.separator is None)
    tokens = chain(terms, bigrams, *(iter_ngrams(term, basis.lengths) for term in terms))
    buckets = [bucket for bucket in map(basis.bucket_by_value.get, tokens) if bucket is not None]
    weight = 1.0 if basis.separator else (1 + len(buckets)) ** -0.5
    return [(bucket, weight) for bucket in buckets]


def find_unknown_texts(texts: Iterable[str], basis: TokenBasis) -> list[bool]:
    """Mark the `texts` in which most words, or tags, are not in `basis`."""
    word_lists = (split_words(text, basis.separator) for text in texts)
    return [2 * sum(f" {word} " not in basis.bucket_by_value for word in words) > len(words) for words in word_lists]


def build_token_matrix(texts: pa.Array, basis: TokenBasis) -> DesignMatrix:
    """Vectorized `compute_token_weights`."""
    terms = _DocumentTerms.from_texts(texts, basis.separator)
    term_indices, tokens = terms.extract_tokens(basis.lengths)
    buckets = pc.index_in(tokens, pa.array(basis.tokens, tokens.type)).fill_null(-1).to_numpy()
    is_in_vocabulary = buckets >= 0
    term_buckets = csr_array(
        (np.ones(is_in_vocabulary.sum()), (term_indices[is_in_vocabulary], buckets[is_in_vocabulary])),
        shape=(terms.incidence_matrix.shape[1], basis.size),
    )
    # Sorting the terms makes each text's floating-point sum independent of the other texts in the batch.
    matched_terms = np.flatnonzero(np.diff(term_buckets.indptr))
    matched_terms = matched_terms[pc.sort_indices(tokens.take(matched_terms)).to_numpy()]
    term_buckets, document_terms = (
        term_buckets[matched_terms],
        terms.incidence_matrix[:, matched_terms].sorted_indices(),
    )
    if basis.separator is None:
        document_terms.data /= np.repeat(
            np.sqrt(1 + document_terms @ term_buckets.sum(axis=1)), np.diff(document_terms.indptr)
        )
    return DesignMatrix((document_terms, term_buckets))


def build_token_basis(name: str, levels: pa.Array, separator: str | None) -> TokenBasis:
    """Select the tokens that occur in the most levels. The outcome is not used."""
    terms = _DocumentTerms.from_texts(levels[make_stride_slice(len(levels), _MAX_SAMPLED_TEXTS)], separator)
    is_unsegmented = bool(UNSEGMENTED_SCRIPT_PATTERN.search("".join(terms.words.to_pylist())))
    lengths = () if separator else tuple(range(1 if is_unsegmented else _NGRAM_LENGTH, _NGRAM_LENGTH + 1))
    term_indices, tokens = terms.extract_tokens(lengths)
    token_levels = factorize_column(tokens)
    counts = np.bincount(
        token_levels.codes, terms.incidence_matrix.sum(axis=0)[term_indices], len(token_levels.dictionary)
    )
    frequent = pa.table({"count": counts, "token": token_levels.dictionary}).filter(counts >= (1 if separator else 2))
    ranked = frequent.sort_by([("count", "descending"), ("token", "ascending")])["token"].to_pylist()
    informative_tokens = [
        token
        for token in ranked
        if (separator or len(token) >= _NGRAM_LENGTH or _is_informative_token(token)) and "\0" not in token
    ]
    return TokenBasis(name, tuple(informative_tokens[: _MAX_TAGS if separator else _MAX_TOKENS]), separator, lengths)


def _is_informative_token(token: str) -> bool:
    """Return whether a short token is a whole word or belongs to an unsegmented script."""
    return token == f" {token.strip()} " or bool(UNSEGMENTED_SCRIPT_PATTERN.search(token))


def _normalize_for_tokenizing(text: str, separator: str | None) -> str:
    return casefold_text(text) if separator else casefold_text(text).translate(_PUNCTUATION_TO_SPACES)


@dataclass(frozen=True)
class _DocumentTerms:
    """A binary [document, term] `incidence_matrix`. The terms are the `words`, followed by the `bigrams`."""

    incidence_matrix: csr_array
    words: pa.Array
    bigrams: pa.Array

    @classmethod
    def from_texts(cls, texts: pa.Array, separator: str | None) -> "_DocumentTerms":
        normalized = pa.array(
            [_normalize_for_tokenizing(document_indices or "", separator) for document_indices in texts.to_pylist()],
            pa.large_string(),
        )
        word_lists = pc.split_pattern(normalized, separator or " ")
        raw_words = pc.utf8_trim(word_lists.values, " ") if separator else word_lists.values
        is_word = pc.greater(pc.binary_length(raw_words), 0)
        document_indices, words = (
            pc.list_parent_indices(word_lists).filter(is_word).to_numpy().astype(np.int32),
            factorize_column(raw_words.filter(is_word)),
        )
        word_count = len(words.dictionary)
        bigram_starts = np.flatnonzero((document_indices[1:] == document_indices[:-1]) & (separator is None))
        bigrams = factorize_column(
            pa.array(words.codes[bigram_starts].astype(np.int64) * word_count + words.codes[bigram_starts + 1])
        )
        coordinates = (
            np.concatenate([document_indices, document_indices[bigram_starts]]),
            np.concatenate([words.codes, bigrams.codes + word_count]),
        )
        document_terms = csr_array(
            (np.ones(len(coordinates[0])), coordinates), shape=(len(texts), word_count + len(bigrams.dictionary))
        )
        document_terms.data[:] = 1
        word_codes = np.divmod(bigrams.dictionary.to_numpy(), max(word_count, 1))
        return cls(
            document_terms,
            _join_with_padding(words.dictionary),
            _join_with_padding(*map(words.dictionary.take, word_codes)),
        )

    def extract_tokens(self, lengths: tuple[int, ...]) -> tuple[Ints, pa.Array]:
        """Return all tokens of all terms, as (term indices, tokens)."""
        ngrams = pa.array(
            [[*iter_ngrams(word, lengths)] for word in self.words.to_pylist()], pa.list_(pa.large_string())
        )
        term_indices = np.concatenate(
            [np.arange(self.incidence_matrix.shape[1]), pc.list_parent_indices(ngrams).to_numpy()], dtype=np.int32
        )
        return term_indices, pa.concat_arrays([self.words, self.bigrams, ngrams.values])


def _join_with_padding(*words: pa.Array) -> pa.Array:
    empty, space = (pa.scalar(text, pa.large_string()) for text in ("", " "))
    return pc.binary_join_element_wise(empty, *words, empty, space)
