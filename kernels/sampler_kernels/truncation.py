"""Top-k and top-p without a sort: a search for the smallest logit that is kept.

Each pass tries 16 thresholds, and sums the weight (1 for top-k, the probability for top-p) of the
tokens that reach each. The next pass searches between the last threshold that had enough and the
first that had not. Ties with the smallest kept logit are all kept.

The first pass spreads its thresholds evenly over the row's logits. Later ones spread them over
keys, integers that sort as floats do, so eight more passes always suffice.
"""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, jit, launch
from sampler_kernels.operands import DRAW_CHUNK, Draws

MAX_SPLITS = 32
"""Programs that share a row."""
PASSES = tl.constexpr(9)


def find_cutoffs(logits: Tensor, chunk_peaks: Tensor, chunk_floors: Tensor, draws: Draws) -> Tensor:
    """[R] float32: top-k first, then top-p among what it kept; -inf where both are off."""
    rows, vocabulary = logits.shape
    passes, splits = PASSES.value, min(MAX_SPLITS, chunk_peaks.shape[1])
    cutoffs = logits.new_full((rows,), -torch.inf)
    sums = logits.new_empty((rows, passes, splits, 16))
    wanted = logits.new_empty((rows, passes))
    brackets = logits.new_empty((rows, passes, 2, 16), dtype=torch.int32)
    for by_mass in (0, 1):
        for step in range(passes + 1):
            launch(
                _narrow, (rows, splits if step < passes else 1),
                logits, chunk_peaks, chunk_floors, draws.temperatures, draws.top_ps, draws.top_ks,
                sums, brackets, wanted, cutoffs, by_mass, step,
                VOCABULARY=vocabulary, WIDTH=logits.stride(0), CHUNK=DRAW_CHUNK,
                CHUNKS=chunk_peaks.shape[1], SPLITS=splits, num_warps=1,
            )  # fmt: skip
    return cutoffs


@jit
def _key(logit: tl.tensor) -> tl.tensor:
    bits = logit.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def _logit(key: tl.tensor) -> tl.tensor:
    return (key ^ (key >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@jit
def _narrow(
    logits: tl.tensor,
    chunk_peaks: tl.tensor,
    chunk_floors: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    sums: tl.tensor,
    brackets: tl.tensor,
    wanted: tl.tensor,
    cutoffs: tl.tensor,
    by_mass: tl.int32,
    step: tl.int32,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tries, here = tl.arange(0, 16), row * PASSES + step
    temperature = tl.load(temperatures + row)
    top_p, top_k = tl.load(top_ps + row), tl.load(top_ks + row)
    await_inputs(OVERLAP)
    if (temperature == 0) | tl.where(by_mass == 1, top_p >= 1, top_k <= 0):
        return
    # The weight that must be kept; -1 once the search is over.
    enough = tl.load(wanted + here - 1, step > 0, 0.0)
    if enough < 0:
        if (split == 0) & (step < PASSES):
            tl.store(wanted + here, enough)
        return

    chunks, coldness = row * CHUNKS + tl.arange(0, CHUNKS), 1 / temperature
    used = tl.arange(0, CHUNKS) * CHUNK < VOCABULARY
    peak = tl.max(tl.load(chunk_peaks + chunks, used, -float("inf")))
    if step == 0:
        cutoff = tl.load(cutoffs + row)
        floor = tl.min(tl.load(chunk_floors + chunks, used, float("inf")))
        floor = tl.maximum(tl.maximum(floor, cutoff), peak - 40 * temperature)
        stride = (peak - floor) / 16
        lows = _key(tl.where(tries == 0, cutoff, floor + stride * tries))
        highs = tl.where(tries == 15, _key(peak) + 1, _key(floor + stride * (tries + 1)))
    else:
        cells = ((here - 1) * SPLITS + tl.arange(0, SPLITS))[:, None] * 16 + tries
        reached = tl.sum(tl.load(sums + cells), 0)
        if step == 1:
            enough = tl.where(by_mass == 1, top_p * tl.max(reached), top_k.to(tl.float32))
        best = tl.max(tl.where((reached >= enough) & (reached > 0), tries, 0))
        low = tl.load(brackets + (here - 1) * 32 + best)
        width = tl.load(brackets + (here - 1) * 32 + 16 + best).to(tl.int64) - low
        # If not even the lightest possible token could be spared, this is the cutoff.
        spare = tl.sum(tl.where(tries == best, reached, 0.0)) - enough
        lightest = tl.where(by_mass == 1, tl.exp((_logit(low) - peak) * coldness), 1.0)
        if (spare < lightest) | (width <= 1) | (step == PASSES):
            enough = tl.full((), -1.0, tl.float32)
            if split == 0:
                tl.store(cutoffs + row, _logit(low))
        lows = (low + ((width * tries + 15) >> 4)).to(tl.int32)
        highs = (low + ((width * (tries + 1) + 15) >> 4)).to(tl.int32)
    if (split == 0) & (step < PASSES):
        tl.store(wanted + here, enough)
        tl.store(brackets + here * 32 + tries, lows)
        tl.store(brackets + here * 32 + 16 + tries, highs)
    if enough < 0:
        return

    totals = tl.zeros((16,), tl.float32)
    for start in range(split * CHUNK, VOCABULARY, SPLITS * CHUNK):
        cols = start + tl.arange(0, CHUNK)
        x = tl.load(logits + row * WIDTH + cols, cols < WIDTH, 0.0)
        weight = tl.where(by_mass == 1, tl.exp((x - peak) * coldness), 1.0)
        weight = tl.where(cols < VOCABULARY, weight, 0.0)
        for index in tl.static_range(16):
            threshold = _logit(tl.sum(tl.where(tries == index, lows, 0)))
            total = tl.sum(tl.where(x >= threshold, weight, 0.0))
            totals = tl.where(tries == index, totals + total, totals)
    tl.store(sums + (here * SPLITS + split) * 16 + tries, totals)
