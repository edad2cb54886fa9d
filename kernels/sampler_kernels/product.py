"""One tile of a matrix product: the inner loop that dense layers and experts share."""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sampler_kernels.launch import is_hopper_or_later, jit
from sampler_kernels.tiles import Product, Tile


def tile_arguments(weight: Tensor, product: Product, tile: Tile) -> dict[str, Any]:
    """What a kernel needs to call `tile_product`."""
    tma = tile.tma and is_hopper_or_later()
    matrix = weight.view(-1, product.depth)
    return {
        "weight": TensorDescriptor.from_tensor(matrix, [tile.cols, tile.depth]) if tma else weight,
        "COLS": product.cols,
        "DEPTH": product.depth,
        "GATED": product.gated,
        "TILE_ROWS": tile.rows,
        "TILE_COLS": tile.cols,
        "TILE_DEPTH": tile.depth,
        "SWAP": tile.swap,
        "TMA": tma,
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
def _load_rows(
    rows: tl.tensor, live: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    inner = start + tl.arange(0, TILE)[None, :]
    mask = live[:, None]
    if DEPTH % TILE != 0:
        mask = mask & (inner < DEPTH)
    return tl.load(rows[:, None] + inner, mask, 0.0)


@jit
def tile_product(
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
) -> tl.tensor:
    """[TILE_ROWS, TILE_COLS] float32, for the `live` ones of `x_rows`.

    Without `live`, x is a TMA descriptor and `x_rows` the first of consecutive rows.
    A gated weight has COLS gate rows and then COLS up rows, and gives silu(gate) * up.
    """
    first = expert * (COLS * (1 + GATED)) + first_col
    if not TMA:
        cols = tl.arange(0, TILE_COLS)
        w_rows = weight + (first + cols).to(tl.int64) * DEPTH
        inside = first_col + cols < COLS
    total = tl.zeros((TILE_COLS, TILE_ROWS) if SWAP else (TILE_ROWS, TILE_COLS), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, DEPTH, TILE_DEPTH):
        if live is None:
            xs = x.load([x_rows, start])
        else:
            xs = _load_rows(x + x_rows.to(tl.int64) * DEPTH, live, start, DEPTH, TILE_DEPTH)
        if TMA:
            w = weight.load([first, start])
        else:
            w = _load_rows(w_rows, inside, start, DEPTH, TILE_DEPTH)
        total = _accumulate(total, xs, w, SWAP)
        if GATED:
            if TMA:
                w = weight.load([first + COLS, start])
            else:
                w = _load_rows(w_rows + COLS * DEPTH, inside, start, DEPTH, TILE_DEPTH)
            up = _accumulate(up, xs, w, SWAP)
    if GATED:
        total = tl.fdiv(total, 1 + tl.exp(-total)) * up
    if SWAP:
        total = total.T
    return total
