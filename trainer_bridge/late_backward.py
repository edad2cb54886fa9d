"""Refuses a backward pass that would recompute routers after `replay_routes` has ended.

Activation checkpointing runs the routers again during the backward pass. After the block they
would choose their own experts, and the gradients would be those of another computation.

A router that runs eagerly guards the very checkpoint that it is in. Compiled code cannot see that
checkpoint, so the model's final norm, which backward reaches before any layer, is guarded too.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from trainer_bridge.overrides import override


class LateBackwardGuard:
    """Lasts until `undo` closes. Every replayed router must call `see_router`."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self._ended = False
        self._ran_forward = False
        self._checkpointed = False
        """Whether a router of the current forward pass will run again."""
        self._declared = any(map(_declares_checkpointing, model.modules()))
        undo.callback(setattr, self, "_ended", True)
        for decoder in model.modules():
            if {"layers", "norm"} <= decoder._modules.keys():
                norm: Any = decoder.norm
                override(undo, norm, "forward", self._watching(norm.forward))

    def see_router(self) -> None:
        # Reentrant checkpointing runs its first pass without gradients.
        if not torch.is_grad_enabled():
            self._checkpointed = True
        if torch.compiler.is_compiling():
            self._ran_forward = True
            return
        if torch._C._current_graph_task_id() == -1:
            self._ran_forward = True
        elif not self._ran_forward:
            raise RuntimeError("with gradient checkpointing, call forward inside replay_routes too")
        for node in _enclosing_autograd_functions():
            node.register_prehook(self._refuse_if_ended)
        if region := _enclosing_non_reentrant_checkpoint():
            region.recompute_fn = partial(self._recompute, region.recompute_fn)

    def _recompute(self, recompute: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._refuse_if_ended()
        recompute(*args, **kwargs)

    def _watching(self, norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def forward(*args: Any, **kwargs: Any) -> Tensor:
            hidden = norm(*args, **kwargs)
            if self._declared or self._checkpointed:
                self._checkpointed = False
                if hidden.requires_grad:
                    hidden.register_hook(self._refuse_if_ended)
            return hidden

        return forward

    def _refuse_if_ended(self, gradient: object = None) -> None:
        if self._ended:
            raise RuntimeError("with gradient checkpointing, call backward inside replay_routes")


def _declares_checkpointing(module: nn.Module) -> bool:
    """By transformers' flag, or as torch's `CheckpointWrapper`."""
    flagged = module.training and vars(module).get("gradient_checkpointing", False)
    return bool(flagged) or "checkpoint_fn" in vars(module)


def _enclosing_non_reentrant_checkpoint() -> Any:
    """torch's record of the checkpointed region, which only its saved-tensor hooks refer to."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[1], "__module__", None) != "torch.utils.checkpoint":
        return None
    region = inspect.getclosurevars(hooks[1]).nonlocals.get("frame")
    return region if hasattr(region, "recompute_fn") else None


def _enclosing_autograd_functions() -> list[Any]:
    """The graph nodes of the `autograd.Function.forward` calls that are running.

    Every library's reentrant checkpoint is such a function, and torch has no call that lists them.
    """
    nodes = []
    # Only these calls and inference mode switch forward-mode gradients off.
    frame = None if torch._C._is_fwd_grad_enabled() else inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            context = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(context, BackwardCFunction) and context.next_functions:
                nodes.append(context)
        frame = frame.f_back
    return nodes
