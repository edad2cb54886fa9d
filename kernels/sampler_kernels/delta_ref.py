"""Gated DeltaNet in torch."""

from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sampler_kernels.delta_plan import CHUNK, ITEM, DeltaWeights, StateBatch
from sampler_kernels.norm_ref import rms_norm
from sampler_kernels.operands import Ints
from sampler_kernels.variants import DeltaShape


class _Memory:
    """One layer's part of every state, as lines that are short enough to lie within a page."""

    def __init__(self, batch: StateBatch, work: Ints, layer: int) -> None:
        self._form, self._work, self._start = batch.form, work, layer * batch.form.layer_size
        self._planes, self._pages, self._cell = batch.pool.shape
        self._line = gcd(self._cell, self._form.matrix_size, self._form.row_size)
        self.lines = batch.pool.view(-1, self._line)

    def matrices(self, tables: Ints) -> Tensor:
        return self._index(tables, np.zeros_like(tables), self._form.matrix_size)

    def rows(self, tables: Ints, positions: Ints) -> Tensor:
        form = self._form
        starts = form.matrix_size + positions % form.ring_length * form.row_size
        return self._index(tables, starts, form.row_size)

    def _index(self, tables: Ints, starts: Ints, size: int) -> Tensor:
        offsets = self._start + starts[:, None] + np.arange(0, size, self._line)
        cells, within = np.divmod(offsets, self._cell)
        pages = self._work[tables[:, None] + cells // self._planes]
        index = ((cells % self._planes * self._pages + pages) * self._cell + within) // self._line
        return torch.from_numpy(index).to(self.lines.device)


class _Spans(NamedTuple):
    rows: Ints
    firsts: Ints
    ends: Ints
    tables: Ints
    boundaries: Ints
    """Both [sequences, 3], as in an item of the plan."""


def delta_rule(
    projected: Tensor, weights: DeltaWeights, eps: float, batch: StateBatch, layer: int
) -> Tensor:
    work, positions, slots = (t.cpu().numpy() for t in (batch.work, batch.positions, batch.slots))
    items, shape = work[2 : 2 + ITEM * work[0]].reshape(-1, ITEM), batch.form.shape
    rows, counts = items[:, 0], items[:, 1]
    ends = np.where(slots[rows] >= 0, positions[rows + counts - 1] + 1, positions[rows])
    spans = _Spans(rows, positions[rows], ends, items[:, 2:8:2], items[:, 3:8:2])
    memory, chunks = _Memory(batch, work, layer), (ends - spans.boundaries[:, 0]) // CHUNK + 1
    # This needs no room for chunks, but holds every plan to what the Triton kernels need of it.
    planned = np.diff(items[:, 8], append=work[1])
    assert (spans.boundaries[:, 0] + CHUNK * planned >= ends).all()
    assert work[1] <= batch.form.most_chunks(len(projected), batch.sequences)
    new = functional.pad(projected[:, : shape.kept], (0, batch.form.row_size - shape.kept))
    mixed = projected.new_zeros((len(projected), shape.value_heads, shape.value_dim))
    for count in np.unique(chunks):
        alike = _Spans(*(column[chunks == count] for column in spans))
        _advance(shape, weights, memory, alike, int(count), new, mixed)
    z = projected[:, shape.kept :].float()
    return (rms_norm(mixed, weights.gain, eps).flatten(1) * functional.silu(z)).to(mixed.dtype)


def _advance(
    shape: DeltaShape, weights: DeltaWeights, memory: _Memory, spans: _Spans, chunks: int,
    new: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """Fills the sequences' rows of `out`, and saves their states."""
    lines, lead = memory.lines, shape.taps - 1
    read, boundaries = spans.tables[:, 0], spans.boundaries[:, 0]
    at: Any = boundaries[:, None] + np.arange(-lead, chunks * CHUNK, dtype=np.int32)
    firsts, ends = spans.firsts[:, None], spans.ends[:, None]
    # Masks in numpy, with which torch's annotations do not let a tensor be indexed.
    old: Any
    fresh: Any
    old, fresh = (at >= 0) & (at < firsts), (at >= firsts) & (at < ends)
    step_rows: Any = (spans.rows[:, None] + at - firsts)[fresh]
    rows = new.new_zeros((*at.shape, new.shape[1]))
    rows[fresh] = new[step_rows]
    rows[old] = lines[memory.rows(read[old.nonzero()[0]], at[old])].flatten(1)
    size = shape.value_heads, shape.value_dim, shape.key_dim
    matrices = new.new_zeros((len(at), *size), dtype=torch.float32)
    begun: Any = boundaries > 0
    stored = lines[memory.matrices(read[begun])].flatten(1)
    matrices[begun] = stored.view(torch.float32).view(-1, *size)

    real = torch.from_numpy((at < ends)[:, lead:]).to(new.device)
    inputs, results = _inputs(shape, weights, rows, real), []
    for chunk, parts in enumerate(zip(*(x.split(CHUNK, 2) for x in inputs), strict=True)):
        due = (spans.boundaries == boundaries[:, None] + chunk * CHUNK) & (spans.boundaries > 0)
        owners, saves = due[:, 1:].nonzero()
        if len(owners):
            index = memory.matrices(spans.tables[owners, saves + 1])
            lines[index] = matrices[owners].view(lines.dtype).view(*index.shape, -1)
        result, matrices = _chunk(matrices, *parts)
        results.append(result)
    out[step_rows] = torch.cat(results, 2).transpose(1, 2)[fresh[:, lead:]].to(out.dtype)

    for save, high in (1, ends), (2, spans.boundaries[:, 2:]):
        tables, low = spans.tables[:, save], spans.boundaries[:, save, None] - lead
        kept: Any = (at >= low.clip(0)) & (at < high) & (tables[:, None] >= 0)
        index = memory.rows(tables[kept.nonzero()[0]], at[kept])
        lines[index] = rows[kept].view(*index.shape, lines.shape[1])


def _inputs(shape: DeltaShape, weights: DeltaWeights, rows: Tensor, real: Tensor) -> list[Tensor]:
    """The arguments of `_chunk` for all rows, each [sequences, heads, rows, ...]."""
    length, group = real.shape[1], shape.value_heads // shape.key_heads
    x, taps = rows[..., : shape.channels].float(), weights.conv[:, 0].float()
    x = torch.stack([x[:, tap : tap + length] * taps[:, tap] for tap in range(shape.taps)]).sum(0)
    x = functional.silu(x.to(rows.dtype)).float()
    qk = x[..., : -shape.values].unflatten(2, (-1, shape.key_dim))
    qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(group, 2).chunk(2, 2)
    v = x[..., -shape.values :].unflatten(2, (-1, shape.value_dim))
    b, a = rows[:, -length:, shape.channels : shape.kept, None].chunk(2, 2)
    rates = weights.a_log.float().exp()[:, None]
    log_decay = -rates * functional.softplus(a.float() + weights.dt_bias[:, None])
    parts = [q * shape.key_dim**-0.5, k, v, b.sigmoid().float(), log_decay]
    # As in the kernel, a row that is not finite must not reach earlier ones.
    good = real[..., None, None] & torch.cat(parts, 3).sum(3, keepdim=True).isfinite()
    spoiled = (real[..., None, None] & ~good).cumsum(1) > 0
    return [x.transpose(1, 2) for x in (*(part.where(good, 0) for part in parts), spoiled)]


def _chunk(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor,
    spoiled: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The outputs of a chunk's rows, and the state after them."""
    faded = log_decay.cumsum(2)
    left, carried = (faded - faded.mT).clamp(max=0).exp().tril(), faded.exp()
    errors = beta * (v - k @ matrix.mT * carried)
    overlaps = beta * (k @ k.mT) * left
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    out = q @ matrix.mT * carried + (q @ k.mT * left) @ written
    matrix = matrix * carried[:, :, -1:] + written.mT @ (k * left[:, :, -1:].mT)
    return out.masked_fill(spoiled, torch.nan), matrix.masked_fill(spoiled[:, :, -1:], torch.nan)
