"""An adapter that reads pandas, Polars and Arrow tables as Arrow columns, and builds output of the same type."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_polars_lazyframe, is_pyarrow_table

from crossframe.errors import CrossframeError, format_list, format_value, suggest_name
from crossframe.parsing.formats import DEFAULT_NA_VALUES, ParseMetadata
from crossframe.parsing.levels import casefold_text, format_level, is_list, join_list_items
from crossframe.utils.arrays import Bools, Ints
from crossframe.utils.parallel import MemoCache

# The key of the serialized `ParseMetadata` in a DataFrame's `attrs` or an Arrow schema's metadata.
PARSE_METADATA_KEY = "crossframe.reading"


def is_table(value: Any) -> bool:
    return any(
        check(value) for check in (is_pandas_dataframe, is_polars_dataframe, is_polars_lazyframe, is_pyarrow_table)
    )


def collect_if_lazy(table: Any) -> Any:
    return table.collect() if is_polars_lazyframe(table) else table


def match_column_names(provided: Collection[str], known_columns: Collection[str]) -> dict[str, str]:
    """Map provided names to missing `known_columns` that differ only in case or separators, if the match is unique."""
    missing_names = [name for name in known_columns if name not in provided]
    unknown_names = [name for name in provided if name not in known_columns] if missing_names else []
    pairs: dict[str, tuple[list[str], list[str]]] = {}
    for side, names in enumerate((unknown_names, missing_names if unknown_names else [])):
        for name in names:
            pairs.setdefault(re.sub(r"[\s_.\-\ufeff]+", "", casefold_text(name)), ([], []))[side].append(name)
    return {unknown[0]: missing[0] for unknown, missing in pairs.values() if len(unknown) == len(missing) == 1}


def normalize_arrow_type(column: Any) -> Any:
    """Cast a column to a type that all Arrow functions support, and whose chunks can be concatenated."""
    data_type = column.type
    if isinstance(data_type, pa.UuidType):
        return pa.array([value and str(value) for value in column.to_pylist()], pa.large_string())
    if isinstance(data_type, pa.BaseExtensionType):
        return column.cast(data_type.storage_type)
    if pa.types.is_string_view(data_type):
        return column.cast(pa.large_string())
    if is_list(data_type) and _has_view_items(data_type):
        return column.cast(pa.large_list(pa.large_string()))
    if not pa.types.is_dictionary(data_type):
        return column
    chunks = [
        pa.DictionaryArray.from_arrays(
            chunk.indices.cast(pa.int32()), normalize_arrow_type(chunk.dictionary), ordered=data_type.ordered
        )
        for chunk in getattr(column, "chunks", [column])
    ]
    return pa.chunked_array(chunks) if chunks else column


def _has_view_items(list_type: pa.DataType) -> bool:
    return bool(pa.types.is_string_view(getattr(list_type.value_type, "value_type", list_type.value_type)))


def make_string_array(texts: Sequence[str | None]) -> Any:
    """Build an array of pandas' default string dtype. For short lists this is faster than pandas' constructor."""
    return pa.array(texts, pa.large_string()).to_pandas().array


class FrameAdapter:
    """A user's table, accessed as Arrow columns with string names.

    narwhals handles every table type except pandas, whose index, labels and mixed object columns need special cases.
    """

    def __init__(self, table: Any, known_columns: Collection[str] = ()) -> None:
        """Columns that match `known_columns` according to `match_column_names` are exposed under those names."""
        if not is_table(table):
            raise CrossframeError(
                f"Expected a pandas, Polars or Arrow table, not {type(table).__name__}. "
                "Read a file with crossframe.read_table(path), or wrap the values in a DataFrame."
            )
        self.table = table = collect_if_lazy(table)
        labels = table.column_names if is_pyarrow_table(table) else list(table.columns)
        self.labels = {str(label): label for label in labels}
        if len(self.labels) < len(labels):
            duplicates = [name for name, count in Counter(map(str, labels)).items() if count > 1]
            raise CrossframeError(f"Column names must be unique, but {format_list(duplicates)} repeat. Rename them.")
        if renames := match_column_names(self.labels, known_columns):
            self.labels = {renames.get(name, name): label for name, label in self.labels.items()}
        self._narwhals = None if is_pandas_dataframe(table) else nw.from_native(table, eager_only=True)
        self._columns: dict[str, Any] = {}
        self._local_dates: dict[str, pa.Array] = {}
        self._joined_lists: MemoCache[str, pa.Array] = MemoCache()
        self.n_rows: int = table.shape[0]
        self.source_mask: Bools | None = None  # After `filter_rows`, which rows of the original table remain.
        self.parse_metadata = ParseMetadata.from_json(
            table.attrs.get(PARSE_METADATA_KEY) if self._narwhals is None else None
        )

    def override_columns(
        self,
        columns: Mapping[str, Any],
        parse_metadata: ParseMetadata | None = None,
        local_dates: Mapping[str, pa.Array] | None = None,
    ) -> "FrameAdapter":
        """Return a copy in which `get_column` returns `columns`. `build_output` still keeps the original values.

        `local_dates` has the text of each date column whose UTC offsets differ.
        """
        adapter = copy(self)
        adapter._local_dates = {name: texts for name, texts in self._local_dates.items() if name not in columns}
        adapter._local_dates |= local_dates or {}
        adapter._columns = self._columns | dict(columns)
        adapter.parse_metadata = parse_metadata or self.parse_metadata
        if columns.keys() - self.labels:
            adapter.labels = {name: name for name in columns} | self.labels
        return adapter

    def filter_rows(self, mask: Bools) -> "FrameAdapter":
        """Return the rows in `mask`. A pandas table keeps their index labels."""
        adapter = copy(self)
        adapter._narwhals = None if self._narwhals is None else self._narwhals[np.flatnonzero(mask)]
        adapter.table = self.table[mask] if adapter._narwhals is None else adapter._narwhals.to_native()
        adapter._columns = {name: column.filter(mask) for name, column in self._columns.items()}
        adapter._local_dates = {name: texts.filter(mask) for name, texts in self._local_dates.items()}
        adapter._joined_lists = MemoCache()
        adapter.n_rows, adapter.source_mask = int(mask.sum()), self.expand_to_source_rows(mask)
        return adapter

    def expand_to_source_rows(self, mask: Bools) -> Bools:
        """Convert a `mask` of this table's rows to one of the rows before `filter_rows`."""
        if self.source_mask is None:
            return mask
        expanded = self.source_mask.copy()
        expanded[self.source_mask] = mask
        return expanded

    @property
    def source_rows(self) -> Ints:
        """The position of each row in the table before `filter_rows`."""
        return np.arange(self.n_rows) if self.source_mask is None else np.flatnonzero(self.source_mask)

    def require_columns(self, names: Iterable[str], purpose: str) -> None:
        """Raise `CrossframeError` if any of `names` is missing."""
        if missing_names := [name for name in names if name not in self.labels]:
            raise CrossframeError(
                f"The table has no column {format_list(missing_names)} ({purpose}). "
                f"{suggest_name(missing_names[0], self.labels)}"
            )

    def get_column(self, name: str, allow_nested: bool = False) -> pa.ChunkedArray:
        """Return a column as Arrow. Unless `allow_nested`, lists of tags are joined into delimited text."""
        if name not in self._columns:
            try:
                self._columns[name] = normalize_arrow_type(self._to_arrow(name))
            except pa.ArrowException as error:
                raise CrossframeError(
                    f"Column {format_value(name)} has no Arrow type ({error}). Convert it to text or numbers."
                ) from None
        column = self._columns[name]
        if is_list(column.type) and not allow_nested:
            column = self._joined_lists.get_or_compute(name, lambda _: join_list_items(column))
        elif pa.types.is_nested(column.type) and not allow_nested:
            raise CrossframeError(
                f"Column {format_value(name)} holds nested values ({column.type}). "
                "Flatten it, or leave it out of variables."
            )
        return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])

    def get_local_dates(self, name: str) -> pa.ChunkedArray:
        """Return a column in a form that keeps each date's own UTC offset: as text, if they differ."""
        texts = self._local_dates.get(name)
        return self.get_column(name, allow_nested=True) if texts is None else pa.chunked_array([texts])

    def get_first_record(self) -> dict[str, Any]:
        values = self.table.to_numpy(object)[0] if self._narwhals is None else self._narwhals.row(0)
        return dict(zip(self.labels, values, strict=True))

    def is_list_column(self, name: str) -> bool:
        return is_list(self.get_column(name, allow_nested=True).type)

    def to_arrow(self) -> pa.Table:
        return pa.table({name: self.get_column(name, allow_nested=True) for name in self.labels})

    def take(self, rows: Ints) -> pd.DataFrame:
        """Return `rows` as a DataFrame, with column overrides applied."""
        return to_pandas(pa.table({name: self.get_local_dates(name).take(rows) for name in self.labels}))

    def add_columns(self, columns: "Mapping[str, pd.Series[Any]]") -> Any:
        """Return the table with `columns` added, aligned by position rather than by index."""
        if self._narwhals is None:
            return self.table.assign(**{name: values.set_axis(self.table.index) for name, values in columns.items()})
        existing_columns = {name: self.get_column(name, allow_nested=True) for name in self.labels}
        return pa.table(existing_columns | {name: _from_pandas(values) for name, values in columns.items()})

    def build_output(self, derived: pd.DataFrame, keep: Iterable[str]) -> Any:
        """Build a table of the input's type and row order, from `derived` followed by the `keep` columns."""
        kept_columns = {name: self.table[self.labels[name]] for name in keep}
        if self._narwhals is None:
            frame = pd.DataFrame(derived, index=pd.RangeIndex(self.n_rows), copy=False)
            frame.index = self.table.index
            return pd.concat([frame, pd.DataFrame(kept_columns)], axis=1) if kept_columns else frame
        columns = {str(name): np.asarray(values) for name, values in derived.items()} | kept_columns
        return nw.from_dict(columns, backend=self._narwhals.implementation).to_native()

    def _to_arrow(self, name: str) -> pa.Array | pa.ChunkedArray:
        if self._narwhals is None:
            return _from_pandas(self.table[self.labels[name]])
        column = self._narwhals.get_column(self.labels[name])
        return column.to_native() if column.implementation.is_pyarrow() else column.to_arrow()


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Use nullable types for integers and booleans with nulls, which NumPy would convert to floats and objects."""
    types_with_nulls = {column.type for column in table.columns if column.null_count}
    nullable_types = {
        arrow_type: pd.array(np.empty(0, arrow_type.to_pandas_dtype())).dtype
        for arrow_type in types_with_nulls
        if pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    }
    try:
        frame: pd.DataFrame = table.to_pandas(split_blocks=True, types_mapper=nullable_types.get)
    except (ValueError, OverflowError) as error:
        if table.num_columns > 1:  # Find the column.
            return pd.concat([to_pandas(table.select([name])) for name in table.column_names], axis=1)
        raise CrossframeError(
            f"Column {format_value(table.column_names[0])} has a value that Python cannot hold ({error}). Correct it, "
            "or cast the column to text or a timestamp in the source."
        ) from None
    return frame


def _from_pandas(series: "pd.Series[Any]") -> pa.Array | pa.ChunkedArray:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.astype(series.dtype.subtype)
    if series.dtype == np.float64:
        return pa.array(series.to_numpy())  # Shares memory; NaN reads as missing later.
    try:
        column = pa.array(series.array, from_pandas=True)
        # Arrow would convert all datetime objects to the zone of the first.
        has_mixed_zones = (
            series.dtype == object
            and pa.types.is_timestamp(column.type)
            and len({getattr(value, "tzinfo", None) for value in series.dropna()}) > 1
        )
        if not (has_mixed_zones or isinstance(getattr(column.type, "value_type", column.type), pa.BaseExtensionType)):
            return column
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:
        pass
    is_na = series.map(_is_na_token).to_numpy(bool)
    if is_na.any() and pd.api.types.infer_dtype(series[~is_na]) in ("integer", "floating", "mixed-integer-float"):
        return _from_pandas(series.mask(is_na))
    # Mixed objects, periods and intervals have no built-in Arrow type, so each value is formatted as text.
    texts = (format_level(value) for value in series)
    return pa.array([text and text.encode(errors="replace") for text in texts], pa.large_string())


def _is_na_token(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() in DEFAULT_NA_VALUES
