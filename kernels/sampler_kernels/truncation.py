"""Top-k and top-p without a sort: a search for the smallest logit that is kept.

Each pass tries 8 thresholds, and sums the weight (1 for top-k, the probability for top-p) of the
tokens that reach each. The next pass searches between the last threshold that had enough and the
first that had not. Ties with the smallest kept logit are all kept.

The first passes spread their thresholds evenly over logits. Later ones spread them over integer
sort keys, so the search always ends. One program makes all of a row's passes, so the row stays
in its cache.
"""

import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, jit, launch, next_power_of_2
from sampler_kernels.operands import Draws
from sampler_kernels.sort_keys import from_key, to_key

EVEN_PASSES = tl.constexpr(5)


def find_cutoffs(logits: Tensor, draws: Draws) -> Tensor:
    """[R] float32: top-k first, then top-p among what it kept; -inf where both are off."""
    rows, vocabulary = logits.shape
    cutoffs = logits.new_empty(rows)
    block = min(2048, next_power_of_2(vocabulary))
    launch(
        _find_cutoffs, (rows,), logits, draws.temperatures, draws.top_ps, draws.top_ks, cutoffs,
        (vocabulary - 1) // block,  # As a constant it would be unrolled, and spill registers.
        VOCABULARY=vocabulary, WIDTH=logits.stride(0), BLOCK=block, num_warps=16,
    )  # fmt: skip
    return cutoffs


@jit
def _weight(x: tl.tensor, peak: tl.tensor, inv_temp: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    return tl.exp2((x - peak) * inv_temp) if BY_MASS else tl.full(x.shape, 1.0, tl.float32)


@jit
def _search(
    row: tl.tensor,
    blocks: tl.tensor,
    cutoff: tl.tensor,
    enough: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    inv_temp: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The cutoff, from `cutoff` up, that keeps `enough`: a count, or a share of the mass."""
    tries, lanes = tl.arange(0, 8), tl.arange(0, BLOCK)[None, :]
    whole = blocks * BLOCK  # The ragged end is kept apart, so that the loop needs no mask.
    end = tl.load(row + whole + lanes, whole + lanes < VOCABULARY, float("nan"))
    low, high, step = to_key(cutoff), to_key(peak) + 1, 0
    while low + 1 < high:
        bottom = tl.maximum(from_key(low), floor)
        stride = (from_key(high) - bottom) / 8
        keys = (low + (((high.to(tl.int64) - low) * tries + 7) >> 3)).to(tl.int32)
        if (step < EVEN_PASSES) & (stride < float("inf")):
            keys = tl.where(tries == 0, low, to_key(bottom + stride * tries))
        keys = tl.minimum(tl.maximum(keys, low), high - 1)

        thresholds, sums = from_key(keys)[:, None], tl.zeros((8, BLOCK), tl.float32)
        for start in tl.range(0, whole, BLOCK, loop_unroll_factor=4):
            x = tl.load(row + start + lanes)
            sums = tl.where(x >= thresholds, sums + _weight(x, peak, inv_temp, BY_MASS), sums)
        sums = tl.where(end >= thresholds, sums + _weight(end, peak, inv_temp, BY_MASS), sums)
        reached = tl.sum(sums, 1)

        if BY_MASS:
            enough *= tl.where(step == 0, tl.max(reached), 1.0)
        best = tl.max(tl.where((reached >= enough) & (reached > 0), tries, 0))
        low = tl.max(tl.where(tries <= best, keys, low))
        high = tl.min(tl.where(tries > best, keys, high))
        # Stop early if dropping even one token at this threshold would leave too little.
        spare = tl.sum(tl.where(tries == best, reached, 0.0)) - enough
        high = tl.where(spare < _weight(from_key(low), peak, inv_temp, BY_MASS), low, high)
        step += 1
    return from_key(low)


@jit
def _find_cutoffs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    top_ks: tl.tensor,
    cutoffs: tl.tensor,
    blocks: tl.int32,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, temperature = logits + index * WIDTH, tl.load(temperatures + index)
    top_p, top_k = tl.load(top_ps + index), tl.load(top_ks + index).to(tl.float32)
    await_inputs(OVERLAP)
    cutoff = tl.full((), -float("inf"), tl.float32)
    if (temperature > 0) & ((top_p < 1) | (top_k > 0)):
        peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
        floors = -peaks
        for start in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
            cols = start + tl.arange(0, BLOCK)
            x = tl.load(row + cols, cols < WIDTH, 0.0)
            peaks = tl.where((cols < VOCABULARY) & (x > peaks), x, peaks)
            floors = tl.where((cols < VOCABULARY) & (x < floors), x, floors)
        peak, inv_temp = tl.max(peaks), 1.4426950408889634 / temperature
        floor = tl.maximum(tl.min(floors), peak - 40 * temperature)
        if top_k > 0:
            cutoff = _search(
                row, blocks, cutoff, top_k, floor, peak, inv_temp, False, VOCABULARY, BLOCK
            )
        if top_p < 1:
            cutoff = _search(
                row, blocks, cutoff, top_p, floor, peak, inv_temp, True, VOCABULARY, BLOCK
            )
    tl.store(cutoffs + index, cutoff)
