"""Cuts a step's attention into items of work, on the host.

A row's keys are cut into segments at fixed positions. Each segment's softmax state is computed
from scratch, and the states are folded left to right. So an item may take any one segment, or
any run of them from position 0, for any rows that share its pages, and no bit depends on it.

The plan is one int32 array: the counts of items and of folds, those two lists, the page tables.

    item: first row, rows, page table offset, first key, end key, first part or -1 for the output
    fold: row, first part, distance between its parts, parts
"""

import numpy as np
from numpy.typing import NDArray

from sampler_kernels.operands import PAGE, Ints, Spans

SEGMENT = 256
MAX_GROUP = 32
"""Query heads per KV head."""
MAX_PARTS = 8192
"""Scratch space, in partial results of one row each."""

Longs = NDArray[np.int64]


def plan_size_limit(rows: int, pages: int) -> int:
    return 2 + 6 * (MAX_PARTS + rows) + 4 * rows + pages


def plan_work(spans: Spans, item_tokens: int, concurrent: int) -> Ints:
    """Items of up to `item_tokens` rows, for a GPU that runs `concurrent` of them at once."""
    first_rows = np.cumsum(spans.counts) - spans.counts
    single = spans.counts == 1
    items, folds = _plan_decodes(spans, np.flatnonzero(single), first_rows, item_tokens, concurrent)
    if not single.all():
        prefills = _plan_prefills(spans, np.flatnonzero(~single), first_rows, item_tokens)
        items = np.concatenate([prefills, items])
    items = items[np.argsort(items[:, 3] - items[:, 4], kind="stable")]  # Longest first.
    items[:, 2] += 2 + items.size + folds.size
    lists = [np.array([len(items), len(folds)]), items.ravel(), folds.ravel(), spans.pages]
    return np.concatenate(lists, dtype=np.int32)


def _expand(counts: Longs) -> tuple[Longs, Longs]:
    """For counts [2, 1]: owners [0, 0, 1] and indices [0, 1, 0]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _plan_prefills(spans: Spans, chosen: Longs, first_rows: Longs, tokens: int) -> Longs:
    owners, index = _expand(-(-spans.counts[chosen].astype(np.int64) // tokens))
    span, skip = chosen[owners], index * tokens
    rows = np.minimum(spans.counts[span] - skip, tokens)
    ends = spans.starts[span] + skip + rows
    zero = np.zeros_like(rows)
    fields = [first_rows[span] + skip, rows, spans.page_offsets[span], zero, ends, zero - 1]
    return np.stack(fields, axis=1)


def _plan_decodes(
    spans: Spans, chosen: Longs, first_rows: Longs, tokens: int, concurrent: int
) -> tuple[Longs, Longs]:
    if not len(chosen):
        return np.empty((0, 6), np.int64), np.empty((0, 4), np.int64)
    rows, tables = first_rows[chosen], spans.page_offsets[chosen]
    lengths = spans.starts[chosen].astype(np.int64) + 1
    segments = -(-lengths // SEGMENT)

    # Neighbours with the same page at the end of their prompts' whole segments form a bundle.
    shared = np.minimum(spans.prompt_lengths[chosen], lengths) // SEGMENT
    last_pages = spans.pages[tables + np.maximum(shared * (SEGMENT // PAGE) - 1, 0)]
    joins = np.zeros(len(rows), bool)
    joins[1:] = (last_pages[1:] == last_pages[:-1]) & (shared[1:] == shared[:-1])
    joins[1:] &= (shared[1:] > 0) & (rows[1:] == rows[:-1] + 1)
    order = np.arange(len(rows))
    place = (order - np.maximum.accumulate(np.where(joins, 0, order))) % tokens

    # A bundle's first item takes as many segments as it can without finishing last.
    reach = 0
    while True:
        heads = np.flatnonzero(place == 0)
        sizes = np.diff(heads, append=len(rows))
        bundle = np.repeat(np.arange(len(heads)), sizes)
        common = np.where(sizes > 1, shared[heads], segments[heads])
        private = segments - common[bundle]
        reach = 2 * reach or max(1, int(common.sum() + private.sum() / 2) // concurrent)
        lead = np.minimum(common, reach)
        parts = segments - lead[bundle] + 1
        space = sizes * np.maximum.reduceat(parts, heads)
        space[space == 1] = 0
        if space.sum() <= MAX_PARTS:
            break
        if reach >= common.max():
            place[:] = 0
    base = np.where(space > 0, np.cumsum(space) - space, -1)

    owner, part = _expand(common - lead + 1)
    head, end = heads[owner], (lead[owner] + part) * SEGMENT
    together = np.stack([
        rows[head], sizes[owner], tables[head], np.where(part > 0, end - SEGMENT, 0),
        np.minimum(end, lengths[head]), base[owner] + part * sizes[owner],
    ])  # fmt: skip
    first_parts, strides = base[bundle] + place, sizes[bundle]
    row, index = _expand(private)
    segment = common[bundle[row]] + index
    alone = np.stack([
        rows[row], np.ones_like(row), tables[row], segment * SEGMENT,
        np.minimum((segment + 1) * SEGMENT, lengths[row]),
        first_parts[row] + (segment - lead[bundle[row]] + 1) * strides[row],
    ])  # fmt: skip
    folds = np.stack([rows, first_parts, strides, parts])
    return np.concatenate([together.T, alone.T]), folds.T[space[bundle] > 0]
