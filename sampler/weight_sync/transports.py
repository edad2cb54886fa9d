"""Finds a chunk's bytes: in its message, in the trainer's GPU memory, or in an NCCL broadcast."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import grpc
import torch
from torch import Tensor

from sampler.api import Bucket, Chunk, Gpu, IpcBucket, NcclBucket, NcclGroup
from sampler.distributed import RankGroup
from sampler.errors import AbortedError, InvalidRequestError, UnavailableError
from sampler_protos.errors import SamplerError
from sampler_protos.transfer import chunks, ipc, nccl

Source = Literal["grpc", "ipc", "nccl", "relay"]
"""Where a rank gets the bytes. A relay is a broadcast from rank 0, in the engine's own group."""


def choose_sources(bucket: Bucket | None, gpus: Sequence[Gpu]) -> list[Source]:
    """For each rank. Either all take the bytes from the trainer, or only rank 0 does."""
    relays: list[Source] = ["relay"] * (len(gpus) - 1)
    if bucket is None:
        return ["grpc", *relays]
    if not gpus[0].uuid:
        name = "ipc" if isinstance(bucket, IpcBucket) else "nccl"
        raise InvalidRequestError(f"transport {name!r} needs a sampler on a GPU; use 'grpc'")
    if isinstance(bucket, IpcBucket):
        shared = all(gpu.uuid == gpus[0].uuid for gpu in gpus)
        return ["ipc" for _ in gpus] if shared else ["ipc", *relays]
    if (trainer := bucket.trainer) is None:
        return ["nccl", *relays]
    beside = trainer.uuid, trainer.nccl_host
    return ["ipc" if (gpu.uuid, gpu.nccl_host) == beside else "nccl" for gpu in gpus]


@contextmanager
def _shared_errors() -> Iterator[None]:
    """Turns a transport's failure into one that all ranks can raise together."""
    try:
        yield
    except SamplerError as error:
        kind = (
            InvalidRequestError if error.code == grpc.StatusCode.INVALID_ARGUMENT else AbortedError
        )
        raise kind(error.message) from None


class Receiver:
    """One rank's end. All ranks call each method, except `connect` and `fetch` behind a relay."""

    def __init__(self, group: RankGroup, weight_bytes: int) -> None:
        self._group, self._device, self._weight_bytes = group, group.device, weight_bytes
        self.sources: Sequence[Source] = ()
        self.check_cancelled: Callable[[], None] = lambda: None
        """Raises if a wait for NCCL should be given up. Set on rank 0, it ends every rank's."""
        self._communicator: nccl.Communicator | None = None  # Kept, since connecting is slow.
        self._memory = torch.empty(0)
        self._imported = ExitStack()

    def gpus(self) -> list[Gpu]:
        return self._group.gather(Gpu(ipc.gpu_uuid(self._device), nccl.host_id(), self._group.rank))

    @_shared_errors()
    def open(self, bucket: Bucket, sources: Sequence[Source], lease: float) -> None:
        self.sources, self._lease = sources, lease
        if isinstance(bucket, NcclBucket) and bucket.size > 2 * self._weight_bytes:
            raise InvalidRequestError("the NCCL bucket is larger than any update")
        match sources[self._group.rank], bucket:
            case "ipc", _:
                memory = ipc.import_bucket(bucket.handle, self._device)
                self._memory = self._imported.enter_context(memory)
            case "nccl", NcclBucket(size):
                self._memory = torch.empty(size, dtype=torch.uint8, device=self._device)

    def connect(self, joined: NcclGroup) -> None:
        def join(check: Callable[[], None]) -> None:
            rank = joined.first_rank + self.sources[: self._group.rank].count("nccl")
            self._communicator = nccl.Communicator(rank, joined.size, self._device, joined.id)
            self._communicator.connect(self._lease, check)

        self._wait_together(join)

    def fetch(self, chunk: Chunk) -> Tensor:
        def receive(check: Callable[[], None]) -> None:
            assert self._communicator
            self._communicator.broadcast(content, self._lease, check)

        if not self.sources:
            return chunks.as_tensor(chunk.data)
        start = 0 if "nccl" in self.sources else chunk.bucket_offset
        content = self._memory[start : start + chunk.size]
        fits = start % chunks.ALIGNMENT == 0 and len(content) == chunk.size
        if not all(self._gather(fits)):
            raise InvalidRequestError("a chunk must be aligned and lie within the bucket")
        if "nccl" in self.sources:
            self._wait_together(receive)
        return content

    @_shared_errors()
    def close(self) -> None:
        self.sources, self._memory = (), torch.empty(0)
        self._imported.close()

    def disconnect(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = None

    def _wait_together(self, transfer: Callable[[Callable[[], None]], None]) -> None:
        """Runs `transfer` on the ranks that use NCCL. If it fails on one, all give up at once.

        NCCL may not notice that a peer has gone. So while any rank waits for it, all compare notes.
        """
        failures: list[str] = []

        def compare(waiting: bool) -> bool:
            """Returns whether any rank is still waiting."""
            notes = self._gather([waiting, failures[:1]])
            failures[:] = [cause for _, causes in notes for cause in causes]
            self._group.on_progress()  # The lease bounds this wait, in place of the watchdog.
            return any(busy for busy, _ in notes)

        def note_cancellation() -> None:
            try:
                self.check_cancelled()
            except (AbortedError, UnavailableError) as error:
                failures.append(str(error))

        def check() -> None:
            note_cancellation()
            compare(waiting=True)
            if failures:
                raise AbortedError(failures[0])

        try:
            with suppress(AbortedError):  # It is among the failures already.
                if self.sources[self._group.rank] == "nccl":
                    transfer(check)
        except SamplerError as error:
            failures.append(error.message)
        except torch.OutOfMemoryError as error:
            failures.append(str(error))
        except BaseException:
            self.disconnect()
            raise
        while compare(waiting=False):
            note_cancellation()
        if failures:
            self.disconnect()  # Ends the kernel that waits, which would block its stream for good.
            raise AbortedError(failures[0])

    def _gather(self, value: object) -> list[Any]:
        """From the ranks that fetch the bytes themselves."""
        return [value] if "relay" in self.sources else self._group.gather(value)
