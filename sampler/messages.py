"""Plain data as MessagePack, between ranks and between a fleet and its replicas.

Both ends are always the same release. Tuples arrive as lists, and arrays arrive read-only.
"""

import sys
from dataclasses import fields, is_dataclass
from typing import Any

import msgpack
import numpy as np

_TYPE = "__type__"


def pack(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=_flatten, unicode_errors="replace")
    return data


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_rebuild, strict_map_key=False)


def stream_reader() -> Any:
    """Takes bytes through `feed`, cut anywhere. Iterating yields the values that are complete."""
    return msgpack.Unpacker(object_hook=_rebuild, strict_map_key=False, max_buffer_size=0)


def _flatten(value: Any) -> dict[str, Any]:
    if isinstance(value, np.ndarray):
        return {_TYPE: "array", "dtype": value.dtype.str, "shape": value.shape, "": value.tobytes()}
    if isinstance(value, frozenset):
        return {_TYPE: "set", "": list(value)}
    values = {field.name: getattr(value, field.name) for field in fields(value)}
    return values | {_TYPE: [type(value).__module__, type(value).__name__]}


def _rebuild(values: dict[str, Any]) -> Any:
    match values.pop(_TYPE, None):
        case None:
            return values
        case "array":
            return np.frombuffer(values[""], values["dtype"]).reshape(values["shape"])
        case "set":
            return frozenset(values[""])
        # Only this package's dataclasses, so that a message cannot run code as a pickle can.
        case [module, name] if module.startswith("sampler."):
            kind: Any = getattr(sys.modules[module], name)
            if isinstance(kind, type) and is_dataclass(kind):
                return kind(**values)
    raise ValueError("the message holds a type that is not plain data")
