"""The text of each group, which drafts are taken from. The device keeps a copy.

Text is stored in a ring of chunks, so its memory is fixed, and the oldest goes first. A history
that is stale or incomplete only makes guesses worse.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np

from sampler.cache.manager import Ints
from sampler.scheduling.plan import HistoryPlan
from sampler.scheduling.sequence import Sequence

CONTEXT = 32
"""The longest match. A chunk begins with so many of the tokens before its own."""
CHUNK, RING_CHUNKS = 256, 16_384
GROUP_CHUNKS = 512
"""A group's newest chunks, which each of its sequences scans in every step."""
_IDLE_STEPS, _IDLE_GROUPS = 256, 1024
"""The server keeps no session, so a group without sequences waits a while for later turns."""


@dataclass(eq=False)
class _Text:
    """How far one sequence's tokens have been stored. A next turn goes on from there."""

    group: "_Group"
    length: int
    chunk: int = -RING_CHUNKS - 1
    """Chunks are numbered from start-up on."""
    column: int = CHUNK


@dataclass(eq=False)
class _Group:
    prompt: list[int]
    members: int = 0
    chunks: "array[int]" = field(default_factory=lambda: array("q"))
    has_prompt: bool = False
    ended: deque[tuple[_Text, int, list[int]]] = field(default_factory=lambda: deque(maxlen=256))
    """Turns that no later one has continued, each with its length and its last tokens."""


def last_tokens(sequence: Sequence, end: int) -> list[int]:
    """The CONTEXT tokens before `end`, with -1 for those before the first."""
    return [-1] * (CONTEXT - end) + sequence.cache.tokens(max(end - CONTEXT, 0), end)


class History:
    def __init__(self) -> None:
        self._ring = np.empty((RING_CHUNKS, CHUNK), np.int32)
        self._cells = self._ring.reshape(-1).data
        """The same memory. It takes a few tokens much faster than NumPy does."""
        self._next_chunk = 0
        self._changed: set[int] = set()
        self._groups: dict[int, dict[int, list[_Group]]] = {}
        """By the length of the first prompt, and by its last token."""
        self._idle: OrderedDict[_Group, int] = OrderedDict()
        """With the step in which its last sequence ended."""
        self._texts: dict[Sequence, _Text] = {}
        self._unstored: deque[tuple[Sequence, _Text]] = deque(maxlen=_IDLE_GROUPS)
        """Sequences that have ended since the last plan."""

    def join(self, sequence: Sequence) -> None:
        if sequence in self._texts:
            return
        group = self._group_of(sequence.prompt)
        group.members += 1
        self._idle.pop(group, None)
        self._texts[sequence] = _Text(group, len(group.prompt))
        for turn in group.ended if len(sequence.prompt) > len(group.prompt) else ():
            text, length, tail = turn
            if length <= len(sequence.prompt) and last_tokens(sequence, length) == tail:
                group.ended.remove(turn)
                self._texts[sequence] = text
                break

    def leave(self, sequence: Sequence, step: int) -> None:
        if not (text := self._texts.pop(sequence, None)):
            return
        group, length = text.group, len(sequence.prompt) + len(sequence.output)
        self._unstored.append((sequence, text))
        group.ended.append((text, length, last_tokens(sequence, length)))
        group.members -= 1
        if not group.members:
            self._idle[group] = step
        self.forget_idle(step)

    def forget_idle(self, step: int) -> None:
        idle = self._idle
        while idle and (len(idle) > _IDLE_GROUPS or next(iter(idle.values())) < step - _IDLE_STEPS):
            group, _ = idle.popitem(last=False)
            by_end = self._groups[len(group.prompt)]
            by_end[group.prompt[-1]].remove(group)
            if not by_end[group.prompt[-1]]:
                del by_end[group.prompt[-1]]
            if not by_end:
                del self._groups[len(group.prompt)]
            group.ended.clear()  # They refer back to it.

    def plan(self, sequences: list[Sequence]) -> HistoryPlan:
        """Stores every token that has been recorded, and says what each sequence is to scan."""
        while self._unstored:
            self._store(*self._unstored.popleft())
        texts = [self._texts[sequence] for sequence in sequences]
        for sequence, text in zip(sequences, texts, strict=True):
            self._store(sequence, text)
        tables, spans = array("q"), {}
        for group in dict.fromkeys(text.group for text in texts):
            overwritten = bisect_left(group.chunks, self._next_chunk - RING_CHUNKS)
            del group.chunks[:overwritten]
            spans[group] = len(tables), len(tables) + len(group.chunks)
            tables += group.chunks
        changed: Ints = np.fromiter(self._changed, np.int32)
        self._changed = set()
        return HistoryPlan(
            changed=changed,
            chunks=self._ring[changed],
            spans=np.array([spans[text.group] for text in texts], np.int32),
            tables=(np.array(tables) % RING_CHUNKS).astype(np.int32),
        )

    def _group_of(self, prompt: list[int]) -> _Group:
        """The one whose first prompt is the longest beginning of this one, or else a new one."""
        found = [
            group
            for length, by_end in self._groups.items()
            if length <= len(prompt) and prompt[length - 1] in by_end
            for group in by_end[prompt[length - 1]]
            if prompt is group.prompt or prompt[:length] == group.prompt
        ]
        if not found:
            found = [_Group(prompt)]
            self._groups.setdefault(len(prompt), {}).setdefault(prompt[-1], []).extend(found)
        return max(found, key=lambda group: len(group.prompt))

    def _store(self, sequence: Sequence, text: _Text) -> None:
        group = text.group
        if not group.has_prompt:
            group.has_prompt = True
            self._append(sequence, _Text(group, 0), len(group.prompt))
        self._append(sequence, text, len(sequence.prompt) + len(sequence.output))

    def _append(self, sequence: Sequence, text: _Text, end: int) -> None:
        while text.length < end:
            if text.column == CHUNK or text.chunk < self._next_chunk - RING_CHUNKS:
                text.chunk, text.column = self._next_chunk, CONTEXT
                self._next_chunk += 1
                text.group.chunks.append(text.chunk)
                del text.group.chunks[:-GROUP_CHUNKS]
                fresh = self._ring[text.chunk % RING_CHUNKS]
                fresh[:CONTEXT], fresh[CONTEXT:] = last_tokens(sequence, text.length), -1
            index, count = text.chunk % RING_CHUNKS, min(end - text.length, CHUNK - text.column)
            tokens = sequence.cache.tokens(text.length, text.length + count)
            cell = index * CHUNK + text.column
            self._cells[cell : cell + count] = array("i", tokens)
            self._changed.add(index)
            text.length, text.column = text.length + count, text.column + count
