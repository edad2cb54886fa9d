"""Where weights are kept while they are not serving: a stage, or the host during sleep."""

import logging
import mmap
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import c_size_t, c_void_p
from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor

from sampler_protos.errors import SamplerError
from sampler_protos.transfer.ipc import call_driver

Staging = Literal["host", "kv_pool", "gpu", "in_place"]

log = logging.getLogger(__name__)


def _free_host_bytes() -> int:
    """A margin is left, since running out of host memory kills a process."""
    return int(0.8 * psutil.virtual_memory().available)


def _host_bytes(size: int) -> Tensor:
    # NumPy asks for huge pages, which makes the first write several times faster.
    memory = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)
    # Whole pages of its own, since pinning works by the page.
    start = -memory.ctypes.data % mmap.PAGESIZE
    return torch.from_numpy(memory[start : start + size])


class Stages:
    """The places where an update of `size` bytes can wait for its commit."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._device = size, device
        self._host: Tensor | None = None  # Kept: fresh pages cost as much as the transfer.
        self._pinning = ExitStack()

    def take(self, choices: Sequence[Staging], kv_pool: Tensor) -> tuple[Staging, Tensor | None]:
        """The first of `choices` that has room, and its uint8 memory."""
        for staging in choices:
            match staging:
                case "host" if self._host is not None or self._size <= _free_host_bytes():
                    if self._host is None:
                        self._host = _host_bytes(self._size)
                        self._pin(self._host)
                    return staging, self._host
                case "kv_pool" if self._size <= len(kv_pool):
                    return staging, kv_pool
                # The other half is for a trainer on the same card.
                case "gpu" if self._size <= self._free_gpu_bytes() // 2:
                    return staging, torch.empty(self._size, dtype=torch.uint8, device=self._device)
                case "in_place":
                    return staging, None
        raise MemoryError(f"staging {choices[0]!r} has no room for {self._size:,} bytes")

    def release(self) -> None:
        self._pinning.close()
        self._host = None

    def _pin(self, host: Tensor) -> None:
        """Shortens the commit. Torch would round the size up to a power of two, and keep it."""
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

    def back_up(self) -> None:
        """Does nothing if there is a backup; drop it when the weights change."""
        if self._copies:
            return
        if sum(block.numel() for block in self._blocks) > _free_host_bytes():
            raise MemoryError(
                "the host has no room for the weights, so they stay on the GPU; "
                "sleep(deep=True) discards them"
            )
        self._copies = [_host_bytes(block.numel()).copy_(block) for block in self._blocks]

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
