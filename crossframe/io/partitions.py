"""List the partitions of a file, directory or glob, and verify that each is unchanged when it is read."""

from collections.abc import Iterable
from dataclasses import dataclass
from glob import glob, has_magic
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd
from pyarrow import ArrowException

from crossframe.errors import CrossframeError, suggest_name
from crossframe.io.checksums import compute_file_digest
from crossframe.io.files import (
    PARQUET_SUFFIXES,
    PARTITION_SUFFIXES,
    READABLE_SUFFIXES,
    get_format_suffix,
    is_hidden,
    read_file,
)
from crossframe.io.parquet import read_parquet_metadata
from crossframe.io.paths import find_files, get_filesystem, is_database, is_http_url, is_local, list_directory
from crossframe.io.table_formats import check_no_table_format
from crossframe.options import ReadOptions
from crossframe.settings import ColumnSettings
from crossframe.table.frame_adapter import FrameAdapter
from crossframe.table.inputs import Input
from crossframe.table.pending_labels import Cutoff, select_mature_rows
from crossframe.table.schema_inference import parse_training_frame
from crossframe.table.text_parsing import ReadSchema, build_training_schema
from crossframe.utils.parallel import map_parallel

_MAX_VALUES_IN_MEMORY = 250_000_000
_VALUES_PER_PARTITION = 25_000_000
_HIVE_MISSING = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Partition:
    """A file, or a subset of its row groups. `etag` changes whenever the file is written to.

    For a local copy of another source, `origin` replaces `path` in messages. Training omits rows after any `cutoff`.
    """

    path: str
    digest: str
    etag: str
    row_groups: tuple[int, ...] | None = None
    hive_columns: tuple[tuple[str, str | None], ...] = ()
    origin: str | None = None
    cutoff: Cutoff | None = None

    @property
    def name(self) -> str:
        return self.origin or self.path

    @property
    def identity(self) -> tuple[Any, ...]:
        """The values that determine the result of `read`."""
        return self.digest, get_format_suffix(self.path), self.row_groups, self.hive_columns, self.cutoff

    @property
    def key(self) -> str:
        """Identifies the partition's rows in a manifest."""
        return self.digest if self.row_groups is None else f"{self.digest}:{self.row_groups[0]}"

    @property
    def seed(self) -> int:
        """The seed of the fold assignment, which is independent of the partition's position in the source."""
        return int(self.digest, 16) + (self.row_groups or (0,))[0]

    def check_unchanged(self) -> None:
        """Raise if the content changed. The etag alone also changes with the owner or permissions."""
        if (etag := _get_etag(self.path)) != self.etag and not (etag and compute_file_digest(self.path) == self.digest):
            raise CrossframeError(f"{self.path!r} changed during the run. Run again once it is complete.")

    def read(self, options: ReadOptions, expected: ReadSchema) -> pd.DataFrame:
        try:
            frame = read_file(self.path, options, expected, self.row_groups, display_name=self.name)
        finally:
            self.check_unchanged()
        for name, input_ in expected.plan_inputs.items() if is_database(self.name) else ():
            # A database keeps no zone with an instant, so it is in the plan's, as in the plan's SQL.
            if input_.zone and name in frame and isinstance(frame[name].dtype, pd.DatetimeTZDtype):
                frame[name] = frame[name].dt.tz_convert(input_.zone)
        return frame.assign(**{name: value for name, value in self.hive_columns if name not in frame})


@dataclass(frozen=True)
class Snapshot:
    """A source's rows, fixed for one run. Snapshots with equal `digest` contain the same data."""

    partitions: list[Partition]
    digest: str
    delta_version: int | None = None


def list_data_files(data: str) -> list[str]:
    filesystem = get_filesystem(data)
    if filesystem.isfile(data):
        return [data]
    if is_http_url(data):
        raise CrossframeError(
            f"Cannot fetch {data!r}. Check the address of the file, and that its credentials have not expired."
        )
    root = data if filesystem.isdir(data) else _get_glob_root(data)
    visible_names = sorted(
        name for name in _list_relative_paths(root, data[len(root) + 1 :] or None) if not is_hidden(name)
    )
    for suffixes in (PARTITION_SUFFIXES, READABLE_SUFFIXES):
        if data_paths := [f"{root}/{name}" for name in visible_names if get_format_suffix(name) in suffixes]:
            check_no_table_format([path for path in data_paths if get_format_suffix(path) in PARQUET_SUFFIXES])
            return data_paths
    if filesystem.isdir(data) or has_magic(data):
        raise CrossframeError(f"There are no data files in {data!r}. Give Parquet or CSV partitions.")
    directory, name = data.rsplit("/", 1)
    siblings = [name for name in list_directory(directory) if get_format_suffix(name) in READABLE_SUFFIXES]
    raise CrossframeError(
        f"There is no file {data!r}. {suggest_name(name, siblings) if siblings else 'Check the path.'}"
    )


