"""The Sampler service: parses requests for the front end, and writes its results."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from sampler.errors import UnavailableError
from sampler.frontend.frontend import Frontend
from sampler.serving.access import refusal
from sampler.serving.handlers import Context, add_service, explain, parse
from sampler.serving.replies import RolloutWriter, write_scores
from sampler.serving.requests import generate_call, read_scores, score_requests
from sampler_protos.v1 import sampler_pb2 as pb

T = TypeVar("T")

NAME: str = pb.DESCRIPTOR.services_by_name["Sampler"].full_name
_LOADING = "the model is still loading"


class SamplerService(grpc.aio.ServerInterceptor):
    """It answers while the model loads. As an interceptor, it does so for the later services."""

    def __init__(self, model: str) -> None:
        self.frontend: Frontend | None = None
        self.ending: str | None = None
        """Set to "draining" or "failed" to refuse new work."""
        self.open_calls = 0
        self.on_end: Callable[[str, grpc.StatusCode], None] = lambda method, code: None
        self._model = model

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "Score": grpc.stream_stream_rpc_method_handler(self._score),
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
            "Abort": grpc.unary_unary_rpc_method_handler(self._abort),
        }
        add_service(server, NAME, handlers)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None and self.frontend is None:
            return refusal(grpc.StatusCode.UNAVAILABLE, _LOADING)
        return handler

    def status(self) -> pb.StatusResponse:
        """Does not block, and may be called from any thread."""
        if (frontend := self.frontend) is None:
            return pb.StatusResponse(state="loading", model=self._model)
        status = pb.StatusResponse(
            **vars(frontend.engine.status()),
            state=self.ending or frontend.lifecycle.state,
            max_model_len=frontend.info.max_model_len,
            vocab_size=frontend.info.vocab_size,
            has_tokenizer=frontend.tokenizer is not None,
            last_sync_seconds=frontend.lifecycle.last_sync_seconds,
            queued_tokens=frontend.queue.tokens,
            unread_bytes=frontend.queue.unread_bytes,
        )
        status.waiting = max(frontend.queue.submitted_rollouts - status.running, 0)
        return status

    async def _generate(self, data: bytes, context: Context) -> None:
        async with self._answering("Generate", context):
            frontend, request = self._open(), parse(pb.GenerateRequest, data)
            rollouts = frontend.generate(await asyncio.to_thread(generate_call, request))
            await _send(rollouts, RolloutWriter(request.reuse_prompts).write, context)

    async def _score(self, stream: AsyncIterator[bytes], context: Context) -> None:
        async with self._answering("Score", context):
            frontend = self._open()
            messages = await read_scores(stream, frontend.info.max_model_len)
            scores = frontend.score(await asyncio.to_thread(score_requests, messages))
            messages.clear()
            await _send(scores, write_scores, context)

    async def _status(self, _: bytes, context: Context) -> bytes:
        return self.status().SerializeToString()

    async def _abort(self, data: bytes, context: Context) -> bytes:
        async with self._answering("Abort", context):
            parse(pb.AbortRequest, data)
            aborted = await self.frontend.abort() if self.frontend else 0
        return pb.AbortResponse(aborted=aborted).SerializeToString()

    def _open(self) -> Frontend:
        if self.frontend is None:
            raise UnavailableError(_LOADING)
        if self.ending:
            raise UnavailableError(f"the server is stopping: {self.ending}")
        return self.frontend

    @asynccontextmanager
    async def _answering(self, method: str, context: Context) -> AsyncIterator[None]:
        code, message = grpc.StatusCode.CANCELLED, None
        self.open_calls += 1
        try:
            yield
            code = grpc.StatusCode.OK
        except grpc.aio.InternalError:  # A write to a client that has gone.
            pass
        except Exception as error:
            code, message = explain(error)
        finally:
            self.open_calls -= 1
            self.on_end(method, code)
        if message is not None:
            await context.abort(code, message)


async def _send(
    batches: AsyncGenerator[list[T], None],
    encode: Callable[[list[T]], Sequence[Message]],
    context: Context,
) -> None:
    # Written from here, not yielded to gRPC, so that a cancellation closes `batches` at once.
    async with aclosing(batches):
        async for batch in batches:
            # A few at a time, so that the client unpacks some while the next are packed.
            for start in range(0, len(batch), 16):
                for response in await asyncio.to_thread(encode, batch[start : start + 16]):
                    await context.write(response.SerializeToString())
