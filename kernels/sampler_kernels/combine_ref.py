"""The weighted sum of a token's experts in torch."""

import torch
from torch import Tensor

from sampler_kernels.operands import Mix


def combine(mix: Mix, dtype: torch.dtype | None = None) -> Tensor:
    gates = mix.gates[..., None]
    terms = torch.where(gates == 0, 0, mix.terms * gates)
    wide = torch.float64 if dtype == torch.float64 else None
    return terms.sum(1, dtype=wide).to(dtype or mix.terms.dtype)
