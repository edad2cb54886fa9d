"""Serve a model over gRPC, and optionally over HTTP."""

import argparse
import math
from asyncio import AbstractEventLoop
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import grpc

from sampler.api import EngineClient
from sampler.engine.follower import follow
from sampler.errors import StartupError
from sampler.executor.launch import torchrun_rank
from sampler.fleet.fleet import Fleet
from sampler.fleet.launch import FleetOptions, launcher
from sampler.fleet.placer import FleetPlacer
from sampler.frontend.limits import QueueLimits
from sampler.model.hub import hub_name
from sampler.options import EngineOptions
from sampler.process import without_collections
from sampler.serving.access import Access, read_tls, read_token
from sampler.serving.gateway import GatewayOptions
from sampler.serving.placement import PlacementService
from sampler.serving.server import ServerOptions, serve
from sampler_kernels.formats import EXPERT_FORMATS

Options = TypeVar(
    "Options", EngineOptions, FleetOptions, Access, GatewayOptions, QueueLimits, ServerOptions
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")

    flag = _group(parser, "engine", EngineOptions)
    flag("--device", "auto, cpu, cuda or cuda:N")
    flag("--dtype", "of the weights", choices=["auto", "bfloat16", "float16", "float32"])
    flag("--expert-dtype", "quantize the experts; auto keeps --dtype", choices=list(EXPERT_FORMATS))
    flag("--max-model-len", "prompt plus completion (default: the checkpoint's)", type=_count)
    flag("--kv-tokens", "size of the KV pool (default: what memory allows)", type=_count)
    flag("--memory-fraction", "share of the GPU that all processes may fill", type=float)
    flag("--random-weights", "read only the config", action="store_true")
    flag("--moe-backend", "kernels for the experts")
    flag("--attention-backend", "kernels for attention")
    flag("--max-running", "sequences in one step", type=_count)
    flag("--max-step-tokens", "tokens in one step (default: 8704; on a CPU 1024)", type=_count)
    flag("--draft-tokens", "the most drafts for a sequence in a step (default: auto)", type=_drafts)
    flag("--prefix-cache", "reuse the KV of earlier prompts", action=argparse.BooleanOptionalAction)
    flag("--cuda-graphs", "replay captured steps", action=argparse.BooleanOptionalAction)

    flag = _group(parser, "LoRA adapters", EngineOptions)
    flag("--max-adapters", "reserve room for so many beside the base (default: 0)", type=_whole)
    flag("--max-adapter-rank", "the highest rank that each may have", type=_count)
    flag("--adapter-experts", "also reserve room for adapters on experts", action="store_true")

    flag = _group(parser, "expert parallelism", EngineOptions)
    flag("--expert-parallel", "ranks that share the experts, each on its own GPU", type=_count)
    flag(
        "--attention-parallel",
        "data gives each rank its own rollouts and KV pool",
        choices=["replicated", "data"],
    )
    flag("--placement", "a plan from `place` (default: equal runs of experts)", type=Path)
    flag("--max-experts", "room on each rank, per layer, for live moves", type=_count)
    flag("--rebalance-seconds", "look for a better placement this often", type=_seconds)
    flag("--rank-timeout", "seconds after which a silent rank counts as hung", type=_seconds)

    flag = _group(parser, "fleet", FleetOptions)
    flag("--replicas", "copies of the model behind this one address", type=_count)
    flag("--replica-timeout", "seconds after which a silent replica is restarted", type=_seconds)
    flag("--ray-address", "run the replicas on this Ray cluster: HOST:PORT or auto")

    flag = _group(parser, "access", Access)
    flag("--host", "address to listen at")
    flag("--port", "0 picks a free one", type=int)
    flag("--token-file", "bearer token for every call (default: $MOE_SAMPLER_TOKEN)", type=Path)
    flag("--tls-cert", "PEM certificate chain", type=Path)
    flag("--tls-key", "its PEM private key", type=Path)
    flag("--allow-unauthenticated", "listen beyond loopback without a token", action="store_true")

    flag = _group(parser, "HTTP gateway", GatewayOptions)
    flag("--http-port", "also speak OpenAI's, vLLM's and SGLang's APIs; 0 picks a port", type=int)
    flag(
        "--weights-root", "HTTP clients may load weights from under here", type=Path, metavar="DIR"
    )
    flag("--routed-experts", "return routes from vLLM's token API", choices=["npy", "object"])

    flag = _group(parser, "limits", QueueLimits)
    flag("--max-queued-rollouts", "unfinished rollouts, over all calls", type=_count)
    flag("--max-queued-tokens", "their prompts plus max_new_tokens", type=_count)
    flag("--max-queued-bytes", "their host memory (default: a quarter of it)", type=_count)
    flag("--max-unread-bytes", "finished results held for slow clients", type=_count)
    flag("--reader-patience", "seconds that a client may lag beyond that", type=_seconds)

    flag = _group(parser, "operation", ServerOptions)
    flag("--read-only", "refuse weight updates, sleep and moves", action="store_true")
    flag("--metrics-port", "serve Prometheus metrics here; 0 picks a free one", type=int)
    flag("--metrics-host", "address for the metrics, which need no token")
    flag("--log-interval", "seconds between status lines; 0 for none", type=_seconds)
    flag("--drain-seconds", "how long rollouts may run on after SIGTERM", type=_seconds)


def run(args: argparse.Namespace) -> int:
    engine, fleet = _options(EngineOptions, args), _options(FleetOptions, args)
    is_fleet = fleet.replicas > 1 or fleet.ray_address is not None
    if not is_fleet and (rank := torchrun_rank(args.expert_parallel)) and rank.rank:
        return follow(rank)

    if args.read_only and args.rebalance_seconds:
        raise StartupError("--read-only refuses moves, so it cannot go with --rebalance-seconds")
    if args.http_port is None and (args.weights_root or args.routed_experts):
        raise StartupError("--weights-root and --routed-experts need --http-port")
    tls = read_tls(args.tls_cert, args.tls_key)

    def load_engine(server: grpc.aio.Server, loop: AbstractEventLoop) -> EngineClient:
        hub_name(engine.model)  # Refuses a mistyped path at once.
        # torch takes seconds to import, by which time the port is bound and answers "loading".
        with without_collections():
            from sampler.engine.core import Engine

        loaded = Engine(engine)
        loop.call_soon_threadsafe(PlacementService(loaded.placer).add_to, server)
        return loaded

    def load_fleet(server: grpc.aio.Server, loop: AbstractEventLoop) -> EngineClient:
        loaded = Fleet(fleet, engine, launcher(fleet, engine, tls is not None), loop)
        loop.call_soon_threadsafe(PlacementService(FleetPlacer(loaded)).add_to, server)
        return loaded

    options = _options(
        ServerOptions,
        args,
        access=_options(Access, args, token=read_token(args.token_file), tls=tls),
        gateway=_options(GatewayOptions, args),
        limits=_options(QueueLimits, args),
        time_ranks=args.metrics_port is not None and args.expert_parallel > 1,
    )
    return serve(args.model, load_fleet if is_fleet else load_engine, options)


def _group(parser: argparse.ArgumentParser, title: str, options: type) -> Callable[..., None]:
    """Returns a function that adds a flag, with the default of its namesake in `options`."""
    group = parser.add_argument_group(title)

    def flag(name: str, help: str, **settings: Any) -> None:
        default = getattr(options, name.removeprefix("--").replace("-", "_"), None)
        if default not in (None, False):
            help += " (default: %(default)s)"
        if "action" not in settings and "choices" not in settings:
            metavars = {None: "NAME", Path: "FILE"}
            settings.setdefault("metavar", metavars.get(settings.get("type"), "N"))
        group.add_argument(name, default=default, help=help, **settings)

    return flag


def _options(kind: type[Options], args: argparse.Namespace, **given: Any) -> Options:
    values = vars(args) | given
    return kind(
        **{field.name: values[field.name] for field in fields(kind) if field.name in values}
    )


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text}")
    return int(text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text}")
    return int(text)


def _drafts(text: str) -> int | None:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be auto or a whole number, not {text}")
    return None if text == "auto" else int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds, 0 or more, not {text}")
