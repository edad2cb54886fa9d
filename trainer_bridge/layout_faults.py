"""Refuses batches that transformers' own forward pass gets wrong without an error."""

from typing import Any

import torch

from sampler_specs.family import LayoutFault


def check_layout(fault: LayoutFault, decoder: Any, _: object, inputs: dict[str, Any]) -> None:
    """With `fault` bound, a forward pre-hook for the decoder."""
    from transformers import __version__  # Here, as importing replay must not load it.

    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if positions is None and getattr(mask, "ndim", 0) == 2:
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1) * mask
    if positions is None:
        return
    columns = torch.arange(positions.shape[1], device=positions.device)
    shifted = (positions > 0) & (positions != columns)
    old_packing = mask is None and tuple(map(int, __version__.split(".")[:2])) < (5, 27)
    if problem := fault(decoder.config, shifted, old_packing):
        raise ValueError(f"{problem}: pad on the right, or use exact mode")
