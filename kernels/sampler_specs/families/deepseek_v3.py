import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sampler_kernels.variants import LatentShape
from sampler_specs.families import glm4_moe
from sampler_specs.reading import require
from sampler_specs.spec import LatentSpec, ModelSpec


def with_latents(spec: ModelSpec, config: Any, moe_layers: Iterable[int]) -> ModelSpec:
    require("attention_bias", config.attention_bias, [False])
    shape = LatentShape(
        config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim,
        bool(config.rope_interleave),
    )  # fmt: skip
    require("head_dim", spec.head_dim, [shape.rotary])
    rope, scale = config.rope_parameters, (shape.plain + shape.rotary) ** -0.5
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return replace(
        glm4_moe.with_grouped_experts(spec, config, moe_layers),
        latent=LatentSpec(shape=shape, query_rank=config.q_lora_rank or 0),
        kv_heads=1,
        attention_scale=scale,
    )


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return with_latents(spec, config, range(config.first_k_dense_replace, spec.layers))


FAMILY = replace(
    glm4_moe.FAMILY,
    refine=refine,
    reads=(),
    aliases=("kimi_k2",),
    router_class="DeepseekV3TopkRouter",
)
