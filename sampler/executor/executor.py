"""Runs steps and methods on every rank. Rank 0 announces each one, and the others follow."""

import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar

from sampler.distributed import SHARED_ERRORS
from sampler.errors import RankError
from sampler.executor.launch import RankInfo
from sampler.executor.watchdog import Watchdog
from sampler.scheduling.plan import DraftResult, StepPlan, StepResult
from sampler.worker.runner import Launched, ModelRunner

T = TypeVar("T")

_RPC_TIMEOUTS = 20
"""A method may copy all of the weights to the host, or capture every graph."""


class Executor:
    """With several ranks, use it from one thread: collectives must come in one order on all."""

    def __init__(self, rank: RankInfo, watchdog: Watchdog, runner: ModelRunner) -> None:
        self.size, self.watchdog, self.runner = rank.size, watchdog, runner
        self._rank, self._group = rank, runner.group
        self._checksums: deque[int] = deque()
        """Of the step results that have not been compared with rank 0's yet."""
        self._newest: Launched | None = None

    def launch(self, plans: list[StepPlan | None]) -> Launched:
        """Takes a plan for each of the runner's owners."""
        with self._watched("a step"):
            self._group.broadcast_object(["step", [plans, list(self._checksums)]])
            self._checksums.clear()
            self._newest = self.runner.launch(*plans)
            return self._newest

    def results(self, launched: Launched) -> list[StepResult]:
        """One for each plan. The other ranks send theirs after the next announcement."""
        if self.runner.owners == 1:
            return [self._result(launched)]
        with self._watched("a step"):
            if launched is self._newest:
                self._group.broadcast_object(["results", []])
            return [launched.result(), *map(_step_result, self._group.collect())]

    def collective_rpc(self, method: Callable[..., T], *args: Any, **local: Any) -> T:
        """Calls `method` here, and its namesake on the other ranks. Returns rank 0's result.

        `args` must be plain data. Keyword arguments stay on rank 0. One of SHARED_ERRORS on any
        rank is raised here; any other error ends the server.
        """
        with self._watched(method.__name__, _RPC_TIMEOUTS):
            self._group.broadcast_object([method.__qualname__, args])
            return self._group.agree(partial(method, *args, **local))

    def follow(self, *targets: object) -> None:
        """The loop of every rank but 0. `collective_rpc` may call the methods of `targets`."""
        by_class = SimpleNamespace(**{type(target).__name__: target for target in targets})
        in_flight: Launched | None = None
        while True:
            name, args = self._group.broadcast_object()
            launched = self.runner.launch(*args[0]) if name == "step" else None
            if in_flight:
                result = self._result(in_flight)
                if self.runner.owners > 1 and name != "stop":
                    self._group.collect(result)
            in_flight = launched
            if name == "stop":
                return self.runner.release()
            if name == "results":
                continue
            if name != "step":
                with suppress(*SHARED_ERRORS):  # Rank 0 has them too.
                    self._group.agree(partial(attrgetter(name)(by_class), *args))
            elif any(theirs != self._checksums.popleft() for theirs in args[1]):
                raise RuntimeError(
                    "this rank's routes or tokens differ from rank 0's; "
                    "all ranks need the same checkpoint, hardware and libraries"
                )

    def close(self, orderly: bool) -> None:
        if orderly:
            with suppress(RankError), self._watched("stopping"):
                self._group.broadcast_object(["stop", []])
                self.runner.release()
                self.watchdog.leave()
        elif self.size > 1:
            self.watchdog.fail("the engine has crashed")
        self._rank.reap_children()

    def _result(self, launched: Launched) -> StepResult:
        with self._watched("a step"):
            result = launched.result()
        if self.size > self.runner.owners:  # Each rank routes and draws the same rows for itself.
            self._checksums.append(zlib.crc32(result.tokens.tobytes() + result.routes.tobytes()))
        return result

    def _watched(self, task: str, timeouts: int = 1) -> AbstractContextManager[None]:
        """One rank has no other to wait for, and spares its steps the cost."""
        return self._with_deadline(task, timeouts) if self.size > 1 else nullcontext()

    @contextmanager
    def _with_deadline(self, task: str, timeouts: int) -> Iterator[None]:
        try:
            with self.watchdog.deadline(task, timeouts * self.watchdog.timeout):
                yield
        except SHARED_ERRORS:
            raise
        except Exception as error:
            raise self.watchdog.explain(error)  # noqa: B904


def _step_result(fields: list[Any]) -> StepResult:
    """Named tuples arrive as lists."""
    result = StepResult(*fields)
    return result._replace(drafts=result.drafts and DraftResult(*result.drafts))
