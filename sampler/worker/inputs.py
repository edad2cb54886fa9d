"""A step's inputs as one int32 buffer, so that they reach the device in one copy.

It holds the rows, the draws, and then an attention plan for each group of layers.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sampler.scheduling.plan import StepPlan
from sampler_kernels.operands import Draws, Ints, Spans


class StepShape(NamedTuple):
    """What fixes a step's launches, and the layout of its inputs. Sizes include padding."""

    rows: int
    draws: int
    truncates: bool
    groups: int
    rank_rows: tuple[int, ...] = ()
    """Each rank's rows, if they can differ from `rows`. In a graph they cannot."""

    @property
    def sections(self) -> tuple[int, int]:
        """Lengths of a per-row and a per-draw section, which keep each 16-byte aligned."""
        return -(-self.rows // 4) * 4, -(-self.draws // 4) * 4

    @property
    def fixed_words(self) -> int:
        rows, draws = self.sections
        return (2 + self.groups) * rows + 7 * draws


class DeviceInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    """[groups, rows]."""
    draw_rows: Tensor
    draws: Draws


def spans_of(plan: StepPlan) -> list[Spans]:
    """For each group of layers."""
    starts, drafting = plan.starts, len(plan.drafts.starts) if plan.drafts else 0
    if plan.drafts:
        starts = starts.copy()
        starts[-drafting:] += plan.drafts.max_shifts
    return [
        Spans(starts, plan.counts, plan.kv.offsets, pages, shared, drafting)
        for pages, shared in zip(plan.kv.pages, plan.kv.shared_lengths, strict=True)
    ]


def pack(plan: StepPlan | None, shape: StepShape, buffer: Ints) -> None:
    """Fills the rows and draws; without a plan, with padding alone. Padding draws are greedy."""
    fixed, draws = shape.fixed_words, shape.sections[1]
    buffer[:fixed] = 0
    per_row = buffer[: fixed - 7 * draws].reshape(2 + shape.groups, -1)
    per_row[2:] = -1
    if plan is None:
        return
    per_row[:2, : len(plan.tokens)] = plan.tokens, plan.positions
    per_row[2:, : len(plan.tokens)] = plan.kv.slots
    per_draw = buffer[fixed - 7 * draws : fixed].reshape(7, draws)
    count = len(plan.draw_rows)
    per_draw[:3, :count] = plan.draw_rows, plan.top_ks, plan.targets
    per_draw[3:5].view(np.float32)[:, :count] = plan.temperatures, plan.top_ps
    per_draw[5:].reshape(-1).view(np.int64)[:count] = plan.keys


def pack_adapters(plan: StepPlan | None, slots: Ints) -> None:
    """Gives each row its sequence's adapter slot. Padding has the base's -1."""
    slots[:] = -1
    if plan and plan.adapters is not None:
        slots[: len(plan.tokens)] = plan.adapters.repeat(plan.counts)


def unpack(buffer: Tensor, shape: StepShape) -> DeviceInputs:
    """Views of the device's copy of the buffer."""
    fixed, draws = shape.fixed_words, shape.sections[1]
    per_row = buffer[: fixed - 7 * draws].view(2 + shape.groups, -1)[:, : shape.rows]
    per_draw = buffer[fixed - 7 * draws : fixed].view(7, draws)
    draw_rows, top_ks, targets, temperatures, top_ps = per_draw[:5, : shape.draws]
    keys = buffer[fixed - 2 * draws : fixed].view(torch.int64)
    settings = Draws(
        keys[: shape.draws], temperatures.view(torch.float32), top_ps.view(torch.float32),
        top_ks, targets,
    )  # fmt: skip
    return DeviceInputs(per_row[0], per_row[1], per_row[2:], draw_rows, settings)
