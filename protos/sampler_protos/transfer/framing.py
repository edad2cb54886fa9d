"""An update's limits, and how its messages are read. A fleet's front end uses it without torch."""

from google.protobuf.message import DecodeError

from sampler_protos.errors import invalid
from sampler_protos.v1 import weights_pb2 as pb

DEFAULT_LEASE_SECONDS = 60.0
MAX_LEASE_SECONDS = 3600
MAX_VERSION = 2**62
DATA_TAG = b"\x0a"  # Field 1, length-delimited.


def parse(message: bytes) -> tuple[pb.UpdateRequest, memoryview]:
    """A request and its data, which is not copied if it comes first, as encoders put it."""
    start = end = 0
    if message.startswith(DATA_TAG):
        length = 0
        for start, byte in enumerate(message[1:6], 2):
            length |= (byte & 0x7F) << 7 * (start - 2)
            if byte < 0x80:
                end = start + length
                break
    if not start <= end <= len(message):
        start = end = 0
    try:
        request = pb.UpdateRequest.FromString(message[end:])
    except DecodeError:
        raise invalid("the message is not an UpdateRequest") from None
    return request, memoryview(request.data) or memoryview(message)[start:end]
