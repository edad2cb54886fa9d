"""The residual sum and RMS norm in torch."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.combine_ref import combine
from sampler_kernels.operands import Mix


def add_norm(
    residual: Tensor,
    delta: Tensor | Mix | None,
    weight: Tensor,
    eps: float,
    scale: float = 1.0,
    centered: bool = False,
    shared: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if delta is not None:
        change = combine(delta) if isinstance(delta, Mix) else delta
        residual = residual + (change if shared is None else change + shared) * scale
    return residual, rms_norm(residual, weight, eps, centered)


def rms_norm(x: Tensor, weight: Tensor, eps: float, centered: bool = False) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if centered:
        return functional.rms_norm(wide, weight.shape, 1 + weight.to(wide.dtype), eps).to(x.dtype)
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return weight * wide.to(x.dtype)
