"""Routing in torch."""

import torch
from torch import Tensor

from sampler_kernels.operands import Routing
from sampler_kernels.variants import Gating


def route(
    x: Tensor,
    weight: Tensor,
    routes: Tensor,
    slots: Tensor,
    gating: Gating,
    bias: Tensor | None = None,
    local_ids: Tensor | None = None,
) -> Routing:
    logits = x.to(weight.dtype) @ weight.T
    if bias is not None and not gating.sigmoid:
        logits = logits + bias
    scores = logits.sigmoid() + bias if bias is not None and gating.sigmoid else logits
    if gating.top_groups < gating.groups:
        grouped = scores.unflatten(1, (gating.groups, -1))
        merits = grouped.topk(2).values.sum(-1)
        left_out = merits.topk(gating.groups - gating.top_groups, largest=False).indices
        penalties = torch.zeros_like(merits).scatter(1, left_out, -torch.inf)
        scores = (grouped + penalties[..., None]).flatten(1)
    chosen = torch.where(routes >= 0, routes, scores.topk(routes.shape[1]).indices)
    routes.copy_(chosen)
    gates = weigh(logits, chosen, gating)
    local = chosen if local_ids is None else local_ids[chosen]
    here = (slots >= 0)[:, None] & (local >= 0)
    return Routing(torch.where(here, local, -1).int(), torch.where(here, gates, 0))


def weigh(logits: Tensor, chosen: Tensor, gating: Gating) -> Tensor:
    """The gates [T, K] of the `chosen` experts."""
    if gating.sigmoid:
        gates = logits.gather(1, chosen).sigmoid()
        if gating.renormalize:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    elif gating.renormalize:
        gates = logits.gather(1, chosen).softmax(-1)
    else:
        gates = logits.softmax(-1).gather(1, chosen)
    return gates if gating.scale == 1 else gates * gating.scale
