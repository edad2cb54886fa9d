"""Decides what each step computes, and records what it produced.

`schedule` runs one step ahead of `record`. A sequence that stops has therefore been scheduled
once too often; that token is dropped. Steps run in order on the device, so its pages can be
handed on at once. Only preemption needs every result in: see `short_of_pages`.
"""

from array import array
from collections import deque
from dataclasses import dataclass
from itertools import islice, takewhile
from math import isfinite

from sampler.scheduling.forecast import Forecast
from sampler.scheduling.pages import PagePool
from sampler.scheduling.plan import Step, StepPlan, StepResult
from sampler.scheduling.requests import Completion, FinishReason
from sampler.scheduling.route_log import RouteLog
from sampler.scheduling.sequence import Job, Sequence


@dataclass
class Totals:
    steps: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(
        self, pool: PagePool, log: RouteLog, *, max_running: int, max_tokens: int, cache: bool
    ) -> None:
        """A step has at most `max_tokens` rows, and `max_running` sequences and draws."""
        assert max_running <= max_tokens
        self.pool = pool
        self.forecast = Forecast(pool)
        self.totals = Totals()
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first."""
        self._log = log
        self._max_running, self._max_tokens, self._cache = max_running, max_tokens, cache
        self._full = False
        """Admission was refused, and no sequence has ended since."""
        self._ended: dict[Job, list[Completion]] = {}

    def add(self, job: Job) -> None:
        for sequence in list(job.unfinished.values()):
            if sequence.goal > 0:
                self.waiting.append(sequence)
            else:
                self.finish(sequence, "length")

    def short_of_pages(self) -> bool:
        """Whether `schedule` will preempt, and so needs all earlier steps recorded first."""
        size, available = self.pool.page_size, self.pool.available
        return available < len(self.running) and available < sum(
            sequence.goal > len(sequence.pages) * size for sequence in self.running
        )

    def schedule(self) -> Step | None:
        step, size = Step(self.pool.page_size), self.pool.page_size
        # Admission reserves pages for all known tokens, so a step adds one page at most.
        for sequence in self.running:
            if sequence.goal > len(sequence.pages) * size:
                while sequence.pages and not self.pool.available:
                    self.forecast.note_preemption()
                    self._preempt_youngest()
                if sequence.pages:
                    sequence.pages.append(self.pool.take())

        # Each sequence leaves one row and one draw for each that is still to come.
        later = len(self.running)
        for sequence in self.running[:]:
            later -= 1
            if sequence.computed < sequence.goal:
                self._run(step, sequence, later)
        while self.waiting and self._admit(step):
            self._run(step, self.running[-1], 0)
        return step if step.tokens else None

    def record(self, step: Step, plan: StepPlan, result: StepResult, version: int) -> None:
        self._log.write(plan, result.routes)
        self.totals.steps += 1
        self.totals.computed_tokens += len(plan.tokens)
        draws = result.tokens.tolist(), result.logprobs.tolist(), result.support_sizes.tolist()
        for sequence, token, logprob, support in zip(step.drawing, *draws, strict=True):
            if sequence.finished:
                continue
            if not isfinite(logprob):
                self.pool.forget(sequence.pages)
                error = f"the logits for new token {len(sequence.output)} hold NaN or infinity"
                self.finish(sequence, "error", error)
                continue
            sequence.output.append(token)
            sequence.logprobs.append(logprob)
            sequence.versions.append(version)
            sequence.support_sizes.append(support)
            if sequence.scoring:
                continue
            self.totals.generated_tokens += 1
            if token in sequence.stops:
                self.finish(sequence, "stop")
            elif len(sequence.prompt) + len(sequence.output) == sequence.limit:
                self.finish(sequence, "length")
        for sequence in step.closing:
            self.finish(sequence, "length")

    def finish(self, sequence: Sequence, reason: FinishReason, error: str = "") -> None:
        if sequence.finished:
            return
        if sequence.output or reason == "length":
            self._log.save(sequence)
        if reason in ("stop", "length"):
            self.forecast.note_ending(sequence)
        completion = sequence.completion(reason, error, self._log.no_routes)
        self._ended.setdefault(sequence.job, []).append(completion)
        self.drop(sequence)

    def drop(self, sequence: Sequence) -> None:
        """The one way out for every sequence, whatever ended it."""
        sequence.finished = True
        del sequence.job.unfinished[sequence.request_index, sequence.sample_index]
        if sequence.pages:
            self.running.remove(sequence)
            self._release(sequence)
        self._full = False

    def take_ended(self) -> dict[Job, list[Completion]]:
        ended, self._ended = self._ended, {}
        return ended

    def purge_waiting(self) -> None:
        """Call after dropping sequences that may have been waiting: one pass serves them all."""
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.finished)

    def forget_kv(self) -> None:
        """Preempt everything and empty the prefix cache. No step may be unrecorded."""
        while self.running:
            self._preempt_youngest()
        self.pool.forget_all()
        self._full = False

    def _run(self, step: Step, sequence: Sequence, later: int) -> None:
        start, size = sequence.computed, self.pool.page_size
        count = sequence.goal - start
        if count > 1:
            count = min(count, self._max_tokens - len(step.tokens) - later)
            if sequence.scoring:
                count = min(count, self._max_running - len(step.drawing) - later)
        if start < sequence.computed_before:
            self.totals.recomputed_tokens += min(count, sequence.computed_before - start)
        step.run(sequence, count)

        if sequence.computed >= (sequence.published + 1) * size and self._shares(sequence):
            # Others may use these pages in this very step: a layer writes KV before it attends.
            known = min(sequence.computed, len(sequence.prompt) + len(sequence.output))
            for index in range(sequence.published, known // size):
                self.pool.publish(sequence.digest(index, size), sequence.pages[index])
            sequence.published = known // size
        if sequence.computed == len(sequence.prompt):
            self._fork(step, sequence, later)

    def _shares(self, sequence: Sequence) -> bool:
        # A score needs the logits of every position, and may have forced its experts.
        return self._cache and not sequence.scoring

    def _admit(self, step: Step) -> bool:
        sequence, size = self.waiting[0], self.pool.page_size
        if self._full or len(step.tokens) == self._max_tokens or not self._seats(step, 0):
            return False
        cached = []
        for index in range((sequence.goal - 1) // size if self._shares(sequence) else 0):
            if (page := self.pool.lookup(sequence.digest(index, size))) is None:
                break
            cached.append(page)
        fresh = self.pool.pages_for(sequence.goal) - len(cached)
        revived = sum(self.pool.holders[page] == 0 for page in cached)
        if self.running and (
            fresh + revived > self.pool.available
            or not self.forecast.samples_that_fit(self.running, sequence, 1)
        ):
            self._full = True
            return False

        self.pool.share(cached)
        sequence.pages = array("i", cached + [self.pool.take() for _ in range(fresh)])
        sequence.published, sequence.computed = len(cached), len(cached) * size
        if not sequence.output:
            sequence.cached_tokens = sequence.computed
        self.totals.cached_tokens += sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _seats(self, step: Step, later: int) -> int:
        return self._max_running - max(len(self.running), len(step.drawing) + later)

    def _fork(self, step: Step, leader: Sequence, later: int) -> None:
        """The leader's waiting siblings draw from its last prompt row, and share its pages."""
        siblings = takewhile(
            lambda other: other.request is leader.request and not other.output, self.waiting
        )
        whole, partial = divmod(len(leader.prompt), self.pool.page_size)
        count = len(list(islice(siblings, self._seats(step, later))))
        if partial:
            count = min(count, self.pool.available)
        if leader.output or not count:
            return
        for _ in range(self.forecast.samples_that_fit(self.running, leader, count + 1) - 1):
            sibling = self.waiting.popleft()
            sibling.follow(leader)
            sibling.pages = leader.pages[:whole]
            self.pool.share(sibling.pages)
            if partial:
                sibling.pages.append(self.pool.take())
                step.page_copies.append((leader.pages[whole], sibling.pages[whole]))
            self.running.append(sibling)
            step.draw(sibling)

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        if sequence.scoring:  # It starts again, so that it has one weight version.
            del sequence.output[:], sequence.logprobs[:], sequence.versions[:]
        if sequence.output:
            self._log.save(sequence)
        self._release(sequence)
        sequence.computed_before = max(sequence.computed_before, sequence.computed)
        sequence.computed = 0
        self.waiting.appendleft(sequence)
        self.totals.preemptions += 1
        self._full = bool(self.running)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = array("i")
