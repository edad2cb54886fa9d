"""Routing in torch."""

import torch
from torch import Tensor

from sampler_kernels.operands import Routing


def route(
    x: Tensor,
    weight: Tensor,
    routes: Tensor,
    slots: Tensor,
    *,
    renormalize: bool,
    local_ids: Tensor | None = None,
) -> Routing:
    logits = x.to(weight.dtype) @ weight.T
    chosen = torch.where(routes >= 0, routes, logits.topk(routes.shape[1]).indices)
    routes.copy_(chosen)
    if renormalize:
        gates = logits.gather(1, chosen).softmax(-1)
    else:
        gates = logits.softmax(-1).gather(1, chosen)
    local = chosen if local_ids is None else local_ids[chosen]
    here = (slots >= 0)[:, None] & (local >= 0)
    return Routing(torch.where(here, local, -1).int(), torch.where(here, gates, 0))
