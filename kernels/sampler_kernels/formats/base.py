"""What an expert format does. The sampler and the exact trainer share it, and so round alike."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packed(NamedTuple):
    """A weight [..., outputs, inputs] as it is stored. Both tensors begin [..., outputs]."""

    values: Tensor
    scales: Tensor | None = None
    """One for each row. A format with finer scales keeps them among its values."""

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self if tensor is not None)


class ExpertFormat:
    """The trivial format, which keeps weights in the model's dtype. The others subclass it.

    A format packs each output row by itself, so that weights can arrive a few rows at a time.
    """

    name = ""
    """In the status and in tuning tables. The trivial format goes by the model's dtype."""
    lossless = True
    """Whether `unpack` returns exactly what `pack` was given."""
    keeps_quant_method: str | None = None
    """Releases with this `quant_method` keep their published values when they are packed."""
    bytes_per_weight: float = 2
    """Of `Packed.values` in a 16-bit model, padding aside."""
    values_dtype: torch.dtype | None = None
    """Of the packed values, and different for every format. None is the model's dtype."""
    inputs_multiple = 1
    """A row can be packed only if its length is a multiple of this."""
    tma_planes = 2
    """How many of the `planes` TMA may load. It needs 16 bytes from each row of a tile."""
    unpack_instructions = 0.0
    """For each weight on Hopper, if they take long enough beside its load to matter to a tile."""
    mismatch_limit = 0.0
    """The mean logprob gap that the format can explain, for a trainer that does not round."""

    @property
    def quantized(self) -> bool:
        """Whether a GEMM has to unpack the values."""
        return self.values_dtype is not None

    def dtype_name(self, dtype: torch.dtype) -> str:
        """`status().expert_dtype` for a model in `dtype`."""
        return self.name or str(dtype).removeprefix("torch.")

    def obstacle(self, *inputs: int) -> str | None:
        """Why experts whose rows have these lengths cannot be packed, if they cannot."""
        if all(length % self.inputs_multiple == 0 for length in inputs):
            return None
        return (
            f"{self.name} needs the hidden size and the experts' intermediate size to be "
            f"multiples of {self.inputs_multiple}, not {' and '.join(map(str, inputs))}"
        )

    def row_layout(self, inputs: int, dtype: torch.dtype) -> list[tuple[list[int], torch.dtype]]:
        """The shape and dtype that one output row has in each tensor of `Packed`."""
        return [([inputs], dtype)]

    def pack(self, weight: Tensor) -> Packed:
        return Packed(weight)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        return packed.values.to(dtype)

    def round(self, weight: Tensor) -> Tensor:
        """The weight that the kernels in effect compute with."""
        return self.unpack(self.pack(weight), weight.dtype)

    def planes(self, values: Tensor) -> tuple[Tensor, ...]:
        """One or two views of the values, which the Triton GEMM reads side by side.

        Each spreads a row's inputs evenly over its columns, up to any padding. Their dtype tells
        how to unpack them.
        """
        return (values,)


UNQUANTIZED = ExpertFormat()
