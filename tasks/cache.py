"""The content-addressed cache. Each result is a file named by its digest, and is verified on every read.

Prefect's cache policies are not used: they do not verify a hit, which may refer to missing or corrupt files, and they
reach object storage only through a block saved on the server.
"""

import inspect
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from functools import cache, partial
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from threading import Lock
from types import CodeType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any, cast, get_origin

import numpy as np
from cachetools import LRUCache

from crossframe.errors import CrossframeError
from crossframe.io import checksums, paths
from crossframe.io.arrow import compute_arrow_digest, save_arrow
from crossframe.io.leases import list_leases
from crossframe.io.partitions import Partition
from crossframe.pipeline.workspace import ContextRefs, Ref, SharedContext
from crossframe.settings import FitSettings, get_import_path
from crossframe.tasks.codec import as_table, from_bytes
from crossframe.training.context import FitContext
from crossframe.utils.models import Model, extract_settings_group

_CACHE_KEY_LIBRARIES = ("charset-normalizer", "clevercsv", "numpy", "pandas", "pyarrow", "python-calamine", "scipy")


@dataclass(frozen=True)
class _MemoryEntry:
    value: Any
    size_bytes: int


# Recently used values, so that later steps in this process need not read them back. Keyed by the limit in bytes.
_memory_caches: dict[int, LRUCache[str, _MemoryEntry]] = {}
_memory_cache_lock = Lock()


class _UncacheableError(Exception):
    pass


@cache
def compute_code_digest() -> str:
    """Return a digest of the package's source and the versions of `_CACHE_KEY_LIBRARIES`."""
    packages = ("crossframe", "crossframe.flows", "crossframe.schemas", "crossframe.tasks")
    sources = [path for package in packages for path in sorted(Path(str(files(package))).rglob("*.py"))]
    versions = "".join(map(version, _CACHE_KEY_LIBRARIES)).encode()
    return checksums.compute_digest(b"".join(dict.fromkeys(path.read_bytes() for path in sources)) + versions)


def compute_cache_key(*components: Any) -> str | None:
    """Return a digest of a step's name and arguments, or None if they include user code that declares no version."""

    def encode_value(value: Any) -> Any:
        if isinstance(value, Partition):
            return value.identity
        if callable(value) and getattr(value, "version", None) is not None:
            return str(value.version), _describe_structure(value)
        if isinstance(value, Model) or (is_dataclass(value) and not callable(value)):
            return type(value).__name__, vars(value)
        raise _UncacheableError

    try:
        return checksums.compute_digest(json.dumps([compute_code_digest(), components], default=encode_value).encode())
    except _UncacheableError, RecursionError:
        return None


def _describe_structure(value: Any) -> Any:
    """Describe a callable's code and bound values, which can differ between callables of one name and version."""
    components: list[Any]
    match value:
        case None | str() | bytes() | int() | float() | np.generic() | EllipsisType():
            return repr(value)
        case list() | tuple() | dict():
            return type(value).__name__, list(
                map(_describe_structure, value.items() if isinstance(value, dict) else value)
            )
        case set() | frozenset():
            return sorted(json.dumps(_describe_structure(item)) for item in value)
        case CodeType():
            components = [value.co_code, value.co_names, value.co_consts]
        case FunctionType():
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            components = [value.__code__, value.__defaults__, value.__kwdefaults__, closure, vars(value)]
        case MethodType():
            components = [value.__func__, value.__self__]
        case partial():
            components = [value.func, value.args, value.keywords, vars(value)]
        case _ if callable(value) and isinstance(call := type(value).__call__, FunctionType):
            components = [call, value.__getstate__()]
        case _ if isinstance(value, type | np.ufunc) or (inspect.isroutine(value) and _is_unbound(value)):
            return repr(value).partition(" at 0x")[0]
        case _:
            raise _UncacheableError
    return get_import_path(value), _describe_structure(components)


def _is_unbound(routine: Any) -> bool:
    return isinstance(getattr(routine, "__self__", None), ModuleType | None)


