"""Python values to request fields, with errors that name the argument."""

import inspect
import json
import math
import numbers
import operator
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sampler_protos import codec
from sampler_protos.errors import invalid
from sampler_protos.v1 import sampler_pb2 as pb

Integers = Any
"""A list, a numpy array, or a torch tensor on any device."""
Prompt = str | Iterable[Mapping[str, Any]] | Integers
"""Text, chat messages or token ids."""
ChatOptions = Mapping[str, Any] | Iterable[Mapping[str, Any] | None] | None
"""Arguments of `apply_chat_template`: for all chats, or for each."""
Adapters = str | Iterable[str | None] | None
"""A LoRA adapter's name, or None for the base: for all prompts, or for each."""


def unsigned(name: str, value: Any, bits: int = 32) -> int:
    try:
        if not isinstance(value, bool) and 0 <= (number := operator.index(value)) < 2**bits:
            return number
    except TypeError:
        pass
    raise invalid(f"{name} must be an integer from 0 to 2**{bits} - 1, not {value!r:.60}")


def real(name: str, value: Any) -> float:
    with suppress(OverflowError):
        if isinstance(value, numbers.Real):
            return float(value)
    raise invalid(f"{name} must be a number, not {value!r:.60}")


def flag(name: str, value: Any) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # An array or a tensor of several values.
        raise invalid(f"{name} must be True or False, not {value!r:.60}") from None


def timeout(value: Any) -> float | None:
    if value is None:
        return None
    if math.isnan(seconds := real("timeout", value)):
        raise invalid("timeout must be a number of seconds or None, not NaN")
    return min(seconds, 1e8)  # Far beyond that, gRPC's clock overflows.


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(f"{name} must be a string, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise invalid(f"{name} is not valid Unicode: {error}") from None
    return value


def is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def listed(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not is_list(value):
        raise invalid(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def one_each(name: str, value: Any, count: int, of: str) -> list[Any]:
    values = listed(name, value)
    if len(values) != count:
        raise invalid(f"{name} has {len(values)} entries for {count} {of}")
    return values


def integers(name: str, value: Integers, dtype: str, ndim: int) -> NDArray[Any]:
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise invalid(f"{name} is not an array of integers: {error}") from None
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise invalid(
            f"{name} must be a {ndim}-dimensional array of integers, "
            f"not {type(value).__name__} of {array.dtype} with shape {list(array.shape)}"
        )
    if array.size and array.dtype != dtype:
        for extreme in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= extreme <= np.iinfo(dtype).max:
                raise invalid(f"{name} holds {extreme}, which is out of range")
    return array.astype(dtype, copy=False)


def sampling(temperature: float, top_p: float, top_k: int, top_logprobs: int) -> pb.Sampling:
    off = isinstance(top_k, numbers.Integral) and top_k == -1
    return pb.Sampling(
        temperature=real("temperature", temperature),
        top_p=real("top_p", top_p),
        top_k=0 if off else unsigned("top_k", top_k),
        top_logprobs=unsigned("top_logprobs", top_logprobs),
    )


def adapter_name(value: Any) -> str:
    if not text("an adapter's name", value):
        raise invalid("an adapter's name cannot be empty; None stands for the base")
    return str(value)


def adapters(value: Adapters, count: int, of: str) -> list[str | None]:
    one = isinstance(value, str) or not is_list(value)
    names = [value] * count if one else one_each("adapter", value, count, of)
    return [None if name is None else adapter_name(name) for name in names]


def chat_options(value: ChatOptions, count: int, of: str) -> list[str]:
    """The options of each of `count` chats, as JSON."""
    if value is None or isinstance(value, Mapping):
        return [_options_json(value)] * count
    return [_options_json(each) for each in one_each("chat_options", value, count, of)]


def _options_json(options: Any) -> str:
    if options is not None and not isinstance(options, Mapping):
        raise invalid(f"chat_options must be a dict, or a list of dicts, not {options!r:.60}")
    try:
        return json.dumps(dict(options), default=_tool_schema) if options else ""
    except Exception as error:  # transformers has exceptions of its own for a bad docstring.
        raise invalid(f"chat_options cannot be written as JSON: {error}") from None


def _tool_schema(value: Any) -> Any:
    """As `apply_chat_template` does, takes a function for its schema."""
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        raise TypeError(f"it holds a {type(value).__name__}")
    from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(value)


def token_ids(name: str, value: Integers) -> bytes:
    if isinstance(value, list) and value and type(value[0]) is int:
        with suppress(struct.error):  # Several times as fast as numpy, but names no cause.
            return struct.pack(f"<{len(value)}i", *value)
    return codec.pack(integers(name, value, "<i4", ndim=1), "<i4")


def content(name: str, value: Prompt, options_json: str) -> dict[str, Any]:
    """The one field that holds `value` in a `Prompt` or a `NextTurn`."""
    if isinstance(value, str):
        return {"text": text(name, value)}
    if isinstance(value, Mapping) or not is_list(value):
        raise invalid(
            f"{name} must be token ids, text or a list of chat messages, not "
            f"{type(value).__name__}; a single prompt or message goes in a list of its own"
        )
    if not hasattr(value, "__len__"):
        value = list(value)
    if isinstance(next(iter(value), None), Mapping):
        messages = [_message(name, message) for message in value]
        return {"chat": pb.Chat(messages=messages, options_json=options_json)}
    return {"token_ids": token_ids(name, value)}


def _message(name: str, message: Any) -> pb.ChatMessage:
    if not isinstance(message, Mapping) or "role" not in message:
        raise invalid(f"{name}: each chat message must be a dict with a 'role'")
    extra = dict(message)
    encoded = pb.ChatMessage(role=text(f"{name}: a role", extra.pop("role")))
    if isinstance(extra.get("content"), str):
        encoded.content = text(f"{name}: a message", extra.pop("content"))
    try:
        encoded.extra_json = json.dumps(extra) if extra else ""
    except (TypeError, ValueError) as error:
        raise invalid(f"{name}: a chat message cannot be written as JSON: {error}") from None
    return encoded
