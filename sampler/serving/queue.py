"""The open calls: how much work they may queue, and how much they may leave unread.

Everything here runs on the event loop.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import grpc

from sampler.serving.limits import MAX_OPEN_CALLS, QueueLimits, at_most
from sampler_protos.errors import SamplerError

Result = TypeVar("Result")

# A call that is blocked on its client holds one batch, which cannot be taken from it.
_BATCH_BYTES = 8 * 2**20


class CallQueue(Generic[Result]):
    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._calls: set[Call[Result]] = set()
        self.rollouts = 0
        self.tokens = 0
        self.unread_bytes = 0

    @contextmanager
    def admit(self, sizes: Sequence[int], n: int) -> Iterator["Call[Result]"]:
        """Opens a call for `n` results per prompt, of up to `sizes[prompt]` tokens each."""
        limits, rollouts, tokens = self._limits, len(sizes) * n, sum(sizes) * n
        at_most("rollouts in one call", rollouts, limits.max_queued_rollouts)
        at_most("tokens in one call", tokens, limits.max_queued_tokens)
        for what, held, wanted, limit in (
            ("open calls", len(self._calls), 1, MAX_OPEN_CALLS),
            ("queued rollouts", self.rollouts, rollouts, limits.max_queued_rollouts),
            ("queued tokens", self.tokens, tokens, limits.max_queued_tokens),
        ):
            if held + wanted > limit:
                raise SamplerError(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"the queue is full: {held} {what} and {wanted} more is over the limit of "
                    f"{limit}; try again when earlier calls have finished",
                )
        call = Call(self, sizes, n)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)
            call.fail(SamplerError(grpc.StatusCode.CANCELLED, "the call has ended"))

    def fail_all(self, code: grpc.StatusCode, message: str) -> None:
        for call in self._calls:
            call.fail(SamplerError(code, message))

    def drop_slow_readers(self) -> None:
        """While too much lies unread, fails the call whose results have lain longest."""
        limit, patience = self._limits.max_unread_bytes, self._limits.reader_patience
        if self.unread_bytes <= limit:
            return
        for call in sorted(self._calls, key=lambda call: call.unread_since):
            waited = time.monotonic() - call.unread_since
            if self.unread_bytes <= limit or waited < patience:
                break
            message = (
                f"this call's results lay unread for {waited:.0f} s while the server held over "
                f"{limit} unread bytes, so the rest were dropped"
            )
            call.fail(SamplerError(grpc.StatusCode.RESOURCE_EXHAUSTED, message))


class Call(Generic[Result]):
    """The results of one call, from when they finish until its client takes them."""

    def __init__(self, queue: CallQueue[Result], sizes: Sequence[int], n: int) -> None:
        self.cancel_work: Callable[[], None] = lambda: None
        self._queue = queue
        self._sizes = sizes
        self._rollouts = self._tokens = self._unread_bytes = 0
        self._unread: deque[tuple[float, int, Result]] = deque()
        self._changed = asyncio.Event()
        self._error: SamplerError | None = None
        self._count(rollouts=len(sizes) * n, tokens=sum(sizes) * n)

    @property
    def unread_since(self) -> float:
        return self._unread[0][0] if self._unread else math.inf

    def put(self, result: Result, prompt_index: int, nbytes: int) -> None:
        if self._error is None:
            self._unread.append((time.monotonic(), nbytes, result))
            self._count(rollouts=-1, tokens=-self._sizes[prompt_index], unread_bytes=nbytes)
            self._changed.set()

    async def take(self) -> list[Result]:
        """Waits for some results. Returns none once all have been taken."""
        while self._rollouts and not self._unread:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        batch, taken = [], 0
        while self._unread and taken < _BATCH_BYTES:
            _, nbytes, result = self._unread.popleft()
            batch.append(result)
            taken += nbytes
        self._count(unread_bytes=-taken)
        return batch

    def fail(self, error: SamplerError) -> None:
        """Frees all that the call holds, at once; its reader learns of `error` when it returns."""
        if self._error:
            return
        self._error = error
        if self._rollouts:
            self.cancel_work()
        self.cancel_work = lambda: None  # The work refers back to this call.
        self._unread.clear()
        self._count(-self._rollouts, -self._tokens, -self._unread_bytes)
        self._changed.set()

    def _count(self, rollouts: int = 0, tokens: int = 0, unread_bytes: int = 0) -> None:
        self._rollouts += rollouts
        self._tokens += tokens
        self._unread_bytes += unread_bytes
        self._queue.rollouts += rollouts
        self._queue.tokens += tokens
        self._queue.unread_bytes += unread_bytes
