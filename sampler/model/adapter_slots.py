"""One rank's room for LoRA adapters: slots that are allocated once, and written in place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sampler.model.adapter_check import AdaptedWeight, AdapterRoom, Shapes, check_adapter
from sampler.model.shard import Shard
from sampler.model.tensor_names import Run, name_weights
from sampler.model.weights import LatentAttention, Weights
from sampler_kernels.lora_operands import Lora
from sampler_specs.lora import absorbed_factors, expert_factors, linear_factors, with_gates_first
from sampler_specs.spec import ModelSpec


class _Target(NamedTuple):
    """One of transformers' weights that an adapter may change."""

    weight: Tensor
    """The decoder's, of which it is a part."""
    part: int
    moe_layer: int | None = None
    gated: bool = False


class AdapterSlots:
    """Write or clear a slot only while no launched step has a row that uses it."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, room: AdapterRoom, shard: Shard | None = None
    ) -> None:
        self.room = room
        self.loras: dict[Tensor, Lora] = {}
        """By the weight of the GEMM that they change."""
        self.absorbed: dict[Tensor, tuple[Lora, Lora]] = {}
        """By latent attention's `kv_up`: for its queries, and for its values."""
        self._spec, self._shard, self._like = spec, shard, weights.norm
        self._targets: dict[str, _Target] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._experts: list[list[Lora]] = []
        self._add_linear_layers(weights)
        self._add_experts(weights)

    def check(self, config: Mapping[str, Any], shapes: Shapes) -> list[AdaptedWeight]:
        """Raises WeightError unless the adapter can be served here.

        `config` is the content of adapter_config.json, and `shapes` go by the names in PEFT's
        state dict. Every rank gives the same answer, and nothing on the device is touched.
        """
        return check_adapter(self._spec, self.room, self._shapes, config, shapes)

    @torch.inference_mode()
    def write(
        self, slot: int, adapted: Sequence[AdaptedWeight], tensors: Mapping[str, Tensor]
    ) -> None:
        """Replaces the slot's adapter by a checked one. Every rank is given whole tensors."""
        self.clear(slot)
        spec, device = self._spec, self._like.device
        for name, *names, scale in adapted:
            weight, part, moe_layer, gated = self._targets[name]
            a, b = (tensors[name].to(device) for name in names)
            if moe_layer is not None:
                factors = expert_factors(spec, a, b, scale)
                factors = with_gates_first(spec, factors) if gated else factors
                if self._shard:
                    held = self._shard.expert_of_slot(moe_layer)
                    factors = factors._replace(a=factors.a[held], b=factors.b[held])
                self.loras[weight].write(slot, part, factors)
            elif spec.latent and weight in self.absorbed:
                both = absorbed_factors(spec.latent.shape, linear_factors(a, b, scale))
                for lora, factors in zip(self.absorbed[weight], both, strict=True):
                    lora.write(slot, part, factors)
            else:
                self.loras[weight].write(slot, part, linear_factors(a, b, scale))

    @torch.inference_mode()
    def clear(self, slot: int) -> None:
        """Rows that use the slot then compute the base."""
        for lora in self._all():
            lora.ranks[slot].zero_()

    def tensors(self) -> list[Tensor]:
        """All of the room's memory, for sleep to free. Zeroed, it holds empty slots."""
        return [tensor for lora in self._all() for tensor in lora.tensors()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def expert_stacks(self, moe_layer: int) -> list[Tensor]:
        """The tensors that have a slot for each expert, and must move with it."""
        return [stack for lora in self._experts[moe_layer] for stack in (lora.a, lora.b)]

    def _all(self) -> list[Lora]:
        return [*self.loras.values(), *(lora for both in self.absorbed.values() for lora in both)]

    def _new(self, experts: int, inputs: int, *sizes: int) -> Lora:
        return Lora.empty(self._like, experts, self.room.count, self.room.rank, inputs, sizes)

    def _add_linear_layers(self, weights: Weights) -> None:
        spec, layers = self._spec, weights.layers
        others = {weights.embedding, weights.head, *(layer.router for layer in layers)}
        parts: dict[Tensor, list[Run]] = {}
        for run in name_weights(spec, weights):
            if run.moe_layer is None and len(run.shape) == 2 and run.stored[0] not in others:
                parts.setdefault(run.stored[0], []).append(run)
        absorbed = {each.mixer.kv_up for each in layers if isinstance(each.mixer, LatentAttention)}
        for weight, runs in parts.items():
            for part, run in enumerate(runs):
                self._targets[run.name], self._shapes[run.name] = _Target(weight, part), run.shape
            if spec.latent and weight in absorbed:
                shape = spec.latent.shape
                self.absorbed[weight] = (
                    self._new(spec.heads, shape.plain, shape.rank),
                    self._new(spec.heads, shape.rank, shape.value),
                )
            else:
                self.loras[weight] = self._new(1, weight.shape[1], *(run.shape[0] for run in runs))

    def _add_experts(self, weights: Weights) -> None:
        """They are targets even without room, so that a refusal can say what is missing."""
        spec = self._spec
        for moe_layer, index in enumerate(spec.moe_layers):
            mlp = weights.layers[index].mlp
            stacks = {spec.names.gate_up[0]: mlp.gate_up, spec.names.down[0]: mlp.down}
            self._experts.append([])
            for (name, stack), (outputs, inputs) in zip(
                stacks.items(), spec.expert_shapes, strict=True
            ):
                name = f"model.layers.{index}.{name}"
                self._targets[name] = _Target(stack, 0, moe_layer, gated=stack is mlp.gate_up)
                self._shapes[name] = spec.num_experts, outputs, inputs
                if self.room.experts:
                    self.loras[stack] = self._new(len(stack), inputs, outputs)
                    self._experts[-1].append(self.loras[stack])
