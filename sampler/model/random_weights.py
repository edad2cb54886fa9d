"""Seeded random weights whose routing is as even as a trained model's.

Weights that write to the residual stream are small, so a token's embedding decides its routing.
Otherwise all tokens drift to the same few experts, and a benchmark reads far too few weights.
"""

from collections.abc import Sequence

import torch

from sampler.model.shard import Shard
from sampler.model.weights import Attention, LatentAttention, Weights
from sampler_specs.spec import ModelSpec


def randomize(weights: Weights, spec: ModelSpec, shard: Shard | None = None) -> None:
    """Gives the same model on any number of ranks, and in any expert format up to rounding."""
    generator = torch.Generator(weights.norm.device).manual_seed(0)
    stds = {id(weights.embedding): 0.02 if spec.tied else 1.0}
    neutral = float(not spec.centered_norms)
    constants = {id(weights.norm): neutral}
    matrices = {}
    for layer in weights.layers:
        mixer, mlp = layer.mixer, layer.mlp
        writers = [mixer.out, mlp.down, mlp.down_bias, layer.shared and layer.shared.down]
        norms: list[torch.Tensor | None] = [layer.mixer_norm, layer.mlp_norm]
        if isinstance(mixer, Attention):
            writers.append(mixer.out_bias)
            norms += mixer.q_norm, mixer.k_norm
        elif isinstance(mixer, LatentAttention):
            norms += mixer.q_norm, mixer.kv_norm
        else:  # The state then lasts for some hundreds of tokens.
            constants |= {id(mixer.inner.gain): 1, id(mixer.inner.a_log): -5}
            stds[id(mixer.inner.conv)] = 0.5
        for writer in writers:
            stds[id(writer)] = 0.02 / (2 * spec.layers) ** 0.5
        constants |= dict.fromkeys(map(id, norms), neutral)
        for packed, shape in zip(mlp.packed(), spec.expert_shapes, strict=True):
            matrices[id(packed.values)] = packed, shape
    scales = {id(packed.scales) for packed, _ in matrices.values()}
    layers = {id(stack): i for i, stacks in enumerate(weights.expert_stacks()) for stack in stacks}

    def draw_experts(stack: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Draws every expert, and returns those that belong in this rank's slots."""
        values = weights.norm.new_empty(spec.num_experts, *shape)
        values.normal_(0, stds.get(id(stack), 0.02), generator=generator)
        return values[shard.expert_of_slot(layers[id(stack)])] if shard else values

    for tensor in weights.tensors():
        if (key := id(tensor)) in constants:
            tensor.fill_(constants[key])
        elif key not in layers:
            tensor.normal_(0, stds.get(key, 0.02), generator=generator)
        elif key in matrices:
            targets, shape = matrices[key]
            packed = weights.expert_format.pack(draw_experts(tensor, shape))
            for target, part in zip(targets.tensors(), packed.tensors(), strict=True):
                target.copy_(part)
        elif key not in scales:  # A bias.
            tensor.copy_(draw_experts(tensor, tensor.shape[1:]))
