"""Routing: float32 logits, top-k, and each expert's list of tokens."""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import (
    await_inputs,
    cdiv,
    jit,
    launch,
    next_power_of_2,
    prefetch,
    start_next,
)
from sampler_kernels.operands import Routing
from sampler_kernels.sort_keys import to_key
from sampler_kernels.variants import Gating

SPLIT = 256
"""Split-K size. The GEMM is too narrow to fill the GPU; a fixed split keeps it batch-invariant."""
COUNT_STRIDE = 32
"""One cache line for each expert's counter keeps atomics from contending."""
TAKEN = tl.constexpr(-(2**31))
"""The sort key of an expert that is already chosen, or not eligible."""


def route(
    x: Tensor,
    weight: Tensor,
    routes: Tensor,
    slots: Tensor,
    gating: Gating,
    bias: Tensor | None = None,
    local_ids: Tensor | None = None,
) -> Routing:
    """Choose experts for the rows of x [T, H] with the float32 `weight` [E, H] and `bias`.

    `routes` [T, K] int16 forces a row's experts unless it holds -1, and receives the choice.
    Rows whose slot is negative are padding. `local_ids` [E] gives each expert's index on this
    device, or -1.
    """
    (tokens, hidden), count, top_k = x.shape, len(weight), routes.shape[1]
    splits, block = cdiv(hidden, SPLIT), next_power_of_2(count)
    partial = x.new_empty((tokens, splits, block), dtype=torch.float32)
    counts = slots.new_empty((count, COUNT_STRIDE))
    rows = 16 if tokens <= 32 or x.dtype != torch.bfloat16 else 32 if tokens <= 512 else 128
    launch(
        _router_logits, (cdiv(tokens, rows), cdiv(block, 64), splits),
        x.contiguous(), weight, partial, counts, tokens,
        HIDDEN=hidden, EXPERTS=count, BLOCK=block, SPLIT=SPLIT, ROWS=rows,
        COUNT_STRIDE=COUNT_STRIDE, num_warps=4, num_stages=3 if rows < 128 else 2,
    )  # fmt: skip
    experts = slots.new_empty((tokens, top_k))
    gates = torch.empty_like(experts, dtype=torch.float32)
    pairs = slots.new_empty((count, tokens))
    launch(
        _top_k, (tokens,),
        partial, bias, routes, slots, local_ids, experts, gates, counts, pairs,
        routes.stride(0), tokens, EXPERTS=count, BLOCK=block, SPLITS=splits, TOP_K=top_k,
        CHOICES=next_power_of_2(top_k), SIGMOID=gating.sigmoid,
        RENORMALIZE=gating.renormalize, SCALE=gating.scale, GROUPS=gating.groups,
        TOP_GROUPS=gating.top_groups, GROUP_BLOCK=next_power_of_2(gating.groups),
        COUNT_STRIDE=COUNT_STRIDE, num_warps=1,
    )  # fmt: skip
    return Routing(experts, gates, counts[:, 0], pairs)


