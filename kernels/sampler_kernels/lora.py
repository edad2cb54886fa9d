"""LoRA terms for rows with different adapters: a GEMM down to the rank, and one back up.

Rows are gathered into tiles that share their factors. The tile is the same for every batch, the
first GEMM is split at fixed places, and the second runs up to the adapter's own rank. So a row's
bits depend on neither its batch, its slot nor the room reserved. Other rows are not touched.
"""

from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, cdiv, jit, launch
from sampler_kernels.lora_operands import Lora, LoraTiles
from sampler_kernels.operands import Routing

_ROWS, _RANKS, _DEPTH, _COLS = 16, 32, 128, 256
"""The tile."""
_SPLIT = 512
"""Split-K size. A GEMM with so few outputs would otherwise leave most of the GPU idle."""


def group_by_adapter(adapters: Tensor, slots: int, routing: Routing | None = None) -> LoraTiles:
    """Tiles of tokens or, with `routing`, of its pairs. `adapters` [T] has their slots, or -1."""
    counts, pairs = (routing.counts, routing.pairs) if routing else (None, None)
    assert not routing or counts is not None
    tokens, top_k = routing.gates.shape if routing else (len(adapters), 1)
    experts = 1 if counts is None else len(counts)
    # The most tiles that any batch can need: each group may end in a tile with a single row.
    groups = min(experts * slots, tokens * top_k)
    count = groups + (tokens * top_k - groups) // _ROWS
    # One fill serves all three. Sections start at multiples of 16 bytes.
    words = adapters.new_full((count * _ROWS + 4 + count,), -1)
    rows, last_tile, tile_groups = words.split_with_sizes([count * _ROWS, 4, count])
    launch(
        _group, (experts, slots), adapters, counts, pairs, last_tile, tile_groups, rows, tokens,
        SLOTS=slots, TOP_K=top_k, COUNT_STRIDE=0 if counts is None else counts.stride(0),
        ROWS=_ROWS, BLOCK=256, num_warps=4,
    )  # fmt: skip
    return LoraTiles(tile_groups, rows.view(count, _ROWS))


def add_lora(out: Tensor, x: Tensor, lora: Lora, tiles: LoraTiles) -> None:
    """Adds the terms to `out` [rows, outputs]. Each row of x serves len(out) / len(x) of them."""
    assert x.stride(1) == 1 and (out.stride(1) == 1 or out.shape[1] == 1)
    (_, slots, parts, rank, depth), count = lora.a.shape, len(tiles.groups)
    splits, chunks = cdiv(depth, _SPLIT), cdiv(rank, _RANKS)
    partial = x.new_empty((len(out), parts, chunks, splits, _RANKS), dtype=torch.float32)
    shared = {
        "SLOTS": slots, "PARTS": parts, "MAX_RANK": rank, "CHUNKS": chunks, "SPLITS": splits,
        "ROWS": _ROWS, "RANKS": _RANKS,
    }  # fmt: skip
    launch(
        _shrink, (count, parts * chunks, splits), x, lora.a, lora.ranks, *tiles, partial,
        X_STRIDE=x.stride(0), FAN_OUT=len(out) // len(x), DEPTH=depth, SPLIT=_SPLIT,
        TILE_DEPTH=_DEPTH, num_warps=4, num_stages=4 if x.itemsize == 2 else 2, **shared,
    )  # fmt: skip
    launch(
        _expand, (count, sum(cdiv(size, _COLS) for size in lora.sizes)),
        partial, lora.b, lora.ranks, lora.scales, *tiles, out,
        OUT_STRIDE=out.stride(0), EDGES=(0, *accumulate(lora.sizes)), TILE_COLS=_COLS,
        num_warps=4, num_stages=1, **shared,
    )  # fmt: skip


