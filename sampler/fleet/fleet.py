"""The replicas as one `EngineClient`: it starts them, measures them and replaces the lost."""

import asyncio
import itertools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from sampler.api import EngineStatus, Job, TokenDelta
from sampler.errors import StartupError, UnavailableError
from sampler.fleet.adapters import FleetAdapters
from sampler.fleet.dispatch import Dispatcher
from sampler.fleet.launch import FleetOptions, Launch
from sampler.fleet.remote import RemoteEngine
from sampler.fleet.replica import POLL_SECONDS, History, Replica
from sampler.fleet.speed import relative_speeds
from sampler.fleet.weights import FleetWeights, call_each, drop
from sampler.options import EngineOptions
from sampler_protos.channels import Endpoint
from sampler_protos.errors import SamplerError

T = TypeVar("T")

_STARTS = 3
"""With no replica left, the fleet gives up after one has failed to start this often."""

log = logging.getLogger(__name__)


class Fleet:
    """Dispatch and all calls to replicas run on `loop`, so no method that blocks may run there."""

    def __init__(
        self,
        options: FleetOptions,
        engine: EngineOptions,
        launch: Launch,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """Blocks until every replica has loaded."""
        self._timeout, self._launch, self._loop = options.replica_timeout, launch, loop
        self.crashed: Future[BaseException] = Future()
        self.control = ThreadPoolExecutor(1, "control")
        self.replicas: list[Replica] = []
        self.weights = FleetWeights(self.replicas)
        self.adapters = FleetAdapters(self.replicas, self._no_moves)
        self._closed = threading.Event()
        self._processes = [launch(index) for index in range(options.replicas)]
        self._threads = ThreadPoolExecutor(options.replicas + 1, "fleet")
        starts = [self._threads.submit(self._greet, i, History()) for i in range(options.replicas)]
        try:
            for start in as_completed(starts):
                start.result()
            self.replicas += [start.result() for start in starts]
            infos = [replica.info for replica in self.replicas]
            self.info = replace(infos[0], kv_tokens=min(info.kv_tokens for info in infos))
            self._list_gpus()
            if options.ray_address:  # The tokenizer must be found on this host.
                from sampler.model.checkpoint import Checkpoint

                self.info = replace(self.info, folder=str(Checkpoint(engine.model).folder))
        except BaseException:
            self.close()
            raise
        self._checksum = self.replicas[0].facts.checksum
        self._dispatcher = Dispatcher(self.replicas, self.info)
        for index, replica in enumerate(self.replicas):
            replica.current = self._loaded_the_same(index, replica)
            self._threads.submit(self._supervise, index).add_done_callback(self._crash_on_error)
        self._threads.submit(self._keep_balanced).add_done_callback(self._crash_on_error)

    def submit(self, job: Job) -> None:
        self._post(self._dispatcher.submit, job)

    def stop(self, job: Job, deltas: Sequence[TokenDelta]) -> None:
        self._post(self._dispatcher.stop, job, deltas)

    def abort_job(self, job: Job) -> None:
        self._post(self._dispatcher.abort, [job])

    def cancel(self, job: Job) -> None:
        self._post(self._dispatcher.cancel, job)

    def abort(self, adapter: str | None = None) -> int:
        groups = self._on_loop(lambda: self._dispatcher.abort(adapter=adapter))
        while any(group.unfinished for group in groups) and not self._closed.wait(0.005):
            pass
        return sum(group.aborted or 0 for group in groups)

    def suspend(self) -> None:
        # Otherwise a rollout could move from a replica that has committed to one that has not.
        self._freeze(True)
        call_each(self.replicas, "suspend")

    def resume(self) -> None:
        call_each(self.replicas, "resume")
        self._on_loop(self._dispatcher.resume)

    def check_alive(self) -> None:
        if not any(replica.alive for replica in self.replicas):
            raise UnavailableError("every replica is restarting")

    def status(self) -> EngineStatus:
        replicas = self.replicas[:]
        living = [replica.status for replica in replicas if replica.alive]
        alike = len({replica.info.platform for replica in replicas}) == 1
        totals: Counter[str] = Counter()
        for replica in replicas:
            totals.update(replica.history.totals.copy())
        for name in ("running", "waiting", "kv_tokens", "kv_tokens_used"):
            totals[name] = sum(getattr(status, name) for status in living)
        changes: dict[str, Any] = dict(totals)
        return replace(
            replicas[0].status,
            bit_exact=replicas[0].status.bit_exact and alike,
            weight_version=self.weights.version,
            replicas=[_describe(replica) for replica in replicas],
            **changes,
        )

    def rank_speeds(self) -> dict[int, list[float]]:
        answers = self.control.submit(call_each, self.replicas, "rank_speeds").result()
        return {i: answers[r][0] for i, r in enumerate(self.replicas) if answers.get(r)}

    def close(self) -> None:
        self._closed.set()
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        self.control.shutdown()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _on_loop(self, action: Callable[[], T]) -> T:
        async def run() -> T:
            return action()

        return self._wait(run())

    def _post(self, action: Callable[..., object], *args: object) -> None:
        """As `_on_loop`, without waiting. After an error, calls would wait for lost groups."""

        def run() -> None:
            try:
                action(*args)
            except Exception as error:
                self._crash(error)

        self._loop.call_soon_threadsafe(run)

    def _freeze(self, frozen: bool) -> None:
        """On the loop, so that no dispatch is under way when it returns."""
        self._on_loop(lambda: setattr(self._dispatcher, "frozen", frozen))

    @contextmanager
    def _no_moves(self) -> Iterator[None]:
        """Unlike `suspend`, it stops no replica and empties no cache."""
        frozen = self._dispatcher.frozen
        self._freeze(True)
        try:
            yield
        finally:
            self._freeze(frozen)
            self._on_loop(self._dispatcher.dispatch)

    def _crash_on_error(self, task: Future[None]) -> None:
        if error := task.exception():
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # The first cause stands.
            self.crashed.set_result(error)

    def _keep_balanced(self) -> None:
        def rebalance() -> None:
            speeds = relative_speeds([replica.history.step_times for replica in self.replicas])
            for replica, speed in zip(self.replicas, speeds, strict=True):
                replica.note_speed(speed)
            if self.weights.missing:
                self._dispatcher.abort()
            self._dispatcher.rebalance()

        copying: Future[None] | None = None
        while not self._closed.wait(POLL_SECONDS):
            self._on_loop(rebalance)
            if self.weights.stale_replicas() and (copying is None or copying.done()):
                copying = self.control.submit(self.weights.catch_up)

    def _supervise(self, index: int) -> None:
        while not self._closed.is_set():
            lost = self.replicas[index]
            cause = self._wait(lost.watch(lambda: self._dispatcher.frozen))
            self._on_loop(lambda: self._dispatcher.reclaim(self.replicas[index]))
            self._wait(lost.engine.close())
            if not self._closed.is_set():
                log.warning("Replica %d is lost: %s", index, cause)
            if replica := self._restart(index, lost.history):
                self.control.submit(self._join, index, replica).result()

    def _restart(self, index: int, history: History) -> Replica | None:
        """None if the fleet closes meanwhile."""
        for attempt in itertools.count(1):
            self._processes[index].kill()
            while self.weights.asleep and not self._closed.wait(POLL_SECONDS):
                pass  # The GPU is the trainer's for now.
            if self._closed.is_set():
                break
            self._processes[index] = self._launch(index)
            try:
                if not self._closed.is_set():
                    return self._greet(index, history)
            except StartupError as error:
                if self._closed.is_set():
                    break
                if attempt >= _STARTS and not any(replica.alive for replica in self.replicas):
                    raise
                log.warning("A restart failed: %s", error)
                self._closed.wait(min(attempt - 1, 60))
        return None

    def _greet(self, index: int, history: History) -> Replica:
        """Blocks until the replica has loaded."""

        async def connect(endpoint: Endpoint) -> Replica:
            engine = RemoteEngine(endpoint)
            facts = await asyncio.wait_for(engine.call("introduce"), self._timeout)
            return Replica(engine, facts, self._timeout, history)

        endpoint = self._processes[index].wait_until_ready()
        try:
            replica = self._wait(connect(endpoint))
        except (UnavailableError, SamplerError, TimeoutError) as error:
            raise StartupError(f"replica {index} at {endpoint.address}: {error!r}") from None
        pid, host = replica.facts.pid, replica.facts.host
        log.info("Replica %d is process %d on %s, at %s", index, pid, host, endpoint.address)
        return replica

    def _join(self, index: int, replica: Replica) -> None:
        """Brings a new replica into the fleet's state, between two transitions."""
        self._wait(replica.restore_placement())
        replica.current = self.weights.pristine and self._loaded_the_same(index, replica)
        try:
            self.adapters.restore(replica)
            if self._dispatcher.frozen:
                call_each([replica], "suspend")
            if self.weights.asleep:
                call_each([replica], "weights.sleep", not replica.current)
        except (MemoryError, SamplerError) as error:
            drop(replica, str(error))
        self.replicas[index] = replica
        self._list_gpus()

    def _list_gpus(self) -> None:
        infos = [replica.info.weights for replica in self.replicas]
        gpus = [gpu for info in infos for gpu in info.gpus]
        self.info = replace(self.info, weights=replace(infos[0], gpus=gpus))

    def _loaded_the_same(self, index: int, replica: Replica) -> bool:
        """A checkpoint may be overwritten while it is served, or differ from node to node."""
        if replica.facts.checksum == self._checksum:
            return True
        log.warning("Replica %d loaded other weights, and must copy the fleet's", index)
        self.weights.pristine = False
        return False


def _describe(replica: Replica) -> dict[str, object]:
    return {
        "state": "ready" if replica.ready else "stale" if replica.alive else "restarting",
        "speed": replica.speed,
        "rollouts": replica.rollouts,
        "generated_tokens": replica.history.totals["generated_tokens"],
        "moved_rollouts": replica.history.moved_rollouts,
        "restarts": replica.history.restarts,
    }
