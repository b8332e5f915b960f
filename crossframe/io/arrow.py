"""Write and hash Arrow IPC files, for content-addressed storage."""

import io
from typing import Any

import pyarrow as pa

from crossframe.io import checksums, paths


def compute_arrow_digest(table: pa.Table) -> str:
    """Return the digest of the file that `save_arrow` would write."""
    return str(write_arrow(table, _HashingSink()).hasher.hexdigest())


def save_arrow(table: pa.Table, path: str) -> None:
    with paths.write_atomically(path, durable=False) as file, pa.OSFile(str(file), "wb") as sink:
        write_arrow(table, sink)


class _HashingSink(io.RawIOBase):
    def __init__(self) -> None:
        self.hasher = checksums.create_hasher()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.hasher.update(content)
        return len(content)


def write_arrow(table: pa.Table, sink: Any) -> Any:
    """Write `table` to `sink` in the Arrow IPC file format, and return `sink`."""
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(unify_dictionaries=True)) as writer:
        writer.write_table(table)
    return sink
