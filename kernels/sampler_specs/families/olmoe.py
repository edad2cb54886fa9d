from dataclasses import replace
from typing import Any

from sampler_specs.families.mixtral import with_experts
from sampler_specs.families.qwen3_moe import qwen_gating
from sampler_specs.family import Family
from sampler_specs.spec import AttentionSpec, ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(with_experts(spec, config), attentions=(AttentionSpec(qk_norm="all"),))


FAMILY = Family(
    refine=refine,
    setting_names={"moe_intermediate_size": "intermediate_size"},
    router_class="OlmoeTopKRouter",
    gating=qwen_gating,
)
