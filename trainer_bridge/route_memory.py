"""Memory for a call's routes, made ready while the server still generates.

The page faults of fresh memory can cost ten times the copy, most of all in a virtual machine. So a
thread touches the pages ahead of time, and rollouts that end together do not wait for them. For
the same reason, an episode's routes grow in place from turn to turn.
"""

import mmap
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sampler_protos import codec
from sampler_protos.v1 import sampler_pb2 as pb

# Routes are carved from blocks, because numpy asks for huge pages only for large arrays.
_BLOCK_IDS = 2**24
_BLOCKS_AHEAD = 32


class RouteMemory:
    """One for each client. It learns how wide a row is from the first routes that come."""

    def __init__(self) -> None:
        self._row_ids = 0

    @contextmanager
    def reader(self, request: pb.GenerateRequest) -> Iterator[codec.RolloutReader]:
        expected_ids = _expected_rows(request) * self._row_ids if request.routes else 0
        rollouts = sum(codec.samples(request, prompt) for prompt in request.prompts)
        blocks = _Blocks(expected_ids, rollouts)

        def allocate(rows: int, layers: int, top_k: int) -> NDArray[np.int16]:
            self._row_ids = layers * top_k
            return blocks.take(rows * layers * top_k).reshape(rows, layers, top_k)

        try:
            yield codec.RolloutReader(request, allocate)
        finally:
            blocks.close()


class _Growing(np.ndarray[Any, np.dtype[np.int16]]):
    """Memory for one episode's routes, with room for further turns."""

    ends: set[int]
    """Holds the number of rows in use. Whoever removes that may write the rows after them."""


def append_rows(routes: NDArray[np.int16], rows: NDArray[np.int16]) -> NDArray[np.int16]:
    """Concatenates. An earlier result is not copied, the first time that it is appended to."""
    start, end = len(routes), len(routes) + len(rows)
    if (memory := _claim(routes, end)) is None:
        memory = _Growing((2 * end, *rows.shape[1:]), np.int16)
        memory[:start] = routes
    memory[start:end] = rows
    memory.ends = {end}
    return np.ndarray((end, *rows.shape[1:]), np.int16, memory)


def _claim(routes: NDArray[np.int16], end: int) -> _Growing | None:
    memory = routes.base
    if not (isinstance(memory, _Growing) and end <= len(memory)):
        return None
    if routes.__array_interface__ != memory[: len(routes)].__array_interface__:
        return None
    try:
        memory.ends.remove(len(routes))
    except KeyError:  # Another continuation of the same rollout came first.
        return None
    return memory


def _expected_rows(request: pb.GenerateRequest) -> int:
    """A low estimate: the prompts, and at most as much again. A token takes about 4 bytes."""
    rows = 0
    for prompt in request.prompts:
        tokens = max(prompt.ByteSize() // 4 - prompt.routes_from, 0)
        new = min(tokens, codec.max_new_tokens(request, prompt))
        rows += (tokens + new) * codec.samples(request, prompt)
    return rows


class _Blocks:
    def __init__(self, expected_ids: int, rollouts: int) -> None:
        self._rollouts = rollouts
        self._block = np.empty(0, np.int16)
        self._ready: deque[NDArray[np.int16]] = deque()
        self._room = threading.Semaphore(_BLOCKS_AHEAD)
        self._closed = False
        if expected_ids > _BLOCK_IDS:
            prepare = partial(self._prepare, expected_ids // _BLOCK_IDS + 1)
            threading.Thread(target=prepare, name="route-memory", daemon=True).start()

    def take(self, size: int) -> NDArray[np.int16]:
        if size > self._block.size:
            if self._ready and size <= _BLOCK_IDS:
                self._block = self._ready.popleft()
                self._room.release()
            else:
                count = min(self._rollouts, max(1, _BLOCK_IDS // size))
                self._block = np.empty(count * size, np.int16)
        self._rollouts -= 1
        taken, self._block = self._block[:size], self._block[size:]
        return taken

    def close(self) -> None:
        self._closed = True
        self._ready.clear()  # A kept exception would otherwise hold them all.
        self._room.release()

    def _prepare(self, count: int) -> None:
        for _ in range(count):
            self._room.acquire()
            if self._closed:
                return
            block = np.empty(_BLOCK_IDS, np.int16)
            block[:: mmap.PAGESIZE // block.itemsize] = 0
            self._ready.append(block)
