"""The decoder's tensors. They are allocated once and only ever written in place."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from itertools import repeat

import torch
from torch import Tensor

from sampler.model.spec import ModelSpec
from sampler.parallel.shard import Shard


@dataclass(frozen=True)
class Mlp:
    gate_up: Tensor
    """[2 I, H], gate rows first; experts are stacked along a leading axis."""
    down: Tensor
    """[H, I]."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Tensor
    out_bias: Tensor | None
    mlp_norm: Tensor
    router: Tensor | None
    """Float32 whatever the dtype: rounding it would change which experts win."""
    mlp: Mlp
    """Stacked experts if there is a router."""
    shared: Mlp | None
    shared_gate: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Weights:
    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Tensor

    def tensors(self) -> list[Tensor]:
        """Every weight, once."""
        return list({id(tensor): tensor for tensor in _walk(self)}.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def expert_stacks(self) -> list[tuple[Tensor, Tensor]]:
        """(gate_up, down) of each MoE layer."""
        mlps = [layer.mlp for layer in self.layers if layer.router is not None]
        return [(mlp.gate_up, mlp.down) for mlp in mlps]


def _walk(node: object) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, list) or is_dataclass(node):
        for child in node if isinstance(node, list) else vars(node).values():
            yield from _walk(child)


def allocate_weights(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, shard: Shard | None = None
) -> Weights:
    slots = iter(shard.room[:, shard.group.rank].tolist()) if shard else repeat(spec.num_experts)
    hidden, dim = spec.hidden_size, spec.head_dim
    q_size, kv_size = spec.heads * dim, spec.kv_heads * dim

    def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype)

    def mlp(inner: int, *stack: int) -> Mlp:
        return Mlp(new(*stack, 2 * inner, hidden), new(*stack, hidden, inner))

    def layer(sparse: bool) -> Layer:
        shared, per_head = sparse and spec.shared_size > 0, spec.qk_norm == "head"
        return Layer(
            attention_norm=new(hidden),
            qkv=new(q_size + 2 * kv_size, hidden),
            qkv_bias=new(q_size + 2 * kv_size) if spec.qkv_bias else None,
            q_norm=new(dim if per_head else q_size) if spec.qk_norm else None,
            k_norm=new(dim if per_head else kv_size) if spec.qk_norm else None,
            out=new(hidden, q_size),
            out_bias=new(hidden) if spec.out_bias else None,
            mlp_norm=new(hidden),
            router=new(spec.num_experts, hidden, dtype=torch.float32) if sparse else None,
            mlp=mlp(spec.expert_size, next(slots)) if sparse else mlp(spec.dense_size),
            shared=mlp(spec.shared_size) if shared else None,
            shared_gate=new(1, hidden) if shared else None,
        )

    embedding = new(spec.vocab_size, hidden)
    return Weights(
        embedding=embedding,
        layers=[layer(index in spec.moe_layers) for index in range(spec.layers)],
        norm=new(hidden),
        head=embedding if spec.tied else new(spec.vocab_size, hidden),
    )


def randomize(weights: Weights, spec: ModelSpec, shard: Shard | None = None) -> None:
    """Seeded random weights whose routing is as even as a trained model's.

    Small residual writes keep each token's own embedding in charge of its routing. Without
    that, all tokens drift to the same few experts and a benchmark reads far too few weights.
    """
    generator = torch.Generator(weights.norm.device).manual_seed(0)
    stds = {id(weights.embedding): 0.02 if spec.tied else 1.0}
    norms = {id(weights.norm)}
    for layer in weights.layers:
        writers = layer.out, layer.mlp.down, layer.shared and layer.shared.down
        stds |= dict.fromkeys(map(id, writers), 0.02 / (2 * spec.layers) ** 0.5)
        norms |= set(map(id, (layer.attention_norm, layer.mlp_norm, layer.q_norm, layer.k_norm)))
    layers = {id(stack): i for i, stacks in enumerate(weights.expert_stacks()) for stack in stacks}
    for tensor in weights.tensors():
        std = stds.get(id(tensor), 0.02)
        if id(tensor) in norms:
            tensor.fill_(1)
        elif shard and id(tensor) in layers:  # The same model as on one rank.
            whole = tensor.new_empty(spec.num_experts, *tensor.shape[1:])
            whole.normal_(0, std, generator=generator)
            for expert, slot in shard.held(layers[id(tensor)], range(spec.num_experts)):
                tensor[slot] = whole[expert]
        else:
            tensor.normal_(0, std, generator=generator)
