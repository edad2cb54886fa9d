"""`KVCacheManager`: the only code that knows which sequence holds which page.

It runs a step ahead of the device, as the scheduler does. Steps run in order, so a page that is
freed after one step has been planned can be written by the next.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sampler.api import ExpertIds
from sampler.cache.kinds import CacheKind, FullCache, RecurrentCache
from sampler.cache.pool import CachedPage, PagePool
from sampler.cache.routes import RouteBlock, RouteStore
from sampler.cache.states import SequenceState, Snapshot, StateCache, StateTables

Ints = NDArray[np.int32]

BASE_HASH = bytes(16)
"""The parent of the first page's prefix hash, for the base weights."""
FREED = -1
"""In a page table, stands for a page that its layers can no longer see."""
_NO_STATE = SequenceState()


@dataclass(frozen=True, kw_only=True)
class PageTables:
    """What a step needs to find its KV. Arrays have a row for each group of layers."""

    pages: Ints
    """The sequences' page tables, end to end."""
    offsets: Ints
    """Where each sequence's table begins; the same in every group."""
    shared_lengths: Ints
    """For each sequence, the leading tokens whose pages its neighbours may hold as well."""
    slots: Ints
    """Where each row's keys and values go."""
    copies: list[tuple[int, int]]
    """(source, target) pages to copy after the step: a forked sample's last prompt page."""
    states: StateTables | None = None


class SequenceCache:
    """One sequence's share of the cache. Only the manager changes it."""

    def __init__(self, prompt: list[int], output: list[int], shareable: bool) -> None:
        """`output` grows in place. Only `shareable` sequences use the prefix cache."""
        self.prompt, self.output, self.shareable = prompt, output, shareable
        self.capacity = 0
        """Tokens that its pages cover."""
        self.next_commit = 0
        """`commit` has work to do once so many tokens are computed."""
        self.tables: list[array[int]] = []
        self.first_pages: list[int] = []
        """For each table, the first entry that is not FREED."""
        self.route_blocks: list[RouteBlock] = []
        self.root_hash = BASE_HASH
        self.prefix_hashes: list[bytes] = []
        self.earlier_tokens = 0
        """Where an earlier turn's KV ended, and so where its partial page may be found."""
        self.state = _NO_STATE

    def rehash(self, root_hash: bytes) -> None:
        """From now on it shares KV only under `root_hash`. It must hold no pages."""
        self.root_hash, self.prefix_hashes = root_hash, []

    def tokens(self, start: int, end: int) -> list[int]:
        """Those of the tokens at these positions that have reached the host."""
        split = len(self.prompt)
        if start >= split and end >= split:
            return self.output[start - split : end - split]
        return self.prompt[start:end] + self.output[max(start - split, 0) : max(end - split, 0)]


