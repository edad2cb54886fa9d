"""Expert weights as MXFP4: 4-bit floats (E2M1), with a power-of-two scale for each block of 32.

A block's scale is the least one that brings its largest weight down to E2M1's 6, and 2**-127 at
least. Weights round to nearest, ties to even. Weights that are MXFP4 already keep their values,
whichever scale they were published with: E2M1 is closed under doubling, up to 6.

A row is stored as two planes: 16 bytes of codes for each block, and then a byte for each block's
scale, padded with zeros to a multiple of 16. That byte is the E8M0 scale plus 1. It is thus the
exponent field of a normal bfloat16, twice the scale, even when the scale is 2**-127.

A block's codes are eight 16-bit words. Word i holds weights i, i + 8, i + 16 and i + 24, so 32 bits
are the weights that a tensor core takes from one thread. A word's bits are placed so that few
operations move each code to bits 15, 8, 7 and 6, where it is the bfloat16 `code * 2**-126`:

    weight    sign    exponent    mantissa
    i         15      8, 7        6
    i + 8     12      5, 4        3
    i + 16    9       2, 1        0
    i + 24    13      11, 10      14
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sampler_kernels.formats.base import ExpertFormat, Packed

BLOCK = 32
_BATCH, _CPU_BATCH = 1 << 25, 1 << 20
"""Weights that are converted at once. That bounds the scratch memory, and suits a CPU's caches."""


class Mxfp4(ExpertFormat):
    name = "mxfp4"
    lossless = False
    keeps_quant_method = "mxfp4"
    bytes_per_weight = 17 / BLOCK
    values_dtype: torch.dtype = torch.uint8
    inputs_multiple = BLOCK
    tma_planes = 1
    unpack_instructions = 2.3
    mismatch_limit = 0.6  # The real Granite's mean gap is 0.15.

    def row_layout(self, inputs: int, dtype: torch.dtype) -> list[tuple[list[int], torch.dtype]]:
        return [([_row_bytes(inputs)], self.values_dtype)]

    def pack(self, weight: Tensor) -> Packed:
        values = weight.new_zeros(
            (*weight.shape[:-1], _row_bytes(weight.shape[-1])), dtype=self.values_dtype
        )
        return Packed(_in_batches(_pack_rows, weight, values))

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        *rows, code_bytes = _split(packed.values)[0].shape
        weight = packed.values.new_empty((*rows, 2 * code_bytes), dtype=dtype)
        return _in_batches(_unpack_rows, packed.values, weight)

    def planes(self, values: Tensor) -> tuple[Tensor, ...]:
        return tuple(plane.view(torch.uint32) for plane in _split(values))


def _row_bytes(inputs: int) -> int:
    blocks = inputs // BLOCK
    return 16 * (blocks + -(-blocks // 16))


def _split(values: Tensor) -> tuple[Tensor, ...]:
    """The codes' bytes, and the scales' with their padding."""
    scale_bytes = 16 * -(-values.shape[-1] // (16 * 17))
    return values.tensor_split([values.shape[-1] - scale_bytes], -1)


def _in_batches(
    convert: Callable[[Tensor, Tensor], None], source: Tensor, target: Tensor
) -> Tensor:
    weights = _CPU_BATCH if source.is_cpu else _BATCH
    rows = max(1, weights // max(source.shape[-1], target.shape[-1]))
    sources, targets = (t.detach().reshape(-1, t.shape[-1]).split(rows) for t in (source, target))
    for batch in zip(sources, targets, strict=True):
        convert(*batch)
    return target


def _pack_rows(weight: Tensor, values: Tensor) -> None:
    """A block that is not finite gets codes of 0 and an infinite scale, which unpack to NaN."""
    blocks = torch.unflatten(weight.float(), 1, (-1, BLOCK))
    sizes = blocks.abs()
    largest = sizes.amax(2, keepdim=True)
    # The addition carries into the exponent if the mantissa is above that of 6.
    exponents = (((largest.view(torch.int32) + 0x3FFFFF) >> 23) - 1).clamp(min=1)
    exponents = exponents.where(largest.isfinite(), 255)
    halves = sizes.div_((exponents << 23).view(torch.float32)).nan_to_num_(0)
    # Codes count in steps of 0.5 up to 2, then of 1 up to 4, and then of 2.
    codes = (4 * halves).round_().minimum((2 * halves).round_().add_(2))
    codes = codes.minimum(halves.round_().add_(4))

    a, b, c, d = torch.unflatten(codes.short(), 2, (4, 8)).unbind(2)
    words = a << 6 | b << 3 | c | d >> 1 << 10 | (d & 1) << 14
    a, b, c, d = torch.unflatten(blocks.signbit().short(), 2, (4, 8)).unbind(2)
    words |= a << 15 | b << 12 | c << 9 | d << 13
    code_plane, scale_plane = _split(values)
    code_plane.copy_(words.flatten(1).contiguous().view(torch.uint8))
    scale_plane[:, : blocks.shape[1]] = exponents.squeeze(2)


def _unpack_rows(values: Tensor, weight: Tensor) -> None:
    code_plane, scale_plane = _split(values)
    words = torch.unflatten(code_plane.view(torch.int16), 1, (-1, 8))
    # Through float16, where a code is `code * 2**-14`: CPUs are slow on float32's subnormals.
    last = words & 0xC00 | words >> 5 & 0x200
    sizes = torch.cat([words << 3, words << 6, words << 9, last], 2) & 0xE00
    signs = torch.cat([words, words << 3, words << 6, words << 2], 2) & -0x8000
    halves = (signs | sizes).view(torch.float16).float().mul_(2.0**13)
    factors = (scale_plane[:, : words.shape[1], None].int() << 23).view(torch.float32)
    weight.copy_(halves.mul_(factors).flatten(1))


MXFP4 = Mxfp4()
