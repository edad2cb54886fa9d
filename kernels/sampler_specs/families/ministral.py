"""transformers also reads a `mistral` config as this type, if it has `layer_types`."""

from sampler_specs.families.mistral import refine
from sampler_specs.family import Family

FAMILY = Family(refine=refine, windows="listed_layers")
