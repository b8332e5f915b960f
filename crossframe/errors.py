"""User-facing errors and warnings, and helpers that format their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class CrossframeError(ValueError):
    """Base of every error that a user can cause."""


class LeakError(CrossframeError):
    """Cross-frame columns leak the outcome of their own row.

    Parameters
    ----------
    message : str
        How they leak, and the remedy.
    columns : iterable of str
        The names of the leaking columns, stored as the attribute `columns`.
    """

    def __init__(self, message: str, columns: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.columns = list(columns)


class Alert(CrossframeError):
    """Raised by a `strict` run if its version was rejected or held, or its batch has drifted.

    Parameters
    ----------
    message : str
        What happened, and which version is live.
    result : Version or Prepared
        What the run would have returned, stored as the attribute `result`.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class ServerError(CrossframeError):
    """The Prefect server is unreachable, or rejected the request."""


class DatabaseUnavailableError(CrossframeError, ConnectionError):
    """A database is unreachable, or the connection was lost. The flows retry."""


class CorruptVersionError(CrossframeError):
    """A published version's files do not match their digests."""


class UnparseableValuesError(CrossframeError):
    """Values cannot be parsed as their column's type. `mask` is true at their rows."""

    def __init__(self, message: str, mask: Any = None) -> None:
        super().__init__(message)
        self.mask = mask


class AmbiguousFormatError(CrossframeError):
    """A column's text is consistent with two formats that give different values."""


class AmbiguousDatesError(AmbiguousFormatError):
    """The order of day and month is ambiguous."""


class CrossframeWarning(UserWarning):
    """The result is valid, but probably not what was intended."""


class TrainingRowsWarning(CrossframeWarning):
    """A plan was applied to the rows that it was fitted on."""


def format_value(value: object) -> str:
    """Return `repr(value)`, truncated to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[-1]}"


def format_list(values: Iterable[object], max_items: int = 5) -> str:
    """Format the first `max_items` values, followed by the number omitted."""
    items = list(values)
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(format_value, items[:max_items])) + suffix


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists the choices if none is close."""
    choice_by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := get_close_matches(name.lower(), choice_by_lowercase, n=1):
        return f"Did you mean {format_value(choice_by_lowercase[matches[0]])}?"
    if not choice_by_lowercase:
        return "There are none yet."
    return f"Choose from {format_list(choice_by_lowercase.values(), 12)}."


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters with their escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
