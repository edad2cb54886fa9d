from dataclasses import replace
from typing import Any

from sampler_specs.families.qwen3_5_text import NAMES, READS, packing_fault, with_delta_layers
from sampler_specs.family import Family
from sampler_specs.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_delta_layers(spec, config),
        moe_layers=tuple(range(spec.layers)),
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        expert_size=config.moe_intermediate_size,
        shared_size=config.shared_expert_intermediate_size,
    )


FAMILY = Family(
    refine=refine,
    reads=READS,
    names=NAMES,
    text_prefixes={"qwen3_5_moe": ""},
    router_class="Qwen3_5MoeTopKRouter",
    layout_faults={"Qwen3_5MoeTextModel": packing_fault},
)
