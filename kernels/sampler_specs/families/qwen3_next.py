from dataclasses import replace
from typing import Any

from sampler_specs.families.qwen3_5_text import NAMES, READS, packing_fault, with_delta_layers
from sampler_specs.families.qwen3_moe import SETTING_NAMES, qwen_gating, with_qwen_experts
from sampler_specs.family import Family
from sampler_specs.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_qwen_experts(with_delta_layers(spec, config, grouped=True), config),
        shared_size=config.shared_expert_intermediate_size,
    )


FAMILY = Family(
    refine=refine,
    reads=READS,
    setting_names=SETTING_NAMES,
    names=NAMES,
    router_class="Qwen3NextTopKRouter",
    gating=qwen_gating,
    layout_faults={"Qwen3NextModel": packing_fault},
)
