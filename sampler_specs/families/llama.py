from typing import Any

from sampler_specs.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return spec
