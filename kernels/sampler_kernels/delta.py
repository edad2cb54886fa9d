"""Gated DeltaNet: the short convolution, the delta rule, and the gated norm of its output.

One kernel and one tile serve prefill, decode and drafts. Within a chunk, a later row reaches an
earlier one only as a product with zero, so a row has the same bits however many follow it.
Matrices are transposed, with the chunk's rows as columns, so that the state stays in registers.
"""

import torch
import triton.language as tl
from torch import Tensor

from sampler_kernels.attention import LOG2_E
from sampler_kernels.delta_plan import CHUNK, ITEM, MAX_TAPS, DeltaWeights, StateBatch
from sampler_kernels.launch import await_inputs, cdiv, jit, launch, prefetch
from sampler_kernels.norm import rounded
from sampler_kernels.tiles import current_gpu

_SEQUENCES = 256
"""Programs take further sequences in strides."""
_MAX_TAPS = tl.constexpr(MAX_TAPS)


def delta_rule(
    projected: Tensor, weights: DeltaWeights, eps: float, batch: StateBatch, layer: int
) -> Tensor:
    """[T, values] from [T, projected]. `layer` counts DeltaNet layers. Padding is left unset."""
    form, pool = batch.form, batch.pool
    shape, sequences = form.shape, min(len(projected), _SEQUENCES)
    projected = projected.contiguous()
    out = projected.new_empty((len(projected), shape.values))
    step = projected, pool, batch.positions, batch.slots, batch.work, layer, pool.shape[1]
    sizes = {
        "STRIDE": shape.projected, "PLANES": len(pool), "CELL": pool.shape[2],
        "LAYER": form.layer_size, "MATRIX": form.matrix_size, "ROW": form.row_size,
        "RING": form.ring_length, "TAPS": shape.taps, "CHUNK": CHUNK, "ITEM": ITEM,
    }  # fmt: skip
    launch(
        _delta_rule, (shape.value_heads, sequences), *step, *weights, out, eps,
        shape.key_dim**-0.5, KEY_HEADS=shape.key_heads, HEADS=shape.value_heads,
        KEY=shape.key_dim, VALUE=shape.value_dim,
        AHEAD=cdiv(current_gpu().multiprocessors, shape.value_heads),
        PRECISION="ieee" if projected.dtype == torch.float32 or torch.version.hip else "tf32",
        num_warps=8 if shape.value_dim >= 128 else 4, num_stages=1, **sizes,
    )  # fmt: skip
    # Heads share rows of the ring, so it is written only once all of them have read it.
    launch(
        _keep_rows, (sequences, form.row_size // form.piece), *step,
        KEPT=shape.kept, PIECE=form.piece, num_warps=4, **sizes,
    )  # fmt: skip
    return out


@jit
def _span(
    item: tl.tensor, positions: tl.tensor, slots: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's first row, that row's position, and the position after its last real row."""
    row, count = tl.load(item), tl.load(item + 1)
    first = tl.load(positions + row)
    end = tl.where(tl.load(slots + row) >= 0, tl.load(positions + row + count - 1) + 1, first)
    return row, first, end


@jit
def _divmod(number: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Without a sign, which takes half the instructions."""
    number, divisor = tl.cast(number, tl.uint32), tl.cast(divisor, tl.uint32)
    return (number // divisor).to(tl.int32), (number % divisor).to(tl.int32)


@jit
def _address(state: tl.tuple, offset: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Pointers to these elements of a state."""
    pool, pages, table, planes, cell = state
    index, within = _divmod(offset, cell)
    entry, plane = _divmod(index, planes)
    page = plane * pages + tl.load(table + entry, wanted, 0)
    return pool + (page.to(tl.uint32).to(tl.int64) * cell + within)


@jit
def _rows(source: tl.tuple, position: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a column of projected rows, in this step or in the ring, and which exist."""
    projected, row, first, end, state, ring, length, size, stride = source
    old = position < first
    _, place = _divmod(position, length)
    kept = _address(state, ring + place * size + column, old & (position >= 0))
    new = projected + (row + position - first).to(tl.int64) * stride + column
    return tl.where(old, kept, new), (position >= 0) & (position < end)


@jit
def _heads(source: tl.tuple, position: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`_rows` for a column at which a head begins, so that loads can be wide."""
    rows, real = _rows(source, position, column)
    if source[8] % 8 == 0:
        rows = tl.multiple_of(rows, 16)
    return rows, real


@jit
def _silu(x: tl.tensor) -> tl.tensor:
    """With a third of the instructions that `tl.sigmoid` takes."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return x * root * root


@jit
def _window(
    source: tl.tuple, position: tl.tensor, column: tl.tensor, DIM: tl.constexpr, TAPS: tl.constexpr
) -> tl.tuple:
    """One head's queries, keys or values before the convolution: [CHUNK, DIM] for each tap."""
    window: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        rows, real = _heads(source, position - (TAPS - 1 - tap), column)
        window += (tl.load(rows[:, None] + tl.arange(0, DIM)[None, :], real[:, None], 0.0),)
    return window


@jit
def _convolved(window: tl.tuple, conv: tl.tensor, column: tl.tensor) -> tl.tensor:
    count: tl.constexpr = len(window)
    dims, taps = tl.arange(0, window[0].shape[1])[None, :, None], tl.arange(0, _MAX_TAPS)
    weights = tl.load(conv + (column + dims) * count + taps, taps < count, 0.0)
    even, odd = weights.reshape(1, weights.shape[1], 2, 2).split()
    total = tl.zeros(window[0].shape, tl.float32)
    for tap in tl.static_range(count):
        weight = (odd if tap % 2 else even).split()[tap // 2]
        total = tl.fma(window[tap].to(tl.float32), weight.to(tl.float32), total)
    return rounded(_silu(rounded(total, weights.dtype)), weights.dtype)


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
def _dot(left: tl.tensor, right: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(dtype), right.to(dtype), input_precision="ieee")


@jit
def _lines(
    state: tl.tuple, start: tl.tensor, VALUE: tl.constexpr, KEY: tl.constexpr, CELL: tl.constexpr
) -> tl.tensor:
    """Pointers [VALUE, 1] to the lines of a head's float32 matrix, with a look-up for each cell."""
    width: tl.constexpr = KEY * 32 // state[0].dtype.element_ty.primitive_bitwidth
    lines = tl.arange(0, VALUE) * width
    base = tl.broadcast_to(_address(state, start, True), (VALUE,))
    for index in tl.static_range((VALUE * width + CELL - 1) // CELL):
        edge = (index + 1) * CELL - start % CELL
        beyond = _address(state, start + edge, edge < VALUE * width) - edge
        base = tl.where(lines < edge, base, beyond)
    return tl.multiple_of((base + lines).to(tl.pointer_type(tl.float32)), 16)[:, None]


@jit
def _save(
    matrix: tl.tensor,
    state: tl.tuple,
    work: tl.tensor,
    item: tl.tensor,
    start: tl.tensor,
    boundary: tl.tensor,
    unchanged: tl.tensor,
    ITEM: tl.constexpr,
    CELL: tl.constexpr,
) -> None:
    """Stores it in each state that the item writes at this boundary, but for table `unchanged`."""
    pool, pages, _, planes, cell = state
    for save in range(4, ITEM, 2):
        table = tl.load(item + save)
        if (tl.load(item + save + 1) == boundary) & (table != unchanged):
            after = pool, pages, work + table, planes, cell
            lines = _lines(after, start, matrix.shape[0], matrix.shape[1], CELL)
            tl.store(lines + tl.arange(0, matrix.shape[1])[None, :], matrix)


@jit
def _delta_rule(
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
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    scale: tl.float32,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    AHEAD: tl.constexpr,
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
    head, steps, lines = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, VALUE)[:, None]
    q_column = head // (HEADS // KEY_HEADS) * KEY
    k_column, v_column = q_column + KEY_HEADS * KEY, 2 * KEY_HEADS * KEY + head * VALUE
    own = layer * LAYER + head * (MATRIX // HEADS)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    bias = tl.load(dt_bias + head).to(tl.float32)
    await_inputs(OVERLAP)

    # Addresses that were hoisted out of these loops would push the state out of the registers.
    count = tl.load(work)
    for index in tl.range(tl.program_id(1), count, tl.num_programs(1), disable_licm=True):
        item = work + 1 + ITEM * index
        row, first, end = _span(item, positions, slots)
        read, boundary = tl.load(item + 2), tl.load(item + 3)
        before = pool, pages, work + read, PLANES, CELL
        source = projected, row, first, end, before, layer * LAYER + MATRIX, RING, ROW, STRIDE
        if OVERLAP:  # A program fills its multiprocessor, so nothing else would hide the wait.
            later = work + 1 + ITEM * (index + AHEAD)
            if tl.load(later + 3, index + AHEAD < count, 0) > 0:
                state = pool, pages, work + tl.load(later + 2), PLANES, CELL
                lines_of_l2 = 32 * tl.arange(0, (KEY + 31) // 32)[None, :]
                prefetch(_lines(state, own, VALUE, KEY, CELL) + lines_of_l2)
        matrix = tl.zeros((VALUE, KEY), tl.float32)
        if boundary > 0:
            matrix = tl.load(_lines(before, own, VALUE, KEY, CELL) + tl.arange(0, KEY)[None, :])
            _save(matrix, before, work, item, own, boundary, read, ITEM, CELL)

        # Through a `for` loop, the compiler would carry the matrix in several layouts at once.
        start = boundary
        while start < end:
            position = start + steps
            # All loads come first, since the compiler moves none of them past a barrier.
            q = _window(source, position, q_column, KEY, TAPS)
            k = _window(source, position, k_column, KEY, TAPS)
            v = _window(source, position, v_column, VALUE, TAPS)
            at, real = _rows(source, position, channels + head)
            b = tl.load(at, real, 0.0)
            a = tl.load(_rows(source, position, channels + HEADS + head)[0], real, 0.0)
            new = (real & (position >= first))[None, :]
            rows, column = (row + position - first).to(tl.int64)[None, :], head * VALUE + lines
            z = tl.load(projected + rows * STRIDE + (channels + 2 * HEADS) + column, new, 0.0)
            gains = tl.load(gain + lines)

            q, k = _convolved(q, conv, q_column), _convolved(k, conv, k_column)
            v = _convolved(v, conv, v_column)
            beta, a = rounded(tl.sigmoid(b.to(tl.float32)), dtype), a.to(tl.float32) + bias
            log_decay = -rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a)))
            q_size, k_size = tl.sum(q * q, 1), tl.sum(k * k, 1)

            # 0 * NaN would reach earlier rows. So a row that is not finite counts as zeros,
            # and NaN is put into its own output and all later ones.
            total = q_size + k_size + tl.sum(tl.abs(v), 1) + beta - log_decay
            good = real & (total < float("inf"))
            spoiled = tl.cumsum((real & ~good).to(tl.int32), 0) > 0
            q = tl.where(good[:, None], q * (tl.rsqrt(q_size + 1e-6) * scale)[:, None], 0.0)
            k = tl.where(good[:, None], k * tl.rsqrt(k_size + 1e-6)[:, None], 0.0)
            v, beta = tl.where(good[:, None], v, 0.0), tl.where(good, beta, 0.0)[None, :]
            faded = tl.cumsum(tl.where(good, log_decay, 0.0), 0)

            # [j, i] is what is left at row i of what row j wrote.
            ages = faded[None, :] - faded[:, None]
            left = tl.exp(tl.where(steps[:, None] <= steps[None, :], ages, -float("inf")))
            carried = tl.exp(faded)[None, :]
            overlaps = _dot(k, k.T, dtype) * left * beta
            overlaps = tl.where(steps[:, None] < steps[None, :], overlaps, 0.0)
            errors = (v.T - _dot(matrix, k.T, dtype) * carried) * beta
            written = _dot(errors, _inverse(overlaps, CHUNK, PRECISION), dtype)
            mixed = _dot(matrix, q.T, dtype) * carried
            mixed += _dot(written, _dot(k, q.T, dtype) * left, dtype)

            last = tl.sum(tl.where(steps == CHUNK - 1, faded, 0.0))
            kept = tl.where(tl.max(spoiled.to(tl.int32)) > 0, float("nan"), tl.exp(last))
            matrix = matrix * kept + _dot(written, k * tl.exp(last - faded)[:, None], dtype)

            mixed = rounded(tl.where(spoiled[None, :], float("nan"), mixed), dtype)
            mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / VALUE + eps)[None, :]
            mixed = rounded(rounded(mixed, dtype) * gains.to(tl.float32), dtype)
            tl.store(out + rows * (HEADS * VALUE) + column, mixed * _silu(z.to(tl.float32)), new)
            start += CHUNK
            if start <= end:
                _save(matrix, before, work, item, own, start, -1, ITEM, CELL)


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
        item = work + 1 + ITEM * index
        row, first, end = _span(item, positions, slots)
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
                rows = tl.load(_heads(source, position, column)[0][:, None] + dims, inside)
                at = _address(after, ring + position % RING * ROW + column, position < high)
                tl.store(at[:, None] + dims, rows, inside)
            tl.debug_barrier()