@jit
def _members(
    adapters: tl.tensor,
    pairs: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    slot: tl.tensor,
    TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows at these places of an expert's list, and which of them use the slot."""
    rows = places
    if pairs is not None:
        rows = tl.load(pairs + places, places < count, 0)
    return rows, tl.load(adapters + rows // TOP_K, places < count, -1) == slot


@jit
def _group(
    adapters: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    last_tile: tl.tensor,
    tile_groups: tl.tensor,
    tile_rows: tl.tensor,
    tokens: tl.int32,
    SLOTS: tl.constexpr,
    TOP_K: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program counts one group's rows, claims tiles for them, and fills those."""
    expert, slot, steps = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    count = tokens
    if pairs is not None:
        count = tl.load(counts + expert * COUNT_STRIDE)
        pairs += expert.to(tl.int64) * tokens
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        found += _members(adapters, pairs, start + steps, count, slot, TOP_K)[1].to(tl.int32)
    needed = tl.cdiv(tl.sum(found), ROWS)
    if needed == 0:
        return
    filled = (tl.atomic_add(last_tile, needed, sem="relaxed") + 1) * ROWS
    for start in range(0, count, BLOCK):
        rows, member = _members(adapters, pairs, start + steps, count, slot, TOP_K)
        places = filled + tl.cumsum(member.to(tl.int32)) - 1
        tl.store(tile_rows + places, rows, member)
        tl.store(tile_groups + places // ROWS, expert * SLOTS + slot, member & (places % ROWS == 0))
        filled += tl.sum(member.to(tl.int32))


@jit
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    tile_groups: tl.tensor,
    tile_rows: tl.tensor,
    partial: tl.tensor,
    X_STRIDE: tl.constexpr,
    FAN_OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0), tl.program_id(2)
    part, chunk = tl.program_id(1) // CHUNKS, tl.program_id(1) % CHUNKS
    await_inputs(OVERLAP)
    group = tl.load(tile_groups + tile)
    rows = tl.load(tile_rows + tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    rank = tl.load(ranks + group % SLOTS * PARTS + part, group >= 0, 0)
    if chunk * RANKS >= rank:
        return

    ids = chunk * RANKS + tl.arange(0, RANKS)[:, None]
    inputs = x + rows // FAN_OUT * X_STRIDE
    factors = a + ((group.to(tl.int64) * PARTS + part) * MAX_RANK + ids) * DEPTH
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, SPLIT if SPLITS > 1 else DEPTH, TILE_DEPTH):
        inner = split * SPLIT + start + tl.arange(0, TILE_DEPTH)[None, :]
        xs = tl.load(inputs + inner, (rows >= 0) & (inner < DEPTH), 0.0)
        w = tl.load(factors + inner, (ids < rank) & (inner < DEPTH), 0.0)
        total = tl.dot(xs, w.T, total, input_precision="ieee")
    at = (((rows * PARTS + part) * CHUNKS + chunk) * SPLITS + split) * RANKS
    tl.store(partial + at + tl.arange(0, RANKS)[None, :], total, rows >= 0)


@jit
def _expand(
    partial: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    tile_groups: tl.tensor,
    tile_rows: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    EDGES: tl.constexpr,
    TILE_COLS: tl.constexpr,
    SLOTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Column tiles are numbered part by part, and none spans two parts.
    tile, first = tl.program_id(0), tl.program_id(1) * TILE_COLS
    part, end = tl.full((), 0, tl.int32), tl.full((), EDGES[1], tl.int32)
    for later in tl.static_range(1, PARTS):
        beyond = first >= end
        overhang = TILE_COLS - 1 - (EDGES[later] - EDGES[later - 1] - 1) % TILE_COLS
        first = tl.where(beyond, first - overhang, first)
        part, end = tl.where(beyond, later, part), tl.where(beyond, EDGES[later + 1], end)
    await_inputs(OVERLAP)
    group = tl.load(tile_groups + tile)
    rows = tl.load(tile_rows + tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    rank = tl.load(ranks + group % SLOTS * PARTS + part, group >= 0, 0)
    scale = tl.load(scales + group % SLOTS * PARTS + part, group >= 0, 0.0)
    if rank == 0:
        return

    cols, steps = first + tl.arange(0, TILE_COLS)[None, :], tl.arange(0, RANKS)
    targets, wanted = out + rows * OUT_STRIDE + cols, (rows >= 0) & (cols < end)
    before = tl.load(targets, wanted, 0.0)
    total = tl.zeros((ROWS, TILE_COLS), tl.float32)
    for chunk in range(tl.cdiv(rank, RANKS)):
        ids = chunk * RANKS + steps[:, None]
        factors = b + (group.to(tl.int64) * MAX_RANK + ids) * EDGES[PARTS]
        w = tl.load(factors + cols, (ids < rank) & (cols < end), 0.0)
        sums = (
            partial + ((rows * PARTS + part) * CHUNKS + chunk) * (SPLITS * RANKS) + steps[None, :]
        )
        low = tl.load(sums, rows >= 0, 0.0)
        for split in tl.static_range(1, SPLITS):
            low += tl.load(sums + split * RANKS, rows >= 0, 0.0)
        total = tl.dot(low.to(w.dtype), w, total, input_precision="ieee")
    tl.store(targets, before.to(tl.float32) + total * scale, wanted)
