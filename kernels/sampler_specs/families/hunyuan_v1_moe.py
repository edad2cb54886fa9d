from dataclasses import replace
from typing import Any

from sampler_kernels.variants import Rotation
from sampler_specs.family import Family
from sampler_specs.reading import ROPE_TYPES, require
from sampler_specs.spec import AttentionSpec, ModelSpec, Names

NAMES = Names(
    q_norm="self_attn.query_layernorm.weight",
    k_norm="self_attn.key_layernorm.weight",
    router=("mlp.gate.wg.weight",),
    shared="mlp.shared_mlp.{part}.weight",
)


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    rope = config.rope_parameters
    # With an alpha, "dynamic" only raises RoPE's base, once.
    if not (rope["rope_type"] == "dynamic" and rope.get("alpha")):
        require("rope_type", rope["rope_type"], ROPE_TYPES)
    require("use_cla", getattr(config, "use_cla", False), [False])
    top_ks = config.moe_topk if isinstance(config.moe_topk, list) else [config.moe_topk]
    require("moe_topk", top_ks, [top_ks[:1] * len(top_ks)])
    return replace(
        spec,
        attentions=(AttentionSpec(qk_norm="head", rotation=Rotation(norm_after=True)),),
        moe_layers=tuple(range(spec.layers)),
        num_experts=config.num_experts,
        top_k=top_ks[0],
        expert_size=config.intermediate_size,
        shared_size=config.intermediate_size,
    )


FAMILY = Family(
    refine=refine,
    reads=("rope_type",),
    setting_names={"num_experts_per_tok": "moe_topk", "moe_intermediate_size": "intermediate_size"},
    names=NAMES,
    router_class="HunYuanMoEV1Gate",
    roles={"HunYuanMoEV1Gate": "router"},
)
