"""The table of RoPE angles. A trainer that wants the sampler's bits must build this same one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

BLOCK = 8192
"""Positions computed at once: a model may have ten million."""


def rope_table(config: Any, head_dim: int, positions: int) -> Tensor:
    """[positions, rotary dimensions] float32 on the CPU, cosines first."""
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if kind in ("default", "dynamic"):  # The spec admits "dynamic" only with an alpha.
        dim, base = int(head_dim * (rope.get("partial_rotary_factor") or 1)), rope["rope_theta"]
        if kind == "dynamic":
            base *= rope["alpha"] ** (dim / (dim - 2))
        frequencies, gain = 1.0 / base ** (torch.arange(0, dim, 2, device="cpu").float() / dim), 1.0
    else:
        scaled: Any = ROPE_INIT_FUNCTIONS[kind]
        frequencies, gain = scaled(config, torch.device("cpu"))
    # Angles are float32, as in transformers. Their cosines are rounded from float64, so that
    # they depend neither on the table's length nor on the CPU's vector instructions.
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    for start in range(0, positions, BLOCK):
        rows = np.arange(start, min(start + BLOCK, positions)).astype(np.float32)
        angles = np.outer(rows, frequencies.numpy()).astype(float)
        table[start : start + BLOCK] = np.hstack([np.cos(angles), np.sin(angles)]) * gain
    return torch.from_numpy(table)
