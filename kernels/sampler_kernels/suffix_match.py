"""Guesses a sequence's next tokens from where its newest ones occur in its group's history.

There is no index: every step scans the history. Each of VOTERS programs takes a share of the
chunks and finds its best match. Those then vote, one token at a time, each with the fourth power of
its score. A match must end in the newest token. Before that it may skip some, such as a number.
"""

import triton.language as tl

from sampler_kernels.launch import jit, launch
from sampler_kernels.operands import (
    RECENT_CHUNKS,
    TOKEN_SCORE,
    VOTERS,
    DraftBatch,
    Guesses,
    History,
)

_ADDRESSES = tl.constexpr(2**22)
"""A match is one word: its score, and below that the address of the token that followed."""


def suffix_match(batch: DraftBatch, history: History, depth: int) -> Guesses:
    (count, context), chunk = batch.contexts.shape, history.chunks.shape[1]
    assert history.chunks.numel() <= _ADDRESSES.value
    matches = batch.contexts.new_empty((count, VOTERS))
    guesses = Guesses(matches.new_empty((count, depth)), matches.new_empty((count, depth)))
    launch(
        _find_matches, (min(count, 64), VOTERS), batch.header, batch.contexts, *history, matches,
        CONTEXT=context, CHUNK=chunk, VOTERS=VOTERS, TOKEN=TOKEN_SCORE, RECENT=RECENT_CHUNKS,
        num_warps=1,
    )  # fmt: skip
    launch(
        _vote, (count,), batch.header, history.chunks, matches, *guesses,
        CHUNK=chunk, VOTERS=VOTERS, TOKEN=TOKEN_SCORE, DEPTH=depth, num_warps=1,
    )  # fmt: skip
    return guesses


@jit
def _find_matches(
    header: tl.tensor,
    contexts: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    matches: tl.tensor,
    CONTEXT: tl.constexpr,
    CHUNK: tl.constexpr,
    VOTERS: tl.constexpr,
    TOKEN: tl.constexpr,
    RECENT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    voter, cols = tl.program_id(1), tl.arange(0, CHUNK)
    for index in range(tl.program_id(0), tl.load(header), tl.num_programs(0)):
        newest = contexts + (index + 1) * CONTEXT - 1
        best, end = tl.zeros((CHUNK,), tl.int32), tl.load(spans + 2 * index + 1)
        for entry in range(tl.load(spans + 2 * index) + voter, end, VOTERS):
            address = tl.load(tables + entry) * CHUNK + cols
            worth = tl.where((cols >= CONTEXT) & (tl.load(chunks + address) >= 0), TOKEN, 0)
            score, back, more = tl.zeros((CHUNK,), tl.int32), 0, 1
            while more > 0:
                same = tl.load(chunks + address - 1 - back, worth > 0) == tl.load(newest - back)
                score += tl.where(same, worth, 0)
                worth = tl.where(same, worth, tl.where(score > 0, worth >> 1, 0))
                back += 1
                more = tl.where(back < CONTEXT, tl.max(worth), 0)
            bonus = tl.where(entry >= end - RECENT, TOKEN // 2, 0)
            best = tl.maximum(best, tl.where(score > 0, (score + bonus) * _ADDRESSES + address, 0))
        tl.store(matches + index * VOTERS + voter, tl.max(best))


@jit
def _vote(
    header: tl.tensor,
    chunks: tl.tensor,
    matches: tl.tensor,
    guesses: tl.tensor,
    classes: tl.tensor,
    CHUNK: tl.constexpr,
    VOTERS: tl.constexpr,
    TOKEN: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    if index < tl.load(header):
        match = tl.load(matches + index * VOTERS + tl.arange(0, VOTERS))
        score, address = match // _ADDRESSES, match % _ADDRESSES
        for depth in range(DEPTH):
            inside = (score > 0) & (address % CHUNK + depth < CHUNK)
            token = tl.load(chunks + address + depth, inside, -1)
            square = tl.where(token >= 0, score * score, 0).to(tl.int64)
            weight = square * square
            votes = tl.sum(tl.where(token[:, None] == token[None, :], weight[None, :], 0), 1)
            most = tl.max(votes)
            winner = tl.max(tl.where(votes == most, token, -1))
            backing = (token == winner) & (token >= 0)

            length = tl.max(tl.where(backing, score, 0)) // TOKEN
            by_length = tl.minimum(length, 5) - 1 + tl.minimum((length + 1) // 8, 3)
            backers = tl.sum(backing.to(tl.int32))
            by_votes = 16 * most * backers // tl.maximum(tl.sum(weight) * (2 * backers + 1), 1)
            kind = tl.where(winner >= 0, 8 * by_length + by_votes.to(tl.int32), -1)
            score = tl.where(backing, score + TOKEN, 0)
            tl.store(guesses + index * DEPTH + depth, winner)
            tl.store(classes + index * DEPTH + depth, kind)
