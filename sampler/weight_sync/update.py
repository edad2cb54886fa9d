"""A weight update as one transaction, against any `WeightStore`. No torch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from sampler.api import Bucket, Chunk, NcclBucket, NcclGroup, Staging, TensorInfo, WeightStore
from sampler.errors import InvalidRequestError

Mode = Literal["wait", "in_flight", "abort"]


@dataclass(frozen=True, kw_only=True)
class Begin:
    """As in weights.proto."""

    tensors: Sequence[TensorInfo]
    mode: Mode
    staging: Staging | None
    lease: float
    base_id: bytes
    bucket: Bucket | None
    owner: str


class Update:
    """Whoever makes one must call the store's `end`, also if making it fails."""

    def __init__(
        self, store: WeightStore, begin: Begin, weights_id: bytes, pause: Callable[[], None]
    ) -> None:
        """`weights_id` names the last commit. `pause` stops generation, and may be repeated."""
        self._store, self._pause, self._bucket = store, pause, begin.bucket
        readable = store.begin(begin.bucket, begin.lease)
        self.has_base = readable and bool(weights_id) and begin.base_id == weights_id
        if begin.tensors:  # Checked before generation is disturbed.
            store.declare(begin.tensors, complete=True)
        self.staging = _stage(store, begin)
        if self.staging in ("kv_pool", "in_place"):
            pause()

    def connect(
        self, reply: Callable[[bytes, int], None], check_cancelled: Callable[[], None]
    ) -> None:
        """Gives `reply` the id and size of the communicator, if any, and waits for the trainer."""
        if not isinstance(self._bucket, NcclBucket):
            return reply(b"", 0)
        count, held = self._store.nccl_members()
        group = NcclGroup(self._bucket.unique_id, count + 1)
        if not held or (held.id, held.size) != (group.id, group.size):
            group = NcclGroup(self._store.new_nccl_id() if count else b"", count + 1)
        reply(group.id, group.size)
        self._store.connect(group, check_cancelled)

    def write(self, chunk: Chunk) -> None:
        if chunk.sparse and not self.has_base:
            raise InvalidRequestError("a sparse chunk needs a base that the sampler holds")
        self._store.write(chunk)

    def commit(self, version: int | None) -> None:
        self._store.verify()
        self._pause()
        self._store.commit(self._store.version + 1 if version is None else version)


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
