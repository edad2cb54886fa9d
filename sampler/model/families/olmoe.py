from dataclasses import replace
from typing import Any

from sampler.model.families.mixtral import with_experts
from sampler.model.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(with_experts(spec, config), qk_norm="all", renormalize=config.norm_topk_prob)
