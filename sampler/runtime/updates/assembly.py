"""Turns an update's byte stream into weights."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sampler.errors import WeightError
from sampler.model.weight_map import WeightMap
from sampler_protos.transfer.chunks import ALIGNMENT, DTYPES, padded


@dataclass(frozen=True, slots=True)
class _Segment:
    """A run of the stream that is a run of one live weight."""

    name: str
    start: int
    live: Tensor
    """uint8."""
    stage_start: int
    tied_to: str | None = None
    """The tensor that filled `live` earlier in the stream, and that this one must equal."""


class Assembly:
    """Takes tensors in any order and chunks of any size. Refuses both with `WeightError`."""

    def __init__(self, weight_map: WeightMap, weight_bytes: int) -> None:
        self.stage: Tensor | None = None
        """`weight_bytes` of uint8 that chunks go to. Without it they go to the live weights."""
        self.changed_live_weights = False
        self._map = weight_map
        self._weight_bytes = weight_bytes
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._segments: list[_Segment] = []
        self._tie_groups: dict[str, list[_Segment]] = {}
        self._declared = self._received = self._staged = 0
        self._checked = False

    def declare(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        """Appends a tensor to the stream."""
        if name in self._shapes:
            raise WeightError(f"{name} was sent twice")
        if dtype not in DTYPES:
            raise WeightError(f"{name} has dtype {dtype!r}, not one of {', '.join(DTYPES)}")
        pieces = self._map.pieces(name)
        if shape != (expected := self._map.shapes.get(name, shape)):
            raise WeightError(f"{name} has shape {list(shape)}, not {list(expected)}")
        self._shapes[name], self._checked = shape, False

        itemsize, segments = DTYPES[dtype].itemsize, []
        for piece in sorted(pieces, key=lambda piece: piece.start):
            if piece.view.dtype != DTYPES[dtype]:
                raise WeightError(f"{name} must be sent as {piece.view.dtype}, not {dtype}")
            start = self._declared + piece.start * itemsize
            segments.append(_Segment(name, start, piece.view.view(-1).view(torch.uint8), 0))
        self._segments += self._place(name, segments)
        self._declared += padded(math.prod(shape) * itemsize)

    def check_tensors(self) -> None:
        """That the declared tensors cover every weight, once."""
        if not self._checked:
            self._map.check(self._shapes)
            self._checked = True

    def check_size(self, size: int) -> None:
        """That the next chunk can have `size` bytes."""
        left = self._declared - self._received
        if not 0 < size <= left or size % ALIGNMENT:
            raise WeightError(
                f"a chunk of {size} bytes does not fit: the declared tensors have {left} left, "
                f"and a chunk's size must be a positive multiple of {ALIGNMENT}"
            )

    def read_live(self, size: int, device: torch.device) -> Tensor:
        """What the next chunk would be if no weight changed."""
        chunk = torch.zeros(size, dtype=torch.uint8, device=device)
        for segment, part, source in self._overlaps(chunk):
            source.copy_(segment.live[part])
        return chunk

    def write(self, chunk: Tensor) -> None:
        for segment, part, source in self._overlaps(chunk):
            target = self._target(segment)[part]
            if segment.tied_to is None:
                self.changed_live_weights |= self.stage is None
                target.copy_(source)
            elif not torch.equal(target, source.to(target.device)):
                raise WeightError(
                    f"{segment.name} differs from {segment.tied_to}, but they are tied"
                )
        self._received += len(chunk)

    def verify(self) -> None:
        self.check_tensors()
        if self._received < self._declared:
            raise WeightError(f"only {self._received} of {self._declared} bytes were sent")

    def apply(self) -> None:
        """Copies the stage to the live weights, whose storage CUDA graphs have captured."""
        if self.stage is not None:
            self.changed_live_weights = True
            for segment in self._segments:
                if segment.tied_to is None:
                    segment.live.copy_(self._target(segment))

    def _place(self, name: str, segments: list[_Segment]) -> list[_Segment]:
        """Gives each segment its room in the stage; tied tensors share theirs."""
        group = self._map.ties.get(name, name)
        if twins := self._tie_groups.get(group):
            return [
                replace(twin, name=name, start=segment.start, tied_to=twin.name)
                for segment, twin in zip(segments, twins, strict=True)
            ]
        placed = self._tie_groups[group] = []
        for segment in segments:
            placed.append(_Segment(name, segment.start, segment.live, self._staged))
            self._staged += segment.live.numel()
        if self._staged > self._weight_bytes:
            self.check_tensors()  # Some weight is covered twice, and this names it.
        return placed

    def _target(self, segment: _Segment) -> Tensor:
        if self.stage is None:
            return segment.live
        return self.stage[segment.stage_start : segment.stage_start + segment.live.numel()]

    def _overlaps(self, chunk: Tensor) -> Iterator[tuple[_Segment, slice, Tensor]]:
        """Each segment that the next chunk reaches, the part it reaches, and the chunk's bytes."""
        start, end = self._received, self._received + len(chunk)
        first = max(bisect_right(self._segments, start, key=lambda segment: segment.start) - 1, 0)
        for index in range(first, len(self._segments)):
            segment = self._segments[index]
            if segment.start >= end:
                break
            low, high = max(start, segment.start), min(end, segment.start + segment.live.numel())
            if low < high:
                part = slice(low - segment.start, high - segment.start)
                yield segment, part, chunk[low - start : high - start]
