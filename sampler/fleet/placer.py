"""Traces, profiles and moves on a fleet. Each replica's own `Placer` does the work."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sampler.errors import AbortedError, InvalidRequestError, UnavailableError
from sampler.fleet.fleet import Fleet
from sampler.fleet.replica import PATIENCE, POLL_SECONDS, Replica
from sampler.fleet.weights import ask_each, call_each, start_call
from sampler.placement.records import MAX_PROFILE_SECONDS, Plan, Profile, Trace

T = TypeVar("T")


@dataclass(frozen=True)
class FleetPlacer:
    """Its methods block, and may be called from any thread but the fleet's control and loop."""

    fleet: Fleet
    index: int | None = None
    """Without one, `profile` asks replica 0, and the other methods go to all."""

    def select(self, replica: int | None) -> "FleetPlacer":
        if (replica or 0) >= (count := len(self.fleet.replicas)):
            raise InvalidRequestError(f"replica must be from 0 to {count - 1}, not {replica}")
        return replace(self, index=replica)

    def plan(self) -> Plan:
        """Of the first replica that answers."""
        for replica in self._replicas:
            answers: dict[Replica, Plan] = call_each([replica], "placer.plan")
            if answers:
                return answers[replica]
        raise self._restarting()

    def trace(
        self, steps: int, seconds: float, max_tokens: int, cancelled: threading.Event
    ) -> Trace | None:
        """The first trace to be finished, since some replicas may have no work."""
        request = "placer.trace", steps, seconds, max_tokens
        pending = calls = {
            start_call(r, *request, patience=math.inf) for r in self._replicas if r.alive
        }
        try:
            while pending and not cancelled.is_set():
                done, pending = wait(pending, POLL_SECONDS, FIRST_COMPLETED)
                for call in done:
                    if not isinstance(call.exception(), UnavailableError) and call.result():
                        counts, model = call.result()
                        return Trace(counts=counts, model=model)
            if not pending and all(call.exception() for call in calls):
                raise self._restarting()
            return None
        finally:
            for call in pending:
                call.cancel()

    def profile(
        self, tokens: int, max_experts: int, seconds: float, context: int
    ) -> tuple[Profile, float]:
        if self.index is None:
            return self.select(0).profile(tokens, max_experts, seconds, context)

        def measure() -> Any:
            [replica] = self._replicas
            request = "placer.profile", tokens, max_experts, seconds, context
            if not replica.alive:
                raise self._restarting()
            patience = PATIENCE + MAX_PROFILE_SECONDS / replica.timeout
            return start_call(replica, *request, patience=patience).result()

        profile, move = self._pausing(measure)
        prefix = f"replica {self.index}, "
        devices = tuple(replace(device, name=prefix + device.name) for device in profile.devices)
        return replace(profile, devices=devices), move

    def move(self, plan: Plan) -> tuple[int, float]:
        """Returns the experts moved in all, and the longest pause."""

        def move() -> tuple[int, float]:
            answers = ask_each(self._replicas, "placer.move", plan)
            refusals = {r: error for r, error in answers.items() if isinstance(error, Exception)}
            if len(refusals) == len(answers):
                raise next(iter(refusals.values()), self._restarting())
            for replica in set(self._replicas) - refusals.keys():  # A lost one gets it later.
                replica.history.plan = plan
            if refusals:
                causes = (f"replica {self._replicas.index(r)}: {e}" for r, e in refusals.items())
                raise AbortedError(f"all replicas have moved except {'; '.join(causes)}")
            moved, seconds = zip(*answers.values(), strict=True)
            return sum(moved), max(seconds)

        return self._pausing(move)

    @property
    def _replicas(self) -> list[Replica]:
        return self.fleet.replicas[:] if self.index is None else [self.fleet.replicas[self.index]]

    def _pausing(self, action: Callable[[], T]) -> T:
        """Takes its turn with updates and restarts. The pause is not taken for a stall."""

        def run() -> T:
            replicas = self._replicas
            for replica in replicas:
                replica.paused = True
            try:
                return action()
            finally:
                for replica in replicas:
                    replica.paused = False

        return self.fleet.control.submit(run).result()

    def _restarting(self) -> UnavailableError:
        which = "every replica" if self.index is None else f"replica {self.index}"
        return UnavailableError(f"{which} is restarting")