def find_partitions(data: str, partition_rows: int | None = None) -> list[Partition]:
    def split_file(path: str) -> list[Partition]:
        etag = _get_etag(path)
        directories = path[len(_get_glob_root(data)) :].split("/")[:-1]
        pairs = (directory.split("=", 1) for directory in directories if "=" in directory)
        columns = tuple((unquote(name), None if value == _HIVE_MISSING else unquote(value)) for name, value in pairs)
        digest = compute_file_digest(path)
        return [Partition(path, digest, etag, groups, columns) for groups in _split_row_groups(path, partition_rows)]

    return [
        partition
        for file_partitions in map_parallel(split_file, list_data_files(data))
        for partition in file_partitions
    ]


def list_local_files(data: str) -> list[Path]:
    """List the files that a local file path, directory or glob matches, except dotfiles."""
    if Path(data).is_file():
        return [Path(data)]
    root = data if Path(data).is_dir() else _get_glob_root(data)
    return [Path(root, name) for name in _list_relative_paths(root, data[len(root) + 1 :] or None)]


def _list_relative_paths(root: str, pattern: str | None) -> Iterable[str]:
    """List the files under `root` that match `pattern`, following directory symlinks, which fsspec does not.

    A file with several paths is listed once, by its real path if that matches.
    """
    if not is_local(root):
        return find_files(root, pattern)
    matches = [Path(root, name) for name in sorted(glob(pattern or "**", root_dir=root, recursive=True))]  # noqa: PTH207
    by_target: dict[Path, Path] = {}
    for path in filter(Path.is_file, matches):
        target = path.resolve()
        if target == path or target not in by_target:
            by_target[target] = path
    return (path.relative_to(root).as_posix() for path in by_target.values())


def _get_glob_root(data: str) -> str:
    """Return the components of `data` before the first one that has a wildcard."""
    components = data.split("/")
    return "/".join(
        components[
            : next((index for index, component in enumerate(components) if has_magic(component)), len(components))
        ]
    )


def _get_etag(path: str) -> str:
    filesystem = get_filesystem(path)
    return str(filesystem.ukey(path)) if filesystem.exists(path) else ""


def _split_row_groups(path: str, partition_rows: int | None) -> list[tuple[int, ...] | None]:
    """Return the row group indices of each partition of a large Parquet file, or `[None]` for no split."""
    if get_format_suffix(path) not in PARQUET_SUFFIXES:
        return [None]
    try:
        metadata = read_parquet_metadata(path)
    except ArrowException, OSError:
        return [None]  # read_file reports the error.
    column_count = max(metadata.num_columns, 1)
    if metadata.num_rows <= (partition_rows or _MAX_VALUES_IN_MEMORY // column_count):
        return [None]
    partitions: list[list[int]] = []
    remaining_capacity = 0
    for group in range(metadata.num_row_groups):
        row_count = metadata.row_group(group).num_rows
        if row_count > remaining_capacity or not partitions:
            partitions.append([])
            remaining_capacity = partition_rows or _VALUES_PER_PARTITION // column_count
        partitions[-1].append(group)
        remaining_capacity -= row_count
    return [tuple(row_groups) for row_groups in partitions]


def read_parsed_partition(
    partition: Partition, read: ReadOptions, settings: ColumnSettings, inputs: Iterable[Input] = ()
) -> FrameAdapter:
    """Read and parse `partition`. Columns that are text in `inputs` are read as text in every partition."""
    text_types = {input_.column: "text" for input_ in inputs if input_.type == "text"}
    settings = settings.model_copy(update={"types": settings.types | text_types})
    return parse_training_frame(FrameAdapter(partition.read(read, build_training_schema(settings))), settings)


def read_training_partition(
    partition: Partition, read: ReadOptions, settings: ColumnSettings, inputs: Iterable[Input] = ()
) -> FrameAdapter:
    """Like `read_parsed_partition`, without the rows that are pending or after `partition.cutoff`."""
    return select_mature_rows(read_parsed_partition(partition, read, settings, inputs), settings, partition.cutoff)
