"""Seeded random weights whose routing is as even as a trained model's.

Small residual writes keep each token's own embedding in charge of its routing. Without that, all
tokens drift to the same few experts and a benchmark reads far too few weights.
"""

import torch

from sampler.model.weights import Weights
from sampler.parallel.shard import Shard
from sampler_kernels.fp8 import quantize
from sampler_specs.spec import ModelSpec


def randomize(weights: Weights, spec: ModelSpec, shard: Shard | None = None) -> None:
    """The model is the same on any number of ranks, and FP8 experts are its own, rounded."""
    generator = torch.Generator(weights.norm.device).manual_seed(0)
    stds = {id(weights.embedding): 0.02 if spec.tied else 1.0}
    norms = {id(weights.norm)}
    scales: dict[int, torch.Tensor] = {}
    for layer in weights.layers:
        mlp = layer.mlp
        writers = layer.out, layer.out_bias, mlp.down, mlp.down_bias
        for writer in (*writers, layer.shared and layer.shared.down):
            stds[id(writer)] = 0.02 / (2 * spec.layers) ** 0.5
        norms |= set(map(id, (layer.attention_norm, layer.mlp_norm, layer.q_norm, layer.k_norm)))
        if mlp.gate_up_scales is not None and mlp.down_scales is not None:
            scales |= {id(mlp.gate_up): mlp.gate_up_scales, id(mlp.down): mlp.down_scales}
    derived = set(map(id, scales.values()))
    layers = {id(stack): i for i, stacks in enumerate(weights.expert_stacks()) for stack in stacks}

    for tensor in weights.tensors():
        key, std = id(tensor), stds.get(id(tensor), 0.02)
        if key in norms:
            tensor.fill_(1)
        elif key not in layers:
            tensor.normal_(0, std, generator=generator)
        elif key not in derived:
            values = weights.norm.new_empty(spec.num_experts, *tensor.shape[1:])
            values.normal_(0, std, generator=generator)
            if shard:  # Spare slots get expert 0.
                held = {slot: e for e, slot in shard.held(layers[key], range(spec.num_experts))}
                values = values[[held.get(slot, 0) for slot in range(len(tensor))]]
            if key in scales:
                values, scales[key][:] = quantize(values)
            tensor.copy_(values)
