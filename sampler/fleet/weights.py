"""The Weights service of a fleet. It relays an update, and has all replicas commit together."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from sampler.fleet.members import Fleet, uninterrupted
from sampler.fleet.updates import Transaction
from sampler.serving.service import Context, explain, parse
from sampler_protos.errors import SamplerError, invalid, shorten
from sampler_protos.transfer.leases import DEFAULT_LEASE_SECONDS, lease_expired, read_lease
from sampler_protos.v1 import weights_pb2 as pb

_NAME: str = pb.DESCRIPTOR.services_by_name["Weights"].full_name

_PAUSING = (pb.STAGING_KV_POOL, pb.STAGING_IN_PLACE)

log = logging.getLogger(__name__)


class WeightsService:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def add_to(self, server: grpc.aio.Server) -> None:
        unary = grpc.unary_unary_rpc_method_handler
        handlers: dict[str, Any] = {
            "Describe": unary(_explained(self._describe)),
            "Update": grpc.stream_stream_rpc_method_handler(_explained(self._update)),
            "Sleep": unary(_explained(self._sleep)),
            "Wake": unary(_explained(self._wake)),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_NAME, handlers)])

    async def _describe(self, _: bytes, context: Context) -> bytes:
        return self._fleet.replicas[0].facts.weights.SerializeToString()

    async def _update(self, messages: AsyncIterator[bytes], context: Context) -> None:
        async def reply(**step: Any) -> None:
            await context.write(pb.UpdateResponse(**step).SerializeToString())

        fleet, messages = self._fleet, aiter(messages)
        first, _ = await _next(messages, DEFAULT_LEASE_SECONDS)
        lease = _check(first)
        async with fleet.turn():
            update = _Update(fleet, first)
            try:
                # The trainer's lease also covers a reply that it does not read.
                await _within(lease, reply(begun=await update.begin()))
                while True:
                    request, message = await _next(messages, lease)
                    if request.HasField("commit"):
                        break
                    await update.transaction.relay(message)
                    await _within(lease, reply())
                committed = await update.commit(request)
            finally:
                await update.transaction.close()
        await reply(committed=committed)

    async def _sleep(self, data: bytes, context: Context) -> bytes:
        fleet, request = self._fleet, parse(pb.SleepRequest, data)
        if request.mode not in (pb.ROLLOUT_MODE_WAIT, pb.ROLLOUT_MODE_ABORT):
            raise invalid("rollouts cannot go on during sleep; use mode 'wait' or 'abort'")
        on_gpus = fleet.replicas[0].facts.weights.gpu_uuid
        if on_gpus and not request.deep and not fleet.hosts_have_room:
            raise SamplerError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                "the host has no room for every replica's weights; sleep(deep=True) discards them",
            )
        async with fleet.turn():
            fleet.falling_asleep = True
            try:
                await fleet.drain(abort=request.mode == pb.ROLLOUT_MODE_ABORT)
            finally:
                fleet.falling_asleep = False
            fleet.asleep = True
            if request.deep:
                fleet.pristine, fleet.weights_id = False, b""
                for replica in fleet.replicas:
                    replica.current = False
            await uninterrupted(fleet.command(fleet.replicas, "Sleep", request))
        return pb.SleepResponse().SerializeToString()

    async def _wake(self, _: bytes, context: Context) -> bytes:
        fleet = self._fleet

        async def wake() -> None:
            try:
                await fleet.command(fleet.replicas, "Wake", pb.WakeRequest())
            except SamplerError:  # All or none, so that the trainer knows whose the memory is.
                await fleet.command(fleet.replicas, "Sleep", pb.SleepRequest())
                raise
            fleet.asleep = False

        async with fleet.turn():
            if fleet.asleep:
                await uninterrupted(wake())
        return pb.WakeResponse().SerializeToString()


class _Update:
    """Replicas always update in flight, since only the front end knows when a call is over."""

    def __init__(self, fleet: Fleet, first: pb.UpdateRequest) -> None:
        self.transaction = Transaction(fleet.living())
        self._fleet, self._first, self._started = fleet, first, time.monotonic()
        self._mode, first.begin.mode = first.begin.mode, pb.ROLLOUT_MODE_IN_FLIGHT
        self._delta = bool(fleet.weights_id) and first.begin.base_id == fleet.weights_id
        fleet.updating = True

    async def begin(self) -> pb.Begun:
        dispatcher = self._fleet.dispatcher
        begun = await self._open()
        if begun.staging not in _PAUSING:
            dispatcher.frozen = False
        elif dispatcher.busy and self._mode != pb.ROLLOUT_MODE_IN_FLIGHT:
            # Only now is it known that this staging stops the rollouts that should end first.
            await self.transaction.close()
            await self._pause()
            begun = await self._open()
        return begun

    async def commit(self, request: pb.UpdateRequest) -> pb.Committed:
        await self.transaction.verify(request.tensors)
        if not self._fleet.dispatcher.frozen:
            await self._pause()
        given = request.commit.HasField("version")
        version = request.commit.version if given else self._fleet.version + 1
        return await uninterrupted(self._switch(version))

    async def _open(self) -> pb.Begun:
        self._fleet.dispatcher.frozen = True
        if self._first.begin.staging == pb.STAGING_AUTO and not self._fleet.hosts_have_room:
            for staging in pb.STAGING_KV_POOL, pb.STAGING_GPU, pb.STAGING_IN_PLACE:
                self._first.begin.staging = staging
                try:
                    answers = await self.transaction.begin(self._first, self._delta)
                    break
                except SamplerError as error:
                    full = error.code == grpc.StatusCode.RESOURCE_EXHAUSTED
                    if not full or staging == pb.STAGING_IN_PLACE:
                        raise
        else:
            answers = await self.transaction.begin(self._first, self._delta)
        stagings = [answer.staging for answer in answers]
        return pb.Begun(
            staging=max(stagings, key=lambda staging: (staging in _PAUSING, staging)),
            has_base=all(answer.has_base for answer in answers),
        )

    async def _pause(self) -> None:
        dispatcher = self._fleet.dispatcher
        if self._mode != pb.ROLLOUT_MODE_IN_FLIGHT:
            dispatcher.frozen = False
            await self._fleet.drain(abort=self._mode == pb.ROLLOUT_MODE_ABORT)
        # Otherwise a rollout could move from a replica that has switched to one that has not.
        dispatcher.frozen = True

    async def _switch(self, version: int) -> pb.Committed:
        fleet, committed = self._fleet, await self.transaction.commit(version)
        fleet.version, fleet.weights_id, fleet.pristine = version, os.urandom(16), False
        fleet.last_sync_seconds = time.monotonic() - self._started
        log.info("Weight version %d committed on %d replicas", version, len(committed))
        paused = max(each.paused_seconds for each in committed.values())
        return pb.Committed(version=version, weights_id=fleet.weights_id, paused_seconds=paused)


def _check(first: pb.UpdateRequest) -> float:
    """Checks what the replicas will not see as it was sent, and returns the lease."""
    begin, lease = first.begin, read_lease(first)
    if begin.mode not in pb.RolloutMode.values():
        raise invalid(f"unknown rollout mode {begin.mode}")
    if begin.WhichOneof("transport"):
        raise SamplerError(grpc.StatusCode.ABORTED, "a fleet takes weights only over 'grpc'")
    return lease


async def _next(messages: AsyncIterator[bytes], lease: float) -> tuple[pb.UpdateRequest, bytes]:
    message = await _within(lease, anext(messages, None))
    if message is None:
        raise invalid("the update ended without a commit")
    return parse(pb.UpdateRequest, message), message


async def _within(lease: float, step: Awaitable[Any]) -> Any:
    with suppress(TimeoutError):
        async with asyncio.timeout(lease):
            return await step
    raise lease_expired(lease)


def _explained(method: Callable[[Any, Context], Awaitable[Any]]) -> Any:
    async def handle(request: Any, context: Context) -> Any:
        try:
            return await method(request, context)
        except grpc.aio.InternalError:  # The caller has gone.
            return None
        except Exception as error:
            code, message = explain(error)
        log.warning("A call to the Weights service failed: %s", shorten(message))
        await context.abort(code, shorten(message))

    return handle
