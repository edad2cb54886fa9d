"""One weight update on several replicas, from a trainer or from a replica that has the weights."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import grpc

from sampler.fleet.members import PATIENCE, Fleet, each, uninterrupted
from sampler.fleet.replica import POLL_SECONDS, Replica, ReplicaLostError
from sampler_protos.errors import SamplerError
from sampler_protos.replica_pb2 import Empty
from sampler_protos.transfer.leases import MAX_LEASE_SECONDS
from sampler_protos.v1 import weights_pb2 as pb

log = logging.getLogger(__name__)


class _Stream:
    """An Update call on one replica."""

    def __init__(self, replica: Replica) -> None:
        self._outbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        method: Any = replica.channel.stream_stream(
            "/moe_sampler.v1.Weights/Update", None, pb.UpdateResponse.FromString
        )
        self._call = method(self._messages(), metadata=replica.metadata)
        self._reading: asyncio.Future[Any] | None = None

    async def send(self, message: bytes) -> pb.UpdateResponse:
        """One at a time: gRPC would lose the reason for a refusal that crossed the next write."""
        self._outbox.put_nowait(message)
        # Cancelling a read would cancel the call, and `close` could not await the rollback.
        self._reading = asyncio.ensure_future(self._call.read())
        response: pb.UpdateResponse = await asyncio.shield(self._reading)
        return response

    async def close(self) -> None:
        """Returns once the replica has committed or rolled back."""
        self._outbox.put_nowait(None)
        with suppress(grpc.RpcError):
            if self._reading:
                await self._reading
            while await self._call.read() is not grpc.aio.EOF:
                pass

    async def _messages(self) -> AsyncIterator[bytes]:
        while (message := await self._outbox.get()) is not None:
            yield message


class Transaction:
    """A replica that is lost drops out of it. One that refuses anything fails it for all."""

    def __init__(self, replicas: Iterable[Replica]) -> None:
        self._replicas = list(replicas)
        self._streams: dict[Replica, _Stream] = {}

    async def begin(self, first: pb.UpdateRequest, delta: bool = False) -> list[pb.Begun]:
        await self.close()
        self._streams = {replica: _Stream(replica) for replica in self._replicas if replica.alive}
        # The front end watches the trainer's lease, and may itself keep the replicas waiting.
        first.begin.lease_seconds = MAX_LEASE_SECONDS

        def send(replica: Replica) -> Awaitable[pb.UpdateResponse]:
            first.begin.base_id = replica.weights_id if delta else b""
            return self._streams[replica].send(first.SerializeToString())

        return [response.begun for response in (await self._each(send)).values()]

    async def relay(self, message: bytes) -> None:
        await self._each(lambda replica: self._streams[replica].send(message))

    async def verify(self, tensors: Iterable[pb.TensorInfo] = ()) -> None:
        await self.relay(pb.UpdateRequest(tensors=tensors, verify=pb.Verify()).SerializeToString())

    async def commit(self, version: int) -> dict[Replica, pb.Committed]:
        """Call `verify` first. If some commit and others refuse all the same, those are lost."""
        message = pb.UpdateRequest(commit=pb.Commit(version=version)).SerializeToString()
        committed: dict[Replica, pb.Committed] = {}

        async def send(replica: Replica) -> None:
            committed[replica] = (await self._streams[replica].send(message)).committed
            replica.weights_id, replica.current = committed[replica].weights_id, True

        try:
            await self._each(send)
        except SamplerError as error:
            if not committed:
                raise
            for replica in self._streams.keys() - committed:
                replica.lose(f"it could not commit: {error.message}")
        return committed

    async def close(self) -> None:
        streams, self._streams = self._streams, {}
        closing = {replica: asyncio.create_task(s.close()) for replica, s in streams.items()}
        await uninterrupted(each(closing, closing.__getitem__))

    async def _each(self, call: Callable[[Replica], Awaitable[Any]]) -> dict[Replica, Any]:
        if answers := await each(self._streams, call):
            return answers
        raise SamplerError(grpc.StatusCode.UNAVAILABLE, "every replica was lost during the update")


async def catch_up(fleet: Fleet) -> None:
    """Copies the weights from a replica that has them to those that do not, whenever it can."""

    def stale() -> list[Replica]:
        possible = not fleet.asleep and any(replica.ready for replica in fleet.replicas)
        return [r for r in fleet.replicas if possible and r.alive and not r.current]

    while True:
        await asyncio.sleep(POLL_SECONDS)
        if not stale():
            continue
        async with fleet.turn():
            if not (joiners := stale()):
                continue
            source, started = next(r for r in fleet.replicas if r.ready), time.monotonic()
            try:
                await copy_weights(source, joiners, fleet.version)
            except ReplicaLostError:
                continue
            except SamplerError as error:
                for replica in joiners:
                    replica.lose(f"it could not take the weights: {error.message}")
                continue
            for replica in joiners:
                seconds = time.monotonic() - started
                log.info(
                    "Replica %d took version %d in %.1f s", replica.index, fleet.version, seconds
                )


async def copy_weights(source: Replica, joiners: list[Replica], version: int) -> None:
    transaction = Transaction(joiners)
    method: Any = source.channel.unary_stream("/moe_sampler.internal.Replica/Export")
    export = method(Empty().SerializeToString(), metadata=source.metadata)
    try:
        await transaction.begin(pb.UpdateRequest(begin=pb.Begin(staging=pb.STAGING_IN_PLACE)))
        while chunk := await source.ask(export.read(), PATIENCE * source.timeout):
            await transaction.relay(chunk)
        await transaction.verify()
        await transaction.commit(version)
    finally:
        export.cancel()
        await transaction.close()
