"""One output tile of a GEMM: the inner loop that dense layers and experts share."""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sampler_kernels.launch import is_hopper_or_later, jit
from sampler_kernels.tiles import Gemm, Tile
from sampler_kernels.weight_tiles import load_rows, load_weights, locate_weights


def tile_arguments(weight: Tensor, gemm: Gemm, tile: Tile) -> dict[str, Any]:
    """What a kernel needs to call `gemm_tile`."""
    tma = tile.tma and is_hopper_or_later()
    weight = gemm.format.kernel_view(weight)
    matrix = weight.view(-1, weight.shape[-1])
    block = [tile.cols, tile.depth // gemm.format.inputs_per_column]
    return {
        "weight": TensorDescriptor.from_tensor(matrix, block) if tma else weight,
        "COLS": gemm.cols,
        "DEPTH": gemm.depth,
        "GATED": gemm.gated,
        "TILE_ROWS": tile.rows,
        "TILE_COLS": tile.cols,
        "TILE_DEPTH": tile.depth,
        "SWAP": tile.swap,
        "TMA": tma,
        "HOPPER": is_hopper_or_later(),
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


@jit
def _accumulate(total: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        total = tl.dot(w, x.T, total, input_precision="ieee")
    else:
        total = tl.dot(x, w.T, total, input_precision="ieee")
    return total


@jit
def gemm_tile(
    x: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    expert: tl.tensor,
    first_col: tl.tensor,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    TMA: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Two float32 accumulators [TILE_ROWS, TILE_COLS], for the `x_rows` that `live` marks.

    Without `live`, x is a TMA descriptor and `x_rows` the first of consecutive rows.
    A gated weight has COLS gate rows and then COLS up rows; otherwise the second result is zero.
    """
    first = expert * (COLS * (1 + GATED)) + first_col
    rows = locate_weights(weight, first, TILE_COLS, DEPTH, TMA)
    inside = first_col + tl.arange(0, TILE_COLS) < COLS
    total = tl.zeros((TILE_COLS, TILE_ROWS) if SWAP else (TILE_ROWS, TILE_COLS), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, DEPTH, TILE_DEPTH):
        if live is None:
            xs = x.load([x_rows, start])
        else:
            xs = load_rows(x + x_rows.to(tl.int64) * DEPTH, live, start, DEPTH, TILE_DEPTH)
        w = load_weights(weight, rows, inside, start, 0, xs.dtype, DEPTH, TILE_DEPTH, TMA, HOPPER)
        total = _accumulate(total, xs, w, SWAP)
        if GATED:
            w = load_weights(
                weight, rows, inside, start, COLS, xs.dtype, DEPTH, TILE_DEPTH, TMA, HOPPER
            )
            up = _accumulate(up, xs, w, SWAP)
    if SWAP:
        total, up = total.T, up.T
    return total, up


@jit
def swiglu(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """`ClampedSwiglu` if there is a LIMIT."""
    if LIMIT is None:
        return tl.fdiv(gate, 1 + tl.exp(-gate)) * up
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # Unlike `minimum`, this keeps a NaN.
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        return tl.fdiv(gate, 1 + tl.exp(-ALPHA * gate)) * (up + 1)
