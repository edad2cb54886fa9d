"""Dense products in torch."""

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
    out = functional.linear(x, weight).to(dtype or x.dtype)
    if gated:
        gate, up = out.chunk(2, dim=-1)
        out = functional.silu(gate) * up
    if scale != 1:
        out = out * scale
    return out if bias is None else out + bias
