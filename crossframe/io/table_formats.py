"""Delta, Iceberg and Hudi tables. Their directories also hold deleted rows, so only their logs define the table."""

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from crossframe.errors import CrossframeError
from crossframe.io import credentials, paths
from crossframe.io.batches import group_batches
from crossframe.utils.parallel import map_parallel

_ICEBERG_METADATA_FILE = re.compile(r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")


def is_delta_table(directory: str) -> bool:
    with suppress(PermissionError):
        return not paths.is_http_url(directory) and paths.path_exists(f"{directory}/_delta_log")
    return False


def check_no_table_format(parquet_paths: Iterable[str]) -> None:
    """Raise `CrossframeError` if any of the files is inside a Delta, Iceberg or Hudi table."""
    directories = sorted({directory for path in parquet_paths for directory in _list_ancestors(path)})
    for directory, table_format in zip(directories, map_parallel(_detect_table_format, directories), strict=True):
        if table_format is None:
            continue
        if table_format == "Delta":
            hint = f"Give {directory!r} itself as the data, to read its current version."
        else:
            hint = f"crossframe does not read {table_format} tables: export the current snapshot to Parquet files."
        raise CrossframeError(
            f"{directory!r} is a table in the {table_format} format, so its Parquet files include overwritten and "
            f"deleted rows. {hint}"
        )


def read_delta_table(path: str, max_rows: int | None) -> tuple[int, Generator[pa.Table]]:
    """Return the current version's number, and its rows in tables of at most `max_rows` rows."""
    try:
        import deltalake
    except ImportError:
        raise CrossframeError(
            f"{path!r} is a Delta table, and deltalake is not installed. Install crossframe with its delta extra."
        ) from None
    with _translate_errors(path):
        table = deltalake.DeltaTable(credentials.resolve_secret_references(path))

    def iterate_groups() -> Generator[pa.Table]:
        with _translate_errors(path):
            # One partition makes the row order, and so the folds, reproducible.
            stream = table.scan(session_config={"datafusion.execution.target_partitions": "1"})
            reader = pa.RecordBatchReader.from_stream(stream)
            yield from group_batches(reader.cast(pa.schema(table.schema().to_arrow())), max_rows)

    return table.version(), iterate_groups()


@contextmanager
def _translate_errors(path: str) -> Iterator[None]:
    from deltalake.exceptions import DeltaError

    try:
        yield
    except (DeltaError, pa.ArrowException) as error:
        message = f"Cannot read the Delta table {path!r}: {error}. Check that its log and data files are complete."
        raise CrossframeError(credentials.redact_secrets(message)) from None


def _list_ancestors(path: str) -> list[str]:
    """List the directories above `path` that could be a table's root. Hive partition directories cannot."""
    protocol, separator, location = path.rpartition("://")
    names = location.split("/")[:-1]
    return [
        protocol + separator + "/".join(names[: index + 1])
        for index, name in enumerate(names)
        if name and "=" not in name
    ]


def _detect_table_format(directory: str) -> str | None:
    with suppress(PermissionError):  # Access may be limited to the data's own directory.
        if is_delta_table(directory):
            return "Delta"
        if paths.path_exists(f"{directory}/.hoodie"):
            return "Hudi"
        if any(map(_ICEBERG_METADATA_FILE.fullmatch, paths.list_directory(f"{directory}/metadata"))):
            return "Iceberg"
    return None
