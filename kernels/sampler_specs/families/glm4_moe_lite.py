from dataclasses import replace
from typing import Any

from sampler_specs.families import deepseek_v3
from sampler_specs.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    kinds = enumerate(config.mlp_layer_types[: spec.layers])
    return deepseek_v3.with_latents(spec, config, (i for i, kind in kinds if kind == "sparse"))


FAMILY = replace(
    deepseek_v3.FAMILY,
    refine=refine,
    aliases=(),
    setting_names={
        **deepseek_v3.FAMILY.setting_names,
        "moe_layers": "moe_layers (from mlp_layer_types)",
    },
    router_class="Glm4MoeLiteTopkRouter",
)
