"""The Sampler service, in front of whatever does the work."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from sampler.errors import InvalidRequestError, NotServingError
from sampler.serving.access import refusal
from sampler_protos.errors import SamplerError, invalid, shorten
from sampler_protos.v1 import sampler_pb2 as pb

NAME: str = pb.DESCRIPTOR.services_by_name["Sampler"].full_name
Context = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)

_log = logging.getLogger(__name__)
_LOADING = "the model is still loading"


class Backend(Protocol):
    """One engine, or several servers. Its methods run on the event loop, except for `close`."""

    def attach(self, server: grpc.aio.Server) -> None:
        """Adds its further services, as generic handlers: the server has started already."""

    async def run(self) -> BaseException:
        """Does its upkeep for as long as it can serve; then fails open calls and returns why."""

    def generate(
        self, request: pb.GenerateRequest
    ) -> AsyncGenerator[pb.GenerateResponse, None]: ...

    def score(
        self, requests: AsyncIterator[pb.ScoreRequest]
    ) -> AsyncGenerator[pb.ScoreResponse, None]: ...

    def status(self) -> pb.StatusResponse:
        """Does not block, and may be called from any thread."""

    async def abort(self) -> int: ...

    async def rank_speeds(self) -> dict[int, Sequence[float]]:
        """Times the expert-parallel ranks of each replica, in a short pause."""

    def close(self) -> None: ...


class SamplerService(grpc.aio.ServerInterceptor):
    """Parses requests, passes them to the backend, and gives each failure its status code.

    It answers before there is a backend. As an interceptor, it does so for the backend's services.
    """

    def __init__(self, model: str) -> None:
        self.backend: Backend | None = None
        self.ending: str | None = None
        """Set to "draining" or "failed" to refuse new work."""
        self.open_calls = 0
        self.on_end: Callable[[str, grpc.StatusCode], None] = lambda method, code: None
        self._model = model

    def add_to(self, server: grpc.aio.Server) -> None:
        # No deserializers: gRPC would report a malformed request as UNKNOWN.
        handlers: dict[str, Any] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "Score": grpc.stream_stream_rpc_method_handler(self._score),
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
            "Abort": grpc.unary_unary_rpc_method_handler(self._abort),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(NAME, handlers)])

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None and self.backend is None:
            return refusal(grpc.StatusCode.UNAVAILABLE, _LOADING)
        return handler

    def status(self) -> pb.StatusResponse:
        if self.backend is None:
            return pb.StatusResponse(state="loading", model=self._model)
        status = self.backend.status()
        status.state = self.ending or status.state
        return status

    async def _generate(self, data: bytes, context: Context) -> None:
        async with self._answering("Generate", context):
            await _send(self._open().generate(parse(pb.GenerateRequest, data)), context)

    async def _score(self, stream: AsyncIterator[bytes], context: Context) -> None:
        async with self._answering("Score", context):
            requests = (parse(pb.ScoreRequest, data) async for data in stream)
            await _send(self._open().score(requests), context)

    async def _status(self, _: bytes, context: Context) -> bytes:
        return self.status().SerializeToString()

    async def _abort(self, data: bytes, context: Context) -> bytes:
        async with self._answering("Abort", context):
            parse(pb.AbortRequest, data)
            aborted = await self.backend.abort() if self.backend else 0
        return pb.AbortResponse(aborted=aborted).SerializeToString()

    def _open(self) -> Backend:
        if self.backend is None:
            raise SamplerError(grpc.StatusCode.UNAVAILABLE, _LOADING)
        if self.ending:
            raise SamplerError(
                grpc.StatusCode.UNAVAILABLE, f"the server is stopping: {self.ending}"
            )
        return self.backend

    @asynccontextmanager
    async def _answering(self, method: str, context: Context) -> AsyncIterator[None]:
        code, message = grpc.StatusCode.CANCELLED, None
        self.open_calls += 1
        try:
            yield
            code = grpc.StatusCode.OK
        except _ClientGoneError:
            pass
        except Exception as error:
            code, message = explain(error)
        finally:
            self.open_calls -= 1
            self.on_end(method, code)
        if message is not None:
            await context.abort(code, shorten(message))


class _ClientGoneError(Exception):
    pass


def parse(kind: type[Request], data: bytes | None) -> Request:
    # gRPC hands over None when it has refused the message itself, for its size.
    if data is None:
        raise invalid(f"the call brought no {kind.__name__}")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise invalid(f"the request is not a {kind.__name__} message") from None


async def _send(responses: AsyncGenerator[Any, None], context: Context) -> None:
    # Written from here, not yielded to gRPC, so that a cancellation closes `responses` at once.
    async with aclosing(responses):
        async for response in responses:
            try:
                await context.write(response.SerializeToString())
            except grpc.aio.InternalError:
                raise _ClientGoneError from None


def explain(error: Exception) -> tuple[grpc.StatusCode, str]:
    match error:
        case SamplerError():
            return error.code, error.message
        case InvalidRequestError():
            return grpc.StatusCode.INVALID_ARGUMENT, str(error)
        case NotServingError():
            return grpc.StatusCode.FAILED_PRECONDITION, str(error)
    _log.error("A call failed unexpectedly", exc_info=error)
    return grpc.StatusCode.INTERNAL, f"the server failed: {error!r}"
