"""One output tile of a GEMM: the inner loop that dense layers and experts share."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sampler_kernels.launch import is_hopper_or_later, jit
from sampler_kernels.tiles import Gemm, Tile
from sampler_kernels.weight_tiles import load_one_plane, load_rows, load_two_planes


def tile_arguments(weight: Tensor, gemm: Gemm, tile: Tile) -> dict[str, Any]:
    """What a kernel needs to call `gemm_tile`."""
    tma = tile.tma and is_hopper_or_later()
    planes: Sequence[Tensor | TensorDescriptor] = gemm.format.planes(weight)
    if tma:
        planes = _descriptors(planes, gemm, tile)
    return {
        "weight": planes[0],
        "second_plane": planes[1] if len(planes) > 1 else None,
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


def _descriptors(
    planes: Sequence[Tensor], gemm: Gemm, tile: Tile
) -> list[Tensor | TensorDescriptor]:
    if len(planes) == 1:
        matrix = planes[0].view(-1, gemm.depth)
        return [TensorDescriptor.from_tensor(matrix, [tile.cols, tile.depth])]
    described = planes[: gemm.format.tma_planes]
    descriptors = [
        TensorDescriptor.from_tensor(
            plane.view(-1, gemm.cols, plane.shape[-1]),
            [1 + gemm.gated, tile.cols, tile.depth * plane.shape[-1] // gemm.depth],
        )
        for plane in described
    ]
    return [*descriptors, *planes[len(described) :]]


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
    second_plane: tl.tensor,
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
    cols = tl.arange(0, TILE_COLS)
    rows = first if TMA else weight + (first + cols).to(tl.int64) * DEPTH
    inside = first_col + cols < COLS
    # With two planes, gate and up rows make one operand. That halves the loads, and ptxas then
    # lets unpacking overlap with the products.
    PARTS: tl.constexpr = 2 if GATED and second_plane is not None else 1
    WIDTH: tl.constexpr = PARTS * TILE_COLS
    total = tl.zeros((WIDTH, TILE_ROWS) if SWAP else (TILE_ROWS, WIDTH), tl.float32)
    up = tl.zeros_like(total)
    for start in range(0, DEPTH, TILE_DEPTH):
        if live is None:
            xs = x.load([x_rows, start])
        else:
            xs = load_rows(x + x_rows.to(tl.int64) * DEPTH, live, start, DEPTH, TILE_DEPTH)
        if second_plane is None:
            w = load_one_plane(
                weight, rows, inside, start, 0, xs.dtype, DEPTH, TILE_DEPTH, TMA, HOPPER
            )
        else:
            w = load_two_planes(
                weight, second_plane, expert, first_col, start, xs.dtype,
                PARTS, COLS, DEPTH, TILE_COLS, TILE_DEPTH, TMA, HOPPER,
            )  # fmt: skip
        total = _accumulate(total, xs, w, SWAP)
        if GATED and PARTS == 1:
            w = load_one_plane(
                weight, rows, inside, start, COLS, xs.dtype, DEPTH, TILE_DEPTH, TMA, HOPPER
            )
            up = _accumulate(up, xs, w, SWAP)
    if SWAP:
        total, up = total.T, up.T
    if PARTS == 2:
        total, up = total.reshape(TILE_ROWS, 2, TILE_COLS).permute(0, 2, 1).split()
    return total, up


@jit
def add_after_dot(total: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """total + terms, in float32.

    After a single product, the compiler would turn a plain sum into that product's accumulator.
    That rounds differently, and happens for some tiles only.
    """
    ones = tl.full(total.shape, 1.0, tl.float32)
    return tl.fma(total, ones, terms.to(tl.float32).broadcast_to(total.shape))


@jit
def swiglu(gate: tl.tensor, up: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """`ClampedSwiglu` if there is a LIMIT."""
    if LIMIT is None:
        return tl.fdiv(gate, 1 + tl.exp(-gate)) * up
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # Unlike `minimum`, this keeps a NaN.
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        return tl.fdiv(gate, 1 + tl.exp(-ALPHA * gate)) * (up + 1)
