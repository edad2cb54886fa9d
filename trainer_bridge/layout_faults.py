"""Refuses batches that transformers' own forward pass gets wrong without an error."""

from typing import Any

import torch

from sampler_specs.family import BatchLayout, LayoutFault


def check_layout(fault: LayoutFault, decoder: Any, _: object, inputs: dict[str, Any]) -> None:
    """With `fault` bound, a forward pre-hook for the decoder."""
    from transformers import __version__  # Here, as importing replay must not load it.

    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if positions is None and getattr(mask, "ndim", 0) == 2:
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1) * mask
    if positions is None:
        return
    if positions.ndim == 3:  # Multimodal RoPE, whose first axis has the text's positions.
        positions = positions[0]
    columns = torch.arange(positions.shape[1], device=positions.device)
    shifted = (positions > 0) & (positions != columns)
    real = inputs["attention_mask"].bool() if getattr(mask, "ndim", 0) == 2 else positions >= 0
    packed = bool(((real & (positions == 0)).sum(dim=1) > 1).any())
    old_packing = mask is None and tuple(map(int, __version__.split(".")[:2])) < (5, 27)
    if problem := fault(decoder.config, BatchLayout(shifted, packed, old_packing)):
        raise ValueError(f"{problem}: pad on the right, or use exact mode")
