"""Routing and the experts: the sampler's forward, and torch's grouped products backward."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from sampler_kernels.backends import Kernels
from sampler_kernels.operands import Routing


def route(
    kernels: Kernels, x: Tensor, weight: Tensor, master: Tensor, routes: Tensor, renormalize: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """(logits, gates, experts). `master` decides the bits, and `weight` gets the gradient.

    `routes` is [T, K] int16, with -1 where the router chooses.
    """
    with torch.no_grad():
        slots = torch.zeros(len(x), dtype=torch.int32, device=x.device)
        routing = kernels.route(x, master.float(), routes, slots, renormalize=renormalize)
    chosen = routing.experts.long()
    logits = functional.linear(x, weight.to(x.dtype)).float()
    if renormalize:
        gates = logits.gather(1, chosen).softmax(dim=1)
    else:
        gates = logits.softmax(dim=1).gather(1, chosen)
    # The bracket is exactly zero, and carries the gradient.
    return logits, routing.gates + (gates - gates.detach()), chosen


def experts(
    kernels: Kernels, x: Tensor, chosen: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    mixed: Tensor = _Experts.apply(kernels, x, chosen, gates, gate_up, down)  # type: ignore[no-untyped-call]
    return mixed


class _Experts(Function):
    """Keeps nothing that has a row per (token, expert) pair but the pairs' order."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        x: Tensor,
        chosen: Tensor,
        gates: Tensor,
        gate_up: Tensor,
        down: Tensor,
    ) -> Tensor:
        # The lists are made here, not taken from the router, since replay may change its choice.
        ids, order = chosen.flatten().short().sort()
        every = torch.arange(len(down) + 1, dtype=ids.dtype, device=x.device)
        bounds = torch.searchsorted(ids, every, out_int32=True)
        # Each expert's list is a window on the sorted pairs; the kernel reads only its count.
        windows = functional.pad(order.int(), (0, len(x))).unfold(0, len(x), 1)
        pairs = windows.index_select(0, bounds[:-1])
        routing = Routing(chosen.int(), gates.contiguous(), bounds.diff(), pairs)
        ctx.save_for_backward(x, gates, gate_up, down, order, bounds[1:].clone())
        mix = kernels.moe.experts(x, routing, gate_up.to(x.dtype), down.to(x.dtype))
        return kernels.combine(mix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, gate_up, down, order, ends = ctx.saved_tensors
        *_, needs_gate_up, needs_down = ctx.needs_input_grad
        tokens, top_k = gates.shape
        owners = order // top_k
        unsort = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        shares = gates.flatten()[order, None].to(x.dtype)

        def grouped(left: Tensor, right: Tensor) -> Tensor:
            return functional.grouped_mm(left, right, offs=ends)

        gate_up, xs, grads = gate_up.to(x.dtype), x[owners], grad[owners]
        gate, up = grouped(xs, gate_up.mT).chunk(2, dim=1)
        active = functional.silu(gate)
        inner = active * up
        # Weighting the narrow inner rows, not the outputs, saves computing the outputs again.
        d_inner = grouped(grads, down.to(x.dtype))
        d_gates = (d_inner * inner).sum(dim=1, dtype=torch.float32)[unsort].view(tokens, top_k)
        d_down = grouped(grads.T, inner.mul_(shares)) if needs_down else None
        del grads, inner

        d_inner *= shares
        d_both = d_inner.new_empty((len(order), gate_up.shape[1]))
        d_gate, d_up = d_both.chunk(2, dim=1)
        torch.mul(d_inner, active, out=d_up)
        torch.ops.aten.silu_backward(d_inner.mul_(up), gate, grad_input=d_gate)
        d_gate_up = grouped(d_both.T, xs) if needs_gate_up else None
        del xs, gate, up, active, d_inner
        d_x = grouped(d_both, gate_up)[unsort].view(tokens, top_k, -1).sum(dim=1)
        return None, d_x, None, d_gates, d_gate_up, d_down
