"""Maps float32 to int32 sort keys, which have the same order as the floats, and back."""

import triton.language as tl

from sampler_kernels.launch import jit


@jit
def to_key(value: tl.tensor) -> tl.tensor:
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def from_key(key: tl.tensor) -> tl.tensor:
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
