"""From options to an executor with a warmed-up runner on every rank."""

import logging
import os
import zlib
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from sampler.distributed import RankGroup
from sampler.errors import StartupError
from sampler.executor.executor import Executor
from sampler.executor.launch import (
    RankInfo,
    choose_interface,
    listed_gpus,
    start_children,
    torchrun_rank,
)
from sampler.executor.watchdog import Watchdog
from sampler.model.checkpoint import Checkpoint
from sampler.model.shard import Ints, Shard, experts_held
from sampler.model.weights import Weights
from sampler.options import EngineOptions
from sampler.placement.baselines import even_shares
from sampler.placement.files import read_plan
from sampler.placement.records import PlacementError
from sampler.worker.memory import choose_kv_tokens
from sampler.worker.startup import choose_device, explained, load_runner
from sampler_specs.spec import ModelSpec

_WARM_UP_SECONDS = 900
"""A rank may wait for another that compiles every kernel."""
_NETWORK = (
    ". Run with NCCL_DEBUG=INFO to see why, and check NCCL_SOCKET_IFNAME, NCCL_P2P_DISABLE, "
    "NCCL_IB_DISABLE and GLOO_SOCKET_IFNAME"
)

log = logging.getLogger(__name__)


def start_executor(options: EngineOptions, checkpoint: Checkpoint, follower: str) -> Executor:
    """Rank 0's executor. Unless torchrun has started the other ranks, each runs `follower`."""
    size, spec = options.expert_parallel, checkpoint.spec
    _check_options(options, spec)
    if options.max_experts or options.rebalance_seconds:
        most = options.max_experts or usual_room(spec.num_experts, size)
        options = replace(options, max_experts=min(most, spec.num_experts))
    placement = _first_placement(options, spec)
    if rank := torchrun_rank(size):
        log.info("Waiting for the ranks that torchrun has started")
    else:
        for index in range(size):  # Refused here, before any process is started.
            choose_device(_device_name(options, index, index), select=False)
        rank = start_children(size, follower)

    watchdog = Watchdog(rank)
    try:
        group = join_ranks(rank, watchdog)
        # Alike on all ranks, since the number of threads changes the order of a CPU's sums.
        sharing = 1 if "OMP_NUM_THREADS" in os.environ else rank.local_size
        threads = max(torch.get_num_threads() // sharing, 1)
        group.broadcast_object([options, placement, threads])
        executor = start_rank(rank, watchdog, group, options, placement, threads, checkpoint)
    except StartupError:
        watchdog.leave()
        rank.reap_children()
        raise
    except Exception as error:
        log.exception("Rank 0 could not start")
        raise watchdog.explain(error)  # noqa: B904
    if size > 1:
        log.info("Experts per rank, over all layers: %s", experts_held(placement, size).sum(axis=0))
    return executor


def join_ranks(rank: RankInfo, watchdog: Watchdog) -> RankGroup:
    choose_interface(rank)
    group = RankGroup(rank.rank, rank.size, rank.rendezvous)
    group.on_progress = watchdog.note_progress
    watchdog.start_heartbeats()
    return group


@explained()
def start_rank(
    rank: RankInfo,
    watchdog: Watchdog,
    group: RankGroup,
    options: EngineOptions,
    placement: Ints,
    threads: int,
    checkpoint: Checkpoint | None = None,
) -> Executor:
    """A StartupError is raised on all ranks alike."""
    torch.set_num_threads(threads)
    device = group.agree(lambda: choose_device(_device_name(options, rank.rank, rank.local_rank)))
    first, *others = group.gather(describe_platform(device))
    for index, other in enumerate(others, 1):
        if other != first:  # Each computes all but the experts for itself, to the same bits.
            raise StartupError(f"ranks must be alike, but 0 has {first} and {index} has {other}")
    with watchdog.deadline("the ranks' first collective", 4 * options.rank_timeout, _NETWORK):
        group.use(device)
    own_rows = options.attention_parallel == "data"
    shard = Shard(group, placement, options.max_experts, own_rows) if group.size > 1 else None
    runner = group.agree(
        lambda: load_runner(options, checkpoint or Checkpoint(options.model), group, shard)
    )
    # Ranks with the same rows compare every step's results instead.
    if own_rows and len(set(group.gather(_fingerprint(runner.weights)))) > 1:
        raise StartupError("the ranks have loaded different weights; all need the same checkpoint")
    with watchdog.deadline("warming up", _WARM_UP_SECONDS + options.rank_timeout, _NETWORK):
        runner.warm_up()
        runner.allocate(min(group.gather(group.agree(lambda: choose_kv_tokens(options, runner)))))
    return Executor(rank, watchdog, runner)


def describe_platform(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = f"Triton {version('triton')}, {torch.cuda.get_device_name(device)}"
    else:
        hardware = f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    return f"torch {torch.__version__}, {hardware}"


def usual_room(experts: int, ranks: int) -> int:
    """A quarter more than an equal share."""
    return min(-(-5 * experts // (4 * ranks)), experts)


def _fingerprint(weights: Weights) -> int:
    """Of a sample from each tensor that all ranks hold."""
    experts = {id(stack) for layer in weights.expert_stacks() for stack in layer}
    common = [tensor.flatten() for tensor in weights.tensors() if id(tensor) not in experts]
    sample = torch.cat([values[:: len(values) // 4096 + 1].float() for values in common])
    return zlib.crc32(sample.cpu().numpy().tobytes())


def _check_options(options: EngineOptions, spec: ModelSpec) -> None:
    size = options.expert_parallel
    if not spec.moe_layers and (size > 1 or options.placement):
        raise StartupError("this model has no experts to place, or to spread over ranks")
    if not 1 <= size <= max(spec.num_experts, 1):
        raise StartupError(
            f"--expert-parallel must be from 1 to the model's {spec.num_experts} experts, "
            f"not {size}"
        )
    if size == 1 and (options.max_experts or options.rebalance_seconds):
        raise StartupError("--max-experts and --rebalance-seconds need --expert-parallel 2 or more")
    if (mode := options.attention_parallel) not in ("replicated", "data"):
        raise StartupError(f"--attention-parallel must be replicated or data, not {mode}")
    if size == 1 and mode == "data":
        raise StartupError("--attention-parallel data needs --expert-parallel 2 or more")
    if options.rank_timeout < 1:
        raise StartupError(f"--rank-timeout must be 1 or more, not {options.rank_timeout:g}")


def _first_placement(options: EngineOptions, spec: ModelSpec) -> Ints:
    layers, experts, size = len(spec.moe_layers), spec.num_experts, options.expert_parallel
    shares = even_shares(experts, np.full(size, experts))
    placement, source = np.tile(np.repeat(np.arange(size), shares), (layers, 1)), "an equal share"
    if options.placement:
        try:
            plan = read_plan(Path(options.placement))
            plan.check(layers=layers, experts=experts, devices=size, model=spec.moe_signature)
        except PlacementError as error:
            raise StartupError(str(error)) from error
        placement, source = plan.device_of_expert, plan.source
    if options.max_experts and (most := experts_held(placement, size).max()) > options.max_experts:
        raise StartupError(
            f"{source} puts {most} of a layer's experts on one rank, "
            f"but --max-experts is {options.max_experts}"
        )
    return placement


def _device_name(options: EngineOptions, rank: int, local_rank: int) -> str:
    size = options.expert_parallel
    expected = f"one GPU for each of the {size} ranks, as in cuda:0,1" if size > 1 else "one GPU"
    if cards := listed_gpus(options.device, size, expected):
        return f"cuda:{cards[rank]}"
    on_gpus = options.device in ("auto", "cuda") and torch.cuda.is_available()
    return f"cuda:{options.first_gpu + local_rank}" if on_gpus else options.device
