"""One pass over a chunk of weights: the sums behind its checksum, and where NaN may be."""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import cdiv, jit, launch

FLAGS = 63
_BLOCK = 1024


def fold_and_flag(words: Tensor, lanes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, int]:
    """Takes int64 `words` as rows of `lanes`; both counts must be even.

    Returns each lane's sum; one word of flags; and how many words each flag stands for. Bit i is
    set if any 16 bits of span i, read as `dtype`, are NaN or infinity. A float32 that is not
    finite is always flagged, and a finite one may be.
    """
    sums, flags = words.new_empty(min(lanes, len(words))), words.new_zeros(1)
    rows, rest = divmod(len(words), lanes)
    rows_per_flag = cdiv(rows + 1, FLAGS)
    launch(
        _fold_and_flag, (cdiv(len(sums), _BLOCK),), words, sums, flags, rows, rest // 2,
        rows_per_flag, LANES=lanes, EXPONENT=0x7C00 if dtype == torch.float16 else 0x7F80,
        BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    return sums, flags, rows_per_flag * lanes


@jit
def _fold_and_flag(
    words: tl.tensor,
    sums: tl.tensor,
    flags: tl.tensor,
    rows: tl.int32,
    last_pairs: tl.int32,
    rows_per_flag: tl.int32,
    LANES: tl.constexpr,
    EXPONENT: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The last, partial row is counted in pairs of words, so that loads can be 16 bytes wide."""
    each: tl.constexpr = 0x0001000100010001
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total, flagged = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int64)
    for row in range(rows + 1):
        inside = lane < 2 * tl.where(row < rows, LANES // 2, last_pairs)
        four = tl.load(words + tl.cast(row, tl.int64) * LANES + lane, inside, 0)
        total += four
        # Adding 1 to an exponent of all ones carries into the sign's place.
        carries = ((four & EXPONENT * each) + (0x8000 - EXPONENT) * each) >> 15 & each
        flagged |= (carries != 0).to(tl.int64) << tl.cast(row // rows_per_flag, tl.int64)
    tl.store(sums + lane, total, lane < 2 * tl.where(rows > 0, LANES // 2, last_pairs))
    found = tl.reduce_or(flagged, 0)
    tl.atomic_or(flags, found, found != 0)
