"""Causal attention over a paged cache. One kernel serves prefill, decode and shared prompts.

attention_plan.py says why every way of cutting the work gives the same bits. Every item also
has the same tile, however few of its rows are real, since a row's sum depends on the tile.
"""

import math

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from sampler_kernels.attention_plan import MAX_GROUP, MAX_PARTS, SEGMENT, PairTiles, plan_work
from sampler_kernels.launch import (
    await_inputs,
    cdiv,
    is_hopper,
    is_hopper_or_later,
    jit,
    launch,
    next_power_of_2,
)
from sampler_kernels.operands import PAGE, AttentionBatch, AttentionExtras, Ints, Spans
from sampler_kernels.softmax_state import NOTHING, fold
from sampler_kernels.tiles import current_gpu

LOG2_E = tl.constexpr(math.log2(math.e))
_HOPPER_SEGMENTS = 512, 1024
"""A state in latent_hopper.py takes 128 KB, so segments are long. The first ones are shorter, to
spread a short context over more programs, and to let samples share a short prompt."""


def _uses_hopper_kernel(dtype: torch.dtype, latent: bool) -> bool:
    return latent and dtype.itemsize == 2 and is_hopper()


def _tile_rows(dtype: torch.dtype, latent: bool) -> int:
    """A program's queries: tokens times heads. Latents are so wide that `_attend` fits only 32."""
    if _uses_hopper_kernel(dtype, latent):
        return PAGE
    return MAX_GROUP if latent or dtype == torch.float32 else 64


