"""The `AdapterStore` of a fleet. It keeps each adapter's update, for replicas that start later."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from sampler.api import Chunk, TensorInfo
from sampler.errors import UnavailableError
from sampler.fleet.replica import Replica
from sampler.fleet.weights import ask_each, call_each, drop


@dataclass
class _Update:
    config_json: str
    tensors: Sequence[TensorInfo]
    replicas: list[Replica]
    """Those that it has been sent to, while it is open."""
    chunks: list[Chunk] = field(default_factory=list)


class FleetAdapters:
    """A replica that is lost drops out of an update. One that refuses anything fails it for all."""

    def __init__(
        self, replicas: list[Replica], no_moves: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Within `no_moves()`, no rollout is sent to a replica."""
        self._replicas, self._no_moves = replicas, no_moves
        self._open: dict[str, _Update] = {}
        self._committed: dict[str, tuple[_Update, int]] = {}

    def begin(self, name: str, config_json: str, tensors: Sequence[TensorInfo]) -> None:
        self._open[name] = _Update(config_json, tensors, self._replicas[:])
        self._each(name, "begin", config_json, tensors)

    def write(self, name: str, chunk: Chunk) -> None:
        self._each(name, "write", chunk)
        self._open[name].chunks.append(chunk)

    def verify(self, name: str) -> None:
        self._each(name, "verify")

    def commit(self, name: str, version: int) -> float:
        """All have verified the update, so one that fails while others commit is broken."""
        update, started = self._open[name], time.monotonic()
        joined = [replica for replica in self._replicas if replica not in update.replicas]
        update.replicas += joined
        _stage(joined, name, update)
        # Otherwise a rollout could move from a replica that has committed to one that has not.
        with self._no_moves():
            answers = ask_each(update.replicas, "adapters.commit", name, version)
            errors = {r: each for r, each in answers.items() if isinstance(each, BaseException)}
            if len(errors) == len(answers):
                raise next(iter(errors.values()), UnavailableError("every replica is restarting"))
            for replica, error in errors.items():
                drop(replica, f"it could not commit the adapter {name!r}: {error}")
        self._committed[name] = update, version
        return time.monotonic() - started

    def end(self, name: str) -> None:
        if update := self._open.pop(name, None):
            replicas, update.replicas = update.replicas, []
            call_each(replicas, "adapters.end", name)

    def drop(self, name: str) -> None:
        del self._committed[name]
        call_each(self._replicas, "adapters.drop", name)

    def restore(self, replica: Replica) -> None:
        """Gives every adapter to a replica that is about to join, on the control thread."""
        for name, (update, version) in self._committed.items():
            _stage([replica], name, update)
            call_each([replica], "adapters.commit", name, version)
            call_each([replica], "adapters.end", name)

    def _each(self, name: str, method: str, *args: Any) -> None:
        if not call_each(self._open[name].replicas, f"adapters.{method}", name, *args):
            raise UnavailableError("every replica is restarting")


def _stage(replicas: Iterable[Replica], name: str, update: _Update) -> None:
    call_each(replicas, "adapters.begin", name, update.config_json, update.tensors)
    for chunk in update.chunks:
        call_each(replicas, "adapters.write", name, chunk)