class KVCacheManager:
    def __init__(
        self,
        groups: Sequence[CacheKind],
        num_pages: int,
        page_size: int,
        routes: RouteStore,
        recurrent: RecurrentCache | None = None,
    ) -> None:
        self.groups, self.page_size = groups, page_size
        self.pool = PagePool(num_pages)
        self._routes, self._frees_pages = routes, set(groups) != {FullCache()}
        assert not (recurrent and self._frees_pages)
        self._states = recurrent and StateCache(recurrent, self.pool)
        usable = num_pages - (recurrent.reserve if recurrent else 0)
        self.total_tokens = usable * page_size // len(groups)
        """The pool's size, in tokens that every layer holds."""
        self.sequence_overhead = (2 + (recurrent.pages if recurrent else 0)) * page_size
        """What a sequence takes besides its tokens' KV: two pages to grow into, and its state."""
        # What the step that is being planned has asked for.
        self._page_copies: list[tuple[int, int]] = []
        self._route_copies: list[tuple[RouteBlock, RouteBlock]] = []
        self._advanced: list[tuple[SequenceCache, int]] = []
        self._unrecorded: deque[
            tuple[list[list[RouteBlock]], list[tuple[RouteBlock, RouteBlock]]]
        ] = deque()
        """For each step on its way: where its routes go, and the copies to make afterwards."""

    @property
    def used_tokens(self) -> int:
        return (self.pool.count - self.pool.num_free) * self.total_tokens // self.pool.count

    @property
    def room(self) -> int:
        """How many times `grow` can succeed."""
        return self.pool.num_available // len(self.groups)

    def match(self, cache: SequenceCache, num_tokens: int) -> int:
        """The most leading pages, within `num_tokens`, that need not be computed again.

        Each group must have the pages that the next token would see. Any one group must have the
        last page, through which the routes are found.
        """
        best, runs = 0, [0] * len(self.groups)
        for count in range(1, num_tokens // self.page_size + 1 if cache.shareable else 0):
            prefix_hash = self._prefix_hash(cache, count - 1)
            for group in range(len(runs)):
                runs[group] = runs[group] + 1 if (group, prefix_hash) in self.pool.cached else 0
            if not any(runs):
                continue
            firsts = self._first_pages(count * self.page_size)
            if all(run >= count - at for run, at in zip(runs, firsts, strict=True)):
                best = count
        return best

    def known_tokens(self, cache: SequenceCache) -> int:
        """A quick estimate of `match` for the prompt, in tokens: up to its last cached page."""
        hashes, cached = self.prompt_hashes(cache), self.pool.cached
        counts = (count for count in range(len(hashes), 0, -1) if (0, hashes[count - 1]) in cached)
        return next(counts, 0) * self.page_size

    def allocate(
        self, cache: SequenceCache, num_tokens: int, reusable: int, spare: int
    ) -> int | None:
        """Gives a sequence pages if that leaves `spare` room.

        Returns how many of its first `reusable` tokens were cached.
        """
        pool, hashes = self.pool, cache.prefix_hashes
        matched = with_kv = self.match(cache, reusable)
        partial = self._partial_page(cache, matched * self.page_size, reusable)
        turn_hash = self._end_hash(cache, cache.earlier_tokens) if partial else None
        state: Sequence[int] = ()
        if states := self._states:  # KV is of use only up to a token whose state is cached too.
            if not (turn_hash and (state := states.find(turn_hash))):
                partial, turn_hash = [], None
            while matched and not (state := state or states.find(hashes[matched - 1])):
                matched -= 1
        firsts = self._first_pages(matched * self.page_size)
        hits = [
            [pool.cached[group, prefix_hash].page for prefix_hash in hashes[first:matched]]
            for group, first in enumerate(firsts)
        ]
        fresh = -(-num_tokens // self.page_size) - matched
        others = pool.num_revived(chain(*hits)) + (states.cost(state, turn_hash) if states else 0)
        if (fresh + spare) * len(self.groups) + others > pool.num_available:
            return None
        tables = [[FREED] * first + pages for first, pages in zip(firsts, hits, strict=True)]
        last = (pool.cached.get((group, hashes[matched - 1])) for group in range(len(firsts)))
        blocks = next(filter(None, last)).routes.prefix() if matched else []
        self._adopt(cache, tables, firsts, blocks)
        cached = self._take_partial_page(cache, partial) if partial else cache.capacity
        if states:
            cache.state = states.start(state, turn_hash)
            cache.state.wanted = self._wanted_snapshots(cache, matched, with_kv, reusable)
        while cache.capacity < num_tokens:
            self.grow(cache)
        return cached

    def grow(self, cache: SequenceCache) -> bool:
        """Adds a page to each of the sequence's tables, if there is room."""
        if not self.room:
            return False
        for table in cache.tables:
            table.append(self.pool.allocate())
        blocks = cache.route_blocks
        blocks.append(RouteBlock(blocks[-1] if blocks else None))
        cache.capacity += self.page_size
        return True

    def should_wait(self, cache: SequenceCache) -> bool:
        """Whether this step leaves a state for its prefix. Unlike KV, that serves only the next."""
        coming = self._states and self._states.coming
        return bool(coming and not coming.isdisjoint(self.prompt_hashes(cache)))

    def fork_cost(self, parent: SequenceCache) -> int:
        """The room that `fork` takes besides a partial page."""
        return -(-self._states.fork_cost(parent.state) // len(self.groups)) if self._states else 0

    def fork(self, parent: SequenceCache, child: SequenceCache) -> None:
        """Shares the prompt that `parent` computes in this step. A partial page is copied."""
        whole, partial = divmod(len(parent.prompt), self.page_size)
        tables = [table[:whole] for table in parent.tables]
        self._adopt(child, tables, parent.first_pages[:], parent.route_blocks[:whole])
        child.prefix_hashes = parent.prefix_hashes[:whole]
        self._advanced.append((child, len(parent.prompt)))
        if self._states:
            child.state = self._states.fork(parent.state)
        if partial:
            self.grow(child)
            for source, target in zip(parent.tables, child.tables, strict=True):
                self._page_copies.append((source[whole], target[whole]))
            self._route_copies.append((parent.route_blocks[whole], child.route_blocks[whole]))

    def commit(self, cache: SequenceCache, num_computed: int) -> None:
        """Offers the pages that this step fills to the prefix cache.

        Other sequences may use them in this very step, since a layer writes KV before it attends.
        """
        self._commit_full_pages(cache, min(num_computed, len(cache.prompt) + len(cache.output)))
        self._advanced.append((cache, num_computed))
        if self._states and cache.state.wanted:
            self._states.plan_snapshot(cache.state, num_computed)

    def commit_end(self, cache: SequenceCache, num_computed: int) -> None:
        """Offers all the KV of a sequence that has ended, so that its next turn repeats none."""
        self._commit_full_pages(cache, num_computed)
        if cache.shareable and num_computed % self.page_size:
            self._offer(cache, num_computed // self.page_size, self._end_hash(cache, num_computed))
        if cache.shareable and self._states:
            self._states.offer(cache.state.read, self._end_hash(cache, num_computed))

    def end_step(self, caches: list[SequenceCache], counts: Ints, positions: Ints) -> PageTables:
        """The tables of a step's sequences. Pages that only this step sees are then freed."""
        size, groups = self.page_size, range(len(self.groups))
        joined = b"".join([cache.tables[group] for group in groups for cache in caches])
        pages = np.frombuffer(joined, np.int32).reshape(len(groups), -1)
        lengths = np.array([cache.capacity for cache in caches], np.int32) // size
        offsets = lengths.cumsum(dtype=np.int32) - lengths
        prompt_lengths = np.array([len(cache.prompt) for cache in caches], np.int32)
        states = None
        if self._states:
            starts = positions[np.cumsum(counts) - counts]
            states = self._states.end_step([cache.state for cache in caches], starts, counts)
        tables = PageTables(
            pages=pages,
            offsets=offsets,
            # A neighbour that lags may need a page that this sequence has freed.
            shared_lengths=prompt_lengths * (pages[:, offsets] != FREED),
            slots=self.slots(pages, offsets.repeat(counts), positions),
            copies=self._page_copies,
            states=states,
        )
        self._unrecorded.append(([cache.route_blocks for cache in caches], self._route_copies))
        for cache, num_computed in self._advanced if self._frees_pages else ():
            self._free_unseen(cache, num_computed)
        self._page_copies, self._route_copies, self._advanced = [], [], []
        self.pool.end_step()
        return tables

    def slots(self, pages: Ints, offsets: Ints, positions: Ints) -> Ints:
        """For each group, where these positions are in the tables that begin at `offsets`."""
        index, within = np.divmod(positions, self.page_size)
        slots: Ints = pages[:, offsets + index] * self.page_size + within
        return slots

    def record_routes(self, starts: Ints, counts: Ints, routes: NDArray[np.int16]) -> None:
        """Takes the routes of the oldest step that has not been recorded."""
        blocks, copies = self._unrecorded.popleft()
        self._routes.append(zip(blocks, starts.tolist(), counts.tolist(), strict=True), routes)
        for source, target in copies:
            target.extend(source)

    def routes(self, cache: SequenceCache, start: int, end: int) -> ExpertIds:
        return self._routes.read(cache.route_blocks, start, end)

    def free(self, cache: SequenceCache, keep_steps: int) -> None:
        """For `keep_steps`, nothing else gets its cached pages.

        Its routes can still be read, also those of steps that are recorded later.
        """
        if self._states:
            self._states.free(cache.state, keep_steps)
        # Last pages first: a prefix is useless without its start, so its end is evicted first.
        for table, first in zip(cache.tables, cache.first_pages, strict=True):
            self.pool.free(reversed(table[first:]), keep_steps)
        cache.tables, cache.capacity, cache.state = [], 0, _NO_STATE

    def release_kept(self) -> bool:
        """Makes room of the pages that `free` was asked to keep. Returns whether there were any."""
        return self.pool.release_kept()

    def evict(self, cache: SequenceCache) -> None:
        """Takes a sequence's tokens out of the prefix cache."""
        for group in range(len(self.groups)):
            self.pool.evict((group, prefix_hash) for prefix_hash in cache.prefix_hashes)
        if self._states:
            self._states.evict(cache.prefix_hashes)

    def reset_prefix_cache(self) -> None:
        self.pool.evict(list(self.pool.cached))

    def prompt_hashes(self, cache: SequenceCache) -> list[bytes]:
        """The prefix hash of each full page of the prompt."""
        pages = len(cache.prompt) // self.page_size if cache.shareable else 0
        return [self._prefix_hash(cache, index) for index in range(pages)]

    def _adopt(
        self,
        cache: SequenceCache,
        tables: Sequence[Sequence[int]],
        first_pages: list[int],
        blocks: list[RouteBlock],
    ) -> None:
        """Starts a sequence on full pages that exist already."""
        cache.tables = [array("i", table) for table in tables]
        cache.first_pages, cache.route_blocks = first_pages, blocks
        cache.capacity = len(blocks) * self.page_size
        cache.next_commit = cache.capacity + self.page_size
        for table, first in zip(tables, first_pages, strict=True):
            self.pool.share(table[first:])

    def _commit_full_pages(self, cache: SequenceCache, num_tokens: int) -> None:
        size, full = self.page_size, num_tokens // self.page_size
        for index in range(cache.next_commit // size - 1, full if cache.shareable else 0):
            self._offer(cache, index, self._prefix_hash(cache, index))
        cache.next_commit = (full + 1) * size

    def _offer(self, cache: SequenceCache, index: int, prefix_hash: bytes) -> None:
        for group, table in enumerate(cache.tables):
            if table[index] != FREED:
                self.pool.cache_page((group, prefix_hash), table[index], cache.route_blocks[index])

    def _wanted_snapshots(
        self, cache: SequenceCache, matched: int, with_kv: int, reusable: int
    ) -> list[Snapshot]:
        """Others are likely to need a state where it left known text, and where its prompt ends."""
        last = min(reusable, len(cache.prompt) - 1) // self.page_size if cache.shareable else 0
        return [
            Snapshot(pages * self.page_size, self._prefix_hash(cache, pages - 1))
            for pages in sorted({with_kv, last})
            if pages > matched
        ]

    def _partial_page(self, cache: SequenceCache, start: int, reusable: int) -> list[CachedPage]:
        """Each group's page in which its earlier turn ended, if that begins at `start`."""
        end, cached = cache.earlier_tokens, self.pool.cached
        if not start < end <= min(reusable, start + self.page_size - 1):
            return []
        keys = [(group, self._end_hash(cache, end)) for group in range(len(self.groups))]
        return [cached[key] for key in keys] if all(key in cached for key in keys) else []

    def _take_partial_page(self, cache: SequenceCache, hits: list[CachedPage]) -> int:
        """Returns the tokens held. The page leaves the prefix cache, since it will be written."""
        end, blocks = cache.earlier_tokens, cache.route_blocks
        self.pool.share(hit.page for hit in hits)
        self.pool.evict((group, self._end_hash(cache, end)) for group in range(len(hits)))
        for table, hit in zip(cache.tables, hits, strict=True):
            table.append(hit.page)
        parent = blocks[-1] if blocks else None
        blocks.append(self._routes.cut(hits[0].routes, end - cache.capacity, parent))
        cache.capacity += self.page_size
        return end

    def _first_pages(self, position: int) -> list[int]:
        return [kind.first_visible(position) // self.page_size for kind in self.groups]

    def _free_unseen(self, cache: SequenceCache, num_computed: int) -> None:
        firsts = self._first_pages(num_computed)
        for table, old, new in zip(cache.tables, cache.first_pages, firsts, strict=True):
            self.pool.free(table[old:new])
            table[old:new] = array("i", [FREED] * (new - old))
        cache.first_pages = firsts

    def _prefix_hash(self, cache: SequenceCache, index: int) -> bytes:
        """Names a full page by its tokens and, through its parent's hash, by all before them."""
        hashes = cache.prefix_hashes
        while len(hashes) <= index:
            hashes.append(self._end_hash(cache, (len(hashes) + 1) * self.page_size))
        return hashes[index]

    def _end_hash(self, cache: SequenceCache, end: int) -> bytes:
        """Of the page, full or not, that ends there. The pages before it have their hashes."""
        page = (end - 1) // self.page_size
        parent = cache.prefix_hashes[page - 1] if page else cache.root_hash
        tokens = array("i", cache.tokens(page * self.page_size, end)).tobytes()
        return blake2b(parent + tokens, digest_size=16).digest()
