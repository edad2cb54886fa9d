"""The three ways for a chunk's bytes to reach the sampler. Its header always goes over gRPC."""

import io
import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sampler_protos.channels import MAX_MESSAGE_BYTES
from sampler_protos.errors import SamplerError, invalid
from sampler_protos.transfer import chunks, ipc, nccl
from sampler_protos.transfer.threads import cpu_threads
from sampler_protos.v1 import weights_pb2 as pb
from trainer_bridge.sync.call import UpdateCall
from trainer_bridge.sync.options import Settings
from trainer_bridge.sync.packing import PackedChunk

# Two processes take turns on a GPU, which costs about a millisecond for each IPC chunk.
_BUCKET_BYTES = {"grpc": 4 * 2**20, "nccl": 256 * 2**20, "ipc": 2 * 2**30}
_GRPC_CHUNKS_IN_FLIGHT = 6
_IPC_SLOTS = 3
# In CUDA's and NCCL's words, which are all that the sampler's errors carry. NCCL reports a failed
# allocation as an "unhandled cuda error".
_PASSING_CAUSES = re.compile(
    "out.of.memory|unhandled cuda error|remote process exited|a replica was lost"
    "|CUDA_ERROR_(NOT_READY|SYSTEM_NOT_READY|TIMEOUT|DEVICE_UNAVAILABLE)",
    re.IGNORECASE,
)


@dataclass
class State:
    """What a sender keeps from one sync to the next."""

    communicator: nccl.Communicator | None = None
    base_id: bytes = b""
    base: dict[tuple[tuple[str, int, int], ...], Tensor] = field(default_factory=dict)
    """In delta mode, each chunk of the last sync, on the host, by layout."""

    def close_communicator(self) -> None:
        if self.communicator:
            self.communicator.close()
        self.communicator = None


class Transport:
    """Created before the Update call. `stack` frees its resources after the call."""

    def __init__(
        self,
        size: int,
        device: torch.device,
        sampler: pb.DescribeResponse,
        settings: Settings,
        state: State,
        stack: ExitStack,
    ) -> None:
        self.device, self.sampler, self.settings, self.state = device, sampler, settings, state
        self.begin = pb.Begin()
        self.bypassed_bytes = 0
        """Sent, but not over gRPC."""
        self.allocate(size, stack)

    def allocate(self, size: int, stack: ExitStack) -> None:
        self.bucket = torch.empty(size, dtype=torch.uint8, device=self.device)

    def connect(self, call: UpdateCall, begun: pb.Begun) -> None:
        """The last step that may fail without having consumed the source."""

    def next_slot(self, call: UpdateCall) -> Tensor:
        """Memory for the next chunk, once the sampler no longer needs what is in it."""
        return self.bucket

    def send(self, call: UpdateCall, request: pb.UpdateRequest, chunk: PackedChunk) -> None:
        raise NotImplementedError

    def flush(self, call: UpdateCall) -> None:
        """Sends what `send` has held back."""


class Grpc(Transport):
    def allocate(self, size: int, stack: ExitStack) -> None:
        super().allocate(size, stack)
        self._buffers = itertools.cycle([io.BytesIO() for _ in range(_GRPC_CHUNKS_IN_FLIGHT + 1)])
        self._held: bytes | None = None

    def connect(self, call: UpdateCall, begun: pb.Begun) -> None:
        # Move each chunk from the old base to the new as it is sent, to hold only one copy.
        self._old_base = self.state.base if begun.has_base else {}
        self.state.base_id, self.state.base = b"", {}

    @cpu_threads(1)
    def send(self, call: UpdateCall, request: pb.UpdateRequest, chunk: PackedChunk) -> None:
        data = chunk.data
        if self.settings.delta:
            base = self._old_base.pop(tuple(chunk.layout), None)
            changes = None if base is None else chunks.find_changes(data, base.to(data.device))
            data = data.to("cpu", copy=True) if base is None else base.copy_(data)
            self.state.base[tuple(chunk.layout)] = data
            if changes is not None:
                request.chunk.sparse, data = True, changes
        # gRPC holds the GIL while it copies a message, and serializing does not need it. Send the
        # previous message only now, so that the two overlap.
        self.flush(call)
        self._held = chunks.serialize(request, data, next(self._buffers))

    def flush(self, call: UpdateCall) -> None:
        if self._held:
            call.wait(_GRPC_CHUNKS_IN_FLIGHT - 1)
            call.send(self._held)
        self._held = None


