"""The experts' two grouped GEMMs, with SwiGLU fused into the first."""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.formats import format_stored_as
from sampler_kernels.gemm import add_after_dot, gemm_tile, swiglu, tile_arguments
from sampler_kernels.launch import await_inputs, cdiv, jit, launch, next_power_of_2, prefetch
from sampler_kernels.lora import add_lora, group_by_adapter
from sampler_kernels.lora_operands import ExpertAdapters, neutral_addend
from sampler_kernels.operands import ExpertExtras, Mix, Routing
from sampler_kernels.tiles import Gemm, Tile, choose_tile, current_gpu, row_bucket

PREFETCHED_COLS = 32
"""For each multiprocessor."""


def experts(
    x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, extras: ExpertExtras | None = None,
    *, adapters: ExpertAdapters | None = None,
) -> Mix:  # fmt: skip
    """x [T, H], gate_up [E, 2 I, H], down [E, H, I]."""
    extras = extras or ExpertExtras()
    addend = None
    if adapters:
        tiles = group_by_adapter(adapters.rows, len(adapters.down.ranks), routing)
        addend = neutral_addend(x, routing.gates.numel(), gate_up.shape[1])
        add_lora(addend, x.contiguous(), adapters.gate_up, tiles)
    inner = grouped_gemm(x, routing, gate_up, extras, gated=True, addend=addend)
    terms = grouped_gemm(inner, routing, down, extras, gated=False)
    if adapters:
        add_lora(terms.flatten(0, 1), inner.flatten(0, 1), adapters.down, tiles)
    return Mix(terms, routing.gates.sign() if extras.scale_input else routing.gates)


