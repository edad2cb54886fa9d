"""Looks into a message before protobuf does, which takes 40 times a message's size to parse one
that is made of empty elements.
"""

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
    view, rest, elements, at = memoryview(data), bytearray(), [], 0
    while at < len(data):
        start = at
        tag, at = _varint(data, at)
        size = _FIXED_SIZES.get(kind := tag & 7, 0)
        if kind in (_VARINT, _LENGTH_DELIMITED):
            value, at = _varint(data, at)
            size = value if kind == _LENGTH_DELIMITED else 0
        at += size
        if tag == number << 3 | _LENGTH_DELIMITED and at <= len(data):
            elements.append(view[at - size : at])
            at_most(what, len(elements), limit)
        else:  # Protobuf itself will refuse whatever is malformed here.
            piece = view[start:at]
            at_most("bytes of settings", len(rest) + len(piece), _MAX_SETTINGS_BYTES)
            rest += piece
    return bytes(rest), elements


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise InvalidRequestError("the request is not a protobuf message")
