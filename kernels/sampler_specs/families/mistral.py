from dataclasses import replace
from typing import Any

from sampler_specs.family import Family
from sampler_specs.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(spec, qkv_bias=False, out_bias=False)


FAMILY = Family(refine=refine, windows="every_layer")
