"""The states of recurrent layers. They are made of the same pages as the KV cache.

A step reads a sequence's state and writes it, in place unless others may read the old one. So a
fork or a hit in the prefix cache copies nothing, and shares a state for just one step.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampler.cache.kinds import RecurrentCache
from sampler.cache.pool import CacheKey, PagePool
from sampler.cache.routes import RouteBlock

Ints = NDArray[np.int32]
_NO_ROUTES = RouteBlock(None)


class StateTables(NamedTuple):
    states: Ints
    """[sequences, 3, 2]: of the state read, the state written and the snapshot, where its table
    begins in `pages` (or -1), and its boundary."""
    pages: Ints


class Snapshot(NamedTuple):
    position: int
    prefix_hash: bytes


@dataclass
class SequenceState:
    """Each state is a table of pages, and may be empty."""

    read: Sequence[int] = ()
    write: Sequence[int] = ()
    """What the next step that is sealed reads and writes."""
    after_fork: Sequence[int] = ()
    """What it writes from then on, since its siblings will read `write`."""
    wanted: list[Snapshot] = field(default_factory=list)
    """Where its prefill should leave a state for the prefix cache, in rising order."""


class StateCache:
    def __init__(self, kind: RecurrentCache, pool: PagePool) -> None:
        self._kind, self._pool = kind, pool
        self._boundaries = [0] * pool.count
        """Of each state, at the index of its first page."""
        self._snapshots: dict[int, tuple[Snapshot, Sequence[int]]] = {}
        """Those that the step being planned takes, by the id of their `SequenceState`."""

    @property
    def coming(self) -> set[bytes]:
        """Prefixes whose states will be cached once this step is sealed."""
        return {snapshot.prefix_hash for snapshot, _ in self._snapshots.values()}

    def find(self, prefix_hash: bytes) -> Sequence[int]:
        cached = self._pool.cached
        if not all(key in cached for key in self._keys(prefix_hash)):
            return ()
        return array("i", [cached[key].page for key in self._keys(prefix_hash)])

    def cost(self, found: Sequence[int], take: bytes | None) -> int:
        """The available pages that `start` uses up."""
        in_place = take and not self._pool.ref_count[found[0]]
        return self._pool.num_revived(found) + (0 if in_place else self._kind.pages)

    def start(self, found: Sequence[int], take: bytes | None) -> SequenceState:
        """Goes on from a cached state, if any. With its hash as `take`, that leaves the cache."""
        self._pool.share(found)
        if take:
            self.evict([take])
        in_place = take and self._pool.ref_count[found[0]] == 1
        return SequenceState(found, found if in_place else self._allocate())

    def fork_cost(self, parent: SequenceState) -> int:
        return self._kind.pages * (1 if parent.after_fork else 2)

    def fork(self, parent: SequenceState) -> SequenceState:
        """The child goes on from the state that `parent` writes in this step."""
        parent.after_fork = parent.after_fork or self._allocate()
        self._pool.share(parent.write)
        return SequenceState(parent.write, self._allocate())

    def plan_snapshot(self, state: SequenceState, end: int) -> None:
        """For a prefill up to `end`. It takes one at most, and only in pages that are to spare."""
        due = [snapshot for snapshot in state.wanted if snapshot.position <= end]
        del state.wanted[: len(due)]
        if due and self._pool.num_available >= self._kind.pages:
            self._snapshots[id(state)] = due[0], self._allocate()

    def end_step(self, states: list[SequenceState], starts: Ints, counts: Ints) -> StateTables:
        # A decode's row may turn out to follow the sequence's end, so no boundary passes it.
        certain = np.where(counts > 1, starts + counts, starts)
        boundaries = certain - certain % self._kind.interval
        pages = array("i")
        entries: list[int] = []

        def listed(table: Sequence[int]) -> tuple[int, int]:
            pages.extend(table)
            return (len(pages) - len(table), self._boundaries[table[0]]) if table else (-1, 0)

        for state, boundary in zip(states, boundaries.tolist(), strict=True):
            read, in_place = listed(state.read), state.read is state.write
            self._boundaries[state.write[0]] = boundary
            write = (read[0], boundary) if in_place else listed(state.write)
            snapshot: Sequence[int] = ()
            if taken := self._snapshots.pop(id(state), None):
                (position, prefix_hash), snapshot = taken
                self._boundaries[snapshot[0]] = position
                self.offer(snapshot, prefix_hash)
                self._pool.free(snapshot)
            entries += *read, *write, *listed(snapshot)
            if not in_place:
                self._pool.free(state.read)
            state.read, state.write = state.write, state.after_fork or state.write
            state.after_fork = ()
        return StateTables(np.array(entries, np.int32).reshape(-1, 3, 2), np.array(pages, np.int32))

    def offer(self, table: Sequence[int], prefix_hash: bytes) -> None:
        """Nothing may write the state after the steps that are planned."""
        self.evict([prefix_hash])  # Two states of one prefix can have different boundaries.
        for key, page in zip(self._keys(prefix_hash), table, strict=True):
            self._pool.cache_page(key, page, _NO_ROUTES)

    def free(self, state: SequenceState, keep_steps: int) -> None:
        self._pool.free(state.read, keep_steps)
        self._pool.free(() if state.write is state.read else state.write)

    def evict(self, prefix_hashes: Iterable[bytes]) -> None:
        for prefix_hash in prefix_hashes:
            self._pool.evict(self._keys(prefix_hash))

    def _allocate(self) -> Sequence[int]:
        return array("i", [self._pool.allocate() for _ in range(self._kind.pages)])

    def _keys(self, prefix_hash: bytes) -> Iterable[CacheKey]:
        return ((~index, prefix_hash) for index in range(self._kind.pages))
