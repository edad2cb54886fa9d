from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sampler_kernels.variants import Gating
from sampler_specs.family import Family
from sampler_specs.reading import require_rotary_pairs
from sampler_specs.spec import AttentionSpec, ModelSpec, Names, SpecError

NAMES = Names(
    router_bias="mlp.gate.e_score_correction_bias", shared="mlp.shared_experts.{part}.weight"
)


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    require_rotary_pairs(spec, config)
    return replace(
        with_grouped_experts(spec, config, range(config.first_k_dense_replace, spec.layers)),
        out_bias=False,
        attentions=(AttentionSpec(qk_norm="head" if config.use_qk_norm else None),),
    )


def with_grouped_experts(spec: ModelSpec, config: Any, layers: Iterable[int]) -> ModelSpec:
    experts, top_k = config.n_routed_experts, config.num_experts_per_tok
    groups, top_groups = config.n_group, config.topk_group
    if not 0 < top_groups <= groups or experts % groups or experts // groups * top_groups < top_k:
        raise SpecError(
            f"n_group = {groups} and topk_group = {top_groups} do not fit "
            f"top {top_k} of {experts} experts"
        )
    return replace(
        spec,
        moe_layers=tuple(layers),
        num_experts=experts,
        top_k=top_k,
        expert_size=config.moe_intermediate_size,
        gating=spec.gating._replace(groups=groups, top_groups=top_groups),
        shared_size=config.moe_intermediate_size * config.n_shared_experts,
        draft_layers=getattr(config, "num_nextn_predict_layers", 0) or 0,
    )


FAMILY = Family(
    refine=refine,
    reads=("partial_rotary_factor",),
    setting_names={
        "num_experts": "n_routed_experts",
        "moe_layers": "moe_layers (from first_k_dense_replace)",
        "shared_expert_intermediate_size": "n_shared_experts * moe_intermediate_size",
    },
    names=NAMES,
    router_class="Glm4MoeTopkRouter",
    gating=lambda settings: Gating(True, settings.norm_topk_prob, settings.routed_scaling_factor),
)
