"""Simulates a fleet: the real dispatcher and schedulers, and a cost model in place of the GPUs.

    python -m benchmarks.dispatch WORK... [--kv-tokens N] [--slowdown X]

WORK is a file of recordings, or `unknown` for the unknown lengths of `benchmarks.fleet`. Files use
the H100 costs of `benchmarks.scheduling`. Each prints one server, and then fleets of two.
"""

import argparse
import asyncio
import heapq
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks import recordings, scheduling
from benchmarks.recordings import Call, Recording, Turn
from sampler.api import Completion, GroupRequest, Job
from sampler.cache.kinds import FullCache
from sampler.cache.manager import KVCacheManager
from sampler.cache.routes import RouteStore
from sampler.fleet.dispatch import Dispatcher
from sampler.fleet.replica import POLL_SECONDS, History, Replica
from sampler.fleet.speed import relative_speeds
from sampler.scheduling.plan import Step, StepPlan, StepResult, draw_keys
from sampler.scheduling.scheduler import Scheduler
from sampler.scheduling.sequence import sample_key

_PAGE, _NETWORK_SECONDS = 64, 0.001


def _h100(plan: StepPlan, kv_tokens: int) -> float:
    return scheduling.step_seconds(plan, kv_tokens, expert_bytes=1.0)


@dataclass(frozen=True)
class Machine:
    kv_tokens: int
    max_running: int = 512
    step_seconds: Callable[[StepPlan, int], float] = _h100


def _paced(tokens: int) -> float:
    """A step's seconds, as `benchmarks.fleet` paces its replicas."""
    return 0.04 * (0.75 + tokens / 128)


PACED = Machine(32768, 32, lambda plan, _: _paced(len(plan.tokens)))


class Outcome(NamedTuple):
    seconds: float
    prompt_tokens: int
    """Those that were computed, each time that they were."""
    moved_rollouts: int


class Clock:
    def __init__(self) -> None:
        self.now, self._order = 0.0, count()
        self._events: list[tuple[float, int, Callable[[], object]]] = []

    def after(self, seconds: float, action: Callable[..., object], *args: object) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), lambda: action(*args)))

    def advance(self) -> None:
        self.now, _, action = heapq.heappop(self._events)
        action()


class Engine:
    """Stands in for a `RemoteEngine`. It draws the token that `replies` has for a draw's key."""

    def __init__(
        self, clock: Clock, machine: Machine, slowdown: float, replies: dict[int, int]
    ) -> None:
        self._clock, self._machine, self._slowdown = clock, machine, slowdown
        self._replies, pages = replies, machine.kv_tokens // _PAGE
        self._cache = KVCacheManager([FullCache()], pages, _PAGE, RouteStore(_PAGE, 1, 1, 1))
        self.scheduler = Scheduler(
            self._cache,
            max_running=machine.max_running,
            max_tokens=8704,
            max_model_len=machine.kv_tokens,
            prefix_caching=True,
        )
        self._jobs: dict[Job, Job] = {}
        self._commands: list[Callable[[], object]] = []
        self._busy = False

    def submit(self, job: Job) -> None:
        def deliver(completions: list[Completion]) -> None:
            if job in self._jobs:
                job.on_completions(job, completions)

        def send(_: Job, completions: list[Completion]) -> None:
            self._clock.after(_NETWORK_SECONDS, deliver, completions)

        self._jobs[job] = Job(job.requests, send)
        self._command(self.scheduler.add, self._jobs[job])

    def abort_job(self, job: Job) -> None:
        self._command(self.scheduler.abort, self._jobs[job])

    def cancel(self, job: Job) -> None:
        self._command(self.scheduler.cancel, self._jobs.pop(job))

    def status(self) -> Any:
        return SimpleNamespace(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            kv_tokens=self._cache.total_tokens,
            kv_tokens_used=self._cache.used_tokens,
            **vars(self.scheduler.totals),
        )

    def _command(self, method: Callable[[Job], object], job: Job) -> None:
        self._commands.append(partial(method, job))
        if not self._busy:
            self._busy = True
            self._clock.after(_NETWORK_SECONDS, self._step, None)

    def _step(self, ended: Step | None) -> None:
        if ended:
            tokens = np.array([self._replies[key] for key in ended.plan.keys.tolist()], np.int32)
            zeros, routes = np.zeros_like(tokens), np.zeros((len(ended.tokens), 1, 1), np.int16)
            self.scheduler.record(
                ended, StepResult(tokens, zeros.view(np.float32), zeros, routes), 0
            )
        while self._commands:
            self._commands.pop(0)()
        self.scheduler.deliver()
        if step := self.scheduler.schedule():
            seconds = self._machine.step_seconds(step.plan, self._cache.used_tokens)
            self._clock.after(self._slowdown * seconds, self._step, step)
        self._busy = bool(step)


def _replies(recording: Recording) -> dict[int, int]:
    replies: dict[int, int] = {}
    for call in recording.calls:
        for sample, episode in enumerate(call.episodes):
            key, length = np.array([sample_key(call.seed, sample)], np.uint64), len(call.prompt)
            for given, reply in episode:
                positions = length + len(given) + np.arange(len(reply), dtype=np.int32)
                replies.update(zip(draw_keys(key, positions).tolist(), reply, strict=True))
                length += len(given) + len(reply)
    return replies


