"""One output tile of a GEMM: the inner loop that dense layers and experts share."""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sampler_kernels.launch import is_hopper_or_later, jit
from sampler_kernels.tiles import Gemm, Tile


def tile_arguments(weight: Tensor, gemm: Gemm, tile: Tile) -> dict[str, Any]:
    """What a kernel needs to call `gemm_tile`."""
    tma = tile.tma and is_hopper_or_later()
    weight = gemm.format.kernel_view(weight)
    matrix = weight.view(-1, weight.shape[-1])
    return {
        "weight": TensorDescriptor.from_tensor(matrix, [tile.cols, tile.depth]) if tma else weight,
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
def _unpack_fp8(codes: tl.tensor, dtype: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Converts E4M3 exactly: shifts the bits into place, then multiplies to fix the exponent."""
    if HOPPER and dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 pair, two_to_120;
            cvt.u32.u16 pair, $1;
            mov.b32 two_to_120, 0x7B807B80;
            prmt.b32 pair, pair, 0, 0x9180;
            shl.b32 pair, pair, 4;
            and.b32 pair, pair, 0x87F087F0;
            mul.rn.bf16x2 $0, pair, two_to_120;
            }""",
            "=r,h", [codes], tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
    else:
        bits = (codes.to(tl.int16) << 7) & ~0x4000
        return (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256).to(dtype)


@jit
def _accumulate(
    total: tl.tensor, x: tl.tensor, w: tl.tensor, SWAP: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    if w.dtype == tl.int8:
        w = _unpack_fp8(w, x.dtype, HOPPER)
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
    return tl.load(rows[:, None] + inner, mask, 0)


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
        total = _accumulate(total, xs, w, SWAP, HOPPER)
        if GATED:
            if TMA:
                w = weight.load([first + COLS, start])
            else:
                w = _load_rows(w_rows + COLS * DEPTH, inside, start, DEPTH, TILE_DEPTH)
            up = _accumulate(up, xs, w, SWAP, HOPPER)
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
