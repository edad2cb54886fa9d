from dataclasses import replace
from typing import Any

from sampler_kernels.variants import Gating, Rotation
from sampler_specs.families.mixtral import with_experts
from sampler_specs.reading import layer_reaches
from sampler_specs.spec import AttentionSpec, ModelSpec, Names

READS = ("layer_types",)
NAMES = Names(
    dense="feed_forward.{part}.weight",
    router=("feed_forward.router.weight",),
    gate_up=("feed_forward.experts.gate_up_proj",),
    down=("feed_forward.experts.down_proj",),
    shared="feed_forward.shared_expert.{part}.weight",
)


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    tuning = (config.floor_scale, config.attn_scale) if config.attn_temperature_tuning else None
    turned = AttentionSpec(
        qk_norm="gainless" if config.use_qk_norm else None,
        rotation=Rotation(interleaved=True, norm_after=True),
    )
    unturned = AttentionSpec(rotation=Rotation(rotate=False, temperature=tuning))
    chunks = layer_reaches(config, "chunked_attention", "attention_chunk_size")
    return replace(
        with_experts(spec, config),
        # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
        attentions=tuple(
            replace(turned if config.no_rope_layers[layer] else unturned, chunk=chunk)
            for layer, chunk in enumerate(chunks)
        ),
        dense_size=config.intermediate_size_mlp,
        moe_layers=tuple(layer for layer in range(spec.layers) if layer in config.moe_layers),
        gating=Gating(sigmoid=True, renormalize=False),
        gates_scale_input=True,
        transposed_experts=True,
        shared_size=config.intermediate_size,
        names=NAMES,
    )
