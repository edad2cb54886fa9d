"""The pool of KV pages, and the prefix cache over it."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b


def chain_digest(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through `parent`, by all tokens before them."""
    return blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Every page is held by some sequences, or idle: still cached, or empty."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count = count
        self.page_size = page_size
        self.holders = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle_cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle_cached)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self) -> int:
        if not self._empty:
            self.forget([next(iter(self._idle_cached))])
        page = self._empty.pop()
        self.holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1
            self._idle_cached.pop(page, None)

    def release(self, pages: "array[int]") -> None:
        # Last page first: a prefix is useless without its start, so its end is evicted first.
        for page in reversed(pages):
            self.holders[page] -= 1
            if self.holders[page] > 0:
                continue
            if page in self._digest_of:
                self._idle_cached[page] = None
            else:
                self._empty.append(page)

    def lookup(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def publish(self, digest: bytes, page: int) -> None:
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def forget(self, pages: Iterable[int]) -> None:
        """Take pages out of the cache. Those who hold them keep them."""
        for page in pages:
            if page in self._digest_of:
                del self._page_of[self._digest_of.pop(page)]
            if page in self._idle_cached:
                del self._idle_cached[page]
                self._empty.append(page)

    def forget_all(self) -> None:
        self.forget(list(self._digest_of))
