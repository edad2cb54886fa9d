"""The life of a server process: listen, load, serve, drain."""

import asyncio
import gc
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc
import psutil
from grpc_reflection.v1alpha import reflection

from sampler.api import EngineClient
from sampler.frontend.frontend import Frontend
from sampler.frontend.limits import QueueLimits
from sampler.serving import health, placement, service, weights
from sampler.serving.access import Access, RequireToken, listen
from sampler.serving.gateway import GatewayOptions, GatewayProcess
from sampler.serving.metrics import Metrics, log_status
from sampler.serving.service import SamplerService
from sampler_protos.channels import create_server

_log = logging.getLogger(__name__)

# The step loop gives up the GIL at every kernel launch, and by default would then wait 5 ms for
# any busy serving thread.
SWITCH_INTERVAL = 0.0002
# For last results and error messages to reach their clients.
_FAREWELL_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    access: Access = field(default_factory=Access)
    limits: QueueLimits = field(default_factory=QueueLimits)
    gateway: GatewayOptions = field(default_factory=GatewayOptions)
    read_only: bool = False
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None
    time_ranks: bool = False
    """For the metrics."""
    log_interval: float = 30.0
    drain_seconds: float = 20.0


Load = Callable[[grpc.aio.Server, asyncio.AbstractEventLoop], EngineClient]
"""Starts the engine or the fleet. It runs in a thread, while the server answers "loading"."""


def serve(model: str, load: Load, options: ServerOptions) -> int:
    """Serves until a signal or a crash, and returns the exit status."""
    sys.setswitchinterval(SWITCH_INTERVAL)
    try:
        return asyncio.run(_serve(model, load, options))
    finally:
        _kill_children()


async def _serve(model: str, load: Load, options: ServerOptions) -> int:
    signals = asyncio.Semaphore(0)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.release)

    sampler = SamplerService(model, options.read_only)
    token = options.access.token
    server = create_server([RequireToken(token), sampler] if token else [sampler])
    address = listen(server, options.access)
    metrics = Metrics(sampler.status)
    sampler.on_end = metrics.count_call
    if options.metrics_port is not None:
        metrics.listen(options.metrics_host, options.metrics_port)
    checks = health.Health(sampler)
    checks.add_to(server)
    sampler.add_to(server)
    names = [service.NAME, weights.NAME, placement.NAME, health.NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    gateway = None
    if options.gateway.http_port is not None:
        gateway = GatewayProcess(options.gateway, options.access, server)
    await server.start()
    upkeep = [asyncio.create_task(checks.run())]
    try:
        _log.info("Loading %s at %s", model, address)
        signalled = asyncio.create_task(signals.acquire())
        loop = asyncio.get_running_loop()
        frontend = await _load(
            lambda: Frontend(load(server, loop), options.limits, loop), signalled
        )
        weights.WeightsService(frontend.lifecycle, frontend.adapters).add_to(server)
        sampler.frontend = frontend
        if options.log_interval:
            upkeep.append(asyncio.create_task(log_status(sampler.status, options.log_interval)))
        if options.time_ranks:
            upkeep.append(asyncio.create_task(metrics.time_ranks(frontend.engine)))
        crashed = asyncio.create_task(frontend.run())
        endings: list[asyncio.Task[Any]] = [crashed, signalled]
        if gateway:
            _log.info("HTTP at %s", await gateway.start(frontend.info))
            endings.append(asyncio.create_task(gateway.wait()))
        print(f"Serving {model} at {address}", flush=True)

        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if lost_gateway := not (crashed.done() or signalled.done()):
            _log.error("The HTTP gateway exited with status %d", endings[-1].result())
        if not crashed.done():
            await _drain(sampler, frontend, options.drain_seconds, lambda: not signals.locked())
        if crashed.done():
            sampler.ending = "failed"
            _log.error("The engine failed", exc_info=crashed.result())
        await checks.refresh()
        return int(crashed.done() or lost_gateway)
    finally:
        await server.stop(_FAREWELL_SECONDS)
        if gateway:
            await gateway.stop(_FAREWELL_SECONDS)
        for task in upkeep:
            task.cancel()
        if sampler.frontend:
            await asyncio.to_thread(sampler.frontend.engine.close)


async def _load(load: Callable[[], Frontend], signalled: asyncio.Task[bool]) -> Frontend:
    loading = asyncio.create_task(asyncio.to_thread(load))
    await asyncio.wait([loading, signalled], return_when=asyncio.FIRST_COMPLETED)
    if not loading.done():
        # A thread cannot be interrupted, and there is no work to save yet.
        _log.info("Stopped while loading")
        _kill_children()
        os._exit(0)
    # A full collection would otherwise walk all of torch and transformers, holding the GIL.
    gc.freeze()
    return loading.result()


async def _drain(
    sampler: SamplerService, frontend: Frontend, seconds: float, hurried: Callable[[], bool]
) -> None:
    sampler.ending = "draining"
    _log.info(
        "Draining %d calls for up to %g s; signal again to abort", sampler.open_calls, seconds
    )
    deadline = time.monotonic() + seconds
    while sampler.open_calls and time.monotonic() < deadline and not hurried():
        await asyncio.sleep(0.05)
    if sampler.open_calls:
        with suppress(TimeoutError):
            await asyncio.wait_for(frontend.abort(), 60)


def _kill_children() -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
