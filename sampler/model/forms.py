"""Converts a tensor from transformers' layout (the source) to the kernels', and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sampler_kernels.experts_ref import gates_first
from sampler_kernels.formats.base import UNQUANTIZED, ExpertFormat, Packed

BATCH = 1 << 25
"""Elements that are converted at once, which bounds the scratch memory."""


@dataclass(frozen=True)
class Form:
    """One tensor's conversion. It works on independent units of `outputs` x `inputs` elements.

    A unit is one element for a plain copy, one row for a quantized weight, and one expert for a
    transposed one. Each stored tensor (values, scales) is viewed as uint8 [units, bytes].
    """

    dtype: torch.dtype
    """The source's."""
    outputs: int = 1
    inputs: int = 1
    transposed: bool = False
    interleaved: bool = False
    format: ExpertFormat = UNQUANTIZED

    @property
    def unit(self) -> int:
        return self.outputs * self.inputs

    @property
    def unit_bytes(self) -> int:
        """A unit's size in the source."""
        return self.unit * self.dtype.itemsize

    def store(self, source: Tensor, targets: Sequence[Tensor], device: torch.device) -> None:
        """From the source's bytes, [units, `unit_bytes`]. Any computing is done on `device`."""
        if self.unit == 1 and not self.format.quantized:
            targets[0].copy_(source)
            return
        for batch in self._batches(len(source)):
            values = source[batch].to(device).view(self.dtype)
            if self.transposed:
                values = values.view(-1, self.inputs, self.outputs).mT
            values = gates_first(values.view(-1, self.outputs, self.inputs), self.interleaved)
            packed = self.format.pack(values.contiguous())
            for target, part in zip(targets, packed.tensors(), strict=True):
                target[batch] = part.flatten(1).view(torch.uint8)

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        """The inverse of `store`: the source's bytes, rounded if the format is lossy."""
        layouts = zip(stored, self.format.row_layout(self.inputs, self.dtype), strict=True)
        parts = (part.view(dtype).view(-1, self.outputs, *row) for part, (row, dtype) in layouts)
        values = self.format.unpack(Packed(*parts), self.dtype)
        if self.interleaved:
            values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        if self.transposed:
            values = values.mT
        return values.contiguous().view(-1).view(torch.uint8)

    def _batches(self, units: int) -> Iterator[slice]:
        step = max(1, BATCH // self.unit)
        return (slice(start, start + step) for start in range(0, units, step))
