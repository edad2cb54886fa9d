"""The replicas as one sampler: which weights it has, whether it sleeps, and who is restarting."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc

from sampler.errors import StartupError
from sampler.fleet.dispatch import Dispatcher
from sampler.fleet.launch import FleetOptions, Launch
from sampler.fleet.replica import POLL_SECONDS, History, Replica, ReplicaLostError, greet
from sampler.fleet.speed import relative_speeds
from sampler_protos.errors import SamplerError
from sampler_protos.v1 import weights_pb2 as pb
from sampler_protos.v1.weights_pb2_grpc import WeightsStub

T = TypeVar("T")

PATIENCE = 10
"""Moving all weights may take this many times --replica-timeout."""
_STARTS = 3
"""With no replica left, the fleet gives up after one has failed to start this often."""

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, options: FleetOptions, launch: Launch) -> None:
        """Blocks until every replica has loaded. All else but `close` runs on the event loop."""
        self._timeout, self._launch, self._closed = options.replica_timeout, launch, False
        self._processes = [launch(index) for index in range(options.replicas)]
        # Its own threads, since a restart holds one for minutes.
        self._threads = ThreadPoolExecutor(options.replicas, "replica")
        greetings = [
            self._threads.submit(greet, index, process, self._timeout)
            for index, process in enumerate(self._processes)
        ]
        try:
            for greeting in as_completed(greetings):
                greeting.result()
        except BaseException:
            self.close()
            raise
        self._greetings = [greeting.result() for greeting in greetings]
        self.replicas: list[Replica] = []
        self.dispatcher = Dispatcher(self.replicas)
        self.version, self.weights_id, self.last_sync_seconds = 0, b"", 0.0
        self.pristine = True
        """The weights are the checkpoint's, so a new replica has them."""
        self.asleep = self.falling_asleep = self.updating = False
        self._turn = asyncio.Lock()

    def connect(self) -> None:
        for index, greeting in enumerate(self._greetings):
            self.replicas.append(Replica(index, *greeting, self._timeout, History()))
            self.replicas[index].current = self._loaded_the_same(self.replicas[index])

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()

    @property
    def needs_weights(self) -> bool:
        return not self.pristine and not any(replica.ready for replica in self.replicas)

    @property
    def hosts_have_room(self) -> bool:
        """For a copy of the weights per replica. Each would find room for its own alone."""
        facts = [replica.facts for replica in self.replicas]
        sharers = Counter(each.host for each in facts)
        return all(
            sharers[each.host] * each.weights.weight_bytes <= 0.8 * each.free_host_bytes
            for each in facts
        )

    def living(self) -> list[Replica]:
        if living := [replica for replica in self.replicas if replica.alive]:
            return living
        raise SamplerError(grpc.StatusCode.UNAVAILABLE, "every replica is restarting")

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Syncs, sleeps, wakes and joins take turns. After each, work goes on if it can."""
        async with self._turn:
            try:
                yield
            finally:
                await uninterrupted(self._settle())

    async def drain(self, abort: bool) -> None:
        """Holds new calls until the end of the turn, and waits for the others."""
        self.dispatcher.hold()
        if abort:
            self.dispatcher.abort()
        while self.dispatcher.busy:
            if self.pristine and not any(replica.ready for replica in self.replicas):
                # The one that could finish them is waiting for this turn.
                raise SamplerError(grpc.StatusCode.UNAVAILABLE, "every replica is restarting")
            await asyncio.sleep(0.005)

    async def command(self, replicas: Iterable[Replica], method: str, request: Any) -> None:
        """Calls Sleep or Wake."""

        def call(replica: Replica) -> Any:
            return getattr(WeightsStub(replica.channel), method)(request, metadata=replica.metadata)

        await each(replicas, call)

    async def measure(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            speeds = relative_speeds([replica.history.pace for replica in self.replicas])
            for replica, speed in zip(self.replicas, speeds, strict=True):
                replica.speed = speed
            self.dispatcher.rebalance()

    async def supervise(self, index: int) -> None:
        while True:
            await self.replicas[index].watch(lambda: self.dispatcher.frozen)
            if not self._closed:
                log.warning("Replica %d is lost: %s", index, self.replicas[index].lost.result())
            if self.needs_weights:
                self.dispatcher.abort()
            await self.replicas[index].channel.close()
            replica = await self._restart(index)
            async with self.turn():
                replica.current = self.pristine and self._loaded_the_same(replica)
                self.replicas[index] = replica
                if self.asleep:
                    try:
                        await self.command(
                            [replica], "Sleep", pb.SleepRequest(deep=not self.pristine)
                        )
                    except SamplerError as error:
                        replica.lose(error.message)

    def _loaded_the_same(self, replica: Replica) -> bool:
        """A checkpoint may be overwritten while it is served, or differ from node to node."""
        if replica.facts.checksum == self._greetings[0][1].checksum:
            return True
        log.warning("Replica %d loaded other weights, and must copy the fleet's", replica.index)
        self.pristine = False
        return False

    async def _restart(self, index: int) -> Replica:
        loop = asyncio.get_running_loop()
        for attempt in itertools.count(1):
            await loop.run_in_executor(self._threads, self._processes[index].kill)
            while self.asleep or self._closed:  # Asleep, its GPU is the trainer's.
                await asyncio.sleep(POLL_SECONDS)
            process = self._processes[index] = self._launch(index)
            try:
                greeting = await loop.run_in_executor(
                    self._threads, greet, index, process, self._timeout
                )
                break
            except StartupError as error:
                if attempt >= _STARTS and not any(replica.alive for replica in self.replicas):
                    raise
                if not self._closed:
                    log.warning("A restart failed: %s", error)
                await asyncio.sleep(min(attempt - 1, 60))
        return Replica(index, *greeting, self._timeout, self.replicas[index].history)

    async def _settle(self) -> None:
        living = [replica for replica in self.replicas if replica.alive]
        for replica, status in (await each(living, Replica.refresh)).items():
            if status.state == "needs_weights":  # An update failed while writing in place.
                replica.current = self.pristine = False
        self.updating = False
        if self.asleep or self.needs_weights:
            self.dispatcher.abort()
        self.dispatcher.resume()


async def each(
    replicas: Iterable[Replica], call: Callable[[Replica], Awaitable[T]]
) -> dict[Replica, T]:
    """Calls all at once, and leaves out those that are lost. A refusal waits for the others."""

    async def ask(replica: Replica) -> T:
        return await replica.ask(call(replica), PATIENCE * replica.timeout)

    asked = [replica for replica in replicas if replica.alive]
    outcomes = await asyncio.gather(*map(ask, asked), return_exceptions=True)
    answers = {}
    for replica, outcome in zip(asked, outcomes, strict=True):
        if not isinstance(outcome, BaseException):
            answers[replica] = outcome
        elif not isinstance(outcome, ReplicaLostError):
            raise outcome
    return answers


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finishes `work` even if its caller hangs up, since half of it would split the fleet."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
