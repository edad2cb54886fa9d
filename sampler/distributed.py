"""The ranks of one engine. Every rank makes the same calls here, in the same order.

Messages go over gloo. Tensors go over NCCL, or over gloo on CPUs. A group of one rank never
touches torch.distributed.
"""

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sampler.errors import (
    AbortedError,
    ChecksumError,
    InvalidRequestError,
    StartupError,
    WeightError,
)
from sampler.messages import pack, unpack
from sampler_protos.transfer.ipc import gpu_uuid

T = TypeVar("T")

SHARED_ERRORS = (
    StartupError,
    WeightError,
    MemoryError,
    torch.OutOfMemoryError,
    AbortedError,
    ChecksumError,
    InvalidRequestError,
)
"""What `agree` raises on all ranks. After any other error they are out of step."""
NO_TIMEOUT = timedelta(days=3650)
"""An idle rank waits for as long as the server lives. The watchdog sets the deadlines."""
_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

log = logging.getLogger(__name__)


class RankGroup:
    def __init__(self, rank: int = 0, size: int = 1, rendezvous: str = "") -> None:
        """Waits for all ranks at `rendezvous`, an `init_method` of torch.distributed."""
        self.rank, self.size, self.device = rank, size, torch.device("cpu")
        self.on_progress: Callable[[], None] = lambda: None
        if size > 1:
            dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)
            self._messages = self._tensors = dist.new_group(timeout=NO_TIMEOUT)

    def use(self, device: torch.device) -> None:
        """Tensors will be on this device."""
        self.device = device
        if self.size == 1:
            return
        if device.type == "cuda":
            self._start_nccl()
        # NCCL connects at its first use, which must not be inside a graph capture.
        self.sum(torch.zeros(1, dtype=torch.float64, device=device))
        self.synchronize()

    def _start_nccl(self) -> None:
        if len(set(self.gather(gpu_uuid(self.device)))) < self.size:
            log.warning("Ranks share a GPU. That is for testing, and very slow.")
            # NCCL allows it only between what it takes for different hosts.
            os.environ["NCCL_HOSTID"] = f"moe-sampler-{os.getpid()}"
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        # torch would end the process before its calls were answered.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        # A captured collective would register its buffers, which fails for expandable segments.
        if any("expandable_segments:True" in os.environ.get(name, "") for name in _ALLOCATOR):
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        self._tensors = dist.new_group(backend="nccl", timeout=timedelta(days=1))

    def broadcast_object(self, value: object = None) -> Any:
        """Sends plain data from rank 0, and returns it on every rank."""
        if self.size == 1:
            return value
        message = pack(value)
        length = torch.tensor([len(message)])
        dist.broadcast(length, 0, self._messages)
        data = _padded(message, int(length))
        dist.broadcast(data, 0, self._messages)
        return unpack(data.numpy().tobytes()) if self.rank else value

    def gather(self, value: object) -> list[Any]:
        """Every rank's plain data."""
        if self.size == 1:
            return [value]
        message, lengths = pack(value), torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(message)
        dist.all_reduce(lengths, dist.ReduceOp.SUM, self._messages)
        rows = [_padded(b"", int(lengths.max())) for _ in range(self.size)]
        dist.all_gather(rows, _padded(message, len(rows[0])), self._messages)
        return [unpack(row[:n].numpy().tobytes()) for row, n in zip(rows, lengths, strict=True)]

    def collect(self, value: object = None) -> list[Any]:
        """On rank 0, the plain data of all the other ranks."""
        if self.rank:
            message = pack(value)
            dist.send(torch.tensor([len(message)]), 0, self._messages)
            dist.send(_padded(message, len(message)), 0, self._messages)
            return []
        values, length = [], torch.tensor([0])
        for rank in range(1, self.size):
            dist.recv(length, rank, self._messages)
            dist.recv(data := _padded(b"", int(length)), rank, self._messages)
            values.append(unpack(data.numpy().tobytes()))
        return values

    def agree(self, action: Callable[[], T]) -> T:
        """The result of `action` here, unless it raised one of SHARED_ERRORS on any rank."""
        if self.size == 1:
            return action()
        try:
            result = action()
            self.synchronize()
        except SHARED_ERRORS as error:
            kind = next(i for i, kind in enumerate(SHARED_ERRORS) if isinstance(error, kind))
            self.gather([kind, str(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise SHARED_ERRORS[failure[0]](f"on rank {rank}, {failure[1]}")
        return result

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, as are `broadcast` and `maximum`."""
        dist.all_reduce(tensor, dist.ReduceOp.SUM, self._tensors)
        self.on_progress()
        return tensor

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends each rank its run of `rows`, and returns those that came, in order of rank."""
        result = rows.new_empty((sum(received), rows.shape[1]))
        # As bytes, since NCCL has no int16.
        target, source = result.view(torch.uint8), rows.view(torch.uint8)
        dist.all_to_all_single(target, source, received, sent, self._tensors)
        self.on_progress()
        return result

    def maximum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._tensors)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor.view(torch.uint8), source, self._tensors)
        return tensor

    def synchronize(self) -> None:
        """Waits for this thread's stream."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _padded(data: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)
