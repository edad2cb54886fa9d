"""Make an unmodified transformers model use the experts that the sampler used."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from sampler_kernels.router_ref import weigh
from sampler_kernels.variants import Gating
from sampler_specs.family import all_families
from trainer_bridge.late_backward import LateBackwardGuard
from trainer_bridge.layout_faults import check_layout
from trainer_bridge.overrides import override

_Router = Callable[..., tuple[Tensor, ...]]
_Value = TypeVar("_Value")

_LAYER = r"\blayers\.(\d+)\."
_GATINGS = {f.router_class: f.gating for f in all_families().values() if f.router_class}
_LAYOUT_FAULTS = dict(item for f in all_families().values() for item in f.layout_faults.items())
_replaying: WeakSet[nn.Module] = WeakSet()


@contextmanager
def replay_routes(
    model: nn.Module, routes: Tensor | None, *, force: bool = True
) -> Iterator[Tensor]:
    """Send each token to the experts in `routes`: [batch, length, MoE layers, top_k].

    Gate weights come from the live router logits, so the router still learns. Keep the backward
    pass inside the block, since gradient checkpointing runs the routers again.

    Yields a tensor like `routes`, which the forward pass fills with the experts that the routers
    would have chosen. With `force=False` that is all that happens.
    """
    if routes is None:
        raise ValueError("there are no routes to replay: generate with routes=True")
    layers = _routers_by_layer(model)
    router: Any = layers[0][0][0]
    _check(routes, len(layers), router.top_k, router.num_experts)
    if router in _replaying:
        raise RuntimeError("this model is already inside replay_routes")
    choices = torch.full(routes.shape, -1, dtype=torch.int32, device=routes.device)

    with ExitStack() as undo:
        _replaying.add(router)
        undo.callback(_replaying.discard, router)
        for module in () if _is_exact(router.forward) else model.modules():
            if fault := _by_class(module, _LAYOUT_FAULTS):
                check = partial(check_layout, fault)
                undo.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        guard = LateBackwardGuard(model, undo) if force else None
        for layer, routers in enumerate(layers):
            recorded = routes[:, :, layer].flatten(0, 1) if force else None
            for module, gating in routers:
                # Not a forward hook: code that torch.compile made earlier would skip a hook.
                forward = _rerouted(module, gating, recorded, choices[:, :, layer], guard)
                override(undo, module, "forward", forward)
        yield choices


def _rerouted(
    router: Any,
    gating: Gating,
    recorded: Tensor | None,
    choices: Tensor,
    guard: LateBackwardGuard | None,
) -> _Router:
    route: _Router = router.forward

    def forward(hidden_states: Tensor) -> tuple[Tensor, ...]:
        output = route(hidden_states)
        # In older transformers, some routers return (logits, gates, experts) in reverse.
        order = 1 if output[0].is_floating_point() else -1
        if dense := len(output) == 2:  # (a gate for every expert, mostly 0; logits)
            scores, logits = output
            own = logits.topk(router.top_k).indices
            gates = scores.gather(1, own)
        else:
            logits, gates, own = output[::order]
        rows, length, _ = choices.shape
        if len(own) != rows * length:
            raise ValueError(f"the model got {len(own)} tokens, but routes for {rows} x {length}")
        choices.copy_(own.view(choices.shape))
        if guard:
            guard.see_router()
        if recorded is None:
            return output
        if _is_exact(route):
            return route(hidden_states, recorded)

        forced = recorded.to(own)
        # Keep the router's own gates where it chose the same experts, so that no bit changes.
        agrees = (forced.sort().values == own.sort().values).all(dim=1, keepdim=True)
        keep = agrees | (forced[:, :1] < 0)
        experts = torch.where(keep, own, forced)
        replayed = weigh(logits.float(), experts.long(), gating)
        gates = torch.where(keep, gates, replayed.to(gates.dtype))
        if dense:
            return torch.zeros_like(scores).scatter(1, experts, gates), logits
        return (logits, gates, experts)[::order]

    return forward


def _is_exact(route: _Router) -> bool:
    """Exact mode's routers take the recorded experts, and weigh them as the sampler does."""
    return hasattr(route, "takes_experts")


def _by_class(module: nn.Module, table: Mapping[str, _Value]) -> _Value | None:
    """Also looks up base classes, as FSDP2 and parametrizations swap in a subclass."""
    return next((table[c.__name__] for c in type(module).__mro__ if c.__name__ in table), None)


def _routers_by_layer(model: nn.Module) -> list[list[tuple[nn.Module, Gating]]]:
    """A layer has several routers when PEFT keeps a trainable copy beside the original."""
    layers: dict[int, list[tuple[nn.Module, Gating]]] = {}
    for name, module in model.named_modules():
        if (gating := _by_class(module, _GATINGS)) and (match := re.search(_LAYER, name)):
            layers.setdefault(int(match[1]), []).append((module, gating(module)))
    if not layers:
        known = ", ".join(_GATINGS)
        raise ValueError(f"{type(model).__name__} has no router that can be replayed ({known})")
    return [layers[index] for index in sorted(layers)]


def _check(routes: Tensor, layers: int, top_k: int, experts: int) -> None:
    if routes.ndim != 4 or routes.shape[2:] != (layers, top_k) or routes.is_floating_point():
        raise ValueError(
            f"routes must be integers of shape [batch, length, {layers}, {top_k}] for this model, "
            f"not {routes.dtype} of shape {list(routes.shape)}"
        )
    ranked = routes.sort().values
    in_range = (ranked[..., 0] >= 0) & (ranked[..., -1] <= experts - 1)
    valid = (in_range & (ranked.diff() > 0).all(dim=-1)) | (routes == -1).all(dim=-1)
    if not valid.all():
        where = (~valid).nonzero()[0].tolist()
        raise ValueError(
            f"routes{where} is {routes[tuple(where)].tolist()}: it must hold different experts "
            f"from 0 to {experts - 1}, or only -1"
        )
