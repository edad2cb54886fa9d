"""The decoder's tensors. They are allocated once and only ever written in place."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from itertools import repeat

import torch
from torch import Tensor

from sampler.model.shard import Shard
from sampler_kernels.delta_plan import DeltaWeights
from sampler_kernels.formats.base import UNQUANTIZED, ExpertFormat, Packed
from sampler_specs.spec import ModelSpec


@dataclass(frozen=True)
class Mlp:
    gate_up: Tensor
    """[2 I, H], gate rows first; experts are stacked along a leading axis."""
    down: Tensor
    """[H, I]."""
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None
    """All four as in `ExpertExtras`."""

    def packed(self) -> tuple[Packed, Packed]:
        return Packed(self.gate_up, self.gate_up_scales), Packed(self.down, self.down_scales)


@dataclass(frozen=True, kw_only=True)
class Attention:
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    sinks: Tensor | None
    out: Tensor
    out_bias: Tensor | None


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    projection: Tensor
    """`LatentSpec.projections`, joined."""
    q_norm: Tensor | None
    q_up: Tensor | None
    kv_norm: Tensor
    kv_up: Tensor
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    projection: Tensor
    """`DeltaSpec.projections`, joined."""
    inner: DeltaWeights
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer_norm: Tensor
    mixer: Attention | LatentAttention | DeltaNet
    mlp_norm: Tensor
    router: Tensor | None
    """Float32 whatever the dtype: rounding it would change which experts win."""
    router_bias: Tensor | None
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
    expert_format: ExpertFormat

    def tensors(self) -> list[Tensor]:
        """Every weight, once."""
        return list({id(tensor): tensor for tensor in _walk(self)}.values())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def expert_stacks(self) -> list[list[Tensor]]:
        """For each MoE layer, the tensors that have a slot for each expert."""
        return [list(_walk(layer.mlp)) for layer in self.layers if layer.router is not None]


def _walk(node: object) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, list | tuple) or is_dataclass(node):
        for child in node if isinstance(node, list | tuple) else vars(node).values():
            yield from _walk(child)


def allocate_weights(
    spec: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard | None = None,
    expert_format: ExpertFormat = UNQUANTIZED,
) -> Weights:
    slots = iter(shard.room[:, shard.group.rank].tolist()) if shard else repeat(spec.num_experts)
    hidden, dim, names = spec.hidden_size, spec.head_dim, spec.names
    q_size, kv_size, qkv_size = spec.heads * dim, spec.kv_heads * dim, sum(spec.qkv_sizes)

    def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype)

    def mlp(inner: int) -> Mlp:
        return Mlp(new(2 * inner, hidden), new(hidden, inner))

    def stack(count: int, outputs: int, inputs: int) -> Packed:
        layout = expert_format.row_layout(inputs, dtype)
        return Packed(*(new(count, outputs, *row, dtype=stored) for row, stored in layout))

    def experts(count: int) -> Mlp:
        gate_up, down = (stack(count, *shape) for shape in spec.expert_shapes)
        gate_up_bias, down_bias = (
            new(count, outputs) if names.expert_biases else None
            for outputs, _ in spec.expert_shapes
        )
        return Mlp(
            gate_up.values, down.values, gate_up_bias, down_bias, gate_up.scales, down.scales
        )

    def mixer(index: int) -> Attention | LatentAttention | DeltaNet:
        if latent := spec.latent:
            (first, *queries, last), rank = spec.attention_shapes, latent.shape.rank
            return LatentAttention(
                projection=new(*first),
                q_norm=new(latent.query_rank) if queries else None,
                q_up=new(*queries[0]) if queries else None,
                kv_norm=new(rank),
                kv_up=new(spec.heads * (latent.shape.plain + latent.shape.value), rank),
                out=new(*last),
            )
        if spec.delta and index in spec.delta.layers:
            shape, heads = spec.delta.shape, spec.delta.shape.value_heads
            conv, gain = new(shape.channels, 1, shape.taps), new(shape.value_dim)
            return DeltaNet(
                projection=new(shape.projected, hidden),
                inner=DeltaWeights(conv, new(heads), new(heads), gain),
                out=new(hidden, shape.values),
            )
        qk_norm = spec.attention(index).qk_norm
        gains, per_head = qk_norm in ("head", "all"), qk_norm == "head"
        return Attention(
            qkv=new(qkv_size, hidden),
            qkv_bias=new(qkv_size) if spec.qkv_bias else None,
            q_norm=new(dim if per_head else q_size) if gains else None,
            k_norm=new(dim if per_head else kv_size) if gains else None,
            sinks=new(spec.heads) if names.sinks else None,
            out=new(hidden, q_size),
            out_bias=new(hidden) if spec.out_bias else None,
        )

    def layer(index: int) -> Layer:
        sparse = index in spec.moe_layers
        shared, biased = sparse and spec.shared_size > 0, sparse and names.router_bias
        return Layer(
            mixer_norm=new(hidden),
            mixer=mixer(index),
            mlp_norm=new(hidden),
            router=new(spec.num_experts, hidden, dtype=torch.float32) if sparse else None,
            router_bias=new(spec.num_experts, dtype=torch.float32) if biased else None,
            mlp=experts(next(slots)) if sparse else mlp(spec.dense_size),
            shared=mlp(spec.shared_size) if shared else None,
            shared_gate=new(1, hidden) if shared and names.shared_gate else None,
        )

    embedding = new(spec.vocab_size, hidden)
    return Weights(
        embedding=embedding,
        layers=[layer(index) for index in range(spec.layers)],
        norm=new(hidden),
        head=embedding if spec.tied else new(spec.vocab_size, hidden),
        expert_format=expert_format,
    )
