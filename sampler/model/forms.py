"""How a tensor of transformers' becomes what the kernels read, and back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sampler_kernels.fp8 import FP8, dequantize, quantize

BATCH = 1 << 25
"""Elements that are converted at once, which bounds the scratch memory."""


@dataclass(frozen=True)
class Form:
    """A source is converted in units of `outputs` x `inputs` elements, each by itself.

    What is stored are rows of bytes, one for each unit: the values, and for FP8 also the scales.
    """

    dtype: torch.dtype
    """The source's."""
    outputs: int = 1
    inputs: int = 1
    transposed: bool = False
    interleaved: bool = False
    fp8: bool = False

    @property
    def unit(self) -> int:
        return self.outputs * self.inputs

    @property
    def unit_bytes(self) -> int:
        """In the source."""
        return self.unit * self.dtype.itemsize

    def store(self, source: Tensor, targets: Sequence[Tensor], device: torch.device) -> None:
        """From the source's bytes, [units, `unit_bytes`]. Any computing is done on `device`."""
        if self.unit == 1 and not self.fp8:
            targets[0].copy_(source)
            return
        for batch in self._batches(len(source)):
            values = source[batch].to(device).view(self.dtype)
            if self.transposed:
                values = values.view(-1, self.inputs, self.outputs).mT
            if self.interleaved:
                values = values.view(-1, self.outputs // 2, 2, self.inputs).transpose(1, 2)
            values = values.contiguous().view(-1, self.outputs, self.inputs)
            parts = quantize(values) if self.fp8 else [values]
            for target, part in zip(targets, parts, strict=True):
                target[batch] = part.flatten(1).view(torch.uint8)

    def load(self, stored: Sequence[Tensor]) -> Tensor:
        """Bytes of a source that gives the same weights: for FP8 a rounded one."""
        values = stored[0].view(FP8 if self.fp8 else self.dtype).view(-1, self.outputs, self.inputs)
        if self.fp8:
            values = dequantize(values, stored[1].view(torch.float32), self.dtype)
        if self.interleaved:
            values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        if self.transposed:
            values = values.mT
        return values.contiguous().view(-1).view(torch.uint8)

    def _batches(self, units: int) -> Iterator[slice]:
        step = max(1, BATCH // self.unit)
        return (slice(start, start + step) for start in range(0, units, step))
