"""The forward pass of every family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sampler.cache.kinds import CacheKind, ChunkCache, FullCache, WindowCache
from sampler.model.adapter_batch import AdapterBatch
from sampler.model.adapter_slots import AdapterSlots
from sampler.model.shard import RowExchange, Shard
from sampler.model.weights import Attention, DeltaNet, LatentAttention, Layer, Mlp, Weights
from sampler_kernels.backends import Kernels
from sampler_kernels.delta_plan import StateBatch
from sampler_kernels.lora_operands import ExpertAdapters
from sampler_kernels.operands import (
    AttentionBatch,
    AttentionExtras,
    ExpertExtras,
    Mix,
    Routing,
)
from sampler_specs.spec import AttentionSpec, ModelSpec

Linear = Callable[..., Tensor]
"""`Kernels.linear`, or `AdapterBatch.linear`."""


class LayerCache(NamedTuple):
    """One layer's KV cache, as a step sees it."""

    keys: Tensor
    values: Tensor
    slots: Tensor
    """Where each row's keys and values go; -1 marks padding."""
    batch: AttentionBatch


class Rows(NamedTuple):
    """The T token rows of a step."""

    tokens: Tensor
    slots: Tensor
    """Negative for padding."""
    caches: Sequence[LayerCache | StateBatch]
    routes: Tensor
    """[T, MoE layers, K] int16: -1 or forced experts going in, the experts used coming out."""
    exchange: RowExchange | None = None
    """Present if other ranks have other rows."""
    adapters: Tensor | None = None
    """[T] int32: each row's adapter slot, or -1. Present if the decoder has such slots."""


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    cos_sin: Tensor
    shard: Shard | None = None
    """Present if other ranks hold some of the experts."""
    adapters: AdapterSlots | None = None

    def model_bytes(self) -> int:
        """The size of the whole model's weights, of which this rank may hold a part."""
        experts = self.spec.num_experts
        stacks = [stack for layer in self.weights.expert_stacks() for stack in layer]
        return self.weights.nbytes + sum(s[0].nbytes * (experts - len(s)) for s in stacks)

    def expert_stacks(self) -> list[list[Tensor]]:
        """For each MoE layer, all that moves with an expert: its weights and its adapters."""
        return [
            stacks + (self.adapters.expert_stacks(layer) if self.adapters else [])
            for layer, stacks in enumerate(self.weights.expert_stacks())
        ]

    def cache_kind(self, layer: int) -> CacheKind:
        """Of a layer that has attention."""
        attention = self.spec.attention(layer)
        if self.kernels.attention.skips_unseen_pages and (attention.window or attention.chunk):
            return (
                WindowCache(attention.window) if attention.window else ChunkCache(attention.chunk)
            )
        return FullCache()

    def hidden_states(self, rows: Rows) -> Tensor:
        """[T, H], after the final norm."""
        spec = self.spec
        add_norm = partial(
            self.kernels.add_norm,
            eps=spec.norm_eps, scale=spec.residual_scale, centered=spec.centered_norms,
        )  # fmt: skip
        residual = functional.embedding(rows.tokens, self.weights.embedding)
        if spec.embedding_scale != 1:
            residual *= spec.embedding_scale
        exchange, slots, all_routes = rows.exchange, rows.slots, rows.routes
        if exchange:
            slots, all_routes = exchange.gather(slots), exchange.gather(all_routes)
        lora = None
        if self.adapters and rows.adapters is not None:
            lora = AdapterBatch(spec, self.kernels, self.adapters, rows.adapters, exchange)
        linear = lora.linear if lora else self.kernels.linear
        routes = enumerate(all_routes.unbind(1))
        delta: Tensor | Mix | None = None
        shared = None
        for index, (layer, cache) in enumerate(zip(self.weights.layers, rows.caches, strict=False)):
            residual, x = add_norm(residual, delta, layer.mixer_norm, shared=shared)
            match layer.mixer, cache:
                case Attention() as mixer, LayerCache() as paged:
                    delta = self._attention(x, mixer, spec.attention(index), paged, linear)
                case LatentAttention() as latent, LayerCache() as paged:
                    delta = self._latent_attention(x, latent, paged, lora)
                case DeltaNet() as recurrent, StateBatch() as states:
                    delta = self._delta_net(x, recurrent, index, states, linear)
            residual, x = add_norm(residual, delta, layer.mlp_norm)
            if layer.router is None:
                delta = _mlp(x, layer.mlp, linear)
            else:
                delta = self._experts(x, layer, *next(routes), slots, exchange, lora)
            shared = _shared_expert(x, layer, linear)
        if exchange:
            rows.routes.copy_(exchange.own(all_routes))
        return add_norm(residual, delta, self.weights.norm, shared=shared)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        scale = self.spec.logit_scale
        return self.kernels.linear(hidden, self.weights.head, scale=scale, dtype=torch.float32)

    def run_experts(
        self, x: Tensor, routing: Routing, mlp: Mlp, adapters: ExpertAdapters | None = None
    ) -> Mix:
        extras = ExpertExtras(
            mlp.gate_up_bias, mlp.down_bias, mlp.gate_up_scales, mlp.down_scales,
            self.spec.activation, self.spec.gates_scale_input,
        )  # fmt: skip
        experts = self.kernels.moe.experts
        if adapters:
            experts = partial(experts, adapters=adapters)
        return experts(x, routing, mlp.gate_up, mlp.down, *_if_any(extras))

    def _attention(
        self, x: Tensor, layer: Attention, kind: AttentionSpec, cache: LayerCache, linear: Linear
    ) -> Tensor:
        spec, kernels, (keys, values, slots, batch) = self.spec, self.kernels, cache
        norms = spec.head_norms(kind, layer.q_norm, layer.k_norm)
        qkv, gate = spec.split_gate(linear(x, layer.qkv, layer.qkv_bias))
        queries = kernels.rope_and_store(
            qkv, batch.positions, slots, self.cos_sin, norms, keys, values, kind.rotation
        )
        extras = _if_any(AttentionExtras(kind.window, kind.chunk, layer.sinks))
        attend = kernels.attention.attention
        mixed = attend(queries, keys, values, batch, spec.attention_scale, *extras)
        mixed = mixed if gate is None else mixed * gate
        return linear(mixed.flatten(1), layer.out, layer.out_bias)

    def _latent_attention(
        self, x: Tensor, layer: LatentAttention, cache: LayerCache, lora: AdapterBatch | None
    ) -> Tensor:
        spec, kernels, (keys, values, slots, batch) = self.spec, self.kernels, cache
        assert spec.latent
        shape, eps = spec.latent.shape, spec.latent.norm_eps
        linear = lora.linear if lora else kernels.linear
        queries, latents, rotary = spec.latent.split(linear(x, layer.projection))
        if layer.q_up is not None:
            queries = linear(kernels.add_norm(queries, None, layer.q_norm, eps)[1], layer.q_up)
        latents = kernels.add_norm(latents, None, layer.kv_norm, eps)[1]
        absorbed = kernels.absorb_and_store(
            shape, queries, latents, rotary, layer.kv_up,
            batch.positions, slots, self.cos_sin, keys,
        )  # fmt: skip
        if lora:
            lora.add_to_queries(absorbed, queries, layer.kv_up)
        mixed = kernels.attention.attention(absorbed, keys, values, batch, spec.attention_scale)
        expanded = kernels.expand_values(shape, mixed, layer.kv_up)
        if lora:
            lora.add_to_values(expanded, mixed, layer.kv_up)
        return linear(expanded.flatten(1), layer.out)

    def _delta_net(
        self, x: Tensor, layer: DeltaNet, index: int, states: StateBatch, linear: Linear
    ) -> Tensor:
        spec, kernels = self.spec, self.kernels
        assert spec.delta
        projected = spec.delta.in_order(linear(x, layer.projection))
        place = spec.delta.layers.index(index)
        mixed = kernels.delta_rule(projected, layer.inner, spec.norm_eps, states, place)
        return linear(mixed, layer.out)

    def _experts(
        self, x: Tensor, layer: Layer, index: int, routes: Tensor, slots: Tensor,
        exchange: RowExchange | None, lora: AdapterBatch | None,
    ) -> Tensor | Mix:  # fmt: skip
        """With an exchange, `x` has this rank's rows, and `routes` and `slots` those of all."""
        kernels, shard = self.kernels, self.shard
        all_rows = exchange.gather(x) if exchange else x
        routing = kernels.route(
            all_rows, layer.router, routes, slots, self.spec.gating, layer.router_bias,
            shard and shard.local_ids[index],
        )  # fmt: skip
        mix = self.run_experts(
            all_rows, routing, layer.mlp, lora.experts(layer.mlp) if lora else None
        )
        if shard:
            return (exchange or shard).total(kernels.combine(mix, torch.float64), x.dtype)
        return mix  # The next `add_norm` fuses the combine.


def _shared_expert(x: Tensor, layer: Layer, linear: Linear) -> Tensor | None:
    if layer.shared is None:
        return None
    shared = _mlp(x, layer.shared, linear)
    return shared if layer.shared_gate is None else linear(x, layer.shared_gate).sigmoid() * shared


def _mlp(x: Tensor, mlp: Mlp, linear: Linear) -> Tensor:
    return linear(linear(x, mlp.gate_up, gated=True), mlp.down)


def _if_any(extras: tuple[object, ...]) -> tuple[object, ...]:
    """Back ends that take no extras are called without that argument."""
    return (extras,) if any(isinstance(field, Tensor) or field for field in extras) else ()
