"""What the handlers of every service share: parsing, and a status code for each kind of error."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from sampler import errors
from sampler.placement.records import PlacementError
from sampler_protos.errors import SamplerError, shorten

T = TypeVar("T")
M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.WeightError: grpc.StatusCode.INVALID_ARGUMENT,
    PlacementError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.NotServingError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.AbortedError: grpc.StatusCode.ABORTED,
    errors.ChecksumError: grpc.StatusCode.DATA_LOSS,
    errors.LeaseExpiredError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.EngineError: grpc.StatusCode.INTERNAL,
}
"""A subclass comes before its base."""

log = logging.getLogger(__name__)


def explain(error: Exception) -> tuple[grpc.StatusCode, str]:
    if isinstance(error, SamplerError):  # From the code that clients share with the server.
        return error.code, shorten(error.message)
    for kind, code in STATUS_CODES.items():
        if isinstance(error, kind):
            return code, shorten(str(error))
    log.error("A call failed unexpectedly", exc_info=error)
    return grpc.StatusCode.INTERNAL, shorten(f"the server failed: {error!r}")


async def fail(context: Context, method: str, code: grpc.StatusCode, message: str) -> None:
    # As reprs, since both may hold a client's text.
    log.warning("A call to %.100r failed with %s: %r", method, code.name, message)
    await context.abort(code, message)


def refusal(method: str, code: grpc.StatusCode, message: str) -> Any:
    """A handler that fails a call of any kind."""

    async def refuse(_: object, context: Context) -> None:
        await fail(context, method, code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


def add_service(server: grpc.aio.Server, name: str, handlers: dict[str, Any]) -> None:
    """Handlers take and give bytes, since gRPC would report a malformed request as UNKNOWN."""
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])


def parse(kind: type[M], data: bytes | memoryview | None) -> M:
    # gRPC hands over None when it has refused the message itself, for its size.
    if data is None:
        raise errors.InvalidRequestError(f"the call brought no {kind.__name__}")
    try:
        return kind.FromString(bytes(data))
    except DecodeError:
        raise errors.InvalidRequestError(f"the request is not a {kind.__name__} message") from None


async def run_blocking(
    method: str,
    threads: Executor | None,
    work: Callable[[threading.Event], T],
    context: Context,
    flush: Callable[[], Awaitable[None]] | None = None,
) -> T:
    """Fails the call if `work` raises. `work` gets an event that is set once the call has ended."""
    cancelled = threading.Event()
    failure: list[tuple[grpc.StatusCode, str]] = []

    def attempt() -> Any:
        try:
            return work(cancelled)
        except Exception as error:  # Dropped here, since its traceback would keep tensors alive.
            failure.append(explain(error))

    try:
        result: T = await asyncio.get_running_loop().run_in_executor(threads, attempt)
    finally:
        cancelled.set()
    if flush:
        await flush()
    if failure:
        await fail(context, method, *failure[0])
    return result
