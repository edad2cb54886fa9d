"""Checks now and then whether another placement would repay its move, and then makes it."""

import logging
import threading

import numpy as np

from sampler.engine.placer import Placer
from sampler.errors import NotServingError
from sampler.placement.rebalance import Reading, propose, repays
from sampler.placement.records import Plan

_STEPS = 64
_TIMING_SHARE = 0.005
"""Of the time between checks. One round of timing is made even if it takes longer."""

log = logging.getLogger(__name__)


class Rebalancer:
    def __init__(self, placer: Placer, seconds: float) -> None:
        self._placer, self._seconds = placer, seconds
        self._moved_at_step = 0
        self._proposal: Plan | None = None

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(self._seconds):
            try:
                self._check(stopped)
            except NotServingError:  # Asleep, or stopping.
                self._proposal = None
            except Exception:
                log.exception("A check of the placement failed; the placement stays as it is")

    def _check(self, stopped: threading.Event) -> None:
        placer, engine = self._placer, self._placer.engine
        # Decode steps only: one timing cannot stand for prefill as well.
        trace = placer.trace(_STEPS, 86400, engine.info.max_running, stopped)
        if trace is None or stopped.is_set():
            return
        tokens = int(np.median(trace.counts[:, 0].sum(axis=1))) // engine.spec.top_k
        profile, move = placer.profile(tokens, 0, min(_TIMING_SHARE * self._seconds, 1), points=2)
        now = engine.status().steps
        reading = Reading(
            trace=trace, profile=profile, move_microseconds=move, steps=now - self._moved_at_step
        )
        if self._proposal and repays(placer.plan(), self._proposal, reading):
            placer.move(self._proposal)
            self._proposal, self._moved_at_step = None, now
        else:
            self._proposal = propose(placer.plan(), reading)
