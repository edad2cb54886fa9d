"""Cuts a step's attention into items of work, on the host.

A row's keys are cut into segments at fixed positions. Each segment's softmax state is computed
from scratch, and the states are folded left to right. So an item may take any one segment, or
any run of them from position 0, for any rows that share its pages, and no bit depends on it.

The plan is one int32 array: the counts of items and of folds, those two lists, the page tables.

    item: first row, rows, page table offset, first key, end key, first part or -1 for the output
    fold: row, first part, distance between its parts, parts

In latent attention all heads share their keys, and may be too many for a tile, or fill it badly.
So an item there is one tile of (row, head) pairs, and counts its rows and parts in such pairs.

It runs every step on short arrays, for which NumPy's methods are several times as fast as its
functions, and `np.array` as `np.stack`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampler_kernels.operands import PAGE, Ints, Spans

SEGMENT = 256
MAX_GROUP = 32
"""Query heads per KV head."""
MAX_HEAD_DIM = 256
MAX_PARTS = 8192
"""Scratch space, in partial results of one row each."""
_SHORT_SPAN = 32
"""A longer span has enough tiles of rows to keep the GPU busy, so its keys are not split."""

Longs = NDArray[np.int64]


@cache
def segment_edges(first: int, size: int) -> Longs:
    """Where segments start: every `first` keys up to `size`, and every `size` from there."""
    return np.concatenate([np.arange(0, size, first), np.arange(size, 2**26, size)])


class PairTiles(NamedTuple):
    """How latent attention cuts (row, head) pairs into tiles."""

    heads: int
    size: int

    def needed(self, rows: Longs) -> Longs:
        return -(-rows * self.heads // self.size)


def plan_size_limit(rows: int, pages: int, latent_heads: int) -> int:
    return 2 + 6 * (MAX_PARTS + rows) * (1 + latent_heads // MAX_GROUP) + 4 * rows + pages


def plan_work(
    spans: Spans, item_tokens: int, concurrent: int,
    pairs: PairTiles | None = None, segment_sizes: tuple[int, int] = (SEGMENT, SEGMENT),
) -> Ints:  # fmt: skip
    """Items of up to `item_tokens` rows, for a GPU that runs `concurrent` of them at once."""
    sizing = item_tokens, concurrent, pairs, segment_edges(*segment_sizes)
    span, index = _expand(-(-spans.counts.astype(np.int64) // item_tokens))
    skip, counts = index * item_tokens, spans.counts[span]
    sizes, starts = np.minimum(counts - skip, item_tokens), spans.starts[span] + skip
    tiles = np.array([sizes.cumsum() - sizes, sizes, spans.page_offsets[span], starts + sizes])
    if (short := counts <= _SHORT_SPAN).all():
        items, folds = _split_keys(tiles, spans.pages, *sizing)
    else:
        items, folds = _split_keys(tiles[:, short], spans.pages, *sizing)
        rows, sizes, tables, ends = tiles[:, ~short]
        zero = np.zeros_like(rows)
        items = np.concatenate([np.stack([rows, sizes, tables, zero, ends, zero - 1], 1), items])
    items = items[(items[:, 3] - items[:, 4]).argsort(kind="stable")]  # Longest first.
    if pairs:
        items = _in_pairs(items, pairs)
    items[:, 2] += 2 + items.size + folds.size
    lists = [np.array([len(items), len(folds)]), items.ravel(), folds.ravel(), spans.pages]
    return np.concatenate(lists, dtype=np.int32)


def _expand(counts: Longs) -> tuple[Longs, Longs]:
    """For counts [2, 1]: owners [0, 0, 1] and indices [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _in_pairs(items: Longs, pairs: PairTiles) -> Longs:
    """An item's tiles stay side by side, so that all but the first find their keys in L2."""
    (owner, tile), heads = _expand(pairs.needed(items[:, 1])), pairs.heads
    items, skip = items[owner], tile * pairs.size
    items[:, 0] = items[:, 0] * heads + skip
    items[:, 1] = np.minimum(items[:, 1] * heads - skip, pairs.size)
    items[:, 5] = np.where(items[:, 5] < 0, -1, items[:, 5] * heads + skip)
    return items


def _shared_segments(pages: Ints, tables: Longs, whole: Longs, edges: Longs) -> Longs:
    """How many of its `whole` segments each tile shares with the one before it.

    A page stands for all tokens up to its end, so the last page that both hold settles that.
    """
    # A layer with a window frees its first pages, and a neighbour that lags may need them.
    whole = whole * (pages[tables] >= 0)
    pair, segment = _expand(np.minimum(whole[1:], whole[:-1]))
    last_page = edges[segment + 1] // PAGE - 1
    same = pages[tables[pair] + last_page] == pages[tables[pair + 1] + last_page]
    shared = np.zeros(len(tables) + 1, np.int64)
    np.maximum.at(shared, pair[same] + 1, segment[same] + 1)
    return shared


def _split_keys(
    tiles: Longs, pages: Ints, tokens: int, concurrent: int, pairs: PairTiles | None, edges: Longs
) -> tuple[Longs, Longs]:
    """Items and folds for tiles that are too few to fill the GPU, such as those of decodes."""
    rows, counts, tables, lengths = tiles
    if not len(rows):
        return np.empty((0, 6), np.int64), np.empty((0, 4), np.int64)
    segments = edges.searchsorted(lengths)

    # Neighbours that share segments form a bundle, which reads them once. Where groups also share
    # a much shorter prefix, such as a system prompt, each group is a bundle of its own.
    whole = edges.searchsorted(lengths - counts, "right") - 1
    shared = _shared_segments(pages, tables, whole, edges)
    joins = np.zeros(len(rows), bool)
    joins[1:] = 4 * shared[1:-1] > 3 * np.maximum(shared[:-2], shared[2:])
    joins[1:] &= (rows[1:] == rows[:-1] + counts[:-1]) & (counts[1:] == counts[:-1])
    order = np.arange(len(rows))
    place = (order - np.maximum.accumulate(np.where(joins, 0, order))) % (tokens // counts)

    # A bundle's first item takes as many segments as it can without finishing last.
    reach = 0
    while True:
        heads, bundle = (place == 0).nonzero()[0], (place == 0).cumsum() - 1
        sizes = np.add.reduceat(counts, heads)
        common = np.minimum.reduceat(np.where(place > 0, shared[:-1], segments), heads)
        private = segments - common[bundle]
        common_reads, private_reads = common, private
        if pairs:
            common_reads = common * pairs.needed(sizes)
            private_reads = private * pairs.needed(counts)
        reach = 2 * reach or max(1, int(common_reads.sum() + private_reads.sum() / 2) // concurrent)
        lead = np.minimum(common, reach)
        parts = segments - lead[bundle] + 1
        most = np.maximum.reduceat(parts, heads)
        space = sizes * most * (most > 1)
        if space.sum() <= MAX_PARTS:
            break
        if reach >= common.max():
            place[:] = 0
    base = np.where(space > 0, space.cumsum() - space, -1)

    owner, part = _expand(common - lead + 1)
    head, after = heads[owner], lead[owner] + part
    together = np.array([
        rows[head], sizes[owner], tables[head], np.where(part > 0, edges[after - 1], 0),
        np.minimum(edges[after], lengths[head]), base[owner] + part * sizes[owner],
    ])  # fmt: skip
    first_parts, strides = base[bundle] + place * counts, sizes[bundle]
    tile, index = _expand(private)
    segment = common[bundle[tile]] + index
    alone = np.array([
        rows[tile], counts[tile], tables[tile], edges[segment],
        np.minimum(edges[segment + 1], lengths[tile]),
        first_parts[tile] + (segment - lead[bundle[tile]] + 1) * strides[tile],
    ])  # fmt: skip
    tile, index = _expand(counts * (space[bundle] > 0))
    folds = np.array([rows[tile] + index, first_parts[tile] + index, strides[tile], parts[tile]])
    return np.concatenate([together.T, alone.T]), folds.T
