"""The weighted sum of a token's experts, exact and therefore the same in any order.

Each term is rounded to a multiple of 2**-31 and added in float64, which is exact while the sum
stays under 2**22. Devices that hold different experts can add their float64 sums in any way.
"""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, cdiv, jit, launch
from sampler_kernels.operands import Mix


def combine(mix: Mix, dtype: torch.dtype | None = None) -> Tensor:
    """[T, H]. A float64 result is the exact sum; cast it to float32 first, then to 16 bits."""
    tokens, top_k, hidden = mix.terms.shape
    out = mix.terms.new_empty((tokens, hidden), dtype=dtype)
    grid = (tokens, cdiv(hidden, 1024))
    launch(_combine, grid, mix.terms, mix.gates, out, HIDDEN=hidden, TOP_K=top_k)
    return out


@jit
def exact_sum(
    terms: tl.tensor,
    gates: tl.tensor,
    token: tl.tensor,
    cols: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(cols.shape, tl.float64)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        gate = tl.load(gates + pair)
        term = tl.load(terms + pair * HIDDEN + cols, cols < HIDDEN, 0.0).to(tl.float32)
        term = tl.where(gate == 0, 0.0, term * gate)
        # Larger values are multiples of 2**-31 already.
        term = tl.where(tl.abs(term) < 2.0**-8, (term + 3 * 2.0**-8) - 3 * 2.0**-8, term)
        total += term.to(tl.float64)
    return total


@jit
def _combine(
    terms: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    await_inputs(OVERLAP)
    total = exact_sum(terms, gates, token, cols, HIDDEN, TOP_K)
    if out.dtype.element_ty != tl.float64:
        total = total.to(tl.float32)
    tl.store(out + token * HIDDEN + cols, total, cols < HIDDEN)
