"""The part of gated DeltaNet that does not depend on the state, for all chunks side by side.

That is the short convolution, the gates, and how a chunk's rows act on each other. The recurrence
is then left with a few products, and needs so few registers that two programs fit together.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.attention import LOG2_E
from sampler_kernels.delta_plan import CHUNK, ITEM, DeltaWeights, StateBatch
from sampler_kernels.delta_state import address, head_pointers, row_pointers, span
from sampler_kernels.launch import await_inputs, jit, launch, register_cap

_MOST_PROGRAMS = 256
"""Along a grid's axis of sequences or chunks. Programs take further ones in strides."""


class Chunks(NamedTuple):
    rows: Tensor
    """[chunks, CHUNK, channels]: queries and keys of unit length, and values."""
    squares: Tensor
    """[chunks, value heads, 2, CHUNK, CHUNK]. At [j, i], the first has what row j's error makes row
    i write, and the second what row i reads of what row j wrote."""
    faded: Tensor
    """[chunks, value heads, CHUNK]: the log of the decay since the chunk began. It is NaN from the
    first row on that is not finite."""


def sequence_programs(projected: Tensor, batch: StateBatch) -> int:
    return min(len(projected), batch.sequences, _MOST_PROGRAMS)


def prepare_chunks(
    projected: Tensor, weights: DeltaWeights, batch: StateBatch, layer: int
) -> Chunks:
    """Also moves each state's ring on."""
    form, pool, shape = batch.form, batch.pool, batch.form.shape
    count = form.most_chunks(len(projected), batch.sequences)
    chunks = Chunks(
        projected.new_empty((count, CHUNK, shape.channels)),
        projected.new_empty((count, shape.value_heads, 2, CHUNK, CHUNK)),
        projected.new_empty((count, shape.value_heads, CHUNK), dtype=torch.float32),
    )
    step = projected, pool, batch.positions, batch.slots, batch.work, layer, pool.shape[1]
    sizes = {
        "STRIDE": shape.projected, "PLANES": len(pool), "CELL": pool.shape[2],
        "LAYER": form.layer_size, "MATRIX": form.matrix_size, "ROW": form.row_size,
        "RING": form.ring_length, "TAPS": shape.taps, "CHUNK": CHUNK, "ITEM": ITEM,
    }  # fmt: skip
    launch(
        _prepare, (shape.key_heads, min(count, _MOST_PROGRAMS)), *step,
        weights.conv[:, 0].T.contiguous(), weights.a_log, weights.dt_bias, *chunks,
        shape.key_dim**-0.5, KEY_HEADS=shape.key_heads, HEADS=shape.value_heads,
        KEY=shape.key_dim, VALUE=shape.value_dim,
        PRECISION="ieee" if projected.dtype == torch.float32 or torch.version.hip else "tf32",
        num_warps=4, num_stages=1, **sizes, **register_cap(projected.dtype),
    )  # fmt: skip
    # Chunks share rows of the ring, so it is written only once all of them have read it.
    launch(
        _keep_rows, (sequence_programs(projected, batch), form.row_size // form.piece), *step,
        KEPT=shape.kept, PIECE=form.piece, num_warps=4, **sizes,
    )  # fmt: skip
    return chunks


@jit
def silu(x: tl.tensor) -> tl.tensor:
    """With a third of the instructions that `tl.sigmoid` takes."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return x * root * root


@jit
def _convolved(
    source: tl.tuple,
    conv: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """[CHUNK, DIM] of one head's queries, keys or values."""
    total = tl.zeros((position.shape[0], DIM), tl.float32)
    dims = tl.arange(0, DIM)[None, :].broadcast_to(total.shape)  # So all loads get one layout.
    for tap in tl.static_range(TAPS):
        rows, real = head_pointers(source, position - (TAPS - 1 - tap), column)
        x = tl.load(rows[:, None] + dims, real[:, None], 0.0).to(tl.float32)
        total = tl.fma(x, tl.load(conv + tap * CHANNELS + column + dims).to(tl.float32), total)
    return silu(total)


@jit
def _inverse(upper: tl.tensor, CHUNK: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly upper triangle, from diagonal blocks that double in size."""
    rows, cols = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == cols, 1.0, tl.where((rows ^ cols) == 1, -upper, 0.0))
    for level in tl.static_range(1, CHUNK.bit_length() - 1):
        corners = tl.where((rows ^ cols) >> level == 1, upper, 0.0)
        half = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(half, inverse, input_precision=PRECISION)
    return inverse


@jit
def _prepare(
    projected: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    work: tl.tensor,
    layer: tl.int32,
    pages: tl.int32,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    rows: tl.tensor,
    squares: tl.tensor,
    all_faded: tl.tensor,
    scale: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
    STRIDE: tl.constexpr,
    PLANES: tl.constexpr,
    CELL: tl.constexpr,
    LAYER: tl.constexpr,
    MATRIX: tl.constexpr,
    ROW: tl.constexpr,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    ITEM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    dtype: tl.constexpr = projected.dtype.element_ty
    channels: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    group: tl.constexpr = HEADS // KEY_HEADS
    key_head, steps = tl.program_id(0), tl.arange(0, CHUNK)
    q_column, k_column = key_head * KEY, (KEY_HEADS + key_head) * KEY
    owners, count = work + 2 + ITEM * tl.load(work), tl.load(work + 1)
    await_inputs(OVERLAP)

    # Addresses that were hoisted out of these loops would leave room for fewer programs.
    for chunk in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        item = work + 2 + ITEM * tl.load(owners + chunk)
        row, first, end = span(item, positions, slots)
        start = tl.load(item + 3) + CHUNK * (chunk - tl.load(item + 8))
        if start < end:
            before = pool, pages, work + tl.load(item + 2), PLANES, CELL
            source = projected, row, first, end, before, layer * LAYER + MATRIX, RING, ROW, STRIDE
            position, place = start + steps, tl.cast(chunk, tl.int64)
            real, own = position < end, rows + (place * CHUNK + steps[:, None]) * channels
            q = _convolved(source, conv, position, q_column, KEY, channels, TAPS)
            k = _convolved(source, conv, position, k_column, KEY, channels, TAPS)

            # 0 * NaN would reach earlier rows, so whatever is not finite counts as zeros.
            q_size, k_size = tl.sum(q * q, 1), tl.sum(k * k, 1)
            finite = real & (q_size + k_size < float("inf"))
            q = tl.where(finite[:, None], q * (tl.rsqrt(q_size + 1e-6) * scale)[:, None], 0.0)
            k = tl.where(finite[:, None], k * tl.rsqrt(k_size + 1e-6)[:, None], 0.0)
            q, k, dims = q.to(dtype), k.to(dtype), tl.arange(0, KEY)[None, :]
            tl.store(own + q_column + dims, q, (real & (position >= first))[:, None])
            tl.store(own + k_column + dims, k, real[:, None])
            overlaps = tl.dot(k, k.T, input_precision="ieee")
            scores = tl.dot(k, q.T, input_precision="ieee")

            for head in tl.range(key_head * group, (key_head + 1) * group, disable_licm=True):
                v_column = 2 * KEY_HEADS * KEY + head * VALUE
                v = _convolved(source, conv, position, v_column, VALUE, channels, TAPS).to(dtype)
                b = tl.load(row_pointers(source, position, channels + head)[0], real, 0.0)
                a = tl.load(row_pointers(source, position, channels + HEADS + head)[0], real, 0.0)
                a = a.to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
                rate = tl.exp(tl.load(a_log + head).to(tl.float32))
                log_decay = -rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
                beta = tl.sigmoid(b.to(tl.float32))
                tl.store(own + v_column + tl.arange(0, VALUE)[None, :], v, real[:, None])

                size = tl.sum(tl.abs(v).to(tl.float32), 1)
                good = finite & (size + beta - log_decay < float("inf"))
                log_decay = tl.where(good, log_decay, tl.where(real, float("nan"), 0.0))
                faded, beta = tl.cumsum(log_decay, 0), tl.where(good, beta, 0.0)
                at = place * HEADS + head
                tl.store(all_faded + at * CHUNK + steps, faded)

                # [j, i] is what is left at row i of what row j wrote.
                ages = faded[None, :] - faded[:, None]
                reaches = (steps[:, None] <= steps[None, :]) & (ages == ages)
                left = tl.where(reaches, tl.exp(ages), 0.0)
                later = steps[:, None] < steps[None, :]
                upper = tl.where(later, overlaps * left * beta[None, :], 0.0)
                square = squares + (2 * at * CHUNK + steps[:, None]) * CHUNK + steps[None, :]
                tl.store(square, _inverse(upper, CHUNK, PRECISION) * beta[:, None])
                tl.store(square + CHUNK * CHUNK, scores * left)


@jit
def _keep_rows(
    projected: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    work: tl.tensor,
    layer: tl.int32,
    pages: tl.int32,
    KEPT: tl.constexpr,
    PIECE: tl.constexpr,
    STRIDE: tl.constexpr,
    PLANES: tl.constexpr,
    CELL: tl.constexpr,
    LAYER: tl.constexpr,
    MATRIX: tl.constexpr,
    ROW: tl.constexpr,
    RING: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    ITEM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column, dims = tl.program_id(1) * PIECE, tl.arange(0, PIECE)[None, :]
    ring = layer * LAYER + MATRIX
    await_inputs(OVERLAP)
    for index in range(tl.program_id(0), tl.load(work), tl.num_programs(0)):
        item = work + 2 + ITEM * index
        row, first, end = span(item, positions, slots)
        read = tl.load(item + 2)
        before = pool, pages, work + read, PLANES, CELL
        source = projected, row, first, end, before, ring, RING, ROW, STRIDE
        # The snapshot comes first, since it may need rows that the state is about to overwrite.
        for save in tl.static_range(6, 2, -2):
            table, boundary = tl.load(item + save), tl.load(item + save + 1)
            after = pool, pages, work + table, PLANES, CELL
            low = tl.maximum(boundary - (TAPS - 1), tl.where(table == read, first, 0))
            high = tl.where(table < 0, 0, boundary if save == 6 else end)
            for start in range(low, high, CHUNK):
                position = start + tl.arange(0, CHUNK)
                inside = (position < high)[:, None] & (column + dims < KEPT)
                rows = tl.load(head_pointers(source, position, column)[0][:, None] + dims, inside)
                at = address(after, ring + position % RING * ROW + column, position < high)
                tl.store(at[:, None] + dims, rows, inside)
            tl.debug_barrier()
