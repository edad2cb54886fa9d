"""Which models exact mode takes. Anything that could silently change a bit is refused."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sampler_kernels.attention_plan import MAX_GROUP, MAX_HEAD_DIM
from sampler_kernels.backends import Kernels
from sampler_kernels.formats.base import ExpertFormat
from sampler_specs.reading import read_spec
from sampler_specs.spec import ModelSpec

_STOCK = nn.Linear, nn.Embedding, nn.Conv1d


@dataclass(frozen=True)
class Setup:
    """What the sampler computes, and with what."""

    spec: ModelSpec
    kernels: Kernels
    dtype: torch.dtype
    expert_format: ExpertFormat
    merge_lora: bool = True
    """Whether adapters reach the sampler inside the weights, or beside them."""


def refusal(cause: str) -> ValueError:
    return ValueError(f"exact mode does not support {cause}")


def language_model(model: nn.Module) -> Any:
    """The transformers model inside any wrappers."""
    found = None
    for name, module in model.named_modules():
        # The compiler would skip the roundings between the kernels.
        if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
            raise refusal(f"torch.compile, which {name or 'the model'} is under")
        if found is None and isinstance(module, PreTrainedModel):
            found = module
    if found is None or not hasattr(found, "lm_head"):
        raise refusal(f"{type(model).__name__}: it takes a transformers causal language model")
    return found


def text_decoder(model: Any) -> Any:
    """Leaves out a multimodal model's vision tower."""
    return getattr(model.model, "language_model", model.model)


def checked_spec(model: Any, merge_lora: bool) -> ModelSpec:
    spec = read_spec(config := model.config.get_text_config())
    _check_trainable(spec, config)
    package = type(config).__module__.rpartition(".")[0]
    for name, module in model.named_modules():
        if f"{name}.".startswith(spec.names.unused):
            continue
        if hasattr(module, "modules_to_save"):
            raise refusal(f"PEFT's modules_to_save, on {name}")
        if hasattr(module, "base_layer"):
            _check_adapter(name, module, merge_lora)
            if not merge_lora and _only_merged(spec, name):
                raise refusal(f"merge_lora=False with an adapter on {name}, which must be merged")
        # FSDP2 swaps a module's class for a subclass.
        kind = next(c for c in type(module).__mro__ if not c.__name__.startswith("FSDP"))
        own = kind.__module__.startswith(f"{package}.")
        if list(module.parameters(False)) and not (own or kind in _STOCK):
            raise refusal(f"{name}, which is a {kind.__name__}")
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
        raise refusal(f"a model that is spread over {', '.join(sorted(devices))}")
    return spec


def _only_merged(spec: ModelSpec, name: str) -> bool:
    """The sampler has no adapter slots for the head or the routers."""
    return name == "lm_head" or f"{name}.weight".endswith(spec.names.router)


def _check_adapter(name: str, layer: Any, merge_lora: bool) -> None:
    on_experts = getattr(layer, "parameter_name", None) in ("gate_up_proj", "down_proj")
    if on_experts and merge_lora:
        raise refusal(f"merging the adapter on {name}: pass merge_lora=False, and use sync_adapter")
    if not (on_experts or (hasattr(layer, "lora_A") and type(layer).__name__ == "Linear")):
        raise refusal(f"the adapter on {name}, only LoRA on linear layers and stacked experts")
    if not on_experts and hasattr(layer.base_layer, "top_k"):
        raise refusal(f"the adapter on {name}, which is a router")
    unsupported = {
        "a variant such as DoRA": layer.lora_variant,
        "lora_bias": any(layer.lora_bias.values()),
        "lora_dropout": any(isinstance(d, nn.Dropout) for d in layer.lora_dropout.values()),
        "FSDP2": any(hasattr(weight, "full_tensor") for weight in layer.parameters()),
    }
    for feature, used in unsupported.items():
        if used:
            raise refusal(f"LoRA with {feature}, on {name}")


def _check_trainable(spec: ModelSpec, config: Any) -> None:
    """Refuses settings that the sampler runs, but the backward pass or training mode cannot."""
    settings: dict[str, tuple[Any, Any]] = {
        # torch's attention and grouped GEMMs need rows of whole 16-byte words.
        "head_dim": (spec.head_dim, range(8, MAX_HEAD_DIM + 1, 8)),
    }
    if spec.latent:
        shape = spec.latent.shape
        settings["qk_head_dim"] = shape.plain + shape.rotary, settings["head_dim"][1]
        settings["v_head_dim"] = shape.value, settings["head_dim"][1]
    else:
        settings["query heads per KV head"] = spec.heads // spec.kv_heads, range(MAX_GROUP + 1)
    sizes = {
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.dense_size,
        "moe_intermediate_size": spec.expert_size,
    }
    settings |= {name: (size, [size - size % 8]) for name, size in sizes.items()}
    for name in ("attention_dropout", "router_jitter_noise"):
        settings[name] = (getattr(config, name, None), [None, 0])
    for name, (value, supported) in settings.items():
        if value not in supported:
            raise refusal(f"{name} = {value!r}")
