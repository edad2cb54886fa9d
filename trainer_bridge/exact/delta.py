"""Gated DeltaNet: the sampler's forward, and the backward of transformers' chunked delta rule."""

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.delta_plan import DeltaWeights
from sampler_kernels.variants import DeltaShape
from trainer_bridge.exact.dense import recomputed
from trainer_bridge.exact.layout import Layout
from trainer_bridge.exact.support import Setup


def mix(setup: Setup, layout: Layout, projected: Tensor, weights: DeltaWeights) -> Tensor:
    """[T, values] from [T, projected]."""
    states, eps = layout.states, setup.spec.norm_eps
    assert states

    def kernel(projected: Tensor, *weights: Tensor) -> Tensor:
        return setup.kernels.delta_rule(projected, DeltaWeights(*weights), eps, states, 0)

    def reference(projected: Tensor, *weights: Tensor) -> Tensor:
        return _chunked(states.form.shape, projected, DeltaWeights(*weights), eps, layout.lengths)

    return recomputed(kernel, reference, projected, *weights)


def _chunked(
    shape: DeltaShape, projected: Tensor, weights: DeltaWeights, eps: float, lengths: list[int]
) -> Tensor:
    # transformers hands this to flash-linear-attention, if that is installed.
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    heads = shape.value_heads
    channels, b, a, z = projected.split_with_sizes([shape.channels, heads, heads, shape.values], 1)
    log_decay = -weights.a_log.float().exp() * functional.softplus(a.float() + weights.dt_bias)
    mixed = []
    # One sequence at a time: the torch fallback would carry its state into the next.
    sequences = (part[None].split_with_sizes(lengths, 1) for part in (channels, log_decay, b))
    for x, decay, logits in zip(*sequences, strict=True):
        x = functional.pad(x.mT, (shape.taps - 1, 0))
        x = functional.silu(functional.conv1d(x, weights.conv, groups=shape.channels)).mT
        qk, v = x.tensor_split([-shape.values], 2)
        qk = qk.unflatten(2, (-1, shape.key_dim)).repeat_interleave(heads // shape.key_heads, 2)
        out, _ = torch_chunk_gated_delta_rule(
            *qk.chunk(2, 2), v.unflatten(2, (heads, -1)), g=decay, beta=logits.sigmoid(),
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        mixed.append(out[0])
    normed = functional.rms_norm(torch.cat(mixed), [shape.value_dim], weights.gain, eps)
    return (normed.flatten(1) * functional.silu(z.float())).to(projected.dtype)
