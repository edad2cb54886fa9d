"""The settings that, with the weights, decide a model's logits, so that two can be compared.

Values come from the spec, so that two spellings of one computation compare equal. Names are those
of config.json, which users know.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from sampler_specs.reading import family_name, family_of, read_spec
from sampler_specs.spec import ModelSpec, SpecError, UnsupportedSettingError

_encode = json.JSONEncoder(default=float).encode
_DELTA_SETTINGS = (
    "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim", "linear_conv_kernel_dim",
)  # fmt: skip
_LATENT_SETTINGS = (
    "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave",
    "q_lora_rank",
)  # fmt: skip


def describe_computation(config: Any) -> dict[str, str]:
    """JSON by setting. A setting that has no effect in this config is left out."""
    spec = read_spec(config)
    settings = {"model_type": family_name(config.model_type), **_decoder(spec), **_attention(spec)}
    settings |= _experts(spec) if spec.moe_layers else {}
    settings |= dict(zip(_DELTA_SETTINGS, spec.delta.shape, strict=True)) if spec.delta else {}
    if latent := spec.latent:
        settings |= zip(_LATENT_SETTINGS, (*latent.shape, latent.query_rank or None), strict=True)
    settings |= {f"rope_parameters.{name}": value for name, value in _rope(config).items()}
    renamed = family_of(config.model_type).setting_names
    return {renamed.get(name, name): _encode(value) for name, value in settings.items()}


def differences(config: Any, served: Mapping[str, str]) -> list[str]:
    """A phrase for each setting in which `config` differs from the sampler's description.

    Only settings that both sides describe are compared. That misses nothing, since the setting
    that switches another on, such as `rope_type`, is always described.
    """
    if (model_type := _encode(family_name(config.model_type))) != served["model_type"]:
        return [_phrase("model_type", model_type, served["model_type"])]
    try:
        own = describe_computation(config)
    except UnsupportedSettingError as error:
        theirs = served.get(error.name) or served.get(f"rope_parameters.{error.name}", "unset")
        return [_phrase(error.name, json.dumps(error.value, default=list), theirs)]
    except SpecError as error:
        return [str(error)]
    return [
        _phrase(name, value, theirs)
        for name, value in own.items()
        # Parsed as well, since 10000 and 10000.0 are the same.
        if (theirs := served.get(name, value)) != value and json.loads(theirs) != json.loads(value)
    ]


def _phrase(name: str, own: str, served: str) -> str:
    return f"{name} is {own} in the model and {served} in the sampler"


def _decoder(spec: ModelSpec) -> dict[str, object]:
    """Not `tie_word_embeddings`: a sync checks by their values that tied weights are equal."""
    has_dense_layers = len(spec.moe_layers) < spec.layers
    return {
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "num_hidden_layers": spec.layers,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
        "embedding_multiplier": spec.embedding_scale,
        "residual_multiplier": spec.residual_scale,
        "logits_scaling": _rounded(1 / spec.logit_scale),
        "moe_layers": spec.moe_layers,
        **({"intermediate_size": spec.dense_size} if has_dense_layers else {}),
    }


def _attention(spec: ModelSpec) -> dict[str, object]:
    layers = [spec.attention(layer) for layer in range(spec.layers)]
    tuning = next(filter(None, (layer.rotation.temperature for layer in layers)), None)
    settings: dict[str, object] = {
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.heads if spec.latent else spec.kv_heads,
        "head_dim": spec.head_dim,
        "attention_scale": spec.attention_scale,
        "attention_bias": spec.qkv_bias,
        "use_qk_norm": any(layer.qk_norm for layer in layers),
        "layer_types": [
            "linear_attention" if index in spec.delta_layers else
            "sliding_attention" if layer.window else
            "chunked_attention" if layer.chunk else "full_attention"
            for index, layer in enumerate(layers)
        ],
        "sliding_window": max(layer.window for layer in layers) or None,
        "attention_chunk_size": max(layer.chunk for layer in layers) or None,
        "no_rope_layers": [int(layer.rotation.rotate) for layer in layers],
        "attn_temperature_tuning": bool(tuning),
    }  # fmt: skip
    return settings | ({"floor_scale": tuning[0], "attn_scale": tuning[1]} if tuning else {})


def _experts(spec: ModelSpec) -> dict[str, object]:
    settings: dict[str, object] = {
        "num_experts": spec.num_experts,
        "num_experts_per_tok": spec.top_k,
        "moe_intermediate_size": spec.expert_size,
        "shared_expert_intermediate_size": spec.shared_size,
        "norm_topk_prob": bool(spec.gating.renormalize),
        "routed_scaling_factor": spec.gating.scale,
        "n_group": spec.gating.groups,
        "topk_group": spec.gating.top_groups,
    }
    if spec.activation:
        settings |= {"swiglu_alpha": spec.activation.alpha, "swiglu_limit": spec.activation.limit}
    return settings


def _rope(config: Any) -> dict[str, object]:
    rope = config.rope_parameters
    kind = rope.get("rope_type", rope.get("type", "default"))
    used = {
        "linear": ["factor"],
        "llama3": [
            "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        ],
        "dynamic": ["alpha"],
    }  # fmt: skip
    return {
        "rope_type": kind,
        "rope_theta": rope.get("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor") or 1,
        **(_yarn(config) if kind == "yarn" else {n: rope.get(n) for n in used.get(kind, ())}),
    }


def _yarn(config: Any) -> dict[str, object]:
    """With the defaults that transformers fills in."""
    rope, longest = config.rope_parameters, config.max_position_embeddings
    original = rope.get("original_max_position_embeddings", longest)
    factor = rope.get("factor") or longest / original
    settings = {
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
        "truncate": bool(rope.get("truncate", True)),
    }
    if (gain := rope.get("attention_factor")) is None:
        slope = 0.1 * math.log(max(factor, 1))
        gain = 1 + slope
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = (1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"])
            settings |= {name: rope[name] for name in ("mscale", "mscale_all_dim")}
    return settings | {"attention_factor": _rounded(gain)}


def _rounded(derived: float) -> float:
    """Drops the last digits, which depend on how a value was computed."""
    return float(f"{derived:.12g}")
