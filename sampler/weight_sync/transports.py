"""Finds a chunk's bytes: in its message, in the trainer's GPU memory, or in an NCCL broadcast."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from sampler.api import Chunk, IpcBucket, NcclBucket
from sampler.errors import InvalidRequestError
from sampler_protos.transfer import chunks, ipc, nccl


class Receiver:
    def __init__(self, device: torch.device, weight_bytes: int) -> None:
        self._device, self._weight_bytes = device, weight_bytes
        self._communicator: nccl.Communicator | None = None  # Kept, since connecting is slow.
        self._bucket: IpcBucket | NcclBucket | None = None
        self._memory = torch.empty(0)
        self._imported = ExitStack()

    def open(self, bucket: IpcBucket | NcclBucket | None, lease: float) -> None:
        if bucket and self._device.type != "cuda":
            name = "ipc" if isinstance(bucket, IpcBucket) else "nccl"
            raise InvalidRequestError(f"transport {name!r} needs a sampler on a GPU; use 'grpc'")
        match bucket:
            case IpcBucket(handle):
                self._memory = self._imported.enter_context(ipc.import_bucket(handle, self._device))
            case NcclBucket(size) if size > 2 * self._weight_bytes:
                raise InvalidRequestError("the NCCL bucket is larger than any update")
            case NcclBucket(size):
                self._memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._bucket, self._lease = bucket, lease

    def connect(self, reply: Callable[[bytes], None], check_cancelled: Callable[[], None]) -> None:
        self._check_cancelled = check_cancelled
        if not isinstance(self._bucket, NcclBucket):
            return reply(b"")
        held = self._communicator.unique_id if self._communicator else b""
        if held and held == self._bucket.unique_id:
            return reply(held)
        self.disconnect()
        self._communicator = nccl.Communicator(nccl.SAMPLER, self._device)
        reply(self._communicator.unique_id)
        self._communicator.connect(self._lease, check_cancelled)

    def fetch(self, chunk: Chunk) -> Tensor:
        if self._bucket is None:
            return chunks.as_tensor(chunk.data)
        start = chunk.bucket_offset if isinstance(self._bucket, IpcBucket) else 0
        if start % chunks.ALIGNMENT or start + chunk.size > len(self._memory):
            raise InvalidRequestError("a chunk must be aligned and lie within the bucket")
        content = self._memory[start : start + chunk.size]
        if isinstance(self._bucket, NcclBucket):
            assert self._communicator
            self._communicator.broadcast(content, self._lease, self._check_cancelled)
        return content

    def close(self, committed: bool) -> None:
        if isinstance(self._bucket, NcclBucket) and not committed:
            self.disconnect()  # The trainer may have started a broadcast that we never took.
        self._bucket, self._memory = None, torch.empty(0)
        self._imported.close()

    def disconnect(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = None
