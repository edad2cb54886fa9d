"""A step's inputs as one int32 buffer, so that they reach the device in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sampler.scheduling.plan import Ints, StepPlan
from sampler_kernels.operands import Draws, Spans


class StepShape(NamedTuple):
    """What fixes a step's launches, and the layout of its inputs. Sizes include padding."""

    rows: int
    draws: int
    truncates: bool

    @property
    def sections(self) -> tuple[int, int]:
        """Lengths of a per-row and a per-draw section, which keep each 16-byte aligned."""
        return -(-self.rows // 4) * 4, -(-self.draws // 4) * 4

    @property
    def fixed_words(self) -> int:
        rows, draws = self.sections
        return 3 * rows + 7 * draws


class DeviceInputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    draw_rows: Tensor
    draws: Draws
    attention_work: Tensor


def spans_of(plan: StepPlan) -> Spans:
    return Spans(plan.starts, plan.counts, plan.page_offsets, plan.pages, plan.prompt_lengths)


def pack(plan: StepPlan, attention_work: Ints, shape: StepShape, buffer: Ints) -> int:
    """Fill the start of `buffer`; return how many words that took. Padding draws are greedy."""
    rows, draws = shape.sections
    fixed = shape.fixed_words
    buffer[:fixed] = 0
    per_row = buffer[: 3 * rows].reshape(3, rows)
    per_row[2] = -1
    per_row[:, : len(plan.tokens)] = plan.tokens, plan.positions, plan.slots
    per_draw = buffer[3 * rows : fixed].reshape(7, draws)
    count = len(plan.draw_rows)
    per_draw[:3, :count] = plan.draw_rows, plan.top_ks, plan.targets
    per_draw[3:5].view(np.float32)[:, :count] = plan.temperatures, plan.top_ps
    per_draw[5:].reshape(-1).view(np.int64)[:count] = plan.keys
    buffer[fixed : fixed + len(attention_work)] = attention_work
    return fixed + len(attention_work)


def unpack(buffer: Tensor, shape: StepShape) -> DeviceInputs:
    """Views of the device's copy of the buffer."""
    rows, draws = shape.sections
    tokens, positions, slots = buffer[: 3 * rows].view(3, rows)[:, : shape.rows]
    per_draw = buffer[3 * rows : shape.fixed_words].view(7, draws)
    draw_rows, top_ks, targets, temperatures, top_ps = per_draw[:5, : shape.draws]
    keys = buffer[shape.fixed_words - 2 * draws : shape.fixed_words].view(torch.int64)
    settings = Draws(
        keys[: shape.draws], temperatures.view(torch.float32), top_ps.view(torch.float32),
        top_ks, targets,
    )  # fmt: skip
    return DeviceInputs(tokens, positions, slots, draw_rows, settings, buffer[shape.fixed_words :])
