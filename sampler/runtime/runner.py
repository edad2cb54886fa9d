"""Runs step plans on the device without waiting for their results."""

from bisect import bisect_left
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sampler.model.decoder import Decoder, Rows
from sampler.model.weight_map import WeightMap
from sampler.runtime.inputs import StepShape, pack, spans_of, unpack
from sampler.scheduling.plan import Step, StepPlan, StepResult
from sampler_kernels.attention_plan import MAX_PARTS, plan_size_limit
from sampler_kernels.operands import PAGE, AttentionBatch, Spans
from sampler_kernels.tiles import ROW_BUCKETS

GRAPH_ROWS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
"""Padding rows reach no expert and no KV, so these sizes can be far apart."""


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    rows: int
    draws: int
    length: int
    """Of one sequence."""


class _Buffers:
    """A step's inputs and outputs. The device has one set; the host has one per step in flight."""

    def __init__(
        self, decoder: Decoder, limits: StepLimits, device: torch.device, pin: bool
    ) -> None:
        def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device, pin_memory=pin)

        largest = StepShape(limits.rows, limits.draws, False)
        work = plan_size_limit(limits.rows, limits.draws * -(-limits.length // PAGE))
        spec = decoder.spec
        self.inputs = new(largest.fixed_words + work)
        self.drawn = new(3, limits.draws)
        """Tokens, the bits of their log-probabilities, and support sizes."""
        self.routes = new(limits.rows, len(spec.moe_layers), spec.top_k, dtype=torch.int16)


@dataclass(frozen=True)
class Launched:
    """A step on its way. Its result must be used up before the step after next is launched."""

    plan: StepPlan
    host: _Buffers
    done: torch.cuda.Event | None

    def result(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        tokens, logprobs, sizes = self.host.drawn.numpy()[:, : len(self.plan.draw_rows)]
        routes = self.host.routes.numpy()[: len(self.plan.tokens)]
        return StepResult(tokens, logprobs.view(np.float32), sizes, routes)


class Runner:
    def __init__(
        self, decoder: Decoder, weight_map: WeightMap, limits: StepLimits, graphs: bool
    ) -> None:
        """The KV pool starts with one page, enough for `warm_up`; `allocate` sizes it."""
        self.decoder = decoder
        self.weights = decoder.weights
        self.weight_map = weight_map
        self.device = self.weights.norm.device
        self.limits = limits
        self._cuda = self.device.type == "cuda"
        self._device = _Buffers(decoder, limits, self.device, pin=False)
        self._hosts = [_Buffers(decoder, limits, torch.device("cpu"), self._cuda) for _ in range(2)]
        self._graph_rows: list[int] = []
        if graphs and self._cuda and decoder.kernels.capturable:
            self._graph_rows = [rows for rows in GRAPH_ROWS if rows < limits.draws] + [limits.draws]
        self._graphs: dict[StepShape, torch.cuda.CUDAGraph] = {}
        self.pages = 1
        self._kv = self._new_kv(self.pages)

    @property
    def kv_memory(self) -> Tensor:
        return self._kv.view(-1).view(torch.uint8)

    @property
    def page_bytes(self) -> int:
        return self._kv[:, :, 0].numel() * self._kv.itemsize

    def graph_bytes(self) -> int:
        """An estimate of what `allocate` takes besides the pool: mostly logits and attention."""
        spec, rows = self.decoder.spec, max(self._graph_rows, default=0)
        scratch = 4 * (rows * spec.vocab_size + MAX_PARTS * spec.heads * spec.head_dim)
        return bool(rows) * scratch + len(self._graph_rows) * spec.layers * 2**17

    def launch(self, plan: StepPlan) -> Launched:
        rows, draws = len(plan.tokens), len(plan.draw_rows)
        index = bisect_left(self._graph_rows, max(rows, draws))
        padded = self._graph_rows[index] if index < len(self._graph_rows) else None
        shape = StepShape(padded or rows, padded or draws, plan.truncates)
        self._hosts.reverse()
        host, spans = self._hosts[0], self._send(plan, shape)
        if padded:
            self._graphs[shape].replay()
        else:
            self._compute(self.decoder, shape, spans)
        host.drawn.copy_(self._device.drawn, non_blocking=True)
        host.routes[:rows].copy_(self._device.routes[:rows], non_blocking=True)
        done = torch.cuda.current_stream(self.device).record_event() if self._cuda else None
        for source, target in plan.page_copies:
            self._kv[:, :, target] = self._kv[:, :, source]
        return Launched(plan, host, done)

    def warm_up(self) -> None:
        """Compile every kernel that a step can use, and let the allocator reach its peak."""
        if not (self._cuda and self.decoder.kernels.triton):
            return
        from sampler_kernels.launch import compile_only

        limits = self.limits
        sizes = sorted({min(rows, limits.rows) for rows in (*ROW_BUCKETS, limits.rows)})[::-1]
        shapes = [StepShape(rows, min(rows, limits.draws), True) for rows in sizes]
        shapes += [StepShape(limits.draws, limits.draws, False)]
        if self.decoder.kernels.exact:  # Other back ends would act on results never computed.
            shallow = replace(self.weights, layers=self.weights.layers[:4])
            with compile_only():
                for shape in shapes:
                    self._compute(replace(self.decoder, weights=shallow), shape, self._idle(shape))
        torch.cuda.empty_cache()
        for shape in shapes:
            self._compute(self.decoder, shape, self._idle(shape))

    def allocate(self, pages: int) -> None:
        """Make the KV pool, and capture the graphs that point into it."""
        self.pages = pages
        self._graphs.clear()
        self._kv = self._new_kv(pages)
        if not self._graph_rows:
            return
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)
        spans = self._idle(StepShape(1, 1, False))
        with torch.cuda.stream(stream):
            # Largest first, so that the smaller graphs fit in its memory.
            for rows in reversed(self._graph_rows):
                for truncates in (True, False):
                    shape, graph = StepShape(rows, rows, truncates), torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    self._compute(self.decoder, shape, spans)
                    graph.capture_end()
                    self._graphs[shape] = graph
        for shape, graph in self._graphs.items():  # A graph's first replay uploads it.
            self._idle(shape)
            graph.replay()
        torch.cuda.synchronize(self.device)

    def release(self) -> None:
        """Give the KV pool, the graphs and all scratch memory back to the device."""
        self._graphs.clear()
        self._kv = self._new_kv(0)
        if self._cuda:
            torch.cuda.empty_cache()

    def restore(self) -> None:
        self.allocate(self.pages)

    def _new_kv(self, pages: int) -> Tensor:
        spec = self.decoder.spec
        return self.weights.norm.new_empty(
            spec.layers, 2, pages, spec.kv_heads, PAGE, spec.head_dim
        )

    def _idle(self, shape: StepShape) -> Spans:
        """Make the device's inputs a step of nothing but padding."""
        torch.cuda.synchronize(self.device)
        spans = self._send(Step(PAGE).plan(), shape)
        torch.cuda.synchronize(self.device)
        return spans

    def _send(self, plan: StepPlan, shape: StepShape) -> Spans:
        spec, host, device, spans = self.decoder.spec, self._hosts[0], self._device, spans_of(plan)
        work = self.decoder.kernels.attention.plan(spans, spec.heads, spec.kv_heads, self._kv.dtype)
        words = pack(plan, work, shape, host.inputs.numpy())
        device.inputs[:words].copy_(host.inputs[:words], non_blocking=True)
        device.routes[: shape.rows] = -1
        for row, routes in plan.forced_routes:
            rows = slice(row, row + len(routes))
            host.routes.numpy()[rows] = routes
            device.routes[rows].copy_(host.routes[rows], non_blocking=True)
        return spans

    def _compute(self, decoder: Decoder, shape: StepShape, spans: Spans) -> None:
        """The whole step, from the device's inputs to its outputs."""
        inputs, drawn = unpack(self._device.inputs, shape), self._device.drawn
        earlier = drawn[0].index_select(0, (~inputs.tokens).clamp(min=0))
        rows = Rows(
            tokens=torch.where(inputs.tokens < 0, earlier, inputs.tokens),
            slots=inputs.slots,
            attention=AttentionBatch(spans, inputs.positions, inputs.attention_work),
            routes=self._device.routes[: shape.rows],
        )
        with self._overlapped():
            hidden = decoder.hidden_states(rows, self._kv)
            if shape.draws:
                logits = decoder.logits(hidden.index_select(0, inputs.draw_rows))
                tokens, logprobs, sizes = decoder.kernels.sample(
                    logits, inputs.draws, shape.truncates
                )
                drawn[:, : shape.draws] = torch.stack([tokens, logprobs.view(torch.int32), sizes])

    def _overlapped(self) -> AbstractContextManager[None]:
        if not self.decoder.kernels.triton:
            return nullcontext()
        from sampler_kernels.launch import overlapped

        return overlapped()
