"""Where each replica runs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from sampler.errors import StartupError
from sampler.executor.launch import torchrun_rank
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
    return lambda index: RayProcess(ReplicaConfig(index=index, engine=engine, tls=tls), gpus)


def local_configs(count: int, engine: EngineOptions, tls: bool) -> list[ReplicaConfig]:
    ranks, devices = engine.expert_parallel, [engine.device] * count
    kind, _, listed = engine.device.partition(":")
    if kind == "cuda" and listed:
        if len(cards := listed.split(",")) != count * ranks:
            raise StartupError(
                f"--device {engine.device} must list {count * ranks} GPUs, "
                f"{ranks} for each of the {count} replicas, as in cuda:0,1"
            )
        if len(set(cards)) < len(cards) and not engine.kv_tokens:
            raise StartupError("replicas that share a GPU need --kv-tokens, or one takes it all")
        devices = ["cuda:" + ",".join(cards[i * ranks : (i + 1) * ranks]) for i in range(count)]
    threads = max((os.cpu_count() or 1) // (count * ranks), 1)
    return [
        ReplicaConfig(
            index=index,
            engine=replace(engine, device=device),
            tls=tls,
            first_gpu=index * ranks,
            threads=threads,
        )
        for index, device in enumerate(devices)
    ]
