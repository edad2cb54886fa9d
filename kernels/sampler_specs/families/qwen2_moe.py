from dataclasses import replace
from typing import Any

from sampler_specs.families.qwen3_moe import SETTING_NAMES, qwen_gating, with_qwen_experts
from sampler_specs.family import Family
from sampler_specs.spec import ModelSpec, Names

NAMES = Names(shared_gate="mlp.shared_expert_gate.weight")


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_qwen_experts(spec, config),
        qkv_bias=config.qkv_bias,
        out_bias=False,
        shared_size=config.shared_expert_intermediate_size,
    )


FAMILY = Family(
    refine=refine,
    windows="listed_layers",
    setting_names={**SETTING_NAMES, "attention_bias": "qkv_bias"},
    names=NAMES,
    router_class="Qwen2MoeTopKRouter",
    gating=qwen_gating,
)
