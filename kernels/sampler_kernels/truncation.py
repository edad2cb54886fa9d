"""Top-k and top-p without a sort: a search for the smallest logit that is kept.

Each pass fixes four more bits of that logit, from a histogram of the weights (1 for top-k, the
probability for top-p) of the tokens that match the bits so far. Ties with it are all kept.
"""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, jit, launch
from sampler_kernels.operands import DRAW_CHUNK, Draws

X = {"splits": 8, "unroll": 2}
PASSES = tl.constexpr(8)


def find_cutoffs(logits: Tensor, chunk_peaks: Tensor, draws: Draws) -> Tensor:
    """[R] float32: top-k first, then top-p among what it kept; -inf where both are off."""
    rows, vocabulary = logits.shape
    passes, splits = PASSES.value, X["splits"]
    cutoffs = logits.new_full((rows,), -torch.inf)
    histograms = logits.new_empty((rows, passes, splits, 16))
    wanted = logits.new_empty((rows, passes))
    prefixes = torch.empty_like(wanted, dtype=torch.int32)
    for by_mass in (0, 1):
        for step in range(passes + 1):
            launch(
                _narrow, (rows, splits if step < passes else 1),
                logits, chunk_peaks, draws.temperatures, draws.top_ps, draws.top_ks,
                histograms, prefixes, wanted, cutoffs, by_mass, step,
                VOCABULARY=vocabulary, WIDTH=logits.stride(0), CHUNK=DRAW_CHUNK,
                CHUNKS=chunk_peaks.shape[1], SPLITS=splits, UNROLL=X["unroll"], num_warps=4,
            )  # fmt: skip
    return cutoffs


@jit
def _logit_of(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, key & 0x7FFFFFFF, ~key).to(tl.float32, bitcast=True)


@jit
def _narrow(
    logits: tl.tensor,
    chunk_peaks: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    histograms: tl.tensor,
    prefixes: tl.tensor,
    wanted: tl.tensor,
    cutoffs: tl.tensor,
    by_mass: tl.int32,
    step: tl.int32,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPLITS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    digits, here = tl.arange(0, 16), row * PASSES + step
    temperature = tl.load(temperatures + row)
    top_p, top_k = tl.load(top_ps + row), tl.load(top_ks + row)
    await_inputs(OVERLAP)
    if (temperature == 0) | tl.where(by_mass == 1, top_p >= 1, top_k <= 0):
        return
    used = tl.arange(0, CHUNKS) * CHUNK < VOCABULARY
    peak = tl.max(tl.load(chunk_peaks + row * CHUNKS + tl.arange(0, CHUNKS), used, -float("inf")))
    cutoff, coldness = tl.load(cutoffs + row), 1 / temperature

    # `missing` is the weight still to be found among the keys that start with `prefix`; -1 once
    # the search is over.
    prefix, missing = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    if step > 0:
        cells = ((here - 1) * SPLITS + tl.arange(0, SPLITS))[:, None] * 16 + digits
        weights = tl.sum(tl.load(histograms + cells), 0)
        prefix, missing = tl.load(prefixes + here - 1), tl.load(wanted + here - 1)
        if step == 1:
            missing = tl.where(by_mass == 1, top_p * tl.sum(weights), top_k.to(tl.float32))
        if missing >= 0:
            above = tl.sum(tl.where(digits[None, :] > digits[:, None], weights[None, :], 0.0), 1)
            # The lowest occupied digit that is still needed; the highest always is.
            needed = (weights > 0) & ((above < missing) | (above == 0))
            digit = tl.min(tl.where(needed, digits, 15))
            prefix = prefix << 4 | digit
            missing = tl.maximum(missing - tl.sum(tl.where(digits == digit, above, 0.0)), 0.0)
            # If even the lightest token that the digit could hold is needed, all of them are.
            floor = _logit_of(prefix << (32 - 4 * step))
            lightest = tl.where(by_mass == 1, tl.exp((floor - peak) * coldness), 1.0)
            spare = tl.sum(tl.where(digits == digit, weights, 0.0)) - missing
            if (step == PASSES) | (spare < lightest):
                missing = -1.0
                if (split == 0) & (floor > cutoff):
                    tl.store(cutoffs + row, floor)
    if (split == 0) & (step < PASSES):
        tl.store(prefixes + here, prefix)
        tl.store(wanted + here, missing)
    if (missing < 0) | (step == PASSES):
        return

    first_digit = (prefix << 4).to(tl.uint32, bitcast=True)
    shift = (28 - 4 * step).to(tl.uint32)
    sums = tl.zeros((16, 128), tl.float32)
    for start in range(split * 512 * UNROLL, VOCABULARY, SPLITS * 512 * UNROLL):
        for lane in tl.static_range(4 * UNROLL):
            cols = start + 128 * lane + tl.arange(0, 128)[None, :]
            x = tl.load(logits + row * WIDTH + cols, cols < VOCABULARY, float("nan"))
            # Unsigned integers that sort as the logits do, with both zeros as one.
            raw = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
            keys = (raw ^ (raw >> 31 | -(2**31))).to(tl.uint32, bitcast=True)
            next_digit = ((keys >> shift) - first_digit).to(tl.int32, bitcast=True)
            weight = tl.where(by_mass == 1, tl.exp((x - peak) * coldness), 1.0)
            weight = tl.where(x >= cutoff, weight, 0.0)
            sums = tl.where(next_digit == digits[:, None], sums + weight, sums)
    tl.store(histograms + (here * SPLITS + split) * 16 + digits, tl.sum(sums, 1))
