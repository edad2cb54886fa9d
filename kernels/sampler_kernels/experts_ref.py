"""The experts in torch: a loop over them, or torch's grouped GEMM."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.formats import format_stored_as
from sampler_kernels.formats.base import Packed
from sampler_kernels.linear_ref import linear, swiglu
from sampler_kernels.lora_operands import ExpertAdapters, neutral_addend
from sampler_kernels.lora_ref import add_lora, group_by_adapter
from sampler_kernels.operands import ExpertExtras, Mix, Routing


def experts(
    x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, extras: ExpertExtras | None = None,
    *, adapters: ExpertAdapters | None = None,
) -> Mix:  # fmt: skip
    extras = extras or ExpertExtras()
    tokens, top_k = routing.gates.shape
    order, ends = sort_pairs(routing, len(gate_up))
    terms = x.new_empty((tokens * top_k, down.shape[1]))
    if adapters:
        tiles = group_by_adapter(adapters.rows, len(adapters.down.ranks), routing)
        addend = neutral_addend(x, len(terms), gate_up.shape[1])
        add_lora(addend, x, adapters.gate_up, tiles)
        if extras.scale_input:
            addend *= routing.gates.view(-1, 1)
        inners = x.new_empty((len(terms), gate_up.shape[1] // 2))
    for expert, pairs in enumerate(order.tensor_split(ends.tolist())[:-1]):
        if len(pairs):
            rows = x[pairs // top_k]
            if extras.scale_input:
                rows *= routing.gates.flatten()[pairs, None]
            both = _expert_linear(rows, expert, gate_up, extras.gate_up_scales, extras.gate_up_bias)
            inner = swiglu(both + addend[pairs] if adapters else both, extras.activation)
            if adapters:
                inners[pairs] = inner
            terms[pairs] = _expert_linear(inner, expert, down, extras.down_scales, extras.down_bias)
    if adapters:
        add_lora(terms, inners, adapters.down, tiles)
    gates = routing.gates.sign() if extras.scale_input else routing.gates
    return Mix(terms.view(tokens, top_k, -1), gates)


def gates_first(tensor: Tensor, interleaved: bool) -> Tensor:
    """Reorders axis 1 from gate, up, gate, up, ... to the kernels' all gates, then all ups."""
    if not interleaved:
        return tensor
    return torch.unflatten(tensor, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _expert_linear(
    x: Tensor, expert: int, stack: Tensor, scales: Tensor | None, bias: Tensor | None
) -> Tensor:
    packed = Packed(stack[expert], None if scales is None else scales[expert])
    weight = format_stored_as(stack.dtype).unpack(packed, x.dtype)
    return linear(x, weight, None if bias is None else bias[expert])


def grouped_mm_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Mix:
    tokens, top_k = routing.gates.shape
    order, ends = sort_pairs(routing, len(gate_up))
    inner = swiglu(functional.grouped_mm(x[order // top_k], gate_up.mT, offs=ends))
    in_order = functional.grouped_mm(inner, down.mT, offs=ends)
    terms = torch.empty_like(in_order).index_copy_(0, order, in_order)
    return Mix(terms.view(tokens, top_k, -1), routing.gates)


def sort_pairs(routing: Routing, count: int) -> tuple[Tensor, Tensor]:
    """Pairs in order of expert, unrouted ones last, and where each expert's pairs end."""
    ids, order = torch.where(routing.experts < 0, count, routing.experts).flatten().sort()
    every = torch.arange(count, dtype=ids.dtype, device=ids.device)
    return order, torch.searchsorted(ids, every, right=True, out_int32=True)