async def simulate(
    recording: Recording, machine: Machine, slowdowns: Sequence[float], singly: bool = False
) -> Outcome:
    """One replica stands for one server, with no dispatcher. `singly` sends a call per sample."""
    clock, replies = Clock(), _replies(recording)
    engines: list[Any] = [Engine(clock, machine, each, replies) for each in slowdowns]
    info: Any = SimpleNamespace(max_model_len=machine.kv_tokens, max_running=machine.max_running)
    facts: list[Any] = [SimpleNamespace(info=info, status=each.status()) for each in engines]
    replicas = [Replica(*each, 60, History()) for each in zip(engines, facts, strict=True)]
    dispatcher = Dispatcher(replicas, info)
    submit = dispatcher.submit if len(engines) > 1 else engines[0].submit
    measured = {replica: (replica.status, 0.0) for replica in replicas}
    left = sum(len(call.episodes) for call in recording.calls)

    def send(request: GroupRequest, episodes: Sequence[list[Turn]]) -> None:
        def answer(_: Job, completions: list[Completion]) -> None:
            nonlocal left
            for each in completions:
                (_given, reply), *later = episodes[each.sample_index - request.first_sample]
                assert each.token_ids.tolist() == reply
                if later:
                    prompt = request.prompt + reply + later[0][0]
                    turn = replace(request, prompt=prompt, n=1, first_sample=each.sample_index)
                    clock.after(_NETWORK_SECONDS, send, turn, [later])
                left -= not later

        submit(Job([request], answer))

    def poll() -> None:
        for replica, engine in zip(replicas, engines, strict=True):
            before, since = measured[replica]
            replica.note_status(engine.status())
            if replica.note_steps(before, clock.now - since) or not replica.rollouts:
                measured[replica] = replica.status, clock.now
        speeds = relative_speeds([replica.history.step_times for replica in replicas])
        for replica, speed in zip(replicas, speeds, strict=True):
            replica.note_speed(speed)
        dispatcher.rebalance()
        clock.after(POLL_SECONDS, poll)

    with patch("sampler.fleet.dispatch.time", SimpleNamespace(monotonic=lambda: clock.now)):
        stops, limit = frozenset([recording.stop_token]), recording.max_new_tokens
        for call in recording.calls:
            request = GroupRequest(
                prompt=call.prompt, seed=call.seed, max_new_tokens=limit, stop_token_ids=stops
            )
            size = 1 if singly else len(call.episodes)
            for first in range(0, len(call.episodes), size):
                send(replace(request, n=size, first_sample=first), call.episodes[first:][:size])
        poll()
        while left:
            clock.advance()
    totals = [engine.scheduler.totals for engine in engines]
    # Each new token but a turn's first took one row that is no prompt token.
    decodes = sum(len(new) - 1 for call in recording.calls for e in call.episodes for _, new in e)
    moved = sum(replica.history.moved_rollouts for replica in replicas)
    return Outcome(clock.now, sum(each.computed_tokens for each in totals) - decodes, moved)


def unknown_lengths(groups: int, seed: int) -> Recording:
    """Each draw is a stop token with the same chance."""
    rng = random.Random(seed)

    def episode() -> list[Turn]:
        length = 1 + int(rng.expovariate(-np.log(1 - 6 / 256)))
        return [([], ([1] * (length - 1) + [0])[:256])]

    prompts = [[rng.randrange(256) for _ in range(8)] for _ in range(groups)]
    calls = [Call(prompt, i, [episode() for _ in range(4)]) for i, prompt in enumerate(prompts)]
    return Recording("unknown", calls, 0, 256)


def with_free_moves(recording: Recording, slowdown: float) -> float:
    """Seconds on two PACED replicas if prefills were free, and the faster were always kept full."""
    queue = [len(episode[0][1]) for call in recording.calls for episode in call.episodes]
    seconds, left, places = 0.0, np.empty(0), PACED.max_running
    while queue or len(left):
        free = 2 * places - len(left)
        left, queue = np.append(left, queue[:free]), queue[free:]
        counts = [min(len(left), places), max(len(left) - places, 0)]
        steps = np.repeat([_paced(counts[0]), slowdown * _paced(counts[1])], counts)
        seconds += (soonest := (left * steps).min())
        left -= soonest / steps
        left = left[left > 1e-9]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("work", nargs="+")
    parser.add_argument("--kv-tokens", type=int, default=169_344)
    parser.add_argument("--slowdown", type=float, default=1.5)
    parser.add_argument("--singly", action="store_true", help="a call for each sample")
    parser.add_argument("--groups", type=int, default=160, help="of `unknown`")
    parser.add_argument("--seeds", type=int, default=8, help="runs of `unknown`")
    args = parser.parse_args()
    print("work       step times  seconds  over ideal  prompt tokens  over one  moved")
    for name in args.work:
        if name == "unknown":
            machine, runs = PACED, [unknown_lengths(args.groups, i) for i in range(args.seeds)]
        else:
            machine = Machine(args.kv_tokens)
            runs = [recordings.load(Path(name), 151_936, None, count())]
        one = None
        for slowdowns in [1], [1, 1], [1, args.slowdown]:
            each = [asyncio.run(simulate(run, machine, slowdowns, args.singly)) for run in runs]
            seconds, tokens, moved = np.mean(each, axis=0)
            one = one or (seconds, tokens)
            ideal = one[0] / sum(1 / slowdown for slowdown in slowdowns)
            print(
                f"{runs[0].name:10} {slowdowns!s:10} {seconds:8.1f} {seconds / ideal - 1:+11.1%} "
                f"{tokens:14,.0f} {tokens / one[1] - 1:+9.1%} {moved:6.0f}",
                flush=True,
            )
        if name == "unknown":
            seconds = np.mean([with_free_moves(run, args.slowdown) for run in runs])
            print(f"{'with free moves':21} {seconds:8.1f} {seconds / ideal - 1:+11.1%}")


if __name__ == "__main__":
    main()
