"""RMS norm, fused with the residual sum and the experts' combine before it.

Values are rounded to the model's dtype wherever transformers rounds them, so a model that takes
these steps one by one gets the same bits.
"""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.combine import exact_sum
from sampler_kernels.launch import await_inputs, jit, launch, next_power_of_2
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
    """residual + (delta + shared) * scale, and its norm; both [T, H].

    `centered` is as in `HeadNorms`. `shared` is the result of a shared expert.
    """
    (tokens, hidden), (stride, step) = residual.shape, residual.stride()
    # Only aligned rows are read in place: the order of a row's sum depends on their alignment.
    if step != 1 or (hidden | stride | int(residual.storage_offset())) % 16:
        residual, stride = residual.contiguous(), hidden
    normed = residual.new_empty(residual.shape)
    summed = residual if delta is None else torch.empty_like(normed)
    terms, gates = delta if isinstance(delta, Mix) else (delta, None)
    block = next_power_of_2(hidden)
    launch(
        _add_norm, (tokens,),
        residual, terms if terms is None else terms.contiguous(), gates, shared, weight, summed,
        normed, eps, scale, HIDDEN=hidden, STRIDE=stride, BLOCK=block, CENTERED=centered,
        TOP_K=0 if gates is None else gates.shape[1], num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return summed, normed


@jit
def _add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    gates: tl.tensor,
    shared: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    eps: tl.float32,
    scale: tl.float32,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    CENTERED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = token * HIDDEN + cols, cols < HIDDEN
    dtype: tl.constexpr = residual.dtype.element_ty
    gain = tl.load(weight + cols, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    x = tl.load(residual + token * STRIDE + cols, inside, 0.0).to(tl.float32)
    if delta is not None:
        if gates is None:
            change = tl.load(delta + at, inside, 0.0).to(tl.float32)
        else:
            change = exact_sum(delta, gates, token, cols, HIDDEN, TOP_K).to(tl.float32)
        if shared is not None:
            change = rounded(change, dtype) + tl.load(shared + at, inside, 0.0).to(tl.float32)
        x = rounded(x + rounded(rounded(change, dtype) * scale, dtype), dtype)
        tl.store(summed + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + eps)
    tl.store(normed + at, gained(x, gain, dtype, CENTERED), inside)


@jit
def gained(x: tl.tensor, gain: tl.tensor, dtype: tl.constexpr, CENTERED: tl.constexpr) -> tl.tensor:
    return x * (1 + gain) if CENTERED else rounded(x, dtype) * gain


@jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype).to(tl.float32)
