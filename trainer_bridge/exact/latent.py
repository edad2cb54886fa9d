"""Latent attention: the sampler's forward, and flash attention's backward on expanded keys."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.latent_ref import rotated
from sampler_kernels.operands import PAGE
from sampler_kernels.variants import LatentShape
from trainer_bridge.exact.dense import recomputed
from trainer_bridge.exact.flash import causal_attention
from trainer_bridge.exact.layout import Layout
from trainer_bridge.exact.support import Setup


def attend(setup: Setup, shape: LatentShape, layout: Layout, *inputs: Tensor) -> Tensor:
    """[T, heads, value]. `inputs` are the queries, entries and weight of `absorb_and_store`."""
    kernels, batch, scale = setup.kernels, layout.batch, setup.spec.attention_scale

    def kernel(queries: Tensor, entries: Tensor, up: Tensor) -> Tensor:
        cache = entries.new_empty((layout.pages, 1, PAGE, shape.entry))
        queries = kernels.absorb_and_store(
            shape, queries, entries, up, batch.positions, layout.slots, layout.cos_sin, cache
        )
        mixed = kernels.attention.attention(queries, cache, cache[..., : shape.rank], batch, scale)
        return kernels.expand_values(shape, mixed, up)

    def reference(queries: Tensor, entries: Tensor, up: Tensor) -> Tensor:
        heads, angles = setup.spec.heads, layout.cos_sin[batch.positions]
        q = rotated(shape, queries.unflatten(1, (heads, -1)), angles)
        latents, rotary = rotated(shape, entries[:, None], angles).tensor_split([shape.rank], 2)
        expanded = functional.linear(latents[:, 0], up).unflatten(1, (heads, -1))
        plain, v = expanded.tensor_split([shape.plain], 2)
        k = torch.cat([plain, rotary.expand(-1, heads, -1)], 2)
        # Flash attention takes one size for all three.
        size = max(q.shape[2], shape.value)
        q, k, v = (functional.pad(x, (0, size - x.shape[2])) for x in (q, k, v))
        return causal_attention(q, k, v, None, layout.sequences[0], 0, scale)[..., : shape.value]

    return recomputed(kernel, reference, *inputs)