@dataclass(frozen=True)
class Cache:
    """A `Workspace` in the `cache/` directory of `store`. It accesses no file outside that directory."""

    store: str
    max_memory_bytes: int = 250_000_000
    shared_context: SharedContext = field(default_factory=SharedContext, compare=False, repr=False)

    def load_context(self, refs: ContextRefs, settings: FitSettings) -> FitContext:
        return self.shared_context.load(self, refs, extract_settings_group(settings, FitSettings))

    def load[Value](self, ref: Ref[Value]) -> Value:
        with _memory_cache_lock:
            entry = self._get_memory_cache().get(ref.key)
        return cast(Value, entry.value if entry else self._read_object(ref.key))

    def save[Value](self, value: Value) -> Ref[Value]:
        table = as_table(value)
        digest = compute_arrow_digest(table)
        save_arrow(table, self._get_object_path(digest))
        self._store_in_memory(digest, value, table.nbytes)
        return Ref(digest)

    def record_result[StepResult](self, key: str | None, result: StepResult) -> StepResult:
        """Record a step's `result`, a `Ref` or a dataclass of them, under `key`."""
        if key:
            refs = [result] if isinstance(result, Ref) else vars(result).values()
            digests = [ref.key for ref in refs]
            entry = json.dumps({"digests": digests, "check": compute_cache_key(key, digests)})
            paths.write_bytes(self._get_entry_path(key), entry.encode(), durable=False)
        return result

    def find_result[StepResult](self, key: str | None, result_type: type[StepResult]) -> StepResult | None:
        """Return the result recorded under `key`, or None if any of its files is missing or corrupt."""
        if key is None:
            return None
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            entry = json.loads(paths.read_bytes(self._get_entry_path(key)))
            digests = entry["digests"]
            checksum_matches = (
                checksums.compute_file_digest(self._get_object_path(digest)) == digest for digest in digests
            )
            if entry["check"] == compute_cache_key(key, digests) and all(checksum_matches):
                if paths.is_local(self.store):  # `trim` evicts by modification time.
                    for path in [self._get_entry_path(key), *map(self._get_object_path, digests)]:
                        os.utime(path)
                refs: list[Any] = list(map(Ref, digests))
                return cast(StepResult, refs[0]) if get_origin(result_type) is Ref else result_type(*refs)
        return None

    def clear_memory(self) -> None:
        self.shared_context.clear()
        with _memory_cache_lock:
            _memory_caches.clear()

    def trim(self, limit_gb: float) -> int:
        """Delete the least recently used files until the cache fits in `limit_gb`, and return its size in bytes.

        Files that were used since the oldest live run started are kept.
        """
        directory = f"{self.store}/cache"
        file_infos = {name: info for name, info in paths.find_files(directory).items() if not name.startswith("runs/")}
        size_bytes: int = sum(info["size"] for info in file_infos.values())
        if size_bytes <= limit_gb * 1e9:
            return size_bytes
        run_start_times = (lease.start_time for lease in list_leases(self.store) if lease.is_live and lease.flow_run_id)
        protected_since = min(run_start_times, default=time.time())
        for name in sorted(file_infos, key=lambda name: paths.get_modified_time(file_infos[name])):
            if size_bytes <= limit_gb * 1e9 or paths.get_modified_time(file_infos[name]) >= protected_since:
                break
            paths.remove_path(f"{directory}/{name}")
            size_bytes -= file_infos[name]["size"]
        return size_bytes

    def _read_object(self, digest: str) -> Any:
        with suppress(FileNotFoundError):
            content = paths.read_bytes(self._get_object_path(digest))
            if checksums.compute_digest(content) == digest:
                value = from_bytes(content)
                self._store_in_memory(digest, value, len(content))
                return value
        raise CrossframeError(
            f"The cache file {self._get_object_path(digest)!r} was changed or removed during the run. Run again."
        )

    def _get_memory_cache(self) -> LRUCache[str, _MemoryEntry]:
        return _memory_caches.setdefault(
            self.max_memory_bytes, LRUCache(self.max_memory_bytes, lambda entry: entry.size_bytes)
        )

    def _store_in_memory(self, digest: str, value: Any, size_bytes: int) -> None:
        if size_bytes <= self.max_memory_bytes:
            with _memory_cache_lock:
                self._get_memory_cache()[digest] = _MemoryEntry(value, size_bytes)

    def _get_entry_path(self, key: str) -> str:
        return f"{self.store}/cache/keys/{key}.json"

    def _get_object_path(self, digest: str) -> str:
        return f"{self.store}/cache/objects/{digest}.arrow"
