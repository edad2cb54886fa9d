"""From a transformers config to a spec. A setting that would otherwise be ignored is refused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sampler_specs.family import Family, all_families
from sampler_specs.spec import ModelSpec, SpecError, UnsupportedSettingError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The RoPE types whose angles do not depend on a sequence's length."""
_WINDOW_SETTINGS = {
    "none": (),
    "every_layer": ("sliding_window",),
    "listed_layers": ("sliding_window", "layer_types"),
}


def family_name(model_type: object) -> str:
    named = (name for name, family in all_families().items() if model_type in family.aliases)
    return next(named, str(model_type))


def family_of(model_type: object) -> Family:
    if not (family := all_families().get(family_name(model_type))):
        known = ", ".join(all_families())
        raise SpecError(f"model_type {model_type!r} is not supported; these are: {known}")
    return family


def text_prefix(model_type: object) -> str:
    """The prefix of the language model's tensors in a checkpoint. Refuses unsupported types."""
    for family in all_families().values():
        if str(model_type) in family.text_prefixes:
            return family.text_prefixes[str(model_type)]
    family_of(model_type)
    return ""


def require(name: str, value: object, supported: Sequence[object]) -> None:
    if value not in supported:
        raise UnsupportedSettingError(name, value)


def read_spec(config: Any, more_eos: object = None) -> ModelSpec:
    family = family_of(config.model_type)
    for name, (value, supported) in _settings(config).items():
        if name not in (*family.reads, *_WINDOW_SETTINGS[family.windows]):
            require(name, value, supported)
    spec = family.refine(_as_llama(family, config, more_eos), config)
    if any(windows := _windows(family, config)):
        kinds = (replace(spec.attention(layer), window=size) for layer, size in enumerate(windows))
        spec = replace(spec, attentions=tuple(kinds))
    if spec.heads % spec.kv_heads or spec.head_dim % 2 or spec.attention_scale <= 0:
        raise SpecError(
            f"{spec.heads} heads of size {spec.head_dim} on {spec.kv_heads} KV heads, "
            f"scaled by {spec.attention_scale}, are not supported"
        )
    if spec.moe_layers and not 0 < spec.top_k <= spec.num_experts < 2**15:
        raise SpecError(f"top {spec.top_k} of {spec.num_experts} experts is not supported")
    return spec


def layer_reaches(config: Any, kind: str, setting: str) -> list[int]:
    """For each layer, the value of `setting` if the layer is of this kind, or 0 if it is full."""
    kinds = config.layer_types[: config.num_hidden_layers]
    for other in kinds:
        require("layer_types", other, ["full_attention", kind])
    reach = getattr(config, setting) or 0
    if kind in kinds:
        require(setting, reach, range(1, 2**30))
    return [reach if other == kind else 0 for other in kinds]


def require_rotary_pairs(spec: ModelSpec, config: Any) -> None:
    share = config.rope_parameters.get("partial_rotary_factor", 1)
    if int(spec.head_dim * share) not in range(2, spec.head_dim + 1, 2):
        raise SpecError(f"partial_rotary_factor = {share} does not give whole pairs of a head")


def _windows(family: Family, config: Any) -> list[int]:
    if family.windows == "listed_layers":
        return layer_reaches(config, "sliding_attention", "sliding_window")
    if family.windows == "none" or not (window := config.sliding_window):
        return []
    require("sliding_window", window, range(1, 2**30))
    return [window for _ in range(config.num_hidden_layers)]


def _as_llama(family: Family, config: Any, more_eos: object) -> ModelSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bias = bool(getattr(config, "attention_bias", False))
    eos = [ids if isinstance(ids, list) else [ids] for ids in (config.eos_token_id, more_eos)]
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        dense_size=getattr(config, "intermediate_size", 0),
        norm_eps=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
        eos_token_ids=frozenset(token for token in eos[0] + eos[1] if isinstance(token, int)),
        attention_scale=head_dim**-0.5,
        qkv_bias=bias,
        out_bias=bias,
        gating=family.gating(config),
        names=family.names,
    )


def _settings(config: Any) -> dict[str, tuple[object, Sequence[object]]]:
    """Settings that llama's decoder would ignore: each one's value, and the harmless values."""
    rope = config.rope_parameters
    window = getattr(config, "sliding_window", None)
    layer_types = set(getattr(config, "layer_types", None) or ())
    return {
        "quantization_config": (getattr(config, "quantization_config", None), [None]),
        "hidden_act": (config.hidden_act, ["silu", "swish"]),
        "rope_type": (rope.get("rope_type", "default"), ROPE_TYPES),
        "partial_rotary_factor": (rope.get("partial_rotary_factor"), [None, 1]),
        # Where a config lists its layers, the list says whether the window is used.
        "sliding_window": (None if layer_types == {"full_attention"} else window, [None, 0]),
        "layer_types": (layer_types, [set(), {"full_attention"}]),
        "mlp_bias": (getattr(config, "mlp_bias", False), [False]),
        "clip_qkv": (getattr(config, "clip_qkv", None), [None]),
    }
