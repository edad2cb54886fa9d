"""The server's status, for Prometheus and for the log."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator

import grpc
import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sampler.api import EngineClient
from sampler.errors import StartupError
from sampler.serving.health import STATES
from sampler_protos.types import Status
from sampler_protos.v1 import sampler_pb2 as pb

_log = logging.getLogger(__name__)

_RANK_TIMING_SECONDS = 60
_GAUGES = {
    "weight_version": "Version of the weights being served",
    "last_sync_seconds": "Duration of the latest weight update",
    "running": "Sequences being computed",
    "waiting": "Sequences waiting for their turn",
    "queued_tokens": "Prompt plus max_new_tokens, summed over unfinished rollouts",
    "unread_bytes": "Finished results that clients have yet to read",
    "kv_tokens": "Size of the KV pool",
    "kv_tokens_used": "Part of the KV pool in use",
}
_COUNTERS = {
    "steps": "Engine steps",
    "generated_tokens": "Tokens drawn",
    "computed_tokens": "Tokens that went through the model",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "recomputed_tokens": "Tokens computed again after a preemption",
    "preemptions": "Sequences that had to give up their KV pages",
    "drafted_tokens": "Guesses that got a row in a step",
    "accepted_tokens": "Tokens that were drawn from such a row, and so saved a step",
}
_PER_REPLICA: dict[str, tuple[type[GaugeMetricFamily | CounterMetricFamily], str]] = {
    "speed": (GaugeMetricFamily, "Steps per second, over the fleet's average for equal steps"),
    "rollouts": (GaugeMetricFamily, "Unfinished rollouts that it has been given"),
    "generated_tokens": (CounterMetricFamily, "Tokens drawn"),
    "moved_rollouts": (CounterMetricFamily, "Unfinished rollouts moved from it to another"),
    "restarts": (CounterMetricFamily, "Times that it died or hung"),
}


class Metrics(Collector):
    """Reads the status when scraped, so that nothing is counted on the step loop's thread."""

    def __init__(self, status: Callable[[], pb.StatusResponse | Status]) -> None:
        self._status = status
        self._rank_speeds: dict[int, list[float]] = {}
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(self)
        prometheus_client.ProcessCollector(registry=self.registry)
        self._calls = prometheus_client.Counter(
            "moe_sampler_calls", "Finished calls", ["method", "code"], registry=self.registry
        )

    def count_call(self, method: str, code: grpc.StatusCode) -> None:
        self._calls.labels(method, code.name).inc()

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"moe_sampler_{name}", meaning, getattr(status, name))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"moe_sampler_{name}", meaning, getattr(status, name))
        states = GaugeMetricFamily("moe_sampler_state", "1 for the present state", labels=["state"])
        for state in STATES:
            states.add_metric([state], state == status.state)
        yield states
        meaning = "Version of each LoRA adapter being served"
        adapters = GaugeMetricFamily("moe_sampler_adapter_version", meaning, labels=["adapter"])
        for name, version in status.adapters.items():
            adapters.add_metric([name], version)
        yield adapters
        for name, (kind, meaning) in _PER_REPLICA.items() if status.replicas else ():
            family = kind(f"moe_sampler_replica_{name}", meaning, labels=["replica"])
            for index, replica in enumerate(status.replicas):
                family.add_metric([str(index)], getattr(replica, name))
            yield family
        if timed := self._rank_speeds:
            meaning = "Speed on one load of experts, over the average of its replica's ranks"
            ranks = GaugeMetricFamily("moe_sampler_rank_speed", meaning, labels=["replica", "rank"])
            for index, speeds in timed.items():
                for rank, speed in enumerate(speeds):
                    ranks.add_metric([str(index), str(rank)], speed)
            yield ranks

    async def time_ranks(self, engine: EngineClient) -> None:
        """Ranks wait for one another in every layer, so their steps cannot tell them apart."""
        while True:
            try:
                self._rank_speeds = await asyncio.to_thread(engine.rank_speeds)
            except Exception as error:
                self._rank_speeds = {}
                _log.warning("Could not time the ranks: %r", error)
            await asyncio.sleep(_RANK_TIMING_SECONDS)

    def listen(self, host: str, port: int) -> None:
        try:
            server, _ = prometheus_client.start_http_server(port, host, self.registry)
        except (OSError, OverflowError) as error:
            raise StartupError(f"cannot serve metrics at {host}:{port}: {error}") from None
        _log.info("Metrics at http://%s:%d/metrics", host, server.server_port)


async def log_status(status: Callable[[], pb.StatusResponse], interval: float) -> None:
    before, then = status(), time.monotonic()
    while True:
        await asyncio.sleep(interval)
        after, now = status(), time.monotonic()
        if after.steps == before.steps and not after.running and not after.waiting:
            before, then = after, now
            continue
        generated = after.generated_tokens - before.generated_tokens
        accepted = after.accepted_tokens - before.accepted_tokens
        _log.info(
            "%s, version %d: %.0f tokens/s generated, %.0f computed; %d running, %d waiting; "
            "KV %.0f%% used; %d preemptions; %.2f tokens a step for each",
            after.state,
            after.weight_version,
            generated / (now - then),
            (after.computed_tokens - before.computed_tokens) / (now - then),
            after.running,
            after.waiting,
            100 * after.kv_tokens_used / max(after.kv_tokens, 1),
            after.preemptions - before.preemptions,
            1 + accepted / max(generated - accepted, 1),
        )
        before, then = after, now
