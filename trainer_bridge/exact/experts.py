"""The experts: the sampler's forward, and torch's grouped GEMMs backward.

Stacks are [experts, outputs, inputs] here, which may be a transposed view of the parameter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from sampler_kernels.experts_ref import gates_first
from sampler_kernels.linear_ref import swiglu
from sampler_kernels.lora_operands import ExpertAdapters, Lora
from sampler_kernels.operands import ExpertExtras, Routing
from sampler_specs.lora import with_gates_first
from sampler_specs.spec import ModelSpec
from trainer_bridge.exact import lora
from trainer_bridge.exact.lora import Terms
from trainer_bridge.exact.support import Setup


def experts(
    setup: Setup, terms: Terms | None, x: Tensor, chosen: Tensor, gates: Tensor,
    *parameters: Tensor | None,
) -> Tensor:  # fmt: skip
    """`parameters` are the stacks gate_up and down, and their biases or None."""
    inputs = x, chosen, gates, *parameters, *(terms.tensors() if terms else ())
    mixed: Tensor = _Experts.apply(setup, terms, *inputs)  # type: ignore[no-untyped-call]
    return mixed


def _in_one_slot(spec: ModelSpec, terms: Terms, x: Tensor) -> ExpertAdapters:
    stacks = []
    for which, (outputs, inputs) in enumerate(spec.expert_shapes):
        if factors := terms.factors.get(which):
            factors = factors if which else with_gates_first(spec, factors)
            stacks.append(lora.in_one_slot([outputs], {0: factors}))
        else:
            stacks.append(Lora.empty(x, spec.num_experts, 1, 1, inputs, [outputs]))
    return ExpertAdapters(x.new_zeros(len(x), dtype=torch.int32), *stacks)


class _Experts(Function):
    """To save memory, the backward pass recomputes all activations of (token, expert) pairs."""

    @staticmethod
    def forward(
        ctx: Any, setup: Setup, terms: Terms | None, x: Tensor, chosen: Tensor, gates: Tensor,
        *parameters: Any,
    ) -> Tensor:  # fmt: skip
        spec = setup.spec
        # Group the pairs by expert again: replay may have changed the router's choice.
        ids, order = chosen.flatten().short().sort()
        every = torch.arange(spec.num_experts + 1, dtype=ids.dtype, device=x.device)
        bounds = torch.searchsorted(ids, every, out_int32=True)
        # Row e starts at expert e's sorted pairs. The kernel ignores what is past its count.
        padded = bounds.new_empty(len(order) + len(x))
        padded[: len(order)] = order
        pairs = padded.unfold(0, len(x), 1).index_select(0, bounds[:-1])
        routing = Routing(chosen, gates.contiguous(), bounds.diff(), pairs)
        ctx.setup, ctx.terms = setup, terms
        ctx.save_for_backward(x, chosen, gates, order, bounds[1:].clone(), *parameters)

        cast: list[Any] = [p if p is None else p.to(x.dtype) for p in parameters[:4]]
        gate_up, down, gate_up_bias, down_bias = cast
        gate_up = gates_first(gate_up, spec.interleaved_experts)
        gate_up, gate_up_scales = setup.expert_format.pack(gate_up.contiguous())
        down, down_scales = setup.expert_format.pack(down.contiguous())
        if gate_up_bias is not None:
            gate_up_bias = gates_first(gate_up_bias, spec.interleaved_experts)
        extras = ExpertExtras(
            gate_up_bias, down_bias, gate_up_scales, down_scales,
            spec.activation, spec.gates_scale_input,
        )  # fmt: skip
        adapters = _in_one_slot(spec, terms, x) if terms else None
        mix = setup.kernels.moe.experts(x, routing, gate_up, down, extras, adapters=adapters)
        return setup.kernels.combine(mix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, chosen, gates, order, ends, gate_up, down, gate_up_bias, down_bias, *saved = (
            ctx.saved_tensors
        )
        needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = ctx.needs_input_grad[5:9]
        factors = ctx.terms.over(saved).factors if ctx.terms else {}
        on_gate_up, on_down, d_factors = factors.get(0), factors.get(1), {}
        setup: Setup = ctx.setup
        spec, (tokens, top_k) = setup.spec, gates.shape
        owners = order // top_k
        unsort = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        shares = gates.flatten()[order, None].to(x.dtype)
        on_input = spec.gates_scale_input

        def as_used(stack: Tensor) -> Tensor:
            """Straight-through estimator: gradients are taken at the quantized weights."""
            return setup.expert_format.round(stack.to(x.dtype))

        def grouped(left: Tensor, right: Tensor) -> Tensor:
            return functional.grouped_mm(left, right, offs=ends)

        def stack_gradient(d_outputs: Tensor, inputs: Tensor) -> Tensor:
            if spec.transposed_experts:  # Match the parameter's strides, to avoid a copy.
                return grouped(inputs.T, d_outputs).mT
            return grouped(d_outputs.T, inputs)

        gate_up, xs, grads = as_used(gate_up), x[owners], grad[owners]
        if on_input:
            xs *= shares
        both = grouped(xs, gate_up.mT)
        if on_gate_up:
            both += lora.term(grouped, on_gate_up, xs)
        if gate_up_bias is not None:
            both += gate_up_bias.to(x.dtype)[chosen.flatten()[order]]
        inner, through_activation = _activate(spec, both)
        d_inner = grouped(grads, as_used(down))
        if on_down:
            d_inner += lora.input_gradient(grouped, on_down, grads)
        if not on_input:
            # Apply the gates to the activations, so that the down GEMM need not be run again.
            d_shares = (d_inner * inner).sum(dim=1, dtype=torch.float32)
            inner *= shares
            d_inner *= shares
        d_down = stack_gradient(grads, inner) if needs_down else None
        if on_down:
            d_factors[1] = lora.factor_gradients(grouped, on_down, inner, grads)
        del grads, inner

        d_both = through_activation(d_inner)
        d_gate_up = stack_gradient(d_both, xs) if needs_gate_up else None
        if on_gate_up:
            d_factors[0] = lora.factor_gradients(grouped, on_gate_up, xs, d_both)
        del xs, both, through_activation, d_inner
        d_xs = grouped(d_both, gate_up)
        if on_gate_up:
            d_xs += lora.input_gradient(grouped, on_gate_up, d_both)
        if on_input:
            d_shares = (d_xs * x[owners]).sum(dim=1, dtype=torch.float32)
            d_xs *= shares
        d_x = d_xs[unsort].view(tokens, top_k, -1).sum(dim=1)
        d_gates = d_shares[unsort].view(tokens, top_k)

        d_gate_up_bias = d_down_bias = None
        if needs_gate_up_bias:
            members = d_both.new_zeros((len(order), len(ends)))
            d_gate_up_bias = members.scatter_(1, chosen.flatten()[order, None], 1).T @ d_both
        if down_bias is not None:
            d_gates += (grad @ down_bias.to(x.dtype).T).gather(1, chosen)
        if needs_down_bias:
            every_gate = gates.new_zeros((tokens, len(ends))).scatter_(1, chosen, gates)
            d_down_bias = every_gate.to(x.dtype).T @ grad
        d_parameters = d_gate_up, d_down, d_gate_up_bias, d_down_bias
        d_saved = (gradient for which in factors for gradient in d_factors[which])
        return None, None, d_x, None, d_gates, *d_parameters, *d_saved


def _activate(spec: ModelSpec, both: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The activation of `both` (gate and up), and its backward, which may overwrite its input."""
    if spec.activation or spec.interleaved_experts:
        with torch.enable_grad():
            ordered = gates_first(both.requires_grad_(), spec.interleaved_experts)
            inner = swiglu(ordered, spec.activation)
        return inner.detach(), lambda d_inner: torch.autograd.grad(inner, both, d_inner)[0]

    gate, up = both.chunk(2, dim=1)
    active = functional.silu(gate)

    def backward(d_inner: Tensor) -> Tensor:
        """Autograd would compute the halves apart, and then copy them together."""
        d_both = torch.empty_like(both)
        d_gate, d_up = d_both.chunk(2, dim=1)
        torch.mul(d_inner, active, out=d_up)
        torch.ops.aten.silu_backward(d_inner.mul_(up), gate, grad_input=d_gate)
        return d_both

    return active * up, backward
