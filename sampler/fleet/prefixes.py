"""What each replica's prefix cache probably holds, judged from what it was sent and returned.

Replicas report nothing about their caches. A wrong guess here costs time, and changes no rollout.
"""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

PAGE = 64
"""As the KV cache's. The front end cannot import that, since it would load torch."""


@dataclass(frozen=True)
class Prefix:
    """A run of tokens from position 0."""

    hashes: list[int]
    """One for no tokens, and then one for each full page with all before it."""
    tail: list[int]
    """The tokens after the last full page."""

    def __len__(self) -> int:
        return (len(self.hashes) - 1) * PAGE + len(self.tail)

    def __add__(self, tokens: list[int]) -> "Prefix":
        hashes, rest = self.hashes[:], self.tail + tokens
        whole = len(rest) - len(rest) % PAGE
        for start in range(0, whole, PAGE):
            hashes.append(hash((hashes[-1], *rest[start : start + PAGE])))
        return Prefix(hashes, rest[whole:])


EMPTY = Prefix([0], [])


class Match(NamedTuple):
    tokens: int
    continues: bool
    """Whether they are a whole rollout that ended there, as an episode's last turn is."""


class PrefixIndex:
    """One replica's. It forgets the least recently used, as the cache does."""

    def __init__(self, kv_tokens: int) -> None:
        # Forgetting too soon costs a prefill, and too late only a little balance.
        self._capacity = 2 * kv_tokens // PAGE + 2
        self._pages: OrderedDict[int, int] = OrderedDict()
        """By hash. Bit i is set if a tail of i tokens has followed the page."""
        self._tails: OrderedDict[int, bool] = OrderedDict()
        """By hash: whether a rollout ended with it. Otherwise a prompt did."""

    def __len__(self) -> int:
        return len(self._pages) + len(self._tails)

    def add(self, prefix: Prefix, ended: bool = False) -> None:
        pages, tails, last = self._pages, self._tails, prefix.hashes[-1]
        for page in reversed(prefix.hashes):  # So that a page outlasts those after it.
            pages[page] = pages.pop(page, 0)
        pages[last] |= 1 << len(prefix.tail)
        tail = hash((last, *prefix.tail))
        tails[tail] = tails.pop(tail, False) or ended
        for entries in pages, tails:
            while len(entries) > self._capacity:
                entries.popitem(last=False)

    def match(self, prefix: Prefix, tokens: list[int]) -> Match:
        """The longest known beginning of `tokens`, of which `prefix` was made."""
        hashes = prefix.hashes
        pages = bisect_left(hashes, True, 1, key=lambda page: page not in self._pages) - 1
        last, start = hashes[pages], pages * PAGE
        lengths = self._pages.get(last, 0) & (2 << min(len(tokens) - start, PAGE)) - 1
        while lengths:
            lengths ^= 1 << (length := lengths.bit_length() - 1)
            if (tail := hash((last, *tokens[start : start + length]))) in self._tails:
                return Match(start + length, self._tails[tail])
        return Match(start, False)

    def clear(self) -> None:
        self._pages.clear()
        self._tails.clear()
