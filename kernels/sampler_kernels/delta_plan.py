"""How a gated DeltaNet layer's state is stored, and what a step does with it.

Tokens are taken in chunks at fixed positions, by decode and prefill alike. So a state holds the
recurrence only up to a chunk's edge, its boundary, and then a ring of the projected rows since.
A step starts again from the boundary, and a rejected draft is only a row that gets overwritten.

A state is one run of elements, spread over pages of the KV pool. For each layer it has float32
[value heads, value size, key size], and then the ring, in which a row is at `position % length`.

The plan is one int32 array: the count of items, an item for each sequence, and the page tables.

    item: first row, rows, and (page table offset, boundary) for the state that it reads, the
          state that it writes, and a snapshot for the prefix cache. -1 stands for no table.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from sampler_kernels.operands import Ints
from sampler_kernels.variants import DeltaShape

CHUNK = 16
"""Short, since every decode repeats the rows since the boundary."""
ITEM = 8
MAX_TAPS = 4
"""Of the short convolution, in the Triton kernel."""


class DeltaWeights(NamedTuple):
    conv: Tensor
    """[channels, 1, taps]."""
    a_log: Tensor
    dt_bias: Tensor
    """Both [value heads]. A row decays the state by exp(-exp(a_log) * softplus(a + dt_bias))."""
    gain: Tensor
    """[value size]: of the output's norm."""


class StateForm(NamedTuple):
    """Sizes are in elements of the model's dtype."""

    shape: DeltaShape
    itemsize: int
    drafts: int = 0

    @property
    def piece(self) -> int:
        """Everything is aligned to this, so no head's row straddles two pages."""
        return 2 * max(self.shape.key_dim, self.shape.value_dim)

    @property
    def matrix_size(self) -> int:
        return self.shape.values * self.shape.key_dim * 4 // self.itemsize

    @property
    def row_size(self) -> int:
        return -(-self.shape.kept // self.piece) * self.piece

    @property
    def ring_length(self) -> int:
        """A boundary is planned before the drafts of two steps are known to be accepted."""
        return self.shape.taps - 1 + CHUNK + 2 * self.drafts

    @property
    def layer_size(self) -> int:
        return self.matrix_size + self.ring_length * self.row_size


class StateBatch(NamedTuple):
    form: StateForm
    pool: Tensor
    """[planes, pages, elements]. A state runs through all planes of one page, then the next."""
    positions: Tensor
    slots: Tensor
    """[T]: negative for padding. Within a sequence, padding repeats its last position."""
    work: Tensor
    """The plan, on the device."""


def plan_size_limit(sequences: int, state_pages: int) -> int:
    return 1 + sequences * (ITEM + 3 * state_pages)


def plan_states(counts: Ints, states: Ints, pages: Ints) -> Ints:
    """`states` is [sequences, 3, 2], as in an item but with offsets into `pages`."""
    offsets, boundaries = states[..., 0], states[..., 1]
    offsets = np.where(offsets < 0, -1, offsets + 1 + ITEM * len(counts))
    pairs = np.stack([offsets, boundaries], 2).reshape(-1, ITEM - 2)
    items = np.column_stack([np.cumsum(counts) - counts, counts, pairs])
    return np.concatenate([[len(counts)], items.ravel(), pages], dtype=np.int32)
