"""A padded or packed batch as the sampler would see it: sequences, one after another."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sampler_kernels.delta_plan import StateBatch, StateForm, plan_states
from sampler_kernels.operands import PAGE, AttentionBatch, Spans
from trainer_bridge.exact.flash import Sequences
from trainer_bridge.exact.support import Setup, refusal


class Padded(NamedTuple):
    """The sequences side by side, each padded on the right with its last token."""

    batches: list[Tensor]
    """Each is [sequences, length], and holds indices of tokens."""
    places: Tensor | None
    """Where each token is in the batches, flattened and joined; None if they are in order."""

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """[sequences, length, ...] from [T, ...], for one of the batches."""
        taken = x.contiguous() if self.places is None else x.index_select(0, rows.flatten())
        return taken.view(*rows.shape, *x.shape[1:])

    def join(self, batches: list[Tensor]) -> Tensor:
        """[T, ...] from all the batches."""
        flat = [batch.flatten(0, 1) for batch in batches]
        return flat[0] if self.places is None else torch.cat(flat).index_select(0, self.places)


class Layout:
    """Padding is treated as a sequence of its own, so it stays in place and gives finite values.

    Not a dataclass, since FSDP2 would look inside one and cast its tensors.
    """

    def __init__(self, setup: Setup, lengths: np.ndarray, cos_sin: Tensor) -> None:
        """`cos_sin` is on the model's device."""
        spec = setup.spec

        def send(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values.astype(np.int32)).to(cos_sin.device)

        def cut_at(firsts: np.ndarray) -> Sequences:
            bounds = np.append(np.flatnonzero(firsts), len(firsts))
            return Sequences(np.diff(bounds).tolist(), send(bounds))

        bounds = np.cumsum([0, *lengths])
        pages = np.cumsum([0, *(-(-lengths // PAGE))])
        positions = np.arange(bounds[-1]) - np.repeat(bounds[:-1], lengths)
        zeros = np.zeros_like(lengths)
        columns = zeros, lengths, pages[:-1], np.arange(pages[-1]), zeros
        spans = Spans._make([*(column.astype(np.int32) for column in columns), 0])
        work = setup.kernels.attention.plan(spans, spec.heads, spec.kv_heads, setup.dtype)

        self.batch = AttentionBatch(spans, send(positions), send(work))
        self.slots = send(np.repeat(pages[:-1] * PAGE, lengths) + positions)
        self.pages = int(pages[-1])
        self.cos_sin = cos_sin
        self.sequences = {
            chunk: cut_at((positions % chunk if chunk else positions) == 0)
            for chunk in {kind.chunk for kind in spec.attentions}
        }
        """By attention chunk size (0 for none). The backward pass treats chunks as sequences."""
        self._lengths, self._starts = lengths, bounds[:-1]
        self.states = None
        if spec.delta:  # No state is read or kept, so the pool is never touched.
            form = StateForm(spec.delta.shape, setup.dtype.itemsize)
            no_states = np.tile(np.array([-1, 0], np.int32), (len(lengths), 3, 1))
            work = plan_states(spans.starts, spans.counts, no_states, spans.pages[:0])
            pool = cos_sin.new_empty((1, 1, form.piece))
            self.states = StateBatch(
                form, pool, self.batch.positions, self.slots, send(work), len(lengths)
            )

    @cached_property
    def rope_factors(self) -> tuple[Tensor, Tensor]:
        """(cos, sin) [T, 1, D], where RoPE is x * cos + (x with its halves swapped) * sin."""
        cos, sin = self.cos_sin[self.batch.positions, None].chunk(2, dim=-1)
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    @cached_property
    def padded(self) -> Padded:
        """Batches of similar lengths, so that padding less than doubles the tokens."""
        sizes = np.ceil(np.log2(self._lengths))
        batches, places, offset = [], np.empty(self._lengths.sum(), np.int64), 0
        for size in np.unique(sizes):
            lengths, starts = self._lengths[sizes == size, None], self._starts[sizes == size, None]
            columns = np.arange(lengths.max())
            rows, real = starts + np.minimum(columns, lengths - 1), columns < lengths
            places[rows[real]] = offset + np.flatnonzero(real)
            batches.append(torch.from_numpy(rows).to(self.slots.device))
            offset += rows.size
        equal = self._lengths.min() == self._lengths.max()
        return Padded(batches, None if equal else torch.from_numpy(places).to(self.slots.device))


def sequence_lengths(
    shape: torch.Size, attention_mask: Tensor | None, position_ids: Tensor | None
) -> np.ndarray:
    """A sequence ends where the row does, where the mask flips, or where positions restart."""
    if attention_mask is None:
        real = np.ones(shape, bool)
    elif getattr(attention_mask, "shape", None) == shape:
        real = attention_mask.bool().cpu().numpy()
    else:
        raise refusal(f"an attention_mask that is not a tensor of shape {list(shape)}")
    if position_ids is None:
        positions = real.cumsum(axis=1) - 1
    else:
        positions = position_ids.expand(shape).cpu().numpy()

    first = np.ones(shape, bool)
    first[:, 1:] = (real[:, 1:] != real[:, :-1]) | (real[:, 1:] & (np.diff(positions) != 1))
    if len(late := np.argwhere(first & real & (positions != 0))):
        row, column = late[0]
        raise refusal(
            f"a sequence that starts at position {positions[row, column]} (row {row}, column "
            f"{column}): position_ids must count from 0, and attention_mask can have no holes"
        )
    return np.diff(np.flatnonzero(first), append=first.size)
