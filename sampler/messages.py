"""Plain data as MessagePack, between ranks and between a fleet and its replicas.

Both ends are always the same release. Tuples arrive as lists, paths as text and arrays read-only.
"""

from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import numpy as np

_TYPE = "__type__"
_ERRORS = "surrogatepass"  # A path need not be valid UTF-8.


def pack(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=_flatten, unicode_errors=_ERRORS)
    return data


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, object_hook=_rebuild, strict_map_key=False, unicode_errors=_ERRORS)


def stream_reader(file: BinaryIO | None = None) -> Any:
    """Reads `file`, or takes bytes through `feed`. Iterating yields the values that are whole."""
    return msgpack.Unpacker(
        file, object_hook=_rebuild, strict_map_key=False, unicode_errors=_ERRORS, max_buffer_size=0
    )


def _flatten(value: Any) -> object:
    if isinstance(value, Path):
        return str(value)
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
            kind: Any = getattr(import_module(module), name)
            if isinstance(kind, type) and is_dataclass(kind):
                return kind(**values)
    raise ValueError("the message holds a type that is not plain data")
