"""Notices a dead or hung rank. A collective would wait for it without end."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from sampler.distributed import NO_TIMEOUT
from sampler.errors import RankError
from sampler.executor.launch import RankInfo

_TICK = 0.25
_GRACE_SECONDS = 15
"""For a failed server to answer its calls and exit by itself."""

log = logging.getLogger(__name__)


class Watchdog:
    """Rank 0 watches all the others, and they watch rank 0.

    Time is counted in ticks, so that a process that was itself suspended blames nobody.
    """

    def __init__(self, rank: RankInfo) -> None:
        self.failure: RankError | None = None
        self._rank, self._info = rank.rank, rank
        self.timeout = float("inf")  # Loading may take any time.
        self._on_failure: Callable[[RankError], object] | None = None
        self._silences: dict[int, float] = {}
        self._task: tuple[str, float] | None = None
        self._waited = 0.0
        self._heartbeats: list[threading.Thread] = []
        self._leaving, self._failed, self._closed = (threading.Event() for _ in range(3))
        self._lock = threading.Lock()
        if rank.size > 1:
            _spawn(self._run)

    def start_heartbeats(self) -> None:
        """They have a gloo group of their own, so that no collective can hold them up."""
        peers = [0] if self._rank else range(1, self._info.size)
        group = dist.new_group(timeout=NO_TIMEOUT) if peers else None
        self._silences = dict.fromkeys(peers, 0.0)
        self._heartbeats = [_spawn(self._heartbeat, group, peer) for peer in peers]

    def arm(self, timeout: float, on_failure: Callable[[RankError], object] | None = None) -> None:
        """Without `on_failure`, a failure ends the process at once."""
        self._silences.update(dict.fromkeys(self._silences, 0.0))
        self.timeout, self._on_failure = timeout, on_failure

    @contextmanager
    def deadline(self, task: str, seconds: float, advice: str = "") -> Iterator[None]:
        """The block may go this long without a call to `note_progress`."""
        outer, self._waited = self._task, 0.0
        # The extra second lets a silence, which names its rank, be noticed first.
        self._task = f"{task} has made no progress for {seconds:g} s{advice}", seconds + 1
        try:
            yield
        finally:
            self._task, self._waited = outer, 0.0

    def note_progress(self) -> None:
        self._waited = 0.0

    def explain(self, error: Exception) -> Exception:
        """Fails for an error that leaves the ranks out of step, and returns the one to raise."""
        if self._info.size == 1:
            return error
        # Most such errors follow from a rank's death, which is the better cause to report.
        self._failed.wait(4 * _TICK)
        return self.fail(f"rank {self._rank} failed: {error!r}")

    def fail(self, cause: str) -> RankError:
        """Returns the first failure."""
        with self._lock:
            if self.failure is None:
                self.failure = RankError(cause)
                log.error("Rank %d stops: %s", self._rank, cause)
                self._info.kill_children()
                if self._on_failure is None:
                    os._exit(1)
                # Destructors would wait for the collectives that are stuck.
                atexit.register(os._exit, 1)
                self._on_failure(self.failure)
                self._failed.set()
            return self.failure

    def leave(self) -> None:
        """Ends the process group in order. No CUDA graph that holds a collective may be left."""
        self._leaving.set()
        for heartbeat in self._heartbeats:
            heartbeat.join()
        if self._heartbeats:
            dist.destroy_process_group()
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.wait(_TICK) and not self.failure:
            for rank, child in self._info.children.items():
                if status := child.poll():
                    self.fail(f"rank {rank} has died, with exit status {status}")
            for peer in self._silences:
                self._silences[peer] += _TICK
                if self._silences[peer] > self.timeout:
                    self.fail(f"rank {peer} has not answered for {self.timeout:g} s")
            self._waited += _TICK
            if (task := self._task) and self._waited > task[1]:
                self.fail(f"a rank hangs: {task[0]}")
        if self.failure:
            time.sleep(_GRACE_SECONDS)
            os._exit(1)

    def _heartbeat(self, group: dist.ProcessGroup, peer: int) -> None:
        """A send completes only once it is received, so one message shows that both ends live."""
        staying = torch.ones(1)
        try:
            while staying.item():
                if self._rank:
                    dist.send(staying.fill_(not self._leaving.wait(_TICK)), peer, group)
                else:
                    dist.recv(staying, peer, group)
                self._silences[peer] = 0.0
            self._silences[peer] = -float("inf")
        except RuntimeError:
            self.fail(f"rank {peer} has died, or its connection is lost")


def _spawn(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="watchdog", daemon=True)
    thread.start()
    return thread
