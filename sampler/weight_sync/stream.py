"""The tensors that an update has declared, and the checks of its byte stream against them."""

import math
from bisect import bisect_left, bisect_right
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from sampler.errors import WeightError
from sampler_protos.transfer.chunks import ALIGNMENT, DTYPES, not_finite, padded


class _Range(NamedTuple):
    """The bytes of one tensor in the stream, padding included."""

    start: int
    end: int
    name: str
    dtype: torch.dtype


class TensorStream:
    """Its checks raise `WeightError`."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.size = 0
        """Of the tensors declared so far, in bytes."""
        self.position = 0
        """Where in the stream the next chunk begins."""
        self._used: list[_Range] = []

    def check_new(self, name: str, dtype: str) -> None:
        if name in self.shapes:
            raise WeightError(f"{name} was sent twice")
        if dtype not in DTYPES:
            raise WeightError(f"{name} has dtype {dtype!r}, not one of {', '.join(DTYPES)}")

    def append(self, name: str, shape: tuple[int, ...], dtype: str, used: bool = True) -> None:
        """Only the values of a tensor that is `used` must be finite."""
        start, self.shapes[name] = self.size, shape
        self.size += padded(math.prod(shape) * DTYPES[dtype].itemsize)
        if used:
            self._used.append(_Range(start, self.size, name, DTYPES[dtype]))

    def check_size(self, size: int) -> None:
        """Checks that the next chunk can have `size` bytes."""
        left = self.size - self.position
        if not 0 < size <= left or size % ALIGNMENT:
            raise WeightError(
                f"a chunk of {size} bytes does not fit: the declared tensors have {left} left, "
                f"and a chunk's size must be a positive multiple of {ALIGNMENT}"
            )

    def check_finite(self, data: Tensor, start: int) -> None:
        """Checks the stream's bytes from `start` on, with one sum for each run of one dtype."""

        def values(first: _Range, last: _Range) -> Tensor:
            return data[max(first.start - start, 0) : last.end - start].view(first.dtype)

        low = bisect_right(self._used, start, key=lambda each: each.end)
        high = bisect_left(self._used, start + len(data), key=lambda each: each.start)
        runs = [list(run) for _, run in groupby(self._used[low:high], lambda each: each.dtype)]
        for run, total in [(run, values(run[0], run[-1]).sum()) for run in runs]:
            # A sum can also overflow, so it only says where to look.
            for tensor in [] if math.isfinite(total) else run:
                if not values(tensor, tensor).isfinite().all():
                    raise WeightError(not_finite(tensor.name, tensor.dtype))

    def verify(self) -> None:
        if self.position < self.size:
            raise WeightError(f"only {self.position} of {self.size} bytes were sent")
