"""The lifecycle of an expert-parallel server: the same transitions, made on every rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from sampler.control.lifecycle import Lifecycle, Mode, Update
from sampler.engine import Engine
from sampler.model.weights import allocate_weights
from sampler.runtime.ranks.runner import LeadRunner
from sampler.runtime.ranks.updates import SharedAssembly, SharedStages, SharedStorage
from sampler.runtime.updates.assembly import Assembly
from sampler.runtime.updates.memory import Staging

T = TypeVar("T")


def lifecycle_for(engine: Engine) -> Lifecycle:
    runner = engine.runner
    return RankLifecycle(engine, runner) if isinstance(runner, LeadRunner) else Lifecycle(engine)


class RankLifecycle(Lifecycle):
    def __init__(self, engine: Engine, runner: LeadRunner) -> None:
        super().__init__(engine)
        self._runner = runner
        self._storage = SharedStorage(runner, self._together)
        self._stages = SharedStages(runner, self._together)
        norm = runner.weights.norm.to("meta")
        self.weight_bytes = allocate_weights(engine.spec, norm.device, norm.dtype).nbytes

    @contextmanager
    def update(
        self, mode: Mode, stagings: Sequence[Staging], declare: Callable[[Assembly], None]
    ) -> Iterator[Update]:
        try:
            with super().update(mode, stagings, declare) as update:
                yield update
        finally:
            self._together("end_update", lambda: None)

    def _new_assembly(self) -> Assembly:
        return SharedAssembly(self._runner, self._together)

    def _together(self, duty: str, own: Callable[[], T], **arguments: Any) -> T:
        """Between two steps, since collectives must come in one order on all ranks."""
        self._synchronize()
        own = torch.inference_mode()(own)  # As on this thread, which made some of its tensors.
        return self.finish(self.engine.call(lambda: self._runner.together(duty, own, **arguments)))
