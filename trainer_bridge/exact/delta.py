"""Gated DeltaNet: the sampler's forward, and the backward of transformers' chunked delta rule."""

from torch import Tensor
from torch.nn import functional

from sampler_kernels.delta_plan import DeltaWeights
from sampler_kernels.variants import DeltaShape
from trainer_bridge.exact.dense import recomputed
from trainer_bridge.exact.layout import Layout, Padded
from trainer_bridge.exact.support import Setup


def mix(setup: Setup, layout: Layout, projected: Tensor, weights: DeltaWeights) -> Tensor:
    """[T, values] from [T, projected]."""
    states, eps = layout.states, setup.spec.norm_eps
    assert states
    padded = layout.padded  # Not left to the backward pass, where its copies would stall the host.

    def kernel(projected: Tensor, *weights: Tensor) -> Tensor:
        return setup.kernels.delta_rule(projected, DeltaWeights(*weights), eps, states, 0)

    def reference(projected: Tensor, *weights: Tensor) -> Tensor:
        return _chunked(states.form.shape, projected, DeltaWeights(*weights), eps, padded)

    return recomputed(kernel, reference, projected, *weights)


def _chunked(
    shape: DeltaShape, projected: Tensor, weights: DeltaWeights, eps: float, padded: Padded
) -> Tensor:
    # transformers hands these to causal-conv1d and flash-linear-attention, if they are installed.
    from transformers.models.qwen3_next.modeling_qwen3_next import (
        causal_conv1d_fn,
        torch_chunk_gated_delta_rule,
    )

    heads = shape.value_heads
    channels, b, a, z = projected.split_with_sizes([shape.channels, heads, heads, shape.values], 1)
    log_decay = -weights.a_log.float().exp() * functional.softplus(a.float() + weights.dt_bias)
    mixed = []
    # Not packed: the torch fallback would carry one sequence's state into the next.
    for rows in padded.batches:
        x, decay, logits = (padded.take(part, rows) for part in (channels, log_decay, b))
        x = causal_conv1d_fn(x.mT, weights.conv[:, 0], None, activation="silu").mT
        qk, v = x.split_with_sizes([shape.channels - shape.values, shape.values], 2)
        qk = qk.unflatten(2, (-1, shape.key_dim)).repeat_interleave(heads // shape.key_heads, 2)
        out, _ = torch_chunk_gated_delta_rule(
            *qk.chunk(2, 2), v.unflatten(2, (heads, -1)), g=decay, beta=logits.sigmoid(),
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        mixed.append(out)
    in_order = padded.join(mixed)
    normed = functional.rms_norm(in_order.float(), [shape.value_dim], weights.gain.float(), eps)
    return (normed.flatten(1) * functional.silu(z.float())).to(projected.dtype)
