"""Read, list and atomically write local paths and fsspec URLs."""

import errno
import io
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
from filelock import FileLock

from crossframe.errors import CrossframeError
from crossframe.io import credentials

AnyPath = str | os.PathLike[str]

_STORAGE_CLIENT_PACKAGES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "paramiko")
_CONFLICT_RETRY_DELAYS_SECONDS = (0.1, 0.5, 2)


def is_local(path: AnyPath) -> bool:
    return not ("://" in str(path) or credentials.has_references(str(path))) or str(path).startswith("file:")


def is_http_url(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def is_database(path: str) -> bool:
    return re.match(r"(postgres(ql)?|sqlite)(\+\w+)?://|\$\{[^}]+\}#", path, re.IGNORECASE) is not None


def is_path_like(text: str) -> bool:
    """Return whether `text` contains a dot or a path separator, and so cannot be a plan name."""
    return any(character in text for character in "./\\")


def get_file_name(path: str) -> str:
    """Return the last component of `path`. For a database URL, return the table name or "query"."""
    if is_database(path):
        table = path.partition("#")[2]
        return "query" if re.search(r"\s", table) else table.rsplit(".", 1)[-1]
    return (path.partition("?")[0] if is_http_url(path) else path).rsplit("/", 1)[-1]


def to_absolute(path: AnyPath, base: Path = Path()) -> str:
    """Return a local path as absolute with forward slashes, or a URL with references for its credentials."""
    if match := re.fullmatch(r"(sqlite(?:\+\w+)?:///)([^#$]+)(.*)", str(path), re.DOTALL | re.IGNORECASE):
        return match[1] + to_absolute(match[2], base) + match[3]
    if not is_local(path):
        return credentials.replace_secrets_with_references(str(path)).rstrip("" if is_database(str(path)) else "/")
    text, is_uri = re.subn(r"^file:(//(localhost(?=/))?|(?=/))", "", str(path))
    return (base / Path(unquote(text) if is_uri else text).expanduser()).resolve().as_posix()


def get_filesystem(path: AnyPath) -> Any:
    filesystem, _ = _resolve_filesystem(str(path))
    return filesystem


def _resolve_filesystem(path: str) -> tuple[Any, str]:
    """Return the file system of `path`, and `path` as its listings spell it: resolved, and without the protocol."""
    # Other processes write too, so cached listings would be stale. SFTP caches none, and gives its options to paramiko.
    options: dict[str, Any] = {} if path.startswith(("sftp:", "ssh:")) else {"use_listings_cache": False}
    if is_http_url(path):  # Re-encoding a signed URL would invalidate its signature.
        options |= {"encoded": "?" in path, "client_kwargs": {"trust_env": True}}
    try:
        url = credentials.resolve_secret_references(path)
        filesystem, stripped_path = fsspec.core.url_to_fs(url, **options)
    except CrossframeError:
        raise
    except Exception as error:  # Some file systems authenticate on construction, with their own exception types.
        raise CrossframeError(credentials.redact_secrets(f"Cannot open {path!r}: {error}")) from None
    return (filesystem if is_local(path) else _RemoteFileSystem(filesystem)), stripped_path


class _RemoteFileSystem:
    """A file system proxy that resolves references in paths, and raises `OSError` with the secrets redacted."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    @contextmanager
    def open(self, path: str, mode: str) -> Iterator[Any]:
        """Open `path`. An HTTP file is downloaded whole, since a server need not give ranges or a length."""
        try:
            with io.BytesIO(self.cat_file(path)) if is_http_url(path) else self.__getattr__("open")(path, mode) as file:
                yield file
        except Exception as error:
            if type(error).__module__.partition(".")[0] not in _STORAGE_CLIENT_PACKAGES:
                raise
            raise _as_os_error(error) from None

    def __getattr__(self, name: str) -> Any:
        def call_method(*arguments: Any, **options: Any) -> Any:
            resolved_arguments = [
                credentials.resolve_secret_references(item) if isinstance(item, str) else item for item in arguments
            ]
            try:
                return getattr(self._filesystem, name)(*resolved_arguments, **options)
            except Exception as error:
                raise _as_os_error(error) from None

        return call_method


def _as_os_error(error: Exception) -> OSError:
    """Convert a storage client's exception to a redacted `OSError`, which the retry policy recognizes."""
    message = credentials.redact_secrets(str(error))
    if isinstance(error, OSError) and type(error).__module__ == "builtins":
        return (
            type(error)(error.errno, message.removeprefix(f"[Errno {error.errno}] "))
            if error.errno
            else type(error)(message)
        )
    return OSError(errno.EIO, message)


def path_exists(path: str) -> bool:
    return bool(get_filesystem(path).exists(path))


def read_bytes(path: str) -> bytes:
    content: bytes = get_filesystem(path).cat_file(path)
    return content


def list_directory(directory: str) -> list[str]:
    try:
        return sorted(
            path.rstrip("/").rsplit("/", 1)[-1] for path in get_filesystem(directory).ls(directory, detail=False)
        )
    except FileNotFoundError, NotADirectoryError:
        return []


def remove_path(path: str) -> None:
    try:
        get_filesystem(path).rm(path, recursive=True)
    except FileNotFoundError:
        return


def move_directory(source: str, target: str) -> None:
    """Move a directory: atomically on a local disk, and file by file on object storage."""
    if is_local(source):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
        return
    move_files(source, target)


def move_files(source: str, target: str) -> None:
    """Move the files under `source` into `target`, atomically replacing each file of the same name."""
    filesystem = get_filesystem(source)
    for name in find_files(source):
        if is_local(source):
            Path(target, name).parent.mkdir(parents=True, exist_ok=True)
            Path(source, name).replace(Path(target, name))
        else:
            filesystem.cp_file(f"{source}/{name}", f"{target}/{name}")
            filesystem.rm_file(f"{source}/{name}")


def find_files(directory: str, pattern: str | None = None) -> dict[str, Any]:
    """Map the relative path of each file under `directory` that matches `pattern` to its fsspec info."""
    filesystem, root = _resolve_filesystem(directory)
    entries = (
        filesystem.find(directory, detail=True)
        if pattern is None
        else filesystem.glob(f"{directory}/{pattern}", detail=True)
    )
    root = root.rstrip("/")
    return {path[len(root) :].lstrip("/"): info for path, info in entries.items() if info["type"] != "directory"}


def get_modified_time(info: dict[str, Any]) -> float:
    """Return the modification time in an fsspec `info` dictionary, as a Unix timestamp."""
    timestamp = next(info[key] for key in ("mtime", "LastModified", "last_modified", "created") if info.get(key))
    return timestamp.timestamp() if isinstance(timestamp, datetime) else float(timestamp)


@contextmanager
def write_atomically(path: AnyPath, exclusive: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary local path, and move that file to `path` if the block succeeds.

    If `exclusive`, raise `FileExistsError` when `path` exists. If `durable`, fsync a local file first.
    """
    target = to_absolute(path)
    directory = Path(target).parent if is_local(target) else Path(tempfile.gettempdir())
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / f".{uuid.uuid4().hex}.partial"
    try:
        yield temporary_path
        if not is_local(target):
            get_filesystem(target).put_file(str(temporary_path), target, mode="create" if exclusive else "overwrite")
            return
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        (_link_exclusively if exclusive else os.replace)(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _link_exclusively(temporary_path: Path, target: str) -> None:
    """Create `target` unless it exists. Use a file lock where hard links are unsupported, as on SMB mounts."""
    try:
        os.link(temporary_path, target)
    except FileExistsError:
        raise
    except OSError:
        with FileLock(Path(target).with_name(".lock")):
            if Path(target).exists():
                raise FileExistsError(target) from None
            temporary_path.replace(target)


def write_bytes(path: AnyPath, content: Any, durable: bool = True) -> None:
    with write_atomically(path, durable=durable) as file:
        file.write_bytes(content)


def create_file(path: str, content: bytes) -> None:
    """Write `content` to a new file. Raise `FileExistsError` if another writer created `path` first.

    If the response to a write is lost, the client reports a failure, or a conflict with its own retry. The stored
    content then shows whether the write succeeded, so it must differ between writers that are not interchangeable.
    """
    for delay in (*_CONFLICT_RETRY_DELAYS_SECONDS, None):
        try:
            with write_atomically(path, exclusive=True) as file:
                file.write_bytes(content)
            return
        except OSError as error:
            if path_exists(path):
                break
            # S3 answers 409 while another conditional write is in flight, which may yet fail.
            if delay is None or is_local(path) or error.errno not in (errno.EBUSY, errno.EIO):
                raise
            time.sleep(delay)
    if read_bytes(path) != content:
        raise FileExistsError(path)


def normalize_location(path: str) -> str:
    """Return the canonical form of an absolute path or URL, without credentials or protocol aliases."""
    if is_local(path) or "://" not in path:
        return path
    protocol, _, location = path.partition("://")
    protocol = protocol.lower().partition("+")[0]
    if is_database(path):
        protocol = protocol.removesuffix("ql")
    elif not is_http_url(path):
        with suppress(ImportError, ValueError):
            names = fsspec.get_filesystem_class(protocol).protocol
            protocol = names if isinstance(names, str) else names[0]
    # In Azure's URLs the user name is the container.
    user_info = r"^[^/]*@" if is_database(path) or is_http_url(path) else r":[^/]*(?=@)"
    return f"{protocol}://{re.sub(user_info, '', location, count=1)}"
