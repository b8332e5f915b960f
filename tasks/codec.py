"""Serialize intermediate results as Arrow files: one record batch per array, then one with the structure as JSON."""

import json
import sys
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from crossframe.io.arrow import write_arrow

_SCHEMA = pa.schema([("data", pa.large_binary())])


def as_table(value: Any) -> pa.Table:
    """Encode `value` deterministically, so that a digest identifies it. Arrays are not copied."""
    batches: list[pa.Array] = []

    def wrap_buffer(content: Any) -> pa.Array:
        buffer = pa.py_buffer(content)
        offsets = pa.py_buffer(np.array([0, buffer.size], np.int64))
        return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, buffer])

    def encode_item(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if is_dataclass(item):
            values = {field.name: _encode_dicts(getattr(item, field.name)) for field in fields(item)}
            return {"$class": [type(item).__module__, type(item).__name__], "fields": values}
        if isinstance(item, pd.DataFrame):
            text_names = [name for name in item if not pd.api.types.is_numeric_dtype(item[name])]
            columns = {name: pa.array(item[name].tolist(), pa.large_string(), from_pandas=True) for name in text_names}
            return {"$frame": [[name, columns[name] if name in text_names else item[name].to_numpy()] for name in item]}
        if isinstance(item, pa.Table):
            return {"$table": np.frombuffer(write_arrow(item, pa.BufferOutputStream()).getvalue(), np.uint8)}
        if isinstance(item, pa.Array) and pa.types.is_floating(item.type):
            return {"$numbers": item.to_numpy(zero_copy_only=False)}
        if isinstance(item, np.ndarray):
            batches.append(wrap_buffer(item.ravel().view(np.uint8)))
            return {"$array": len(batches) - 1, "dtype": item.dtype.str, "shape": item.shape}
        batches.append(
            item.cast(pa.large_binary()) if len(item) else wrap_buffer(b"")
        )  # Empty batches are not written.
        return {"$texts": len(batches) - 1, "count": len(item)}

    structure = json.dumps(value, default=encode_item).encode()
    batches.append(wrap_buffer(structure))
    return pa.Table.from_batches([pa.record_batch([batch], schema=_SCHEMA) for batch in batches])


def from_bytes(content: bytes) -> Any:
    """Decode a value, with lists as tuples. Arrays are views of `content`. Only crossframe's dataclasses are built."""
    reader = pa.ipc.open_file(pa.py_buffer(content))

    def decode_item(item: dict[str, Any]) -> Any:
        if "$array" in item:
            buffer = reader.get_batch(item["$array"]).column(0)[0].as_buffer()
            return np.frombuffer(buffer, item["dtype"]).reshape(item["shape"])
        if "$texts" in item:
            return reader.get_batch(item["$texts"]).column(0).view(pa.large_string())[: item["count"]]
        if "$numbers" in item:
            return pa.array(item["$numbers"], from_pandas=True)
        if "$frame" in item:
            return pa.table(dict(item["$frame"])).to_pandas()
        if "$table" in item:
            return pa.ipc.open_file(pa.py_buffer(item["$table"])).read_all()
        if "$items" in item:
            return dict(_convert_lists_to_tuples(item["$items"]))
        if "$class" in item:
            module, name = item["$class"]
            dataclass_type: Any = getattr(sys.modules[module], name) if module.startswith("crossframe.") else None
            if not is_dataclass(dataclass_type) or not callable(dataclass_type):
                raise TypeError(f"{module}.{name} is not one of crossframe's dataclasses")
            return dataclass_type(**{field: _convert_lists_to_tuples(value) for field, value in item["fields"].items()})
        return item

    structure = reader.get_batch(reader.num_record_batches - 1).column(0)[0].as_py()
    return _convert_lists_to_tuples(json.loads(structure, object_hook=decode_item))


def _encode_dicts(value: Any) -> Any:
    """Replace dicts, at any depth, by lists of items: their keys may be tuples, numbers or user-supplied text."""
    if isinstance(value, dict):
        return {"$items": [(key, _encode_dicts(item)) for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode_dicts(item) for item in value]
    return value


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if type(value) is list else value
