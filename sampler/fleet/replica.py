"""The front end's view of one replica, from its start until it dies or hangs."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import grpc

from sampler.errors import StartupError
from sampler.fleet.processes import Process
from sampler.fleet.speed import Pace
from sampler_protos import replica_pb2
from sampler_protos.channels import Endpoint, open_async_channel, open_channel
from sampler_protos.errors import SamplerError, sampler_errors
from sampler_protos.replica_pb2_grpc import ReplicaStub
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub

T = TypeVar("T")

POLL_SECONDS = 0.1
TOTALS = (
    "steps",
    "generated_tokens",
    "computed_tokens",
    "cached_tokens",
    "recomputed_tokens",
    "preemptions",
)
# The second is what grpc.aio reports, in place of the status, for a write to a closed connection.
_FATAL = ("the engine crashed", "Internal error from Core")

log = logging.getLogger(__name__)


class ReplicaLostError(Exception):
    """The replica died or hung before it had answered."""


@dataclass
class History:
    """What a replica hands on to the one that replaces it."""

    pace: Pace = field(default_factory=Pace)
    totals: Counter[str] = field(default_factory=Counter)
    moved_rollouts: int = 0
    restarts: int = 0


def greet(
    index: int, process: Process, timeout: float
) -> tuple[Endpoint, replica_pb2.Introduction]:
    """Blocks until the replica has loaded."""
    endpoint = process.wait_until_ready()
    try:
        with open_channel(endpoint) as channel, sampler_errors():
            facts = ReplicaStub(channel).Introduce(replica_pb2.Empty(), timeout=timeout)
    except SamplerError as error:
        raise StartupError(f"replica {index} at {endpoint.address}: {error}") from None
    log.info(
        "Replica %d is process %d on %s, at %s", index, facts.pid, facts.host, endpoint.address
    )
    return endpoint, facts


class Replica:
    """Lives on the event loop."""

    def __init__(
        self,
        index: int,
        endpoint: Endpoint,
        facts: replica_pb2.Introduction,
        timeout: float,
        history: History,
    ) -> None:
        self.index, self.facts, self.timeout, self.history = index, facts, timeout, history
        self.channel, self.metadata = open_async_channel(endpoint), endpoint.metadata
        self.sampler: Any = SamplerStub(self.channel)
        self.internal: Any = ReplicaStub(self.channel)
        self.status = facts.status
        self.speed = 1.0
        self.current = True
        """Whether it holds the fleet's weights."""
        self.weights_id = b""
        self.rollouts = self.tokens = 0
        """What it has been given and not returned; tokens as if all ran to their limit."""
        self.peak = 0
        """The most rollouts that it has run at once since it last had none."""
        self.allowance = self.status.kv_tokens
        """It gets more work while `tokens` is below this."""
        self.lost: asyncio.Future[str] = asyncio.Future()
        """Resolves with the cause."""

    @property
    def alive(self) -> bool:
        return not self.lost.done()

    @property
    def ready(self) -> bool:
        return self.alive and self.current

    @property
    def backlog(self) -> int:
        """Rollouts that are waiting there for a seat or for KV."""
        return max(min(self.status.waiting, self.rollouts - self.status.running), 0)

    def lose(self, cause: str) -> None:
        if self.alive:
            self.history.restarts += 1
            self.lost.set_result(cause)

    async def ask(self, call: Awaitable[T], timeout: float | None = None) -> T:
        """Waits for `call`, but no longer than the replica lives. Silence for `timeout` ends it."""
        answer = asyncio.ensure_future(call)
        either: list[asyncio.Future[Any]] = [answer, self.lost]
        try:
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if answer.done() and not answer.cancelled():
                with sampler_errors():
                    return answer.result()
            self.lose(f"it gave no answer for {timeout} s")
        except SamplerError as error:
            gone = error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
            if not gone and not error.message.startswith(_FATAL):
                raise
            self.lose(error.message)
        finally:
            answer.cancel()
            # It may yet fail, for the cause that is known by now, and asyncio would log that.
            answer.add_done_callback(lambda done: done.cancelled() or done.exception())
        raise ReplicaLostError

    async def refresh(self) -> pb.StatusResponse:
        call = self.sampler.Status(pb.StatusRequest(), metadata=self.metadata)
        status: pb.StatusResponse = await self.ask(call, self.timeout)
        if status.steps >= self.status.steps:  # Answers may overtake one another.
            for name in TOTALS:
                self.history.totals[name] += getattr(status, name) - getattr(self.status, name)
            self.status = status
        self.peak = max(self.peak, status.running) if self.rollouts else 0
        # Most rollouts stop short of their limit, so more may fit than their sum suggests.
        free = status.kv_tokens - status.kv_tokens_used
        self.allowance = max(status.kv_tokens, 0 if status.waiting else self.tokens + free)
        return status

    async def watch(self, paused: Callable[[], bool]) -> None:
        """Measures the replica until it is lost."""
        before, then = self.status, time.monotonic()
        with suppress(ReplicaLostError):
            while self.alive:
                after, now = await self.refresh(), time.monotonic()
                steps, busy = after.steps - before.steps, self.rollouts and not paused()
                if steps and busy and before.running and after.running:
                    tokens = after.computed_tokens - before.computed_tokens
                    self.history.pace.record(steps, tokens, now - then)
                if steps or not busy:
                    before, then = after, now
                elif now - then > self.timeout:
                    self.lose(f"it has work, but ran no step for {self.timeout:g} s")
                await asyncio.wait([self.lost], timeout=POLL_SECONDS)
