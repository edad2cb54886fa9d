"""Searches the tiles of GEMMs on this GPU. A tile that changes any bit is rejected."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import NamedTuple

import torch
from torch import Tensor
from triton.errors import TritonError

from sampler_kernels.experts import grouped_gemm
from sampler_kernels.launch import compile_only, is_hopper_or_later, overlapped
from sampler_kernels.linear import linear
from sampler_kernels.operands import ExpertExtras
from sampler_kernels.router import route
from sampler_kernels.tiles import (
    Gemm,
    Tile,
    candidates,
    choose_tile,
    current_gpu,
    estimated_seconds,
)
from sampler_kernels.variants import Gating

BASELINE = Tile(32, 64, 64, warps=4, stages=2, swap=True)
"""Every other tile must give this one's bits."""
COLD_BYTES = 128 << 20
"""Timed launches rotate through this many bytes of weights, so that none is found in L2."""


class Problem(NamedTuple):
    gemm: Gemm
    tokens: int
    dtype: torch.dtype
    out_dtype: torch.dtype | None = None


class Timing(NamedTuple):
    microseconds: float
    tile: Tile


def tune(problems: Sequence[Problem], breadth: int) -> Iterator[tuple[Problem, list[Timing]]]:
    """Each problem's tiles, fastest first: the cost model's best, then variants of the winners."""
    gpu = current_gpu()
    timings: dict[Problem, list[Timing]] = {}
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), get_context("spawn")) as compilers:

        def compile_all(wanted: dict[Problem, list[Tile]]) -> None:
            # Launches for different token counts share one kernel.
            distinct = {
                (problem.gemm, tile): (problem, tile)
                for problem, tiles in wanted.items()
                for tile in (BASELINE, *tiles)
            }
            list(compilers.map(_compile, distinct.values()))

        first = {
            problem: sorted(
                candidates(problem.gemm, problem.tokens, gpu),
                key=partial(estimated_seconds, problem.gemm, problem.tokens, gpu=gpu),
            )[:breadth]
            for problem in problems
        }
        for problem, tiles in first.items():
            tma = is_hopper_or_later() and problem.gemm.depth % 16 == 0
            current = choose_tile(problem.gemm, problem.tokens, problem.dtype)
            tiles[:] = dict.fromkeys([current, *(replace(tile, tma=tma) for tile in tiles)])
        compile_all(first)
        for problem, tiles in first.items():
            timings[problem] = _time_exact_tiles(problem, tiles)
        second = {problem: _variants(problem.gemm, timings[problem][:3]) for problem in problems}
        compile_all(second)
    for problem, tiles in second.items():
        yield problem, _fastest_first(timings[problem] + _time_exact_tiles(problem, tiles))


def graph_microseconds(launches: Sequence[Callable[[], object]]) -> float:
    """The mean time of these launches when one CUDA graph holds them all; the best of 3 runs."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    best = min(events[run].elapsed_time(events[run + 1]) for run in range(3))
    del graph
    if torch.cuda.memory_reserved() > torch.cuda.memory_allocated() + (4 << 30):
        torch.cuda.empty_cache()  # Dead graphs keep their memory until asked.
    return float(1000 * best / len(launches))


def _variants(gemm: Gemm, winners: list[Timing]) -> list[Tile]:
    variants = []
    for _, tile in winners:
        if tile.tma:
            variants.append(replace(tile, tma=False))
        if tile.warps == 4 and tile.rows * tile.cols >= 64 * 128:
            variants.append(replace(tile, warps=8))
        if tile.rows * tile.cols <= 16 * 32:
            variants.append(replace(tile, warps=2))
        if gemm.experts > 1 and tile.rows >= 32:
            variants.append(replace(tile, halve=True))
        if gemm.experts > 1 and gemm.gated and tile.rows <= 32:  # Longer reads of fewer rows.
            variants += [replace(tile, cols=32, depth=256, stages=stages) for stages in (3, 4)]
    return variants


def _launcher(problem: Problem, device: str) -> Callable[[int, Tile], Tensor]:
    """Random operands, as a function of (which copy of the weights, tile)."""
    (cols, depth, gated, experts, top_k, expert_format), tokens, dtype, out_dtype = problem

    def normal(*shape: int) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype).normal_(0, 0.2)

    read = min(experts, tokens * top_k) * cols * depth * problem.gemm.bytes_per_output
    copies = min(math.ceil(COLD_BYTES / read), 32)
    weights = normal(copies, experts, cols * (1 + gated), depth).unbind()
    x = normal(tokens, depth)
    if experts == 1:
        return lambda copy, tile: linear(
            x, weights[copy % copies][0], gated=gated, dtype=out_dtype, tile=tile
        )
    routes = torch.rand(tokens, experts, device=device).topk(top_k).indices.short()
    slots = torch.zeros(tokens, dtype=torch.int32, device=device)
    routing = route(x, normal(experts, depth).float(), routes, slots, Gating())
    rows = x if gated else normal(tokens, top_k, depth)
    weights, scales = zip(*map(expert_format.pack, weights), strict=True)
    extras = ExpertExtras(gate_up_scales=scales[0], down_scales=scales[0])
    return lambda copy, tile: grouped_gemm(
        rows, routing, weights[copy % copies], extras, gated=gated, tile=tile
    )


def _compile(job: tuple[Problem, Tile]) -> None:
    """Fill Triton's cache on disk, which is how the result reaches the parent process."""
    problem, tile = job
    with suppress(TritonError), compile_only(), overlapped():
        _launcher(problem, "meta")(0, tile)


def _time_exact_tiles(problem: Problem, tiles: list[Tile]) -> list[Timing]:
    timings = []
    with overlapped():
        run = _launcher(problem, "cuda")
        expected = run(0, BASELINE)
        rough = graph_microseconds([partial(run, 0, BASELINE)])
        repeats = min(max(int(800 / rough), 2), 32)
        for tile in tiles:
            with suppress(TritonError):  # It needs more shared memory than the GPU has.
                if torch.equal(run(0, tile), expected):
                    launches = [partial(run, copy, tile) for copy in range(repeats)]
                    timings.append(Timing(graph_microseconds(launches), tile))
    return _fastest_first(timings)


def _fastest_first(timings: list[Timing]) -> list[Timing]:
    return sorted(timings, key=lambda timing: timing.microseconds)
