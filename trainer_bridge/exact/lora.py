"""Unmerged LoRA: a PEFT layer's terms as the sampler holds them, and their gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.backends import Kernels
from sampler_kernels.lora_operands import Factors, Lora, LoraTiles
from sampler_specs.lora import expert_factors, linear_factors
from trainer_bridge.exact.support import Setup, refusal

Matmul = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Terms:
    """One adapter's factors for some of the weights that a step of the forward pass uses."""

    sizes: tuple[int, ...]
    """The outputs of each weight."""
    factors: dict[int, Factors]
    """By the weight's place in `sizes`; in the activations' dtype."""

    def tensors(self) -> list[Tensor]:
        """The a and b of each. Autograd must be handed them one by one."""
        return [tensor for a, b, _ in self.factors.values() for tensor in (a, b)]

    def over(self, tensors: Iterable[Tensor]) -> Self:
        """The inverse of `tensors`."""
        rest = iter(tensors)
        factors = {at: Factors(next(rest), next(rest), f.scale) for at, f in self.factors.items()}
        return replace(self, factors=factors)


def linear_terms(setup: Setup, layers: Sequence[Any]) -> Terms | None:
    """Of linear layers that the sampler runs as one GEMM. None if there is nothing to add."""
    found = {} if setup.merge_lora else dict(enumerate(map(_active_adapter, layers)))
    factors = {
        part: linear_factors(adapter[0].to(setup.dtype), adapter[1].to(setup.dtype), adapter[2])
        for part, adapter in found.items()
        if adapter
    }
    return Terms(tuple(len(layer.weight) for layer in layers), factors) if factors else None


def expert_terms(setup: Setup, wrapper: Any) -> Terms | None:
    """Of gate_up and down, from PEFT's nested wrappers. Outputs keep the parameters' order."""
    factors = {}
    while hasattr(wrapper, "base_layer"):
        if adapter := _active_adapter(wrapper):
            a, b, scale = expert_factors(setup.spec, *adapter)
            # torch's grouped GEMM needs rows of whole 16-byte words. Ranks of zeros change no bit.
            padding = 0, 0, 0, -a.shape[1] % 8
            a, b = (functional.pad(x.to(setup.dtype), padding).contiguous() for x in (a, b))
            factors[int(wrapper.parameter_name == "down_proj")] = Factors(a, b, scale)
        wrapper = wrapper.base_layer
    sizes = tuple(outputs for outputs, _ in setup.spec.expert_shapes)
    return Terms(sizes, factors) if factors else None


def _active_adapter(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """PEFT's lora_A, lora_B and scaling."""
    if "base_layer" not in layer._modules:
        return None
    if layer.merged:
        raise refusal("merge_lora=False while an adapter is merged: call unmerge_adapter")
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.disable_adapters or not names:
        return None
    if len(names) > 1:
        raise refusal(f"merge_lora=False with several active adapters: {', '.join(names)}")
    return layer.lora_A[names[0]].weight, layer.lora_B[names[0]].weight, layer.scaling[names[0]]


def in_one_slot(sizes: Sequence[int], factors: dict[int, Factors]) -> Lora:
    like = next(iter(factors.values())).a
    rank = max(each.a.shape[1] for each in factors.values())
    lora = Lora.empty(like, len(like), 1, rank, like.shape[2], sizes)
    for part, each in factors.items():
        lora.write(0, part, each)
    return lora


def every_row(kernels: Kernels, x: Tensor) -> LoraTiles:
    """Tiles that give all rows of x the adapter in slot 0."""
    return _every_row(kernels.group_by_adapter, len(x), x.device)


@lru_cache(maxsize=1)  # All layers of a pass have the same rows.
def _every_row(group: Callable[..., LoraTiles], rows: int, device: torch.device) -> LoraTiles:
    return group(torch.zeros(rows, dtype=torch.int32, device=device), 1)


def dense_matmul(left: Tensor, right: Tensor) -> Tensor:
    """For a linear layer's factors, which have a leading axis of 1."""
    return left @ (right[0] if right.dim() == 3 else right)


def term(matmul: Matmul, factors: Factors, x: Tensor) -> Tensor:
    return matmul(matmul(x, factors.a.mT) * factors.scale, factors.b)


def input_gradient(matmul: Matmul, factors: Factors, grad: Tensor) -> Tensor:
    return matmul(matmul(grad, factors.b.mT) * factors.scale, factors.a)


def factor_gradients(matmul: Matmul, factors: Factors, x: Tensor, grad: Tensor) -> list[Tensor]:
    """Of a and b. No tensor of the base weight's size is ever formed."""
    a, b, scale = factors
    d_low, low = matmul(grad, b.mT) * scale, matmul(x, a.mT) * scale
    return [matmul(d_low.T, x).view(a.shape), matmul(low.T, grad).view(b.shape)]
