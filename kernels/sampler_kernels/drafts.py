"""Puts drafts into a step's rows, and checks them against its draws.

The host plans a step before it knows how many drafts the last one accepted. So it gives each
sequence its earliest position, and these kernels move it on. A program takes one sequence.
"""

import triton.language as tl
from torch import Tensor

from sampler_kernels.launch import jit, launch
from sampler_kernels.operands import DraftBatch, Guesses, StepRows


def catch_up(batch: DraftBatch, drawn: Tensor) -> None:
    """Sets `shifts` and `contexts` from the last step, whose tokens are `drawn`."""
    count, context = batch.tails.shape
    launch(
        _catch_up, (count,), batch.header, batch.previous, batch.accepted, batch.tails, drawn,
        batch.shifts, batch.contexts, STRIDE=drawn.stride(0), CONTEXT=context, num_warps=1,
    )  # fmt: skip


def place(batch: DraftBatch, guesses: Guesses, rows: StepRows) -> None:
    """Writes each sequence's rows: its newest token, the drafts worth a row, and then padding."""
    count, groups, reach = batch.slots.shape
    launch(
        _place, (count,), batch.header, batch.chances, batch.starts, batch.rooms, batch.slots,
        batch.keys, batch.shifts, batch.contexts, batch.live, *guesses, *rows, rows.slots.stride(0),
        CONTEXT=batch.tails.shape[1], CLASSES=len(batch.chances) - 1, GROUPS=groups, REACH=reach,
        DEPTH=guesses.tokens.shape[1], num_warps=1,
    )  # fmt: skip


def verify(batch: DraftBatch, guesses: Guesses, drawn: Tensor) -> None:
    """Sets `hits` and `accepted`. A draft is right exactly when it equals the draw before it."""
    launch(
        _verify, (len(batch.live),), batch.header, batch.live, guesses.tokens, drawn, batch.hits,
        batch.accepted, STRIDE=drawn.stride(0), DEPTH=guesses.tokens.shape[1], num_warps=1,
    )  # fmt: skip


@jit
def _catch_up(
    header: tl.tensor,
    previous: tl.tensor,
    accepted: tl.tensor,
    tails: tl.tensor,
    drawn: tl.tensor,
    shifts: tl.tensor,
    contexts: tl.tensor,
    STRIDE: tl.constexpr,
    CONTEXT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, cols = tl.program_id(0), tl.arange(0, CONTEXT)
    if index < tl.load(header):
        draw = tl.load(previous + index)
        shift = tl.load(accepted + draw, draw >= tl.load(header + 4), 0)
        at = cols + tl.where(draw >= 0, shift + 1, 0)
        old = tl.load(tails + index * CONTEXT + at, at < CONTEXT, 0)
        new = tl.load(drawn + (draw + at - CONTEXT) * STRIDE, at >= CONTEXT, 0)
        tl.store(contexts + index * CONTEXT + cols, old + new)
        tl.store(shifts + index, shift)


@jit
def _place(
    header: tl.tensor,
    chances: tl.tensor,
    starts: tl.tensor,
    rooms: tl.tensor,
    slots_ahead: tl.tensor,
    keys_ahead: tl.tensor,
    shifts: tl.tensor,
    contexts: tl.tensor,
    lives: tl.tensor,
    guesses: tl.tensor,
    classes: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    group_stride: tl.int32,
    CONTEXT: tl.constexpr,
    CLASSES: tl.constexpr,
    GROUPS: tl.constexpr,
    REACH: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, depth = tl.program_id(0), tl.arange(0, DEPTH)
    if index < tl.load(header):
        width, shift, room = tl.load(header + 1), tl.load(shifts + index), tl.load(rooms + index)
        newest, guess = tl.load(contexts + (index + 1) * CONTEXT - 1), index * DEPTH + depth - 1
        token = tl.where(depth > 0, tl.load(guesses + guess, depth > 0, 0), newest)
        kind = tl.load(classes + guess, depth > 0, -1)
        chance = tl.cumprod(tl.load(chances + kind, kind >= 0, 1.0), 0)
        worth = ((kind >= 0) & (chance >= tl.load(chances + CLASSES))) | (depth == 0)
        live = tl.min(tl.where(worth & (depth < width) & (shift + depth < room), DEPTH, depth))
        tl.store(lives + index, live)

        # Padding repeats the last live position, so that attention reads no unwritten key.
        ahead = tl.minimum(shift + tl.minimum(depth, tl.maximum(live - 1, 0)), room - 1)
        own, inside = index * width + depth, depth < width
        row = tl.load(header + 2) + own
        tl.store(tokens + row, tl.where(depth < live, token, 0), inside)
        tl.store(positions + row, tl.load(starts + index) + ahead, inside)
        key = tl.load(keys_ahead + index * REACH + ahead)
        tl.store(keys + tl.load(header + 3) + own, key, inside)
        for group in tl.static_range(GROUPS):
            slot = tl.load(slots_ahead + (index * GROUPS + group) * REACH + ahead, depth < live, -1)
            tl.store(slots + group * group_stride + row, slot, inside)


@jit
def _verify(
    header: tl.tensor,
    lives: tl.tensor,
    guesses: tl.tensor,
    drawn: tl.tensor,
    hits: tl.tensor,
    accepted: tl.tensor,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    index, depth = tl.program_id(0), tl.arange(0, DEPTH)
    if index < tl.load(header):
        first, live = tl.load(header + 3) + index * tl.load(header + 1), tl.load(lives + index)
        token = tl.load(drawn + (first + depth) * STRIDE, depth < live, -2)
        right = tl.min(tl.where(token == tl.load(guesses + index * DEPTH + depth), DEPTH, depth))
        tl.store(hits + index, right)
        tl.store(accepted + first, tl.maximum(tl.minimum(right, live - 1), 0))
