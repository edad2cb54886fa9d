"""The k likeliest tokens of each row of logits, without sorting the vocabulary.

The search of top-k finds a cutoff, one more pass collects the tokens that reach it, and only those
are ranked. Of equal logits, the lower token id comes first.
"""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import await_inputs, jit, launch, next_power_of_2
from sampler_kernels.operands import MAX_TOP_LOGPROBS, Draws, TopTokens
from sampler_kernels.sampling import inverse_temperature, sample
from sampler_kernels.truncation import find_cutoffs


def top_logprobs(logits: Tensor, draws: Draws, truncate: bool, k: int) -> TopTokens:
    """Takes the arguments of `sample`, and gives each token the bits that `sample` would.

    Not for use under `overlapped`: the search reads its settings before it awaits its inputs.
    """
    rows, vocabulary = logits.shape
    ones = torch.ones_like(draws.temperatures)
    top_k = draws._replace(temperatures=ones, top_ps=ones, top_ks=torch.full_like(draws.top_ks, k))
    candidates = draws.top_ks.new_full((rows, 2, MAX_TOP_LOGPROBS), -1)
    shape = {"WIDTH": logits.stride(0), "SLOTS": MAX_TOP_LOGPROBS}
    launch(
        _collect, (rows,), logits, find_cutoffs(logits, top_k), candidates, vocabulary,
        BLOCK=min(4096, next_power_of_2(vocabulary)), **shape, num_warps=16,
    )  # fmt: skip
    # The likeliest token's logprob is exactly minus the logarithm of the sum that normalizes the
    # row. A sum of our own could be added up in another order, and round otherwise.
    best = sample(logits, draws._replace(targets=logits.argmax(1).int()), truncate)
    top = TopTokens(candidates.new_full((rows, k), -1), ones.new_full((rows, k), -torch.inf))
    launch(_rank, (rows,), logits, draws.temperatures, candidates, *best, *top, k, **shape)
    return top


@jit
def _collect(
    logits: tl.tensor,
    cutoffs: tl.tensor,
    candidates: tl.tensor,
    vocabulary: tl.int32,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Lists a row's tokens above its cutoff, and the first of those at it, both in order of id."""
    row = tl.program_id(0).to(tl.int64)
    await_inputs(OVERLAP)
    cutoff, num_above, num_tied = tl.load(cutoffs + row), 0, 0
    for start in tl.range(0, vocabulary, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * WIDTH + cols, cols < vocabulary, float("nan"))
        tied = x == cutoff
        flags = tl.where(tied, 1 << 16, (x > cutoff).to(tl.int32))  # One scan counts both kinds.
        before, total = tl.cumsum(flags, 0) - flags, tl.sum(flags)
        slots = tl.where(tied, num_tied + (before >> 16), num_above + (before & 0xFFFF))
        at = row * 2 * SLOTS + tl.where(tied, SLOTS, 0) + slots
        tl.store(candidates + at, cols, (flags > 0) & (slots < SLOTS))
        num_above += total & 0xFFFF
        num_tied += total >> 16


@jit
def _rank(
    logits: tl.tensor,
    temperatures: tl.tensor,
    candidates: tl.tensor,
    best_tokens: tl.tensor,
    best_logprobs: tl.tensor,
    support_sizes: tl.tensor,
    top_tokens: tl.tensor,
    top_logprobs: tl.tensor,
    k: tl.int32,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, slots = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    await_inputs(OVERLAP)
    # Tokens at the cutoff fill the slots that those above it leave.
    own = candidates + row * 2 * SLOTS
    num_above = tl.sum((tl.load(own + slots) >= 0).to(tl.int32))
    tokens = tl.load(own + tl.where(slots < num_above, slots, SLOTS + slots - num_above))
    x = tl.load(logits + row * WIDTH + tokens, tokens >= 0, -float("inf"))
    wins_tie = (x[None, :] == x[:, None]) & (slots[None, :] < slots[:, None])
    ranks = tl.sum(((x[None, :] > x[:, None]) | wins_tie).to(tl.int32), 1)

    peak = tl.load(logits + row * WIDTH + tl.load(best_tokens + row))
    scaled = (x - peak) * inverse_temperature(tl.load(temperatures + row))
    kept = (ranks < tl.minimum(k, tl.load(support_sizes + row))) & (x > -float("inf"))
    tl.store(top_tokens + row * k + ranks, tokens, kept)
    tl.store(top_logprobs + row * k + ranks, scaled + tl.load(best_logprobs + row), kept)
