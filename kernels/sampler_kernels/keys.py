"""Keys: 32-bit integers that sort as the floats that they stand for."""

import triton.language as tl

from sampler_kernels.launch import jit


@jit
def to_key(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def from_key(key: tl.tensor) -> tl.tensor:
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
