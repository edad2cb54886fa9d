"""The Weights service: messages to and from the lifecycle, on the engine's control thread."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import grpc

from sampler.api import (
    Bucket,
    Chunk,
    EngineClient,
    Gpu,
    IpcBucket,
    NcclBucket,
    Staging,
    TensorInfo,
    WeightsInfo,
)
from sampler.engine.adapters import Adapters
from sampler.engine.lifecycle import Lifecycle
from sampler.errors import InvalidRequestError, LeaseExpiredError, UnavailableError
from sampler.frontend.limits import require
from sampler.serving.handlers import Context, add_service, parse, run_blocking
from sampler.weight_sync.update import Begin, Mode
from sampler_protos.clock import Stopwatch
from sampler_protos.transfer import framing
from sampler_protos.v1 import weights_pb2 as pb

NAME: str = pb.DESCRIPTOR.services_by_name["Weights"].full_name

_MODES = {pb.RolloutMode.Value(f"ROLLOUT_MODE_{mode.upper()}"): mode for mode in get_args(Mode)}
_STAGINGS = {pb.Staging.Value(f"STAGING_{name.upper()}"): name for name in get_args(Staging)}
# Requests read but not yet answered: enough to receive one chunk while another is stored.
_READ_AHEAD = 3


class WeightsService:
    def __init__(self, lifecycle: Lifecycle, adapters: Adapters) -> None:
        self._adapters = adapters
        # One for each adapter that may wait for its rollouts, and some for the calls behind them.
        self._adapter_threads = ThreadPoolExecutor(
            lifecycle.engine.info.max_adapters + 8, "adapter"
        )
        self._lifecycle, self._engine = lifecycle, lifecycle.engine

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers: dict[str, Any] = {
            "Describe": grpc.unary_unary_rpc_method_handler(self._describe),
            "Update": grpc.stream_stream_rpc_method_handler(self._update),
            "Sleep": grpc.unary_unary_rpc_method_handler(self._sleep),
            "Wake": grpc.unary_unary_rpc_method_handler(self._wake),
            "UpdateAdapter": grpc.stream_stream_rpc_method_handler(self._update_adapter),
            "DropAdapter": grpc.unary_unary_rpc_method_handler(self._drop_adapter),
        }
        add_service(server, NAME, handlers)

    async def _describe(self, data: bytes, context: Context) -> bytes:
        def describe(_: threading.Event) -> bytes:
            info = self._engine.info.weights  # A restarted replica may be on another GPU.
            fields = {**vars(info), "gpus": [vars(gpu) for gpu in info.gpus]}
            if parse(pb.DescribeRequest, data).excerpts:
                fields["excerpts"] = self._engine.weights.excerpts
            return pb.DescribeResponse(**fields).SerializeToString()

        return await run_blocking("Describe", None, describe, context)

    async def _update(self, requests: AsyncIterator[bytes], context: Context) -> None:
        run = partial(_UpdateCall.run, lifecycle=self._lifecycle)
        await self._transact("Update", self._engine.control, run, requests, context)

    async def _update_adapter(self, requests: AsyncIterator[bytes], context: Context) -> None:
        run = partial(_UpdateCall.run_adapter, adapters=self._adapters, engine=self._engine)
        await self._transact("UpdateAdapter", self._adapter_threads, run, requests, context)

    async def _transact(
        self,
        method: str,
        threads: Executor,
        run: Callable[["_UpdateCall"], None],
        requests: AsyncIterator[bytes],
        context: Context,
    ) -> None:
        loop, room = asyncio.get_running_loop(), asyncio.Semaphore(_READ_AHEAD)
        inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        outbox: asyncio.Queue[bytes | None] = asyncio.Queue()

        async def read() -> None:
            try:
                async for message in requests:
                    inbox.put(message)
                    await room.acquire()
            finally:
                inbox.put(None)

        async def write() -> None:
            with suppress(grpc.aio.InternalError):  # The trainer has gone.
                while (response := await outbox.get()) is not None:
                    room.release()
                    await context.write(response)

        def send(response: bytes) -> None:
            loop.call_soon_threadsafe(outbox.put_nowait, response)

        def transact(cancelled: threading.Event) -> None:
            check = partial(_check_cancelled, self._engine, cancelled)
            run(_UpdateCall(inbox, send, check))

        async def flush() -> None:
            outbox.put_nowait(None)
            await writer

        reader, writer = asyncio.create_task(read()), asyncio.create_task(write())
        try:
            await run_blocking(method, threads, transact, context, flush)
        finally:
            reader.cancel()
            writer.cancel()

    async def _sleep(self, data: bytes, context: Context) -> bytes:
        def sleep(cancelled: threading.Event) -> None:
            request = parse(pb.SleepRequest, data)
            check = partial(_check_cancelled, self._engine, cancelled)
            self._lifecycle.sleep(_mode(request.mode), request.deep, check)

        await run_blocking("Sleep", self._engine.control, sleep, context)
        return pb.SleepResponse().SerializeToString()

    async def _wake(self, data: bytes, context: Context) -> bytes:
        def wake(_: threading.Event) -> None:
            parse(pb.WakeRequest, data)
            self._lifecycle.wake()

        await run_blocking("Wake", self._engine.control, wake, context)
        return pb.WakeResponse().SerializeToString()

    async def _drop_adapter(self, data: bytes, context: Context) -> bytes:
        def drop(cancelled: threading.Event) -> None:
            request = parse(pb.DropAdapterRequest, data)
            check = partial(_check_cancelled, self._engine, cancelled)
            self._adapters.drop(request.name, _mode(request.mode), check)

        await run_blocking("DropAdapter", self._adapter_threads, drop, context)
        return pb.DropAdapterResponse().SerializeToString()


class _UpdateCall:
    """One call, as blocking code. Each request gets one reply."""

    def __init__(
        self,
        inbox: queue.SimpleQueue[bytes | None],
        send: Callable[[bytes], object],
        check_cancelled: Callable[[], None],
    ) -> None:
        self._inbox, self._send, self._check_cancelled = inbox, send, check_cancelled
        self._lease = framing.DEFAULT_LEASE_SECONDS

    def run(self, lifecycle: Lifecycle) -> None:
        weights = lifecycle.engine.weights
        first, _ = self._next()
        require(not first.begin.HasField("adapter"), "an adapter must be sent to UpdateAdapter")
        begin = self._begin(first, lifecycle.engine.info.weights)
        with lifecycle.update(begin, self._check_cancelled) as update:
            begun = {"staging": f"STAGING_{update.staging.upper()}", "has_base": update.has_base}
            update.connect(
                lambda name, size: self._reply(
                    begun={**begun, "nccl_unique_id": name, "nccl_ranks": size}
                ),
                self._check_cancelled,
            )
            update.commit(self._receive(weights.declare, update.write, weights.verify))
        committed = pb.Committed(
            version=weights.version,
            weights_id=lifecycle.weights_id,
            paused_seconds=lifecycle.last_pause_seconds,
        )
        self._reply(committed=committed)

    def run_adapter(self, adapters: Adapters, engine: EngineClient) -> None:
        def declare(_: object) -> None:
            raise InvalidRequestError("an adapter's tensors must all be declared with Begin")

        first, _ = self._next()
        begin, adapter = self._begin(first, engine.info.weights), first.begin.adapter
        name, config_json = adapter.name, adapter.config_json
        with adapters.update(name, config_json, begin, self._check_cancelled) as update:
            self._reply(begun={"staging": pb.STAGING_HOST})
            committed = update.commit(self._receive(declare, update.write, update.verify))
        self._reply(committed=committed._asdict())

    def _receive(
        self,
        declare: Callable[[list[TensorInfo]], None],
        write: Callable[[Chunk], None],
        verify: Callable[[], None],
    ) -> int | None:
        """Answers the requests before Commit, and returns the version that it asks for."""
        while True:
            request, data = self._next()
            if request.tensors:
                declare(_tensors(request))
            match request.WhichOneof("step"):
                case "chunk":
                    header = request.chunk
                    details = header.bucket_offset, header.sparse, header.finite
                    write(Chunk(header.size, header.checksum, data, *details))
                case "verify":
                    verify()
                case "commit":
                    version, most = request.commit.version, framing.MAX_VERSION
                    require(version <= most, f"a version must be at most {most}")
                    return version if request.commit.HasField("version") else None
                case _:
                    raise InvalidRequestError("a later request must be a Chunk, Verify or Commit")
            self._reply()

    def _begin(self, request: pb.UpdateRequest, info: WeightsInfo) -> Begin:
        require(request.HasField("begin"), "an update must start with Begin")
        begin, longest = request.begin, framing.MAX_LEASE_SECONDS
        if begin.HasField("lease_seconds"):
            self._lease = begin.lease_seconds
        require(0 < self._lease <= longest, f"the lease must be over 0 and at most {longest} s")
        require(begin.staging in pb.Staging.values(), f"unknown staging {begin.staging}")
        require(len(begin.owner.encode()) <= 256, "an owner's name may have at most 256 bytes")
        return Begin(
            tensors=_tensors(request),
            mode=_mode(begin.mode),
            staging=_STAGINGS.get(begin.staging),
            lease=self._lease,
            base_id=begin.base_id if begin.rounded or not info.lossy_format else b"",
            owner=begin.owner,
            bucket=_bucket(begin),
        )

    def _reply(self, **step: Any) -> None:
        self._send(pb.UpdateResponse(**step).SerializeToString())

    def _next(self) -> tuple[pb.UpdateRequest, memoryview]:
        silence = Stopwatch()
        while (left := self._lease - silence.elapsed()) > 0:
            self._check_cancelled()
            with suppress(queue.Empty):
                if (message := self._inbox.get(timeout=min(left, 0.1))) is None:
                    raise InvalidRequestError("the update ended without a commit")
                return framing.parse(message)
        raise LeaseExpiredError(
            f"the update's lease expired: the trainer sent nothing for {self._lease:g} s"
        )


def _check_cancelled(engine: EngineClient, cancelled: threading.Event) -> None:
    if cancelled.is_set() or engine.crashed.done():
        raise UnavailableError("the caller has gone, or the sampler is stopping")


def _bucket(begin: pb.Begin) -> Bucket | None:
    if not begin.HasField("nccl"):
        return IpcBucket(begin.ipc.handle) if begin.HasField("ipc") else None
    nccl = begin.nccl
    trainer = Gpu(nccl.trainer.uuid, nccl.trainer.nccl_host) if nccl.HasField("trainer") else None
    return NcclBucket(nccl.size, nccl.unique_id, trainer, nccl.ipc_handle)


def _tensors(request: pb.UpdateRequest) -> list[TensorInfo]:
    return [TensorInfo(each.name, tuple(each.shape), each.dtype) for each in request.tensors]


def _mode(number: "pb.RolloutMode.ValueType") -> Mode:
    require(number in _MODES, f"unknown rollout mode {number}")
    mode: Mode = _MODES[number]
    return mode
