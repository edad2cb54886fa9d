"""Where weights are kept while they are not serving: a stage, or the host during sleep."""

from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor

Staging = Literal["host", "kv_pool", "gpu", "in_place"]


def _free_host_bytes() -> int:
    """A margin is left, since running out of host memory kills a process."""
    return int(0.8 * psutil.virtual_memory().available)


def host_bytes(size: int) -> Tensor:
    # NumPy asks for huge pages, which makes the first write several times faster.
    return torch.from_numpy(np.empty(size, np.uint8))


def room(staging: Staging, device: torch.device, kv_bytes: int) -> float:
    """The size of the largest update that can be staged there."""
    match staging:
        case "host":
            return _free_host_bytes()
        case "kv_pool":
            return kv_bytes
        case "gpu":  # The other half is for a trainer on the same card.
            return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 0
        case "in_place":
            return float("inf")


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
        self._copies = [host_bytes(block.numel()).copy_(block) for block in self._blocks]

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
