"""The open calls: how much work they may queue, and how much they may leave unread.

Everything here runs on the event loop.
"""

import asyncio
import math
import operator
import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from sampler.api import Completion
from sampler.errors import AbortedError, OverloadedError
from sampler.frontend.limits import MAX_OPEN_CALLS, QueueLimits, at_most, require
from sampler.host_memory import free_host_bytes
from sampler_protos.clock import Stopwatch

T = TypeVar("T")

# A smaller burst delays `status` by little, and the engine should start on its first calls.
_BURST_CALLS, _BURST_GAP_SECONDS = 512, 0.01
# A call that is blocked on its client holds one batch, which cannot be taken from it.
_BATCH_BYTES = 8 * 2**20
_EARLY_ABORTS = 2**16


class CallQueue:
    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._calls: set[Call] = set()
        self.held: Counter[str] = Counter()
        """Over all calls: "rollouts", "tokens", "bytes" of requests, and "unread_bytes"."""
        self.most = {
            "rollouts": limits.max_queued_rollouts,
            "tokens": limits.max_queued_tokens,
            "bytes": limits.max_queued_bytes or free_host_bytes() // 3,
        }
        self.clock = Stopwatch()
        self.stages = defaultdict[int, asyncio.Semaphore](lambda: asyncio.Semaphore(4))
        """Room for each call's first `prepare`, its second, and so on."""
        self.preparing = 0
        self.newest: Call | None = None
        self._named: dict[str, Call] = {}
        self._early_aborts: OrderedDict[str, None] = OrderedDict()
        """Call ids that were aborted while no open call had them. Their calls may yet arrive."""

    @property
    def submitted_rollouts(self) -> int:
        """The unfinished ones that have been tokenized and checked. Any thread may ask."""
        return sum(call.held["rollouts"] for call in self._calls.copy() if call.release_work)

    @contextmanager
    def open(self) -> Iterator["Call"]:
        _check_room("open calls", len(self._calls), 1, MAX_OPEN_CALLS)
        call = self.newest = Call(self)
        self._calls.add(call)
        try:
            yield call
        finally:
            self._calls.remove(call)
            self._named.pop(call.id, None)
            call.fail(AbortedError("the call has ended"))

    def name(self, call: "Call", call_id: str) -> None:
        """From now on, `abort` finds the call."""
        require(call_id not in self._named, f"another open call has the call_id {call_id!r}")
        call.id, self._named[call_id] = call_id, call
        if call_id in self._early_aborts:
            del self._early_aborts[call_id]
            call.abort()

    def abort(self, call_id: str) -> None:
        if call := self._named.get(call_id):
            call.abort()
            return
        self._early_aborts[call_id] = None
        if len(self._early_aborts) > _EARLY_ABORTS:
            self._early_aborts.popitem(last=False)

    def fail_all(self, error: Exception) -> None:
        for call in self._calls:
            call.fail(error)

    def drop_slow_readers(self) -> None:
        """While too much lies unread, fails the call whose results have lain longest."""
        limit, now = self._limits.max_unread_bytes, self.clock.elapsed()
        if self.held["unread_bytes"] <= limit:
            return
        for call in sorted(self._calls, key=lambda call: call.unread_since):
            waited = now - call.unread_since
            if self.held["unread_bytes"] <= limit or waited < self._limits.reader_patience:
                break
            message = (
                f"this call's results lay unread for {waited:.0f} s while the server held over "
                f"{limit} unread bytes, so the rest were dropped"
            )
            call.fail(OverloadedError(message))


