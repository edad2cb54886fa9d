from typing import Any

from sampler.model.spec import ModelSpec


def refine(spec: ModelSpec, config: Any) -> ModelSpec:
    return spec
