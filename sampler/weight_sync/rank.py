"""One rank's part in updates, export and sleep. Each method runs on all ranks at once.

Every rank sees every chunk, and keeps the parts that it holds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sampler.api import Staging, TensorInfo
from sampler.weight_sync.assembly import Assembly
from sampler.weight_sync.staging import Stages, WeightStorage
from sampler.worker.runner import ModelRunner


class RankWeights:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._group, self._bytes = runner, runner.group, runner.weights.nbytes
        self.storage = WeightStorage(runner.weights.tensors())
        self._stages = Stages(self._bytes, runner.group)
        self.assembly = self._new_assembly()
        self._declared: list[TensorInfo] = []
        self._last: tuple[list[TensorInfo], Assembly] | None = None
        """Of the last commit. A trainer sends the same tensors each time, so it can serve again."""

    def declare(self, tensors: Sequence[TensorInfo]) -> None:
        if self._last and not self._declared and self._last[0] == list(tensors):
            stage, self.assembly, self._last = self.assembly.stage, self._last[1], None
            self.assembly.stage, self.assembly.position = stage, 0
        else:
            _declare(self.assembly, tensors)
        self._declared += tensors

    def stage(self, staging: Staging) -> None:
        self.assembly.stage = None  # Its memory may be needed for the new one.
        self.assembly.stage = self._stages.take(staging, self._runner.kv_cache.memory)

    def read_live(self, size: int) -> Tensor:
        """What the update's next chunk would be if no weight changed."""
        return self._read(self.assembly, size)

    @torch.inference_mode()
    def write(self, size: int, chunk: Tensor | None = None) -> None:
        """Only rank 0 is given the chunk."""
        group = self._group

        def on_device() -> Tensor:
            if chunk is None:
                return torch.empty(size, dtype=torch.uint8, device=group.device)
            return chunk.to(group.device) if group.size > 1 else chunk

        self.assembly.write(group.broadcast(group.agree(on_device), 0))

    @torch.inference_mode()
    def apply(self) -> None:
        self.assembly.apply()
        self.storage.drop_backup()
        if not self._runner.decoder.shard:  # Experts may move before the next update.
            self._last = self._declared, self.assembly

    def end(self, empty_cache: bool) -> None:
        self.assembly.stage = None  # A failure's traceback may still refer to the assembly.
        self.assembly, self._declared = self._new_assembly(), []
        if empty_cache:
            torch.cuda.empty_cache()

    def export(self, tensors: Sequence[TensorInfo], skip: int, size: int) -> Tensor:
        """Bytes from `skip` on of the stream that these live tensors would make."""
        assembly = self._new_assembly()
        _declare(assembly, tensors)
        assembly.position = skip
        return self._read(assembly, size)

    def offload(self, discard: bool) -> None:
        self._stages.release()
        if discard:
            self.storage.drop_backup()
        elif self._group.device.type == "cpu":
            return
        else:
            self.storage.back_up(self._group)
        self.storage.free()

    def _new_assembly(self) -> Assembly:
        return Assembly(self._runner.weight_map, self._bytes)

    def _read(self, assembly: Assembly, size: int) -> Tensor:
        """Ranks read zeros where they hold nothing, and the same bytes where all hold them."""
        group = self._group
        return group.maximum(group.agree(lambda: assembly.read_live(size, group.device)))


def _declare(assembly: Assembly, tensors: Sequence[TensorInfo]) -> None:
    for tensor in tensors:
        assembly.declare(tensor.name, tuple(tensor.shape), tensor.dtype)
