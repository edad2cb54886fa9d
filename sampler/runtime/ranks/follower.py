"""The life of every rank but 0: start as it does, then do what it announces."""

import logging
import signal
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

from sampler.errors import StartupError
from sampler.options import EngineOptions
from sampler.parallel.group import SHARED_ERRORS, Group
from sampler.parallel.launch import Seat
from sampler.parallel.watch import Watch
from sampler.runtime.expert_timing import time_experts
from sampler.runtime.ranks.messages import decode, digest, plan_from
from sampler.runtime.ranks.runner import RankRunner
from sampler.runtime.ranks.startup import start_rank
from sampler.runtime.ranks.updates import FollowedUpdates
from sampler.runtime.runner import Launched

log = logging.getLogger(__name__)


def follow(seat: Seat) -> int:
    """Returns the exit status."""
    watch = Watch(seat)
    try:
        group = Group(seat.rank, seat.size, watch, seat.rendezvous)
        # A supervisor signals all processes, and rank 0 needs this one while it drains.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _, start = decode(group.announce())
        options = EngineOptions(**start.pop("options"))
        with suppress(StartupError):  # Rank 0 reports it.
            runner = start_rank(RankRunner, group, seat, options, **start)
            watch.arm(options.rank_timeout)
            Follower(runner).run()
        group.leave()
    except Exception as error:
        log.exception("Rank %d failed", seat.rank)
        raise watch.explain(error) from error
    return 0


class Follower(FollowedUpdates):
    """Each duty that `LeadRunner.together` can name is a method or attribute of this."""

    def __init__(self, runner: RankRunner) -> None:
        super().__init__(runner)
        self.release, self.restore, self.move = runner.release, runner.restore, runner.move
        self.time_experts = partial(time_experts, runner)
        self._in_flight: Launched | None = None
        self._digests: deque[int] = deque()

    def run(self) -> None:
        group = self.runner.group
        while True:
            name, arguments = decode(group.announce())
            if name == "step":
                self._step(arguments.pop("digests"), arguments)
                continue
            self._settle()
            if name == "stop":
                self.runner.release()
                return
            with suppress(*SHARED_ERRORS):  # Rank 0 has them too.
                group.agree(partial(getattr(self, name), **arguments))

    def _step(self, digests: list[int], fields: dict[str, Any]) -> None:
        launched = self.runner.launch(plan_from(fields))
        self._settle()
        self._in_flight = launched
        if any(theirs != self._digests.popleft() for theirs in digests):
            raise RuntimeError(
                "this rank's routes or tokens differ from rank 0's; "
                "all ranks need the same checkpoint, hardware and libraries"
            )

    def _settle(self) -> None:
        if self._in_flight:
            self._digests.append(digest(self._in_flight.result()))
        self._in_flight = None
