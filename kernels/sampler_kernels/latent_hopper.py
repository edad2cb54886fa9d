"""Latent attention for Hopper, in Gluon. It runs the same plans as attention.py's kernel.

That kernel is bound by shared memory, since each of its warps reads all the queries for each page.
Here warpgroup products take 64 (token, head) pairs, so a token and two drafts of 20 heads read
their latents once. That needs explicit layouts and loads, which Triton's compiler does not choose.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor, bfloat16
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from sampler_kernels.launch import await_inputs, launch
from sampler_kernels.operands import PAGE, AttentionBatch
from sampler_kernels.softmax_state import NOTHING, fold

_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name in 3.6.
_jit: Callable[[Callable[..., Any]], Any] = gluon.jit


def attend(
    programs: int, queries: Tensor, cache: Tensor, out: Tensor, parts: tuple[Tensor, Tensor],
    batch: AttentionBatch, scale: float, segments: tuple[int, int],
) -> None:  # fmt: skip
    """Writes `out` or `parts`, as each item says. `scale` is for powers of two.

    `segments` are the arguments of `segment_edges`. The parts' sums end in a spare row for each
    token, which an item that writes `out` may use.
    """
    (_, heads, rank), (sums, stats) = out.shape, parts
    dtype = gl.bfloat16 if out.dtype == bfloat16 else gl.float16

    def described(columns: Tensor) -> TensorDescriptor:
        block = [PAGE, columns.shape[-1]]
        layout = gl.NVMMASharedLayout.get_default_for(block, dtype)
        return TensorDescriptor.from_tensor(columns.flatten(0, -2), block, layout)

    launch(
        _attend_latents, (programs,),
        *(described(part) for x in (queries, cache) for part in x.tensor_split([rank], -1)),
        out, sums, stats, batch.positions, batch.work, scale, SPARE=len(stats) * heads,
        HEADS=heads, RANK=rank, PAGE=PAGE, FIRST=segments[0], SEGMENT=segments[1], num_warps=8,
    )  # fmt: skip


@_jit
def _tiles(source: tl.tensor, COUNT: gl.constexpr) -> tl.tensor:
    shape: gl.constexpr = [COUNT, source.block_type.shape[0], source.block_type.shape[1]]
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@_jit
def _fetch(operand: tl.tuple, slot: tl.tensor, row: tl.tensor, wanted: tl.tensor) -> None:
    """Starts to copy 64 rows, latent and rotary parts, into a slot of shared memory."""
    latents, rotaries, latent_tiles, rotary_tiles, arrivals = operand
    arrived = arrivals.index(slot)
    mbarrier.expect(arrived, latents.block_type.nbytes + rotaries.block_type.nbytes, wanted)
    _tma_load(latents, [row, 0], arrived, latent_tiles.index(slot), wanted)
    _tma_load(rotaries, [row, 0], arrived, rotary_tiles.index(slot), wanted)


@_jit
def _operand(latents: tl.tensor, rotaries: tl.tensor, SLOTS: gl.constexpr) -> tl.tuple:
    arrivals = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(arrivals.index(slot), count=1)
    return latents, rotaries, _tiles(latents, SLOTS), _tiles(rotaries, SLOTS), arrivals


@_jit
def _publish() -> None:
    """Makes what all warps have stored in shared memory visible to the tensor cores."""
    hopper.fence_async_shared()
    tl.debug_barrier()


@_jit
def _clear_after(tile: tl.tensor, written: tl.tensor) -> None:
    """Slots beyond the end may hold NaN, which a weight of zero would not hide."""
    RANK: gl.constexpr = tile.shape[1]
    WIDTH: gl.constexpr = 128 if RANK > 128 else RANK
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [8, 1], [1, 0])
    kept = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None] < written
    for start in gl.static_range(0, RANK, WIDTH):
        part = tile.slice(start, WIDTH, 1)
        part.store(gl.where(kept, part.load(LAYOUT), 0.0))
    _publish()


@_jit
def _attend_latents(
    query_latents: tl.tensor,
    query_rotaries: tl.tensor,
    key_latents: tl.tensor,
    key_rotaries: tl.tensor,
    out: tl.tensor,
    part_sums: tl.tensor,
    part_stats: tl.tensor,
    positions: tl.tensor,
    work: tl.tensor,
    scale: tl.float32,
    SPARE: gl.constexpr,
    HEADS: gl.constexpr,
    RANK: gl.constexpr,
    PAGE: gl.constexpr,
    FIRST: gl.constexpr,
    SEGMENT: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    # Each of two warpgroups takes half of the keys for the scores, and half of the latent after.
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, PAGE // 2, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, RANK // 2, 16])
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    SUM_ROWS: gl.constexpr = gl.SliceLayout(1, SUMS)
    dtype: gl.constexpr = key_latents.dtype
    queries = _operand(query_latents, query_rotaries, 1)
    keys = _operand(key_latents, key_rotaries, 2)
    SQUARE: gl.constexpr = gl.NVMMASharedLayout.get_default_for([PAGE, PAGE], dtype)
    weight_tile = gl.allocate_shared_memory(dtype, [PAGE, PAGE], SQUARE)
    _publish()
    items_done, pages_done = 0, 0

    for index in range(gl.program_id(0), gl.load(work), gl.num_programs(0)):
        item = work + 2 + 6 * index
        first_row, size = gl.load(item), gl.load(item + 1)
        table, part = work + gl.load(item + 2), gl.load(item + 5)
        first, planned_end = gl.load(item + 3), gl.load(item + 4)
        page = gl.load(table + first // PAGE, first < planned_end, 0)
        next_page = gl.load(table + first // PAGE + 1, first + PAGE < planned_end, 0)
        pair = gl.arange(0, PAGE, SCORE_ROWS)
        position = gl.load(positions + (first_row + pair) // HEADS, pair < size, planned_end)
        # With drafts, the plan's end is only an upper bound.
        end = gl.minimum(planned_end, gl.load(positions + (first_row + size - 1) // HEADS) + 1)
        last_seen = gl.minimum(position, end - 1)
        await_inputs(OVERLAP)
        _fetch(queries, 0, first_row, True)
        _fetch(keys, pages_done % 2, page * PAGE, first < end)
        _fetch(keys, (pages_done + 1) % 2, next_page * PAGE, first + PAGE < end)
        mbarrier.wait(queries[4].index(0), items_done % 2)
        items_done += 1  # noqa: SIM113

        all_peak = gl.full([PAGE], NOTHING, gl.float32, SUM_ROWS)
        all_mass = gl.zeros([PAGE], gl.float32, SUM_ROWS)
        segment = first
        while segment < gl.maximum(end, first + 1):  # Without keys, it writes an empty state.
            following = segment + gl.where(segment < SEGMENT, FIRST, SEGMENT)
            peak = gl.full([PAGE], NOTHING, gl.float32, SCORE_ROWS)
            masses = gl.zeros([PAGE, PAGE], gl.float32, SCORES)
            total = gl.zeros([PAGE, RANK], gl.float32, SUMS)
            for start in range(segment, gl.minimum(following, end), PAGE):
                slot, more = pages_done % 2, start + 2 * PAGE < end
                page = gl.load(table + start // PAGE + 2, more, 0)
                latents, rotaries = keys[2].index(slot), keys[3].index(slot)
                mbarrier.wait(keys[4].index(slot), pages_done // 2 % 2)
                if end - start < PAGE:
                    _clear_after(latents, end - start)
                scores = gl.zeros([PAGE, PAGE], gl.float32, SCORES)
                scores = hopper.warpgroup_mma(
                    queries[3].index(0), rotaries.permute((1, 0)), scores, is_async=True
                )
                scores = hopper.warpgroup_mma(
                    queries[2].index(0), latents.permute((1, 0)), scores, is_async=True
                )
                scores = hopper.warpgroup_mma_wait(0, deps=[scores])
                key = start + gl.arange(0, PAGE, gl.SliceLayout(0, SCORES))
                scores = gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
                higher = gl.maximum(peak, gl.max(scores, 1) * scale)
                weights = gl.exp2(gl.fma(scores, scale, -higher[:, None]))
                decay = gl.exp2(peak - higher)
                peak, masses = higher, gl.fma(masses, decay[:, None], weights)
                weight_tile.store(weights.to(dtype))
                total *= gl.convert_layout(decay, SUM_ROWS)[:, None]
                _publish()
                total = hopper.warpgroup_mma(weight_tile, latents, total, is_async=True)
                total = hopper.warpgroup_mma_wait(0, deps=[total])
                tl.debug_barrier()  # Both warpgroups are done with this slot.
                _fetch(keys, slot, page * PAGE, more)
                pages_done += 1

            # Registers hold only one segment's sums. Those of the earlier ones wait in memory.
            row = gl.arange(0, PAGE, SUM_ROWS)
            live = (row < size)[:, None]
            cells = row[:, None] * RANK + gl.arange(0, RANK, gl.SliceLayout(0, SUMS))[None, :]
            sums = part_sums + gl.where(part < 0, SPARE + first_row, part).to(gl.int64) * RANK
            state = (
                gl.convert_layout(peak, SUM_ROWS), gl.convert_layout(gl.sum(masses, 1), SUM_ROWS),
                total,
            )  # fmt: skip
            if segment > first:
                earlier = gl.load(sums + cells, live, 0.0)
                all_peak, all_mass, total = fold(all_peak, all_mass, earlier, *state)
            else:
                nothing = gl.zeros([PAGE, RANK], gl.float32, SUMS)
                all_peak, all_mass, total = fold(all_peak, all_mass, nothing, *state)
            if (part < 0) & (following >= end):
                result = total * (1 / all_mass)[:, None]
                gl.store(out + first_row.to(gl.int64) * RANK + cells, result.to(dtype), live)
            else:
                gl.store(sums + cells, total, live)
            segment = following
        if part >= 0:
            row = gl.arange(0, PAGE, SUM_ROWS)
            gl.store(part_stats + 2 * (part + row), all_peak, row < size)
            gl.store(part_stats + 2 * (part + row) + 1, all_mass, row < size)
        tl.debug_barrier()
    await_inputs(OVERLAP)
