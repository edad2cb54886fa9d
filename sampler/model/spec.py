"""Everything that the decoder needs to know about a model, read from its transformers config."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from sampler.errors import StartupError
from sampler.model import families

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The ones whose angles do not depend on a sequence's length."""


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """What a family calls its MoE tensors, within a layer. Each may have several names."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    single: str = "mlp.experts.{expert}.{part}.weight"
    single_parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dense_size: int
    """Inner size of the layers that have no experts."""
    norm_eps: float
    max_positions: int
    tied: bool
    eos_token_ids: frozenset[int]
    attention_scale: float
    qkv_bias: bool
    out_bias: bool
    qk_norm: Literal["head", "all"] | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    moe_layers: tuple[int, ...] = ()
    num_experts: int = 0
    top_k: int = 0
    expert_size: int = 0
    renormalize: bool = True
    """Whether the chosen experts' gates sum to 1."""
    shared_size: int = 0
    """Inner size of an expert that every token uses, behind a sigmoid gate."""
    names: ExpertNames = field(default_factory=ExpertNames)

    @property
    def moe_signature(self) -> str:
        """Names the model in traces, profiles and plans, which outlive any one set of weights."""
        return (
            f"{len(self.moe_layers)} layers, top {self.top_k} of {self.num_experts} experts "
            f"of {self.hidden_size} x {self.expert_size}"
        )


def supported_families() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(families.__path__)]


def check_family(model_type: object) -> None:
    if model_type not in supported_families():
        raise StartupError(
            f"model_type {model_type!r} is not supported; these are: "
            + ", ".join(supported_families())
        )


def read_spec(config: Any, more_eos: object = None) -> ModelSpec:
    """Raises StartupError for any setting that the decoder would otherwise ignore."""
    check_family(config.model_type)
    _check_settings(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bias = bool(getattr(config, "attention_bias", False))
    eos = [ids if isinstance(ids, list) else [ids] for ids in (config.eos_token_id, more_eos)]
    common = ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        dense_size=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
        eos_token_ids=frozenset(token for token in eos[0] + eos[1] if isinstance(token, int)),
        attention_scale=head_dim**-0.5,
        qkv_bias=bias,
        out_bias=bias,
    )
    family = import_module(f"{families.__name__}.{config.model_type}")
    spec: ModelSpec = family.refine(common, config)
    if spec.heads % spec.kv_heads or spec.head_dim % 2 or spec.attention_scale <= 0:
        raise StartupError(
            f"{spec.heads} heads of size {spec.head_dim} on {spec.kv_heads} KV heads, "
            f"scaled by {spec.attention_scale}, are not supported"
        )
    if spec.moe_layers and not 0 < spec.top_k <= spec.num_experts < 2**15:
        raise StartupError(f"top {spec.top_k} of {spec.num_experts} experts is not supported")
    return spec


def _check_settings(config: Any) -> None:
    rope = config.rope_parameters
    window = getattr(config, "sliding_window", None)
    layer_types = set(getattr(config, "layer_types", None) or ())
    settings: dict[str, tuple[object, Sequence[object]]] = {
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
    for name, (value, supported) in settings.items():
        if value not in supported:
            raise StartupError(f"the model's config has {name} = {value!r}, which is not supported")
