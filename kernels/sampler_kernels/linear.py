"""Dense GEMMs."""

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sampler_kernels.gemm import add_after_dot, gemm_tile, swiglu, tile_arguments
from sampler_kernels.launch import await_inputs, cdiv, jit, launch
from sampler_kernels.tiles import Gemm, Tile, choose_tile, row_bucket


def aligned_width(cols: int) -> int:
    """The row stride of an output, padded so that every row allows vectorized accesses."""
    return -(-cols // 16) * 16


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    scale: float = 1.0,
    dtype: torch.dtype | None = None,
    addend: Tensor | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """(x @ weight.T) * scale + bias, or silu(gate) * up of the weight's two halves.

    A gated GEMM adds `addend` [T, 2 I] to gate and up first.
    """
    rows, depth = x.shape
    gemm = Gemm(weight.shape[0] // (1 + gated), depth, gated)
    tile = tile or choose_tile(gemm, row_bucket(rows), x.dtype)
    width = aligned_width(gemm.cols)
    out = x.new_empty((rows, width), dtype=dtype)
    arguments = tile_arguments(weight, gemm, tile)
    x = x.contiguous()
    source = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if arguments["TMA"] else x
    grid = (cdiv(rows, tile.rows) * cdiv(gemm.cols, tile.cols),)
    launch(_linear, grid, source, bias, addend, out, rows, scale, WIDTH=width, **arguments)
    return out if width == gemm.cols else out[:, : gemm.cols]


@jit
def _linear(
    x: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    row_count: tl.int32,
    scale: tl.float32,
    weight: tl.tensor,
    second_plane: tl.tensor,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    TMA: tl.constexpr,
    HOPPER: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Programs sweep the columns in bands of 16 row tiles, so that both operands stay in L2.
    band_size = 16 * tl.cdiv(COLS, TILE_COLS)
    band, within = tl.program_id(0) // band_size, tl.program_id(0) % band_size
    height = tl.minimum(16, tl.cdiv(row_count, TILE_ROWS) - 16 * band)
    row_tile, first_col = 16 * band + within % height, within // height * TILE_COLS
    await_inputs(OVERLAP)

    # Shift the last row tile back to overlap its neighbour: TMA is slow beyond a tensor's end.
    first_row = tl.maximum(tl.minimum(row_tile * TILE_ROWS, row_count - TILE_ROWS), 0)
    rows = first_row + tl.arange(0, TILE_ROWS)
    cols = first_col + tl.arange(0, TILE_COLS)
    live = (rows >= row_tile * TILE_ROWS) & (rows < row_count)
    total, up = gemm_tile(
        x, first_row if TMA else rows, None if TMA else live, weight, second_plane, 0, first_col,
        COLS, DEPTH, GATED, TILE_ROWS, TILE_COLS, TILE_DEPTH, SWAP, TMA, HOPPER,
    )  # fmt: skip
    if GATED:
        if addend is not None:
            terms = addend + rows.to(tl.int64)[:, None] * (2 * COLS) + cols
            wanted = live[:, None] & (cols < COLS)
            total = add_after_dot(total, tl.load(terms, wanted, 0.0))
            up = add_after_dot(up, tl.load(terms + COLS, wanted, 0.0))
        total = swiglu(total, up, None, None)
    total *= scale
    if bias is not None:
        total += tl.load(bias + cols, cols < COLS, 0.0).to(tl.float32)[None, :]
    tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + cols, total, live[:, None] & (cols < WIDTH))
