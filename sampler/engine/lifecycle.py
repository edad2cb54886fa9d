"""What becomes of jobs while weights are updated, asleep or missing, for any `EngineClient`.

Transitions run one at a time on the engine's control thread. Each pauses generation if it must,
changes the weights, and then lets jobs go on or refuses them, whichever fits the new state.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from sampler.api import EngineClient, Job
from sampler.errors import InvalidRequestError, NotServingError
from sampler.weight_sync.update import Begin, Mode, Sender, run_update

log = logging.getLogger(__name__)


class Committed(NamedTuple):
    version: int
    weights_id: bytes
    paused_seconds: float


class Lifecycle:
    """Call `update`, `sleep` and `wake` on the control thread, and the rest from any."""

    def __init__(self, engine: EngineClient) -> None:
        self.engine = engine
        self.last_sync_seconds = 0.0
        self._weights_id = b""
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

    def submit(self, job: Job) -> None:
        with self._lock:
            if reason := self._refusal():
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

    def abort(self) -> int:
        with self._lock:
            held = list(self._held or ())
            self._held = None if self._held is None else {}
        count = 0
        for job in held:
            completions = [
                self.engine.info.empty_completion(request, index, sample)
                for index, request in enumerate(job.requests)
                for sample in request.samples
            ]
            job.on_completions(job, completions)
            count += len(completions)
        return count + self.engine.abort()

    def update(
        self, begin: Begin, sender: Sender, check_cancelled: Callable[[], None]
    ) -> Committed:
        started, weights, self._updating = time.monotonic(), self.engine.weights, True
        try:
            staging = run_update(
                weights,
                begin,
                sender,
                same_base=bool(begin.base_id) and begin.base_id == self._weights_id,
                pause=lambda: self._pause(begin.mode, check_cancelled),
                check_cancelled=check_cancelled,
            )
            self._weights_id, self.last_sync_seconds = os.urandom(16), time.monotonic() - started
            log.info("Weight version %d committed, staged: %s", weights.version, staging)
        finally:
            self._updating = False
            paused_seconds = self._resume_or_refuse()
        return Committed(weights.version, self._weights_id, paused_seconds)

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

    def _refusal(self) -> str | None:
        if self._falling_asleep or self.engine.weights.asleep:
            return "the sampler is asleep; call wake()"
        return self.engine.weights.missing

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

    def _resume_or_refuse(self) -> float:
        """Returns for how many seconds generation had been paused, if it goes on now."""
        if self._refusal():
            self.abort()  # Whatever is held or preempted would wait without end.
            return 0.0
        paused_at, self._paused_at = self._paused_at, None
        if paused_at is not None:
            self.engine.resume()
        with self._lock:
            held, self._held = self._held, None
            for job in held or ():
                self._start(job)
        return 0.0 if paused_at is None else time.monotonic() - paused_at
