"""The step loop. It owns one thread; everything else reaches it as a command between steps."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch

from sampler.errors import NotServingError
from sampler.model.checkpoint import Checkpoint
from sampler.options import EngineOptions
from sampler.runtime.ranks.runner import LeadRunner
from sampler.runtime.ranks.startup import start_ranks
from sampler.runtime.runner import Launched
from sampler.scheduling.admission import Capacity
from sampler.scheduling.pages import PagePool
from sampler.scheduling.plan import Step
from sampler.scheduling.requests import Completion, FinishReason, Request
from sampler.scheduling.route_log import RouteLog
from sampler.scheduling.scheduler import Scheduler
from sampler.scheduling.sequence import Job, Routes
from sampler.status import EngineStatus
from sampler_kernels.operands import PAGE

__all__ = ["Engine", "Job"]

T = TypeVar("T")


class _Command(NamedTuple):
    action: Callable[[], Any]
    outcome: "Future[Any] | None"
    """Present if the action must wait until no step is in flight, and may raise."""


class Engine:
    """Every public method may be called from any thread."""

    def __init__(self, options: EngineOptions) -> None:
        checkpoint = Checkpoint(options.model)
        self.options = options
        self.spec = spec = checkpoint.spec
        self.folder = checkpoint.folder
        self.runner = start_ranks(options, checkpoint)
        limits, pages = self.runner.limits, self.runner.pages
        self.scheduler = Scheduler(
            PagePool(pages, PAGE),
            RouteLog(pages, PAGE, len(spec.moe_layers), spec.top_k, spec.num_experts),
            max_running=limits.draws,
            max_tokens=limits.rows,
            cache=options.prefix_cache,
        )
        self._capacity = Capacity(
            vocab_size=spec.vocab_size,
            max_model_len=limits.length,
            kv_tokens=pages * PAGE,
            num_experts=spec.num_experts,
            moe_layers=len(spec.moe_layers),
            top_k=spec.top_k,
        )
        self.weight_version = 0
        self.crashed: Future[BaseException] = Future()
        self.observers: list[Callable[[Routes], None]] = []
        """Each is shown every step's routes, on the step loop. Change the list only there."""
        self._in_flight: tuple[Step, Launched] | None = None
        self._refusal: str | None = None
        self._suspended = False
        self._parked: list[Job] | None = None
        """While new work is held back, the jobs that came."""
        self._drain_waiters: list[Future[None]] = []
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._door = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="step loop", daemon=True)
        self._thread.start()
        if isinstance(self.runner, LeadRunner):
            self.runner.group.watch.arm(options.rank_timeout, self._crash)

    def submit(
        self, requests: Sequence[Request], deliver: Callable[[list[Completion]], None]
    ) -> Job:
        """Start all of the requests or none. `deliver` runs on the step loop: keep it short."""
        if self._refusal is not None:
            raise NotServingError(self._refusal)
        for index, request in enumerate(requests):
            self._capacity.check(index, request)
        job = Job(deliver)
        for index, request in enumerate(requests):
            job.add(index, request, self._capacity.max_model_len)
        with self._door:  # A job must not slip in after `refuse` and the `abort` that follows it.
            if self._closed or self._refusal is not None:
                raise NotServingError(self._refusal or "the engine has stopped")
            self._commands.put(_Command(partial(self._accept, job), None))
        return job

    def cancel(self, job: Job) -> None:
        """Free what is left of the job, and deliver none of that."""

        def drop() -> None:
            if job.unfinished:
                for sequence in list(job.unfinished.values()):
                    self.scheduler.drop(sequence)
                self.scheduler.purge_waiting()
                if self._parked and job in self._parked:
                    self._parked.remove(job)

        self._post(drop)

    def stop(
        self, job: Job, request_index: int, sample_index: int, reason: FinishReason = "stop"
    ) -> None:
        """End one sample, if it has not ended yet."""

        def finish() -> None:
            if sequence := job.unfinished.get((request_index, sample_index)):
                was_waiting = not sequence.pages
                self.scheduler.finish(sequence, reason)
                if was_waiting:
                    self.scheduler.purge_waiting()

        self._post(finish)

    def abort(self) -> "Future[int]":
        """End every sequence with "abort" and deliver what it has; the result is their count."""

        def finish_all() -> int:
            parked = [s for job in self._parked or () for s in job.unfinished.values()]
            sequences = [*self.scheduler.running, *self.scheduler.waiting, *parked]
            for sequence in sequences:
                self.scheduler.finish(sequence, "abort")
            self.scheduler.purge_waiting()
            self._deliver()
            return len(sequences)

        return self.call(finish_all)

    def call(self, action: Callable[[], T]) -> "Future[T]":
        """Run `action` on the step loop, with no step in flight."""
        outcome: Future[T] = Future()
        if not self._post(action, outcome):
            outcome.set_exception(NotServingError("the engine has stopped"))
        return outcome

    def hold(self) -> "Future[None]":
        """Park later jobs until `resume`. The future resolves when all earlier ones have ended."""
        drained: Future[None] = Future()

        def start() -> None:
            self._parked = self._parked or []
            self._drain_waiters.append(drained)

        if not self._post(start):
            drained.set_exception(NotServingError("the engine has stopped"))
        return drained

    def suspend(self) -> "Future[None]":
        """Run no step until `resume`, and keep nothing in the KV pool. Records are kept."""

        def vacate() -> None:
            self._suspended = True
            self.scheduler.forget_kv()

        return self.call(vacate)

    def resume(self) -> "Future[None]":
        """Undo `hold` and `suspend`. Preempted sequences recompute their KV."""

        def proceed() -> None:
            parked, self._parked, self._suspended = self._parked, None, False
            for job in parked or ():
                self.scheduler.add(job)
            while self._drain_waiters:
                self._drain_waiters.pop().cancel()

        return self.call(proceed)

    def refuse(self, reason: str | None) -> None:
        """While there is a reason, `submit` raises it."""
        with self._door:
            self._refusal = reason

    def status(self) -> EngineStatus:
        scheduler, kernels = self.scheduler, self.runner.decoder.kernels
        pool, parked = scheduler.pool, list(self._parked or ())
        weights = self.runner.weights
        return EngineStatus(
            model=self.options.model,
            device=self.runner.device.type,
            dtype=str(weights.norm.dtype).removeprefix("torch."),
            expert_dtype=weights.expert_format.dtype_name(weights.norm.dtype),
            moe_backend=kernels.moe_name,
            attention_backend=kernels.attention_name,
            bit_exact=kernels.exact and self.runner.device.type == "cuda",
            max_model_len=self._capacity.max_model_len,
            weight_version=self.weight_version,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(len(job.unfinished) for job in parked),
            kv_tokens=pool.count * PAGE,
            kv_tokens_used=(pool.count - pool.available) * PAGE,
            **asdict(scheduler.totals),
        )

    def close(self) -> None:
        self._post(self._shut_door)
        # The step loop may be stuck in a collective with a rank that has failed.
        while self._thread.is_alive() and not self.crashed.done():
            self._thread.join(0.1)
        if isinstance(self.runner, LeadRunner):
            self.runner.close(orderly=not self.crashed.done())

    def _post(self, action: Callable[[], Any], outcome: "Future[Any] | None" = None) -> bool:
        with self._door:
            if not self._closed:
                self._commands.put(_Command(action, outcome))
            return not self._closed

    def _shut_door(self) -> None:
        with self._door:
            self._closed = True

    def _crash(self, error: BaseException) -> None:
        self._shut_door()
        with suppress(InvalidStateError):  # The first cause stands.
            self.crashed.set_result(error)

    def _accept(self, job: Job) -> None:
        if self._parked is None:
            self.scheduler.add(job)
        else:
            self._parked.append(job)

    def _run(self) -> None:
        try:
            if self.runner.device.type == "cuda":
                torch.cuda.set_device(self.runner.device)
            while not self._closed:
                self._step()
                self._obey()
        except BaseException as error:
            self._crash(error)
        finally:
            self._shut_door()
            left = [self._commands.get().outcome for _ in range(self._commands.qsize())]
            for outcome in (*left, *self._drain_waiters):
                if outcome and outcome.set_running_or_notify_cancel():
                    outcome.set_exception(NotServingError("the engine has stopped"))

    def _step(self) -> None:
        """Launch the next step, then record the one before it while the device works."""
        if self.scheduler.short_of_pages():
            self._settle()
        step = None if self._suspended else self.scheduler.schedule()
        launched = (step, self.runner.launch(step.plan())) if step else None
        self._settle()
        self._in_flight = launched

    def _settle(self) -> None:
        if self._in_flight:
            (step, launched), self._in_flight = self._in_flight, None
            result = launched.result()
            self.scheduler.record(step, launched.plan, result, self.weight_version)
            for observe in self.observers:
                observe(result.routes)
        self._deliver()

    def _deliver(self) -> None:
        for job, completions in self.scheduler.take_ended().items():
            job.deliver(completions)

    def _obey(self) -> None:
        """Run the commands that have come; with nothing to compute, wait for one."""
        has_work = self.scheduler.running or self.scheduler.waiting
        while self._drain_waiters and not has_work:
            if (waiter := self._drain_waiters.pop()).set_running_or_notify_cancel():
                waiter.set_result(None)
        idle = not self._in_flight and (self._suspended or not has_work)
        for _ in range(max(self._commands.qsize(), idle)):
            action, outcome = self._commands.get()
            if outcome is None:
                action()
            elif outcome.set_running_or_notify_cancel():
                self._execute(action, outcome)

    def _execute(self, action: Callable[[], T], outcome: "Future[T]") -> None:
        try:
            self._settle()
        except BaseException:
            outcome.set_exception(NotServingError("the engine has stopped"))
            raise
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)
