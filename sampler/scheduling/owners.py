"""Which rank owns a group under `--attention-parallel data`, and when it changes hands.

Each owner is a scheduler with a KV pool of its own, and all of them plan every step. With
replicated attention there is one owner, whose plan every rank runs.
"""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter

from sampler.api import GroupRequest, Job, Request, Totals
from sampler.cache.manager import SequenceCache
from sampler.scheduling.plan import Step, StepResult
from sampler.scheduling.scheduler import Scheduler
from sampler.scheduling.sequence import LoadedAdapter, Sequence

TIMING_SECONDS = 0.2
"""A timing this long replaces the earlier ones. Shorter ones are noisy, and are averaged in."""
_NOISE = 1.1
"""Timings that differ by less count as equal."""
_UNEVEN, _SLACK = 1.25, 8
"""To spare a prefill, an owner may hold this multiple of its share, and so many sequences more."""
_CHECK_STEPS = 8
_MAX_PATIENCE = 512
"""An estimate: so many decode steps read a long sequence's KV in the time of its prefill."""

_GROUP = attrgetter("job", "request_index")


class Owners:
    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers
        self._times = [1.0] * len(schedulers)
        self._speeds = dict.fromkeys(schedulers, 1.0)
        self._steps = self._uneven_steps = 0

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(job for each in self.schedulers for job in each.jobs))

    @property
    def totals(self) -> Totals:
        counts = [vars(each.totals) for each in self.schedulers]
        sums = {name: sum(own[name] for own in counts) for name in counts[0]}
        return Totals(**sums | {"steps": self._steps})

    def note_timing(self, times: list[float], seconds: float) -> None:
        """Takes each rank's time for the same work, measured for `seconds`, from any thread."""
        if len(self.schedulers) == 1:
            return
        weight = min(seconds / TIMING_SECONDS, 1)
        self._times = [
            old + weight * (new / min(times) - old)
            for old, new in zip(self._times, times, strict=True)
        ]
        best = min(self._times)
        speeds = [1.0 if time < _NOISE * best else best / time for time in self._times]
        self._speeds = dict(zip(self.schedulers, speeds, strict=True))

    def shares(self, sequences: int, most: int) -> list[int]:
        """How many of so many sequences each would run, if it can run `most`."""
        held = dict.fromkeys(self.schedulers, 0)
        for _ in range(sequences):
            with_room = (each for each in held if held[each] < most)
            held[min(with_room, key=lambda each: (held[each] + 1) / self._speeds[each])] += 1
        return list(held.values())

    def add(self, job: Job) -> None:
        if len(self.schedulers) == 1:
            return self.schedulers[0].add(job)
        for owner, indices in self._assign(job).items():
            owner.add(job, sorted(indices))

    def stop(self, job: Job, request_index: int, sample_index: int) -> None:
        for each in self.schedulers:
            each.stop(job, request_index, sample_index)

    def abort(self, job: Job, adapter: str | None = None) -> int:
        return sum(each.abort(job, adapter) for each in self.schedulers)

    def set_adapter(self, name: str, adapter: LoadedAdapter | None) -> None:
        for each in self.schedulers:
            each.set_adapter(name, adapter)

    def cancel(self, job: Job) -> None:
        for each in self.schedulers:
            each.cancel(job)

    def schedule(self, record_last: Callable[[], None]) -> list[Step | None]:
        """A step for each owner that has rows. Before a move, it calls `record_last`."""
        if len(self.schedulers) > 1 and not self._steps % _CHECK_STEPS:
            self._move_waiting(record_last)
            self._move_running(record_last)
        return [each.schedule() for each in self.schedulers]

    def record(self, steps: list[Step | None], results: list[StepResult], version: int) -> None:
        self._steps += 1
        for each, step, result in zip(self.schedulers, steps, results, strict=True):
            if step:
                each.record(step, result, version)

    def deliver(self) -> None:
        for each in self.schedulers:
            each.deliver()

    def _load(self, owner: Scheduler, more: int = 0) -> float:
        return (owner.num_sequences + more) / self._speeds[owner]

    def _assign(self, job: Job) -> dict[Scheduler, list[int]]:
        """Each request goes to the owner with most of its prompt, among those within their share.

        The more it has to lose elsewhere, the sooner it chooses, and the more a share may stretch.
        """
        speeds, held = self._speeds, {each: each.num_sequences for each in self.schedulers}
        sizes = [len(request.samples) for request in job.requests]
        fair = (sum(held.values()) + sum(sizes)) / sum(speeds.values())
        cached = [self._cached_shares(request) for request in job.requests]
        stakes = [max(shares.values()) - min(shares.values()) for shares in cached]
        given: dict[Scheduler, list[int]] = {}
        for index in sorted(range(len(sizes)), key=lambda index: -stakes[index]):
            loads = {each: (held[each] + sizes[index]) / speeds[each] for each in held}
            limit = fair + stakes[index] * ((_UNEVEN - 1) * fair + _SLACK)
            first, *others = sorted(loads, key=loads.__getitem__)
            choices = [first, *(each for each in others if loads[each] <= limit)]
            owner = max(choices, key=cached[index].__getitem__)
            held[owner] += sizes[index]
            given.setdefault(owner, []).append(index)
        return given

    def _cached_shares(self, request: Request) -> dict[Scheduler, float]:
        prompt = (
            request.prompt if isinstance(request, GroupRequest) else request.tokens[: request.start]
        )
        probe = SequenceCache(prompt, [], shareable=True)
        if adapter := self.schedulers[0].adapters.get(request.adapter or ""):
            probe.rehash(adapter.root_hash)
        return {each: each.kv_cache.known_tokens(probe) / len(prompt) for each in self.schedulers}

    def _move_waiting(self, record_last: Callable[[], None]) -> None:
        """Groups that wait for room go to an owner that has some."""
        for taker in sorted(self.schedulers, key=self._load):
            full = [each for each in self.schedulers if each.full and each.waiting]
            if full and not taker.waiting:
                giver = max(full, key=lambda each: len(each.waiting))
                _move(_fitting(_groups(giver.waiting), taker), giver, taker, record_last)

    def _move_running(self, record_last: Callable[[], None]) -> None:
        """A move costs a prefill, so it waits until the imbalance has cost about as much."""
        giver = max(self.schedulers, key=self._load)
        taker = min(self.schedulers, key=self._load)
        if taker.waiting or self._load(giver) <= _UNEVEN * self._load(taker) + _SLACK:
            self._uneven_steps = 0
            return
        self._uneven_steps += _CHECK_STEPS
        groups, moved = [], 0
        for group in sorted(_groups(giver.running), key=lambda group: group[0].num_tokens):
            # Half, since its length grows as fast as the wait does.
            if min(group[0].num_tokens / 2, _MAX_PATIENCE) > self._uneven_steps:
                break
            if _NOISE * self._load(taker, moved + len(group)) < self._load(giver, -moved):
                groups.append(group)
                moved += len(group)
        _move(_fitting(groups, taker), giver, taker, record_last)


def _groups(sequences: list[Sequence]) -> Iterable[list[Sequence]]:
    """Both of a scheduler's lists keep a group's samples together, with few exceptions."""
    return (list(group) for _, group in groupby(sequences, _GROUP))


def _fitting(groups: Iterable[list[Sequence]], taker: Scheduler) -> list[Sequence]:
    """The first groups that can start there at once. An empty owner takes at least one."""
    (places, tokens), chosen = taker.vacancy, list[Sequence]()
    for group in groups:
        places -= len(group)
        # The prompt is shared, and each sample needs room to grow.
        tokens -= len(group[0].prompt) + taker.kv_cache.sequence_overhead * len(group)
        tokens -= sum(len(sequence.output) for sequence in group)
        if min(places, tokens) < 0 and (chosen or taker.running):
            break
        chosen += group
    return chosen


def _move(
    sequences: list[Sequence], giver: Scheduler, taker: Scheduler, record_last: Callable[[], None]
) -> None:
    if sequences:
        record_last()
        taker.adopt(giver.release(sequences))
