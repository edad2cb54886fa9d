"""Separates a PEFT model into base tensors and the terms that its adapters add to them.

PEFT's own merge writes into the trainer's weights, and in bf16 unmerging does not undo that.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from sampler_protos.errors import invalid


def split_adapters(
    model: nn.Module, state: Mapping[str, Tensor], plain_name: Callable[[str], str]
) -> tuple[list[tuple[str, Tensor]], dict[str, list[Callable[[], Tensor]]]]:
    """The tensors of `state` that the model's forward pass uses, and each one's LoRA terms."""
    terms: dict[str, list[Callable[[], Tensor]]] = defaultdict(list)
    replaced: dict[str, str] = {}  # A fully trained module -> its copy that is in use.
    layer: Any
    for path, layer in model.named_modules():
        path = plain_name(path).replace(".base_layer", "")
        if isinstance(layer, ModulesToSaveWrapper):
            active = [] if layer.disable_adapters else layer.active_adapters
            copies = [f"modules_to_save.{name}" for name in active if name in layer.modules_to_save]
            replaced[f"{path}."] = f"{path}.{copies[0] if copies else 'original_module'}."
        elif isinstance(layer, BaseTunerLayer):
            name = f"{path}.{getattr(layer, 'parameter_name', 'weight')}"
            terms[name] += _terms(name, layer)

    bases = []
    for name, tensor in state.items():
        name = plain_name(name).replace(".base_layer", "")
        if module := next((path for path in replaced if name.startswith(path)), None):
            if name.startswith(replaced[module]):
                bases.append((module + name.removeprefix(replaced[module]), tensor))
        elif ".lora_" not in name:
            bases.append((name, tensor))
    # An adapter whose term had nowhere to go would be left out silently.
    if lost := terms.keys() - dict(bases).keys():
        raise invalid(f"cannot tell which weight the adapter at {min(lost)} belongs to")
    return bases, terms


def _terms(name: str, layer: Any) -> list[Callable[[], Tensor]]:
    if not isinstance(layer, LoraLayer):
        raise invalid(f"{name} has a {type(layer).__module__} adapter; only LoRA can be merged")
    if layer.merged and layer.disable_adapters:
        raise invalid(f"the adapter of {name} is both merged and disabled; unmerge it first")
    if layer.merged or layer.disable_adapters:
        return []
    own = {*layer.lora_A, *layer.lora_embedding_A}
    adapters = [adapter for adapter in layer.active_adapters if adapter in own]
    if any(adapter in layer.lora_variant or layer.lora_bias.get(adapter) for adapter in adapters):
        raise invalid(
            f"{name} has a LoRA variant, such as DoRA or lora_bias, that is not a plain sum; "
            "call merge_adapter() before the sync and unmerge_adapter() after it"
        )
    return [partial(layer.get_delta_weight, adapter) for adapter in adapters]  # type: ignore[attr-defined]
