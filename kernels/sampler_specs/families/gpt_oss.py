from dataclasses import replace
from typing import Any

from sampler_kernels.operands import ClampedSwiglu
from sampler_specs.families.mixtral import SETTING_NAMES, with_experts
from sampler_specs.family import BatchLayout, Family
from sampler_specs.spec import ModelSpec, Names

NAMES = Names(
    router=("mlp.router.weight",),
    router_bias="mlp.router.bias",
    expert_biases=("mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias"),
    sinks="self_attn.sinks",
)


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_experts(spec, config),
        activation=ClampedSwiglu(
            getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        ),
        transposed_experts=True,
        interleaved_experts=True,
    )


def _layout_fault(config: Any, batch: BatchLayout) -> str | None:
    if batch.old_packing and "flash" not in config._attn_implementation and batch.shifted.any():
        return "before transformers 5.27, gpt-oss lets packed sequences see each other"
    return None


FAMILY = Family(
    refine=refine,
    windows="listed_layers",
    setting_names=SETTING_NAMES,
    names=NAMES,
    router_class="GptOssTopKRouter",
    roles={"GptOssMLP": "unchanged"},  # Despite its name, it holds a router and experts.
    layout_faults={"GptOssModel": _layout_fault},
)
