"""A step as plain data: so many tokens of each sequence, and the tokens to draw after them."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sampler.cache.manager import Ints, KVCacheManager, PageTables, SequenceCache
from sampler.scheduling.sequence import DRAW_SETTINGS, Sequence

Routes = NDArray[np.int16]


@dataclass(frozen=True, kw_only=True)
class HistoryPlan:
    """The chunks of text that have changed, and the rest of the kernels' `History`."""

    changed: Ints
    chunks: Ints
    spans: Ints
    tables: Ints


@dataclass(frozen=True, kw_only=True)
class DraftPlan:
    """The decodes of a step, with `width` rows each. The kernels' `DraftBatch` has the details."""

    width: int
    first_row: int
    first_draw: int
    first_drafted: int
    chances: NDArray[np.float32]
    previous: Ints
    tails: Ints
    starts: Ints
    max_shifts: Ints
    """How far beyond `starts` each first row can be."""
    rooms: Ints
    slots: Ints
    """[groups, sequences, positions]."""
    keys: NDArray[np.int64]
    history: HistoryPlan


class DraftResult(NamedTuple):
    shifts: Ints
    live: Ints
    hits: Ints
    classes: Ints
    seconds: float = 0.0
    """That the whole step took the device."""

    @property
    def kept(self) -> Ints:
        """Each sequence's rows that count. None do if the last step reached its limit."""
        return np.minimum(self.live, self.hits + 1)


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    kv: PageTables
    # One entry per sequence.
    starts: Ints
    counts: Ints
    # One entry per row.
    tokens: Ints
    """-1 - i stands for draw i of the step before, which the host has not seen yet."""
    positions: Ints
    # One entry per draw.
    draw_rows: Ints
    keys: NDArray[np.int64]
    temperatures: NDArray[np.float32]
    top_ps: NDArray[np.float32]
    top_ks: Ints
    targets: Ints
    """A token to score, or -1 to draw one."""
    forced_routes: list[tuple[int, Routes]]
    """(first row, experts)."""
    top_logprobs: int
    """The most that any draw asks for."""
    drafts: DraftPlan | None = None
    """With it, the device replaces the decodes' tokens, positions, slots and keys."""
    adapters: Ints | None = None
    """Each sequence's adapter slot, or -1 for the base. None if all use the base."""

    @property
    def truncates(self) -> bool:
        return bool(((self.temperatures > 0) & ((self.top_ps < 1) | (self.top_ks > 0))).any())


class StepResult(NamedTuple):
    """Rejected drafts have no row and no draw here."""

    tokens: Ints
    logprobs: NDArray[np.float32]
    support_sizes: Ints
    routes: Routes
    """[rows, MoE layers, top_k]."""
    top: Ints | None = None
    """[draws, 2, k]: the likeliest tokens, and the bits of their logprobs."""
    drafts: DraftResult | None = None


