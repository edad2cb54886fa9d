"""Decides what each step computes, and records what it produced.

`schedule` runs one step ahead of `record`. A sequence that stops has therefore been scheduled
once too often; that token is dropped. Steps run in order on the device, so its KV can be
handed on at once. Only preemption needs every result in: see `will_preempt`.
"""

from collections import OrderedDict, defaultdict
from itertools import islice, takewhile
from math import isfinite

from sampler.api import Completion, FinishReason, Job, TokenDelta, Totals
from sampler.cache.manager import KVCacheManager
from sampler.scheduling.forecast import Forecast
from sampler.scheduling.plan import Step, StepResult
from sampler.scheduling.sequence import Sequence, SequenceStatus

_RUNNING, _FINISHED = SequenceStatus.RUNNING, SequenceStatus.FINISHED


class Scheduler:
    def __init__(
        self,
        kv_cache: KVCacheManager,
        *,
        max_running: int,
        max_tokens: int,
        max_model_len: int,
        prefix_caching: bool,
    ) -> None:
        """A step has at most `max_tokens` rows, and `max_running` sequences and draws."""
        assert max_running <= max_tokens
        self.kv_cache = kv_cache
        self.forecast = Forecast(kv_cache)
        self.totals = Totals()
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []
        """Oldest first."""
        self.jobs: dict[Job, dict[tuple[int, int], Sequence]] = {}
        """The unfinished sequences, by request index and sample index."""
        self._max_running, self._max_tokens = max_running, max_tokens
        self._max_model_len, self._prefix_caching = max_model_len, prefix_caching
        self._room_at_refusal = -1
        """Admission is not tried again until a sequence ends or the cache has more room."""
        self._deltas: dict[Job, list[TokenDelta]] = defaultdict(list)
        self._completions: dict[Job, list[Completion]] = defaultdict(list)

    def add(self, job: Job) -> None:
        for index, request in enumerate(job.requests):
            for sample in request.samples:
                sequence = Sequence(job, index, sample, self._max_model_len, self._prefix_caching)
                self.jobs.setdefault(job, {})[index, sample] = sequence
                self.waiting[sequence] = None
                if not sequence.num_inputs:
                    self.finish(sequence, "length")

    def stop(self, job: Job, request_index: int, sample_index: int) -> None:
        if sequence := self.jobs.get(job, {}).get((request_index, sample_index)):
            self.finish(sequence, "stop")

    def abort(self, job: Job) -> int:
        sequences = list(self.jobs.get(job, {}).values())
        for sequence in sequences:
            self.finish(sequence, "abort")
        return len(sequences)

    def cancel(self, job: Job) -> None:
        for sequence in list(self.jobs.get(job, {}).values()):
            self._remove(sequence)

    def will_preempt(self) -> bool:
        """If so, every earlier step must be recorded before `schedule` is called."""
        room = self.kv_cache.room
        return room < len(self.running) and room < sum(
            sequence.num_inputs > sequence.cache.capacity for sequence in self.running
        )

    def schedule(self) -> Step | None:
        # Admission allocates for all known tokens, so a running sequence grows once at most.
        for sequence in self.running:
            if sequence.num_inputs > sequence.cache.capacity:
                while sequence.status is _RUNNING and not self.kv_cache.grow(sequence.cache):
                    self.forecast.note_preemption()
                    self._preempt_youngest()

        # Keep one row and one draw of the budget for every later sequence, so that a long prefill
        # cannot starve them.
        step, later = Step(), len(self.running)
        for sequence in self.running[:]:
            later -= 1
            if sequence.num_computed < sequence.num_inputs:
                self._run(step, sequence, later)
        while self.waiting and self._admit(step):
            self._run(step, self.running[-1], 0)
        if not step.tokens:
            return None
        step.seal(self.kv_cache)
        return step

    def record(self, step: Step, result: StepResult, version: int) -> None:
        self.kv_cache.record_routes(result.routes)
        self.totals.steps += 1
        self.totals.computed_tokens += len(step.tokens)
        draws = result.tokens.tolist(), result.logprobs.tolist(), result.support_sizes.tolist()
        for sequence, token, logprob, support in zip(step.drawing, *draws, strict=True):
            if sequence.status is _FINISHED:
                continue
            output = sequence.output
            if not isfinite(logprob):
                self.kv_cache.evict(sequence.cache)
                error = f"the logits for new token {len(output)} hold NaN or infinity"
                self.finish(sequence, "error", error)
                continue
            output.append(token)
            sequence.logprobs.append(logprob)
            sequence.versions.append(version)
            sequence.support_sizes.append(support)
            if sequence.scoring:
                continue
            self.totals.generated_tokens += 1
            if token in sequence.stops:
                self.finish(sequence, "stop")
            elif len(output) == sequence.max_new_tokens:
                self.finish(sequence, "length")
            elif sequence.job.on_deltas:
                index, sample = sequence.request_index, sequence.sample_index
                self._deltas[sequence.job].append(
                    TokenDelta(index, sample, len(output) - 1, [token], logprobs=[logprob])
                )
        for sequence in step.closing:
            self.finish(sequence, "length")

    def deliver(self) -> None:
        """Hands each job what has been recorded for it since the last call."""
        for job, deltas in self._deltas.items():
            if job.on_deltas:
                job.on_deltas(job, deltas)
        for job, completions in self._completions.items():
            job.on_completions(job, completions)
        self._deltas.clear()
        self._completions.clear()

    def finish(self, sequence: Sequence, reason: FinishReason, error: str = "") -> None:
        if sequence.status is _FINISHED:
            return
        self._save_routes(sequence, prefilled=bool(sequence.output) or reason == "length")
        if reason in ("stop", "length"):
            self.forecast.note_ending(sequence)
        self._completions[sequence.job].append(sequence.completion(reason, error))
        self._remove(sequence)

    def reset_cache(self) -> None:
        """Preempts everything and empties the prefix cache. No step may be unrecorded."""
        while self.running:
            self._preempt_youngest()
        self.kv_cache.reset_prefix_cache()

    def _remove(self, sequence: Sequence) -> None:
        """The one way out for every sequence, whatever ended it."""
        unfinished = self.jobs[sequence.job]
        del unfinished[sequence.request_index, sequence.sample_index]
        if not unfinished:
            del self.jobs[sequence.job]
        if sequence.status is _RUNNING:
            self.running.remove(sequence)
            self.kv_cache.free(sequence.cache)
        else:
            del self.waiting[sequence]
        sequence.status, self._room_at_refusal = _FINISHED, -1

    def _run(self, step: Step, sequence: Sequence, later: int) -> None:
        start = sequence.num_computed
        count = sequence.num_inputs - start
        if count > 1:
            count = min(count, self._max_tokens - len(step.tokens) - later)
            if sequence.scoring:
                count = min(count, self._max_running - len(step.drawing) - later)
        if start < sequence.num_computed_before:
            self.totals.recomputed_tokens += min(count, sequence.num_computed_before - start)
        step.run(sequence, count)
        if start + count >= sequence.cache.next_commit:
            self.kv_cache.commit(sequence.cache, start + count)
        if start + count == len(sequence.prompt):
            self._fork(step, sequence, later)

    def _admit(self, step: Step) -> bool:
        sequence, room = next(iter(self.waiting)), self.kv_cache.room
        full = len(step.tokens) == self._max_tokens or not self._free_slots(step, 0)
        if full or room <= self._room_at_refusal:
            return False
        fits = not self.running or self.forecast.samples_that_fit(self.running, sequence, 1)
        cached = self.kv_cache.allocate(sequence.cache, sequence.num_inputs) if fits else None
        if cached is None:
            self._room_at_refusal = room
            return False
        sequence.num_computed, self._room_at_refusal = cached, -1
        if not sequence.output:
            sequence.cached_tokens = cached
        self.totals.cached_tokens += cached
        self._start(sequence)
        return True

    def _start(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        sequence.status = _RUNNING
        self.running.append(sequence)

    def _free_slots(self, step: Step, later: int) -> int:
        """How many more sequences this step can take."""
        return self._max_running - max(len(self.running), len(step.drawing) + later)

    def _fork(self, step: Step, leader: Sequence, later: int) -> None:
        """The leader's waiting siblings draw from its last prompt row, and share its KV."""
        unstarted = takewhile(
            lambda other: other.request is leader.request and not other.output, self.waiting
        )
        siblings = list(islice(unstarted, self._free_slots(step, later)))
        count = self.kv_cache.fork_room(leader.cache, len(siblings))
        if leader.output or not count:
            return
        count = self.forecast.samples_that_fit(self.running, leader, count + 1) - 1
        for sibling in siblings[: max(count, 0)]:
            self.kv_cache.fork(leader.cache, sibling.cache)
            sibling.num_computed = leader.num_computed
            sibling.prefill, sibling.cached_tokens = leader.prefill, leader.cached_tokens
            self._start(sibling)
            step.draw(sibling)

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        if sequence.scoring:  # It starts again, so that it has one weight version.
            del sequence.output[:], sequence.logprobs[:], sequence.versions[:]
        elif sequence.output:
            self._save_routes(sequence, prefilled=True)
        self.kv_cache.free(sequence.cache)
        sequence.num_computed_before = max(sequence.num_computed_before, sequence.num_computed)
        sequence.num_computed, sequence.status = 0, SequenceStatus.WAITING
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.totals.preemptions += 1
        self._room_at_refusal = self.kv_cache.room if self.running else -1

    def _save_routes(self, sequence: Sequence, prefilled: bool) -> None:
        """Copies the routes behind the sequence's new tokens into its record, before its KV goes.

        Rows saved earlier stand, even if newer weights have since routed those tokens otherwise.
        """
        if not sequence.wants_routes:
            return
        first = 0 if sequence.scoring else len(sequence.prompt) - 1
        if prefilled and sequence.prefill.routes is None:
            sequence.prefill.routes = self.kv_cache.routes(
                sequence.cache, sequence.routes_from, first
            )
        start, end = first + sum(map(len, sequence.routes)), first + len(sequence.output)
        if start < end or not sequence.routes:
            sequence.routes.append(self.kv_cache.routes(sequence.cache, start, end))
