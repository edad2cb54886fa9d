"""The step loop. It owns one thread; everything else reaches it as a command between steps."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np
import torch

from sampler.api import EngineInfo, EngineStatus, Job, TokenDelta
from sampler.cache.manager import KVCacheManager
from sampler.cache.routes import RouteStore
from sampler.engine.placer import Placer
from sampler.engine.rebalancer import Rebalancer
from sampler.errors import NotServingError, UnavailableError
from sampler.executor.startup import describe_platform, start_executor
from sampler.model.checkpoint import Checkpoint
from sampler.options import EngineOptions
from sampler.scheduling.draft_budget import DraftBudget, StepCosts
from sampler.scheduling.drafts import Drafts
from sampler.scheduling.owners import TIMING_SECONDS, Owners
from sampler.scheduling.plan import Routes, Step
from sampler.scheduling.scheduler import Scheduler
from sampler.weight_sync.adapters import EngineAdapters
from sampler.weight_sync.engine import EngineWeights
from sampler.worker.runner import Launched
from sampler_kernels.operands import PAGE
from sampler_specs.computation import describe_computation

T = TypeVar("T")

log = logging.getLogger(__name__)


class Engine:
    """An `EngineClient` in this process."""

    def __init__(self, options: EngineOptions) -> None:
        checkpoint = Checkpoint(options.model)
        self.options, self.spec = options, (spec := checkpoint.spec)
        self.executor = start_executor(options, checkpoint, follower="sampler.engine.follower")
        self.runner = runner = self.executor.runner
        auto_drafts = runner.limits.drafts and not options.draft_tokens
        costs = self.executor.collective_rpc(runner.measure_steps) if auto_drafts else None
        self.owners = Owners([self._new_scheduler(costs) for _ in range(runner.owners)])
        computation = describe_computation(checkpoint.config)
        self.adapters = EngineAdapters(self.executor, self.call, self.owners.set_adapter)
        self.weights = EngineWeights(self.executor, self.post, computation, self.adapters)
        self.info = EngineInfo(
            folder=str(checkpoint.folder),
            vocab_size=spec.vocab_size,
            eos_token_ids=spec.eos_token_ids,
            max_model_len=runner.limits.length,
            max_running=runner.owners * runner.limits.draws,
            kv_tokens=runner.kv_cache.num_tokens,
            num_experts=spec.num_experts,
            moe_layers=len(spec.moe_layers),
            has_experts=[layer in spec.moe_layers for layer in range(spec.layers)],
            top_k=spec.top_k,
            platform=describe_platform(runner.device),
            weights=self.weights.info,
            max_adapters=options.max_adapters,
            max_adapter_rank=options.max_adapter_rank,
        )
        self.crashed: Future[BaseException] = Future()
        self.control = ThreadPoolExecutor(1, "control", self._use_side_stream)
        self.placer = Placer(self)
        self.observers: list[Callable[[Routes], None]] = []
        """Each is shown every step's routes, on the step loop. Change the list only there."""
        self._in_flight: tuple[list[Step | None], Launched] | None = None
        self._suspended = False
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._closed = threading.Event()
        self._stopped: Future[None] = Future()
        threading.Thread(target=self._run, name="step loop", daemon=True).start()
        self.executor.watchdog.arm(options.rank_timeout, self._crash)
        if runner.owners > 1:
            self._time_ranks()
        if options.rebalance_seconds:
            rebalancer = Rebalancer(self.placer, options.rebalance_seconds)
            threading.Thread(target=rebalancer.run, args=[self._closed], daemon=True).start()

    def submit(self, job: Job) -> None:
        self.check_alive()
        self._commands.put(partial(self.owners.add, job))

    def stop(self, job: Job, deltas: Sequence[TokenDelta]) -> None:
        for delta in deltas:
            stop = partial(self.owners.stop, job, delta.request_index, delta.sample_index)
            self._commands.put(stop)

    def abort_job(self, job: Job) -> None:
        self._commands.put(partial(self.owners.abort, job))

    def cancel(self, job: Job) -> None:
        self._commands.put(partial(self.owners.cancel, job))

    def abort(self, adapter: str | None = None) -> int:
        def abort_all() -> int:
            count = sum(self.owners.abort(job, adapter) for job in self.owners.jobs)
            self.owners.deliver()
            return count

        return self.call(abort_all)

    def suspend(self) -> None:
        def vacate() -> None:
            self._suspended = True
            for scheduler in self.owners.schedulers:
                scheduler.reset_cache()

        self.call(vacate)

    def resume(self) -> None:
        self.call(partial(setattr, self, "_suspended", False))

    def call(self, action: Callable[[], T]) -> T:
        """Runs `action` on the step loop, with no step in flight, and waits for it."""
        return self.post(action)()

    def post(self, action: Callable[[], T]) -> Callable[[], T]:
        """As `call`, but returns at once, with a function that waits for the result."""
        outcome: Future[T] = Future()

        def run() -> None:
            self._record()
            try:
                outcome.set_result(action())
            except Exception as error:
                outcome.set_exception(error)

        def result() -> T:
            endings: list[Future[Any]] = [outcome, self._stopped, self.crashed]
            if outcome not in wait(endings, return_when=FIRST_COMPLETED).done:
                self.check_alive()
            return outcome.result()

        self._commands.put(run)
        return result

    def check_alive(self) -> None:
        if self.crashed.done():
            raise UnavailableError(f"the engine has crashed: {self.crashed.result()!r}")
        if self._closed.is_set():
            raise UnavailableError("the engine has stopped")

    def status(self) -> EngineStatus:
        schedulers, decoder, device = (
            self.owners.schedulers,
            self.runner.decoder,
            self.runner.device,
        )
        return EngineStatus(
            model=self.options.model,
            device=device.type,
            dtype=self.info.weights.dtype,
            expert_dtype=decoder.weights.expert_format.dtype_name(decoder.weights.norm.dtype),
            moe_backend=decoder.kernels.moe_name,
            attention_backend=decoder.kernels.attention_name,
            bit_exact=decoder.kernels.exact and device.type == "cuda",
            weight_version=self.weights.version,
            running=sum(len(each.running) for each in schedulers),
            waiting=sum(len(each.waiting) for each in schedulers),
            kv_tokens=sum(each.kv_cache.total_tokens for each in schedulers),
            kv_tokens_used=sum(each.kv_cache.used_tokens for each in schedulers),
            **vars(self.owners.totals),
        )

    def rank_speeds(self) -> dict[int, list[float]]:
        with suppress(NotServingError, MemoryError):
            return {0: self.placer.rank_speeds()}
        return {}

    def close(self) -> None:
        self._closed.set()
        self._commands.put(lambda: None)  # Wakes an idle loop.
        self.control.shutdown()
        # After a crash, the loop may be stuck in a collective with a rank that has failed.
        endings: list[Future[Any]] = [self._stopped, self.crashed]
        wait(endings, return_when=FIRST_COMPLETED)
        self.executor.close(orderly=not self.crashed.done())

    def _new_scheduler(self, costs: StepCosts | None) -> Scheduler:
        spec, limits, pool = self.spec, self.runner.limits, self.runner.kv_cache
        routes = RouteStore(PAGE, len(spec.moe_layers), spec.top_k, spec.num_experts)
        kv_cache = KVCacheManager(pool.layout.groups, pool.num_pages, PAGE, routes, pool.recurrent)
        budget = DraftBudget(limits.drafts, costs)
        draws = self.runner.graph_draws if costs else limits.rows
        return Scheduler(
            kv_cache,
            max_running=limits.draws,
            max_tokens=limits.rows,
            max_model_len=limits.length,
            prefix_caching=self.options.prefix_cache,
            drafts=Drafts(budget, kv_cache, draws) if limits.drafts else None,
        )

    def _time_ranks(self) -> None:
        """Sets their first shares of the sequences."""
        try:
            log.info("The ranks' speeds: %s", np.round(self.placer.rank_speeds(TIMING_SECONDS), 2))
        except MemoryError as error:
            log.warning("The ranks get equal shares, since they could not be timed: %s", error)

    def _use_side_stream(self) -> None:
        """So that a transfer that waits for the trainer does not hold up generation."""
        if self.runner.device.type == "cuda":
            torch.cuda.set_device(self.runner.device)
            torch.cuda.set_stream(torch.cuda.Stream(self.runner.device))

    def _crash(self, error: BaseException) -> None:
        with suppress(InvalidStateError):  # The first cause stands.
            self.crashed.set_result(error)

    def _run(self) -> None:
        try:
            if self.runner.device.type == "cuda":
                torch.cuda.set_device(self.runner.device)
            while not (self._closed.is_set() or self.crashed.done()):
                self._step()
                self._run_commands()
        except BaseException as error:
            self._crash(error)
        self._stopped.set_result(None)

    def _step(self) -> None:
        """Launches the next step, then records the one before it while the device works."""
        steps = [] if self._suspended else self.owners.schedule(self._record)
        plans = [step.plan if step else None for step in steps]
        launched = (steps, self.executor.launch(plans)) if any(steps) else None
        self._record()
        self._in_flight = launched

    def _record(self) -> None:
        if self._in_flight:
            (steps, launched), self._in_flight = self._in_flight, None
            results = self.executor.results(launched)
            self.owners.record(steps, results, self.weights.version)
            for observe in self.observers:
                observe(np.concatenate([result.routes for result in results]))
        self.owners.deliver()

    def _run_commands(self) -> None:
        """Runs the commands that have come. With nothing to compute, it waits for one."""
        if not self._in_flight and (self._suspended or not self.owners.jobs):
            self._commands.get()()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
