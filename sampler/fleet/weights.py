"""The `WeightStore` of a fleet: each call goes to all replicas, and they commit together."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from sampler.api import Chunk, IpcBucket, NcclBucket, Staging, TensorInfo
from sampler.errors import AbortedError, UnavailableError
from sampler.fleet.replica import PATIENCE, Replica
from sampler.host_memory import hosts_have_room

log = logging.getLogger(__name__)


def start_call(
    replica: Replica, method: str, *args: object, patience: float = PATIENCE
) -> Future[Any]:
    """From outside the event loop."""
    call = replica.call(method, *args, patience=patience)
    return asyncio.run_coroutine_threadsafe(call, replica.lost.get_loop())


def ask_each(replicas: Iterable[Replica], method: str, *args: object) -> dict[Replica, Any]:
    """Calls all at once from outside the event loop, and returns their answers or their errors.

    Replicas that are lost are left out.
    """
    calls = {replica: start_call(replica, method, *args) for replica in replicas if replica.alive}
    answers = {replica: call.exception() or call.result() for replica, call in calls.items()}
    return {r: answer for r, answer in answers.items() if not isinstance(answer, UnavailableError)}


def call_each(replicas: Iterable[Replica], method: str, *args: object) -> dict[Replica, Any]:
    """As `ask_each`, but raises the first error once all have answered."""
    answers = ask_each(replicas, method, *args)
    for answer in answers.values():
        if isinstance(answer, BaseException):
            raise answer
    return answers


def drop(replica: Replica, cause: str) -> None:
    """Has a replica restarted, from outside the event loop."""
    replica.current = False
    replica.lost.get_loop().call_soon_threadsafe(replica.lose, cause)


class FleetWeights:
    """A replica that is lost drops out of an update. One that refuses anything fails it for all."""

    def __init__(self, replicas: list[Replica]) -> None:
        self.version, self.asleep = 0, False
        self.pristine = True
        """The weights are the checkpoint's, so a replica that has just started has them."""
        self._replicas = replicas
        self._updating: list[Replica] = []

    @property
    def missing(self) -> str | None:
        if self.pristine or any(replica.ready for replica in self._replicas):
            return None
        return (
            "no replica has the weights, after a deep sleep, a failed update in place or the "
            "loss of every replica; call sync_weights()"
        )

    def begin(self, bucket: IpcBucket | NcclBucket | None, lease: float) -> bool:
        if bucket:
            raise AbortedError("a fleet takes weights only over 'grpc'")
        self._updating = self._replicas[:]
        return all(has_base and r.current for r, has_base in self._each("begin", None, 0).items())

    def declare(self, tensors: Sequence[TensorInfo], complete: bool = False) -> None:
        self._each("declare", tensors, complete)

    def stage(self, staging: Staging) -> None:
        if staging == "host" and not self._hosts_have_room():
            raise MemoryError("staging 'host' has no room for every replica's weights")
        self._each("stage", staging)

    def connect(self, reply: Callable[[bytes], None], check_cancelled: Callable[[], None]) -> None:
        reply(b"")

    def write(self, chunk: Chunk) -> None:
        self._each("write", chunk)

    def verify(self) -> None:
        self._each("verify")

    def commit(self, version: int) -> None:
        """All have verified the update, so one that fails now is broken."""
        answers = ask_each(self._updating, "weights.commit", version)
        if None not in answers.values():
            raise next(iter(answers.values()), UnavailableError("every replica is restarting"))
        for replica, error in answers.items():
            if error:
                drop(replica, f"it could not commit: {error}")
            else:
                replica.current = True
        self.version, self.pristine = version, False

    def end(self) -> None:
        replicas, self._updating = self._updating, []
        try:
            call_each(replicas, "weights.end")
        finally:
            self._note_missing(replicas)

    def export(self, offset: int) -> tuple[list[TensorInfo], Chunk] | None:
        source = [replica for replica in self._replicas if replica.ready][:1]
        for piece in call_each(source, "weights.export", offset).values():
            return tuple(piece) if piece else None
        raise UnavailableError("the replica that had the weights is lost")

    def sleep(self, deep: bool) -> None:
        if self._replicas[0].info.weights.gpu_uuid and not deep and not self._hosts_have_room():
            raise MemoryError(
                "the host has no room for every replica's weights; sleep(deep=True) discards them"
            )
        self.asleep = True
        try:
            call_each(self._replicas, "weights.sleep", deep)
        finally:
            self.pristine &= not deep
            self._note_missing(self._replicas)

    def wake(self) -> None:
        try:
            call_each(self._replicas, "weights.wake")
        except Exception:  # All or none, so that the trainer knows who has the memory.
            call_each(self._replicas, "weights.sleep", False)
            raise
        self.asleep = False

    def stale_replicas(self) -> list[Replica]:
        """Those that could copy the weights from another now."""
        possible = not self.asleep and any(replica.ready for replica in self._replicas)
        return [r for r in self._replicas if possible and r.alive and not r.current]

    def catch_up(self) -> None:
        """Updates the stale replicas from the export of one that has the weights."""
        stale, started, offset = self.stale_replicas(), time.monotonic(), 0
        self._updating = stale
        try:
            self._each("begin", None, 0)
            self.stage("in_place")
            while piece := self.export(offset):
                self.declare(piece[0])
                self.write(piece[1])
                offset += piece[1].size
            self.verify()
            self.commit(self.version)
        except UnavailableError:  # It is tried again if there are replicas left on both sides.
            pass
        except Exception as error:
            for replica in stale:
                drop(replica, f"it could not take the weights: {error}")
        finally:
            self.end()
        for index, replica in enumerate(self._replicas):
            if replica in stale and replica.ready:
                seconds = time.monotonic() - started
                log.info("Replica %d took version %d in %.1f s", index, self.version, seconds)

    def _each(self, method: str, *args: object) -> dict[Replica, Any]:
        if answers := call_each(self._updating, f"weights.{method}", *args):
            return answers
        raise UnavailableError("every replica is restarting")

    def _note_missing(self, replicas: list[Replica]) -> None:
        for replica, missing in call_each(replicas, "weights.missing").items():
            if missing:
                replica.current = self.pristine = False

    def _hosts_have_room(self) -> bool:
        """For a copy of the weights per replica. Each would find room for its own alone."""
        facts = [replica.facts for replica in self._replicas]
        return hosts_have_room(
            [(each.host, each.info.weights.weight_bytes, each.free_host_bytes) for each in facts]
        )
