"""Guesses from a group's history, in torch and with the same result as the kernel."""

from collections import Counter

import torch
from torch import Tensor

from sampler_kernels.operands import VOTERS, DraftBatch, Guesses, History


def suffix_match(batch: DraftBatch, history: History, depth: int) -> Guesses:
    found = torch.full((2, len(batch.contexts), depth), -1, dtype=torch.int32)
    for index, (first, end) in enumerate(history.spans[: batch.header[0]].tolist()):
        context = batch.contexts[index].tolist()
        voters = _longest_matches(history.chunks, history.tables[first:end], context, depth)
        for at in range(depth):
            voters = [(n, rest) for n, rest in voters if at < len(rest) and rest[at] >= 0]
            if not voters:
                break
            longest = max(length for length, _ in voters)
            votes = Counter(rest[at] for length, rest in voters if length == longest)
            agreed, winner = max((count, token) for token, count in votes.items())
            voters = [(length, rest) for length, rest in voters if rest[at] == winner]
            found[0, index, at] = winner
            found[1, index, at] = _class_of(longest + at, agreed, votes.total())
    return Guesses(*found.to(batch.contexts.device))


def _longest_matches(
    chunks: Tensor, table: Tensor, context: list[int], depth: int
) -> list[tuple[int, list[int]]]:
    """For each voter with a match: its length, and the tokens that followed it."""
    tokens, ids, best = chunks[table], table.tolist(), {}
    entries, cols = (tokens[:, len(context) :] >= 0).nonzero().T
    cols = cols + len(context)
    for length, token in enumerate(reversed(context), 1):
        same = tokens[entries, cols - length] == token
        entries, cols = entries[same], cols[same]
        if not len(entries):
            break
        places = zip(entries.tolist(), cols.tolist(), strict=True)
        for entry, col in sorted(places, key=lambda place: ids[place[0]]):
            best[entry % VOTERS] = length, entry, col
    return [(n, tokens[entry, col : col + depth].tolist()) for n, entry, col in best.values()]


def _class_of(matched: int, agreed: int, cast: int) -> int:
    """Eight bands of the match's length, by eight of how the vote went."""
    by_length = sum(matched >= least for least in (2, 3, 4, 5, 7, 15, 23))
    unanimous = 4 + sum(agreed >= least for least in (2, 3, 5))
    return 8 * by_length + (unanimous if agreed == cast else 4 * agreed // cast)
