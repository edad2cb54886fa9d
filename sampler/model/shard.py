"""The experts that one rank holds, each in a slot of its layer's stack, and how rows reach them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampler.distributed import RankGroup

Ints = NDArray[np.int64]


def experts_held(rank_of_expert: Ints, ranks: int) -> Ints:
    """[MoE layers, experts] -> [MoE layers, ranks]."""
    held: Ints = (rank_of_expert[:, :, None] == np.arange(ranks)).sum(axis=1)
    return held


@dataclass(frozen=True)
class RowExchange:
    """Takes a step's rows from the ranks that own them to all experts, and back."""

    group: RankGroup
    counts: list[int]
    """Each rank's rows, padding included."""

    def gather(self, own: Tensor) -> Tensor:
        """[own rows, ...] -> [all rows, ...]."""
        size = self.group.size
        copies = own.reshape(len(own), -1).repeat(size, 1)
        gathered = self.group.all_to_all(copies, [len(own)] * size, self.counts)
        return gathered.view(-1, *own.shape[1:])

    def own(self, gathered: Tensor) -> Tensor:
        rank = self.group.rank
        return gathered.narrow(0, sum(self.counts[:rank]), self.counts[rank])

    def total(self, partial: Tensor, dtype: torch.dtype) -> Tensor:
        """As `Shard.total`, for this rank's rows alone."""
        size, rows = self.group.size, self.counts[self.group.rank]
        parts = self.group.all_to_all(partial, self.counts, [rows] * size)
        return parts.view(size, rows, -1).sum(0).float().to(dtype)


class Shard:
    def __init__(
        self,
        group: RankGroup,
        rank_of_expert: Ints,
        max_experts: int | None,
        own_rows: bool = False,
    ) -> None:
        self.group = group
        self.own_rows = own_rows
        """Whether each rank has rows of its own. Otherwise all have the same."""
        self.rank_of_expert = rank_of_expert
        """[MoE layers, experts]: the live placement. A move rebinds it."""
        self.room = np.maximum(experts_held(rank_of_expert, group.size), max_experts or 1)
        """[MoE layers, ranks]: the slots there are. Graphs capture the stacks, so this is fixed."""
        here = rank_of_expert == group.rank
        self.slot_of_expert: Ints = np.where(here, here.cumsum(axis=1) - 1, -1)
        """[MoE layers, experts]; -1 for an expert elsewhere."""
        self.local_ids = [
            torch.tensor(slots, dtype=torch.int32, device=group.device)
            for slots in self.slot_of_expert
        ]
        """The same on the device."""

    def held(self, layer: int, experts: range) -> list[tuple[int, int]]:
        """(expert, slot) for those of `experts` that are here."""
        slots = self.slot_of_expert[layer]
        return [(expert, int(slots[expert])) for expert in experts if slots[expert] >= 0]

    def expert_of_slot(self, layer: int) -> list[int]:
        """Spare slots are given expert 0."""
        experts = range(self.slot_of_expert.shape[1])
        held = {slot: expert for expert, slot in self.held(layer, experts)}
        return [held.get(slot, 0) for slot in range(self.room[layer, self.group.rank])]

    def total(self, partial: Tensor, dtype: torch.dtype) -> Tensor:
        """Adds the ranks' exact float64 sums, and narrows them as a single rank does."""
        return self.group.sum(partial).float().to(dtype)

    def move(self, target: Ints, stacks: Sequence[Sequence[Tensor]]) -> None:
        """Brings about a placement that fits `room`. `stacks` are each layer's expert weights."""
        buffers = self.group.agree(
            lambda: [[stack.new_empty(stack.shape[1:]) for stack in stacks[0]] for _ in range(2)]
        )
        for layer, weights in enumerate(stacks):
            self._move_layer(layer, target[layer], weights, list(buffers))
            self.local_ids[layer].copy_(torch.from_numpy(self.slot_of_expert[layer]))
        self.rank_of_expert = target

    def _move_layer(
        self, layer: int, target: Ints, stacks: Sequence[Tensor], spare: list[list[Tensor]]
    ) -> None:
        """An expert whose new rank is full waits in a buffer, and one of that rank's goes next."""
        group, room, slots = self.group, self.room[layer], self.slot_of_expert[layer]
        ranks = self.rank_of_expert[layer].copy()
        leaving: list[int] = np.flatnonzero(ranks != target).tolist()
        waiting: dict[int, list[Tensor]] = {}
        while leaving:
            expert = next(e for e in leaving if all(ranks[e] == target[w] for w in waiting))
            leaving.remove(expert)
            waiting[expert] = spare.pop()
            for stack, buffer in zip(stacks, waiting[expert], strict=True):
                if ranks[expert] == group.rank:
                    buffer.copy_(stack[slots[expert]])
                group.broadcast(buffer, int(ranks[expert]))
            ranks[expert] = slots[expert] = -1

            for expert in list(waiting):
                rank = target[expert]
                if (ranks == rank).sum() < room[rank]:
                    ranks[expert] = rank
                    if rank == group.rank:
                        slots[expert] = np.setdiff1d(np.arange(room[rank]), slots)[0]
                        for stack, buffer in zip(stacks, waiting[expert], strict=True):
                            stack[slots[expert]] = buffer
                    spare.append(waiting.pop(expert))
