"""Head norms, RoPE and attention: the sampler's forward, and torch's flash attention backward."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels import rope_ref
from sampler_kernels.operands import PAGE, AttentionExtras, HeadNorms
from sampler_kernels.variants import Rotation
from sampler_specs.spec import AttentionSpec
from trainer_bridge.exact.dense import recomputed
from trainer_bridge.exact.flash import causal_attention
from trainer_bridge.exact.layout import Layout
from trainer_bridge.exact.support import Setup


def attend(
    setup: Setup, kind: AttentionSpec, layout: Layout, qkv: Tensor, *parameters: Tensor | None
) -> Tensor:
    """[T, heads, D], from qkv [T, (heads + 2 KV heads) * D].

    `parameters` are the gains of the queries' and keys' norms, and the sinks; None where absent.
    """
    kernels, spec, positions = setup.kernels, setup.spec, layout.batch.positions
    dim, scale, sequences = spec.head_dim, spec.attention_scale, layout.sequences[kind.chunk]

    norms = partial(spec.head_norms, kind)

    def kernel(qkv: Tensor, q_gain: Tensor, k_gain: Tensor, sinks: Tensor) -> Tensor:
        keys, values = qkv.new_empty((2, layout.pages, spec.kv_heads, PAGE, dim))
        queries = kernels.rope_and_store(
            qkv, positions, layout.slots, layout.cos_sin,
            norms(q_gain, k_gain), keys, values, kind.rotation,
        )  # fmt: skip
        extras = AttentionExtras(kind.window, kind.chunk, sinks)
        return kernels.attention.attention(queries, keys, values, layout.batch, scale, extras)

    def reference(qkv: Tensor, q_gain: Tensor, k_gain: Tensor, sinks: Tensor) -> Tensor:
        heads = qkv.unflatten(1, (-1, dim))
        qk, v = heads.split_with_sizes([spec.heads + spec.kv_heads, spec.kv_heads], dim=1)
        q, k = _positioned(qk, spec.heads, layout, norms(q_gain, k_gain), kind.rotation)
        return causal_attention(q, k, v, sinks, sequences, kind.window, scale)

    return recomputed(kernel, reference, qkv, *parameters)


def _positioned(
    qk: Tensor, heads: int, layout: Layout, norms: HeadNorms | None, rotation: Rotation
) -> Sequence[Tensor]:
    """The reference's queries and keys, in fewer launches for the default `Rotation`."""
    sizes, dim = [heads, qk.shape[1] - heads], qk.shape[2]

    def rotated(x: Tensor) -> Tensor:
        cos, sin = layout.rope_factors
        return torch.addcmul(x * cos, x.roll(dim // 2, -1), sin)

    usual = rotation == Rotation() and layout.cos_sin.shape[1] == dim
    if usual and norms is None:
        return rotated(qk).split_with_sizes(sizes, dim=1)
    q, k = qk.split_with_sizes(sizes, dim=1)
    if usual and norms and not norms.centered:
        return rotated(_norm(q, norms.query, norms.eps)), rotated(_norm(k, norms.key, norms.eps))
    return rope_ref.positioned(q, k, layout.batch.positions, layout.cos_sin, norms, rotation)


def _norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    width = x.shape[2] if gain is None else len(gain)
    return functional.rms_norm(x.reshape(-1, width), [width], gain, eps).view(x.shape)