class Call:
    """One call's share of the queue, and its results until its client takes them."""

    def __init__(self, queue: CallQueue) -> None:
        self.release_work: Callable[[], None] | None = None
        """Called once, when every result is in or the call has failed."""
        self.abort_work: Callable[[], None] | None = None
        """Set for as long as `release_work` is."""
        self.id, self.aborted = "", False
        self.held: Counter[str] = Counter()
        self._queue, self._opened_at = queue, time.monotonic()
        self._stage = 0
        self._sizes: list[int] = []
        self._unread: deque[tuple[float, int, Completion]] = deque()
        self._changed = asyncio.Event()
        self._error: Exception | None = None

    @property
    def unread_since(self) -> float:
        return self._unread[0][0] if self._unread else math.inf

    async def prepare(self, work: Callable[..., T], *args: object) -> T:
        """Runs work on the call's requests in a thread, but not while a burst of calls comes in.

        gRPC accepts calls one by one, so `status` would wait behind all of the burst's work.
        """
        queue, self._stage = self._queue, self._stage + 1
        queue.preparing += 1
        try:
            async with queue.stages[self._stage]:
                for _ in range(50 if queue.preparing > _BURST_CALLS else 0):
                    newest = queue.newest or self
                    if newest is self or time.monotonic() - newest._opened_at > _BURST_GAP_SECONDS:
                        break
                    await asyncio.sleep(_BURST_GAP_SECONDS)
                return await asyncio.to_thread(work, *args)
        finally:
            queue.preparing -= 1

    def admit(self, sizes: Sequence[int], counts: Sequence[int], nbytes: int) -> None:
        """Adds requests for `counts[i]` results of up to `sizes[i]` tokens. They take `nbytes`."""
        if self._error:
            raise self._error
        tokens = sum(map(operator.mul, sizes, counts))
        wanted = {"rollouts": sum(counts), "tokens": tokens, "bytes": nbytes}
        for what, limit in self._queue.most.items():
            at_most(f"{what} in one call", self.held[what] + wanted[what], limit)
        for what, limit in self._queue.most.items():
            _check_room(f"queued {what}", self._queue.held[what], wanted[what], limit)
        self._sizes += sizes
        self._count(**wanted)

    def put(self, completions: list[Completion]) -> None:
        for completion in [] if self._error else completions:
            nbytes, tokens = _size_in_memory(completion), self._sizes[completion.request_index]
            self._unread.append((self._queue.clock.elapsed(), nbytes, completion))
            self._count(rollouts=-1, tokens=-tokens, unread_bytes=nbytes)
        self._changed.set()

    def notify(self) -> None:
        """Has `wait` look at its `ready` again."""
        self._changed.set()

    async def wait(self, ready: Callable[[], bool] = lambda: False) -> bool:
        """Waits for some results, or until `ready()`. Returns False once all have been taken."""
        while self.held["rollouts"] and not self._unread and not ready():
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        return bool(self.held["rollouts"] or self._unread)

    def take(self) -> list[Completion]:
        batch: list[Completion] = []
        taken = 0
        # A few at a time, so that the client unpacks some while the next are packed.
        while self._unread and taken < _BATCH_BYTES and len(batch) < 16:
            _, nbytes, result = self._unread.popleft()
            batch.append(result)
            taken += nbytes
        self._count(unread_bytes=-taken)
        return batch

    def abort(self) -> None:
        self.aborted = True
        if self.abort_work:
            self.abort_work()

    def fail(self, error: Exception) -> None:
        """Frees all that the call holds, at once; its reader learns of `error` when it returns."""
        self._error = self._error or error
        self._unread.clear()
        self._count(**{what: -count for what, count in self.held.items()})
        self._changed.set()

    def _count(self, **changes: int) -> None:
        for what, change in changes.items():
            self.held[what] += change
            self._queue.held[what] += change
        if self.release_work and not self.held["rollouts"]:
            self.release_work()
            self.release_work = self.abort_work = None  # The work refers back to this call.


def _check_room(what: str, held: int, wanted: int, limit: int) -> None:
    if held + wanted > limit:
        raise OverloadedError(
            f"the queue is full: {held} {what} and {wanted} more is over the limit of "
            f"{limit}; try again when earlier calls have finished"
        )


def _size_in_memory(completion: Completion) -> int:
    """An upper bound: routes that a group shares count for each of its samples."""
    arrays = completion.prompt_routes, *completion.per_token.values()
    return sum(array.nbytes for array in arrays if array is not None) + 1000
