"""The kinds of cache that a layer can declare, and how layers share one pool of pages."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

_MAX_GROUPS = 8
"""Each group costs the host a page table and an attention plan in every step."""


class CacheKind(Protocol):
    @property
    def reach(self) -> int:
        """The most keys that one token can see."""

    def first_visible(self, position: int) -> int:
        """The first key that this position, or any later one, attends to."""


@dataclass(frozen=True)
class FullCache:
    reach: int = 2**62

    def first_visible(self, position: int) -> int:
        return 0


@dataclass(frozen=True)
class WindowCache:
    """Sliding-window attention."""

    reach: int

    def first_visible(self, position: int) -> int:
        return max(position - self.reach + 1, 0)


@dataclass(frozen=True)
class ChunkCache:
    """Attention within fixed chunks of the sequence."""

    reach: int

    def first_visible(self, position: int) -> int:
        return position // self.reach * self.reach


@dataclass(frozen=True)
class RecurrentCache:
    """All recurrent layers together. A sequence has one state, whatever its length."""

    pages: int
    interval: int
    """A state's boundary, up to which it has folded the tokens in, is a multiple of this."""

    @property
    def reserve(self) -> int:
        """Pages beyond the pool's nominal size, since a step may read and write two states."""
        return 2 * self.pages


@dataclass(frozen=True)
class CacheLayout:
    """Layers of one kind form groups, and a sequence has one page table per group.

    All groups have the same number of layers. So all pages have the same size, and a page that
    one group frees can go to any other.
    """

    groups: tuple[CacheKind, ...]
    group_size: int
    places: tuple[tuple[int, int], ...]
    """For each layer, its group and its index within that group."""


def group_layers(kinds: Sequence[CacheKind]) -> CacheLayout:
    """Takes the largest group size among those that leave the fewest places empty."""
    counts = Counter(kinds)

    def num_groups(size: int) -> int:
        return sum(-(-count // size) for count in counts.values())

    limit = max(_MAX_GROUPS, len(counts))
    sizes = [size for size in range(len(kinds), 0, -1) if num_groups(size) <= limit]
    size = min(sizes, key=lambda size: size * num_groups(size))
    groups = [kind for kind, count in counts.items() for _ in range(-(-count // size))]
    places = []
    for layer, kind in enumerate(kinds):
        group, index = divmod(kinds[:layer].count(kind), size)
        places.append((groups.index(kind) + group, index))
    return CacheLayout(tuple(groups), size, tuple(places))
