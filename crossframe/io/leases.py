"""Leases record which runs are using a store, to distinguish a killed run's files from a live run's."""

import json
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from filelock import FileLock, Timeout

from crossframe.io import paths

_LEASE_TTL_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Lease:
    """A run's lease on a store.

    `id` also names the run's scratch directories. `output_directory` is outside the store, and may contain one.
    """

    id: str
    start_time: float
    is_live: bool
    flow_run_id: str | None = None
    output_directory: str | None = None


def get_lease_directory(store: str) -> str:
    return f"{store}/cache/runs"


def get_rows_directory(store: str, lease_id: str) -> str:
    """Return the directory for a run's copies of non-file sources. It is removed when the lease is released."""
    return f"{get_lease_directory(store)}/{lease_id}.rows"


def get_scratch_path(directory: str, lease_id: str) -> str:
    return f"{directory}/.{lease_id}.partial"


@contextmanager
def acquire_lease(store: str, flow_run: str | None = None, out: str | None = None) -> Iterator[str]:
    """Hold a lease and yield its ID. A local store also gets a file lock, which the OS releases on exit."""
    lease_id = uuid.uuid4().hex[:12]
    path = f"{get_lease_directory(store)}/{lease_id}"
    lock_host = None
    with ExitStack() as stack:
        if paths.is_local(store):
            stack.callback(paths.remove_path, f"{path}.lock")
            with suppress(NotImplementedError):
                stack.enter_context(_make_file_lock(path))
                lock_host = socket.gethostname()
        record = {"locked_on": lock_host, "flow_run": flow_run, "out": out}
        paths.write_bytes(path, json.dumps(record).encode(), durable=False)
        stack.callback(paths.remove_path, path)
        stack.callback(paths.remove_path, get_rows_directory(store, lease_id))
        yield lease_id


def list_leases(store: str) -> list[Lease]:
    """List the leases. One with no usable lock (object storage, another host) is live until its TTL expires."""
    leases = []
    for name, info in paths.find_files(get_lease_directory(store)).items():
        if "." in name:
            continue
        path = f"{get_lease_directory(store)}/{name}"
        start_time = paths.get_modified_time(info)
        try:
            record = json.loads(paths.read_bytes(path))
        except FileNotFoundError:
            continue
        except ValueError:
            record = {}
        has_local_lock = record.get("locked_on") == socket.gethostname() and paths.is_local(store)
        is_live = _is_locked(path) if has_local_lock else start_time > time.time() - _LEASE_TTL_SECONDS
        leases.append(Lease(name, start_time, is_live, record.get("flow_run"), record.get("out")))
    return leases


def _make_file_lock(path: str) -> FileLock:
    return FileLock(f"{path}.lock", timeout=0)


def _is_locked(path: str) -> bool:
    try:
        with _make_file_lock(path):
            return False
    except Timeout, PermissionError:
        return True
