"""One pass over a chunk of weights: the sums behind its checksum, and where NaN may be."""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import cdiv, jit, launch

_BLOCK = 1024


def fold_and_flag(words: Tensor, lanes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Takes int64 `words` as rows of `lanes`. Returns each lane's sum, and a flag for each row.

    A row is flagged if any 16 bits of it, read as `dtype`, are NaN or infinity. A float32 that is
    not finite is always flagged, and so may a finite one be.
    """
    sums = words.new_empty(min(lanes, len(words)))
    flags = words.new_zeros(cdiv(len(words), lanes), dtype=torch.int32)
    exponent = 0x7C00 if dtype == torch.float16 else 0x7F80
    launch(
        _fold_and_flag, (cdiv(len(sums), _BLOCK),), words, sums, flags,
        len(words) // lanes, len(words) % lanes, LANES=lanes, EXPONENT=exponent, BLOCK=_BLOCK,
        num_warps=8,
    )  # fmt: skip
    return sums, flags


@jit
def _fold_and_flag(
    words: tl.tensor,
    sums: tl.tensor,
    flags: tl.tensor,
    rows: tl.int32,
    rest: tl.int32,
    LANES: tl.constexpr,
    EXPONENT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    each: tl.constexpr = 0x0001000100010001
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.int64)
    for row in range(rows + 1):
        inside = lane < tl.where(row < rows, LANES, rest)
        four = tl.load(words + tl.cast(row, tl.int64) * LANES + lane, inside, 0)
        total += four
        # Adding 1 to an exponent of all ones carries into the sign's place.
        carries = ((four & EXPONENT * each) + (0x8000 - EXPONENT) * each) >> 15 & each
        tl.store(flags + row + 0 * lane, 1, carries != 0)
    tl.store(sums + lane, total, lane < tl.where(rows > 0, LANES, rest))
