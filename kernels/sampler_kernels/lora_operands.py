"""How LoRA adapters are stored for the kernels, and how rows are grouped by adapter.

Beyond the shapes in `operands`: S adapter slots, P parts of a joined weight, R the largest rank.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Factors(NamedTuple):
    """One adapter's change to one layer's output: (x @ a.mT @ b) * scale."""

    a: Tensor
    """[E, rank, inputs]. E is 1 for a linear layer."""
    b: Tensor
    """[E, rank, outputs]."""
    scale: float


class Lora(NamedTuple):
    """Slots for the adapters of one GEMM. Zeroed memory is a set of empty slots.

    The GEMM's weight may join several layers, such as q, k and v. Each such part has its own
    factors. Nothing beyond a part's rank is read, so a slot needs no clearing before it is reused.
    """

    a: Tensor
    """[E, S, P, R, inputs]."""
    b: Tensor
    """[E, S, R, outputs], with the parts side by side."""
    ranks: Tensor
    """[S, P] int32; 0 where an adapter leaves the part alone."""
    scales: Tensor
    """[S, P] float32."""
    sizes: tuple[int, ...]
    """Each part's outputs."""

    @classmethod
    def empty(
        cls, like: Tensor, experts: int, slots: int, rank: int, inputs: int, sizes: Sequence[int]
    ) -> Self:
        return cls(
            like.new_empty((experts, slots, len(sizes), rank, inputs)),
            like.new_empty((experts, slots, rank, sum(sizes))),
            like.new_zeros((slots, len(sizes)), dtype=torch.int32),
            like.new_zeros((slots, len(sizes)), dtype=torch.float32),
            tuple(sizes),
        )

    def tensors(self) -> tuple[Tensor, ...]:
        return self.a, self.b, self.ranks, self.scales

    def columns(self, part: int) -> slice:
        return slice(sum(self.sizes[:part]), sum(self.sizes[: part + 1]))

    def write(self, slot: int, part: int, factors: Factors) -> None:
        """Rounds the factors to the model's dtype, and the scale to float32."""
        rank = factors.a.shape[1]
        self.a[:, slot, part, :rank] = factors.a
        self.b[:, slot, :rank, self.columns(part)] = factors.b
        self.ranks[slot, part].fill_(rank)
        self.scales[slot, part].fill_(factors.scale)


class LoraTiles(NamedTuple):
    """The output rows that have an adapter, in N tiles whose rows all use the same factors."""

    groups: Tensor
    """[N] int32: expert * S + slot, or -1 for a tile that is not used."""
    rows: Tensor
    """[N, rows of a tile] int32, padded with -1. For experts, token * K + choice."""

    def per_head(self, heads: int, slots: int) -> "LoraTiles":
        """From tiles of tokens, those of rows token * heads + head, with heads as the experts."""
        head = torch.arange(heads, dtype=torch.int32, device=self.rows.device)[:, None]
        groups = torch.where(self.groups < 0, -1, head * slots + self.groups)
        rows = torch.where(self.rows < 0, -1, self.rows * heads + head[..., None])
        return LoraTiles(groups.flatten(), rows.flatten(0, 1))


class ExpertAdapters(NamedTuple):
    rows: Tensor
    """[T] int32: each token's slot, or -1."""
    gate_up: Lora
    down: Lora


def neutral_addend(x: Tensor, rows: int, cols: int) -> Tensor:
    """Somewhere to collect terms that go in before an activation.

    It is filled with -0, the one value whose addition changes no bit, not even a zero's sign.
    """
    return x.new_full((rows, cols), -0.0)
