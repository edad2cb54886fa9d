from dataclasses import replace
from typing import Any

from sampler_specs.families.mixtral import SETTING_NAMES, with_experts
from sampler_specs.family import Family
from sampler_specs.spec import ModelSpec, Names

NAMES = Names(
    router=("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
    gate_up=("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.input_linear.weight"),
    down=("block_sparse_moe.experts.down_proj", "block_sparse_moe.output_linear.weight"),
    single="block_sparse_moe.experts.{expert}.{part}.weight",
)


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_experts(spec, config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


FAMILY = Family(
    refine=refine,
    setting_names={**SETTING_NAMES, "attention_scale": "attention_multiplier"},
    names=NAMES,
    router_class="GraniteMoeTopKRouter",
    # In older transformers, this block reads its router's results in reverse order.
    roles={"GraniteMoeMoE": "moe_block"},
)
