"""Linear layers and norms: values from the sampler's kernels, gradients from torch.

Weights may be float32 masters. They are cast to the activations' dtype where they are used, and
autograd casts their gradients back.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from sampler_kernels import linear_ref, norm_ref
from sampler_kernels.backends import Kernels
from trainer_bridge.exact import lora
from trainer_bridge.exact.lora import Terms, dense_matmul


def recomputed(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], *inputs: Tensor | None
) -> Tensor:
    """`kernel(*inputs)`, with the gradients of `reference(*inputs)`. Only the inputs are kept."""
    result: Tensor = _Recomputed.apply(kernel, reference, *inputs)  # type: ignore[no-untyped-call]
    return result


def substituted(value: Tensor, reference: Tensor) -> Tensor:
    """`value`, with the gradients of `reference`, which it overwrites. Cheaper than a Function."""
    reference.data = value
    return reference


def linear(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
    terms: Terms | None = None,
) -> Tensor:
    inputs = x.flatten(0, -2), weight, bias, dtype, terms, *(terms.tensors() if terms else ())
    flat: Tensor = _Linear.apply(kernels, *inputs)  # type: ignore[no-untyped-call]
    return flat if x.dim() == 2 else flat.view(*x.shape[:-1], -1)


def gated_linear(kernels: Kernels, x: Tensor, gate_up: Tensor, terms: Terms | None) -> Tensor:
    def kernel(x: Tensor, weight: Tensor, *factors: Tensor) -> Tensor:
        return _gemm(kernels, x, weight, None, terms and terms.over(factors), gated=True)

    def reference(x: Tensor, weight: Tensor, *factors: Tensor) -> Tensor:
        addend = _side_by_side(terms.over(factors), x) if terms else None
        return linear_ref.linear(x, weight, gated=True, addend=addend)

    factors = terms.tensors() if terms else []
    flat = recomputed(kernel, reference, x.flatten(0, -2), gate_up.to(x.dtype), *factors)
    return flat.view(*x.shape[:-1], -1)


def _gemm(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, terms: Terms | None,
    **options: Any,
) -> Tensor:  # fmt: skip
    if not terms:
        return kernels.linear(x, weight, bias, **options)
    slot, tiles = lora.in_one_slot(terms.sizes, terms.factors), lora.every_row(kernels, x)
    return kernels.adapted_linear(x, weight, bias, slot, tiles, **options)


def _side_by_side(terms: Terms, x: Tensor) -> Tensor:
    parts = [x.new_zeros(()).expand(len(x), size) for size in terms.sizes]
    for part, factors in terms.factors.items():
        parts[part] = lora.term(dense_matmul, factors, x)
    return torch.cat(parts, 1)


def norm(kernels: Kernels, x: Tensor, weight: Tensor, eps: float, centered: bool) -> Tensor:
    gain = weight.to(x.dtype)
    with torch.no_grad():
        value = kernels.add_norm(x.flatten(0, -2), None, gain, eps, centered=centered)[1].view(
            x.shape
        )
    if not torch.is_grad_enabled():
        return value
    if centered:  # 1 + gain is not rounded.
        return substituted(value, norm_ref.rms_norm(x, gain, eps, centered))
    return substituted(value, functional.rms_norm(x, gain.shape, gain, eps))


class _Recomputed(Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Tensor], reference: Any, *inputs: Tensor) -> Tensor:
        ctx.reference = reference
        ctx.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        inputs: list[Any] = [
            x if x is None else x.detach().requires_grad_(needed)
            for x, needed in zip(ctx.saved_tensors, needs, strict=True)
        ]
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            output = ctx.reference(*inputs)
        grads = iter(torch.autograd.grad(output, list(compress(inputs, needs)), grad))
        return None, None, *(next(grads) if needed else None for needed in needs)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any,
        terms: Terms | None, *factors: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.terms = terms
        ctx.save_for_backward(x, weight, *factors)
        bias = None if bias is None else bias.to(x.dtype)
        options = {"dtype": dtype} if dtype else {}
        return _gemm(kernels, x, weight.to(x.dtype), bias, terms, **options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[1:4]
        grad = grad.to(x.dtype)
        d_x, d_factors = grad.mm(weight.to(x.dtype)) if needs_x else None, []
        if terms := ctx.terms and ctx.terms.over(saved):
            grads = grad.split_with_sizes(terms.sizes, 1)
            for part, factors in terms.factors.items():
                d_factors += lora.factor_gradients(dense_matmul, factors, x, grads[part])
                if d_x is not None:
                    d_x += lora.input_gradient(dense_matmul, factors, grads[part])
        return (
            None,
            d_x,
            grad.t().mm(x) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
            None,
            *d_factors,
        )
