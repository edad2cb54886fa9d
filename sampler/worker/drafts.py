"""The device's part in speculative decoding. All but `send` and `fetch` is in the step's graph."""

from math import prod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sampler.scheduling.draft_budget import CLASSES
from sampler.scheduling.history import CHUNK, CONTEXT, GROUP_CHUNKS, RING_CHUNKS
from sampler.scheduling.plan import DraftPlan, DraftResult, HistoryPlan
from sampler_kernels.backends import Kernels
from sampler_kernels.operands import DraftBatch, Guesses, History, StepRows


class Drafter(Protocol):
    """Guesses tokens. A wrong guess costs time, and changes no result."""

    def update(self, history: HistoryPlan) -> None:
        """Before a step, outside its graph. It must not wait for the device."""

    def guess(self, batch: DraftBatch, depth: int) -> Guesses:
        """Inside the graph, with `batch.contexts` set. Equal inputs must give equal guesses."""


class SuffixDrafter:
    """Proposes what followed the best matches of a sequence's newest tokens in its group."""

    def __init__(self, kernels: Kernels, sequences: int, device: torch.device) -> None:
        self._kernels, self._device = kernels, device
        shapes = (RING_CHUNKS, CHUNK), (sequences, 2), (sequences * GROUP_CHUNKS,)
        self._history = History(*(torch.empty(s, dtype=torch.int32, device=device) for s in shapes))

    def update(self, history: HistoryPlan) -> None:
        arrays = history.chunks.ravel(), history.changed, history.spans.ravel(), history.tables
        sizes = [len(array) for array in arrays]
        host = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=self._device.type == "cuda")
        np.concatenate(arrays, out=host.numpy())
        chunks, changed, spans, tables = host.to(self._device, non_blocking=True).split(sizes)
        self._history.chunks.index_copy_(0, changed.long(), chunks.view(-1, CHUNK))
        self._history.spans.view(-1)[: len(spans)] = spans
        self._history.tables[: len(tables)] = tables

    def guess(self, batch: DraftBatch, depth: int) -> Guesses:
        return self._kernels.suffix_match(batch, self._history, depth)


class _Memory:
    """A DraftBatch, and the classes of its guesses, in one buffer: inputs, outputs, the rest."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device, pin: bool) -> None:
        sizes = [-(-prod(shape) // 4) * 4 for shape in shapes.values()]
        words = torch.zeros(sum(sizes), dtype=torch.int32, device=device, pin_memory=pin)
        parts = zip(shapes.items(), words.split(sizes), strict=True)
        views = {name: part[: prod(shape)].view(shape) for (name, shape), part in parts}
        views["chances"] = views["chances"].view(torch.float32)
        views["keys"] = views["keys"].view(torch.int64)
        outputs, rest = (views[name].storage_offset() for name in ("shifts", "contexts"))
        self.inputs, self.outputs = words[:outputs], words[outputs:rest]
        self.classes, self.batch = views.pop("classes"), DraftBatch(**views)


class DraftRunner:
    def __init__(
        self, kernels: Kernels, most: int, sequences: int, draws: int, groups: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        self.drafter: Drafter = SuffixDrafter(kernels, sequences, device)
        self._kernels, self._depth = kernels, 1 << most.bit_length()
        each, reach = (sequences,), 2 * self._depth
        shapes: dict[str, tuple[int, ...]] = {
            "header": (5,), "chances": (CLASSES + 1,), "previous": each,
            "tails": (*each, CONTEXT), "starts": each, "rooms": each,
            "slots": (*each, groups, reach), "keys": (*each, 2 * reach),
            "shifts": each, "live": each, "hits": each, "classes": (*each, self._depth),
            "contexts": (*each, CONTEXT), "accepted": (draws,),
        }  # fmt: skip
        self._device = _Memory(shapes, device, pin=False)
        self._hosts = [
            _Memory(shapes, torch.device("cpu"), device.type == "cuda") for _ in range(2)
        ]
        self._idle = True

    def send(self, plan: DraftPlan | None) -> None:
        if plan is None:
            if not self._idle:
                self._device.batch.header.zero_()
            self._idle = True
            return
        self._hosts.reverse()
        batch, (count, reach) = self._hosts[0].batch, plan.keys.shape
        header = count, plan.width, plan.first_row, plan.first_draw, plan.first_drafted
        batch.header.numpy()[:], batch.chances.numpy()[:] = header, plan.chances
        for name in ("previous", "tails", "starts", "rooms"):
            getattr(batch, name).numpy()[:count] = getattr(plan, name)
        batch.slots.numpy()[:count, :, :reach] = plan.slots.swapaxes(0, 1)
        batch.keys.numpy()[:count, :reach] = plan.keys
        self._device.inputs.copy_(self._hosts[0].inputs, non_blocking=True)
        self.drafter.update(plan.history)
        self._idle = False

    def place(self, rows: StepRows, drawn: Tensor) -> Guesses:
        """Before the forward pass, while `drawn` still holds the last step's tokens."""
        batch = self._batch(len(rows.tokens))
        self._kernels.catch_up(batch, drawn)
        guesses = self.drafter.guess(batch, self._depth)
        self._kernels.place(batch, guesses, rows)
        return guesses

    def verify(self, guesses: Guesses, drawn: Tensor) -> None:
        count = len(guesses.tokens)
        self._kernels.verify(self._batch(count), guesses, drawn)
        self._device.classes[:count] = guesses.classes

    def fetch(self, plan: DraftPlan) -> DraftResult:
        """Its arrays are filled once the step is done."""
        host, count = self._hosts[0], len(plan.starts)
        host.outputs.copy_(self._device.outputs, non_blocking=True)
        arrays = host.batch.shifts, host.batch.live, host.batch.hits, host.classes
        shifts, live, hits, classes = (array.numpy()[:count] for array in arrays)
        return DraftResult(shifts, live, hits, classes)

    def _batch(self, rows: int) -> DraftBatch:
        """For as many sequences as a step of so many rows can have."""
        header, chances, *per_sequence, accepted = self._device.batch
        return DraftBatch._make([header, chances, *(a[:rows] for a in per_sequence), accepted])
