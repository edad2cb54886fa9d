"""Turns an update's byte stream into weights."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sampler.errors import WeightError
from sampler.model.weight_map import Piece, WeightMap
from sampler.weight_sync.stream import TensorStream
from sampler_protos.transfer.chunks import DTYPES


@dataclass(frozen=True, slots=True)
class _Segment:
    """A range of the stream that fills a range of one live weight."""

    name: str
    start: int
    piece: Piece
    stage_start: int
    tied_to: str | None = None
    """The tensor that filled the piece earlier in the stream, and that this one must equal."""


class Assembly(TensorStream):
    """Takes tensors in any order and chunks of any size. Refuses both with `WeightError`."""

    def __init__(self, weight_map: WeightMap, weight_bytes: int) -> None:
        super().__init__()
        self.stage: Tensor | None = None
        """`weight_bytes` of uint8 that chunks go to. Without it they go to the live weights."""
        self._map = weight_map
        self._weight_bytes = weight_bytes
        self._segments: list[_Segment] = []
        self._tie_groups: dict[str, list[_Segment]] = {}
        self._staged = 0
        self._checked = False
        self._unfinished: list[Tensor] = []
        """The first bytes of a conversion unit, when a chunk has ended in the middle of one."""

    def declare(self, name: str, shape: tuple[int, ...], dtype: str) -> None:
        """Appends a tensor to the stream."""
        self.check_new(name, dtype)
        pieces = self._map.pieces(name)
        if shape != (expected := self._map.shapes.get(name, shape)):
            raise WeightError(f"{name} has shape {list(shape)}, not {list(expected)}")
        if DTYPES[dtype] != (wanted := self._map.dtypes.get(name, DTYPES[dtype])):
            raise WeightError(f"{name} must be sent as {wanted}, not {dtype}")
        segments = [_Segment(name, self.size + piece.start, piece, 0) for piece in pieces]
        self.append(name, shape, dtype, used=name in self._map.shapes)
        self._checked = False
        self._segments += self._place(name, segments)

    def check_tensors(self) -> None:
        """Checks that the declared tensors cover every weight, once."""
        if not self._checked:
            self._map.check(self.shapes)
            self._checked = True

    def read_live(self, size: int, device: torch.device) -> Tensor:
        """What the next chunk would be if no weight changed."""
        chunk = torch.zeros(size, dtype=torch.uint8, device=device)
        for segment, offset, data in self._overlaps(chunk):
            _, targets, form = segment.piece
            first, skip = divmod(offset, form.unit_bytes)
            units = slice(first, -(-(offset + len(data)) // form.unit_bytes))
            data.copy_(form.load([target[units] for target in targets])[skip : skip + len(data)])
        return chunk

    def write(self, chunk: Tensor) -> None:
        for segment, offset, data in self._overlaps(chunk):
            size = segment.piece.form.unit_bytes
            if rest := -offset % size:
                self._unfinished.append(data[:rest].clone())
                if len(data) < rest:
                    continue
                self._store(segment, offset // size, torch.cat(self._unfinished))
                offset, data = offset + rest, data[rest:]
            if over := data.numel() % size:
                data, self._unfinished = data[:-over], [data[-over:].clone()]
            self._store(segment, offset // size, data)
        self.position += len(chunk)

    def verify(self) -> None:
        self.check_tensors()
        super().verify()

    def apply(self) -> None:
        """Copies the stage to the live weights, whose storage CUDA graphs have captured."""
        if self.stage is not None:
            for segment in self._segments:
                if segment.tied_to is None:
                    for live, staged in zip(
                        segment.piece.targets, self._targets(segment), strict=True
                    ):
                        live.copy_(staged)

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
            placed.append(_Segment(name, segment.start, segment.piece, self._staged))
            self._staged += sum(target.numel() for target in segment.piece.targets)
        if self._staged > self._weight_bytes:
            self.check_tensors()  # Some weight is covered twice, and this names it.
        return placed

    def _store(self, segment: _Segment, first: int, data: Tensor) -> None:
        targets, units = self._targets(segment), data.view(-1, segment.piece.form.unit_bytes)
        if units.shape[0] < targets[0].shape[0]:
            targets = [target[first : first + units.shape[0]] for target in targets]
        if segment.tied_to is None:
            segment.piece.form.store(units, targets, segment.piece.targets[0].device)
        elif (targets[0] ^ units.to(targets[0].device)).any():  # On a CPU, `equal` is far slower.
            raise WeightError(f"{segment.name} differs from {segment.tied_to}, but they are tied")

    def _targets(self, segment: _Segment) -> Sequence[Tensor]:
        if self.stage is None:
            return segment.piece.targets
        start, staged = segment.stage_start, []
        for live in segment.piece.targets:
            staged.append(self.stage[start : start + live.numel()].view(live.shape))
            start += live.numel()
        return staged

    def _overlaps(self, chunk: Tensor) -> Iterator[tuple[_Segment, int, Tensor]]:
        """Each segment that the next chunk reaches, from which byte on, and the chunk's bytes."""
        start, end = self.position, self.position + len(chunk)
        first = max(bisect_right(self._segments, start, key=lambda segment: segment.start) - 1, 0)
        for index in range(first, len(self._segments)):
            segment = self._segments[index]
            if segment.start >= end:
                break
            low, high = max(start, segment.start), min(end, segment.start + segment.piece.size)
            if low < high:
                yield segment, low - segment.start, chunk[low - start : high - start]
