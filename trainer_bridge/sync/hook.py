"""Syncs from inside the optimizer, so that a training loop needs no line of its own for it."""

import inspect
import itertools
from numbers import Integral
from typing import Protocol, Unpack

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sampler_protos.errors import invalid
from trainer_bridge.sync.options import SyncOptions
from trainer_bridge.sync.sources import is_sharded, refuse_fsdp1


class _Client(Protocol):
    def sync_weights(self, source: nn.Module, **options: Unpack[SyncOptions]) -> int: ...


def sync_every(
    steps: int,
    *,
    client: _Client,
    model: nn.Module,
    optimizer: Optimizer,
    **options: Unpack[SyncOptions],
) -> RemovableHandle:
    """Calls `client.sync_weights(model, **options)` after every `steps`-th optimizer step.

    Register it on every rank. Only calls that reach the optimizer count: not those that
    accumulation skips, nor those that a gradient scaler skips unless the optimizer is fused.
    """
    if not isinstance(steps, Integral) or int(steps) < 1:
        raise invalid(f"steps must be a positive integer, not {steps!r}")
    if inspect.iscoroutinefunction(client.sync_weights):
        raise invalid("an optimizer cannot await; give sync_every a SamplerClient")
    refuse_fsdp1(model)
    while hasattr(optimizer, "optimizer"):  # Accelerate's wrapper takes no hooks.
        optimizer = optimizer.optimizer
    count = itertools.count(1)

    def after_step(*_: object) -> None:
        first_rank = not dist.is_initialized() or dist.get_rank() == 0
        if next(count) % steps == 0 and (first_rank or any(map(is_sharded, model.parameters()))):
            client.sync_weights(model, **options)

    return optimizer.register_step_post_hook(after_step)
