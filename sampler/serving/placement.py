"""The Placement service."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np
from google.protobuf.message import Message

from sampler.errors import NotServingError
from sampler.placement.records import PlacementError, Plan
from sampler.serving.handlers import Context, add_service, parse, run_blocking
from sampler_protos.v1 import placement_pb2 as pb

if TYPE_CHECKING:  # A fleet's front end does not import torch.
    from sampler.engine.placer import Placer
    from sampler.fleet.placer import FleetPlacer

NAME: str = pb.DESCRIPTOR.services_by_name["Placement"].full_name


class PlacementService:
    def __init__(self, placer: "Placer | FleetPlacer") -> None:
        self._placer = placer
        # Its own, so that calls that wait here take no thread from generation.
        self._threads = ThreadPoolExecutor(8, "placement")

    def add_to(self, server: grpc.aio.Server) -> None:
        handlers = {
            "Trace": self._handler(pb.TraceRequest, self._trace),
            "Profile": self._handler(pb.ProfileRequest, self._profile),
            "GetPlan": self._handler(pb.GetPlanRequest, self._get_plan),
            "Move": self._handler(pb.Plan, self._move),
        }
        add_service(server, NAME, handlers)

    def _handler(
        self, kind: type[Message], method: Callable[[Any, threading.Event], Message]
    ) -> Any:
        def answer(data: bytes, cancelled: threading.Event) -> bytes:
            return method(parse(kind, data), cancelled).SerializeToString()

        async def handle(data: bytes, context: Context) -> bytes:
            return await run_blocking("Placement", self._threads, partial(answer, data), context)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _select(self, request: Any) -> "Placer | FleetPlacer":
        return self._placer.select(request.replica if request.HasField("replica") else None)

    def _trace(self, request: pb.TraceRequest, cancelled: threading.Event) -> Message:
        placer = self._select(request)
        trace = placer.trace(request.steps, request.seconds, request.max_tokens, cancelled)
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
        placer = self._select(request)
        profile, move = placer.profile(
            request.tokens, request.max_experts, request.seconds, request.context
        )
        return pb.ProfileResponse(
            model=profile.model or "",
            tile=profile.tile,
            load=profile.load,
            devices=[pb.ProfileResponse.Device(**vars(device)) for device in profile.devices],
            move_microseconds=move,
            rest=pb.ProfileResponse.Rest(**vars(profile.rest)) if profile.rest else None,
        )

    def _get_plan(self, request: pb.GetPlanRequest, _: threading.Event) -> Message:
        plan = self._select(request).plan()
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
        moved, seconds = self._select(request).move(plan)
        return pb.MoveResponse(moved=moved, paused_seconds=seconds)
