"""The one exception that crosses the wire."""

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

# Error text travels as metadata, at up to three bytes for one. From about 8 KB gRPC replaces the
# whole status with RESOURCE_EXHAUSTED.
_MAX_DETAILS_BYTES = 2000


class SamplerError(Exception):
    """A failed call. `code` says what kind of failure it was, and the message its cause."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code.name})"


def invalid(message: str) -> SamplerError:
    return SamplerError(grpc.StatusCode.INVALID_ARGUMENT, message)


def shorten(message: str) -> str:
    """Cuts an error's text to what a gRPC status can carry."""
    data = message.encode(errors="replace")
    ellipsis = "..." if len(data) > _MAX_DETAILS_BYTES else ""
    return data[:_MAX_DETAILS_BYTES].decode(errors="ignore") + ellipsis


@contextmanager
def sampler_errors() -> Iterator[None]:
    """Turns the failure of a gRPC call, blocking or asyncio, into a `SamplerError`."""
    try:
        yield
    except grpc.RpcError as error:
        raise SamplerError(error.code(), error.details() or "the call failed") from None
