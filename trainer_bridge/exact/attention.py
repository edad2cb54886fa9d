"""Head norms, RoPE and attention: the sampler's forward, and torch's flash attention backward."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.backends import Kernels
from sampler_kernels.operands import PAGE, HeadNorms
from trainer_bridge.exact.dense import recomputed
from trainer_bridge.exact.layout import Layout


def attend(
    kernels: Kernels,
    layout: Layout,
    qkv: Tensor,
    kv_heads: int,
    norms: HeadNorms | None,
    scale: float,
) -> Tensor:
    """[T, heads, D], from qkv [T, (heads + 2 KV heads) * D]."""
    dim, positions = layout.cos_sin.shape[1], layout.batch.positions
    eps = norms.eps if norms else 0.0

    def kernel(qkv: Tensor, *gains: Tensor) -> Tensor:
        keys, values = qkv.new_empty((2, layout.pages, kv_heads, PAGE, dim))
        norms = HeadNorms(gains[0], gains[1], eps) if gains else None
        queries = kernels.rope_and_store(
            qkv, positions, layout.slots, layout.cos_sin, norms, keys, values
        )
        return kernels.attention.attention(queries, keys, values, layout.batch, scale)

    def twin(qkv: Tensor, *gains: Tensor) -> Tensor:
        heads = qkv.shape[1] // dim - 2 * kv_heads
        q, k, v = qkv.unflatten(1, (-1, dim)).split([heads, kv_heads, kv_heads], dim=1)
        if gains:
            q, k = _norm(q, gains[0], eps), _norm(k, gains[1], eps)
        cos, sin = layout.cos_sin[positions, None].chunk(2, dim=-1)
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        q, k = (torch.addcmul(x * cos, x.roll(dim // 2, -1), sin) for x in (q, k))
        return _causal_attention(q, k, v.contiguous(), layout, scale)

    return recomputed(kernel, twin, qkv, *(norms[:2] if norms else ()))


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.reshape(-1, len(gain)), gain.shape, gain, eps).view(x.shape)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float) -> Tensor:
    if q.is_cuda and q.dtype != torch.float32:
        # What torch.nn.attention.varlen calls; its own arguments change with every release.
        # A longest sequence of 1 would select a decoding path that has no backward.
        bounds, longest = layout.bounds, max(*layout.lengths, 2)
        out: Tensor = torch.ops.aten._flash_attention_forward(
            q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale
        )[0]
        return out
    sequences = (x.transpose(0, 1)[None].split(layout.lengths, dim=2) for x in (q, k, v))
    results = [
        functional.scaled_dot_product_attention(
            a, b, c, is_causal=True, scale=scale, enable_gqa=True
        )
        for a, b, c in zip(*sequences, strict=True)
    ]
    return torch.cat(results, dim=2)[0].transpose(0, 1)
