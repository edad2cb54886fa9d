from sampler_specs.family import Family

FAMILY = Family()
