"""The `WeightStore` of a fleet: each call goes to all replicas, and they commit together.

Over IPC and NCCL the calls are only headers, and the replicas take the bytes from the trainer.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sampler.api import Bucket, Chunk, IpcBucket, NcclBucket, NcclGroup, Staging, TensorInfo
from sampler.errors import AbortedError, UnavailableError
from sampler.fleet.replica import PATIENCE, POLL_SECONDS, Replica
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
    """A replica that is lost drops out of an update. One that refuses anything fails it for all,
    and so does one that is lost while an NCCL broadcast needs it.
    """

    def __init__(self, replicas: list[Replica]) -> None:
        self.version, self.asleep = 0, False
        self.pristine = True
        """The weights are the checkpoint's, so a replica that has just started has them."""
        self._replicas = replicas
        self._updating: list[Replica] = []
        self._members: dict[Replica, int] = {}
        """The replicas in this update's NCCL communicator, and how many ranks each has in it."""

    @property
    def missing(self) -> str | None:
        if self.pristine or any(replica.ready for replica in self._replicas):
            return None
        return (
            "no replica has the weights, after a deep sleep, a failed update in place or the "
            "loss of every replica; call sync_weights()"
        )

    @property
    def excerpts(self) -> dict[str, bytes]:
        ready = [replica for replica in self._replicas if replica.ready]
        return next(iter(call_each(ready, "weights.excerpts").values()), {})

    def begin(self, bucket: Bucket | None, lease: float) -> bool:
        if isinstance(bucket, NcclBucket) and not bucket.trainer:
            raise AbortedError("this client is too old to send a fleet its weights over 'nccl'")
        cards = {replica.info.weights.gpu_uuid for replica in self._replicas}
        if isinstance(bucket, IpcBucket) and len(cards) > 1:
            raise AbortedError("'ipc' cannot reach replicas that are on different GPUs")
        self._updating, self._lease = self._replicas[:], lease
        answers = self._each("begin", bucket, lease)
        return all(has_base and replica.current for replica, has_base in answers.items())

    def declare(self, tensors: Sequence[TensorInfo], complete: bool = False) -> None:
        self._each("declare", tensors, complete)

    def stage(self, staging: Staging) -> None:
        if staging == "host" and not self._hosts_have_room():
            raise MemoryError("staging 'host' has no room for every replica's weights")
        self._each("stage", staging)

    def nccl_members(self) -> tuple[int, NcclGroup | None]:
        answers = self._each("nccl_members")
        self._members = {replica: count for replica, (count, _) in answers.items() if count}
        held = {(group := answers[r][1]) and replace(group, first_rank=1) for r in self._members}
        return sum(self._members.values()), held.pop() if len(held) == 1 else None

    def new_nccl_id(self) -> bytes:
        first = next(iter(self._members))
        answers: dict[Replica, bytes] = call_each([first], "weights.new_nccl_id")
        self._check_members()
        return answers[first]

    def connect(self, group: NcclGroup, check_cancelled: Callable[[], None]) -> None:
        self._check_cancelled, places, rank = check_cancelled, {}, group.first_rank
        for replica in self._updating:
            places[replica] = replace(group, first_rank=rank)
            rank += self._members.get(replica, 0)
        self._broadcast("connect", places)

    def write(self, chunk: Chunk) -> None:
        if self._members:
            self._broadcast("write", dict.fromkeys(self._updating, chunk))
        else:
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
        replicas, self._updating, self._members = self._updating, [], {}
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

    def _broadcast(self, method: str, arguments: Mapping[Replica, object]) -> None:
        """Calls a method in which the replicas wait for each other and for the trainer."""
        calls = []
        for replica, argument in arguments.items():
            replica.paused = True  # With several ranks, the wait is on the step loop.
            patience = PATIENCE + self._lease / replica.timeout
            calls.append(start_call(replica, f"weights.{method}", argument, patience=patience))
        pending = set(calls)
        try:
            while pending:
                done, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
                self._check_members()
                self._check_cancelled()
                for call in done:
                    with suppress(UnavailableError):  # One that reads by IPC can drop out.
                        call.result()
        except BaseException:
            ask_each(arguments, "weights.interrupt")
            wait(calls)
            raise
        finally:
            for replica in arguments:
                replica.paused = False

    def _check_members(self) -> None:
        for replica in self._members:
            if not replica.alive:
                raise AbortedError(f"NCCL failed: a replica was lost: {replica.lost.result()}")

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