class Step:
    """A step while the scheduler puts it together, and whom its results belong to."""

    plan: StepPlan
    """Set by `decode`."""

    def __init__(self, number: int, adapters: bool = False) -> None:
        """Without `adapters`, every sequence uses the base."""
        self.number = number
        self.num_sequences = 0
        self.drawing: list[Sequence] = []
        """The owner of each draw."""
        self.closing: list[Sequence] = []
        """Sequences that end with this step without sampling a token."""
        self.tokens: list[int] = []
        self._caches: list[SequenceCache] = []
        self._slots: list[int] | None = [] if adapters else None
        self._spans: list[int] = []
        self._draws: list[int] = []
        self._forced: list[tuple[int, Routes]] = []

    def prefill(self, sequence: Sequence, end: int) -> None:
        """Computes the sequence's known tokens up to `end`."""
        start, row = sequence.num_computed, len(self.tokens)
        count, sequence.num_computed, sequence.last_step = end - start, end, self.number
        self.num_sequences += 1
        self._spans += (start, count)
        self._caches.append(sequence.cache)
        if self._slots is not None:
            self._slots.append(sequence.slot)
        self.tokens += sequence.cache.tokens(start, end)
        if sequence.scoring:
            for position in range(max(start, sequence.first_draw), end):
                self.drawing.append(sequence)
                self._draws += (row + position - start, sequence.prompt[position + 1])
            if sequence.forced_routes is not None:
                self._forced.append((row, sequence.forced_routes[start:end]))
        if end == sequence.num_tokens:
            self._draw(sequence)
        elif end == sequence.max_length - 1:
            self.closing.append(sequence)

    def fork(self, sequence: Sequence) -> None:
        """Gives one more sample of the newest prompt its first token."""
        sequence.last_step = self.number
        self.num_sequences += 1
        self._draw(sequence)

    def decode(self, sequences: list[Sequence], kv_cache: KVCacheManager, width: int = 1) -> None:
        """Computes the newest token of each, draws the next, and so completes the step.

        Most host time is spent here. The plan has one row for each, but the next step finds their
        draws `width` apart.
        """
        tokens, spans, draws = self.tokens, self._spans, self._draws
        for sequence, draw in zip(sequences, itertools.count(len(self.drawing), width)):
            start = sequence.num_computed
            recorded = start < len(sequence.prompt) + len(sequence.output)
            draws += (len(tokens), -1)
            tokens.append(sequence.output[-1] if recorded else ~sequence.last_draw)
            spans += (start, 1)
            sequence.num_computed, sequence.num_tokens = start + 1, start + 2
            sequence.last_draw = draw
            sequence.num_inputs += start + 2 < sequence.max_length
            if start + 1 >= sequence.cache.next_commit:
                kv_cache.commit(sequence.cache, start + 1)
        self._caches += [sequence.cache for sequence in sequences]
        if self._slots is not None:
            self._slots += [sequence.slot for sequence in sequences]
        self.drawing += sequences
        if tokens:
            self._seal(kv_cache)

    def _draw(self, sequence: Sequence) -> None:
        """Samples the sequence's next token from the newest row."""
        sequence.last_draw = len(self.drawing)
        sequence.num_tokens += 1
        sequence.num_inputs += sequence.num_tokens < sequence.max_length
        self.drawing.append(sequence)
        self._draws += (len(self.tokens) - 1, -1)

    def _seal(self, kv_cache: KVCacheManager) -> None:
        starts, counts = _pairs(self._spans)
        draw_rows, targets = _pairs(self._draws)
        shifts = starts - (counts.cumsum(dtype=np.int32) - counts)
        positions = np.arange(len(self.tokens), dtype=np.int32) + shifts.repeat(counts)
        packed = b"".join([sequence.draw_settings for sequence in self.drawing])
        settings = np.frombuffer(packed, DRAW_SETTINGS)
        self.plan = StepPlan(
            kv=kv_cache.end_step(self._caches, counts, positions),
            starts=starts,
            counts=counts,
            tokens=np.array(self.tokens, np.int32),
            positions=positions,
            draw_rows=draw_rows,
            keys=draw_keys(settings["key"], positions[draw_rows] + 1),
            temperatures=settings["temperature"],
            top_ps=settings["top_p"],
            top_ks=settings["top_k"],
            targets=targets,
            forced_routes=self._forced,
            top_logprobs=int(settings["top_logprobs"].max(initial=0)),
            adapters=None if self._slots is None else np.array(self._slots, np.int32),
        )


def _pairs(values: list[int]) -> Ints:
    return np.array(values, np.int32).reshape(-1, 2).T


def draw_keys(sample_keys: NDArray[np.uint64], positions: Ints) -> NDArray[np.int64]:
    """Output `position` of the SplitMix64 stream that starts at the sample's key."""
    x = sample_keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    keys: NDArray[np.int64] = (x ^ x >> 31).view(np.int64)
    return keys
