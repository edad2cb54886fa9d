"""The asyncio client."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc
from google.protobuf.message import Message

from sampler_protos import channels, codec
from sampler_protos.errors import SamplerError, sampler_errors
from sampler_protos.types import Rollout, Score, Status, TokenDelta
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from trainer_bridge import arguments, calls
from trainer_bridge.client import read_scores
from trainer_bridge.connection import CONTROL_SECONDS, Connection, connection
from trainer_bridge.generation import Event, Generation, View, as_it_is, needing_own_abort
from trainer_bridge.route_memory import RouteMemory
from trainer_bridge.signatures import takes
from trainer_bridge.streams import AsyncStream

if TYPE_CHECKING:
    from torch.nn import Module

    from trainer_bridge.sync import (
        AdapterOptions,
        Mode,
        Source,
        SyncOptions,
        SyncReport,
        WeightSender,
    )

T = TypeVar("T")


class AsyncSamplerClient:
    """`SamplerClient` for one asyncio event loop. Cancelling a task frees its work."""

    @takes(connection)
    def __init__(self, connection: Connection) -> None:
        """`async with` waits until the server has loaded its model."""
        self._connection = connection
        self._weights = Connection(connection.endpoint, connection.owner)
        self._route_memory = RouteMemory()
        self.last_sync: SyncReport | None = None
        """The report of this client's latest `sync_weights` or `sync_adapter`, or None."""
        # An asyncio channel belongs to the loop that it is opened in, so the first call opens it.
        self._channel: grpc.aio.Channel | None = None
        self._stub: Any = None

    async def __aenter__(self) -> Self:
        try:
            await _in_own_thread(self._connection.wait_until_ready)
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls that are still open."""
        for channel in (self._connection, self._weights):
            await asyncio.to_thread(channel.close)
        if self._channel and not channels.is_forked():
            await self._channel.close()

    @takes(calls.generation)
    async def generate(self, call: Generation) -> list[list[Rollout]]:
        """Returns one list of `n` rollouts per prompt, in order."""
        return call.groups(await self._events(call))

    @takes(calls.generation)
    def stream(self, call: Generation) -> AsyncStream[Rollout]:
        """Yields each rollout as it ends. Closing it cancels the rest."""
        return self._stream(call, call.rollouts)

    @takes(calls.generation)
    def stream_groups(self, call: Generation) -> AsyncStream[list[Rollout]]:
        """As `stream`, but yields each prompt's group once all of its rollouts have ended."""
        return self._stream(call, call.whole_groups)

    @takes(calls.generation)
    def stream_tokens(self, call: Generation) -> AsyncStream[Rollout | TokenDelta]:
        """As `stream`, but also yields the new tokens of rollouts that have not ended."""
        call.request.stream_tokens = True
        return self._stream(call, call.tokens)

    @takes(calls.resumption)
    async def resume(self, call: Generation) -> list[Rollout]:
        """Returns `rollouts`, with the aborted ones continued from where they stopped."""
        return call.flat(await self._events(call))

    @takes(calls.extension)
    async def extend(self, call: Generation) -> list[Rollout]:
        """Appends `given[i]` to rollout i and generates its next turn. Returns the episodes."""
        return call.flat(await self._events(call))

    @takes(calls.scoring)
    async def score(self, call: calls.Scoring) -> list[Score]:
        """Returns the log-probabilities and routes of each sequence, in order."""
        requests = call.messages(self._connection.owner.required)
        # Use the blocking stub: grpc.aio reports INTERNAL if the server refuses during a write.
        responses = self._connection.stub().Score(requests, timeout=call.timeout)
        try:
            return await _in_own_thread(lambda: read_scores(call, responses))
        finally:
            responses.cancel()

    async def status(self, *, timeout: float | None = CONTROL_SECONDS) -> Status:
        with self._call("Status", pb.StatusRequest(), timeout) as response:
            return codec.read_status(await response)

    async def abort(self, *, timeout: float | None = CONTROL_SECONDS) -> int:
        """Ends the rollouts of all clients, whose calls return what they have. Returns how many."""
        with self._call("Abort", pb.AbortRequest(), timeout) as response:
            return int((await response).aborted)

    async def sync_weights(self, source: "Source", **options: "Unpack[SyncOptions]") -> int:
        """Sends a module, a state dict or (name, tensor) pairs. Returns the new version."""
        channel = self._weights
        version = await self._send(lambda sender: sender.sync(source, **options))
        self.last_sync = channel.last_sync
        return version

    async def sync_adapter(
        self, name: str, model: "Module", **options: "Unpack[AdapterOptions]"
    ) -> int:
        """Serves a PEFT model's LoRA adapter under `name`, unmerged. Returns its new version."""
        channel = self._weights
        version = await self._send(lambda sender: sender.sync_adapter(name, model, **options))
        self.last_sync = channel.last_sync
        return version

    async def drop_adapter(
        self, name: str, *, mode: "Mode" = "wait", timeout: float | None = None
    ) -> None:
        """Frees an adapter's room, once its rollouts have finished or, by `mode`, been aborted."""
        await self._send(lambda sender: sender.drop_adapter(name, mode, timeout))

    async def synced_last(
        self, *, timeout: float | None = CONTROL_SECONDS, adapter: str | None = None
    ) -> bool:
        """Whether the server's latest weight update came from this client.

        With `adapter`, whether that one's did, and no other client has replaced the base.
        """
        with self._call("Status", pb.StatusRequest(), timeout) as response:
            return self._connection.owner.synced_last(await response, adapter)

    async def sleep(self, **options: Any) -> None:
        """Has the server give up its GPU memory."""
        await self._send(lambda sender: sender.sleep(**options))

    async def wake(self, **options: Any) -> None:
        """Has the server take its GPU memory back."""
        await self._send(lambda sender: sender.wake(**options))

    async def _send(self, action: "Callable[[WeightSender], T]") -> T:
        self._connection.check()
        channel, torch = self._weights, sys.modules.get("torch")
        # Each thread has its own current GPU, and offloaded shards are gathered on the caller's.
        on_gpu = (
            torch and torch.cuda.is_initialized() and torch.cuda.device(torch.cuda.current_device())
        )

        def act() -> T:
            with on_gpu or nullcontext():
                return action(channel.sender())

        try:
            return await asyncio.to_thread(act)
        except asyncio.CancelledError:
            # The thread would go on, and commit weights that the trainer changes as they are read.
            if self._weights is channel:
                self._weights = Connection(channel.endpoint, channel.owner)
            channel.close()
            raise

    def _stream(self, call: Generation, view: View[T]) -> AsyncStream[T]:
        request = call.abortable()

        async def abort(timeout: float | None) -> None:
            with needing_own_abort(), self._call("AbortCall", request, timeout) as response:
                await response

        return AsyncStream(self._items(call, view), abort)

    async def _events(self, call: Generation) -> list[Event]:
        return [event async for event in self._items(call, as_it_is)]

    async def _items(self, call: Generation, view: View[T]) -> AsyncGenerator[T, None]:
        request = call.message(self._connection.owner.required)
        with (
            call.reader(self._route_memory) as read,
            self._call(call.method, request, call.timeout) as responses,
        ):
            for item in chain.from_iterable(map(view, call.unchanged)):
                yield item
            async for response in responses:
                for item in chain.from_iterable(map(view, read(response))):
                    yield item

    @contextmanager
    def _call(self, method: str, request: Message, timeout: float | None) -> Iterator[Any]:
        """Only for calls that send a single request; `score` says why."""
        self._connection.check()
        endpoint = self._connection.endpoint
        if self._channel is None:
            self._channel = channels.open_async_channel(endpoint)
            self._stub = SamplerStub(self._channel)
        call = getattr(self._stub, method)(
            request, timeout=arguments.timeout(timeout), metadata=endpoint.metadata
        )
        try:
            with sampler_errors():
                yield call
        except asyncio.CancelledError:
            # grpc.aio also raises this in a task that nobody cancelled, when its channel closes.
            if (task := asyncio.current_task()) and not task.cancelling():
                raise SamplerError(grpc.StatusCode.CANCELLED, "the client was closed") from None
            raise
        finally:
            call.cancel()


async def _in_own_thread(work: Callable[[], T]) -> T:
    """Not `asyncio.to_thread`, in whose pool long calls would keep short ones waiting."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(thread.submit(work))
    finally:
        thread.shutdown(wait=False)
