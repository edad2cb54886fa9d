"""Weight updates and sleep across ranks.

Rank 0 hands each chunk to all ranks, and each keeps the parts that it holds. Every class here
does on rank 0 what its base does, while the other ranks do the same through `FollowedUpdates`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from sampler.parallel.group import Group
from sampler.runtime.ranks.runner import LeadRunner, RankRunner
from sampler.runtime.updates.assembly import Assembly
from sampler.runtime.updates.memory import Stages, Staging, WeightStorage

T = TypeVar("T")


class Together(Protocol):
    """`LeadRunner.together`, from another thread."""

    def __call__(self, duty: str, own: Callable[[], T], **arguments: Any) -> T: ...


class FollowedUpdates:
    def __init__(self, runner: RankRunner) -> None:
        self.runner = runner
        storage = WeightStorage(runner.weights.tensors())
        self.back_up, self.drop_backup = storage.back_up, storage.drop_backup
        self.free, self.load = storage.free, storage.load
        self._stages = Stages(runner.weights.nbytes, runner.device)
        self.release_stages = self._stages.release
        self.end_update()

    def end_update(self) -> None:
        self._assembly = Assembly(self.runner.weight_map, self.runner.weights.nbytes)
        torch.cuda.empty_cache()

    def declare(self, tensors: list[tuple[str, list[int], str]]) -> None:
        for name, shape, dtype in tensors:
            self._assembly.declare(name, tuple(shape), dtype)

    def stage(self, staging: Staging) -> None:
        self._assembly.stage = None
        _, self._assembly.stage = self._stages.take([staging], self.runner.kv_memory)

    def read_live(self, size: int) -> None:
        _merge(self.runner.group, lambda device: self._assembly.read_live(size, device))

    def write(self, size: int) -> None:
        self._assembly.write(_spread(self.runner.group, size))

    def apply(self) -> None:
        self._assembly.apply()


class SharedAssembly(Assembly):
    def __init__(self, runner: LeadRunner, together: Together) -> None:
        super().__init__(runner.weight_map, runner.weights.nbytes)
        self._group, self._together = runner.group, together
        self._untold: list[tuple[str, tuple[int, ...], str]] = []

    def declare(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        super().declare(name, shape, dtype)
        self._untold.append((name, shape, dtype))

    def check_tensors(self) -> None:
        super().check_tensors()
        self._tell()

    def read_live(self, size: int, device: torch.device) -> Tensor:
        self._tell()
        read = super().read_live
        merged = self._together(
            "read_live", lambda: _merge(self._group, lambda own: read(size, own)), size=size
        )
        return merged.to(device)

    def write(self, chunk: Tensor) -> None:
        self._tell()
        write = super().write
        self.changed_live_weights |= self.stage is None
        self._together("write", lambda: write(_spread(self._group, chunk)), size=len(chunk))

    def apply(self) -> None:
        self._together("apply", super().apply)

    def _tell(self) -> None:
        """In batches: a checkpoint may have tens of thousands of tensors."""
        tensors, self._untold = self._untold, []
        if tensors:
            self._together("declare", lambda: None, tensors=tensors)


class SharedStages(Stages):
    def __init__(self, runner: LeadRunner, together: Together) -> None:
        super().__init__(runner.weights.nbytes, runner.device)
        self._together = together

    def take(self, choices: Sequence[Staging], kv_pool: Tensor) -> tuple[Staging, Tensor | None]:
        """The first that has room on every rank."""
        take = super().take
        try:
            return self._together("stage", lambda: take(choices[:1], kv_pool), staging=choices[0])
        except MemoryError:
            if len(choices) == 1:
                raise
        return self.take(choices[1:], kv_pool)

    def release(self) -> None:
        self._together("release_stages", super().release)


class SharedStorage(WeightStorage):
    def __init__(self, runner: LeadRunner, together: Together) -> None:
        super().__init__(runner.weights.tensors())
        self._together = together

    def back_up(self) -> None:
        self._together("back_up", super().back_up)

    def drop_backup(self) -> None:
        self._together("drop_backup", super().drop_backup)

    def free(self) -> None:
        self._together("free", super().free)

    def load(self) -> None:
        self._together("load", super().load)


def _spread(group: Group, chunk: Tensor | int) -> Tensor:
    """Rank 0's chunk, on the device. The others give its size."""

    def place() -> Tensor:
        if isinstance(chunk, Tensor):
            return chunk.to(group.device)
        return torch.empty(chunk, dtype=torch.uint8, device=group.device)

    return group.broadcast(group.agree(place), 0)


def _merge(group: Group, read: Callable[[torch.device], Tensor]) -> Tensor:
    """Ranks read zeros where they hold nothing, and the same bytes where all hold them."""
    return group.maximum(group.agree(lambda: read(group.device)))
