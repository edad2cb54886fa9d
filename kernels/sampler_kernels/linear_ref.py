"""Dense GEMMs in torch."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.operands import ClampedSwiglu


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    dtype = dtype or x.dtype
    if x.is_cpu and x.itemsize == 2 and len(x) > 4:  # Most CPUs only emulate 16-bit GEMMs.
        x, weight = x.float(), weight.float()
    if x.is_cpu and x.dim() == 2 and 1 < len(x) <= 128:
        # Swap-AB pays on a CPU too: with few rows, BLAS is faster with the weights on the left.
        out = (weight @ x.T).T.contiguous().to(dtype)
    else:
        out = functional.linear(x, weight).to(dtype)
    if gated:
        out = swiglu(out if addend is None else out + addend)
    if scale != 1:
        out = out * scale
    return out if bias is None else out + bias


def swiglu(gate_and_up: Tensor, clamped: ClampedSwiglu | None = None) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    if clamped is None:
        return functional.silu(gate) * up
    gate, up = gate.clamp(max=clamped.limit), up.clamp(-clamped.limit, clamped.limit)
    return gate * (clamped.alpha * gate).sigmoid() * (up + 1)