def grouped_gemm(
    x: Tensor,
    routing: Routing,
    weight: Tensor,
    extras: ExpertExtras,
    *,
    gated: bool,
    addend: Tensor | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """[T, K, cols]: each pair's row of x, [T, depth] or [T, K, depth], times its expert.

    A gated GEMM adds `addend` [T * K, 2 I] to gate and up, as if the weights had produced it.
    """
    assert routing.counts is not None and routing.pairs is not None
    tokens, top_k = routing.gates.shape
    (count, width, stored_depth), depth = weight.shape, x.shape[-1]
    scales = extras.gate_up_scales if gated else extras.down_scales
    bias = extras.gate_up_bias if gated else extras.down_bias
    input_gates = routing.gates if gated and extras.scale_input else None
    alpha, limit = extras.activation if gated and extras.activation else (None, None)
    expert_format = format_stored_as(weight.dtype)
    gemm = Gemm(width // (1 + gated), depth, gated, len(routing.counts), top_k, expert_format)
    tile = tile or choose_tile(gemm, row_bucket(tokens), x.dtype)
    out = x.new_empty((tokens, top_k, gemm.cols))
    if count == 0:
        return out
    # Size the grid for the worst routing, which the host does not know. Spare programs exit.
    used = min(count, tokens * top_k)
    row_tiles = min(used + (tokens * top_k - used) // tile.rows, used * -(-tokens // tile.rows))
    col_tiles = cdiv(gemm.cols, tile.cols)
    # Memory is idle while the kernel before ends. If most experts are likely to be used, the
    # first programs guess that row tile i is expert i's, and prefetch its weights.
    prefetchers = current_gpu().multiprocessors * PREFETCHED_COLS // tile.cols
    prefetchers = min(count * col_tiles, prefetchers) if used == count else 0
    launch(
        _grouped_gemm, (row_tiles * col_tiles,),
        x.contiguous(), out, routing.counts, routing.pairs, scales, bias, addend, input_gates,
        tokens, weight.view(torch.uint8), prefetchers, ROW_BYTES=stored_depth * weight.itemsize,
        EXPERTS=gemm.experts, EXPERT_BLOCK=next_power_of_2(gemm.experts),
        COUNT_STRIDE=routing.counts.stride(0), PAIRS_PER_ROW=top_k if x.dim() == 2 else 1,
        ALPHA=alpha, LIMIT=limit, HALVE=tile.halve, **tile_arguments(weight, gemm, tile),
    )  # fmt: skip
    return out


@jit
def _epilogue(
    total: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    input_gates: tl.tensor,
    weight_rows: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    pair: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Applies scales, input gates and bias. A GEMM is linear, so its factors can come after it."""
    if scales is not None:
        total *= tl.load(scales + weight_rows, inside, 0.0)[None, :]
    if addend is not None:
        terms = addend + pair.to(tl.int64)[:, None] * WIDTH + cols
        total = add_after_dot(total, tl.load(terms, live[:, None] & inside, 0.0))
    if input_gates is not None:
        total *= tl.load(input_gates + pair, live, 0.0)[:, None]
    if bias is not None:
        total = add_after_dot(
            total, tl.load(bias + weight_rows, inside, 0.0).to(tl.float32)[None, :]
        )
    return total


@jit
def _grouped_gemm(
    x: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    addend: tl.tensor,
    input_gates: tl.tensor,
    tokens: tl.int32,
    weight_bytes: tl.tensor,
    prefetchers: tl.int32,
    weight: tl.tensor,
    second_plane: tl.tensor,
    ROW_BYTES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    HALVE: tl.constexpr,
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
    col_tiles = tl.cdiv(COLS, TILE_COLS)
    row_tile, first_col = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles * TILE_COLS
    cols = first_col + tl.arange(0, TILE_COLS)
    if OVERLAP:  # noqa: SIM102
        if tl.program_id(0) < prefetchers:
            rows = (row_tile * (1 + GATED) * COLS + tl.minimum(cols, COLS - 1)).to(tl.int64)
            lines = rows[:, None] * ROW_BYTES + tl.minimum(128 * tl.arange(0, 8), ROW_BYTES - 1)
            prefetch(weight_bytes + lines)
            if GATED:
                prefetch(weight_bytes + lines + COLS * ROW_BYTES)
    await_inputs(OVERLAP)

    # Row tiles are numbered expert by expert. Each program finds its expert from the counts,
    # which saves a sorting kernel. One sum counts both the earlier experts and their tiles.
    ids = tl.arange(0, EXPERT_BLOCK)
    tiles = tl.cdiv(tl.load(counts + ids * COUNT_STRIDE, ids < EXPERTS, 0), TILE_ROWS)
    passed = tl.sum(tl.where(tl.cumsum(tiles) <= row_tile, tiles * (2 * EXPERT_BLOCK) + 1, 0))
    expert, tiles_before = passed % (2 * EXPERT_BLOCK), passed // (2 * EXPERT_BLOCK)
    if expert >= EXPERTS:
        return

    first, count = (row_tile - tiles_before) * TILE_ROWS, tl.load(counts + expert * COUNT_STRIDE)
    halved = count - first <= TILE_ROWS // 2 if HALVE else 0
    weight_rows, inside = expert * (COLS * (1 + GATED)) + cols, cols < COLS
    # The body is compiled once for each height of tile, and a program runs one of them.
    for HALVED in tl.static_range(1 + HALVE):
        if halved == HALVED:
            places = first + tl.arange(0, TILE_ROWS >> HALVED)
            pair = tl.load(pairs + expert.to(tl.int64) * tokens + places, places < tokens, 0)
            live = places < count
            total, up = gemm_tile(
                x, pair // PAIRS_PER_ROW, live, weight, second_plane, expert, first_col,
                COLS, DEPTH, GATED, TILE_ROWS >> HALVED, TILE_COLS, TILE_DEPTH, SWAP, TMA, HOPPER,
            )  # fmt: skip
            total = _epilogue(
                total, scales, bias, addend, input_gates, weight_rows, cols,
                inside, pair, live, 2 * COLS,
            )  # fmt: skip
            if GATED:
                up = _epilogue(
                    up, scales, bias, addend, input_gates, weight_rows + COLS, cols + COLS,
                    inside, pair, live, 2 * COLS,
                )  # fmt: skip
                total = swiglu(total, up, ALPHA, LIMIT)
            tl.store(out + pair.to(tl.int64)[:, None] * COLS + cols, total, live[:, None] & inside)
