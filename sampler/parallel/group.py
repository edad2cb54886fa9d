"""The ranks of one server. Every rank makes the same calls here, in the same order.

Messages go over gloo, as bytes or JSON. Tensors go over NCCL, or over gloo on CPUs.
"""

import json
import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sampler.errors import StartupError, WeightError
from sampler.parallel.watch import Watch
from sampler_protos.transfer.ipc import gpu_uuid

T = TypeVar("T")

SHARED_ERRORS = (StartupError, WeightError, MemoryError, torch.OutOfMemoryError)
"""What `agree` passes to all ranks. After any other error they are out of step."""
_NO_TIMEOUT = timedelta(days=3650)
"""An idle rank waits for as long as the server lives. Deadlines are the watch's."""

log = logging.getLogger(__name__)


class Group:
    def __init__(self, rank: int, size: int, watch: Watch, rendezvous: str) -> None:
        """Waits for all ranks at `rendezvous`, an `init_method` of torch.distributed."""
        self.rank, self.size, self.watch = rank, size, watch
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)
        watch.listen(dist.new_group(timeout=_NO_TIMEOUT))
        self._messages = self._tensors = dist.new_group(timeout=_NO_TIMEOUT)
        self.device = torch.device("cpu")

    def use(self, device: torch.device) -> None:
        """Tensors will be on this device."""
        self.device = device
        if device.type != "cuda":
            return
        if len(set(self.gather(gpu_uuid(device)))) < self.size:
            log.warning("Ranks share a GPU. That is for testing, and very slow.")
            # NCCL allows it only between what it takes for different hosts.
            os.environ["NCCL_HOSTID"] = f"moe-sampler-{os.getpid()}"
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        # torch would end the process before its calls were answered.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        self._tensors = dist.new_group(backend="nccl", timeout=timedelta(days=1))
        # NCCL connects at its first use, which must not be inside a graph capture.
        self.sum(torch.zeros(1, dtype=torch.float64, device=device))
        self.synchronize()

    def announce(self, message: bytes = b"") -> bytes:
        """Rank 0's message."""
        length = torch.tensor([len(message)])
        dist.broadcast(length, 0, self._messages)
        data = _padded(message, int(length))
        dist.broadcast(data, 0, self._messages)
        return data.numpy().tobytes()

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, by way of JSON."""
        text = json.dumps(value).encode()
        length = torch.tensor([len(text)])
        dist.all_reduce(length, dist.ReduceOp.MAX, self._messages)
        texts = [_padded(b"", int(length)) for _ in range(self.size)]
        dist.all_gather(texts, _padded(text, int(length)), self._messages)
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def agree(self, action: Callable[[], T]) -> T:
        """The result of `action` here, unless it raised one of SHARED_ERRORS on any rank."""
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
        self.watch.note_progress()
        return tensor

    def maximum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._tensors)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        dist.broadcast(tensor.view(torch.uint8), source, self._tensors)
        return tensor

    def synchronize(self) -> None:
        """Waits for this thread's stream."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def leave(self) -> None:
        """No CUDA graph that holds a collective may be left."""
        self.watch.stop_heartbeats()
        dist.destroy_process_group()


def _padded(text: bytes, length: int) -> Tensor:
    return torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
