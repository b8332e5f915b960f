"""Keep credentials out of URLs: a `${NAME}` reference replaces each, and is resolved only to open the URL."""

import hashlib
import os
import re
from collections.abc import Callable
from itertools import count
from threading import Lock
from urllib.parse import quote, unquote

from crossframe.errors import CrossframeError

_REFERENCE_PATTERN = re.compile(r"\$\{(secret:[a-z0-9-]+|[A-Za-z_]\w*)\}")
_SECRET_ENV_PREFIX = "CROSSFRAME_SECRET_"
_SCHEME_PATTERN = r"\b[a-zA-Z][a-zA-Z0-9+.-]*://"
# Group 2 is the secret: a password (any characters, but not a port), or an HTTP or Azure token or query string.
_SECRET_PATTERNS = [
    re.compile(r"(\bpostgres[\w+]*://[^\s/:@]*:)(?!\d+[/?#]|\$\{|\*\*\*@)([^\n@]*(?:@[^\s/@?#]*)*)(?=@)", re.I),
    re.compile(r"([?&](?:ssl)?password=)([^&#\s'\"]+)", re.I),
    re.compile(rf"({_SCHEME_PATTERN}[^\s/:@]*:)(?!\d+/|\$\{{)([^\s@]*(?:@[^\s/@?]*)*)(?=@)"),
    re.compile(r"(\bhttps?://)([^\s/:@?]+)(?=@)", re.I),
    re.compile(r"(\b(?:https?|abfss?|az|wasbs?)://[^\s?]*\?)([^\s'\"]+)", re.I),
]

# Functions that load a Prefect Secret block by name. The tasks register one, since this layer cannot import Prefect.
block_readers: list[Callable[[str], str]] = []
_resolved_secrets: dict[str, str] = {}
_environment_lock = Lock()


def is_reference(text: str) -> bool:
    return _REFERENCE_PATTERN.fullmatch(text) is not None


def has_references(text: str) -> bool:
    return ("://" in text and _REFERENCE_PATTERN.search(text) is not None) or is_reference(text.partition("#")[0])


def has_process_local_secrets(text: str) -> bool:
    """Return whether `text` references a secret that only this process and its children can resolve."""
    return f"${{{_SECRET_ENV_PREFIX}" in text


def replace_secrets_with_references(url: str) -> str:
    """Move the credentials in `url` to environment variables, which child processes inherit."""
    redacted_url = redact_secrets(url)

    def replace(match: re.Match[str]) -> str:
        if _is_placeholder(match[2]):
            return match[0]
        # Hash the redacted URL, so that the name reveals nothing about the secret and is specific to one host.
        prefix = _SECRET_ENV_PREFIX + hashlib.sha256(redacted_url.encode()).hexdigest()[:6].upper()
        with _environment_lock:
            names = (f"{prefix}_{number}" for number in count(1))
            name = next(name for name in names if os.environ.setdefault(name, match[2]) == match[2])
        return f"{match[1]}${{{name}}}"

    for pattern in _SECRET_PATTERNS:
        url = pattern.sub(replace, url)
    return url


def resolve_url(url: str) -> str:
    """Return `url` with references for its credentials.

    If `url` is a single reference, resolve it first, since the file format is inferred from the URL's suffix.
    """
    return replace_secrets_with_references(resolve_secret_references(url) if is_reference(url) else url)


def resolve_secret_references(url: str) -> str:
    """Replace each reference in `url` with its value, and record the value for `redact_secrets`."""

    def resolve_reference(match: re.Match[str]) -> str:
        name = match[1]
        secret = _read_secret_block(name.removeprefix("secret:")) if ":" in name else os.environ.get(name)
        if secret is None and name.startswith(_SECRET_ENV_PREFIX):
            raise CrossframeError(
                "This URL's credentials were given to another process, and are never stored. Write ${VARIABLE} in "
                "their place and set it on every machine, or ${secret:NAME} for a Prefect Secret block."
            )
        if secret is None:
            raise CrossframeError(f"The environment variable {name} is not set, and the URL needs it. Set it.")
        _resolved_secrets[secret] = "***" if name.startswith(_SECRET_ENV_PREFIX) else match[0]
        is_password = url[match.end() :].startswith("@")
        is_process_local = name.startswith(_SECRET_ENV_PREFIX)
        if url.lower().startswith("postgres") and (is_password or url[: match.start()].endswith("password=")):
            return quote(unquote(secret) if is_process_local else secret, safe="")
        return (
            quote(secret, safe=":")
            if is_password and not is_process_local and url.lower().startswith("http")
            else secret
        )

    return _REFERENCE_PATTERN.sub(resolve_reference, url) if has_references(url) else url


def format_redacted_url(url: str) -> str:
    """Replace the references to process-local secrets in `url` with `***`."""
    return re.sub(rf"\$\{{{_SECRET_ENV_PREFIX}\w+\}}", "***", url)


def redact_secrets(text: str) -> str:
    """Redact from `text` every secret resolved so far, and the credentials of any URL."""
    for secret, reference in list(_resolved_secrets.items()):
        for encoded_secret in (
            (secret, quote(secret, safe=":"), quote(secret, safe=""), unquote(secret)) if len(secret) > 5 else ()
        ):
            text = text.replace(encoded_secret, reference)
    for pattern in _SECRET_PATTERNS if "://" in text else ():
        text = pattern.sub(lambda match: match[0] if _is_placeholder(match[2]) else f"{match[1]}***", text)
    return text


def _is_placeholder(text: str) -> bool:
    """Return whether `text` is a reference, or a query string whose last value is one."""
    return _REFERENCE_PATTERN.search(text) is not None and is_reference(text.rpartition("=")[2])


def _read_secret_block(name: str) -> str:
    for read_block in block_readers:
        return read_block(name)
    raise CrossframeError(f"Only the flows can open the Secret block {name!r}. Elsewhere, use ${{VARIABLE}}.")
