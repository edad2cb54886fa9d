"""What a module of `families` declares, and how the rest of the code finds it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

from torch import Tensor

from sampler_kernels.variants import Gating
from sampler_specs import families
from sampler_specs.spec import ModelSpec, Names

Role = Literal["router", "experts", "moe_block", "dense_router", "dense_moe_block", "unchanged"]
"""What exact mode takes a module for. "Dense" ones send every token through every expert."""


class BatchLayout(NamedTuple):
    shifted: Tensor
    """[rows, length]: the tokens whose position is not their column."""
    packed: bool
    """A row holds several sequences."""
    old_packing: bool
    """The batch has no attention mask, and transformers is older than 5.27."""


LayoutFault = Callable[[Any, BatchLayout], str | None]
"""From a config: what transformers silently gets wrong in such a batch, or None."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults describe llama. Classes are transformers', by name so that it is not loaded."""

    refine: Callable[[ModelSpec, Any], ModelSpec] = lambda spec, config: spec
    """Turns the spec of a config that was read as llama's into the family's own."""
    reads: tuple[str, ...] = ()
    """Settings that `refine` handles, and that are refused in other families."""
    windows: Literal["none", "every_layer", "listed_layers"] = "none"
    """Where `sliding_window` applies. `layer_types` is the list."""
    setting_names: Mapping[str, str] = field(default_factory=dict)
    """The config's own name for a setting, where `describe_computation` has another."""
    names: Names = field(default_factory=Names)
    text_prefixes: Mapping[str, str] = field(default_factory=dict)
    """For each multimodal `model_type` that contains this model, any prefix of its tensors that
    `plain_name` leaves."""
    aliases: tuple[str, ...] = ()
    """Other `model_type`s of the same model, which transformers knows only as remote code."""
    router_class: str | None = None
    gating: Callable[[Any], Gating] = lambda settings: Gating()
    """From a config or, in replay, from a router module, whose attributes have the same names."""
    roles: Mapping[str, Role] = field(default_factory=dict)
    """For the classes that exact mode cannot recognize by the usual endings of their names."""
    layout_faults: Mapping[str, LayoutFault] = field(default_factory=dict)
    """By decoder class."""
    trl_fused_head: bool = True
    """Whether TRL's fused LM head can find the decoder."""


@cache
def all_families() -> dict[str, Family]:
    """By `model_type`."""
    names = (module.name for module in pkgutil.iter_modules(families.__path__))
    return {name: import_module(f"{families.__name__}.{name}").FAMILY for name in names}
