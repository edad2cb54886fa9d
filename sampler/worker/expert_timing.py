"""Times the served MoE kernel on each rank's device, at whole numbers of tiles."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sampler.distributed import RankGroup
from sampler.model.decoder import Decoder
from sampler.model.weights import Mlp
from sampler_kernels.operands import Routing
from sampler_kernels.tiles import Gemm, choose_tile, row_bucket

_TORCH_TILE = 16
_TURNS = 4
"""Calls in one timing, each from another first expert, so that few weights come from a cache."""


def kernel_tile(decoder: Decoder, tokens: int) -> int:
    """The rows of a tile in a step of so many tokens."""
    spec = decoder.spec
    if decoder.kernels.moe_name != "triton":
        return _TORCH_TILE
    stored_as = decoder.weights.expert_format
    gemm = Gemm(spec.expert_size, spec.hidden_size, True, spec.num_experts, spec.top_k, stored_as)
    return choose_tile(gemm, row_bucket(tokens), decoder.weights.norm.dtype).rows


def mean_count(decoder: Decoder, tokens: int) -> int:
    """The tokens that each timed expert gets: as many as in an even step."""
    spec = decoder.spec
    return max(tokens * spec.top_k // spec.num_experts, 1)


def time_experts(
    decoder: Decoder, group: RankGroup, tokens: int, busy: list[int], seconds: float
) -> list[Any]:
    """For each rank: its device's name, its microseconds with each number of `busy` experts,
    and those for receiving one expert. Call it on all ranks, with no step in flight.
    """
    cuda = group.device.type == "cuda"
    times = group.agree(lambda: _measure(decoder, tokens, busy, seconds))
    if cuda:
        torch.cuda.empty_cache()
    name = torch.cuda.get_device_name(group.device) if cuda else "cpu"
    return group.gather([name, times, _time_move(decoder, group) if group.size > 1 else 0.0])


def _measure(decoder: Decoder, tokens: int, busy: list[int], seconds: float) -> list[float]:
    spec, kernels = decoder.spec, decoder.kernels
    layers = [layer for layer in decoder.weights.layers if layer.router is not None]
    layer = max(layers, key=lambda layer: len(layer.mlp.down))
    mlp = layer.mlp
    if len(mlp.down) < max(busy):  # A plan may give this rank more experts than it has now.
        stacks = {name: stack for name, stack in vars(mlp).items() if stack is not None}
        mlp = Mlp(**{name: torch.stack([stack[0]] * max(busy)) for name, stack in stacks.items()})
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, spec.hidden_size, generator=generator).to(layer.mlp_norm)

    def routing(count: int, turn: int) -> Routing:
        """Pairs that are left over go to the last expert, which counts as another rank's."""
        slots = np.full(spec.num_experts, -1, np.int32)
        slots[:count] = (np.arange(count) + turn * count) % len(mlp.down)
        pairs = np.full(spec.top_k * tokens, spec.num_experts - 1, np.int16)
        chosen = np.arange(count).repeat(mean_count(decoder, tokens))
        pairs[: len(chosen)] = chosen
        routes = torch.from_numpy(pairs.reshape(-1, tokens).T.copy()).to(x.device)
        return kernels.route(
            x, layer.router, routes, x.new_zeros(tokens, dtype=torch.int32),
            spec.gating, layer.router_bias, local_ids=torch.from_numpy(slots).to(x.device),
        )  # fmt: skip

    timers = [
        _timer(decoder, x, [routing(count, turn) for turn in range(_TURNS)], mlp) for count in busy
    ]
    # In rounds, and by the mean: a device that is slow now and then is slow.
    rounds: list[list[float]] = []
    end = time.monotonic() + seconds
    while not rounds or time.monotonic() < end:
        rounds.append([timer() for timer in timers])
    times: list[float] = (np.mean(rounds, axis=0) / _TURNS).tolist()
    return times


def _timer(decoder: Decoder, x: Tensor, routings: list[Routing], mlp: Mlp) -> Callable[[], float]:
    """A function that runs the routings as a step would, and returns the microseconds."""
    kernels = decoder.kernels

    def run() -> None:
        with kernels.overlapped():
            for routing in routings:
                decoder.run_experts(x, routing, mlp)

    def on_host() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6

    if not x.is_cuda:
        return on_host
    run()
    graph = torch.cuda.CUDAGraph() if kernels.capturable else None
    if graph:  # Launching from Python takes longer than a small load does.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()

    def on_gpu() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):  # The first run keeps the GPU busy while the second is launched.
            graph.replay() if graph else run()
            event.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return on_gpu


def _time_move(decoder: Decoder, group: RankGroup) -> float:
    spec = decoder.spec
    size = 3 * spec.expert_size * spec.hidden_size
    expert, times = group.agree(lambda: decoder.weights.norm.new_zeros(size)), []
    for source in (0, group.size - 1) * 2:
        start = time.perf_counter()
        group.broadcast(expert, source)
        group.synchronize()
        times.append(time.perf_counter() - start)
    return float(np.mean(times[2:])) * 1e6