def tile_tokens(heads: int, kv_heads: int, dtype: torch.dtype, latent: bool) -> float:
    """How many tokens share one read of their keys."""
    rows = _tile_rows(dtype, latent)
    return rows / heads if latent else max(1, rows // (heads // kv_heads))


def _pipeline(block: int, rotary: int, itemsize: int) -> tuple[int, int]:
    """Keys per iteration, and stages: as many as shared memory holds."""
    elements = current_gpu().shared_bytes // itemsize
    if not rotary:
        pages = elements // (2 * PAGE * block)
        return PAGE, 3 if pages >= 4 else 2 if pages == 3 and block > 128 else 1
    # Room for the queries and for two copies of the keys, which only TMA fills ahead.
    room = (elements // (block + rotary) - MAX_GROUP) // 2
    keys = next((keys for keys in (PAGE, 32) if keys < room), 16)
    return keys, 3 if is_hopper_or_later() and itemsize == 2 else 1


def plan(spans: Spans, heads: int, kv_heads: int, dtype: torch.dtype, latent: bool = False) -> Ints:
    concurrent = max(1, current_gpu().multiprocessors // kv_heads)
    if not latent:
        return plan_work(spans, int(tile_tokens(heads, kv_heads, dtype, latent)), concurrent)
    rows = _tile_rows(dtype, latent)
    segments = _HOPPER_SEGMENTS if _uses_hopper_kernel(dtype, latent) else (SEGMENT, SEGMENT)
    # An item has as many tokens as fill whole tiles.
    tokens = rows // math.gcd(rows, heads)
    return plan_work(spans, tokens, concurrent, PairTiles(heads, rows), segments)


def attention(
    queries: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    extras: AttentionExtras | None = None,
) -> Tensor:
    """[T, heads, D]. The grids depend on T alone; padding rows are left unset.

    In latent attention, `v_cache` is a view of the keys without their last, rotary dimensions.
    """
    window, chunk, sinks = extras or AttentionExtras()
    (tokens, heads, width), dim = queries.shape, v_cache.shape[3]
    kv_heads, rows = k_cache.shape[1], _tile_rows(queries.dtype, width > dim)
    block, out = max(16, next_power_of_2(dim)), queries.new_empty((tokens, heads, dim))
    on_hopper = _uses_hopper_kernel(queries.dtype, width > dim)
    spare = tokens if on_hopper else 0
    part_sums = queries.new_empty((MAX_PARTS + spare, heads, dim), dtype=torch.float32)
    part_stats = queries.new_empty((MAX_PARTS, heads, 2), dtype=torch.float32)
    # Programs take further items in strides, so the grids need only be about right. A small step
    # is mostly decodes, at some two items a row; a large one is mostly prefill.
    items = 64 + (2 * tokens if tokens <= 512 else tokens * (heads // kv_heads) // rows)
    folds, scale = tokens if tokens <= 512 else 128, scale * LOG2_E.value
    if on_hopper:
        # Gluon is experimental, so other models do not depend on it.
        from sampler_kernels.latent_hopper import attend

        parts = part_sums, part_stats
        attend(items, queries, k_cache, out, parts, batch, scale, _HOPPER_SEGMENTS)
    else:
        # To the kernel, each head of a latent token is a token with one head.
        own_heads, copies = (1, heads) if width > dim else (heads, 1)
        keys, stages = _pipeline(block, width - dim, queries.itemsize)
        tma = is_hopper_or_later() and queries.itemsize == 2 and dim == block
        caches = [
            create_ragged_descriptor(each.flatten(0, 2), [keys, each.shape[3]]) if tma else each
            for each in (k_cache[..., dim:] if width > dim else k_cache, v_cache)
        ]
        launch(
            _attend, (items * kv_heads,),
            queries, *caches, sinks, out, part_sums, part_stats, batch.positions, batch.work,
            scale, HEADS=own_heads, KV_HEADS=kv_heads, COPIES=copies, DIM=dim, BLOCK=block,
            WINDOW=window, CHUNK=chunk, ROWS=rows, PAGE=PAGE, SEGMENT=SEGMENT, TMA=tma,
            ROTARY=width - dim, KEYS=keys, num_warps=4 if block <= 128 else 8, num_stages=stages,
        )  # fmt: skip
    launch(
        _fold_parts, (folds, cdiv(heads, 8)), sinks, out, part_sums, part_stats, batch.work,
        HEADS=heads, DIM=dim, BLOCK=block, HEAD_BLOCK=8, num_warps=4,
    )  # fmt: skip
    return out


@jit
def _normalized(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - peak)
    return total * (1 / mass)[:, None]


@jit
def _empty(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + NOTHING, zeros, tl.zeros((ROWS, BLOCK), tl.float32)


@jit
def _attend(
    queries: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    positions: tl.tensor,
    work: tl.tensor,
    scale: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    COPIES: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    PAGE: tl.constexpr,
    SEGMENT: tl.constexpr,
    TMA: tl.constexpr,
    ROTARY: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    group: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    token, head = tl.arange(0, ROWS) // group, kv_head * group + tl.arange(0, ROWS) % group
    dims, offsets = tl.arange(0, BLOCK)[None, :], tl.arange(0, KEYS)
    items, count = work + 2, tl.load(work)

    for index in range(tl.program_id(0) // KV_HEADS, count, tl.num_programs(0) // KV_HEADS):
        item = items + 6 * index
        first_row, size = tl.load(item), tl.load(item + 1)
        row, live = first_row + token, token < size
        table, part = work + tl.load(item + 2), tl.load(item + 5)
        first, planned_end = tl.load(item + 3), tl.load(item + 4)
        position = tl.load(positions + row // COPIES, live, planned_end)
        # With drafts, the plan's end is only an upper bound.
        end = tl.minimum(planned_end, tl.load(positions + (first_row + size - 1) // COPIES) + 1)
        # Rows may share keys beyond the item's end, but never see beyond their own position.
        last_seen = tl.minimum(position, end - 1)
        seen_by_all = tl.min(last_seen) + 1
        if WINDOW + CHUNK > 0:
            # Pages that no row sees would change no bit, so the plan need not know of windows.
            first_seen = position - (WINDOW - 1 if WINDOW > 0 else position % CHUNK)
            unseen_by_some = tl.max(first_seen)
            unseen = tl.min(tl.where(live, first_seen, 2**30))
            first = tl.maximum(first, unseen // PAGE * PAGE)
        page = tl.load(table + first // PAGE, first < planned_end, 0)  # No wait for positions.
        await_inputs(OVERLAP)
        at = (row.to(tl.int64) * HEADS + head)[:, None] * DIM + dims
        inside = live[:, None] & (dims < DIM)
        if ROTARY:
            own = queries + (row.to(tl.int64) * HEADS + head)[:, None] * (DIM + ROTARY)
            extra = tl.arange(0, ROTARY)[None, :]
            latent_q = tl.load(own + dims, inside, 0.0)
            q = tl.load(own + DIM + extra, live[:, None], 0.0)
        else:
            q = tl.load(queries + at, inside, 0.0)

        all_peak, all_mass, all_total = _empty(ROWS, BLOCK)
        peak, mass, total = _empty(ROWS, BLOCK)
        for start in range(first, end, KEYS):
            # Slots beyond the end may hold anything, NaN included, and are read as zeros.
            tile = page * PAGE + start % PAGE if ROTARY else (page * KV_HEADS + kv_head) * PAGE
            written = tl.minimum(end - start, KEYS)
            if TMA:
                k = load_ragged(k_cache, tile, written, [0, 0])
                v = load_ragged(v_cache, tile, written, [0, 0])
            elif ROTARY:
                entries = (tile.to(tl.int64) + offsets)[:, None] * (DIM + ROTARY)
                k = tl.load(k_cache + entries + extra, (offsets < written)[:, None], 0.0)
                v = tl.load(v_cache + entries + dims, (offsets < written)[:, None], 0.0)
            else:
                first_cell, cells = tile.to(tl.int64) * DIM, offsets[:, None] * DIM + dims
                readable = (offsets < written)[:, None] & (dims < DIM)
                k = tl.load(k_cache + first_cell + cells, readable, 0.0)
                v = tl.load(v_cache + first_cell + cells, readable, 0.0)
            if KEYS < PAGE:
                page = tl.load(table + (start + KEYS) // PAGE, start + KEYS < end, 0)
            else:
                page = tl.load(table + start // PAGE + 1, start + PAGE < end, 0)
            scores = tl.dot(q, k.T, input_precision="ieee")
            if ROTARY:
                scores = tl.dot(latent_q, v.T, scores, input_precision="ieee")
            if start + KEYS > seen_by_all:
                visible = (start + offsets)[None, :] <= last_seen[:, None]
                scores = tl.where(visible, scores, -float("inf"))
            if WINDOW + CHUNK > 0:  # noqa: SIM102
                if start < unseen_by_some:
                    visible = (start + offsets)[None, :] >= first_seen[:, None]
                    scores = tl.where(visible, scores, -float("inf"))
            if (start % SEGMENT == 0) & (start > first):
                all_peak, all_mass, all_total = fold(
                    all_peak, all_mass, all_total, peak, mass, total
                )
                peak, mass, total = _empty(ROWS, BLOCK)
            higher = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(tl.fma(scores, scale, -higher[:, None]))
            decay = tl.exp2(peak - higher)
            peak, mass = higher, tl.fma(mass, decay, tl.sum(weights, 1))
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak, mass, total = fold(all_peak, all_mass, all_total, peak, mass, total)

        if part < 0:
            tl.store(out + at, _normalized(peak, mass, total, sinks, head), inside)
        else:
            cell = (part + token).to(tl.int64) * HEADS + head
            tl.store(part_sums + cell[:, None] * DIM + dims, total, inside)
            tl.store(part_stats + 2 * cell, peak, live)
            tl.store(part_stats + 2 * cell + 1, mass, live)
    await_inputs(OVERLAP)


@jit
def _fold_parts(
    sinks: tl.tensor,
    out: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    work: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    dims = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS)[:, None] & (dims < DIM)
    folds, count = work + 2 + 6 * tl.load(work), tl.load(work + 1)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        entry = folds + 4 * index
        row, first = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64)
        stride, parts = tl.load(entry + 2), tl.load(entry + 3)
        await_inputs(OVERLAP)
        peak, mass, total = _empty(HEAD_BLOCK, BLOCK)
        for start in range(0, parts, 4):
            for step in tl.static_range(4):
                cell = (first + (start + step) * stride) * HEADS + head
                real = head < tl.where(start + step < parts, HEADS, 0)
                peak, mass, total = fold(
                    peak, mass, total,
                    tl.load(part_stats + 2 * cell, real, NOTHING),
                    tl.load(part_stats + 2 * cell + 1, real, 0.0),
                    tl.load(part_sums + cell[:, None] * DIM + dims, real[:, None] & inside, 0.0),
                )  # fmt: skip
        total = _normalized(peak, mass, total, sinks, tl.minimum(head, HEADS - 1))
        tl.store(out + (row * HEADS + head)[:, None] * DIM + dims, total, inside)
    await_inputs(OVERLAP)
