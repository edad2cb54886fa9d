"""The experts that each computed token used, kept on the host beside its KV.

Routes have blocks of their own, since a layer may free a page whose routes are still needed.
Sequences and cached pages share a block by reference, and it is freed with the last of them.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sampler.api import ExpertIds


class RouteBlock(bytearray):
    """The routes of one page of tokens. Rows are appended as their steps are recorded."""

    __slots__ = ("parent",)

    def __init__(self, parent: "RouteBlock | None") -> None:
        self.parent = parent

    def prefix(self) -> list["RouteBlock"]:
        """Every block from the start of the sequence up to this one."""
        blocks = [self]
        while (parent := blocks[-1].parent) is not None:
            blocks.append(parent)
        return blocks[::-1]


class RouteStore:
    def __init__(self, page_size: int, layers: int, top_k: int, experts: int) -> None:
        self._page_size, self._shape = page_size, (layers, top_k)
        self._dtype = np.dtype(np.uint8 if experts <= 256 else np.int16)  # As on the wire.
        self._row_bytes = layers * top_k * self._dtype.itemsize

    def append(
        self, spans: Iterable[tuple[list[RouteBlock], int, int]], routes: NDArray[np.int16]
    ) -> None:
        """Hands a step's rows to its sequences, each given as (blocks, start, count)."""
        data, at = routes.astype(self._dtype).tobytes(), 0
        size, width = self._page_size, self._row_bytes
        for blocks, start, count in spans:
            if count == 1:  # Decode, which is nearly every span.
                blocks[start // size].extend(data[at : (at := at + width)])
                continue
            for index in range(start // size, -(-(start + count) // size) if count else 0):
                rows = min(start + count, (index + 1) * size) - max(start, index * size)
                blocks[index].extend(data[at : (at := at + rows * width)])

    def cut(self, block: RouteBlock, rows: int, parent: RouteBlock | None) -> RouteBlock:
        """A new block with the first `rows` of another."""
        head = RouteBlock(parent)
        head.extend(block[: rows * self._row_bytes])
        return head

    def read(self, blocks: list[RouteBlock], start: int, end: int) -> ExpertIds:
        first, skip = divmod(start, self._page_size)
        data = b"".join(blocks[first : -(-end // self._page_size)])
        rows = memoryview(data)[skip * self._row_bytes :][: (end - start) * self._row_bytes]
        routes: ExpertIds = np.frombuffer(rows, self._dtype).reshape(end - start, *self._shape)
        return routes
