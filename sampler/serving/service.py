"""The Sampler service: parses requests for the front end, and writes its results."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import Message

from sampler.errors import UnavailableError
from sampler.frontend.frontend import Frontend
from sampler.serving.handlers import Context, add_service, explain, fail, parse, refusal
from sampler.serving.replies import RolloutWriter, write_deltas, write_scores
from sampler.serving.requests import generate_call, score_requests
from sampler_protos.v1 import sampler_pb2 as pb

NAME: str = pb.DESCRIPTOR.services_by_name["Sampler"].full_name
_LOADING = "the model is still loading"
_READ_ONLY = "this server runs with --read-only, and refuses weight updates, sleep and moves"
_CHANGES = {
    "/moe_sampler.v1.Placement/Move",
    *(
        f"/moe_sampler.v1.Weights/{name}"
        for name in ("Update", "Sleep", "UpdateAdapter", "DropAdapter")
    ),
}


class SamplerService(grpc.aio.ServerInterceptor):
    """It answers while the model loads. As an interceptor, it also guards the other services."""

    def __init__(self, model: str, read_only: bool) -> None:
        self.frontend: Frontend | None = None
        self.ending: str | None = None
        """Set to "draining" or "failed" to refuse new work."""
        self.open_calls = 0
        self.on_end: Callable[[str, grpc.StatusCode], None] = lambda method, code: None
        self._model, self._read_only = model, read_only

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "GenerateStrict": grpc.unary_stream_rpc_method_handler(self._generate_strict),
            "Score": grpc.stream_stream_rpc_method_handler(self._score),
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
            "Abort": grpc.unary_unary_rpc_method_handler(self._abort),
            "AbortCall": grpc.unary_unary_rpc_method_handler(self._abort_call),
        }
        add_service(server, NAME, handlers)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        if self._read_only and method in _CHANGES:
            return refusal(method, grpc.StatusCode.FAILED_PRECONDITION, _READ_ONLY)
        handler = await continuation(handler_call_details)
        if handler is None and self.frontend is None:
            return refusal(method, grpc.StatusCode.UNAVAILABLE, _LOADING)
        return handler

    def generates(self) -> bool:
        return bool(self.frontend and not self.ending and not self.frontend.lifecycle.refusal)

    def status(self) -> pb.StatusResponse:
        """Does not block, and may be called from any thread."""
        if (frontend := self.frontend) is None:
            return pb.StatusResponse(state="loading", model=self._model)
        adapters = frontend.adapters.served
        status = pb.StatusResponse(
            **vars(frontend.engine.status()),
            state=self.ending or frontend.lifecycle.state,
            max_model_len=frontend.info.max_model_len,
            vocab_size=frontend.info.vocab_size,
            has_tokenizer=frontend.tokenizer is not None,
            last_sync_seconds=frontend.lifecycle.last_sync_seconds,
            queued_tokens=frontend.queue.held["tokens"],
            unread_bytes=frontend.queue.held["unread_bytes"],
            weights_owner=frontend.lifecycle.ownership.owner,
            weights_synced=frontend.lifecycle.ownership.synced,
            read_only=self._read_only,
            max_adapters=frontend.info.max_adapters,
            adapters={name: each.version for name, each in adapters.items()},
            adapter_owners={name: each.ownership.owner for name, each in adapters.items()},
        )
        status.waiting = max(frontend.queue.submitted_rollouts - status.running, 0)
        return status

    async def _generate(self, data: bytes, context: Context, strict: bool = False) -> None:
        async with self._answering("Generate", context):
            frontend = self._open()
            with frontend.queue.open() as queued:
                longest = frontend.info.max_model_len
                call, reuse = await queued.prepare(generate_call, data, longest, strict)
                write = RolloutWriter(reuse).write
                await _send(frontend.generate(queued, call, write, write_deltas), context)

    async def _generate_strict(self, data: bytes, context: Context) -> None:
        await self._generate(data, context, strict=True)

    async def _score(self, stream: AsyncIterator[bytes], context: Context) -> None:
        async with self._answering("Score", context):
            frontend = self._open()
            with frontend.queue.open() as queued:
                requests = score_requests(stream, frontend.info.max_model_len)
                await _send(frontend.score(queued, requests, write_scores), context)

    async def _status(self, _: bytes, context: Context) -> bytes:
        return self.status().SerializeToString()

    async def _abort(self, data: bytes, context: Context) -> bytes:
        async with self._answering("Abort", context):
            parse(pb.AbortRequest, data)
            aborted = await self.frontend.abort() if self.frontend else 0
        return pb.AbortResponse(aborted=aborted).SerializeToString()

    async def _abort_call(self, data: bytes, context: Context) -> bytes:
        async with self._answering("AbortCall", context):
            if self.frontend is None:
                raise UnavailableError(_LOADING)
            self.frontend.abort_call(parse(pb.AbortCallRequest, data).call_id)
        return pb.AbortCallResponse().SerializeToString()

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
            await fail(context, method, code, message)


async def _send(batches: AsyncGenerator[Sequence[Message], None], context: Context) -> None:
    # Written from here, not yielded to gRPC, so that a cancellation closes `batches` at once.
    async with aclosing(batches):
        async for batch in batches:
            for response in batch:
                await context.write(response.SerializeToString())
