"""The norms of queries and keys, RoPE, and the write to the KV cache, in one kernel."""

import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, jit, launch, next_power_of_2, start_next
from sampler_kernels.norm import gained, rounded
from sampler_kernels.operands import PAGE, HeadNorms
from sampler_kernels.variants import Rotation


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    cos_sin: Tensor,
    norms: HeadNorms | None,
    k_cache: Tensor,
    v_cache: Tensor,
    rotation: Rotation,
) -> Tensor:
    """Rotate, write keys and values to their `slots` unless negative, and return the queries.

    qkv is [T, (heads + 2 KV heads) * D]; cos_sin is [positions, at most D], cosines first; the
    result is [T, heads, D].
    """
    _, kv_heads, _, dim = k_cache.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty((len(qkv), heads, dim))
    q_gain, k_gain, eps, centered = norms or (None, None, 0.0, False)
    period, gain = rotation.temperature or (None, None)
    launch(
        _rope_and_store, (len(qkv), 2),
        qkv.contiguous(), positions, slots, cos_sin, q_gain, k_gain, queries, k_cache, v_cache, eps,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, HEAD_BLOCK=next_power_of_2(heads),
        KV_BLOCK=next_power_of_2(kv_heads), HALF_BLOCK=next_power_of_2(dim // 2),
        PAIRS=cos_sin.shape[1] // 2 * rotation.rotate, INTERLEAVED=rotation.interleaved,
        NORM=norms and ("after" if rotation.norm_after else "before"),
        PER_HEAD=q_gain is None or len(q_gain) == dim, PERIOD=period, GAIN=gain,
        CENTERED=centered, PAGE=PAGE, num_warps=4,
    )  # fmt: skip
    return queries


@jit
def _normed(
    low: tl.tensor,
    high: tl.tensor,
    low_gain: tl.tensor,
    high_gain: tl.tensor,
    eps: tl.tensor,
    dtype: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PER_HEAD: tl.constexpr,
    CENTERED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    squares = tl.sum(low * low + high * high, 1, keep_dims=True) / DIM
    if not PER_HEAD:
        squares = tl.sum(squares, 0, keep_dims=True) / HEADS
    factor = tl.rsqrt(squares + eps)
    low = rounded(gained(low * factor, low_gain, dtype, CENTERED), dtype)
    return low, rounded(gained(high * factor, high_gain, dtype, CENTERED), dtype)


@jit
def _rotate(
    source: tl.tensor,
    gain: tl.tensor,
    target: tl.tensor,
    head_stride: tl.constexpr,
    stored_heads: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    growth: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    PER_HEAD: tl.constexpr,
    CENTERED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A head is taken as DIM / 2 pairs. Those beyond the first PAIRS rotate by an angle of 0."""
    dtype: tl.constexpr = source.dtype.element_ty
    half: tl.constexpr = DIM // 2
    heads, pairs = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside = (heads < HEADS) & (pairs < half)
    if INTERLEAVED:
        lows, highs = 2 * pairs, 2 * pairs + 1
    elif half == PAIRS:
        lows, highs = pairs, pairs + half
    else:
        lows = pairs + tl.where(pairs < PAIRS, 0, PAIRS)
        highs = pairs + tl.where(pairs < PAIRS, PAIRS, half)
    cos = tl.load(angles + pairs, pairs < PAIRS, 1.0).to(tl.float32)
    sin = tl.load(angles + PAIRS + pairs, pairs < PAIRS, 0.0).to(tl.float32)
    low_gain, high_gain = 1.0, 1.0
    if gain is not None:
        gains = gain + heads * (0 if PER_HEAD else DIM)
        low_gain = tl.load(gains + lows, inside, 0.0).to(tl.float32)
        high_gain = tl.load(gains + highs, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)

    low = tl.load(source + heads * DIM + lows, inside, 0.0).to(tl.float32)
    high = tl.load(source + heads * DIM + highs, inside, 0.0).to(tl.float32)
    if NORM == "before":
        low, high = _normed(
            low, high, low_gain, high_gain, eps, dtype, HEADS, DIM, PER_HEAD, CENTERED
        )
    low, high = (
        rounded(rounded(low * cos, dtype) - rounded(high * sin, dtype), dtype),
        rounded(rounded(high * cos, dtype) + rounded(low * sin, dtype), dtype),
    )
    if NORM == "after":
        low, high = _normed(
            low, high, low_gain, high_gain, eps, dtype, HEADS, DIM, PER_HEAD, CENTERED
        )
    if growth is not None:
        low, high = low * growth, high * growth
    at, stored = target + heads * head_stride, inside & (heads < stored_heads)
    tl.store(at + lows, low, stored)
    tl.store(at + highs, high, stored)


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
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM: tl.constexpr,
    PER_HEAD: tl.constexpr,
    CENTERED: tl.constexpr,
    PERIOD: tl.constexpr,
    GAIN: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    row = qkv + token * ((HEADS + 2 * KV_HEADS) * DIM)
    position = tl.load(positions + token)
    angles = cos_sin + position.to(tl.int64) * (2 * PAIRS)
    growth = None
    if PERIOD is not None:
        growth = 1 + GAIN * tl.log(1 + ((position + 1) // PERIOD).to(tl.float32))
    if tl.program_id(1) == 0:
        _rotate(
            row, q_gain, queries + token * (HEADS * DIM), DIM, HEADS, angles, eps, growth,
            HEADS, DIM, HEAD_BLOCK, HALF_BLOCK, PAIRS, INTERLEAVED, NORM, PER_HEAD,
            CENTERED, OVERLAP,
        )  # fmt: skip
    else:
        slot = tl.load(slots + token).to(tl.int64)
        stored_heads = tl.where(slot >= 0, KV_HEADS, 0)
        start = (slot // PAGE * (KV_HEADS * PAGE) + slot % PAGE) * DIM
        _rotate(
            row + HEADS * DIM, k_gain, k_cache + start, PAGE * DIM, stored_heads, angles, eps, None,
            KV_HEADS, DIM, KV_BLOCK, HALF_BLOCK, PAIRS, INTERLEAVED, NORM, PER_HEAD,
            CENTERED, OVERLAP,
        )  # fmt: skip
        heads, dims = tl.arange(0, KV_BLOCK)[:, None], tl.arange(0, 2 * HALF_BLOCK)[None, :]
        inside = (heads < stored_heads) & (dims < DIM)
        values = tl.load(row + (HEADS + KV_HEADS + heads) * DIM + dims, inside, 0.0)
        # A NaN among the values would reach earlier rows too, since 0 * NaN is NaN. So it moves to
        # the key, where it reaches only the rows that see this one.
        finite = tl.abs(values.to(tl.float32)) < float("inf")
        cells = start + heads * (PAGE * DIM) + dims
        tl.store(v_cache + cells, tl.where(finite, values, 0.0), inside)
        tl.debug_barrier()
        tl.store(k_cache + cells, float("nan"), inside & ~finite)
