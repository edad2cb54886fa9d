"""Latent attention: the sampler's forward, and flash attention's backward on expanded keys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.latent_ref import rotated
from sampler_kernels.operands import PAGE
from sampler_kernels.variants import LatentShape
from sampler_specs.lora import absorbed_factors
from trainer_bridge.exact import lora
from trainer_bridge.exact.dense import recomputed
from trainer_bridge.exact.flash import causal_attention
from trainer_bridge.exact.layout import Layout
from trainer_bridge.exact.support import Setup


def attend(
    setup: Setup, shape: LatentShape, layout: Layout, terms: lora.Terms | None, *inputs: Tensor
) -> Tensor:
    """[T, heads, value]. `inputs` are the queries, the cache's entries and kv_b_proj's weight, and
    `terms` are that weight's."""
    kernels, batch, scale = setup.kernels, layout.batch, setup.spec.attention_scale

    def add_by_head(out: Tensor, x: Tensor, which: int, factors: Sequence[Tensor]) -> None:
        if terms:
            own = absorbed_factors(shape, terms.over(factors).factors[0])[which]
            tiles = lora.every_row(kernels, x).per_head(setup.spec.heads, 1)
            kernels.add_head_lora(out, x, lora.in_one_slot([own.b.shape[2]], {0: own}), tiles)

    def kernel(queries: Tensor, entries: Tensor, up: Tensor, *factors: Tensor) -> Tensor:
        cache = entries.new_empty((layout.pages, 1, PAGE, shape.entry))
        absorbed = kernels.absorb_and_store(
            shape, queries, *entries.tensor_split([shape.rank], 1), up,
            batch.positions, layout.slots, layout.cos_sin, cache,
        )  # fmt: skip
        add_by_head(absorbed, queries, 0, factors)
        mixed = kernels.attention.attention(absorbed, cache, cache[..., : shape.rank], batch, scale)
        values = kernels.expand_values(shape, mixed, up)
        add_by_head(values, mixed, 1, factors)
        return values

    def reference(queries: Tensor, entries: Tensor, up: Tensor, *factors: Tensor) -> Tensor:
        heads, angles = setup.spec.heads, layout.cos_sin[batch.positions]
        q = rotated(shape, queries.unflatten(1, (heads, -1)), angles)
        latents, rotary = rotated(shape, entries[:, None], angles).tensor_split([shape.rank], 2)
        expanded = functional.linear(latents[:, 0], up)
        if terms:
            own = terms.over(factors).factors[0]
            expanded = expanded + lora.term(lora.dense_matmul, own, latents[:, 0])
        plain, v = expanded.unflatten(1, (heads, -1)).tensor_split([shape.plain], 2)
        k = torch.cat([plain, rotary.expand(-1, heads, -1)], 2)
        # Flash attention takes one size for all three.
        size = max(q.shape[2], shape.value)
        q, k, v = (functional.pad(x, (0, size - x.shape[2])) for x in (q, k, v))
        return causal_attention(q, k, v, None, layout.sequences[0], 0, scale)[..., : shape.value]

    return recomputed(kernel, reference, *inputs, *(terms.tensors() if terms else ()))
