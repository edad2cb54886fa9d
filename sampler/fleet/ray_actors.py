"""Starts replicas on a Ray cluster. Ray only places them: calls and weights travel over gRPC."""

import logging
from typing import Any

import ray

from sampler.errors import StartupError
from sampler.fleet.processes import LocalProcess, ReplicaConfig
from sampler.options import EngineOptions
from sampler_protos.channels import Endpoint
from sampler_protos.clock import Stopwatch


def connect(address: str, replicas: int, engine: EngineOptions) -> int:
    """Joins a running cluster, and returns how many GPUs a replica takes."""
    if address in ("", "local"):  # Ray would start a cluster, with its own defaults.
        raise StartupError("--ray-address must be HOST:PORT of a running cluster, or auto")
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise StartupError(f"cannot join the Ray cluster at {address}: {error}") from None
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    has_gpus = any("GPU" in node for node in nodes)
    on_gpus = engine.device == "cuda" or (engine.device == "auto" and has_gpus)
    resource, each = ("GPU", engine.expert_parallel) if on_gpus else ("CPU", 1)
    # Ray would wait for more machines without a word.
    if (room := sum(int(node.get(resource, 0)) // each for node in nodes)) < replicas:
        raise StartupError(
            f"the Ray cluster has room for {room} replicas of {each} {resource}, not {replicas}"
        )
    return each if on_gpus else 0


class _ReplicaActor:
    """The actor. Its child ends when it does, and Ray ends it when the front end is gone."""

    def start(self, config: ReplicaConfig) -> Endpoint:
        self._process = LocalProcess(config, ray.util.get_node_ip_address())
        return self._process.wait_until_ready()


class RayProcess:
    def __init__(self, config: ReplicaConfig, gpus: int, timeout: float) -> None:
        self._config, self._gpus, self._timeout = config, gpus, timeout
        actor = ray.remote(num_cpus=1, num_gpus=gpus, scheduling_strategy="SPREAD")(_ReplicaActor)
        self._actor: Any = actor.remote()

    def wait_until_ready(self) -> Endpoint:
        try:
            placed, waiting = self._actor.__ray_ready__.remote(), Stopwatch()
            while not ray.wait([placed], timeout=0.25)[0]:
                if waiting.elapsed() > self._timeout:
                    free = ray.available_resources()
                    raise StartupError(
                        f"replica {self._config.index}: Ray started no actor with 1 CPU and "
                        f"{self._gpus} GPUs within --replica-timeout {self._timeout:g}. "
                        f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs are free. "
                        "Either other jobs, such as the trainer, hold the rest, or the node is "
                        "too busy for Ray's workers; then start Ray with RAY_worker_niceness=0"
                    )
            endpoint: Endpoint = ray.get(self._actor.start.remote(self._config))
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), StartupError):
                raise cause from None
            raise StartupError(f"replica {self._config.index}: {error}") from None
        return endpoint

    def kill(self) -> None:
        ray.kill(self._actor)
