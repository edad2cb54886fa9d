"""Placing and checking drafts, in torch."""

import torch
from torch import Tensor

from sampler_kernels.operands import DraftBatch, Guesses, StepRows


def catch_up(batch: DraftBatch, drawn: Tensor) -> None:
    count, *_, first_drafted = batch.header.tolist()
    for index, draw in enumerate(batch.previous[:count].tolist()):
        shift = int(batch.accepted[draw]) if draw >= first_drafted else 0
        new = drawn[draw : draw + shift + 1] if draw >= 0 else drawn[:0]
        batch.contexts[index] = torch.cat([batch.tails[index, len(new) :], new])
        batch.shifts[index] = shift


def place(batch: DraftBatch, guesses: Guesses, rows: StepRows) -> None:
    count, width, first_row, first_draw, _ = batch.header.tolist()
    if not count:
        return
    classes = guesses.classes[:count, : width - 1].long()
    worth = (classes >= 0) & (batch.chances[classes].cumprod(1) >= batch.chances[-1])
    shifts, rooms = batch.shifts[:count, None], batch.rooms[:count, None]
    live = (1 + worth.cumprod(1).sum(1, keepdim=True)).minimum(rooms - shifts).clamp(min=0)
    batch.live[:count] = live[:, 0]

    depth = torch.arange(width, device=live.device)
    ahead = (shifts + depth.minimum((live - 1).clamp(min=0))).minimum(rooms - 1)
    tokens = torch.cat([batch.contexts[:count, -1:], guesses.tokens[:count, : width - 1]], 1)
    slots = batch.slots[:count].transpose(0, 1).take_along_dim(ahead[None], 2)
    own = slice(first_row, first_row + count * width)
    rows.tokens[own] = tokens.where(depth < live, 0).flatten()
    rows.positions[own] = (batch.starts[:count, None] + ahead).flatten()
    rows.slots[:, own] = slots.where(depth < live, -1).flatten(1)
    rows.keys[first_draw:][: count * width] = batch.keys[:count].gather(1, ahead).flatten()


def verify(batch: DraftBatch, guesses: Guesses, drawn: Tensor) -> None:
    count, width, _, first, _ = batch.header.tolist()
    if not count:
        return
    own, live = slice(first, first + count * width), batch.live[:count]
    right = drawn[own].view(count, width) == guesses.tokens[:count, :width]
    batch.hits[:count] = right.cumprod(1).sum(1).minimum(live)
    batch.accepted[own][::width] = batch.hits[:count].minimum(live - 1).clamp(min=0)
