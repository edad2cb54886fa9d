"""The norms of queries and keys, RoPE, and the write to the KV cache, in torch."""

import torch
from torch import Tensor

from sampler_kernels.norm_ref import rms_norm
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
    _, kv_heads, _, dim = k_cache.shape
    q, k, v = qkv.unflatten(1, (-1, dim)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
    if norms:
        q, k = _norm(q, norms.query, norms.eps), _norm(k, norms.key, norms.eps)
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    real = slots >= 0
    pages, offsets = slots[real] // PAGE, slots[real] % PAGE
    k_cache[pages, :, offsets] = _rotate(k, cos, sin)[real]
    v_cache[pages, :, offsets] = v[real]
    return _rotate(q, cos, sin)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x.reshape(-1, len(weight)), weight, eps).view(x.shape)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
