"""Finds the parts of a DeltaNet state in the pool, inside kernels. delta_plan.py has the layout.

A `state` is (pool, its pages, a page table, planes, elements of a cell). A `source` of projected
rows is (this step's, their first row, first position, end, a state, and its ring's offset, length
and row size, and the step's row stride).
"""

import triton.language as tl

from sampler_kernels.launch import jit


@jit
def span(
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
def address(state: tl.tuple, offset: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Pointers to these elements of a state."""
    pool, pages, table, planes, cell = state
    index, within = _divmod(offset, cell)
    entry, plane = _divmod(index, planes)
    page = plane * pages + tl.load(table + entry, wanted, 0)
    return pool + (page.to(tl.uint32).to(tl.int64) * cell + within)


@jit
def row_pointers(
    source: tl.tuple, position: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a column of projected rows, in this step or in the ring, and which exist."""
    projected, row, first, end, state, ring, length, size, stride = source
    old = position < first
    _, place = _divmod(position, length)
    kept = address(state, ring + place * size + column, old & (position >= 0))
    new = projected + (row + position - first).to(tl.int64) * stride + column
    return tl.where(old, kept, new), (position >= 0) & (position < end)


@jit
def head_pointers(
    source: tl.tuple, position: tl.tensor, column: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`row_pointers` for a column at which a head begins, so that loads can be wide."""
    rows, real = row_pointers(source, position, column)
    if source[8] % 8 == 0:
        rows = tl.multiple_of(rows, 16)
    return rows, real


@jit
def matrix_lines(
    state: tl.tuple, start: tl.tensor, VALUE: tl.constexpr, KEY: tl.constexpr, CELL: tl.constexpr
) -> tl.tensor:
    """Pointers [VALUE, 1] to the lines of a head's float32 matrix, with a look-up for each cell."""
    width: tl.constexpr = KEY * 32 // state[0].dtype.element_ty.primitive_bitwidth
    lines = tl.arange(0, VALUE) * width
    base = tl.broadcast_to(address(state, start, True), (VALUE,))
    for index in tl.static_range((VALUE * width + CELL - 1) // CELL):
        edge = (index + 1) * CELL - start % CELL
        beyond = address(state, start + edge, edge < VALUE * width) - edge
        base = tl.where(lines < edge, base, beyond)
    return tl.multiple_of((base + lines).to(tl.pointer_type(tl.float32)), 16)[:, None]
