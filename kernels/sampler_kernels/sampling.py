"""Draws a token for each row of logits, with its log-probability.

The Gumbel-max trick is applied twice: among chunks of the vocabulary, by their summed probability,
and then inside the winning chunk. That is exact, and needs no random number for every token.
"""

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from sampler_kernels.launch import await_inputs, cdiv, jit, launch, next_power_of_2
from sampler_kernels.linear import aligned_width
from sampler_kernels.operands import DRAW_CHUNK, Drawn, Draws
from sampler_kernels.truncation import find_cutoffs


def sample(logits: Tensor, draws: Draws, truncate: bool) -> Drawn:
    """logits [R, V] float32. Top-k and top-p apply only if `truncate`."""
    rows, vocabulary = logits.shape
    width = aligned_width(vocabulary)
    if logits.stride() != (width, 1):
        logits = functional.pad(logits, (0, width - vocabulary)).contiguous()[:, :vocabulary]
    chunks = cdiv(vocabulary, DRAW_CHUNK)
    block = next_power_of_2(chunks)
    peaks, masses = logits.new_empty((rows, block)), logits.new_empty((rows, block))
    sizes = torch.empty_like(peaks, dtype=torch.int32)
    shape = {"VOCABULARY": vocabulary, "WIDTH": width, "CHUNK": DRAW_CHUNK, "CHUNKS": block}
    summaries = (logits, draws.temperatures, peaks, masses, sizes)

    cutoffs = find_cutoffs(logits, draws) if truncate else None
    launch(_summarize, (rows, chunks), *summaries, cutoffs, **shape, num_warps=1)
    drawn = Drawn(sizes.new_empty(rows), peaks.new_empty(rows), sizes.new_empty(rows))
    launch(
        _draw, (rows,), *summaries, cutoffs, draws.keys, draws.targets, *drawn,
        **shape, num_warps=4,
    )  # fmt: skip
    return drawn


@jit
def _kept_logits(
    logits: tl.tensor,
    cutoffs: tl.tensor,
    row: tl.tensor,
    cols: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    x = tl.load(logits + row * WIDTH + cols, cols < WIDTH, 0.0)
    dropped = cols >= VOCABULARY
    if cutoffs is not None:
        dropped |= x < tl.load(cutoffs + row)  # NaN stays, so that it is noticed.
    return tl.where(dropped, -float("inf"), x), ~dropped


@jit
def inverse_temperature(temperature: tl.tensor) -> tl.tensor:
    return 1 / tl.where(temperature == 0, 1.0, temperature)


@jit
def _summarize(
    logits: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    sizes: tl.tensor,
    cutoffs: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    await_inputs(OVERLAP)
    cols = chunk * CHUNK + tl.arange(0, CHUNK)
    x, kept = _kept_logits(logits, cutoffs, row, cols, VOCABULARY, WIDTH)
    peak = tl.maximum(tl.max(x), -3e38)
    tl.store(peaks + row * CHUNKS + chunk, peak)
    mass = tl.sum(tl.exp((x - peak) * inverse_temperature(tl.load(temperatures + row))))
    tl.store(masses + row * CHUNKS + chunk, mass)
    tl.store(sizes + row * CHUNKS + chunk, tl.sum(kept.to(tl.int32)))


@jit
def _gumbel(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """From output `index` of the SplitMix64 stream that starts at `key`."""
    x = key.to(tl.uint64, bitcast=True) + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    uniform = ((x >> 41).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@jit
def _winner(scores: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The first index with the highest score, and a valid index even if scores are NaN."""
    return tl.min(tl.where(scores < tl.max(scores), 2**30, index))


@jit
def _draw(
    logits: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    sizes: tl.tensor,
    cutoffs: tl.tensor,
    keys: tl.tensor,
    targets: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    support_sizes: tl.tensor,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    await_inputs(OVERLAP)
    temperature, key = tl.load(temperatures + row), tl.load(keys + row)
    greedy, inv_temp = temperature == 0, inverse_temperature(temperature)
    at, used = row * CHUNKS + chunks, chunks * CHUNK < VOCABULARY
    chunk_peaks = tl.load(peaks + at, used, -float("inf"))
    peak = tl.max(chunk_peaks)
    weights = tl.load(masses + at, used, 0.0) * tl.exp((chunk_peaks - peak) * inv_temp)

    race = tl.log(weights) + _gumbel(key, VOCABULARY + chunks)
    cols = _winner(tl.where(greedy, chunk_peaks, race), chunks) * CHUNK + tl.arange(0, CHUNK)
    x, _ = _kept_logits(logits, cutoffs, row, cols, VOCABULARY, WIDTH)
    token = _winner(tl.where(greedy, x, (x - peak) * inv_temp + _gumbel(key, cols)), cols)
    target = tl.load(targets + row)
    token = tl.where(target >= 0, target, tl.minimum(token, VOCABULARY - 1))

    logit = tl.load(logits + row * WIDTH + token)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (logit - peak) * inv_temp - tl.log(tl.sum(weights)))
    tl.store(support_sizes + row, tl.sum(tl.load(sizes + at, used, 0)))
