from dataclasses import replace
from typing import Any

from sampler_specs.family import Family
from sampler_specs.spec import AttentionSpec, ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(spec, attentions=(AttentionSpec(qk_norm="head"),))


FAMILY = Family(refine=refine, windows="listed_layers")
