"""Expert weights in 12 bits: bfloat16's sign and mantissa, and 4 exponent bits.

Each output row has a float32 scale, the power of two at or below its largest weight. A bfloat16
weight of at least 2**-14 times the scale is kept exactly. Smaller ones are subnormal, and round
to the nearest multiple of 2**-21 times the scale.

A code is the bfloat16 `weight / scale * 2**-112`, whose top 4 exponent bits are zero. A row of
codes is stored as three planes of 32-bit words, and word i of each describes the same 8 weights:

    plane 0: the low bytes of the first four
    plane 1: the low bytes of the last four
    plane 2: the high bytes of the first four, with those of the last four rotated right by 4 bits,
             which puts them in the unused bits

Word t of every four holds weights 2t and 2t + 1 of each eight in a run of 32. These are the ones
that a tensor core takes from one thread, so the GEMM moves no data between threads.
"""

import torch
from torch import Tensor

from sampler_kernels.formats.base import ExpertFormat, Packed

_HIGH_BITS = 0x87878787 - (1 << 32)
"""The sign and 3 exponent bits of four high bytes, as an int32."""


class Bf12(ExpertFormat):
    name = "bf12"
    lossless = False
    bytes_per_weight = 1.5
    values_dtype: torch.dtype = torch.int32
    inputs_multiple = 32
    inputs_per_column = 8
    mismatch_limit = 0.1

    def row_layout(self, inputs: int, dtype: torch.dtype) -> list[tuple[list[int], torch.dtype]]:
        return [([3 * inputs // 8], self.values_dtype), ([], torch.float32)]

    def pack(self, weight: Tensor) -> Packed:
        codes, scales = _encode(weight)
        # [row, run, plane, pair, thread, weight, byte] to [byte, plane, row, run, thread, ...]
        split = codes.contiguous().view(torch.uint8).view(-1, weight.shape[-1] // 32, 2, 2, 4, 2, 2)
        words = split.permute(6, 2, 0, 1, 4, 3, 5).flatten().view(torch.int32)
        low, more_low, high, more_high = words.view(4, *scales.shape, weight.shape[-1] // 8)
        high = high | more_high >> 4 & 0x0FFFFFFF | more_high << 28
        return Packed(torch.cat([low, more_low, high], -1), scales)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        assert packed.scales is not None
        low, more_low, high = packed.values.chunk(3, -1)
        more_high = high << 4 | high >> 28 & 0xF
        words = torch.stack([low, more_low, high & _HIGH_BITS, more_high & _HIGH_BITS])
        inputs = 8 * low.shape[-1]
        split = words.view(torch.uint8).view(2, 2, -1, inputs // 32, 4, 2, 2)
        codes = split.permute(2, 3, 1, 5, 4, 6, 0).flatten().view(torch.bfloat16)
        return _decode(codes.view(*packed.scales.shape, inputs), packed.scales).to(dtype)

    def round(self, weight: Tensor) -> Tensor:
        return _decode(*_encode(weight)).to(weight.dtype)


def _encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, still in 16 bits each, and the scales. A row that is not finite gets NaN."""
    weight = weight.bfloat16()
    largest = torch.linalg.vector_norm(weight, torch.inf, dim=-1).float()
    scales = (largest.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=2.0**-126)
    scales = scales.where(largest.isfinite(), torch.nan)
    # Two steps, because the product of the factors can underflow. Only the second rounds.
    return (weight / scales.bfloat16()[..., None]).mul_(2.0**-112), scales


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes * 2.0**112).mul_(scales.bfloat16()[..., None])


BF12 = Bf12()
