"""What the server says about itself: health, settings and metrics."""

from collections.abc import Iterator
from importlib.metadata import version

import prometheus_client
from fastapi import APIRouter, Response
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from sampler.errors import UnavailableError
from sampler.gateway.core import Served
from sampler.gateway.responses import Json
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
async def health(core: Served) -> Json:
    if (state := (await core.client.status()).state) not in LIVE_STATES:
        raise UnavailableError(f"the server's state is {state}")
    return {"state": state}


@router.get("/health_generate")
async def ready(core: Served) -> Json:
    if (state := (await core.client.status()).state) not in ("serving", "updating"):
        raise UnavailableError(f"the server's state is {state}")
    return {"state": state}


@router.get("/version")
async def package_version() -> Json:
    return {"version": version("moe-sampler")}


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(core: Served) -> Json:
    """The settings that SGLang's and vLLM's clients check, under the names that they use."""
    info = core.info
    model_config = {
        "model": core.model,
        "dtype": f"torch.{info.weights.dtype}",
        "max_model_len": info.max_model_len,
        "logprobs_mode": "processed_logprobs",
    }
    room = {"max_loras": info.max_adapters, "max_lora_rank": info.max_adapter_rank}
    return {
        "model_path": core.model,
        "dtype": info.weights.dtype,
        "context_length": info.max_model_len,
        # It takes one rank of an update's group, whatever its own ranks and replicas.
        **dict.fromkeys(["tp_size", "pp_size", "dp_size", "ep_size"], 1),
        "enable_return_routed_experts": info.moe_layers > 0,
        "enable_memory_saver": False,
        "vllm_config": {
            "model_config": model_config,
            "lora_config": room if info.max_adapters else None,
            "parallel_config": {"data_parallel_size": 1},
        },
    }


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
