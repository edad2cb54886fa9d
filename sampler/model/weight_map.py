"""Where each of transformers' tensors goes, on disk or in memory, per expert or stacked.

Loading and weight updates both go through this map. Every name stands for one run of elements
of one weight, so coverage is a matter of intervals. Where a rank holds only some experts, the
runs are those of the whole stack, and `pieces` cuts them by the live placement.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from torch import Tensor

from sampler.errors import WeightError
from sampler.model.spec import ModelSpec
from sampler.model.weights import Layer, Mlp, Weights
from sampler.parallel.shard import Shard

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DERIVED = ("rotary_emb.inv_freq", "rotary_emb.original_inv_freq")
"""Buffers that follow from the config."""


class Piece(NamedTuple):
    """The source's flat elements from `start` on fill `view`, a part of a live weight."""

    start: int
    view: Tensor


class _Run(NamedTuple):
    weight: Tensor
    start: int
    end: int


class WeightMap:
    def __init__(self, spec: ModelSpec, weights: Weights, shard: Shard | None = None) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Every name that is accepted."""
        self.ties: Mapping[str, str] = {HEAD: EMBEDDING} if spec.tied else {}
        """Names that share storage. Either may be sent; if both are, they must be equal."""
        self._spec, self._shard = spec, shard
        self._stacks: dict[int, tuple[int, Tensor]] = {}
        """For each whole stack, which has no memory: its MoE layer, and this rank's stack."""
        self._runs: dict[str, _Run] = {}
        self._add(weights.embedding, EMBEDDING)
        for index, layer in enumerate(weights.layers):
            if shard and layer.router is not None:
                layer = replace(layer, mlp=self._whole(layer.mlp, spec.moe_layers.index(index)))
            self._add_layer(f"model.layers.{index}.", layer)
        self._add(weights.norm, "model.norm.weight")
        self._add(weights.head, HEAD)

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise WeightError unless these tensors set every weight exactly once."""
        given = {name: tuple(shape) for name, shape in shapes.items() if not name.endswith(DERIVED)}
        known = [name for name in given if name in self.shapes]
        covering: dict[int, list[str]] = {id(run.weight): [] for run in self._runs.values()}
        for name in known:
            if self.ties.get(name) not in given:
                covering[id(self._runs[name].weight)].append(name)
        doubled: list[str] = []
        gaps: dict[int, list[tuple[int, int]]] = {}
        for key, names in covering.items():
            reached, last = 0, ""
            for name in sorted(names, key=lambda name: self._runs[name].start):
                _, start, end = self._runs[name]
                if start < reached:
                    doubled.append(f"{last} and {name}")
                elif start > reached:
                    gaps.setdefault(key, []).append((reached, start))
                if end > reached:
                    reached, last = end, name
            if not names or reached < self._runs[last].weight.numel():
                gaps.setdefault(key, []).append((reached, 2**63))

        problems = {
            "unknown tensors": [name for name in given if name not in self.shapes],
            "wrong shapes": [
                f"{name} is {list(given[name])}, not {list(self.shapes[name])}"
                for name in known
                if given[name] != self.shapes[name]
            ],
            "missing tensors": self._names_for(gaps) if gaps else [],
            "tensors that set the same weights": doubled,
        }
        if found := [f"{kind}: {_some(names)}" for kind, names in problems.items() if names]:
            raise WeightError("; ".join(found))

    def pieces(self, name: str) -> list[Piece]:
        if name.endswith(DERIVED):
            return []
        if name not in self._runs:
            raise WeightError(f"unknown tensor: {name}")
        weight, start, end = self._runs[name]
        if not self._shard or id(weight) not in self._stacks:
            return [Piece(0, weight.view(-1)[start:end])]
        layer, stack = self._stacks[id(weight)]
        size, pieces = prod(stack.shape[1:]), []
        for expert, slot in self._shard.held(layer, range(start // size, -(-end // size))):
            low, high = max(start - expert * size, 0), min(end - expert * size, size)
            pieces.append(Piece(expert * size + low - start, stack[slot].view(-1)[low:high]))
        return pieces

    def write(self, name: str, tensor: Tensor) -> None:
        flat = tensor.reshape(-1)
        for start, view in self.pieces(name):
            view.copy_(flat[start : start + view.numel()].view(view.shape))

    def _names_for(self, gaps: dict[int, list[tuple[int, int]]]) -> list[str]:
        """Names that would fill the gaps. Stacked ones were added first, and so are preferred."""
        names, whole = [], set()
        for name, (weight, start, end) in self._runs.items():
            inside = any(low <= start and end <= high for low, high in gaps.get(id(weight), ()))
            if inside and id(weight) not in whole:
                names.append(name)
                if end - start == weight.numel():
                    whole.add(id(weight))
        return names

    def _whole(self, mlp: Mlp, layer: int) -> Mlp:
        def stand_in(stack: Tensor) -> Tensor:
            whole = stack.new_empty((self._spec.num_experts, *stack.shape[1:]), device="meta")
            self._stacks[id(whole)] = layer, stack
            return whole

        return Mlp(stand_in(mlp.gate_up), stand_in(mlp.down))

    def _add(self, weight: Tensor | None, *names: str) -> None:
        if weight is not None:
            for name in names:
                self._add_rows(weight, [(name, tuple(weight.shape))])

    def _add_rows(self, weight: Tensor, parts: Iterable[tuple[str, tuple[int, ...]]]) -> None:
        """The parts, laid end to end, make up the weight."""
        start = 0
        for name, shape in parts:
            self.shapes[name], self._runs[name] = shape, _Run(weight, start, start + prod(shape))
            start += prod(shape)

    def _add_layer(self, prefix: str, layer: Layer) -> None:
        spec, attention = self._spec, prefix + "self_attn."
        self._add(layer.attention_norm, prefix + "input_layernorm.weight")
        heads = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads}
        for kind, weight in (("weight", layer.qkv), ("bias", layer.qkv_bias)):
            if weight is not None:
                self._add_rows(weight, [
                    (f"{attention}{part}_proj.{kind}", (count * spec.head_dim, *weight.shape[1:]))
                    for part, count in heads.items()
                ])  # fmt: skip
        self._add(layer.q_norm, attention + "q_norm.weight")
        self._add(layer.k_norm, attention + "k_norm.weight")
        self._add(layer.out, attention + "o_proj.weight")
        self._add(layer.out_bias, attention + "o_proj.bias")
        self._add(layer.mlp_norm, prefix + "post_attention_layernorm.weight")
        if layer.router is None:
            self._add_mlps(layer.mlp, prefix + "mlp.{part}.weight")
            return
        names = spec.names
        self._add(layer.router, *(prefix + name for name in names.router))
        self._add(layer.mlp.gate_up, *(prefix + name for name in names.gate_up))
        self._add(layer.mlp.down, *(prefix + name for name in names.down))
        self._add_mlps(layer.mlp, prefix + names.single, names.single_parts, spec.num_experts)
        if layer.shared:
            self._add_mlps(layer.shared, prefix + "mlp.shared_expert.{part}.weight")
            self._add(layer.shared_gate, prefix + "mlp.shared_expert_gate.weight")

    def _add_mlps(
        self,
        mlp: Mlp,
        pattern: str,
        parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
        count: int = 1,
    ) -> None:
        hidden, inner = mlp.down.shape[-2:]
        for weight, own, shape in (
            (mlp.gate_up, parts[:2], (inner, hidden)),
            (mlp.down, parts[2:], (hidden, inner)),
        ):
            names = (pattern.format(expert=e, part=part) for e in range(count) for part in own)
            self._add_rows(weight, ((name, shape) for name in names))


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(name[:200] for name in names[:5]) + more