class Ipc(Transport):
    """A shared bucket of three slots: one being filled, one being read, one awaiting its reply."""

    def allocate(self, size: int, stack: ExitStack) -> None:
        self._slot, self._offset = chunks.padded(size // _IPC_SLOTS), 0
        shared = ipc.export_bucket(_IPC_SLOTS * self._slot, self.device)
        self.bucket, self.begin.ipc.handle = stack.enter_context(shared)

    def next_slot(self, call: UpdateCall) -> Tensor:
        call.wait(_IPC_SLOTS - 1)
        self._offset = (self._offset + self._slot) % len(self.bucket)
        return self.bucket[self._offset : self._offset + self._slot]

    def send(self, call: UpdateCall, request: pb.UpdateRequest, chunk: PackedChunk) -> None:
        # Computing the request's checksum synchronized the CUDA stream, so the slot is filled.
        request.chunk.bucket_offset = self._offset
        call.send(request)
        self.bypassed_bytes += len(chunk.data)


class Nccl(Transport):
    """One broadcast to every rank of every replica. Those on this GPU read the bucket by IPC."""

    def allocate(self, size: int, stack: ExitStack) -> None:
        own = self.begin.nccl
        own.size, own.trainer.uuid, own.trainer.nccl_host = size, *_place(self.device)
        if _place(self.device) in _places(self.sampler):
            self.bucket, own.ipc_handle = stack.enter_context(ipc.export_bucket(size, self.device))
        else:
            super().allocate(size, stack)
        if self.state.communicator and self.state.communicator.device == self.device:
            own.unique_id = self.state.communicator.unique_id

    def connect(self, call: UpdateCall, begun: pb.Begun) -> None:
        if begun.nccl_unique_id and begun.nccl_unique_id == self.begin.nccl.unique_id:
            return
        self.state.close_communicator()
        if begun.nccl_unique_id:
            place = nccl.TRAINER, begun.nccl_ranks or 2, self.device, begun.nccl_unique_id
            self.state.communicator = joining = nccl.Communicator(*place)
            with self._closing_on_failure():
                joining.connect(self.settings.lease, call.check)

    def next_slot(self, call: UpdateCall) -> Tensor:
        if self.begin.nccl.ipc_handle:
            call.wait()
        return self.bucket

    def send(self, call: UpdateCall, request: pb.UpdateRequest, chunk: PackedChunk) -> None:
        call.wait()  # No broadcast starts if the sampler has refused the last chunk.
        call.send(request)
        self.bypassed_bytes += len(chunk.data)
        try:
            if self.state.communicator:
                with self._closing_on_failure():
                    self.state.communicator.broadcast(chunk.data, self.settings.lease, call.check)
        except SamplerError:
            call.wait()  # If the sampler hung up, its reason says more than NCCL's.
            raise

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.state.close_communicator()
            raise


TRANSPORTS: dict[str, type[Transport]] = {"grpc": Grpc, "ipc": Ipc, "nccl": Nccl}


def choose(settings: Settings, device: torch.device, sampler: pb.DescribeResponse) -> str:
    """The transport asked for, if it can work; for "auto", the fastest that can."""
    asked, uuid = settings.transport, ipc.gpu_uuid(device)
    if not uuid or not sampler.gpu_uuid:
        best, cause = "grpc", f"the {'sampler is' if uuid else 'weights are'} not on a GPU"
    elif uuid == sampler.gpu_uuid and all(gpu.uuid == uuid or gpu.rank for gpu in sampler.gpus):
        best, cause = "ipc", "the trainer and the sampler share one GPU"
    else:
        best, cause = "nccl", "the trainer and the sampler are on different GPUs"
    if asked == "auto":
        return "grpc" if settings.delta else best
    some_can_join = best == "ipc" and set(_places(sampler)) != {_place(device)}
    if asked not in ("grpc", best) and not some_can_join:
        raise invalid(f"transport {asked!r} cannot work, since {cause}; use {best!r}")
    return asked


def _place(device: torch.device) -> tuple[str, str]:
    """Two processes can be in one NCCL communicator only if their places differ."""
    return ipc.gpu_uuid(device), nccl.host_id()


def _places(sampler: pb.DescribeResponse) -> list[tuple[str, str]]:
    """An older server lists no GPUs, and takes weights at its first."""
    listed = [(gpu.uuid, gpu.nccl_host) for gpu in sampler.gpus]
    return listed or [(sampler.gpu_uuid, sampler.nccl_host)]


def is_fleet(sampler: pb.DescribeResponse) -> bool:
    return sum(not gpu.rank for gpu in sampler.gpus) > 1


def is_lasting(failure: SamplerError) -> bool:
    """Whether a transport that could not be set up would fail again in the next sync."""
    return not _PASSING_CAUSES.search(failure.message)


def bucket_size(
    transport: str, settings: Settings, device: torch.device, sampler: pb.DescribeResponse
) -> int:
    size = min(settings.bucket_bytes or _BUCKET_BYTES[transport], sampler.weight_bytes)
    if transport == "grpc":
        size = min(size, MAX_MESSAGE_BYTES // 2)
    elif torch.cuda.mem_get_info(device)[0] < 2 * size:
        torch.cuda.empty_cache()  # An IPC bucket comes from the driver, not from torch's cache.
        if not settings.bucket_bytes:
            size = min(size, max(torch.cuda.mem_get_info(device)[0] // 2, _BUCKET_BYTES["grpc"]))
    return chunks.padded(size)
