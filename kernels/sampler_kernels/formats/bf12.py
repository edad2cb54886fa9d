"""Expert weights in 12 bits: bfloat16's sign and mantissa, and 4 exponent bits.

Each output row has a float32 scale, the power of two at or below its largest weight. A bfloat16
weight of at least 2**-14 times the scale is kept exactly. Smaller ones are subnormal, and round
to the nearest multiple of 2**-21 times the scale.

A code is the bfloat16 `weight / scale * 2**-112`, whose top 4 exponent bits are zero. A row of
codes is stored as two planes of 32-bit words. For each run of 32 weights:

    the low plane has 8 words: the low bytes of the first 16, and then of the last 16
    the high plane has 4 words: the high bytes of the first 16, with those of the last 16 rotated
        right by 4 bits, which puts them in the unused bits

Of 16 weights, word t holds numbers 2t, 2t + 1, 2t + 8 and 2t + 9. These are the ones that a tensor
core takes from one thread, so the GEMM moves no data between threads.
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
    mismatch_limit = 0.1

    def row_layout(self, inputs: int, dtype: torch.dtype) -> list[tuple[list[int], torch.dtype]]:
        return [([3 * inputs // 8], self.values_dtype), ([], torch.float32)]

    def pack(self, weight: Tensor) -> Packed:
        codes, scales = _encode(weight)
        # [row, run, half, pair, word, weight, byte] to [byte, row, run, half, word, pair, weight]
        runs = weight.shape[-1] // 32
        split = codes.contiguous().view(torch.uint8).view(-1, runs, 2, 2, 4, 2, 2)
        words = split.permute(6, 0, 1, 2, 4, 3, 5).flatten().view(torch.int32)
        low, high = words.view(2, *scales.shape, runs, 2, 4)
        first, last = high.unbind(-2)
        high = first | last >> 4 & 0x0FFFFFFF | last << 28
        return Packed(torch.cat([low.flatten(-3), high.flatten(-2)], -1), scales)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        assert packed.scales is not None
        low, high = self.planes(packed.values)
        runs = high.shape[-1] // 4
        high = high.reshape(-1, 4)
        high = torch.stack([high, high << 4 | high >> 28 & 0xF], 1) & _HIGH_BITS
        split = torch.stack([low.reshape(-1, 2, 4), high]).view(torch.uint8).view(2, -1, 4, 2, 2)
        codes = split.permute(1, 3, 2, 4, 0).flatten().view(torch.bfloat16)
        return _decode(codes.view(*packed.scales.shape, 32 * runs), packed.scales).to(dtype)

    def planes(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.tensor_split([values.shape[-1] // 3 * 2], -1)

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
