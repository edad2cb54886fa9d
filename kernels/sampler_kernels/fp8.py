"""Experts' weights as FP8 (E4M3) values, with one scale for each output row.

Scales are powers of two, so `dequantize` rounds nothing, and quantizing its result again gives
the same weights. Activations are never quantized, so nothing here depends on a batch.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., outputs, inputs] -> values of that shape, and float32 scales [..., outputs]."""
    largest = torch.linalg.vector_norm(weight, torch.inf, dim=-1).float()
    # The least power of two that brings `largest` down to E4M3's 448, which is 1.75 * 2**8.
    exponent_bits = largest.view(torch.int32) + 0x1FFFFF & 0x7F800000
    scales = (exponent_bits.view(torch.float32) / 256).clamp(min=2.0**-100)
    scales = scales.where(largest.isfinite(), torch.nan)
    return (weight / scales[..., None]).to(FP8), scales


def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.float() * scales[..., None]).to(dtype)
