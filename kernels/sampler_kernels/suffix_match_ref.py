"""Guesses from a group's history, in torch and with the same result as the kernel."""

from collections import Counter

import torch
from torch import Tensor

from sampler_kernels.operands import (
    RECENT_CHUNKS,
    TOKEN_SCORE,
    VOTERS,
    DraftBatch,
    Guesses,
    History,
)


def suffix_match(batch: DraftBatch, history: History, depth: int) -> Guesses:
    found = torch.full((2, len(batch.contexts), depth), -1, dtype=torch.int32)
    for index, (first, end) in enumerate(history.spans[: batch.header[0]].tolist()):
        context = batch.contexts[index]
        voters = _best_matches(history.chunks, history.tables[first:end], context, depth)
        for at in range(depth):
            voters = [(score, rest) for score, rest in voters if at < len(rest) and rest[at] >= 0]
            if not voters:
                break
            votes: Counter[int] = Counter()
            for score, rest in voters:
                votes[rest[at]] += score**4
            most, winner = max((count, token) for token, count in votes.items())
            backers = [(score, rest) for score, rest in voters if rest[at] == winner]
            found[0, index, at] = winner
            found[1, index, at] = _class_of([score for score, _ in backers], most, votes.total())
            voters = [(score + TOKEN_SCORE, rest) for score, rest in backers]
    return Guesses(*found.to(batch.contexts.device))


def _best_matches(
    chunks: Tensor, table: Tensor, context: Tensor, depth: int
) -> list[tuple[int, list[int]]]:
    """For each voter with a match: its score, and the tokens that followed it."""
    tokens, size = chunks[table], len(context)
    ending = (tokens[:, size - 1 : -1] == context[-1]) & (tokens[:, size:] >= 0)
    entries, starts = ending.nonzero().T
    same = (tokens.unfold(1, size, 1)[entries, starts] == context).flip(1)
    scores = (same * (TOKEN_SCORE >> (~same).cumsum(1))).sum(1)
    scores += (entries >= len(table) - RECENT_CHUNKS) * (TOKEN_SCORE // 2)
    matches = torch.stack([scores, table[entries], starts + size, entries], 1).tolist()
    best = {entry % VOTERS: (score, entry, col) for score, _, col, entry in sorted(matches)}
    return [(n, tokens[entry, col : col + depth].tolist()) for n, entry, col in best.values()]


def _class_of(scores: list[int], votes: int, cast: int) -> int:
    """Eight bands of the best backer's score, by eight of the vote. Few backers count for less."""
    by_length = sum(max(scores) >= least * TOKEN_SCORE for least in (2, 3, 4, 5, 7, 15, 23))
    return 8 * by_length + 16 * votes * len(scores) // (cast * (2 * len(scores) + 1))
