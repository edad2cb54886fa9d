"""Guesses a sequence's next tokens from where its newest ones occur in its group's history.

There is no index: every step scans the history. Each of VOTERS programs takes a share of the
chunks and finds its longest match. The longest of those then vote, one token at a time.
"""

import triton.language as tl

from sampler_kernels.launch import jit, launch
from sampler_kernels.operands import VOTERS, DraftBatch, Guesses, History

_ADDRESSES = tl.constexpr(2**25)
"""A match is one word: its length, and below that the address of the token that followed."""


def suffix_match(batch: DraftBatch, history: History, depth: int) -> Guesses:
    (count, context), chunk = batch.contexts.shape, history.chunks.shape[1]
    matches = batch.contexts.new_empty((count, VOTERS))
    guesses = Guesses(matches.new_empty((count, depth)), matches.new_empty((count, depth)))
    launch(
        _find_matches, (min(count, 64), VOTERS), batch.header, batch.contexts, *history, matches,
        CONTEXT=context, CHUNK=chunk, VOTERS=VOTERS, num_warps=1,
    )  # fmt: skip
    launch(
        _vote, (count,), batch.header, history.chunks, matches, *guesses,
        CHUNK=chunk, VOTERS=VOTERS, DEPTH=depth, num_warps=1,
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
    OVERLAP: tl.constexpr,
) -> None:
    voter, cols = tl.program_id(1), tl.arange(0, CHUNK)
    for index in range(tl.program_id(0), tl.load(header), tl.num_programs(0)):
        newest = contexts + (index + 1) * CONTEXT - 1
        best = tl.zeros((CHUNK,), tl.int32)
        for entry in range(
            tl.load(spans + 2 * index) + voter, tl.load(spans + 2 * index + 1), VOTERS
        ):
            address = tl.load(tables + entry) * CHUNK + cols
            matching = (cols >= CONTEXT) & (tl.load(chunks + address) >= 0)
            back, more = 0, 1
            while more > 0:
                matching &= tl.load(chunks + address - 1 - back, matching) == tl.load(newest - back)
                back += 1
                best = tl.maximum(best, tl.where(matching, back * _ADDRESSES + address, 0))
                more = tl.where(back < CONTEXT, tl.max(matching.to(tl.int32)), 0)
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
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    if index < tl.load(header):
        match = tl.load(matches + index * VOTERS + tl.arange(0, VOTERS))
        length, address = match // _ADDRESSES, match % _ADDRESSES
        for depth in range(DEPTH):
            inside = (length > 0) & (address % CHUNK + depth < CHUNK)
            token = tl.load(chunks + address + depth, inside, -1)
            length = tl.where(token >= 0, length, 0)
            longest = tl.max(length)
            voting = (length == longest) & (length > 0)
            votes = tl.sum(((token[:, None] == token[None, :]) & voting[None, :]).to(tl.int32), 1)
            agreed, cast = tl.max(tl.where(voting, votes, 0)), tl.sum(voting.to(tl.int32))
            winner = tl.max(tl.where(voting & (votes == agreed), token, -1))
            length = tl.where(token == winner, length, 0)

            matched = longest + depth
            by_length = tl.minimum(matched, 5) - 1 + tl.minimum((matched + 1) // 8, 3)
            unanimous = 4 + tl.minimum(agreed - 1, 2) + (agreed > 4).to(tl.int32)
            by_votes = tl.where(agreed == cast, unanimous, 4 * agreed // tl.maximum(cast, 1))
            kind = tl.where(winner >= 0, 8 * by_length + by_votes, -1)
            tl.store(guesses + index * DEPTH + depth, winner)
            tl.store(classes + index * DEPTH + depth, kind)
