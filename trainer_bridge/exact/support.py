"""Which models exact mode takes. Whatever would change a bit unseen is refused by name."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sampler_kernels.attention_plan import MAX_GROUP

FAMILIES = ("granitemoe", "llama", "mixtral", "olmoe", "qwen2_moe", "qwen3", "qwen3_moe")


def refusal(cause: str) -> ValueError:
    return ValueError(f"exact mode does not support {cause}")


def language_model(model: nn.Module) -> Any:
    """The transformers model inside any wrappers."""
    found = None
    for name, module in model.named_modules():
        # The compiler would skip the roundings between the kernels.
        if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
            raise refusal(f"torch.compile, which {name or 'the model'} is under")
        if found is None and isinstance(module, PreTrainedModel):
            found = module
    if found is None or not hasattr(found, "lm_head"):
        raise refusal(f"{type(model).__name__}: it takes a transformers causal language model")
    return found


def check_model(model: Any) -> None:
    _check_config(model.config)
    for name, module in model.named_modules():
        if hasattr(module, "modules_to_save"):
            raise refusal(f"PEFT's modules_to_save, on {name}")
        if hasattr(module, "base_layer"):
            _check_adapter(name, module)
        # FSDP2 swaps a module's class for a subclass.
        kind = next(c for c in type(module).__mro__ if not c.__name__.startswith("FSDP"))
        own = kind.__module__.startswith(f"transformers.models.{model.config.model_type}.")
        if list(module.parameters(False)) and not (own or kind in (nn.Linear, nn.Embedding)):
            raise refusal(f"{name}, which is a {kind.__name__}")
    if len(devices := {str(weight.device) for weight in model.parameters()}) > 1:
        raise refusal(f"a model that is spread over {', '.join(sorted(devices))}")


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def _check_adapter(name: str, layer: Any) -> None:
    if not (hasattr(layer, "lora_A") and type(layer).__name__ == "Linear"):
        raise refusal(f"the adapter on {name}, only LoRA on linear layers")
    unsupported = {
        "a variant such as DoRA": layer.lora_variant,
        "lora_bias": any(layer.lora_bias.values()),
        "lora_dropout": any(isinstance(d, nn.Dropout) for d in layer.lora_dropout.values()),
        "FSDP2": any(hasattr(weight, "full_tensor") for weight in layer.parameters()),
    }
    for feature, used in unsupported.items():
        if used:
            raise refusal(f"LoRA with {feature}, on {name}")


def _check_config(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise refusal(f"model_type {config.model_type!r}, only {', '.join(FAMILIES)}")
    rope = config.rope_parameters
    layer_types = set(getattr(config, "layer_types", None) or ())
    settings: dict[str, tuple[Any, Any]] = {
        "hidden_act": (config.hidden_act, ["silu", "swish"]),
        "rope_type": (rope.get("rope_type", "default"), ["default", "linear", "llama3", "yarn"]),
        "partial_rotary_factor": (rope.get("partial_rotary_factor"), [None, 1]),
        "layer_types": (layer_types, [set(), {"full_attention"}]),
        # torch's attention and grouped products need rows of whole 16-byte words.
        "head_dim": (head_dim(config), range(8, 129, 8)),
        "query heads per KV head": (
            config.num_attention_heads // config.num_key_value_heads,
            range(MAX_GROUP + 1),
        ),
    }
    for name in ("hidden_size", "intermediate_size", "moe_intermediate_size"):
        size = getattr(config, name, 0)
        settings[name] = (size, [size - size % 8])
    off = ["quantization_config", "mlp_bias", "clip_qkv", "attention_dropout"]
    # Where a config lists its layers, the list says whether the window is used.
    for name in [*off, "router_jitter_noise", *([] if layer_types else ["sliding_window"])]:
        settings[name] = (getattr(config, name, None), [None, 0])
    for name, (value, supported) in settings.items():
        if value not in supported:
            raise refusal(f"{name} = {value!r}")
