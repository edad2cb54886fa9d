"""A live server's part in placement: it traces its routing, times its ranks and moves experts."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from sampler.errors import InvalidRequestError, NotServingError
from sampler.model.shard import experts_held
from sampler.placement.records import (
    MAX_PROFILE_SECONDS,
    Device,
    PlacementError,
    Plan,
    Profile,
    Rest,
    Trace,
)
from sampler.scheduling.plan import Routes
from sampler.weight_sync.engine import plain_memory_errors
from sampler.worker.expert_timing import kernel_tile, mean_count
from sampler.worker.step_timing import decodes_without_experts

if TYPE_CHECKING:
    from sampler.engine.core import Engine

T = TypeVar("T")

_MAX_TRACE_COUNTS = 25_000_000
"""So that a trace fits in one message."""
_IDLE_CONTEXT = 1024

log = logging.getLogger(__name__)


class Placer:
    """Its methods block, and may be called from any thread but the engine's own two."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._ranks = engine.options.expert_parallel
        self._layers, self._experts = len(engine.spec.moe_layers), engine.spec.num_experts
        self._model = engine.spec.moe_signature

    def select(self, replica: int | None) -> "Placer":
        if replica:
            raise InvalidRequestError(f"this server is not a fleet, so it has no replica {replica}")
        return self

    def plan(self) -> Plan:
        self._require_experts()
        shard = self.engine.runner.decoder.shard
        ids = shard.rank_of_expert if shard else np.zeros((self._layers, self._experts), np.int64)
        return Plan(device_of_expert=ids, num_devices=self._ranks, model=self._model)

    def trace(
        self, steps: int, seconds: float, max_tokens: int, cancelled: threading.Event
    ) -> Trace | None:
        """The next steps, or those that come in time; None if none does."""
        self._require_experts()
        cells, engine = self._layers * self._experts, self.engine
        _require("steps", steps, 1, _MAX_TRACE_COUNTS // cells)
        _require("seconds", seconds, 0.001, 86400)
        offsets = np.arange(0, cells, self._experts)[:, None]
        counts: list[np.ndarray] = []

        def observe(routes: Routes) -> None:
            if len(counts) < steps and not 0 < max_tokens < len(routes):
                counts.append(np.bincount((routes + offsets).ravel(), minlength=cells))

        engine.call(lambda: engine.observers.append(observe))
        end = time.monotonic() + seconds
        while len(counts) < steps and time.monotonic() < end:
            if cancelled.wait(0.02) or engine.crashed.done():
                break
        engine.call(lambda: engine.observers.remove(observe))
        if not counts:
            return None
        return Trace(
            counts=np.reshape(counts, (-1, self._layers, self._experts)), model=self._model
        )

    def profile(
        self,
        tokens: int,
        max_experts: int,
        seconds: float,
        context: int | None = None,
        points: int = 16,
    ) -> tuple[Profile, float]:
        """Also returns the microseconds that moving one expert takes.

        Where ranks own sequences, their shares follow these timings. With a `context`, half of the
        time goes to the rest of a step, on sequences of that length; 0 stands for the running ones.
        """
        self._require_experts()
        runner, experts = self.engine.runner, self._experts
        _require("tokens", tokens, 1, runner.owners * runner.limits.rows)
        _require("seconds", seconds, 0, MAX_PROFILE_SECONDS)
        if context:
            _require("context", context, 1, runner.limits.length)
        if context is not None:
            seconds /= 2
        rooms = [min(max_experts, experts)] * self._ranks if max_experts else self._rooms()
        _require("max_experts", most := max(rooms), -(-experts // self._ranks), experts)
        # One expert is kept back, to stand for those of other ranks.
        top = min(most, max(experts - 1, 1), tokens * self.engine.spec.top_k)
        busy = sorted({-(-top * point // points) for point in range(1, points + 1)})
        timings = self._between_steps(
            lambda: self.engine.executor.collective_rpc(runner.time_experts, tokens, busy, seconds)
        )
        names, curves, moves = zip(*timings, strict=True)
        self.engine.owners.note_timing([sum(curve) for curve in curves], seconds)

        tile = kernel_tile(runner.decoder, tokens)
        each = -(-mean_count(runner.decoder, tokens) // tile) * tile
        devices = tuple(
            # A dip is noise, and a search would make use of it.
            Device(
                name=f"rank {rank} ({name})",
                max_experts=rooms[rank],
                microseconds=(0.0, *np.maximum.accumulate(curve).tolist()),
            )
            for rank, (name, curve) in enumerate(zip(names, curves, strict=True))
        )
        load = (0, *(count * each for count in busy))
        rest = None
        if context is not None:
            rest = self._between_steps(partial(self._time_rest, tokens, context, seconds))
        profile = Profile(tile=tile, load=load, devices=devices, rest=rest, model=self._model)
        return profile, max(moves)

    def rank_speeds(self, seconds: float = 0.02) -> list[float]:
        """From one short timing of the same load on every rank. 1 is their geometric mean."""
        tokens, share = min(32, self.engine.runner.limits.rows), -(-self._experts // self._ranks)
        profile, _ = self.profile(tokens, share, seconds, points=1)
        times = np.array([device.microseconds[-1] for device in profile.devices])
        speeds: list[float] = (np.exp(np.log(times).mean()) / times).tolist()
        return speeds

    def move(self, plan: Plan) -> tuple[int, float]:
        """Returns how many experts moved, and for how many seconds generation paused."""
        self._require_experts()
        runner, target = self.engine.runner, plan.device_of_expert
        plan.check(
            layers=self._layers, experts=self._experts, devices=self._ranks, model=self._model
        )
        if (shard := runner.decoder.shard) is None:
            return 0, 0.0
        held, room = experts_held(target, self._ranks), shard.room
        if (held > room).any():
            layer, rank = np.argwhere(held > room)[0]
            raise PlacementError(
                f"{plan.source}: layer {layer} puts {held[layer, rank]} experts on rank {rank}, "
                f"which has room for {room[layer, rank]}; serve with --max-experts {held.max()}"
            )

        def move() -> tuple[int, float]:
            moved, start = int((target != shard.rank_of_expert).sum()), time.monotonic()
            self.engine.executor.collective_rpc(runner.move_experts, target)
            return moved, time.monotonic() - start

        moved, seconds = self._between_steps(move)
        log.info("Moved %d experts in %.3f s", moved, seconds)
        return moved, seconds

    def _time_rest(self, tokens: int, context: int, seconds: float) -> Rest:
        """On the step loop."""
        engine, runner = self.engine, self.engine.runner
        if not context:
            lengths = [s.num_tokens for each in engine.owners.schedulers for s in each.running]
            context = min(round(fmean(lengths or [_IDLE_CONTEXT])), runner.limits.length)
        count, cache = min(tokens, engine.info.max_running), runner.kv_cache
        shares = engine.owners.shares(count, runner.limits.draws)
        equal = [len(range(owner, count, runner.owners)) for owner in range(runner.owners)]
        splits, times = [shares] if sorted(shares) == sorted(equal) else [shares, equal], []
        for split in splits:
            sizes = context, len(cache.layout.groups), cache.num_pages
            plans = [decodes_without_experts(engine.spec, rows, *sizes) for rows in split]
            each = seconds / len(splits)
            times.append(engine.executor.collective_rpc(runner.time_step, plans, each))
        return Rest(
            context=context,
            sequences=shares * (self._ranks // runner.owners),
            microseconds=times[0],
            equal_microseconds=times[-1],
        )

    def _rooms(self) -> list[int]:
        """The experts that each rank can hold in every layer, so that `move` takes the plan."""
        if (shard := self.engine.runner.decoder.shard) is None:
            return [self._experts]
        least = shard.room.min(axis=0)
        # A --placement may give each layer other rooms, and then no one limit per rank fits all.
        rooms: list[int] = (least if least.sum() >= self._experts else shard.room.max(0)).tolist()
        return rooms

    @plain_memory_errors()
    def _between_steps(self, action: Callable[[], T]) -> T:
        """Takes its turn with updates, since one under way has chosen its experts' slots."""

        def run() -> T:
            if self.engine.weights.asleep:
                raise NotServingError("the sampler is asleep; call wake()")
            if self.engine.weights.updating:  # A fleet's update comes as many separate calls.
                raise NotServingError("a weight update is under way")
            return self.engine.call(action)

        self.engine.check_alive()
        return self.engine.control.submit(run).result()

    def _require_experts(self) -> None:
        if not self._layers:
            raise InvalidRequestError("this model has no experts")


def _require(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidRequestError(f"{name} must be from {low:g} to {high:g}, not {value:g}")
