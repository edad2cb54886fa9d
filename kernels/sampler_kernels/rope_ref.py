"""The norms of queries and keys, RoPE, and the write to the KV cache, in torch."""

import torch
from torch import Tensor

from sampler_kernels.norm_ref import rms_norm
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
    _, kv_heads, _, dim = k_cache.shape
    q, k, v = qkv.unflatten(1, (-1, dim)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    q, k = positioned(q, k, positions, cos_sin, norms, rotation)
    real = slots >= 0
    pages, offsets = slots[real] // PAGE, slots[real] % PAGE
    k_cache[pages, :, offsets] = k[real]
    v_cache[pages, :, offsets] = v[real]
    return q


def positioned(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    norms: HeadNorms | None,
    rotation: Rotation,
) -> tuple[Tensor, Tensor]:
    """Queries and keys [T, heads, D], normed and rotated."""
    if norms and not rotation.norm_after:
        q, k = _norm(q, norms.query, norms), _norm(k, norms.key, norms)
    if rotation.rotate:
        cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
        q, k = (_rotate(x, cos, sin, rotation.interleaved) for x in (q, k))
    if norms and rotation.norm_after:
        q, k = _norm(q, norms.query, norms), _norm(k, norms.key, norms)
    if rotation.temperature:
        period, gain = rotation.temperature
        periods = ((positions + 1) // period).to(torch.promote_types(q.dtype, torch.float32))
        q = (q * (1 + gain * periods.log1p())[:, None, None]).to(q.dtype)
    return q, k


def _norm(x: Tensor, gain: Tensor | None, norms: HeadNorms) -> Tensor:
    gain = x.new_ones(x.shape[-1]) if gain is None else gain
    return rms_norm(x.reshape(-1, len(gain)), gain, norms.eps, norms.centered).view(x.shape)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    rotated, rest = x.tensor_split([2 * cos.shape[-1]], dim=-1)
    low, high = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, dim=-1)
    halves = [low * cos - high * sin, high * cos + low * sin]
    if interleaved:
        halves = [torch.stack(halves, dim=-1).flatten(-2)]
    return torch.cat([*halves, rest], dim=-1)
