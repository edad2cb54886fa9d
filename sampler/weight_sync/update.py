"""The protocol of a weight update, from begin to commit, against any `WeightStore`. No torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol

from sampler.api import Chunk, IpcBucket, NcclBucket, Staging, TensorInfo, WeightStore
from sampler.errors import InvalidRequestError

Mode = Literal["wait", "in_flight", "abort"]


@dataclass(frozen=True, kw_only=True)
class Begin:
    """This and the next two are as in weights.proto."""

    tensors: Sequence[TensorInfo]
    mode: Mode
    staging: Staging | None
    lease: float
    base_id: bytes
    bucket: IpcBucket | NcclBucket | None


class Verify:
    pass


@dataclass(frozen=True)
class Commit:
    version: int | None


class Sender(Protocol):
    """The other end of an update. Each request but the commit gets one reply from here."""

    def receive(self) -> tuple[Sequence[TensorInfo], Chunk | Verify | Commit | None]:
        """The next request: the tensors that it declares, and its step if that is a valid one."""

    def begun(self, staging: Staging, has_base: bool, nccl_unique_id: bytes) -> None: ...

    def reply(self) -> None: ...


def run_update(
    store: WeightStore,
    begin: Begin,
    sender: Sender,
    *,
    same_base: bool,
    pause: Callable[[], None],
    check_cancelled: Callable[[], None],
) -> Staging:
    """Commits, or raises after a rollback. `pause` stops generation, and may be repeated."""
    try:
        has_base = store.begin(begin.bucket, begin.lease) and same_base
        if begin.tensors:  # Checked before generation is disturbed.
            store.declare(begin.tensors, True)
        staging = _stage(store, begin)
        if staging in ("kv_pool", "in_place"):
            pause()
        store.connect(lambda nccl_id: sender.begun(staging, has_base, nccl_id), check_cancelled)
        while True:
            tensors, step = sender.receive()
            if tensors:
                store.declare(tensors)
            match step:
                case Chunk(sparse=True) if not has_base:
                    raise InvalidRequestError("a sparse chunk needs a base that the sampler holds")
                case Chunk():
                    store.write(step)
                case Verify():
                    store.verify()
                case Commit(version):
                    store.verify()
                    pause()
                    store.commit(store.version + 1 if version is None else version)
                    return staging
                case _:
                    raise InvalidRequestError(
                        "after Begin, a request must be a Chunk, Verify or Commit"
                    )
            sender.reply()
    finally:
        store.end()


def _stage(store: WeightStore, begin: Begin) -> Staging:
    """Takes the staging that was asked for, or else the first that has room."""
    # gRPC is slow enough to be worth overlapping with generation, and the host keeps up with it.
    # Behind a GPU transport the host would be the bottleneck many times over.
    order: list[Staging] = ["kv_pool", "gpu"] if begin.bucket else ["host", "kv_pool", "gpu"]
    # Without weights there is no old version to protect.
    for staging in [] if begin.staging or store.missing else order:
        with suppress(MemoryError):
            store.stage(staging)
            return staging
    store.stage(begin.staging or "in_place")
    return begin.staging or "in_place"
