"""An engine in another process. `sampler/serving/replica.py` is the other end.

Plain data travels over two gRPC methods. `Call` runs one of the engine's methods. `Jobs` is one
stream for the life of the replica: a `JobRunner`'s calls go one way, and their outputs the other.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import grpc

from sampler.api import EngineInfo, EngineStatus, ExpertIds, Job, TokenDelta
from sampler.errors import UnavailableError
from sampler.messages import pack, stream_reader, unpack
from sampler_protos.channels import Endpoint, open_async_channel
from sampler_protos.errors import SamplerError, sampler_errors

SERVICE = "moe_sampler.internal.Replica"
_PIECE_BYTES = 4 * 2**20


@dataclass(frozen=True, kw_only=True)
class Introduction:
    info: EngineInfo
    status: EngineStatus
    host: str
    pid: int
    free_host_bytes: int
    checksum: int
    """Of the weights that it loaded."""
    rebalances: bool
    """Whether it moves its experts by itself."""


class Outbox:
    """Takes messages from any thread. Iterating yields them packed, in pieces of bounded size."""

    def __init__(self) -> None:
        self._messages: deque[tuple[object, ...]] = deque()
        self._loop, self._filled = asyncio.get_running_loop(), asyncio.Event()
        self._announced = False
        """A wake-up is on its way, and the reader will then find all that has been put."""

    def put(self, *message: object) -> None:
        self._messages.append(message)
        if not self._announced:
            self._announced = True
            self._loop.call_soon_threadsafe(self._filled.set)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while await self._filled.wait():
            self._filled.clear()
            self._announced = False
            while self._messages:
                data = bytearray()
                while self._messages and len(data) < _PIECE_BYTES:
                    data += pack(self._messages.popleft())
                for start in range(0, len(data), _PIECE_BYTES):
                    yield bytes(data[start : start + _PIECE_BYTES])


@dataclass
class _Sent:
    job: Job
    prompt_routes: dict[int, ExpertIds | None] = field(default_factory=dict)


class RemoteEngine:
    """A `JobRunner` on the event loop. Cancel each job in the end, so that both sides forget it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._channel: Any = open_async_channel(endpoint)
        self._metadata, self._outbox = endpoint.metadata, Outbox()
        self._numbers: dict[Job, int] = {}
        self._sent: dict[int, _Sent] = {}
        self.crashed = False
        """Whether it has reported an error of its own, as opposed to vanishing."""
        self._counter, self._received = itertools.count(), -1

    def submit(self, job: Job) -> None:
        number = self._numbers[job] = next(self._counter)
        self._sent[number] = _Sent(job)
        self._outbox.put("submit", number, job.requests, job.on_deltas is not None)

    def stop(self, job: Job, deltas: Sequence[TokenDelta]) -> None:
        self._outbox.put("stop", self._numbers[job], deltas)

    def abort_job(self, job: Job) -> None:
        self._outbox.put("abort_job", self._numbers[job])

    def cancel(self, job: Job) -> None:
        del self._sent[number := self._numbers.pop(job)]
        self._outbox.put("cancel", number)

    def has_received(self, job: Job) -> bool:
        return self._numbers[job] <= self._received

    async def call(self, method: str, *args: object) -> Any:
        """UnavailableError means that the replica has died."""
        call = self._channel.unary_unary(f"/{SERVICE}/Call")
        try:
            with sampler_errors():
                return unpack(await call(pack([method, args]), metadata=self._metadata))
        except SamplerError as error:
            if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise UnavailableError(error.message) from None
            if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise MemoryError(error.message) from None
            raise

    async def run(self) -> str:
        """Delivers outputs until the stream breaks, and returns why it did."""
        method, reader = self._channel.stream_stream(f"/{SERVICE}/Jobs"), stream_reader()
        try:
            async for piece in method(aiter(self._outbox), metadata=self._metadata):
                reader.feed(piece)
                for name, number, *args in reader:
                    self._receive(name, number, *args)
        except grpc.RpcError as error:
            return error.details() or "its connection is lost"
        return "it hung up"

    async def close(self) -> None:
        await self._channel.close()

    def _receive(self, name: str, number: int, value: Any = None, reuses: bool = False) -> None:
        if name == "received":
            self._received = number
        elif name == "crashed":
            self.crashed = True
        elif (sent := self._sent.get(number)) is None:  # It has been cancelled.
            return
        elif name == "deltas" and sent.job.on_deltas:
            sent.job.on_deltas(sent.job, value)
        elif name == "completion":
            if reuses:
                value = replace(value, prompt_routes=sent.prompt_routes.get(value.request_index))
            sent.prompt_routes[value.request_index] = value.prompt_routes
            sent.job.on_completions(sent.job, [value])
