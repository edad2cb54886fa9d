"""From options to a warmed-up runner on every rank."""

import logging
import os
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import TypeVar

import numpy as np
import torch

from sampler.errors import StartupError
from sampler.model.checkpoint import Checkpoint
from sampler.options import EngineOptions
from sampler.parallel.group import Group
from sampler.parallel.launch import Seat, start_children, torchrun_seat
from sampler.parallel.shard import Ints, Shard, experts_held
from sampler.parallel.watch import Watch
from sampler.placement.baselines import even_shares
from sampler.placement.files import read_plan
from sampler.placement.records import PlacementError
from sampler.runtime.memory import pool_pages
from sampler.runtime.ranks.messages import encode
from sampler.runtime.ranks.runner import LeadRunner, RankRunner
from sampler.runtime.runner import Runner
from sampler.runtime.startup import choose_device, explained, load_model, start_runner
from sampler_specs.spec import ModelSpec

R = TypeVar("R", bound=RankRunner)

log = logging.getLogger(__name__)


def start_ranks(options: EngineOptions, checkpoint: Checkpoint) -> Runner:
    """The engine's runner: a plain one, or rank 0's."""
    size, spec = options.expert_parallel, checkpoint.spec
    _check_options(options, spec)
    if options.max_experts or options.rebalance_seconds:
        most = options.max_experts or usual_room(spec.num_experts, size)
        options = replace(options, max_experts=min(most, spec.num_experts))
    placement = _first_placement(options, spec)
    if size == 1:
        return start_runner(options, checkpoint)

    seat = torchrun_seat(size)
    if seat:
        log.info("Waiting for the ranks that torchrun has started")
    else:
        for rank in range(size):  # Refused here, before any process is started.
            choose_device(_device_name(options, rank, rank), select=False)
        seat = start_children(size, "sampler.runtime.ranks")
    watch = Watch(seat)
    try:
        group = Group(0, size, watch, seat.rendezvous)
        # Alike on all ranks, since the number of threads changes the order of a CPU's sums.
        sharing = 1 if "OMP_NUM_THREADS" in os.environ else seat.local_size
        threads = max(torch.get_num_threads() // sharing, 1)
        sent = asdict(replace(options, placement=None))
        group.announce(encode("start", options=sent, placement=placement, threads=threads))
        runner = start_rank(LeadRunner, group, seat, options, placement, threads, checkpoint)
    except StartupError:
        group.leave()
        watch.close()
        seat.end_children()
        raise
    except Exception as error:
        log.exception("Rank 0 could not start")
        raise watch.explain(error) from error
    runner.seat, runner.digests = seat, []
    log.info("Experts per rank, over all layers: %s", experts_held(placement, size).sum(axis=0))
    return runner


def start_rank(
    kind: type[R],
    group: Group,
    seat: Seat,
    options: EngineOptions,
    placement: Ints,
    threads: int,
    checkpoint: Checkpoint | None = None,
) -> R:
    """A StartupError is raised on all ranks alike."""
    torch.set_num_threads(threads)
    device_name = _device_name(options, seat.rank, seat.local_rank)
    device = group.agree(lambda: choose_device(device_name))
    _check_alike(group, device)
    group.use(device)

    @explained()
    def load() -> R:
        shard = Shard(group, placement, options.max_experts)
        loaded = load_model(options, checkpoint or Checkpoint(options.model), device, shard)
        return kind(*loaded, options.cuda_graphs)

    runner = group.agree(load)
    runner.warm_up()
    pages = min(group.gather(group.agree(lambda: pool_pages(options, runner))))
    runner.allocate(pages)
    return runner


def usual_room(experts: int, ranks: int) -> int:
    """A quarter more than an equal share."""
    return min(-(-5 * experts // (4 * ranks)), experts)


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
    if options.rank_timeout < 1:
        raise StartupError(f"--rank-timeout must be 1 or more, not {options.rank_timeout:g}")


def _first_placement(options: EngineOptions, spec: ModelSpec) -> Ints:
    layers, experts, size = len(spec.moe_layers), spec.num_experts, options.expert_parallel
    shares = even_shares(experts, np.full(size, experts))
    placement, source = np.tile(np.repeat(np.arange(size), shares), (layers, 1)), "an equal share"
    if options.placement:
        try:
            plan = read_plan(options.placement)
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
    kind, _, listed = options.device.partition(":")
    if kind == "cuda" and listed:
        if len(cards := listed.split(",")) != options.expert_parallel:
            raise StartupError(
                f"--device {options.device} must list one GPU for each of the "
                f"{options.expert_parallel} ranks, as in cuda:0,1"
            )
        return f"cuda:{cards[rank]}"
    on_gpus = options.device in ("auto", "cuda") and torch.cuda.is_available()
    return f"cuda:{local_rank}" if on_gpus else options.device


def _check_alike(group: Group, device: torch.device) -> None:
    """Every rank computes all but the experts for itself, and must get the same bits."""
    own = f"torch {torch.__version__}, "
    if device.type == "cuda":
        own += f"Triton {version('triton')}, {torch.cuda.get_device_name(device)}"
    else:
        own += f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    first, *others = group.gather(own)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise StartupError(f"ranks must be alike, but 0 has {first} and {rank} has {other}")
