"""The forward pass of every family."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sampler.cache.kinds import CacheKind, ChunkCache, FullCache, WindowCache
from sampler.model.shard import RowExchange, Shard
from sampler.model.weights import Attention, DeltaNet, LatentAttention, Layer, Mlp, Weights
from sampler_kernels.backends import Kernels
from sampler_kernels.delta_plan import StateBatch
from sampler_kernels.operands import (
    AttentionBatch,
    AttentionExtras,
    ExpertExtras,
    Mix,
    Routing,
)
from sampler_specs.spec import AttentionSpec, ModelSpec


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


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    cos_sin: Tensor
    shard: Shard | None = None
    """Present if other ranks hold some of the experts."""

    def model_bytes(self) -> int:
        """The size of the whole model's weights, of which this rank may hold a part."""
        experts = self.spec.num_experts
        stacks = [stack for layer in self.weights.expert_stacks() for stack in layer]
        return self.weights.nbytes + sum(s[0].nbytes * (experts - len(s)) for s in stacks)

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
        routes = enumerate(all_routes.unbind(1))
        delta: Tensor | Mix | None = None
        for index, (layer, cache) in enumerate(zip(self.weights.layers, rows.caches, strict=False)):
            residual, x = add_norm(residual, delta, layer.mixer_norm)
            match layer.mixer, cache:
                case Attention() as mixer, LayerCache() as paged:
                    delta = self._attention(x, mixer, spec.attention(index), paged)
                case LatentAttention() as latent, LayerCache() as paged:
                    delta = self._latent_attention(x, latent, paged)
                case DeltaNet() as recurrent, StateBatch() as states:
                    delta = self._delta_net(x, recurrent, index, states)
            residual, x = add_norm(residual, delta, layer.mlp_norm)
            if layer.router is None:
                delta = self._mlp(x, layer.mlp)
            else:
                delta = self._experts(x, layer, *next(routes), slots, exchange)
        if exchange:
            rows.routes.copy_(exchange.own(all_routes))
        return add_norm(residual, delta, self.weights.norm)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        scale = self.spec.logit_scale
        return self.kernels.linear(hidden, self.weights.head, scale=scale, dtype=torch.float32)

    def run_experts(self, x: Tensor, routing: Routing, mlp: Mlp) -> Mix:
        extras = ExpertExtras(
            mlp.gate_up_bias, mlp.down_bias, mlp.gate_up_scales, mlp.down_scales,
            self.spec.activation, self.spec.gates_scale_input,
        )  # fmt: skip
        return self.kernels.moe.experts(x, routing, mlp.gate_up, mlp.down, *_if_any(extras))

    def _attention(
        self, x: Tensor, layer: Attention, kind: AttentionSpec, cache: LayerCache
    ) -> Tensor:
        spec, kernels, (keys, values, slots, batch) = self.spec, self.kernels, cache
        norms = spec.head_norms(kind, layer.q_norm, layer.k_norm)
        qkv, gate = spec.split_gate(kernels.linear(x, layer.qkv, layer.qkv_bias))
        queries = kernels.rope_and_store(
            qkv, batch.positions, slots, self.cos_sin, norms, keys, values, kind.rotation
        )
        extras = _if_any(AttentionExtras(kind.window, kind.chunk, layer.sinks))
        attend = kernels.attention.attention
        mixed = attend(queries, keys, values, batch, spec.attention_scale, *extras)
        mixed = mixed if gate is None else mixed * gate
        return kernels.linear(mixed.flatten(1), layer.out, layer.out_bias)

    def _latent_attention(self, x: Tensor, layer: LatentAttention, cache: LayerCache) -> Tensor:
        spec, kernels, (keys, values, slots, batch) = self.spec, self.kernels, cache
        assert spec.latent
        shape, eps = spec.latent.shape, spec.latent.norm_eps
        queries, latents, rotary = spec.latent.split(kernels.linear(x, layer.projection))
        if layer.q_up is not None:
            queries = kernels.linear(
                kernels.add_norm(queries, None, layer.q_norm, eps)[1], layer.q_up
            )
        entries = torch.cat([kernels.add_norm(latents, None, layer.kv_norm, eps)[1], rotary], 1)
        queries = kernels.absorb_and_store(
            shape, queries, entries, layer.kv_up, batch.positions, slots, self.cos_sin, keys
        )
        mixed = kernels.attention.attention(queries, keys, values, batch, spec.attention_scale)
        return kernels.linear(
            kernels.expand_values(shape, mixed, layer.kv_up).flatten(1), layer.out
        )

    def _delta_net(self, x: Tensor, layer: DeltaNet, index: int, states: StateBatch) -> Tensor:
        spec, kernels = self.spec, self.kernels
        assert spec.delta
        projected = spec.delta.in_order(kernels.linear(x, layer.projection))
        place = spec.delta.layers.index(index)
        mixed = kernels.delta_rule(projected, layer.inner, spec.norm_eps, states, place)
        return kernels.linear(mixed, layer.out)

    def _mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, mlp.gate_up, gated=True), mlp.down)

    def _experts(
        self, x: Tensor, layer: Layer, index: int, routes: Tensor, slots: Tensor,
        exchange: RowExchange | None,
    ) -> Tensor | Mix:  # fmt: skip
        """With an exchange, `x` has this rank's rows, and `routes` and `slots` those of all."""
        kernels, shard = self.kernels, self.shard
        all_rows = exchange.gather(x) if exchange else x
        routing = kernels.route(
            all_rows, layer.router, routes, slots, self.spec.gating, layer.router_bias,
            shard and shard.local_ids[index],
        )  # fmt: skip
        mix = self.run_experts(all_rows, routing, layer.mlp)
        if shard:
            routed = (exchange or shard).total(kernels.combine(mix, torch.float64), x.dtype)
        elif layer.shared:
            routed = kernels.combine(mix)
        else:
            return mix  # The next `add_norm` fuses the combine.
        if layer.shared is None:
            return routed
        shared = self._mlp(x, layer.shared)
        if layer.shared_gate is not None:
            shared = kernels.linear(x, layer.shared_gate).sigmoid() * shared
        return routed + shared


def _if_any(extras: tuple[object, ...]) -> tuple[object, ...]:
    """Back ends that take no extras are called without that argument."""
    return (extras,) if any(isinstance(field, Tensor) or field for field in extras) else ()
