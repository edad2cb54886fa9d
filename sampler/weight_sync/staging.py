"""Where weights are kept while they are not serving: a stage, or the host during sleep."""

import logging
import mmap
import socket
from contextlib import ExitStack
from ctypes import c_size_t, c_void_p

import numpy as np
import torch
from torch import Tensor

from sampler.api import Staging
from sampler.distributed import RankGroup
from sampler.host_memory import free_host_bytes, hosts_have_room
from sampler_protos.errors import SamplerError
from sampler_protos.transfer.ipc import call_driver

log = logging.getLogger(__name__)


def _all_ranks_fit(group: RankGroup, size: int) -> bool:
    return hosts_have_room(group.gather([socket.gethostname(), size, free_host_bytes()]))


def _host_bytes(size: int) -> Tensor:
    # NumPy asks for huge pages, which makes the first write several times faster.
    memory = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
    # Whole pages of its own, since pinning works by the page.
    start = -memory.ctypes.data % mmap.PAGESIZE
    return torch.from_numpy(memory[start : start + size])


class Stages:
    """The places where an update of `size` bytes can wait for its commit."""

    def __init__(self, size: int, group: RankGroup) -> None:
        self._size, self._group, self._device = size, group, group.device
        self._host: Tensor | None = None  # Kept: fresh pages cost as much as the transfer.
        self._pinning = ExitStack()

    def take(self, staging: Staging, kv_pool: Tensor) -> Tensor | None:
        """The stage's uint8 memory; None for an update in place."""
        match staging:
            case "host" if _all_ranks_fit(self._group, self._size * (self._host is None)):
                if self._host is None:
                    self._host = _host_bytes(self._size)
                    self._pin(self._host)
                return self._host
            case "kv_pool" if self._size <= len(kv_pool):
                return kv_pool
            # The other half is for a trainer on the same card.
            case "gpu" if self._size <= self._free_gpu_bytes() // 2:
                return torch.empty(self._size, dtype=torch.uint8, device=self._device)
            case "in_place":
                return None
        raise MemoryError(f"staging {staging!r} has no room for {self._size:,} bytes")

    def release(self) -> None:
        self._pinning.close()
        self._host = None

    def _pin(self, host: Tensor) -> None:
        """Shortens the commit. Torch's pinned allocator would round up to a power of two."""
        if self._device.type == "cuda":
            device, start = self._device, c_void_p(host.data_ptr())
            try:
                call_driver(device, "cuMemHostRegister_v2", start, c_size_t(len(host)), 0)
                self._pinning.callback(call_driver, device, "cuMemHostUnregister", start)
            except SamplerError as error:
                log.warning("Commits will be slower, from a stage that is not pinned: %s", error)

    def _free_gpu_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else 0


class WeightStorage:
    """Frees and refills the memory behind the weights. Tensors and their views stay valid."""

    def __init__(self, weights: list[Tensor]) -> None:
        storages = {weight.untyped_storage().data_ptr(): weight for weight in weights}
        self._blocks = [
            torch.empty(0, dtype=torch.uint8, device=weight.device).set_(weight.untyped_storage())
            for weight in storages.values()
        ]
        self._copies: list[Tensor] = []

    def back_up(self, group: RankGroup) -> None:
        """Keeps an earlier backup, so drop that when the weights change."""
        missing = [] if self._copies else self._blocks
        if not _all_ranks_fit(group, sum(block.numel() for block in missing)):
            raise MemoryError(
                "the host has no room for the weights, so they stay on the GPU; "
                "sleep(deep=True) discards them"
            )
        self._copies += [_host_bytes(block.numel()).copy_(block) for block in missing]

    def drop_backup(self) -> None:
        self._copies = []

    def free(self) -> None:
        for block in self._blocks:
            block.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def load(self) -> None:
        """Without a backup the weights are zero, so that a warm-up step computes no NaN."""
        for index, block in enumerate(self._blocks):
            if block.untyped_storage().size():
                continue
            block.untyped_storage().resize_(block.numel())
            if self._copies:
                block.copy_(self._copies[index])
            else:
                block.zero_()
