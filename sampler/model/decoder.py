"""The forward pass of every family."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sampler.model.spec import ModelSpec
from sampler.model.weights import Layer, Mlp, Weights
from sampler.parallel.shard import Shard
from sampler_kernels.backends import Kernels
from sampler_kernels.operands import AttentionBatch, HeadNorms, Mix


class Rows(NamedTuple):
    """The T token rows of a step."""

    tokens: Tensor
    slots: Tensor
    """Where each row's keys and values go; -1 marks padding."""
    attention: AttentionBatch
    routes: Tensor
    """[T, MoE layers, K] int16: -1 or forced experts going in, the experts used coming out."""


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    weights: Weights
    kernels: Kernels
    cos_sin: Tensor
    shard: Shard | None = None
    """Present if other ranks hold some of the experts."""

    def hidden_states(self, rows: Rows, kv: Tensor) -> Tensor:
        """[T, H], after the final norm. `kv` is [layers, 2, pages, KV heads, PAGE, D]."""
        spec, add_norm = self.spec, self.kernels.add_norm
        eps, scale = spec.norm_eps, spec.residual_scale
        residual = functional.embedding(rows.tokens, self.weights.embedding)
        if spec.embedding_scale != 1:
            residual *= spec.embedding_scale
        routes = enumerate(rows.routes.unbind(1))
        delta: Tensor | Mix | None = None
        for layer, cache in zip(self.weights.layers, kv, strict=False):
            residual, x = add_norm(residual, delta, layer.attention_norm, eps, scale)
            delta = self._attention(x, layer, rows, cache[0], cache[1])
            residual, x = add_norm(residual, delta, layer.mlp_norm, eps, scale)
            if layer.router is None:
                delta = self._mlp(x, layer.mlp)
            else:
                delta = self._experts(x, layer, *next(routes), rows.slots)
        return add_norm(residual, delta, self.weights.norm, eps, scale)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        scale = self.spec.logit_scale
        return self.kernels.linear(hidden, self.weights.head, scale=scale, dtype=torch.float32)

    def _attention(
        self, x: Tensor, layer: Layer, rows: Rows, keys: Tensor, values: Tensor
    ) -> Tensor:
        kernels, batch = self.kernels, rows.attention
        norms = None
        if layer.q_norm is not None and layer.k_norm is not None:
            norms = HeadNorms(layer.q_norm, layer.k_norm, self.spec.norm_eps)
        qkv = kernels.linear(x, layer.qkv, layer.qkv_bias)
        queries = kernels.rope_and_store(
            qkv, batch.positions, rows.slots, self.cos_sin, norms, keys, values
        )
        mixed = kernels.attention.attention(queries, keys, values, batch, self.spec.attention_scale)
        return kernels.linear(mixed.flatten(1), layer.out, layer.out_bias)

    def _mlp(self, x: Tensor, mlp: Mlp) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, mlp.gate_up, gated=True), mlp.down)

    def _experts(
        self, x: Tensor, layer: Layer, index: int, routes: Tensor, slots: Tensor
    ) -> Tensor | Mix:
        kernels, shard = self.kernels, self.shard
        routing = kernels.route(
            x, layer.router, routes, slots,
            renormalize=self.spec.renormalize, local_ids=shard and shard.local_ids[index],
        )  # fmt: skip
        mix = kernels.moe.experts(x, routing, layer.mlp.gate_up, layer.mlp.down)
        if shard:
            routed = shard.total(kernels.combine(mix, torch.float64), x.dtype)
        elif layer.shared:
            routed = kernels.combine(mix)
        else:
            return mix  # The next norm sums it.
        if layer.shared is None:
            return routed
        gate = kernels.linear(x, layer.shared_gate).sigmoid()
        return routed + gate * self._mlp(x, layer.shared)
