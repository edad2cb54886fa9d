"""Where each replica runs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from sampler.errors import StartupError
from sampler.executor.launch import listed_gpus, torchrun_rank
from sampler.fleet.processes import LocalProcess, Process, ReplicaConfig
from sampler.options import EngineOptions

Launch = Callable[[int], Process]
"""Starts the replica with this index, without waiting for it."""


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    replicas: int = 1
    replica_timeout: float = 60.0
    """Seconds without an answer, or with work but no step, after which a replica counts as hung."""
    ray_address: str | None = None


def launcher(options: FleetOptions, engine: EngineOptions, tls: bool) -> Launch:
    if options.replica_timeout < 1:
        raise StartupError(f"--replica-timeout must be 1 or more, not {options.replica_timeout:g}")
    if torchrun_rank(engine.expert_parallel):
        raise StartupError("replicas start their own ranks, so run --replicas without torchrun")
    if options.ray_address is None:
        configs = local_configs(options.replicas, engine, tls)
        return lambda index: LocalProcess(configs[index])
    if ":" in engine.device:
        raise StartupError("Ray assigns the GPUs, so --device must be auto, cpu or cuda")
    try:
        from sampler.fleet.ray_actors import RayProcess, connect
    except ModuleNotFoundError as error:
        raise StartupError(f"--ray-address needs the extra moe-sampler[ray]: {error}") from None
    gpus = connect(options.ray_address, options.replicas, engine)
    return lambda index: RayProcess(
        ReplicaConfig(index=index, engine=engine, tls=tls), gpus, options.replica_timeout
    )


def local_configs(count: int, engine: EngineOptions, tls: bool) -> list[ReplicaConfig]:
    ranks, configs = engine.expert_parallel, []
    expected = f"{count * ranks} GPUs, {ranks} for each of the {count} replicas, as in cuda:0,1"
    cards = listed_gpus(engine.device, count * ranks, expected)
    shared = len(set(cards)) < len(cards)
    if shared and not engine.kv_tokens:
        raise StartupError("replicas that share a GPU need --kv-tokens, or one takes it all")
    threads = max((os.cpu_count() or 1) // (count * ranks), 1)
    for index in range(count):
        first = index * ranks
        device = "cuda:" + ",".join(cards[first : first + ranks]) if cards else engine.device
        own = replace(engine, device=device, first_gpu=first)
        configs.append(
            ReplicaConfig(index=index, engine=own, tls=tls, threads=threads, shares_gpu=shared)
        )
    return configs
