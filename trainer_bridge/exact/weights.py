"""A module's weight as the sampler receives it from a sync."""

from typing import Any

from torch import Tensor

from trainer_bridge.exact.support import Setup, refusal


def whole(weight: Tensor) -> Tensor:
    if hasattr(weight, "full_tensor"):
        raise refusal(
            "weights that stay sharded while in use: tensor or expert parallelism, or "
            "fully_shard on a single projection or head norm"
        )
    return weight


def gemm_weight(setup: Setup, linear: Any) -> Tensor:
    """Includes the layer's adapter only if that is merged."""
    return merged(linear) if setup.merge_lora else whole(linear.weight)


def merged(linear: Any) -> Tensor:
    """LoRA terms are added to the weight in float32, not to the layer's output as in PEFT."""
    weight = whole(linear.weight)
    if "base_layer" in linear._modules and not (linear.merged or linear.disable_adapters):
        for adapter in linear.active_adapters:
            if adapter in linear.lora_A:
                weight = weight.float() + linear.get_delta_weight(adapter)
    return weight