@jit
def _router_logits(
    x: tl.tensor,
    weight: tl.tensor,
    partial: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    HIDDEN: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    ids = tl.program_id(1) * 64 + tl.arange(0, 64)
    split = tl.program_id(2)
    if OVERLAP and ROWS < 128:
        lines = tl.minimum(split * SPLIT + 32 * tl.arange(0, SPLIT // 32), HIDDEN - 1)
        prefetch(weight + tl.minimum(ids, EXPERTS - 1)[:, None] * HIDDEN + lines)
    await_inputs(OVERLAP)
    if tl.program_id(0) + split == 0:
        tl.store(counts + ids * COUNT_STRIDE, 0, ids < EXPERTS)

    total = tl.zeros((64, ROWS), tl.float32)
    for start in range(0, SPLIT, 64):
        inner = split * SPLIT + start + tl.arange(0, 64)[None, :]
        inside = inner < HIDDEN
        xs = tl.load(x + rows[:, None] * HIDDEN + inner, (rows[:, None] < tokens) & inside, 0.0).T
        w = tl.load(weight + ids[:, None] * HIDDEN + inner, (ids[:, None] < EXPERTS) & inside, 0.0)
        if xs.dtype == tl.bfloat16:
            # Three bfloat16 pieces hold all 24 bits of a float32, and run on tensor cores.
            for _ in tl.static_range(3):
                piece = w.to(tl.bfloat16)
                total = tl.dot(piece, xs, total)
                w -= piece.to(tl.float32)
        else:
            total = tl.dot(w, xs.to(tl.float32), total, input_precision="ieee")
    at = (rows[None, :] * tl.num_programs(2) + split) * BLOCK + ids[:, None]
    tl.store(partial + at, total, (rows[None, :] < tokens) & (ids[:, None] < BLOCK))


@jit
def _choice_keys(scores: tl.tensor, eligible: tl.tensor) -> tl.tensor:
    """Integer sort keys reduce faster than float scores, and give a valid expert even for NaN."""
    return tl.where(eligible, tl.maximum(to_key(scores), TAKEN + 1), TAKEN)


@jit
def _take_best(keys: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.min(tl.where(keys == tl.max(keys), ids, 2**15))
    return best, tl.where(ids == best, TAKEN, keys)


@jit
def _in_top_groups(
    scores: tl.tensor,
    ids: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> tl.tensor:
    groups = tl.arange(0, GROUP_BLOCK)
    own = tl.where((ids // SIZE)[None, :] == groups[:, None], scores[None, :], -float("inf"))
    first = tl.max(own, 1)
    leader = tl.min(tl.where(own == first[:, None], ids[None, :], 2**15), 1)
    second = tl.max(tl.where(ids[None, :] == leader[:, None], -float("inf"), own), 1)
    keys, eligible = _choice_keys(first + second, groups < GROUPS), ids < 0
    for _ in tl.static_range(TOP_GROUPS):
        best, keys = _take_best(keys, groups)
        eligible |= ids // SIZE == best
    return eligible


@jit
def _top_k(
    partial: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    slots: tl.tensor,
    local_ids: tl.tensor,
    experts: tl.tensor,
    gates: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    route_stride: tl.int32,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    COUNT_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    ids, choices = tl.arange(0, BLOCK), tl.arange(0, CHOICES)
    wanted = choices < TOP_K
    await_inputs(OVERLAP)
    slot = tl.load(slots + token)
    forced = tl.load(routes + token * route_stride + choices, wanted, -1).to(tl.int32)
    logits = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(partial + (token * SPLITS + split) * BLOCK + ids)

    scores, eligible = logits, ids < EXPERTS
    if bias is not None:
        if SIGMOID:
            scores = tl.sigmoid(logits) + tl.load(bias + ids, eligible, 0.0)
        else:
            logits += tl.load(bias + ids, eligible, 0.0)
            scores = logits
    if TOP_GROUPS < GROUPS:
        eligible = _in_top_groups(scores, ids, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, GROUP_BLOCK)
    keys, chosen = _choice_keys(scores, eligible), tl.zeros((CHOICES,), tl.int32)
    for choice in tl.static_range(TOP_K):
        best, keys = _take_best(keys, ids)
        chosen = tl.where(choices == choice, best, chosen)
    chosen = tl.where(forced >= 0, forced, chosen)

    local = chosen
    if local_ids is not None:
        local = tl.load(local_ids + chosen)
    local = tl.where(slot >= 0, local, -1)
    here = wanted & (local >= 0)
    pair = token * TOP_K + choices
    place = tl.atomic_add(counts + local * COUNT_STRIDE, 1, here, sem="relaxed")

    picked = tl.where(wanted, tl.gather(logits, chosen, 0), -float("inf"))
    if SIGMOID:
        gate = tl.sigmoid(picked)
        if RENORMALIZE:
            gate /= tl.sum(gate) + 1e-20
    else:
        among = picked if RENORMALIZE else tl.where(ids < EXPERTS, logits, -float("inf"))
        largest = tl.max(among)
        gate = tl.exp(picked - largest) / tl.sum(tl.exp(among - largest))
    tl.store(routes + token * route_stride + choices, chosen, wanted)
    tl.store(experts + pair, local, wanted)
    tl.store(gates + pair, tl.where(here, gate * SCALE, 0.0), wanted)
    tl.store(pairs + local.to(tl.int64) * tokens + place, pair, here)
