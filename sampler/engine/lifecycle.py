"""What becomes of jobs while weights are updated, asleep or missing, for any `EngineClient`.

Transitions run one at a time on the engine's control thread. Each pauses generation if it must,
changes the weights, and then lets jobs go on or refuses them, whichever fits the new state.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

from sampler.api import EngineClient, Job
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
        self._started: set[Job] = set()
        self._held: dict[Job, None] | None = None
        """While running jobs are left to finish, the newer ones wait here."""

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
        with self._lock:
            if reason := self.refusal:
                raise NotServingError(reason)
            if self._held is None:
                self._start(job)
            else:
                self._held[job] = None

    def release(self, job: Job) -> None:
        """Call once a job has been delivered whole, or is no longer wanted."""
        with self._lock:
            (self._held or {}).pop(job, None)
            self._started.discard(job)
        self.engine.cancel(job)

    def abort_job(self, job: Job) -> None:
        with self._lock:
            if self._held is None or job not in self._held:
                self.engine.abort_job(job)
                return
            del self._held[job]
        self.abort_unstarted(job)

    def abort(self) -> int:
        with self._lock:
            held = list(self._held or ())
            self._held = None if self._held is None else {}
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

    def _start(self, job: Job) -> None:
        self.engine.submit(job)
        self._started.add(job)

    def _pause(self, mode: Mode, check_cancelled: Callable[[], None]) -> None:
        if self._paused_at is not None:
            return
        if mode != "in_flight":
            with self._lock:
                self._held = {}
            if mode == "abort":
                self.abort()
            while self._started:
                check_cancelled()
                self.engine.check_alive()
                time.sleep(0.002)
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
        with self._lock:
            held, self._held = self._held, None
            for job in held or ():
                self._start(job)
