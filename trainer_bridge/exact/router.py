"""A router: the sampler's choice and gates, with torch's gradient."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.router_ref import weigh
from trainer_bridge.exact.dense import substituted
from trainer_bridge.exact.support import Setup, refusal
from trainer_bridge.exact.weights import merged, whole


class Router:
    """Gives (logits, gates, experts), as most of transformers' routers do."""

    takes_experts = True
    """Tells `replay_routes` to pass its routes in, so that their gates are the sampler's too."""

    def __init__(self, setup: Setup, module: Any) -> None:
        self.setup, self.module = setup, module
        self.masters = self._linear().weight, self._bias()
        self.slots = torch.empty(0)

    def __call__(self, hidden_states: Tensor, forced: Tensor | None = None) -> tuple[Tensor, ...]:
        spec, x = self.setup.spec, hidden_states.flatten(0, -2)
        weight, bias = merged(self._linear()), self._bias()
        routes = torch.full((len(x), spec.top_k), -1, dtype=torch.int16, device=x.device)
        if forced is not None:
            routes.copy_(forced)
        if len(self.slots) != len(x):
            self.slots = torch.zeros(len(x), dtype=torch.int32, device=x.device)
        with torch.no_grad():
            wide_weight, wide_bias = map(_float32, (weight, bias), self.masters)
            routing = self.setup.kernels.route(
                x, wide_weight, routes, self.slots, spec.gating, wide_bias
            )
        chosen = routing.experts.long()
        added = None if bias is None or spec.gating.sigmoid else bias.to(x.dtype)
        logits = functional.linear(x, weight.to(x.dtype), added).float()
        return logits, substituted(routing.gates, weigh(logits, chosen, spec.gating)), chosen

    def _linear(self) -> Any:
        """The router itself for "mlp.gate.weight"; its child for "mlp.gate.child.weight"."""
        path = self.setup.spec.names.router[0].split(".")[2:-1]
        return reduce(getattr, path, self.module)

    def _bias(self) -> Tensor | None:
        name = self.setup.spec.names.router_bias
        return None if name is None else getattr(self.module, name.rpartition(".")[2])


class DenseRouter(Router):
    """Gives (gates, logits, experts): transformers records the second result as the logits."""

    def __call__(self, hidden_states: Tensor, forced: Tensor | None = None) -> tuple[Tensor, ...]:
        logits, gates, chosen = super().__call__(hidden_states, forced)
        return gates, logits, chosen


def _float32(in_use: Tensor | None, master: Any) -> Tensor | None:
    """FSDP2 gathers weights in 16 bits, but the sampler routes with the float32 master."""
    if in_use is None:
        return None
    if in_use.itemsize >= master.itemsize:
        return whole(in_use).float()
    if not hasattr(master, "full_tensor"):
        raise refusal("a router narrowed after make_exact: call it after fully_shard")
    gathered: Tensor = master.detach().full_tensor()
    return gathered.to(in_use.device).float()
