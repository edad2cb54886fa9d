"""gRPC's standard health service, which knows only yes and no, with a name for each question."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from sampler.serving import service

NAME: str = health.SERVICE_NAME
STATES = ("loading", "serving", "updating", "asleep", "needs_weights", "draining", "failed")
LIVE_STATES = ("serving", "updating", "asleep", "needs_weights")
"""It stays healthy asleep, or a supervisor would restart it mid-training."""
_SERVING_IN = {"": LIVE_STATES, **{f"state/{state}": (state,) for state in STATES}}


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(self, sampler: service.SamplerService) -> None:
        super().__init__()
        self._sampler = sampler
        self._published: dict[str, bool] = {}

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    async def Check(self, request: Any, context: Any) -> Any:
        await self.refresh()
        return await super().Check(request, context)

    async def run(self) -> None:
        """Keeps those who watch up to date."""
        while True:
            await self.refresh()
            await asyncio.sleep(0.25)

    async def refresh(self) -> None:
        state, answers = self._sampler.status().state, health_pb2.HealthCheckResponse
        serving = {name: state in states for name, states in _SERVING_IN.items()}
        for name, yes in (serving | {service.NAME: self._sampler.generates()}).items():
            if self._published.get(name) != yes:
                self._published[name] = yes
                await self.set(name, answers.SERVING if yes else answers.NOT_SERVING)
