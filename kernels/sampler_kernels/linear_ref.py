"""Dense GEMMs in torch."""

import torch
from torch import Tensor
from torch.nn import functional


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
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
        gate, up = out.chunk(2, dim=-1)
        out = functional.silu(gate) * up
    if scale != 1:
        out = out * scale
    return out if bias is None else out + bias
