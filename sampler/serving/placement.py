"""The Placement service, and the server's own checks of its placement."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
import torch
from google.protobuf.message import DecodeError, Message

from sampler.control.lifecycle import Lifecycle
from sampler.control.placer import Placer
from sampler.control.rebalancer import Rebalancer
from sampler.errors import InvalidRequestError, NotServingError
from sampler.placement.records import PlacementError, Plan
from sampler.serving.service import Context
from sampler_protos.errors import shorten
from sampler_protos.v1 import placement_pb2 as pb

_NAME: str = pb.DESCRIPTOR.services_by_name["Placement"].full_name
_CODES: dict[type[Exception], grpc.StatusCode] = {
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    PlacementError: grpc.StatusCode.INVALID_ARGUMENT,
    NotServingError: grpc.StatusCode.FAILED_PRECONDITION,
    torch.OutOfMemoryError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}

log = logging.getLogger(__name__)


class PlacementService:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._placer = Placer(lifecycle)
        self._closed = threading.Event()
        # Its own, so that calls that wait here take no thread from generation.
        self._threads = ThreadPoolExecutor(8, "placement")
        if seconds := lifecycle.engine.options.rebalance_seconds:
            self._threads.submit(Rebalancer(self._placer, seconds).run, self._closed)

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = {
            "Trace": self._handler(pb.TraceRequest, self._trace),
            "Profile": self._handler(pb.ProfileRequest, self._profile),
            "GetPlan": self._handler(pb.GetPlanRequest, self._get_plan),
            "Move": self._handler(pb.Plan, self._move),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_NAME, handlers)])

    async def rank_speeds(self) -> list[float]:
        """Empty while the server sleeps or stops, or has no memory to spare."""
        with suppress(NotServingError, torch.OutOfMemoryError):
            return await asyncio.wrap_future(self._threads.submit(self._placer.rank_speeds))
        return []

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _handler(
        self, kind: type[Message], method: Callable[[Any, threading.Event], Message]
    ) -> Any:
        async def handle(data: bytes | None, context: Context) -> bytes:
            cancelled, loop = threading.Event(), asyncio.get_running_loop()
            try:
                request = kind.FromString(data or b"")
                response = await loop.run_in_executor(self._threads, method, request, cancelled)
                return response.SerializeToString()
            except tuple(_CODES) as error:
                code = next(code for cause, code in _CODES.items() if isinstance(error, cause))
                message = str(error)
            except Exception as error:
                log.exception("A call to the Placement service failed")
                code, message = grpc.StatusCode.INTERNAL, repr(error)
            finally:
                cancelled.set()
            await context.abort(code, shorten(message))

        return grpc.unary_unary_rpc_method_handler(handle)

    def _trace(self, request: pb.TraceRequest, cancelled: threading.Event) -> Message:
        trace = self._placer.trace(request.steps, request.seconds, request.max_tokens, cancelled)
        if trace is None:
            size = f" of at most {request.max_tokens} tokens" if request.max_tokens else ""
            raise NotServingError(
                f"no step{size} ran in {request.seconds:g} s; trace while the server generates"
            )
        _, layers, experts = trace.counts.shape
        counts = trace.counts.astype("<i4").tobytes()
        return pb.TraceResponse(
            model=trace.model or "", layers=layers, experts=experts, counts=counts
        )

    def _profile(self, request: pb.ProfileRequest, _: threading.Event) -> Message:
        profile, move = self._placer.profile(request.tokens, request.max_experts, request.seconds)
        return pb.ProfileResponse(
            model=profile.model or "",
            tile=profile.tile,
            load=profile.load,
            devices=[pb.ProfileResponse.Device(**vars(device)) for device in profile.devices],
            move_microseconds=move,
        )

    def _get_plan(self, request: pb.GetPlanRequest, _: threading.Event) -> Message:
        plan = self._placer.plan()
        return pb.Plan(
            model=plan.model or "",
            ranks=plan.num_devices or 0,
            layers=len(plan.device_of_expert),
            rank_of_expert=plan.device_of_expert.ravel().tolist(),
        )

    def _move(self, request: pb.Plan, _: threading.Event) -> Message:
        ids = np.array(request.rank_of_expert, np.int64)
        if not request.layers or len(ids) % request.layers:
            raise PlacementError(f"the plan: {len(ids)} ranks do not make {request.layers} layers")
        plan = Plan(
            device_of_expert=ids.reshape(request.layers, len(ids) // request.layers),
            num_devices=request.ranks or None,
            model=request.model,
        )
        moved, seconds = self._placer.move(plan)
        return pb.MoveResponse(moved=moved, paused_seconds=seconds)
