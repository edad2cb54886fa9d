"""Gated DeltaNet's recurrence, and the gated norm of its output. delta_chunks.py comes before it.

One tile serves prefill, decode and drafts. Within a chunk, a later row reaches an earlier one only
as a product with zero, so a row has the same bits however many follow it. Matrices are transposed,
with the chunk's rows as columns, so that the state stays in registers.
"""

import triton.language as tl
from torch import Tensor

from sampler_kernels.delta_chunks import prepare_chunks, sequence_programs, silu
from sampler_kernels.delta_plan import CHUNK, ITEM, DeltaWeights, StateBatch
from sampler_kernels.delta_state import matrix_lines, span
from sampler_kernels.launch import await_inputs, jit, launch, register_cap


def delta_rule(
    projected: Tensor, weights: DeltaWeights, eps: float, batch: StateBatch, layer: int
) -> Tensor:
    """[T, values] from [T, projected]. `layer` counts DeltaNet layers. Padding is left unset."""
    form, pool, shape = batch.form, batch.pool, batch.form.shape
    projected = projected.contiguous()
    chunks = prepare_chunks(projected, weights, batch, layer)
    out = projected.new_empty((len(projected), shape.values))
    launch(
        _delta_rule, (shape.value_heads, sequence_programs(projected, batch)),
        projected[:, shape.kept :], pool, batch.positions, batch.slots, batch.work, layer,
        pool.shape[1], *chunks, weights.gain, out, eps,
        KEY_HEADS=shape.key_heads, HEADS=shape.value_heads, KEY=shape.key_dim,
        VALUE=shape.value_dim, STRIDE=shape.projected, PLANES=len(pool), CELL=pool.shape[2],
        LAYER=form.layer_size, MATRIX=form.matrix_size, CHUNK=CHUNK, ITEM=ITEM,
        num_warps=8 if shape.value_dim >= 128 else 4, num_stages=1, **register_cap(out.dtype),
    )  # fmt: skip
    return out


@jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@jit
def _save(
    matrix: tl.tensor,
    state: tl.tuple,
    work: tl.tensor,
    item: tl.tensor,
    start: tl.tensor,
    boundary: tl.tensor,
    unchanged: tl.tensor,
    CELL: tl.constexpr,
) -> None:
    """Stores it in each state that the item writes at this boundary, but for table `unchanged`."""
    pool, pages, _, planes, cell = state
    for save in tl.range(4, 8, 2, loop_unroll_factor=1):
        table = tl.load(item + save)
        if (tl.load(item + save + 1) == boundary) & (table != unchanged):
            after = pool, pages, work + table, planes, cell
            lines = matrix_lines(after, start, matrix.shape[0], matrix.shape[1], CELL)
            tl.store(lines + tl.arange(0, matrix.shape[1])[None, :], matrix)


@jit
def _delta_rule(
    gates: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    work: tl.tensor,
    layer: tl.int32,
    pages: tl.int32,
    rows: tl.tensor,
    squares: tl.tensor,
    all_faded: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    STRIDE: tl.constexpr,
    PLANES: tl.constexpr,
    CELL: tl.constexpr,
    LAYER: tl.constexpr,
    MATRIX: tl.constexpr,
    CHUNK: tl.constexpr,
    ITEM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    channels: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    head, steps, count = tl.program_id(0), tl.arange(0, CHUNK), tl.load(work)
    dims, lines = tl.arange(0, KEY)[None, :], tl.arange(0, VALUE)[:, None]
    q_column, own = head // (HEADS // KEY_HEADS) * KEY, layer * LAYER + head * (MATRIX // HEADS)
    await_inputs(OVERLAP)

    # Addresses that were hoisted out of this loop would push the state out of the registers.
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        item = work + 2 + ITEM * index
        row, first, end = span(item, positions, slots)
        read, start, chunk = tl.load(item + 2), tl.load(item + 3), tl.load(item + 8).to(tl.int64)
        before = pool, pages, work + read, PLANES, CELL
        matrix = tl.zeros((VALUE, KEY), tl.float32)
        if start > 0:
            matrix = tl.load(matrix_lines(before, own, VALUE, KEY, CELL) + dims)
            _save(matrix, before, work, item, own, start, read, CELL)

        # Through a `for` loop, the compiler would carry the matrix in several layouts at once.
        while start < end:
            position, at = start + steps, chunk * HEADS + head
            real, new = position < end, (position >= first) & (position < end)
            prepared = rows + chunk * (CHUNK * channels)
            queries = prepared + q_column + (steps[:, None] * channels + dims)
            q = tl.load(queries, new[:, None], 0.0)
            k = tl.load(queries + KEY_HEADS * KEY, real[:, None], 0.0)
            values = prepared + 2 * KEY_HEADS * KEY + head * VALUE
            v = tl.load(values + (steps[None, :] * channels + lines), real[None, :], 0.0)
            square = squares + 2 * at * CHUNK * CHUNK + (steps[:, None] * CHUNK + steps[None, :])
            writes, reads = tl.load(square), tl.load(square + CHUNK * CHUNK)
            faded = tl.load(all_faded + at * CHUNK + steps[None, :])
            last = tl.load(all_faded + at * CHUNK + CHUNK - 1)
            step_row = (row + start - first).to(tl.int64)
            gate = gates + step_row * STRIDE + head * VALUE + (steps[None, :] * STRIDE + lines)
            z = tl.load(gate, new[None, :], 0.0)

            carried = tl.exp(faded)
            errors = v.to(tl.float32) - _dot(matrix, k.T) * carried
            mixed = _dot(matrix, q.T) * carried
            written = _dot(tl.where(faded == faded, errors, 0.0), writes)
            mixed += _dot(written, reads)
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / VALUE + eps)[None, :]
            mixed *= tl.load(gain + lines).to(tl.float32)
            target = out + (step_row * HEADS + head) * VALUE
            cells = steps[None, :] * (HEADS * VALUE) + lines
            tl.store(target + cells, mixed * silu(z.to(tl.float32)), new[None, :])

            start, chunk = start + CHUNK, chunk + 1
            if start <= end:
                matrix = matrix * tl.exp(last) + _dot(written * tl.exp(last - faded), k)
                _save(matrix, before, work, item, own, start, -1, CELL)
