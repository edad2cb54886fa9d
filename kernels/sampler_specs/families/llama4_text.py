from dataclasses import replace
from typing import Any

from sampler_kernels.variants import Gating, Rotation
from sampler_specs.families.mixtral import SETTING_NAMES, with_experts
from sampler_specs.family import BatchLayout, Family
from sampler_specs.reading import layer_reaches
from sampler_specs.spec import AttentionSpec, ModelSpec, Names

NAMES = Names(
    dense="feed_forward.{part}.weight",
    router=("feed_forward.router.weight",),
    gate_up=("feed_forward.experts.gate_up_proj",),
    down=("feed_forward.experts.down_proj",),
    shared="feed_forward.shared_expert.{part}.weight",
)


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    tuning = (config.floor_scale, config.attn_scale) if config.attn_temperature_tuning else None
    with_rope = AttentionSpec(
        qk_norm="gainless" if config.use_qk_norm else None,
        rotation=Rotation(interleaved=True, norm_after=True),
    )
    without_rope = AttentionSpec(rotation=Rotation(rotate=False, temperature=tuning))
    chunks = layer_reaches(config, "chunked_attention", "attention_chunk_size")
    # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
    has_rope, moe_layers = config.no_rope_layers, set(config.moe_layers)
    layers = [(has_rope[layer], chunk) for layer, chunk in enumerate(chunks)]
    kinds = {
        (rope, chunk): replace(with_rope if rope else without_rope, chunk=chunk)
        for rope, chunk in set(layers)
    }
    return replace(
        with_experts(spec, config),
        attentions=tuple(kinds[layer] for layer in layers),
        dense_size=config.intermediate_size_mlp,
        moe_layers=tuple(layer for layer in range(spec.layers) if layer in moe_layers),
        gates_scale_input=True,
        transposed_experts=True,
        swapped_expert_lora=True,
        shared_size=config.intermediate_size,
    )


def _layout_fault(config: Any, batch: BatchLayout) -> str | None:
    # The temperature, and chunks before 5.27, follow a token's column, not its position.
    limits = [config.floor_scale - 1] if config.attn_temperature_tuning else []
    if batch.old_packing and config.attention_chunk_size:
        limits.append(config.attention_chunk_size)
    if limits and batch.shifted[:, (limit := min(limits)) :].any():
        return f"transformers' Llama 4 misreads left-padded or packed rows of over {limit} tokens"
    return None


FAMILY = Family(
    refine=refine,
    reads=("layer_types",),
    setting_names={**SETTING_NAMES, "intermediate_size": "intermediate_size_mlp"},
    names=NAMES,
    text_prefixes={"llama4": "language_model."},
    router_class="Llama4Router",
    gating=lambda settings: Gating(sigmoid=True, renormalize=False),
    roles={
        "Llama4Router": "dense_router",
        "Llama4TextExperts": "experts",
        "Llama4TextMoe": "dense_moe_block",
    },
    layout_faults={"Llama4TextModel": _layout_fault},
    trl_fused_head=False,
)
