"""Multi-head latent attention, before and after attention, in torch."""

import torch
from torch import Tensor

from sampler_kernels.variants import LatentShape


def absorb_and_store(
    shape: LatentShape, queries: Tensor, latents: Tensor, keys: Tensor, up: Tensor,
    positions: Tensor, slots: Tensor, cos_sin: Tensor, cache: Tensor,
) -> Tensor:  # fmt: skip
    queries = rotated(
        shape, queries.unflatten(1, (-1, shape.plain + shape.rotary)), cos_sin[positions]
    )
    real, entries = slots >= 0, torch.cat([latents, keys], 1)
    cache.view(-1, shape.entry)[slots[real]] = rotated(shape, entries[:, None], cos_sin[positions])[
        real, 0
    ]
    plain, rotary = queries.tensor_split([shape.plain], 2)
    return torch.cat([torch.einsum("thp,hpr->thr", plain, shape.split(up)[0]), rotary], 2)


def expand_values(shape: LatentShape, mixed: Tensor, up: Tensor) -> Tensor:
    return torch.einsum("thr,hvr->thv", mixed, shape.split(up)[1]).contiguous()


def rotated(shape: LatentShape, x: Tensor, angles: Tensor) -> Tensor:
    """[T, heads, D] with RoPE on its last dimensions. `angles` are these rows of the table."""
    cos, sin = angles[:, None].chunk(2, 2)
    rest, rotary = x.tensor_split([-shape.rotary], 2)
    low, high = rotary.unflatten(2, (-1, 2)).unbind(3) if shape.interleaved else rotary.chunk(2, 2)
    return torch.cat([rest, low * cos - high * sin, high * cos + low * sin], 2)
