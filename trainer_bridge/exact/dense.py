"""Linear layers and norms: values from the sampler's kernels, gradients from torch.

Weights may be float32 masters. They are cast to the activations' dtype where they are used, and
autograd casts their gradients back.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable
from torch.nn import functional

from sampler_kernels import linear_ref, norm_ref
from sampler_kernels.backends import Kernels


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
) -> Tensor:
    flat: Tensor = _Linear.apply(kernels, x.flatten(0, -2), weight, bias, dtype)  # type: ignore[no-untyped-call]
    return flat if x.dim() == 2 else flat.view(*x.shape[:-1], -1)


def gated_linear(kernels: Kernels, x: Tensor, gate_up: Tensor) -> Tensor:
    kernel, reference = (partial(f, gated=True) for f in (kernels.linear, linear_ref.linear))
    flat = recomputed(kernel, reference, x.flatten(0, -2), gate_up.to(x.dtype))
    return flat.view(*x.shape[:-1], -1)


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
        ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        bias = None if bias is None else bias.to(x.dtype)
        return kernels.linear(x, weight.to(x.dtype), bias, dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = grad.to(x.dtype)
        return (
            None,
            grad.mm(weight.to(x.dtype)) if needs_x else None,
            grad.t().mm(x) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )
