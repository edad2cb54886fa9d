"""The norms of queries and keys, RoPE, and the write to the KV cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, jit, launch
from sampler_kernels.norm import rounded
from sampler_kernels.operands import PAGE, HeadNorms


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    norms: HeadNorms | None,
    k_cache: Tensor,
    v_cache: Tensor,
) -> Tensor:
    """Rotate, write keys and values to their `slots` unless negative, and return the queries.

    qkv is [T, (heads + 2 KV heads) * D]; cos_sin is [positions, D], cosines first; the result
    is [T, heads, D].
    """
    _, kv_heads, _, dim = k_cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty((len(qkv), heads, dim))
    q_gain, k_gain, eps = norms or (None, None, 0.0)
    launch(
        _rope_and_store, (len(qkv), 2),
        qkv.contiguous(), positions, slots, cos_sin, q_gain, k_gain, queries, k_cache, v_cache, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, HEAD_BLOCK=triton.next_power_of_2(heads),
        KV_BLOCK=triton.next_power_of_2(kv_heads), HALF_BLOCK=triton.next_power_of_2(dim // 2),
        PER_HEAD=q_gain is not None and len(q_gain) == dim, PAGE=PAGE, num_warps=4,
    )  # fmt: skip
    return queries


@jit
def _rotate(
    source: tl.tensor,
    gain: tl.tensor,
    target: tl.tensor,
    head_stride: tl.constexpr,
    stored_heads: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PER_HEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    dtype: tl.constexpr = source.dtype.element_ty
    half: tl.constexpr = DIM // 2
    heads, dims = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside = (heads < HEADS) & (dims < half)
    cos = tl.load(angles + dims, dims < half, 0.0).to(tl.float32)
    sin = tl.load(angles + half + dims, dims < half, 0.0).to(tl.float32)
    if gain is not None:
        gains = gain + heads * (0 if PER_HEAD else DIM) + dims
        low_gain = tl.load(gains, inside, 0.0).to(tl.float32)
        high_gain = tl.load(gains + half, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)

    low = tl.load(source + heads * DIM + dims, inside, 0.0).to(tl.float32)
    high = tl.load(source + heads * DIM + half + dims, inside, 0.0).to(tl.float32)
    if gain is not None:
        squares = tl.sum(low * low + high * high, 1, keep_dims=True) / DIM
        if not PER_HEAD:
            squares = tl.sum(squares, 0, keep_dims=True) / HEADS
        factor = tl.rsqrt(squares + eps)
        low = rounded(rounded(low * factor, dtype) * low_gain, dtype)
        high = rounded(rounded(high * factor, dtype) * high_gain, dtype)
    at, stored = target + heads * head_stride + dims, inside & (heads < stored_heads)
    tl.store(at, rounded(low * cos, dtype) - rounded(high * sin, dtype), stored)
    tl.store(at + half, rounded(high * cos, dtype) + rounded(low * sin, dtype), stored)


@jit
def _rope_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    queries: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    eps: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PER_HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * ((HEADS + 2 * KV_HEADS) * DIM)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * DIM
    if tl.program_id(1) == 0:
        _rotate(
            row, q_gain, queries + token * (HEADS * DIM), DIM, HEADS, angles, eps,
            HEADS, DIM, HEAD_BLOCK, HALF_BLOCK, PER_HEAD, OVERLAP,
        )  # fmt: skip
    else:
        slot = tl.load(slots + token).to(tl.int64)
        stored_heads = tl.where(slot >= 0, KV_HEADS, 0)
        start = (slot // PAGE * (KV_HEADS * PAGE) + slot % PAGE) * DIM
        _rotate(
            row + HEADS * DIM, k_gain, k_cache + start, PAGE * DIM, stored_heads, angles, eps,
            KV_HEADS, DIM, KV_BLOCK, HALF_BLOCK, PER_HEAD, OVERLAP,
        )  # fmt: skip
        heads, dims = tl.arange(0, KV_BLOCK)[:, None], tl.arange(0, 2 * HALF_BLOCK)[None, :]
        inside = (heads < stored_heads) & (dims < DIM)
        values = tl.load(row + (HEADS + KV_HEADS + heads) * DIM + dims, inside)
        tl.store(v_cache + start + heads * (PAGE * DIM) + dims, values, inside)
