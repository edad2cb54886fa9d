from dataclasses import replace
from typing import Any

from sampler_specs.family import Family
from sampler_specs.spec import ModelSpec, Names

NAMES = Names(
    router=("mlp.gate.weight", "block_sparse_moe.gate.weight"),
    single="block_sparse_moe.experts.{expert}.{part}.weight",
    single_parts=("w1", "w3", "w2"),
)
SETTING_NAMES = {"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"}


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(with_experts(spec, config), qkv_bias=False, out_bias=False)


def with_experts(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        spec,
        moe_layers=tuple(range(spec.layers)),
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.intermediate_size,
    )


FAMILY = Family(
    refine=refine,
    windows="every_layer",
    setting_names=SETTING_NAMES,
    names=NAMES,
    router_class="MixtralTopKRouter",
)
