"""The adapters of one step's rows, as the decoder applies them."""

from torch import Tensor

from sampler.model.adapter_slots import AdapterSlots
from sampler.model.shard import RowExchange
from sampler.model.weights import Mlp
from sampler_kernels.backends import Kernels
from sampler_kernels.lora_operands import ExpertAdapters, Lora
from sampler_specs.spec import ModelSpec


class AdapterBatch:
    def __init__(
        self, spec: ModelSpec, kernels: Kernels, slots: AdapterSlots, rows: Tensor,
        exchange: RowExchange | None,
    ) -> None:  # fmt: skip
        """`rows` [T] has each row's slot, or -1. They are grouped once, for all layers."""
        self._kernels, self._slots, room = kernels, slots, slots.room
        self._tiles = kernels.group_by_adapter(rows, room.count)
        self._head_tiles = self._tiles.per_head(spec.heads, room.count) if spec.latent else None
        self._expert_rows = exchange.gather(rows) if exchange and room.experts else rows

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False
    ) -> Tensor:
        lora = self._slots.loras[weight]
        return self._kernels.adapted_linear(x, weight, bias, lora, self._tiles, gated=gated)

    def add_to_queries(self, absorbed: Tensor, queries: Tensor, kv_up: Tensor) -> None:
        """Completes `absorb_and_store`, given its result and its queries."""
        self._add_by_head(absorbed, queries, self._slots.absorbed[kv_up][0])

    def add_to_values(self, values: Tensor, mixed: Tensor, kv_up: Tensor) -> None:
        """Completes `expand_values`, given its result and its input."""
        self._add_by_head(values, mixed, self._slots.absorbed[kv_up][1])

    def experts(self, mlp: Mlp) -> ExpertAdapters | None:
        if not self._slots.room.experts:
            return None
        loras = self._slots.loras
        return ExpertAdapters(self._expert_rows, loras[mlp.gate_up], loras[mlp.down])

    def _add_by_head(self, out: Tensor, x: Tensor, lora: Lora) -> None:
        assert self._head_tiles
        self._kernels.add_head_lora(out, x, lora, self._head_tiles)
