"""How a gated DeltaNet layer's state is stored, and what a step does with it.

Tokens are taken in chunks at fixed positions, by decode and prefill alike. So a state holds the
recurrence only up to a chunk's edge, its boundary, and then a ring of the projected rows since.
A step starts again from the boundary, and a rejected draft is only a row that gets overwritten.

A state is one run of elements, spread over pages of the KV pool. For each layer it has float32
[value heads, value size, key size], and then the ring, in which a row is at `position % length`.

The plan is one int32 array: the counts of items and of chunks, an item for each sequence, each
chunk's item, and the page tables.

    item: first row, rows; (page table offset, boundary) for the state that it reads, the state that
          it writes, and a snapshot for the prefix cache; first chunk. -1 stands for no table.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from sampler_kernels.operands import Ints
from sampler_kernels.variants import DeltaShape

CHUNK = 16
"""Short, since every decode repeats the rows since the boundary."""
ITEM = 9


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

    def most_chunks(self, rows: int, sequences: int) -> int:
        """Of a step. Each sequence may repeat a whole ring of rows, and end in a partial chunk."""
        repeated = self.ring_length - (self.shape.taps - 1)
        return (rows + min(rows, sequences) * (repeated + CHUNK - 1)) // CHUNK


class StateBatch(NamedTuple):
    form: StateForm
    pool: Tensor
    """[planes, pages, elements]. A state runs through all planes of one page, then the next."""
    positions: Tensor
    slots: Tensor
    """[T]: negative for padding. Within a sequence, padding repeats its last position."""
    work: Tensor
    """The plan, on the device."""
    sequences: int
    """No fewer than it has."""


def plan_size_limit(form: StateForm, rows: int, sequences: int, state_pages: int) -> int:
    return 2 + sequences * (ITEM + 3 * state_pages) + form.most_chunks(rows, sequences)


def plan_states(starts: Ints, counts: Ints, states: Ints, pages: Ints) -> Ints:
    """`starts` may be upper bounds. `states` is [sequences, 3, 2], as in an item but with offsets
    into `pages`.
    """
    offsets, boundaries = states[..., 0], states[..., 1]
    chunks = -((boundaries[:, 0] - starts - counts) // CHUNK)
    owners = np.arange(len(counts)).repeat(chunks)
    offsets = np.where(offsets < 0, -1, offsets + 2 + ITEM * len(counts) + len(owners))
    pairs = np.stack([offsets, boundaries], 2).reshape(-1, 6)
    items = np.column_stack([counts.cumsum() - counts, counts, pairs, chunks.cumsum() - chunks])
    return np.concatenate(
        [[len(counts), len(owners)], items.ravel(), owners, pages], dtype=np.int32
    )
