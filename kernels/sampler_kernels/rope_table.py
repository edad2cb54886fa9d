"""The table of RoPE angles. A trainer that wants the sampler's bits must build this same one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def rope_table(config: Any, head_dim: int, positions: int) -> Tensor:
    """[positions, D] float32 on the CPU, cosines first, for a transformers config."""
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
        frequencies, gain = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        scaled: Any = ROPE_INIT_FUNCTIONS[kind]
        frequencies, gain = scaled(config, torch.device("cpu"))
    # Angles are float32, as in transformers. Their cosines are rounded from float64, so that
    # they depend neither on the table's length nor on the CPU's vector instructions.
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies.numpy()).astype(float)
    return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)]) * gain).float()
