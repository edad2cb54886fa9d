"""Multi-head latent attention, before and after the attention kernel.

Keys and values are never expanded. Each head's key projection is applied to its query instead, and
its value projection to its output. Prefill does the same as decode, and so has the same bits.
"""

import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import (
    await_inputs,
    cdiv,
    is_hopper_or_later,
    jit,
    launch,
    next_power_of_2,
    prefetch,
)
from sampler_kernels.norm import rounded
from sampler_kernels.variants import LatentShape

_TILE = 64
"""The same for any number of tokens."""


def absorb_and_store(
    shape: LatentShape, queries: Tensor, latents: Tensor, keys: Tensor, up: Tensor,
    positions: Tensor, slots: Tensor, cos_sin: Tensor, cache: Tensor,
) -> Tensor:  # fmt: skip
    """Queries [T, heads, entry] from [T, heads * (plain + rotary)]. Stores the cache's entries.

    Those are `latents` [T, rank] and the rotary `keys` [T, rotary]. `up` is kv_b_proj's weight.
    Rotary parts are rotated on the way.
    """
    queries = queries.contiguous().view(len(queries), -1, shape.plain + shape.rotary)
    tokens, heads, _ = queries.shape
    out = queries.new_empty((tokens, heads, shape.entry))
    _by_head(queries[..., : shape.plain], shape.split(up)[0].mT, out[..., : shape.rank])
    launch(
        _rotate_and_store, (tokens,), queries, latents.contiguous(), keys, positions, slots,
        cos_sin, out, cache, keys.stride(0), HEADS=heads, RANK=shape.rank, PLAIN=shape.plain,
        PAIRS=shape.rotary // 2, HEAD_BLOCK=next_power_of_2(heads), INTERLEAVED=shape.interleaved,
        num_warps=4,
    )  # fmt: skip
    return out


def expand_values(shape: LatentShape, mixed: Tensor, up: Tensor) -> Tensor:
    """[T, heads, value] from attention's [T, heads, rank]."""
    out = mixed.new_empty((*mixed.shape[:2], shape.value))
    _by_head(mixed, shape.split(up)[1], out)
    return out


def _by_head(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """[T, heads, cols] from [T, heads, depth] and [heads, cols, depth]."""
    (tokens, heads, depth), cols = x.shape, weight.shape[1]
    launch(
        _head_linear, (cdiv(tokens, _TILE), cdiv(cols, _TILE), heads), x, weight, out, tokens,
        HEADS=heads, DEPTH=depth, COLS=cols, X_HEAD=x.stride(1), OUT_HEAD=out.stride(1),
        W_HEAD=weight.stride(0), W_COL=weight.stride(1), W_DEPTH=weight.stride(2), TILE=_TILE,
        num_warps=4, num_stages=4 if is_hopper_or_later() else 2,
    )  # fmt: skip


@jit
def _head_linear(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLS: tl.constexpr,
    X_HEAD: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    W_HEAD: tl.constexpr,
    W_COL: tl.constexpr,
    W_DEPTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    steps, head = tl.arange(0, TILE), tl.program_id(2)
    token = tl.program_id(0) * TILE + steps[:, None]
    cols = tl.program_id(1) * TILE + steps[None, :]
    rows, total = token.to(tl.int64) * HEADS + head, tl.zeros((TILE, TILE), tl.float32)
    if OVERLAP:  # Weights do not depend on earlier kernels, so their lines can set out now.
        for start in tl.static_range(0, DEPTH, TILE):
            col = tl.program_id(1) * TILE + steps * (W_DEPTH == 1)
            depth = start + steps * (W_DEPTH != 1)
            line = tl.minimum(col, COLS - 1) * W_COL + tl.minimum(depth, DEPTH - 1) * W_DEPTH
            prefetch(weight + head * W_HEAD + line)
    await_inputs(OVERLAP)
    for start in range(0, DEPTH, TILE):
        across, down = start + steps[None, :], start + steps[:, None]
        left = tl.load(x + rows * X_HEAD + across, (token < tokens) & (across < DEPTH), 0.0)
        at = head * W_HEAD + cols * W_COL + down * W_DEPTH
        right = tl.load(weight + at, (down < DEPTH) & (cols < COLS), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * OUT_HEAD + cols, total, (token < tokens) & (cols < COLS))


@jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    wanted: tl.tensor,
    angles: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Writes all first members of the pairs before all second ones, as transformers does."""
    dtype: tl.constexpr = source.dtype.element_ty
    pairs = tl.arange(0, PAIRS)[None, :]
    cos, sin = (
        tl.load(angles + pairs).to(tl.float32),
        tl.load(angles + PAIRS + pairs).to(tl.float32),
    )
    first = source + (2 * pairs if INTERLEAVED else pairs)
    low = tl.load(first, wanted, 0.0).to(tl.float32)
    high = tl.load(first + (1 if INTERLEAVED else PAIRS), wanted, 0.0).to(tl.float32)
    tl.store(target + pairs, rounded(low * cos, dtype) - rounded(high * sin, dtype), wanted)
    tl.store(target + PAIRS + pairs, rounded(high * cos, dtype) + rounded(low * sin, dtype), wanted)


@jit
def _rotate_and_store(
    queries: tl.tensor,
    latents: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    key_stride: tl.int32,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    width: tl.constexpr = RANK + 2 * PAIRS
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)[:, None]
    await_inputs(OVERLAP)
    angles, rows = cos_sin + tl.load(positions + token) * (2 * PAIRS), token * HEADS + heads
    rotary = queries + rows * (PLAIN + 2 * PAIRS) + PLAIN
    _rotate(rotary, out + rows * width + RANK, heads < HEADS, angles, PAIRS, INTERLEAVED)
    slot = tl.load(slots + token + tl.zeros((1, 1), tl.int32)).to(tl.int64)
    key, cell, dims = keys + token * key_stride, cache + slot * width, tl.arange(0, RANK)[None, :]
    _rotate(key, cell + RANK, slot >= 0, angles, PAIRS, INTERLEAVED)
    # Latents are values too, and 0 * NaN would reach earlier rows. So a NaN moves to the rotary
    # key, where it reaches only the rows that see this one.
    latent = tl.load(latents + token * RANK + dims)
    finite = tl.abs(latent.to(tl.float32)) < float("inf")
    tl.store(cell + dims, tl.where(finite, latent, 0.0), slot >= 0)
    tl.debug_barrier()
    all_finite = tl.min(finite.to(tl.int32), 1, keep_dims=True)
    tl.store(cell + RANK, float("nan"), (slot >= 0) & (all_finite == 0))
