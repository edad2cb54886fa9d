"""The pool of KV pages, and the prefix cache over it."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from sampler.cache.routes import RouteBlock

CacheKey = tuple[int, bytes]
"""A group of layers, or ~i for page i of a state; and the prefix hash of the page's tokens."""


class CachedPage(NamedTuple):
    page: int
    routes: RouteBlock


class PagePool:
    """A page is in use while its `ref_count` is above 0. A free page is cached or empty."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.ref_count = [0] * count
        self._empty = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.kept: OrderedDict[int, int] = OrderedDict()
        """Free pages that are likely to be wanted soon. They stay cached until the given step."""
        self._step = 0
        self.cached: dict[CacheKey, CachedPage] = {}
        self._key_of: dict[int, CacheKey] = {}

    @property
    def num_free(self) -> int:
        return self.num_available + len(self.kept)

    @property
    def num_available(self) -> int:
        return len(self._empty) + len(self._evictable)

    def num_revived(self, pages: Iterable[int]) -> int:
        """How many available pages `share` would use up."""
        return sum(not (self.ref_count[page] or page in self.kept) for page in pages)

    def allocate(self) -> int:
        if not self._empty:
            self.evict([self._key_of[next(iter(self._evictable))]])
        page = self._empty.pop()
        self.ref_count[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_count[page] += 1
            self._evictable.pop(page, None)
            self.kept.pop(page, None)

    def free(self, pages: Iterable[int], keep_steps: int = 0) -> None:
        """Cached pages will be evicted in this order."""
        for page in pages:
            self.ref_count[page] -= 1
            if self.ref_count[page] > 0:
                continue
            if page not in self._key_of:
                self._empty.append(page)
            elif keep_steps:
                self.kept[page] = self._step + keep_steps
            else:
                self._evictable[page] = None

    def end_step(self) -> None:
        self._step += 1
        while self.kept and next(iter(self.kept.values())) <= self._step:
            self._evictable[self.kept.popitem(last=False)[0]] = None

    def release_kept(self) -> bool:
        """Whether there were any."""
        kept, self.kept = self.kept, OrderedDict()
        self._evictable.update(dict.fromkeys(kept))
        return bool(kept)

    def cache_page(self, key: CacheKey, page: int, routes: RouteBlock) -> None:
        if key not in self.cached:
            self.cached[key], self._key_of[page] = CachedPage(page, routes), key

    def evict(self, keys: Iterable[CacheKey]) -> None:
        """Takes pages out of the prefix cache. Sequences that use them keep them."""
        for key in keys:
            if hit := self.cached.pop(key, None):
                del self._key_of[hit.page]
                if not self.ref_count[hit.page]:
                    self._evictable.pop(hit.page, None)
                    self.kept.pop(hit.page, None)
                    self._empty.append(hit.page)
