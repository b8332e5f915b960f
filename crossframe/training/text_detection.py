"""Detect tag lists and free text from a text column's values, without using the outcome."""

import re
from collections import Counter
from functools import cached_property

from crossframe.parsing.levels import LIST_SEPARATOR
from crossframe.plan.tokens import UNSEGMENTED_SCRIPT_PATTERN, split_words
from crossframe.settings import FitSettings
from crossframe.table.schema_inference import TableSpec
from crossframe.training.screening import InputScreen
from crossframe.training.summary import Summary
from crossframe.utils.arrays import make_stride_slice

_SEPARATORS = "|;,"
_SAMPLE_LEVELS = 300
_MIN_LEVELS = 30
_MIN_FREQUENT_LEVEL_ROWS = 10
_MIN_RARE_ROW_FRACTION = 0.1
_MIN_SEPARATOR_FRACTION = 0.1
_MIN_TAG_REUSE_FRACTION = 0.7
_MIN_WORDS_PER_TEXT = 1.5
_LETTER_PATTERN = re.compile(r"[^\W\d_]")


class TextDetector:
    def __init__(self, spec: TableSpec, summary: Summary, screen: InputScreen, settings: FitSettings) -> None:
        self._inputs = {input_.name: input_ for input_ in spec.inputs if input_.type == "text"}
        self._summary, self._screen, self._settings = summary, screen, settings

    @cached_property
    def tag_separators(self) -> dict[str, str]:
        """The separator of each input that holds tag lists."""
        separators = {}
        for name, texts in self._level_samples.items():
            text_counts = {separator: sum(separator in text for text in texts) for separator in _SEPARATORS}
            separator = max(text_counts, key=text_counts.__getitem__)
            if self._inputs[name].is_list:
                separators[name] = LIST_SEPARATOR
            elif name in self._settings.tags:
                separators[name] = separator if text_counts[separator] else " "
            elif (
                name not in self._settings.text
                and text_counts[separator] > _MIN_SEPARATOR_FRACTION * len(texts)
                and _are_tag_lists(texts, separator)
            ):
                separators[name] = separator
        return separators

    @cached_property
    def free_text_inputs(self) -> list[str]:
        """The inputs named in `text`, and multi-word inputs with too many rare levels for level encoding to suffice."""
        return [name for name in self._level_samples if name in self._settings.text or self._is_free_text(name)]

    def _is_free_text(self, name: str) -> bool:
        counts = self._screen.get_level_counts(name)
        if name in self.tag_separators or len(counts) < _MIN_LEVELS:
            return False
        has_rare_levels = counts[counts < _MIN_FREQUENT_LEVEL_ROWS].sum() >= _MIN_RARE_ROW_FRACTION * counts.sum()
        return bool(has_rare_levels) and _are_multiword_texts(self._level_samples[name])

    @cached_property
    def _level_samples(self) -> dict[str, list[str]]:
        """A sample of the levels of each text input that is encodable (IDs included), or named in `text` or `tags`."""
        screen, explicit_names = self._screen, {*self._settings.text, *self._settings.tags}
        dictionaries = {
            name: self._summary.levels[name].dictionary
            for name in self._inputs
            if name in explicit_names or (screen.is_encodable(name) and not screen.is_excluded(name))
        }
        return {
            name: dictionary[make_stride_slice(len(dictionary), _SAMPLE_LEVELS)].drop_null().to_pylist()
            for name, dictionary in dictionaries.items()
        }


def _are_tag_lists(texts: list[str], separator: str) -> bool:
    """Return whether items recur across `texts` at varying positions, unlike the fixed fields of an address."""
    tag_lists = [split_words(text, separator) for text in texts]
    document_frequencies = Counter(tag for tags in tag_lists for tag in {*tags})
    reuse_count = sum(count for count in document_frequencies.values() if count > 1)
    are_reused = reuse_count > _MIN_TAG_REUSE_FRACTION * document_frequencies.total()
    leading_tags = {tags[0] for tags in tag_lists if tags}
    trailing_tags = {tags[-1] for tags in tag_lists if tags}
    return are_reused and 5 * len(leading_tags & trailing_tags) > len(leading_tags)


def _are_multiword_texts(texts: list[str]) -> bool:
    """Return whether `texts` average `_MIN_WORDS_PER_TEXT` words, ignoring words that occur in every text.

    In scripts written without spaces, two characters count as one word.
    """
    corpus = " ".join(texts)
    min_word_count = _MIN_WORDS_PER_TEXT * max(len(texts), 1) - len(UNSEGMENTED_SCRIPT_PATTERN.findall(corpus)) / 2
    # Fast path: most columns hold single-token codes.
    if max(len(corpus.split()), len(split_words(corpus))) < min_word_count:
        return False
    document_frequencies = Counter(word for text in texts for word in _extract_words(text))
    return sum(count for count in document_frequencies.values() if count < len(texts)) >= min_word_count


def _extract_words(text: str) -> set[str]:
    """Return the distinct words with letters, split on whitespace or by `split_words`, whichever gives more."""
    whitespace_words = {word for word in text.lower().split() if _LETTER_PATTERN.search(word)}
    alphabetic_words = {word for word in split_words(text) if word.isalpha() and len(word) > 1}
    return max(whitespace_words, alphabetic_words, key=len)
