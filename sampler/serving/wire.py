"""Looks into a message before protobuf does, which takes 40 times a message's size to parse one
that is made of empty elements.
"""

from collections.abc import Iterator
from itertools import islice

from sampler.errors import InvalidRequestError
from sampler.frontend.limits import at_most

_MAX_SETTINGS_BYTES = 2**17
_FIXED_SIZES = {1: 8, 5: 4}
_VARINT, _LENGTH_DELIMITED = 0, 2


def split_field(
    data: bytes | None, number: int, what: str, limit: int
) -> tuple[bytes | None, list[memoryview]]:
    """A message without its repeated field `number`, and that field's elements, still encoded."""
    if data is None:
        return None, []
    view, rest, elements = memoryview(data), bytearray(), []
    for tag, start, body, end in _fields(view):
        if tag == number << 3 | _LENGTH_DELIMITED and end <= len(data):
            elements.append(view[body:end])
            at_most(what, len(elements), limit)
        else:  # Protobuf itself will refuse whatever is malformed here.
            piece = view[start:end]
            at_most("bytes of settings", len(rest) + len(piece), _MAX_SETTINGS_BYTES)
            rest += piece
    return bytes(rest), elements


def without_field(data: memoryview, number: int) -> bytes | None:
    """A message that has few fields, without the one of `number`. None if it lacks that."""
    for tag, start, _, end in islice(_fields(data), 64):
        if tag == number << 3 | _LENGTH_DELIMITED and end <= len(data):
            return b"".join([data[:start], data[end:]])
    return None


def _fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and the offsets of its start, its content and its end."""
    end = 0
    while end < len(data):
        tag, body = _varint(data, start := end)
        size = _FIXED_SIZES.get(kind := tag & 7, 0)
        if kind in (_VARINT, _LENGTH_DELIMITED):
            value, body = _varint(data, body)
            size = value if kind == _LENGTH_DELIMITED else 0
        yield tag, start, body, (end := body + size)


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise InvalidRequestError("the request is not a protobuf message")
