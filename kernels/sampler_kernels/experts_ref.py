"""The experts in torch: a loop over them, or torch's grouped product."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.linear_ref import linear
from sampler_kernels.operands import Mix, Routing


def experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Mix:
    tokens, top_k = routing.gates.shape
    order, ends = _sort_pairs(routing, len(gate_up))
    terms = x.new_empty((tokens * top_k, down.shape[1]))
    for expert, pairs in enumerate(order.tensor_split(ends.tolist())[:-1]):
        if len(pairs):
            inner = linear(x[pairs // top_k], gate_up[expert], gated=True)
            terms[pairs] = linear(inner, down[expert])
    return Mix(terms.view(tokens, top_k, -1), routing.gates)


def grouped_mm_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Mix:
    tokens, top_k = routing.gates.shape
    order, ends = _sort_pairs(routing, len(gate_up))
    gate, up = functional.grouped_mm(x[order // top_k], gate_up.mT, offs=ends).chunk(2, dim=-1)
    in_order = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    terms = torch.empty_like(in_order).index_copy_(0, order, in_order)
    return Mix(terms.view(tokens, top_k, -1), routing.gates)


def _sort_pairs(routing: Routing, count: int) -> tuple[Tensor, Tensor]:
    """Pairs in order of expert, unrouted ones last, and where each expert's pairs end."""
    ids, order = torch.where(routing.experts < 0, count, routing.experts).flatten().sort()
    every = torch.arange(count, dtype=ids.dtype, device=ids.device)
    return order, torch.searchsorted(ids, every, right=True, out_int32=True)
