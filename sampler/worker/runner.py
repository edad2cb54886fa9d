"""Runs step plans on the device without waiting for their results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sampler.distributed import RankGroup
from sampler.model.decoder import Decoder, Rows
from sampler.model.shard import Ints, RowExchange
from sampler.model.weight_map import WeightMap
from sampler.scheduling.draft_budget import StepCosts
from sampler.scheduling.drafts import without_rejected
from sampler.scheduling.plan import DraftResult, StepPlan, StepResult
from sampler.worker.drafts import DraftRunner
from sampler.worker.expert_timing import time_experts
from sampler.worker.inputs import StepShape, pack, pack_adapters, spans_of, unpack
from sampler.worker.kv_cache import KVCache
from sampler.worker.step_timing import random_decodes, time_step
from sampler_kernels import delta_plan
from sampler_kernels.attention_plan import MAX_PARTS, plan_size_limit
from sampler_kernels.operands import PAGE, AttentionBatch, Draws, Spans, StepRows
from sampler_kernels.tiles import ROW_BUCKETS

GRAPH_ROWS = (
    1, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 512, 64), 512, 640, 768, 1024, 1536
)  # fmt: skip
"""Padding rows reach no expert and no KV, so these sizes can be far apart. The largest are for
decodes beside a tool's output; beyond them, a step takes the GPU longer than the host."""
_HEAD_ROWS = 512
"""Logits are made for so many draws at a time, which bounds their memory."""
_NO_SPANS = Spans(*np.zeros((5, 0), np.int32))


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    rows: int
    draws: int
    """Running sequences, and so the draws of a step that scores nothing."""
    length: int
    """Of one sequence."""
    drafts: int = 0
    """For one sequence."""


