"""Batches that transformers' own forward pass gets wrong without an error. Exact mode does not."""

from typing import Any

import torch

DECODERS = ("GptOssModel", "Llama4TextModel")
_REMEDY = "pad on the right, or use exact mode"


def check_layout(decoder: Any, _: object, inputs: dict[str, Any]) -> None:
    """A forward pre-hook for one of `DECODERS`."""
    from transformers import __version__  # Here, as importing replay must not load it.

    config, mask = decoder.config, inputs.get("attention_mask")
    positions = inputs.get("position_ids")
    if positions is None and getattr(mask, "ndim", 0) == 2:
        positions = (inputs["attention_mask"].cumsum(dim=1) - 1) * mask
    if positions is None:
        return
    columns = torch.arange(positions.shape[1], device=positions.device)
    shifted = (positions > 0) & (positions != columns)

    packs_badly = mask is None and tuple(map(int, __version__.split(".")[:2])) < (5, 27)
    if config.model_type == "llama4_text":
        # The temperature, and chunks before 5.27, follow a token's column, not its position.
        limits = [config.floor_scale - 1] if config.attn_temperature_tuning else []
        if packs_badly and config.attention_chunk_size:
            limits.append(config.attention_chunk_size)
        if limits and shifted[:, min(limits) :].any():
            raise ValueError(
                f"transformers' Llama 4 misreads left-padded or packed rows of over {min(limits)} "
                f"tokens: {_REMEDY}"
            )
    elif packs_badly and "flash" not in config._attn_implementation and shifted.any():
        raise ValueError(
            f"before transformers 5.27, gpt-oss lets packed sequences see each other: {_REMEDY}"
        )
