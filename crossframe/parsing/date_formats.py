"""Infer the properties of text dates that need a whole column: the order of day and month, and the century."""

import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from crossframe.errors import AmbiguousDatesError, format_value
from crossframe.parsing.numbers import match_regex
from crossframe.release import RELEASE_YEAR
from crossframe.utils.arrays import Ints

ISO_FORMAT = "ISO8601"
BIRTH_DATE_NAME_PATTERN = re.compile(r"birth|born|(^|[^a-z])dob($|[^a-z])", re.IGNORECASE)

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?)\.?"
)
_DAY, _YEAR = r"\d\d?(st|nd|rd|th)?", r"(19|20)\d\d"
_TIME_SUFFIX = r"($|[ t,:]+(at )?\d\d?(:\d\d| ?[ap]m).*$)"
_NUMERIC_DATE = r"(\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d)"
_MONTH_NAME_DATE = rf"({_DAY}[-/. ]*(of )?{_MONTH}[-/, ]*|{_MONTH}[-/ ]*{_DAY}[-/, ]+)(\d\d|\d{{4}})"
_YEAR_FIRST_DATE = rf"\d{{4}}[-/.] ?(\d\d?|{_MONTH})[-/.] ?\d\d?\.?"
_YEAR_MONTH = rf"{_YEAR}[-/](0[1-9]|1[0-2]|{_MONTH})|(0?[1-9]|1[0-2])/{_YEAR}|{_MONTH}([-/, ]*{_YEAR}|-\d\d)"
_COMPACT_DATE = rf"{_YEAR}(0[1-9]|1[0-2])[0-3]\d(t?[0-2]\d[0-5]\d[0-5]\dz?)?"
_WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
# Text that can only be a date. pandas would also parse "1.5" or "May".
DATE_PATTERN = (
    rf"(?i)^{_WEEKDAY}(({_NUMERIC_DATE}|{_MONTH_NAME_DATE}|{_YEAR_FIRST_DATE}){_TIME_SUFFIX}|({_YEAR_MONTH}|{_COMPACT_DATE})$"
    rf"|{_YEAR}-w[0-5]\d-[1-7]$)"
)
# Less common formats, each with a replacement that matches `DATE_PATTERN`.
_ALIAS_REPLACEMENTS = (
    (r"^([a-z]{3} +)?([a-z]{3}) +(\d\d?) (\d\d:\d\d.*) (\d{4})$", r"\2 \3 \5 \4"),
    (r"^(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?),? (.+)$", r"\2 \1"),
    (r"^(\d\d?)\. (\d\d?)\. (\d{4})", r"\1.\2.\3"),
    (r"^(\d\d?)[ _](\d\d?)[ _]((?:19|20)\d\d)", r"\1/\2/\3"),
    (r"^((?:19|20)\d\d)[ _年]([01]?\d|[a-z]{3,9})[ _月](\d\d?)日?( |$)", r"\1-\2-\3\4"),
    (r"^((?:19|20)\d\d)(?:m(\d\d)| ([a-z]{3,9}))$", r"\1-\2\3"),
    (r"(\d[ t]\d\d?)\.(\d\d)\.(\d\d)(\.\d+)?( [ap]m)?$", r"\1:\2:\3\5"),
    (r" '(\d\d)$", r" \1"),
    (r"^(\d{4})-?w(\d\d)$", r"\1-w\2-1"),
    (r"(:\d\d) ?(?:gmt|utc)([+-][\d:]+)( \(.*\))?$", r"\1\2"),  # dateutil would reverse the sign.
    ("-w00-", "-w01-"),
    (r"^(q[1-4])[ /-]?(\d{4})$", r"\2\1"),
    *((rf"^(\d{{4}})[ /-]?q{quarter + 1}$", rf"\1-{3 * quarter + 1:02}") for quarter in range(4)),
)
DATE_ALIAS_PATTERN = "|".join(pattern for pattern, _ in _ALIAS_REPLACEMENTS)
_NUMERIC_DATE_PARTS_PATTERN = (
    r"(?i)^(?P<weekday>[a-z.,]+ +)?(?P<first>\d\d?)(?P<separator>[-/.])(?P<second>\d\d?)[-/.](?P<year>\d+)(?P<time>.*)"
)
_TWO_DIGIT_YEAR_PATTERN = (
    rf"(?i)^(?P<start>{_WEEKDAY}(\d\d?[-/.]\d\d?[-/.]|{_DAY}[-/. ]*{_MONTH}[-/, ]*|{_MONTH}([-/ ]*{_DAY}[-/, ]+|-)))"
    rf"(?P<year>\d\d)(?P<time>{_TIME_SUFFIX})"
)
# Arrow's extract_regex accepts only named groups.
_TWO_DIGIT_YEAR_PATTERN = re.sub(r"\((?!\?)", "(?:", _TWO_DIGIT_YEAR_PATTERN)


def normalize_aliases(tokens: pa.Array) -> pa.Array:
    """Rewrite dates in less common formats so that they match `DATE_PATTERN`."""
    if match_regex(tokens, DATE_ALIAS_PATTERN).any():
        for pattern, replacement in _ALIAS_REPLACEMENTS:
            tokens = pc.replace_substring_regex(tokens, pattern, replacement)
    return tokens


def is_day_first(date_format: str | None) -> bool | None:
    """Return whether the day precedes the month, or None unless the format starts with a numeric day and month."""
    match = re.match(r"(?:%[aA]\W*)?%([dm])\W*%[dm]", date_format or "")
    return match[1] == "d" if match else None


