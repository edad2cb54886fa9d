"""One rank's part in updates, export and sleep. Each method runs on all ranks at once.

Every rank sees every chunk, and keeps the parts that it holds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sampler.api import Chunk, Staging, TensorInfo
from sampler.errors import ChecksumError
from sampler.weight_sync.assembly import Assembly
from sampler.weight_sync.staging import Stages, WeightStorage
from sampler.weight_sync.transports import Receiver
from sampler.worker.runner import ModelRunner
from sampler_protos.transfer import chunks

Ranges = list[tuple[int, int]]


class RankWeights:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._group, self._bytes = runner, runner.group, runner.weights.nbytes
        self.storage = WeightStorage(runner.weights.tensors())
        self.receiver = Receiver(runner.group, self._bytes)
        self.overwritten = False
        """Whether this update has begun to change the live weights."""
        self._stages = Stages(self._bytes, runner.group)
        self.assembly = self._new_assembly()
        self._declared: list[TensorInfo] = []
        self._last: tuple[list[TensorInfo], Assembly] | None = None
        """Of the last commit. A trainer sends the same tensors each time, so it can serve again."""
        self._scan(runner.weights.norm.new_zeros(8).view(torch.uint8))  # Compiles its kernel.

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

        self._store(group.broadcast(group.agree(on_device), 0))

    @torch.inference_mode()
    def receive(self, chunk: Chunk) -> tuple[Tensor, Ranges]:
        """Each rank takes the chunk from the trainer. Returns its bytes and `check`'s ranges."""
        content = self.receiver.fetch(chunk)
        self._store(content)
        return content, self.check(content, chunk.checksum)

    def check(self, content: Tensor, checksum: int, threads: int = 1) -> Ranges:
        """Returns the ranges of a chunk's bytes that may hold NaN or infinity.

        Call it after the copy, so that it also shows whether the trainer touched shared memory.
        """
        found, suspects = self._scan(content, threads)
        if found != checksum:
            raise ChecksumError("a chunk does not match its checksum")
        return suspects

    @torch.inference_mode()
    def apply(self) -> None:
        self.overwritten = True
        self.assembly.apply()
        self.storage.drop_backup()
        if not self._runner.decoder.shard:  # Experts may move before the next update.
            self._last = self._declared, self.assembly

    def end(self, empty_cache: bool) -> None:
        self.assembly.stage = None  # A failure's traceback may still refer to the assembly.
        self.assembly, self._declared = self._new_assembly(), []
        self.overwritten = False
        self.receiver.close()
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

    def _store(self, content: Tensor) -> None:
        self.overwritten |= self.assembly.stage is None
        self.assembly.write(content)

    def _scan(self, content: Tensor, threads: int = 1) -> tuple[int, Ranges]:
        if not (content.is_cuda and self._runner.decoder.kernels.triton):
            return chunks.checksum(content, threads), [(0, len(content))]
        # A second pass would slow a sync between GPUs by a tenth.
        from sampler_kernels.scan import FLAGS, fold_and_flag

        dtype = self._runner.weights.norm.dtype
        sums, flags, span = fold_and_flag(content.view(torch.int64), chunks.WIDE_LANES, dtype)
        # One wait for both, since each wait hands the GPU to the trainer's process.
        both = torch.cat([flags, chunks.fold(sums, chunks.LANES)]).cpu()
        flagged, size = int(both[0]), 8 * span
        suspects = [(i * size, (i + 1) * size) for i in range(FLAGS) if flagged >> i & 1]
        return chunks.checksum(both[1:].view(torch.uint8)), suspects

    def _new_assembly(self) -> Assembly:
        return Assembly(self._runner.weight_map, self._bytes)

    def _read(self, assembly: Assembly, size: int) -> Tensor:
        """Ranks read zeros where they hold nothing, and the same bytes where all hold them."""
        group = self._group
        return group.maximum(group.agree(lambda: assembly.read_live(size, group.device)))


def _declare(assembly: Assembly, tensors: Sequence[TensorInfo]) -> None:
    for tensor in tensors:
        assembly.declare(tensor.name, tuple(tensor.shape), tensor.dtype)
