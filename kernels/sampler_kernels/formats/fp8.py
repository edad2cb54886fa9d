"""Expert weights as FP8 (E4M3) values, with one float32 scale for each output row.

Scales are powers of two, so unpacking rounds nothing, and packing its result again gives the
same weights. Activations are never quantized, so nothing here depends on a batch.
"""

import torch
from torch import Tensor

from sampler_kernels.formats.base import ExpertFormat, Packed


class Fp8(ExpertFormat):
    name = "fp8"
    lossless = False
    bytes_per_weight = 1
    values_dtype: torch.dtype = torch.float8_e4m3fn
    mismatch_limit = 0.2  # The real Granite's mean gap is 0.04.

    def row_layout(self, inputs: int, dtype: torch.dtype) -> list[tuple[list[int], torch.dtype]]:
        return [([inputs], self.values_dtype), ([], torch.float32)]

    def pack(self, weight: Tensor) -> Packed:
        largest = torch.linalg.vector_norm(weight, torch.inf, dim=-1).float()
        # The least power of two that brings `largest` down to E4M3's 448, which is 1.75 * 2**8.
        exponent_bits = largest.view(torch.int32) + 0x1FFFFF & 0x7F800000
        scales = (exponent_bits.view(torch.float32) / 256).clamp(min=2.0**-100)
        scales = scales.where(largest.isfinite(), torch.nan)
        return Packed((weight / scales[..., None]).to(self.values_dtype), scales)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        assert packed.scales is not None
        return (packed.values.float() * packed.scales[..., None]).to(dtype)

    def planes(self, values: Tensor) -> tuple[Tensor, ...]:
        return (values.view(torch.int8),)  # Not every GPU has an FP8 type, but all can load bytes.


FP8 = Fp8()
