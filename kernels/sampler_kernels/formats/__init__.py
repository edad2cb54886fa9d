"""The formats that expert weights are stored in. Listing their names does not import torch."""

from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from sampler_kernels.formats.base import ExpertFormat

EXPERT_FORMATS = {
    "auto": "base:UNQUANTIZED",
    "bf12": "bf12:BF12",
    "fp8": "fp8:FP8",
    "mxfp4": "mxfp4:MXFP4",
}
"""Each value of `--expert-dtype`, and where in this package its format is."""


def format_named(name: str) -> "ExpertFormat":
    found: ExpertFormat = resolve_name(f"{__name__}.{EXPERT_FORMATS[name]}")
    return found


def format_reported_as(expert_dtype: str) -> "ExpertFormat":
    """From `status().expert_dtype`, which is the model's dtype unless experts are quantized."""
    return format_named(expert_dtype if expert_dtype in EXPERT_FORMATS else "auto")


@cache
def format_stored_as(dtype: "torch.dtype") -> "ExpertFormat":
    """MoE back ends are given bare tensors, whose dtype tells the format."""
    by_dtype = {each.values_dtype: each for each in map(format_named, EXPERT_FORMATS)}
    return by_dtype.get(dtype, by_dtype[None])
