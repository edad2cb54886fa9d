"""Health and metrics."""

from collections.abc import Iterator

import prometheus_client
from fastapi import APIRouter, Response
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from sampler.errors import UnavailableError
from sampler.gateway.core import Served
from sampler.gateway.responses import json_response
from sampler.serving.health import LIVE_STATES
from sampler.serving.metrics import Metrics
from trainer_bridge import Status

router = APIRouter()
_REQUESTS = prometheus_client.Counter(
    "moe_sampler_http_requests", "Finished HTTP requests", ["route", "status"], registry=None
)


def count_request(route: str, status: int) -> None:
    _REQUESTS.labels(route, status).inc()


@router.get("/health")
async def health(core: Served) -> Response:
    if (state := (await core.client.status()).state) not in LIVE_STATES:
        raise UnavailableError(f"the server's state is {state}")
    return json_response({"state": state})


@router.get("/metrics")
async def metrics(core: Served) -> Response:
    text = prometheus_client.generate_latest(_Snapshot(await core.client.status()))
    return Response(text, media_type="text/plain; version=0.0.4")


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield from Metrics(lambda: status).collect()
        yield from _REQUESTS.collect()
        # Clients such as TRL size their load by vLLM's names.
        model, used = {"model_name": status.model}, status.kv_tokens_used / max(status.kv_tokens, 1)
        yield _vllm("gauge", "num_requests_running", model, status.running)
        yield _vllm("gauge", "num_requests_waiting", model, status.waiting)
        yield _vllm("gauge", "kv_cache_usage_perc", model, used)
        yield _vllm(
            "gauge", "cache_config_info", {"kv_cache_size_tokens": str(status.kv_tokens)}, 1
        )
        yield _vllm("counter", "num_preemptions", model, status.preemptions)


def _vllm(kind: str, name: str, labels: dict[str, str], value: float) -> Metric:
    family = Metric(f"vllm:{name}", "As in vLLM", kind)
    family.add_sample(family.name + ("_total" if kind == "counter" else ""), labels, value)
    return family
