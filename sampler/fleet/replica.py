"""The front end's view of one replica, from its start until it dies or hangs."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from sampler.api import EngineStatus, Totals
from sampler.errors import UnavailableError
from sampler.fleet.prefixes import PrefixIndex
from sampler.fleet.remote import Introduction, RemoteEngine
from sampler.fleet.speed import StepTimes
from sampler.placement.records import Plan
from sampler_protos.clock import Stopwatch
from sampler_protos.errors import SamplerError

POLL_SECONDS = 0.1
_POLLS_PER_PLAN = 10
_POLLS_PER_USUAL_SPEED = 1200
PATIENCE = 10
"""A method that may move all weights gets this many times --replica-timeout."""

log = logging.getLogger(__name__)


@dataclass
class History:
    """What a replica hands on to the one that replaces it."""

    step_times: StepTimes = field(default_factory=StepTimes)
    usual_speed: float = 1.0
    """Over minutes of work, in which spells of longer contexts average out."""
    busy_polls: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    moved_rollouts: int = 0
    restarts: int = 0
    plan: Plan | None = None
    """Where its experts were last moved to, or last seen if it moves them by itself."""


class Replica:
    """Lives on the event loop."""

    def __init__(
        self, engine: RemoteEngine, facts: Introduction, timeout: float, history: History
    ) -> None:
        self.engine, self.facts, self.timeout, self.history = engine, facts, timeout, history
        self.info, self.status = facts.info, facts.status
        self.speed = 1.0
        self.current = True
        """Whether it holds the fleet's weights."""
        self.paused = False
        """A profile, a move or a broadcast keeps it from running steps."""
        self.rollouts = self.tokens = 0
        """What it has been given and not returned; tokens as if all ran to their limit."""
        self.peak = 0
        """The most rollouts that it has run at once since it last had none."""
        self.token_budget = self.status.kv_tokens
        """It gets more work while `tokens` is below this."""
        self.prefixes = PrefixIndex(self.status.kv_tokens)
        self.lost: asyncio.Future[str] = asyncio.Future()
        """Resolves with the cause."""
        self._stuck = False

    @property
    def alive(self) -> bool:
        return not self.lost.done()

    @property
    def ready(self) -> bool:
        return self.alive and self.current

    @property
    def backlog(self) -> int:
        """Rollouts that are waiting there for a place in the batch or for KV."""
        return max(min(self.status.waiting, self.rollouts - self.status.running), 0)

    @property
    def has_room(self) -> bool:
        """It holds twice as many rollouts as it can run, so that it never waits for the network."""
        return self.rollouts < 2 * self.info.max_running and self.tokens < self.token_budget

    @property
    def tokens_per_step(self) -> float:
        """What a running rollout gains. Drafts make it more than 1."""
        generated, accepted = (
            self.history.totals[f"{x}_tokens"] for x in ("generated", "accepted")
        )
        return (generated + 1) / (generated - accepted + 1)

    @property
    def failed_by_itself(self) -> bool:
        """Its engine crashed or hung, which its work may have caused. Otherwise it vanished."""
        return self._stuck or self.engine.crashed

    def lose(self, cause: str) -> None:
        if self.alive:
            self.history.restarts += 1
            self.lost.set_result(cause)

    async def call(self, method: str, *args: object, patience: float = PATIENCE) -> Any:
        """Raises UnavailableError once the replica is lost, as it is if it stays silent."""
        answer = asyncio.ensure_future(self.engine.call(method, *args))
        timeout, waiting = patience * self.timeout, Stopwatch()
        try:
            while self.alive and not answer.done() and waiting.elapsed() < timeout:
                await asyncio.wait([answer], timeout=POLL_SECONDS)
        finally:
            unanswered = answer.cancel() or answer.cancelled()
        if unanswered:
            self.lose(f"it gave no answer for {timeout:g} s")
        elif isinstance(error := answer.exception(), UnavailableError):
            self.lose(str(error))
        else:
            return answer.result()
        raise UnavailableError(f"a replica is lost: {self.lost.result()}")

    async def restore_placement(self) -> None:
        """Moves its experts to where its predecessor had them."""
        try:
            if self.history.plan:
                await self.call("placer.move", self.history.plan)
        except (MemoryError, SamplerError, UnavailableError) as error:
            log.warning("A restarted replica could not take its earlier placement: %s", error)

    async def watch(self, paused: Callable[[], bool]) -> str:
        """Delivers its outputs and measures it until it is lost. Returns the cause."""

        async def deliver() -> None:
            self.lose(await self.engine.run())

        delivering = asyncio.create_task(deliver())
        with suppress(UnavailableError):
            await self._measure(paused)
        if not delivering.cancel():
            delivering.result()
        return self.lost.result()

    async def _measure(self, paused: Callable[[], bool]) -> None:
        before, since, polls = self.status, Stopwatch(), itertools.count()
        while self.alive:
            self.note_status(await self.call("status", patience=1))
            seconds = since.elapsed()
            if not self.rollouts or self.paused or paused() or self.note_steps(before, seconds):
                before, since = self.status, Stopwatch()
            elif seconds > self.timeout:
                self._stuck = True
                self.lose(f"it has work, but ran no step for {self.timeout:g} s")
            if self.facts.rebalances and next(polls) % _POLLS_PER_PLAN == 0:
                self.history.plan = await self.call("placer.plan", patience=1)
            await asyncio.wait([self.lost], timeout=POLL_SECONDS)

    def note_steps(self, before: EngineStatus, seconds: float) -> int:
        """Times the steps between an earlier status and the newest, and returns their number."""
        after = self.status
        if (steps := after.steps - before.steps) and before.running and after.running:
            tokens = after.computed_tokens - before.computed_tokens
            # A step takes as long whether or not its drafts turn out right.
            tokens -= after.accepted_tokens - before.accepted_tokens
            # The counts of a step that is being recorded may be only partly there.
            self.history.step_times.record(steps, max(tokens, steps), seconds)
        return steps

    def note_speed(self, speed: float) -> None:
        self.speed, history = speed, self.history
        if self.rollouts:
            history.busy_polls = min(history.busy_polls + 1, _POLLS_PER_USUAL_SPEED)
            history.usual_speed += (speed - history.usual_speed) / history.busy_polls

    def note_status(self, status: EngineStatus) -> None:
        for name in (total.name for total in fields(Totals)):
            self.history.totals[name] += getattr(status, name) - getattr(self.status, name)
        self.status = status
        self.peak = max(self.peak, status.running) if self.rollouts else 0
        # Most rollouts stop short of their limit, so more may fit than their sum suggests.
        free = status.kv_tokens - status.kv_tokens_used
        self.token_budget = max(status.kv_tokens, 0 if status.waiting else self.tokens + free)
