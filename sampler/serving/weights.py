"""The Weights service: hands each call to the lifecycle's thread and explains its failures."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
import torch

from sampler.control.lifecycle import Lifecycle
from sampler.errors import NotServingError, WeightError
from sampler.serving.weights_update import Exchange, Receiver, parse_mode
from sampler_protos.errors import SamplerError, invalid, shorten
from sampler_protos.transfer import nccl
from sampler_protos.transfer.ipc import gpu_uuid
from sampler_protos.v1 import weights_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]

_SERVICE = pb.DESCRIPTOR.services_by_name["Weights"].full_name
_CODES: dict[type[Exception], grpc.StatusCode] = {
    WeightError: grpc.StatusCode.INVALID_ARGUMENT,
    NotServingError: grpc.StatusCode.UNAVAILABLE,
    MemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    torch.OutOfMemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
# Requests read but not yet answered: enough to receive one chunk while another is stored.
_READ_AHEAD = 3

log = logging.getLogger(__name__)


def add_weights_service(server: grpc.aio.Server, lifecycle: Lifecycle) -> str:
    service, unary = _Service(lifecycle), grpc.unary_unary_rpc_method_handler
    # Each handler serializes its response, and `update` parses its requests, to spare copies.
    handlers: dict[str, Any] = {
        "Describe": unary(service.describe, pb.DescribeRequest.FromString),
        "Update": grpc.stream_stream_rpc_method_handler(service.update),
        "Sleep": unary(service.sleep, pb.SleepRequest.FromString),
        "Wake": unary(service.wake, pb.WakeRequest.FromString),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    return str(_SERVICE)


class _Service:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._receiver = Receiver(lifecycle)
        self._description = describe_weights(lifecycle).SerializeToString()

    async def describe(self, request: pb.DescribeRequest, context: Context) -> bytes:
        return self._description

    async def update(self, requests: AsyncIterator[bytes], context: Context) -> None:
        loop, room = asyncio.get_running_loop(), asyncio.Semaphore(_READ_AHEAD)
        responses: asyncio.Queue[bytes | None] = asyncio.Queue()
        exchange = Exchange(
            lambda message: loop.call_soon_threadsafe(responses.put_nowait, message)
        )

        async def read() -> None:
            try:
                async for message in requests:
                    exchange.inbox.put(message)
                    await room.acquire()
            finally:
                exchange.inbox.put(None)

        reader = asyncio.create_task(read())
        failure = asyncio.create_task(self._run(lambda: self._receiver.receive(exchange)))
        failure.add_done_callback(lambda _: responses.put_nowait(None))
        try:
            while (response := await responses.get()) is not None:
                room.release()
                await context.write(response)
            await _abort_on(await failure, context)
        finally:
            reader.cancel()
            failure.cancel()

    async def sleep(self, request: pb.SleepRequest, context: Context) -> bytes:
        def sleep() -> None:
            if (mode := parse_mode(request.mode)) == "in_flight":
                raise invalid("rollouts cannot go on during sleep; use mode 'wait' or 'abort'")
            self._receiver.close_communicator()
            self._lifecycle.sleep(mode, request.deep)

        await _abort_on(await self._run(sleep), context)
        return pb.SleepResponse().SerializeToString()

    async def wake(self, request: pb.WakeRequest, context: Context) -> bytes:
        await _abort_on(await self._run(self._lifecycle.wake), context)
        return pb.WakeResponse().SerializeToString()

    async def _run(self, transition: Callable[[], None]) -> SamplerError | None:
        cancelled = threading.Event()
        try:
            future = self._lifecycle.submit(lambda: _failure_of(transition), cancelled)
            return await asyncio.wrap_future(future)
        finally:
            cancelled.set()


def _failure_of(transition: Callable[[], None]) -> SamplerError | None:
    """A new error, since the traceback of the raised one would keep its tensors alive."""
    try:
        transition()
    except SamplerError as error:
        failure = SamplerError(error.code, error.message)
    except tuple(_CODES) as error:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        failure = SamplerError(code, str(error))
    except Exception as error:
        log.exception("A call to the Weights service failed")
        return SamplerError(grpc.StatusCode.INTERNAL, repr(error))
    else:
        return None
    log.warning("A call to the Weights service failed: %s", shorten(failure.message))
    return failure


async def _abort_on(failure: SamplerError | None, context: Context) -> None:
    if failure:
        await context.abort(failure.code, shorten(failure.message))


def describe_weights(lifecycle: Lifecycle) -> pb.DescribeResponse:
    weight_map, dtype = lifecycle.engine.runner.weight_map, lifecycle.engine.status().dtype
    dtypes = {name: str(own).removeprefix("torch.") for name, own in weight_map.dtypes.items()}
    return pb.DescribeResponse(
        dtype=dtype,
        other_dtypes={name: other for name, other in dtypes.items() if other != dtype},
        weight_bytes=lifecycle.weight_bytes,
        gpu_uuid=gpu_uuid(lifecycle.device),
        nccl_host=nccl.host_id(),
    )
