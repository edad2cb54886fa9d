"""What becomes of jobs while weights are updated, asleep or missing, for any `EngineClient`.

Transitions run one at a time on the engine's control thread. Each pauses generation if it must,
changes the weights, and then lets jobs go on or refuses them, whichever fits the new state.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

from sampler.api import Completion, EngineClient, Job
from sampler.errors import InvalidRequestError, NotServingError
from sampler.weight_sync.update import Begin, Mode, Update

log = logging.getLogger(__name__)


class Ownership(NamedTuple):
    """Whose weights are served. A new object is made whenever that changes."""

    owner: str
    synced: bool


class Lifecycle:
    """Call `update`, `sleep` and `wake` on the control thread, and the rest from any."""

    def __init__(self, engine: EngineClient) -> None:
        self.engine = engine
        self.last_sync_seconds = self.last_pause_seconds = 0.0
        self.weights_id = b""
        """Names the last commit."""
        self.ownership = Ownership("", synced=False)
        self._updating = self._falling_asleep = False
        self._paused_at: float | None = None
        self._lock = threading.Lock()
        self._started: dict[Job, Counter[str]] = {}
        """With the number of each adapter's samples that have not been delivered."""
        self._held: dict[Job, Counter[str]] = {}
        """While running jobs are left to finish, the newer ones wait here."""
        self._holds: set[str | None] = set()
        """The adapters whose new jobs must wait. None stands for all jobs."""

    @property
    def state(self) -> Literal["serving", "updating", "asleep", "needs_weights"]:
        weights = self.engine.weights
        if self._updating:
            return "updating"
        return "asleep" if weights.asleep else "needs_weights" if weights.missing else "serving"

    @property
    def refusal(self) -> str | None:
        """Why jobs are refused, if they are."""
        if self._falling_asleep or self.engine.weights.asleep:
            return "the sampler is asleep; call wake()"
        return self.engine.weights.missing

    def submit(self, job: Job) -> None:
        samples = Counter[str]()
        for request in job.requests:
            if request.adapter:
                samples[request.adapter] += len(request.samples)
        with self._lock:
            if reason := self.refusal:
                raise NotServingError(reason)
            self._start_or_hold(job, samples)

    def note_delivered(self, job: Job, completions: list[Completion]) -> None:
        """So that an adapter's update need not wait for the rest of a job."""
        with self._lock:
            if samples := self._started.get(job):
                names = (job.requests[each.request_index].adapter for each in completions)
                samples.subtract(filter(None, names))

    def release(self, job: Job) -> None:
        """Call once a job has been delivered whole, or is no longer wanted."""
        with self._lock:
            self._held.pop(job, None)
            self._started.pop(job, None)
        self.engine.cancel(job)

    def abort_job(self, job: Job) -> None:
        with self._lock:
            if job not in self._held:
                self.engine.abort_job(job)
                return
            del self._held[job]
        self.abort_unstarted(job)

    def abort(self) -> int:
        with self._lock:
            held, self._held = self._held, {}
        return sum(map(self.abort_unstarted, held)) + self.engine.abort()

    def abort_unstarted(self, job: Job) -> int:
        """Ends a job that the engine has not seen. Returns how many samples it has."""
        completions = [
            self.engine.info.empty_completion(request, index, sample)
            for index, request in enumerate(job.requests)
            for sample in request.samples
        ]
        job.on_completions(job, completions)
        return len(completions)

    @contextmanager
    def update(self, begin: Begin, check_cancelled: Callable[[], None]) -> Iterator[Update]:
        """The block must commit the update or raise. Generation goes on when it ends."""
        started, weights, self._updating = time.monotonic(), self.engine.weights, True
        pause = partial(self._pause, begin.mode, check_cancelled)
        try:
            yield (update := Update(weights, begin, self.weights_id, pause))
            self.weights_id, self.last_sync_seconds = os.urandom(16), time.monotonic() - started
            if self.ownership != (ownership := Ownership(begin.owner, synced=True)):
                self.ownership = ownership
            log.info("Weight version %d committed, staged: %s", weights.version, update.staging)
        finally:
            weights.end()
            self._updating = False
            self._resume_or_refuse()

    def sleep(self, mode: Mode, deep: bool, check_cancelled: Callable[[], None]) -> None:
        if mode == "in_flight":
            raise InvalidRequestError(
                "rollouts cannot go on during sleep; use mode 'wait' or 'abort'"
            )
        self._falling_asleep = True
        try:
            self._pause(mode, check_cancelled)
            self.engine.weights.sleep(deep)
        finally:
            self._falling_asleep = False
            self._resume_or_refuse()

    def wake(self) -> None:
        self.engine.weights.wake()
        self._resume_or_refuse()

    @contextmanager
    def without_samples(
        self, adapter: str, mode: Mode, check_cancelled: Callable[[], None]
    ) -> Iterator[None]:
        """Ends the adapter's samples as `mode` says, and holds its new jobs during the block."""

        def running() -> bool:
            with self._lock:
                return any(samples[adapter] for samples in self._started.values())

        try:
            if mode != "in_flight":
                self._hold(adapter)
                if mode == "abort":
                    self.engine.abort(adapter)
                self._wait_while(running, check_cancelled)
            yield
        finally:
            self._end_hold(adapter)

    def _start_or_hold(self, job: Job, samples: Counter[str]) -> None:
        if self._holds.isdisjoint([None, *samples]):
            self.engine.submit(job)
            self._started[job] = samples
        else:
            self._held[job] = samples

    def _hold(self, adapter: str | None) -> None:
        with self._lock:
            self._holds.add(adapter)

    def _end_hold(self, adapter: str | None) -> None:
        with self._lock:
            self._holds.discard(adapter)
            held, self._held = self._held, {}
            for job, samples in held.items():
                self._start_or_hold(job, samples)

    def _wait_while(self, running: Callable[[], bool], check_cancelled: Callable[[], None]) -> None:
        while running():
            check_cancelled()
            self.engine.check_alive()
            time.sleep(0.002)

    def _pause(self, mode: Mode, check_cancelled: Callable[[], None]) -> None:
        if self._paused_at is not None:
            return
        if mode != "in_flight":
            self._hold(None)
            if mode == "abort":
                self.abort()
            self._wait_while(lambda: bool(self._started), check_cancelled)
        self._paused_at = time.monotonic()
        self.engine.suspend()

    def _resume_or_refuse(self) -> None:
        self.last_pause_seconds = 0.0
        if self.refusal:
            self.abort()  # Whatever is held or preempted would wait without end.
            return
        if self._paused_at is not None:
            self.engine.resume()
            self.last_pause_seconds, self._paused_at = time.monotonic() - self._paused_at, None
        self._end_hold(None)
