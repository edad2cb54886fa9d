"""The one state machine that owns the device: serving, updating, asleep, or in need of weights.

Transitions run one at a time on the lifecycle's own thread, so they need no locks. Each changes
the facts (asleep or not, weights usable or not), and `_settle` makes the engine agree with them.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from sampler.engine import Engine
from sampler.errors import NotServingError
from sampler.runtime.updates.assembly import Assembly
from sampler.runtime.updates.memory import Stages, Staging, WeightStorage

T = TypeVar("T")
Mode = Literal["wait", "in_flight", "abort"]
State = Literal["serving", "updating", "asleep", "needs_weights"]

_ASLEEP = "the sampler is asleep; call wake()"
_DISCARDED = "deep sleep discarded the weights; call sync_weights()"
_HALF_WRITTEN = "an update failed while writing the weights in place; call sync_weights() again"

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Update:
    assembly: Assembly
    mode: Mode
    staging: Staging = "in_place"
    committed: bool = False


class Lifecycle:
    """Call `update`, `commit`, `sleep` and `wake` only from a function given to `submit`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.device = engine.runner.device
        self.weight_bytes = sum(weight.nbytes for weight in engine.runner.weights.tensors())
        self.weights_id = b""
        """Names the last commit, for as long as its weights are intact."""
        self.last_sync_seconds: float | None = None
        self.last_pause_seconds = 0.0
        self._storage = WeightStorage(engine.runner.weights.tensors())
        self._stages = Stages(self.weight_bytes, self.device)
        self._asleep = self._updating = self._closed = False
        self._unusable: str | None = None  # Why the weights may not serve.
        self._paused_at: float | None = None
        self._cancelled = threading.Event()
        # Its own stream keeps a transfer that waits for the trainer from holding up generation.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "lifecycle")

    @property
    def state(self) -> State:
        if self._updating:
            return "updating"
        return "asleep" if self._asleep else "needs_weights" if self._unusable else "serving"

    def submit(self, transition: Callable[[], T], cancelled: threading.Event) -> Future[T]:
        """Runs `transition` after those before it. Setting `cancelled` ends its waits."""

        def run() -> T:
            self._cancelled = cancelled
            if self._stream:
                torch.cuda.set_device(self.device)
                torch.cuda.set_stream(self._stream)
            with torch.inference_mode():
                return transition()

        return self._thread.submit(run)

    def check_cancelled(self) -> None:
        if self._closed or self.engine.crashed.done():
            raise NotServingError("the sampler is shutting down")
        if self._cancelled.is_set():
            raise NotServingError("the caller has gone")

    def finish(self, command: Future[T]) -> T:
        """Waits for a command that the engine will get to, unless it has crashed."""
        either: list[Future[Any]] = [command, self.engine.crashed]
        wait(either, return_when=FIRST_COMPLETED)
        if not command.done():
            raise NotServingError(f"the engine has crashed: {self.engine.crashed.result()}")
        return command.result()

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown()

    @contextmanager
    def update(
        self, mode: Mode, stagings: Sequence[Staging], declare: Callable[[Assembly], None]
    ) -> Iterator[Update]:
        """A transaction, staged in the first of `stagings` with room. Only `commit` keeps it.

        `declare` runs before generation is disturbed, so that it can refuse the update.
        """
        started, self._updating = time.monotonic(), True
        assembly = self._new_assembly()
        update = Update(assembly=assembly, mode=mode)
        try:
            if self._asleep:
                self._storage.load()
            declare(assembly)
            self._stage(update, stagings)
            yield update
        finally:
            # Queued copies must land before the KV pool is used again.
            self._synchronize()
            assembly.stage = None
            if update.staging == "gpu":
                torch.cuda.empty_cache()
            if update.committed:
                self.last_sync_seconds = time.monotonic() - started
            elif assembly.changed_live_weights:
                self._lose_weights(_HALF_WRITTEN)
            self._updating = False
            self._settle()
            if self._asleep:
                self._put_weights_away()

    def commit(self, update: Update, version: int | None) -> None:
        """Generation goes on, under the new weights, when the transaction's block ends."""
        update.assembly.verify()
        self._pause(update.mode)
        update.assembly.apply()
        self._synchronize()
        self._storage.drop_backup()
        number = self.engine.weight_version + 1 if version is None else version
        self.finish(self.engine.call(lambda: setattr(self.engine, "weight_version", number)))
        self._unusable, self.weights_id, update.committed = None, os.urandom(16), True
        log.info("Weight version %d committed, staged: %s", number, update.staging)

    def sleep(self, mode: Mode, deep: bool) -> None:
        if not self._asleep:
            try:
                self.engine.refuse(_ASLEEP)
                self._pause(mode)
                self.finish(self.engine.call(self.engine.runner.release))
                self._asleep = True
            finally:
                self._settle()
        if deep:
            self._lose_weights(_DISCARDED)
        self._put_weights_away()

    def wake(self) -> None:
        if not self._asleep:
            return
        try:
            self._storage.load()
            self._synchronize()
            self.finish(self.engine.call(self.engine.runner.restore))
        except Exception:  # Most likely the trainer still has the memory; it can try again.
            self.finish(self.engine.call(self.engine.runner.release))
            self._put_weights_away()
            raise
        self._storage.drop_backup()
        self._asleep = False
        self._settle()

    def _new_assembly(self) -> Assembly:
        return Assembly(self.engine.runner.weight_map, self.weight_bytes)

    def _stage(self, update: Update, stagings: Sequence[Staging]) -> None:
        if self._unusable and "in_place" in stagings:  # There is no old version to protect.
            stagings = ["in_place"]
        kv_pool = self.engine.runner.kv_memory
        update.staging, update.assembly.stage = self._stages.take(stagings, kv_pool)
        if update.staging in ("kv_pool", "in_place"):
            self._pause(update.mode)

    def _pause(self, mode: Mode) -> None:
        if self._paused_at is not None:
            return
        self._paused_at = time.monotonic()
        if mode != "in_flight":
            finished = self.engine.hold()
            if mode == "abort":
                self.engine.abort()
            while not wait([finished], timeout=0.05).done:
                self.check_cancelled()
        self.finish(self.engine.suspend())
        self._paused_at = time.monotonic()

    def _settle(self) -> None:
        reason = _ASLEEP if self._asleep else self._unusable
        self.engine.refuse(reason)
        if reason:  # Whatever was parked or preempted would wait without end.
            self.finish(self.engine.abort())
        elif self._paused_at is not None:
            self.finish(self.engine.resume())
            self.last_pause_seconds, self._paused_at = time.monotonic() - self._paused_at, None

    def _lose_weights(self, reason: str) -> None:
        log.warning("Not serving: %s", reason)
        self._unusable, self.weights_id = reason, b""
        self._storage.drop_backup()

    def _put_weights_away(self) -> None:
        self._stages.release()
        if not self._unusable:
            if self.device.type == "cpu":
                return
            self._storage.back_up()
        self._storage.free()

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()
