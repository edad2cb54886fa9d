"""One rank's part in changes to the LoRA adapters. Each method runs on all ranks at once."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sampler.api import TensorInfo
from sampler.weight_sync.staging import WeightStorage
from sampler.worker.runner import ModelRunner
from sampler_protos.transfer.chunks import DTYPES, padded

_PIECE_BYTES = 256 * 2**20
"""An adapter up to this size goes to the device in one copy. A larger one may not fit there."""


class RankAdapters:
    def __init__(self, runner: ModelRunner) -> None:
        self._slots, self._group = runner.adapters, runner.group
        self._storage = WeightStorage(self._slots.tensors() if self._slots else [])

    def write(
        self,
        slot: int,
        config_json: str,
        tensors: Sequence[TensorInfo],
        stream: Tensor | None = None,
    ) -> None:
        """Only rank 0 is given the bytes of an update that has passed its checks."""
        assert self._slots
        sizes = [math.prod(each.shape) * DTYPES[each.dtype].itemsize for each in tensors]
        parts = self._share(sum(map(padded, sizes)), stream).split(list(map(padded, sizes)))
        views = {
            each.name: part[:size].view(DTYPES[each.dtype]).view(tuple(each.shape))
            for each, part, size in zip(tensors, parts, sizes, strict=True)
        }
        shapes = {each.name: each.shape for each in tensors}
        self._slots.write(slot, self._slots.check(json.loads(config_json), shapes), views)

    def free(self) -> None:
        self._storage.free()

    def allocate(self) -> None:
        """Slots that had been freed are empty."""
        self._storage.load()

    def _share(self, size: int, stream: Tensor | None) -> Tensor:
        if size <= _PIECE_BYTES:
            return self._broadcast(0, size, stream)
        if stream is not None and self._group.size == 1:
            return stream
        whole = torch.empty(size, dtype=torch.uint8) if stream is None else stream
        for start in range(0, size, _PIECE_BYTES):
            piece = self._broadcast(start, min(start + _PIECE_BYTES, size), stream)
            if stream is None:
                whole[start : start + len(piece)] = piece
        return whole

    def _broadcast(self, start: int, end: int, stream: Tensor | None) -> Tensor:
        group = self._group

        def on_device() -> Tensor:
            if stream is None:
                return torch.empty(end - start, dtype=torch.uint8, device=group.device)
            return stream[start:end].to(group.device)

        return group.broadcast(group.agree(on_device), 0)