class _Buffers:
    """A step's inputs and outputs. The device has one set; the host has one per step in flight."""

    def __init__(
        self, decoder: Decoder, limits: StepLimits, cache: KVCache, device: torch.device, pin: bool
    ) -> None:
        def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device, pin_memory=pin)

        groups = len(cache.layout.groups)
        largest = StepShape(limits.rows, limits.rows + limits.draws, False, groups)
        spec, pages = decoder.spec, limits.draws * -(-limits.length // PAGE)
        work = plan_size_limit(limits.rows, pages, spec.heads if spec.latent else 0)
        self._work_words = -(-work // 4) * 4
        self.inputs = new(largest.fixed_words + groups * self._work_words)
        self.state_work = new(0)
        if cache.form and cache.recurrent:
            sizes = limits.rows, limits.draws, cache.recurrent.pages
            self.state_work = new(delta_plan.plan_size_limit(cache.form, *sizes))
        self.adapters = new(limits.rows)
        """Each row's adapter slot. It is sent only if there are such slots."""
        self.drawn = new(largest.draws, 3)
        """Tokens, the bits of their logprobs, and support sizes."""
        self.routes = new(limits.rows, len(spec.moe_layers), spec.top_k, dtype=torch.int16)

    def work_start(self, shape: StepShape, group: int) -> int:
        """Where a group's attention plan begins in `inputs`."""
        return shape.fixed_words + group * self._work_words


@dataclass(frozen=True)
class Launched:
    """A step on its way. Its result must be used up before the step after next is launched."""

    plan: StepPlan
    host: _Buffers
    top: Tensor | None
    drafts: DraftResult | None
    started: torch.cuda.Event | None
    done: torch.cuda.Event | None

    def result(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        tokens, logprobs, sizes = self.host.drawn.numpy()[: len(self.plan.draw_rows)].T
        routes = self.host.routes.numpy()[: len(self.plan.tokens)]
        top = None if self.top is None else self.top.numpy()
        result = StepResult(tokens, logprobs.view(np.float32), sizes, routes, top)
        if not (self.plan.drafts and self.drafts):
            return result
        drafts = self.drafts._replace(seconds=_seconds(self.started, self.done))
        return without_rejected(self.plan.drafts, result._replace(drafts=drafts))


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        weight_map: WeightMap,
        limits: StepLimits,
        group: RankGroup,
        graphs: bool,
    ) -> None:
        """The KV cache starts with one page, enough for `warm_up`; `allocate` sizes it."""
        self.group = group
        self.kv_cache = KVCache(decoder, limits.drafts, limits.draws)
        self.decoder = decoder
        self.weights = decoder.weights
        self.weight_map = weight_map
        self.adapters = decoder.adapters
        self.device = self.weights.norm.device
        self.limits = limits
        self.owners = group.size if decoder.shard and decoder.shard.own_rows else 1
        """How many plans a step has. With one, every rank runs it."""
        self._owner = group.rank % self.owners
        self._cuda = self.device.type == "cuda"
        self._groups = len(self.kv_cache.layout.groups)
        self._no_rows = random_decodes(decoder.spec, 0, self._groups)
        buffers = partial(_Buffers, decoder, limits, self.kv_cache)
        self._device = buffers(self.device, pin=False)
        self._hosts = [buffers(torch.device("cpu"), pin=self._cuda) for _ in range(2)]
        self._hidden = self.weights.norm.new_empty(
            (len(self._device.drawn), decoder.spec.hidden_size)
        )
        """What each draw's logits are made from."""
        self.drafts = None
        if limits.drafts:
            sizes = limits.drafts, limits.draws, len(self._device.drawn), self._groups
            self.drafts = DraftRunner(decoder.kernels, *sizes, self.device)
        self.graph_draws = min(max(limits.draws, _HEAD_ROWS * bool(limits.drafts)), limits.rows)
        """The most draws that a graph has."""
        self._graph_sizes: list[tuple[int, int]] = []
        """Rows and draws, in rising order."""
        if graphs and self._cuda and decoder.kernels.capturable:
            padded = sorted({min(rows, limits.rows) for rows in (*GRAPH_ROWS, limits.draws)})
            self._graph_sizes = [(rows, min(rows, self.graph_draws)) for rows in padded]
        self._graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}

    def graph_bytes(self) -> int:
        """An estimate of what `allocate` takes besides the pool: mostly logits and attention."""
        spec, (rows, draws) = self.decoder.spec, max(self._graph_sizes, default=(0, 0))
        parts = MAX_PARTS + (rows if spec.latent else 0)
        scratch = 4 * (
            min(draws, _HEAD_ROWS) * spec.vocab_size + parts * spec.heads * spec.cache_entry[1]
        )
        if self.owners > 1:  # A gathered row: two copies, its experts' terms, and float64 sums.
            values = 2 * spec.hidden_size + spec.top_k * (spec.hidden_size + spec.expert_size)
            row_bytes = values * self.weights.norm.itemsize + 16 * spec.hidden_size
            scratch += self.owners * rows * row_bytes
        if self.adapters and self.adapters.room.experts:  # What they add to gate and up.
            pairs = self.owners * rows * spec.top_k
            scratch += pairs * 2 * spec.expert_size * self.weights.norm.itemsize
        return bool(rows) * scratch + len(self._graph_sizes) * spec.layers * 2**17

    def launch(self, *given: StepPlan | None) -> Launched:
        """Takes each owner's plan, or None for one that has no rows."""
        plans = [plan or self._no_rows for plan in given]
        plan = plans[self._owner]
        rows, draws = len(plan.tokens), len(plan.draw_rows)
        shape, padded = self._shape(plans)
        self._hosts.reverse()
        host, spans = self._hosts[0], self._send(plan, shape)
        started = self._event() if plan.drafts else None
        if padded:
            self._graphs[shape].replay()
        else:
            self._compute(self.decoder, shape, spans)
        host.drawn[:draws].copy_(self._device.drawn[:draws], non_blocking=True)
        host.routes[:rows].copy_(self._device.routes[:rows], non_blocking=True)
        top = self._top(shape, draws, plan.top_logprobs) if plan.top_logprobs else None
        drafts = self.drafts.fetch(plan.drafts) if self.drafts and plan.drafts else None
        done = self._event()
        self.kv_cache.copy_pages(plan.kv.copies)
        return Launched(plan, host, top, drafts, started, done)

    def warm_up(self) -> None:
        """Compiles every kernel that a step can use, and lets the allocator reach its peak."""
        if not (self._cuda and self.decoder.kernels.triton):
            return
        from sampler_kernels.launch import compile_only

        limits = self.limits
        # The experts' tiles go by the rows of all owners together.
        buckets = *ROW_BUCKETS, *(max(rows // self.owners, 1) for rows in ROW_BUCKETS)
        sizes = sorted({min(rows, limits.rows) for rows in (*buckets, limits.rows)})[::-1]
        shapes = [StepShape(rows, min(rows, _HEAD_ROWS), True, self._groups) for rows in sizes]
        shapes += [shapes[-1]._replace(truncates=False)]
        if self.decoder.kernels.exact:  # Other back ends would act on results never computed.
            shallow = replace(self.weights, layers=self.weights.layers[:4])
            with compile_only():
                for shape in shapes:
                    self._compute(replace(self.decoder, weights=shallow), shape, self._idle(shape))
                    self._top(shape, shape.draws, 1)
        torch.cuda.empty_cache()
        for shape in shapes:
            self._compute(self.decoder, shape, self._idle(shape))
            self._top(shape, shape.draws, 1)

    def allocate(self, kv_tokens: int) -> None:
        """Makes the KV cache, and captures the graphs that point into it."""
        self._graphs.clear()
        self.group.agree(lambda: self.kv_cache.resize(kv_tokens))
        if not self._graph_sizes:
            return
        if self.group.size > 1:
            # A rank that ran out of memory alone would leave the others waiting in their graphs.
            self.group.agree(
                lambda: len(self.weights.norm.new_empty(self.graph_bytes(), dtype=torch.uint8))
            )
            torch.cuda.empty_cache()
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        spans = self._idle(StepShape(1, 1, False, self._groups))
        with torch.cuda.stream(stream):
            # Largest first, so that the smaller graphs fit in its memory.
            for rows, draws in reversed(self._graph_sizes):
                for truncates in (True, False):
                    shape = StepShape(rows, draws, truncates, self._groups)
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        self._compute(self.decoder, shape, spans)
                    finally:  # An open capture would fail all later work, such as another `wake`.
                        graph.capture_end()
                    self._graphs[shape] = graph
        for shape, graph in self._graphs.items():  # A graph's first replay uploads it.
            self._idle(shape)
            graph.replay()
        torch.cuda.synchronize(self.device)

    def measure_steps(self) -> StepCosts:
        """Times the graphs that drafts can use. The KV cache must be empty."""
        from sampler_kernels.attention import tile_tokens

        spec = self.decoder.spec
        sizes = [rows for rows, draws in self._graph_sizes if rows == draws]
        seconds: list[float] = []
        for rows in sizes:
            shape = StepShape(rows, rows, False, self._groups)
            for plan in None, random_decodes(spec, rows, self._groups, self._owner):
                self._send(plan, shape)
                self._graphs[shape].replay()  # The host gets ahead, and the clocks come up.
                started = self._event()
                self._graphs[shape].replay()
                seconds.append(_seconds(started, self._event()))
        # Another process on the GPU can only add time, and no step is slower than a larger one.
        padded, live = np.minimum.accumulate(np.reshape(seconds, (-1, 2))[::-1])[::-1].T
        tile = tile_tokens(spec.heads, spec.kv_heads, self.weights.norm.dtype, bool(spec.latent))
        return StepCosts(sizes, np.minimum(padded, live).tolist(), live.tolist(), tile)

    def release(self) -> None:
        """Gives the KV cache, the graphs and all scratch memory back to the device."""
        self._graphs.clear()
        self.kv_cache.resize(0)
        if self._cuda:
            torch.cuda.empty_cache()

    def move_experts(self, rank_of_expert: Ints) -> None:
        if self.decoder.shard:
            self.decoder.shard.move(rank_of_expert, self.decoder.expert_stacks())

    def time_experts(self, tokens: int, busy: list[int], seconds: float) -> list[Any]:
        return time_experts(self.decoder, self.group, tokens, busy, seconds)

    def time_step(self, plans: list[StepPlan], seconds: float) -> float:
        return time_step(lambda: self.launch(*plans).result, self.group, seconds)

    def _shape(self, plans: list[StepPlan]) -> tuple[StepShape, bool]:
        """Also says whether it is a graph's. NCCL needs all ranks in the same graph, or in none."""
        counts = [len(plan.tokens) or 1 for plan in plans]  # Kernels need a row, if only padding.
        rows, draws = max(counts), max([len(plan.draw_rows) for plan in plans])
        for size in self._graph_sizes:
            if size[0] >= rows and size[1] >= draws:
                return StepShape(*size, any(plan.truncates for plan in plans), self._groups), True
        own = plans[self._owner]
        size = counts[self._owner], len(own.draw_rows)
        return StepShape(*size, own.truncates, self._groups, tuple(counts)), False

    def _event(self) -> torch.cuda.Event | None:
        if not self._cuda:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _idle(self, shape: StepShape) -> list[Spans]:
        """Makes the device's inputs a step of nothing but padding."""
        torch.cuda.synchronize(self.device)
        spans = self._send(None, shape)
        torch.cuda.synchronize(self.device)
        return spans

    def _send(self, plan: StepPlan | None, shape: StepShape) -> list[Spans]:
        spec, host, device = self.decoder.spec, self._hosts[0], self._device
        plan_attention, words = self.decoder.kernels.attention.plan, host.inputs.numpy()
        spans = spans_of(plan) if plan else [_NO_SPANS] * self._groups
        pack(plan, shape, words)
        for group, own in enumerate(spans):
            work = plan_attention(own, spec.heads, spec.kv_heads, self.weights.norm.dtype)
            start = host.work_start(shape, group)
            words[start : start + len(work)] = work
            sent = slice(start if group else 0, start + len(work))
            device.inputs[sent].copy_(host.inputs[sent], non_blocking=True)
        if self.kv_cache.recurrent:
            work = np.zeros(2, np.int32)
            if plan and plan.kv.states:
                work = delta_plan.plan_states(spans[0].starts, plan.counts, *plan.kv.states)
            host.state_work.numpy()[: len(work)] = work
            device.state_work[: len(work)].copy_(host.state_work[: len(work)], non_blocking=True)
        if self.adapters:
            pack_adapters(plan, host.adapters.numpy()[: shape.rows])
            device.adapters[: shape.rows].copy_(host.adapters[: shape.rows], non_blocking=True)
        if self.drafts:
            self.drafts.send(plan.drafts if plan else None)
        device.routes[: shape.rows] = -1
        for row, routes in plan.forced_routes if plan else ():
            rows = slice(row, row + len(routes))
            host.routes.numpy()[rows] = routes
            device.routes[rows].copy_(host.routes[rows], non_blocking=True)
        return spans

    def _compute(self, decoder: Decoder, shape: StepShape, spans: list[Spans]) -> None:
        """The whole step, from the device's inputs to its outputs."""
        inputs, drawn = unpack(self._device.inputs, shape), self._device.drawn
        if self.drafts:
            step_rows = StepRows(inputs.tokens, inputs.positions, inputs.slots, inputs.draws.keys)
            guesses = self.drafts.place(step_rows, drawn[:, 0])
        earlier = drawn[:, 0].index_select(0, (~inputs.tokens).clamp(min=0))
        work = (self._device.inputs[self._device.work_start(shape, g) :] for g in range(len(spans)))
        batches = list(map(AttentionBatch, spans, repeat(inputs.positions), work))
        counts = list(shape.rank_rows) or [shape.rows] * self.owners
        rows = Rows(
            tokens=torch.where(inputs.tokens < 0, earlier, inputs.tokens),
            slots=inputs.slots[0],
            caches=self.kv_cache.layers(inputs.slots.unbind(), batches, self._device.state_work),
            routes=self._device.routes[: shape.rows],
            exchange=RowExchange(self.group, counts) if self.owners > 1 else None,
            adapters=self._device.adapters[: shape.rows] if self.adapters else None,
        )
        with decoder.kernels.overlapped():
            hidden = self._hidden[: shape.draws]
            torch.index_select(decoder.hidden_states(rows), 0, inputs.draw_rows, out=hidden)
            for part, draws in _parts(inputs.draws, shape.draws):
                tokens, logprobs, sizes = decoder.kernels.sample(
                    decoder.logits(hidden[part]), draws, shape.truncates
                )
                torch.stack([tokens, logprobs.view(torch.int32), sizes], 1, out=drawn[part])
        if self.drafts:
            self.drafts.verify(guesses, drawn[:, 0])

    def _top(self, shape: StepShape, count: int, k: int) -> Tensor:
        """`StepResult.top` of the newest step. Graphs keep no logits, so they are made again."""
        kernels, found = self.decoder.kernels, []
        for part, draws in _parts(unpack(self._device.inputs, shape).draws, count):
            with kernels.overlapped():  # As in the step, whose compiled kernel then serves.
                logits = self.decoder.logits(self._hidden[part])
            tokens, logprobs = kernels.top_logprobs(logits, draws, shape.truncates, k)
            found.append(torch.stack([tokens, logprobs.view(torch.int32)], 1))
            del logits
        return torch.cat(found).to("cpu", non_blocking=True)


def _seconds(started: torch.cuda.Event | None, done: torch.cuda.Event | None) -> float:
    """Waits for `done`. A CPU has no events, and takes 0."""
    if not (started and done):
        return 0.0
    done.synchronize()
    return float(started.elapsed_time(done)) / 1000


def _parts(draws: Draws, count: int) -> Iterator[tuple[slice, Draws]]:
    for start in range(0, count, _HEAD_ROWS):
        part = slice(start, min(start + _HEAD_ROWS, count))
        yield part, Draws(*(setting[part] for setting in draws))
