"""Batches that transformers' own forward pass gets wrong without an error. Exact mode does not."""

from typing import Any

import torch

DECODERS = ("GptOssModel", "Llama4TextModel")


def check_layout(decoder: Any, _: object, inputs: dict[str, Any]) -> None:
    """A forward pre-hook for one of `DECODERS`."""
    config, mask = decoder.config, inputs.get("attention_mask")
    positions = inputs.get("position_ids")
    if positions is None and getattr(mask, "ndim", 0) == 2:
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1) * mask
    if positions is None:
        return
    columns = torch.arange(positions.shape[1], device=positions.device)
    shifted = (positions > 0) & (positions != columns)
    remedy = "pad on the right, or use exact mode"

    if config.model_type == "llama4_text":
        # Its chunks and its attention temperature follow a token's column, not its position.
        limit = min(config.attention_chunk_size or config.floor_scale, config.floor_scale - 1)
        if shifted[:, limit:].any():
            raise ValueError(
                f"transformers' Llama 4 misreads left-padded or packed rows of over {limit} "
                f"tokens: {remedy}"
            )
    elif mask is None and "flash" not in config._attn_implementation and shifted.any():
        from transformers import __version__

        if tuple(map(int, __version__.split(".")[:2])) < (5, 27):
            raise ValueError(
                f"before transformers 5.27, gpt-oss lets packed sequences see each other: {remedy}"
            )
