"""The open calls: how much work they may queue, and how much they may leave unread.

Everything here runs on the event loop.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sampler.api import Completion
from sampler.errors import AbortedError, OverloadedError
from sampler.frontend.limits import MAX_OPEN_CALLS, QueueLimits, at_most

# A call that is blocked on its client holds one batch, which cannot be taken from it.
_BATCH_BYTES = 8 * 2**20


class CallQueue:
    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._calls: set[Call] = set()
        self.rollouts = 0
        self.tokens = 0
        self.unread_bytes = 0

    @property
    def submitted_rollouts(self) -> int:
        """The unfinished ones that have been tokenized and checked. Any thread may ask."""
        return sum(call.rollouts for call in self._calls.copy() if call.release_work)

    @contextmanager
    def admit(self, sizes: Sequence[int], n: int) -> Iterator["Call"]:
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
                raise OverloadedError(
                    f"the queue is full: {held} {what} and {wanted} more is over the limit of "
                    f"{limit}; try again when earlier calls have finished"
                )
        call = Call(self, sizes, n)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)
            call.fail(AbortedError("the call has ended"))

    def fail_all(self, error: Exception) -> None:
        for call in self._calls:
            call.fail(error)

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
            call.fail(OverloadedError(message))


class Call:
    """The results of one call, from when they finish until its client takes them."""

    def __init__(self, queue: CallQueue, sizes: Sequence[int], n: int) -> None:
        self.release_work: Callable[[], None] | None = None
        """Called once, when every result is in or the call has failed."""
        self._queue = queue
        self._sizes = sizes
        self.rollouts = self._tokens = self._unread_bytes = 0
        self._unread: deque[tuple[float, int, Completion]] = deque()
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self._count(rollouts=len(sizes) * n, tokens=sum(sizes) * n)

    @property
    def unread_since(self) -> float:
        return self._unread[0][0] if self._unread else math.inf

    def put(self, completions: list[Completion]) -> None:
        for completion in [] if self._error else completions:
            nbytes, tokens = _size_in_memory(completion), self._sizes[completion.request_index]
            self._unread.append((time.monotonic(), nbytes, completion))
            self._count(rollouts=-1, tokens=-tokens, unread_bytes=nbytes)
        self._changed.set()

    async def take(self) -> list[Completion]:
        """Waits for some results. Returns none once all have been taken."""
        while self.rollouts and not self._unread:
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

    def fail(self, error: Exception) -> None:
        """Frees all that the call holds, at once; its reader learns of `error` when it returns."""
        if self._error:
            return
        self._error = error
        self._unread.clear()
        self._count(-self.rollouts, -self._tokens, -self._unread_bytes)
        self._changed.set()

    def _count(self, rollouts: int = 0, tokens: int = 0, unread_bytes: int = 0) -> None:
        self.rollouts += rollouts
        self._tokens += tokens
        self._unread_bytes += unread_bytes
        self._queue.rollouts += rollouts
        self._queue.tokens += tokens
        self._queue.unread_bytes += unread_bytes
        if self.release_work and not self.rollouts:
            self.release_work()
            self.release_work = None  # The work refers back to this call.


def _size_in_memory(completion: Completion) -> int:
    """An upper bound: routes that a group shares count for each of its samples."""
    arrays = completion.prompt_routes, completion.routes
    routes = sum(array.nbytes for array in arrays if array is not None)
    return routes + 20 * len(completion.token_ids) + 1000