def infer_date_format(dates: pa.Array, name: str, day_first: bool | None = None) -> str | None:
    """Infer the format of texts that match `DATE_PATTERN`, if it has a name. `day_first` settles the order."""
    if numeric_format := infer_numeric_date_format(dates, name, day_first):
        return numeric_format
    example = expand_two_digit_years(pc.utf8_upper(dates[:1]), 2068)[0].as_py().title()
    if re.match(r"\d{4}-\d\d-\d\d", example):
        return ISO_FORMAT
    with warnings.catch_warnings(action="ignore"):  # pandas warns about the order, which is unambiguous here.
        # pandas names no format for a month and a year alone.
        date_format = guess_datetime_format(example) or (guess_datetime_format(f"28 {example}") or "")[3:]
    has_short_year = len(example) > len(dates[0].as_py())
    return (date_format.replace("%Y", "%y") if has_short_year else date_format) or None


def infer_numeric_date_format(tokens: pa.Array, name: str, day_first: bool | None = None) -> str | None:
    """Infer the format of the tokens that start with a numeric day and month, or return None if there are none."""
    if not len(tokens := tokens.filter(match_regex(tokens, f"(?i)^{_WEEKDAY}{_NUMERIC_DATE}{_TIME_SUFFIX}"))):
        return None
    parts = pc.extract_regex(tokens, _NUMERIC_DATE_PARTS_PATTERN)
    first_field, second_field, third_field = (
        parts.field(part).cast(pa.int64()).to_numpy() for part in ("first", "second", "year")
    )
    example = parts[0].as_py()
    separator = str(example["separator"])
    year = "%Y" if len(example["year"]) == 4 else "%y"
    colon_count = example["time"].count(":")
    time_format = " %H:%M:%S"[: 3 * colon_count + 3] if colon_count else ""
    if time_format and example["time"].lower().endswith("m"):
        time_format = time_format.replace("%H", "%I") + " %p"
    day_first_format, month_first_format, year_first_format = (
        separator.join(order) + time_format for order in (("%d", "%m", year), ("%m", "%d", year), ("%y", "%m", "%d"))
    )
    day_first_count, month_first_count = np.count_nonzero(first_field > 12), np.count_nonzero(second_field > 12)
    # Year-first dates within one or two years would otherwise parse as one or two days in many years.
    if (
        year == "%y"
        and third_field.max() <= 31
        and second_field.max() <= 12
        and 3 * (np.ptp(first_field) + 1) < np.ptp(third_field)
    ):
        candidates = year_first_format, day_first_format
    elif day_first_count or month_first_count:
        return day_first_format if day_first_count >= month_first_count else month_first_format
    elif day_first is not None or separator == "." or (first_field == second_field).all():
        return month_first_format if day_first is False else day_first_format
    else:
        candidates = day_first_format, month_first_format
    raise AmbiguousDatesError(
        f"Column {format_value(name)} has dates such as {format_value(tokens[0].as_py())}, which fit both "
        f"{candidates[0]} and {candidates[1]}. Set date_format to one of them to read the file, or train with "
        f"types={ {name: candidates[0]} }."
    )


def reorder_to_year_first(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Rewrite numeric dates as year-month-day, because pandas would choose the order separately for each text."""
    order = {True: r"\4-\3-\2", False: r"\4-\2-\3", None: "?"}[day_first]
    return pc.replace_substring_regex(texts, r"^([A-Z.,]+ +)?(\d\d?)[-/.](\d\d?)[-/.](\d+)", order)


def expand_two_digit_years(texts: pa.Array, last_year: int) -> pa.Array:
    """Replace each two-digit year with the matching year in the 100 years that end with `last_year`."""
    if not (has_short_year := match_regex(texts, _TWO_DIGIT_YEAR_PATTERN)).any():
        return texts
    parts = pc.extract_regex(texts.filter(has_short_year), _TWO_DIGIT_YEAR_PATTERN)
    years = pa.array(last_year - (last_year - _extract_years(parts)) % 100).cast(texts.type)
    joined = pc.binary_join_element_wise(parts.field("start"), years, parts.field("time"), pa.scalar("", texts.type))
    return pc.replace_with_mask(texts, has_short_year, joined)


def infer_pivot_year(dates: pa.Array, name: str) -> int | None:
    """Return the `last_year` for `expand_two_digit_years`, or None if there are no two-digit years.

    The years are cyclic modulo 100. The cycle is split at its widest gap, and placed in the more likely century.
    """
    if not (has_short_year := match_regex(dates, _TWO_DIGIT_YEAR_PATTERN)).any():
        return None
    years = np.unique(_extract_years(pc.extract_regex(dates.filter(has_short_year), _TWO_DIGIT_YEAR_PATTERN)))
    current_year = RELEASE_YEAR
    if BIRTH_DATE_NAME_PATTERN.search(name):
        years = current_year - (current_year - years) % 100
        return int(years.min() + years.max()) // 2 + 50
    gaps = np.diff(years, append=years[0] + 100)
    midpoint = int(years[gaps.argmax()] - (100 - gaps.max()) // 2)
    return current_year + 15 - (current_year + 15 - midpoint) % 100 + 50


def _extract_years(parts: pa.StructArray) -> Ints:
    return np.asarray(parts.field("year").cast(pa.int64()))
