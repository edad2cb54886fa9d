"""A card for each architecture that the real shapes are compiled for."""

from typing import NamedTuple

from sampler_kernels.tiles import Gpu


class Target(NamedTuple):
    backend: str
    arch: str
    gpu: Gpu


TARGETS = {
    "sm_80": Target("cuda", "80", Gpu("A100", 108, 163 * 1024)),
    "sm_89": Target("cuda", "89", Gpu("L40S", 142, 99 * 1024)),
    "sm_100": Target("cuda", "100", Gpu("B200", 148, 227 * 1024, tensor_columns=512)),
    "sm_120": Target("cuda", "120", Gpu("RTX 5090", 170, 99 * 1024)),
    "gfx942": Target("hip", "gfx942", Gpu("MI300X", 304, 64 * 1024)),
}
