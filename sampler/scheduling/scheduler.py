"""Decides what each step computes, and records what it produced.

`schedule` runs one step ahead of `record`. A sequence that stops has therefore been scheduled
once too often; those tokens are dropped. Steps run in order on the device, so the KV of a sequence
that ends or is preempted can be handed on at once.

Lengths are unknown, so it admits whatever fits now, and preempts the lowest priority when the
pool runs out. A preempted sequence's pages stay in the prefix cache until they are needed, so it
computes again only as much as others have taken.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from math import isfinite
from operator import attrgetter

from sampler.api import Completion, FinishReason, Job, TokenDelta, Totals
from sampler.cache.manager import KVCacheManager
from sampler.scheduling.drafts import Drafts
from sampler.scheduling.episodes import Episodes
from sampler.scheduling.plan import Step, StepResult
from sampler.scheduling.priority import Priorities
from sampler.scheduling.sequence import FIRST_TURN, LoadedAdapter, Sequence, SequenceStatus

_WAITING, _RUNNING, _FINISHED = SequenceStatus
_PRIORITY, _PROMPT = attrgetter("priority"), attrgetter("slot", "prompt", "priority")


class Scheduler:
    def __init__(
        self,
        kv_cache: KVCacheManager,
        *,
        max_running: int,
        max_tokens: int,
        max_model_len: int,
        prefix_caching: bool,
        drafts: Drafts | None = None,
    ) -> None:
        """A step has at most `max_tokens` rows and `max_running` sequences."""
        assert max_running <= max_tokens
        self.kv_cache = kv_cache
        self.totals = Totals()
        self.waiting: list[Sequence] = []
        """By priority."""
        self.running: list[Sequence] = []
        """By adapter and prompt, so that those that share pages are neighbours, for attention."""
        self.adapters: dict[str, LoadedAdapter] = {}
        self.jobs: dict[Job, dict[tuple[int, int], Sequence]] = {}
        """The unfinished sequences, by request index and sample index."""
        self.full = False
        """Whether the newest step had rows to spare for a sequence that still waits."""
        self._prefilling: dict[Sequence, None] = {}
        """The running sequences that do not decode yet."""
        self._priorities = Priorities(max_running, kv_cache.total_tokens)
        self._episodes, self._drafts = Episodes(kv_cache), drafts
        self._max_running, self._max_tokens = max_running, max_tokens
        self._max_model_len, self._prefix_caching = max_model_len, prefix_caching
        self._refused: tuple[Sequence, int] | None = None
        """It is not tried again until a sequence ends, or there is more room than this."""
        self._last: Sequence | None = None
        """The running sequence with the lowest priority, if that is known."""
        self._step, self._last_arrival = Step(0), 0
        self._deltas: dict[Job, list[TokenDelta]] = defaultdict(list)
        self._completions: dict[Job, list[Completion]] = defaultdict(list)

    @property
    def num_sequences(self) -> int:
        return len(self.running) + len(self.waiting)

    @property
    def vacancy(self) -> tuple[int, int]:
        """The sequences, and the tokens of KV, that could start beside those that run."""
        pages = self.kv_cache.room - self._spare_room(len(self.running))
        return self._max_running - len(self.running), pages * self.kv_cache.page_size

    def add(self, job: Job, indices: Iterable[int] | None = None) -> None:
        """Takes these of the job's requests, or all."""
        call = [
            Sequence(job, index, sample, self._max_model_len, self._prefix_caching)
            for index in (range(len(job.requests)) if indices is None else indices)
            for sample in job.requests[index].samples
        ]
        earlier, self._last_arrival = None, self._step.number
        for sequence in call:
            if adapter := self.adapters.get(sequence.request.adapter or ""):
                sequence.use(adapter)
            if sequence.sample_index == sequence.request.samples[0]:
                earlier = (
                    None if sequence.scoring else self._episodes.claim(sequence, self._step.number)
                )
            if earlier:
                sequence.continues, sequence.place = True, earlier.place
                sequence.cache.earlier_tokens = earlier.length - 1
        self.adopt(call)

    def adopt(self, call: list[Sequence]) -> None:
        """Queues waiting sequences as one call: new ones, or those that another has released."""
        self._priorities.assign(call)
        if call and self.jobs:
            first = min(self.running or self.waiting[:1], key=_PRIORITY)
            last = self._last_running() if self.running else first
            self._priorities.overtake(call, first, [last, *self.waiting[:1]])
        for sequence in call:
            unfinished = self.jobs.setdefault(sequence.job, {})
            unfinished[sequence.request_index, sequence.sample_index] = sequence
            insort(self.waiting, sequence, key=_PRIORITY)
        for sequence in call:
            if sequence.request.adapter and sequence.slot < 0:
                self._lacks_adapter(sequence)
            elif not sequence.num_inputs:
                self.finish(sequence, "length")

    def release(self, sequences: list[Sequence]) -> list[Sequence]:
        """Gives up those that have not ended, without their KV. No step may be unrecorded."""
        sequences = [sequence for sequence in sequences if sequence.status is not _FINISHED]
        for sequence in sequences:
            if sequence.status is _RUNNING:
                self._preempt(sequence)
            self._remove(sequence)
            sequence.status = _WAITING
        return sequences

    def stop(self, job: Job, request_index: int, sample_index: int) -> None:
        if sequence := self.jobs.get(job, {}).get((request_index, sample_index)):
            self.finish(sequence, "stop")

    def abort(self, job: Job, adapter: str | None = None) -> int:
        """With `adapter`, only the sequences that use it."""
        unfinished = self.jobs.get(job, {}).values()
        sequences = [each for each in unfinished if adapter in (None, each.request.adapter)]
        for sequence in sequences:
            self.finish(sequence, "abort")
        return len(sequences)

    def cancel(self, job: Job) -> None:
        for sequence in list(self.jobs.get(job, {}).values()):
            self._remove(sequence)

    def schedule(self) -> Step | None:
        step = self._step = Step(self._step.number + 1, bool(self.adapters))
        reach = self._drafts.begin_step(step.number) if self._drafts else 0
        for sequence in [s for s in self.running if s.num_inputs + reach > s.cache.capacity]:
            self._grow(sequence, min(sequence.num_inputs + reach, sequence.max_length - 1))
        for sequence in list(self._prefilling):
            self._prefill(sequence)
        while self.waiting and self._free_rows() and self._admit(first := self.waiting[0]):
            self._prefill(first)
        self.full = bool(self.waiting and self._free_rows())

        decoding = [
            sequence
            for sequence in self.running
            if sequence.last_step != step.number and sequence.num_computed < sequence.num_inputs
        ]
        if self._drafts:
            self._drafts.decode(step, decoding, self._free_rows())
        else:
            step.decode(decoding, self.kv_cache)
        return step if step.tokens else None

    def record(self, step: Step, result: StepResult, version: int) -> None:
        if result.drafts:
            drawing = self._accept_drafts(step, result)
        else:
            drawing = step.drawing
            self.kv_cache.record_routes(step.plan.starts, step.plan.counts, result.routes)
        self.totals.steps += 1
        self.totals.computed_tokens += len(result.routes)
        draws = result.tokens.tolist(), result.logprobs.tolist(), result.support_sizes.tolist()
        tops, before = repeat(None) if result.top is None else result.top, None
        versions: Iterable[int] = repeat(version)
        if self.adapters:
            versions = [version if each.slot < 0 else each.adapter_version for each in drawing]
        for sequence, token, logprob, support, top, drawn_by in zip(
            drawing, *draws, tops, versions, strict=False
        ):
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
            sequence.versions.append(drawn_by)
            sequence.support_sizes.append(support)
            if top is not None:
                sequence.top += top[:, : sequence.sampling.top_logprobs].tobytes()
            if sequence.scoring:
                continue
            self.totals.generated_tokens += 1
            self.totals.accepted_tokens += sequence is before
            before = sequence
            if token in sequence.stops or len(output) == sequence.max_new_tokens:
                if sequence.status is _RUNNING:
                    self.kv_cache.commit_end(sequence.cache, len(sequence.prompt) + len(output) - 1)
                self.finish(sequence, "stop" if token in sequence.stops else "length")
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
        self._completions[sequence.job].append(sequence.completion(reason, error))
        self._remove(sequence)
        if sequence.output and reason != "error" and not sequence.scoring:
            self._episodes.note_end(sequence, self._step.number)

    def reset_cache(self) -> None:
        """Preempts everything and empties the prefix cache. No step may be unrecorded."""
        while self.running:
            self._preempt(self.running[-1])
        self.kv_cache.reset_prefix_cache()
        self._refused = None

    def set_adapter(self, name: str, adapter: LoadedAdapter | None) -> None:
        """Adds, replaces or drops one. No step may be unrecorded.

        Only its own sequences compute their KV again. Nothing can match its old pages any more.
        """
        self.adapters.pop(name, None)
        if adapter:
            self.adapters[name] = adapter
        unfinished = (each for sequences in self.jobs.values() for each in sequences.values())
        for sequence in [each for each in unfinished if each.request.adapter == name]:
            if sequence.status is _RUNNING:
                self._preempt(sequence)
            if adapter:
                sequence.use(adapter)
            else:
                self._lacks_adapter(sequence)
        self._refused = None

    def _lacks_adapter(self, sequence: Sequence) -> None:
        self.finish(sequence, "error", f"the adapter {sequence.request.adapter!r} was dropped")

    def _accept_drafts(self, step: Step, result: StepResult) -> list[Sequence]:
        """Moves each sequence on by its accepted drafts. Returns the owner of each draw."""
        plan, outcome = step.plan.drafts, result.drafts
        assert self._drafts and plan and outcome
        self._drafts.learn(plan, result)
        starts, counts, kept = step.plan.starts.copy(), step.plan.counts.copy(), outcome.kept
        starts[-len(kept) :] += outcome.shifts
        counts[-len(kept) :] = kept
        self.kv_cache.record_routes(starts, counts, result.routes)
        drawing, decoding = step.drawing[: plan.first_draw], step.drawing[plan.first_draw :]
        for sequence, rows, live in zip(
            decoding, kept.tolist(), outcome.live.tolist(), strict=True
        ):
            if sequence.status is not _FINISHED:
                self.totals.drafted_tokens += live - 1
                if rows != 1:
                    sequence.skip(rows - 1)
            drawing += [sequence] * rows
        return drawing

    def _grow(self, sequence: Sequence, num_tokens: int) -> None:
        """Gives it pages for so many tokens. That may preempt it, or those that it outranks."""
        if len(sequence.output) >= sequence.next_turn and sequence.status is _RUNNING:
            self._take_turns(sequence)
        while sequence.status is _RUNNING and sequence.cache.capacity < num_tokens:
            if self.kv_cache.grow(sequence.cache):
                continue
            if len(self.running) > 1 or not self.kv_cache.release_kept():
                self._preempt(self._last_running())

    def _remove(self, sequence: Sequence) -> None:
        """The one way out for every sequence, whatever ended it."""
        unfinished = self.jobs[sequence.job]
        del unfinished[sequence.request_index, sequence.sample_index]
        if not unfinished:
            del self.jobs[sequence.job]
        self._leave(sequence, _FINISHED)
        if self._drafts:
            self._drafts.history.leave(sequence, self._step.number)
        self._refused = None

    def _leave(self, sequence: Sequence, status: SequenceStatus) -> None:
        """Takes a sequence out of the list of its old status."""
        if sequence.status is _RUNNING:
            del self.running[bisect_left(self.running, _PROMPT(sequence), key=_PROMPT)]
            self._prefilling.pop(sequence, None)
            # An episode that has come back once is likely to come back again.
            returns = sequence.continues and status is _FINISHED
            self.kv_cache.free(sequence.cache, self._episodes.keep_steps if returns else 0)
            self._last = None if sequence is self._last else self._last
        else:
            del self.waiting[bisect_left(self.waiting, sequence.priority, key=_PRIORITY)]
        sequence.status = status

    def _start(self, sequence: Sequence) -> None:
        self._leave(sequence, _RUNNING)
        insort(self.running, sequence, key=_PROMPT)
        self._last = self._last and max(self._last, sequence, key=_PRIORITY)
        if self._drafts and not sequence.scoring:
            self._drafts.history.join(sequence)
        if not sequence.num_computed_before:
            self._priorities.note_start(sequence, len(self.jobs))

    def _last_running(self) -> Sequence:
        self._last = self._last or max(self.running, key=_PRIORITY)
        return self._last

    def _free_rows(self) -> int:
        """One row is kept for every running sequence, so that a prefill cannot starve them."""
        to_come = len(self.running) - self._step.num_sequences
        return self._max_tokens - len(self._step.tokens) - to_come

    def _spare_room(self, running: int) -> int:
        """What a newcomer must leave: room for the others to grow."""
        total = self.kv_cache.total_tokens // self.kv_cache.page_size
        return min(2 * running, total // 32)

    def _admit(self, sequence: Sequence) -> bool:
        """It may preempt those that it outranks."""
        number = self._step.number
        if sequence.last_step == number:  # Just preempted: its newest token is not recorded yet.
            return False
        if self.kv_cache.should_wait(sequence.cache):
            return False
        spare = self._spare_room(len(self.running))
        refused, room = self._refused or (None, 0)
        if sequence is refused and self.kv_cache.room - spare <= room:
            return False
        if sequence.scoring:  # It starts again, so that it has one weight version.
            del sequence.output[:], sequence.logprobs[:], sequence.versions[:], sequence.top[:]
        elif sequence.output:
            self._save_routes(sequence, prefilled=True)

        outranks = not self.running or sequence.priority < self._last_running().priority
        while not self._allocate(sequence, 0 if outranks else spare):
            if not self.running:
                self.kv_cache.release_kept()
                continue
            last = self._last_running()
            if last.priority < sequence.priority:
                self._refused = sequence, self.kv_cache.room - spare
                return False
            if last.last_step == number:  # This step writes its pages.
                return False
            self._preempt(last)
        self._start(sequence)
        return True

    def _allocate(self, sequence: Sequence, spare: int) -> bool:
        if len(self.running) == self._max_running:
            return False
        # Rows that draw are computed, since the cache holds no logits.
        reusable = min(sequence.first_draw + len(sequence.output), sequence.num_inputs - 1)
        cached = self.kv_cache.allocate(sequence.cache, sequence.num_inputs, reusable, spare)
        if cached is None:
            return False
        sequence.num_computed = cached
        if not sequence.output:
            sequence.cached_tokens = cached
        self.totals.cached_tokens += cached
        return True

    def _prefill(self, sequence: Sequence) -> None:
        start = sequence.num_computed
        end = min(sequence.num_inputs, start + 1 + self._free_rows())
        if end < sequence.num_inputs:
            self._prefilling[sequence] = None
        else:
            self._prefilling.pop(sequence, None)
        self.totals.recomputed_tokens += max(min(end, sequence.num_computed_before) - start, 0)
        self._step.prefill(sequence, end)
        if end >= sequence.cache.next_commit:
            self.kv_cache.commit(sequence.cache, end)
        if end == len(sequence.prompt) and not sequence.output:
            self._fork(sequence)

    def _fork(self, leader: Sequence) -> None:
        """Those that wait right behind it with the same prompt draw from its last row too."""
        first, last = bisect_left(self.waiting, leader.priority, key=_PRIORITY), leader
        while first < len(self.waiting) and (sibling := self.waiting[first]).can_fork(leader):
            running = len(self.running)
            room = self.kv_cache.room - self.kv_cache.fork_cost(leader.cache)
            if running == self._max_running or room <= self._spare_room(running):
                break
            self.kv_cache.fork(leader.cache, sibling.cache)
            sibling.num_computed = leader.num_computed
            if sibling.request is last.request:
                sibling.prefill, sibling.cached_tokens = last.prefill, last.cached_tokens
            else:
                sibling.cached_tokens = leader.num_computed - 1  # As much as a cache could hold.
                self.totals.cached_tokens += sibling.cached_tokens
            self._start(last := sibling)
            self._step.fork(sibling)

    def _take_turns(self, sequence: Sequence) -> None:
        """Near the end of a batch, a sequence goes to the back whenever its output has doubled.

        Otherwise the last to start would run on alone, in steps that cost nearly as much as full
        ones. All its turns together recompute less than twice its length.
        """
        sequence.next_turn *= 2
        quiet = self._step.number - self._last_arrival >= FIRST_TURN // 2
        if quiet and 0 < len(self.waiting) <= 2 * len(self.running):
            del self.running[bisect_left(self.running, _PROMPT(sequence), key=_PROMPT)]
            sequence.priority = self._priorities.postponed(sequence)
            insort(self.running, sequence, key=_PROMPT)
            self._last = self._refused = None

    def _preempt(self, sequence: Sequence) -> None:
        self._leave(sequence, _WAITING)
        insort(self.waiting, sequence, key=_PRIORITY)
        sequence.num_computed_before = max(sequence.num_computed_before, sequence.num_computed)
        sequence.num_computed, sequence.last_step = 0, self._step.number
        self.totals.preemptions += 1

    def _save_routes(self, sequence: Sequence, prefilled: bool) -> None:
        """Copies the routes behind the sequence's new tokens into its record.

        Rows saved earlier stand, even if newer weights have since routed those tokens otherwise.
        """
        if not sequence.wants_routes:
            return
        first = sequence.first_draw
        if prefilled and sequence.prefill.routes is None:
            sequence.prefill.routes = self.kv_cache.routes(
                sequence.cache, sequence.routes_from, first
            )
        start, end = first + sum(map(len, sequence.routes)), first + len(sequence.output)
        if start < end or not sequence.routes:
            sequence.routes.append(self.kv_cache.routes(sequence.cache, start, end))
