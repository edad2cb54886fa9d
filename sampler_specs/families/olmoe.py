from dataclasses import replace
from typing import Any

from sampler_kernels.variants import Gating
from sampler_specs.families.mixtral import with_experts
from sampler_specs.spec import AttentionSpec, ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_experts(spec, config),
        attentions=(AttentionSpec(qk_norm="all"),),
        gating=Gating(renormalize=config.norm_topk_prob),
    )
