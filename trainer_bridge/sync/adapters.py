"""Reads one LoRA adapter out of a PEFT model, unmerged, under the names that PEFT would save."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sampler_protos.errors import invalid
from sampler_specs.wrappers import plain_name, without_infixes
from trainer_bridge.sync import sources


@dataclass(frozen=True)
class Adapter:
    """What PEFT's `save_pretrained` writes."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    base: Mapping[str, Any] = field(default_factory=dict)
    """The state dict of the model that it was read from, unless that has the adapter merged in."""

    @property
    def config_json(self) -> str:
        return json.dumps(
            self.config, default=lambda value: sorted(value) if type(value) is set else str(value)
        )

    @property
    def contents(self) -> sources.Contents:
        entries = [sources.checked_entry(name, name, each) for name, each in self.tensors.items()]
        return sources.contents_of(iter(entries), entries)

    def check_base(self, excerpts: Mapping[str, bytes]) -> None:
        """Compares with `DescribeResponse.excerpts`. The two sides may have different dtypes."""
        for key, weight in self.base.items():
            name = plain_name(key).replace(".base_layer", "")
            if name in excerpts and (own := _first_row(weight)) is not None:
                served = torch.frombuffer(bytearray(excerpts[name]), dtype=torch.float32)
                own, served = own[: len(served)].cpu().float(), served[: len(own)]
                if not torch.allclose(own, served, rtol=2**-7, atol=2**-24):
                    raise invalid(
                        f"the model's base is not the sampler's: {name} differs. Serve that base "
                        "or send it with sync_weights, or pass check_config=False if this is "
                        "intended"
                    )


def read_adapter(model: object, name: str, frozen_base: bool) -> Adapter:
    """The model's adapter of this name, or else its active one."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    # PeftModel holds its config in a property, and hands other attributes on to what it wraps.
    outer: Any = next((each for each in modules if _has_own(each, "peft_config")), None)
    if not isinstance(model, nn.Module) or outer is None or not outer.peft_config:
        raise invalid(
            f"sync_adapter takes a PEFT model, not {type(model).__name__}; "
            "use sync_weights for a model without adapters"
        )
    sources.refuse_fsdp1(model)
    own = name if name in outer.peft_config else _active(outer)
    config = outer.peft_config[own]
    if config.peft_type != "LORA":
        raise invalid(f"{type(config).__name__} cannot be served unmerged: use sync_weights")
    # Not PEFT's own function, which would gather shards before the ranks have met.
    state = outer.state_dict(keep_vars=True)
    _check_scales(modules, own, config.use_rslora)
    if frozen_base:
        _check_frozen(state)
    merged = any(own in vars(layer).get("merged_adapters", ()) for layer in modules)
    return Adapter(config.to_dict(), dict(_factors(state, own)), {} if merged else state)


def _first_row(weight: Any) -> Tensor | None:
    """As much of it as this process holds. None if the weight is quantized or offloaded."""
    if sources.is_sharded(weight):
        if any(weight.device_mesh.get_coordinate()):
            return None
        weight = weight.to_local()
    plain = weight.dim() == 2 and weight.is_floating_point() and weight.itemsize > 1
    return weight[0] if plain and not weight.is_meta else None


def _has_own(module: nn.Module, attribute: str) -> bool:
    return attribute in vars(module) or hasattr(type(module), attribute)


def _active(model: Any) -> str:
    active = model.active_adapters
    names: list[str] = active() if callable(active) else active  # transformers has a method.
    if len(names) != 1:
        raise invalid(
            f"the model has the active adapters {names}, and a rollout can use only one: "
            "sync each under its own name, or merge them with sync_weights"
        )
    return names[0]


def _factors(state: Mapping[str, Tensor], adapter: str) -> Iterator[tuple[str, Tensor]]:
    """`q_proj.lora_A.default.weight` becomes `q_proj.lora_A.weight`."""
    for name, tensor in state.items():
        module, found, rest = name.partition(".lora_")
        if found and (parts := without_infixes(rest).split("."))[1:2] == [adapter]:
            yield without_infixes(module) + found + ".".join([parts[0], *parts[2:]]), tensor


def _check_scales(modules: list[nn.Module], adapter: str, rslora: bool) -> None:
    """The sampler takes each scale from the config, which `set_scale` and the like leave alone."""
    for layer in map(vars, modules):
        if "lora_alpha" in layer and adapter in layer["scaling"]:
            rank, scale = layer["r"][adapter], layer["scaling"][adapter]
            given = layer["lora_alpha"][adapter] / (math.sqrt(rank) if rslora else rank)
            if not math.isclose(scale, given):
                raise invalid(
                    f"the adapter was rescaled to {scale:g}, but its config gives {given:g}; "
                    "undo that, or use sync_weights"
                )


def _check_frozen(state: Mapping[str, object]) -> None:
    for name, value in state.items():
        if isinstance(value, Tensor) and value.requires_grad and ".lora_" not in name:
            raise invalid(
                f"the model also trains {name}, which sync_adapter does not send; use "
                "sync_weights, or pass check_config=False if this is intended"
            )
