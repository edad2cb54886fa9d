"""Where each of transformers' tensors goes.

Loading and weight updates both go through this map. Each name fills one range of one weight (a
`Run`), so checking that every weight is set once means comparing intervals. On a rank that holds
only some experts, `pieces` keeps the parts of a run that the current placement puts there.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sampler.errors import WeightError
from sampler.model.forms import Form
from sampler.model.shard import Shard
from sampler.model.tensor_names import EMBEDDING, HEAD, Run, name_weights
from sampler.model.weights import Weights
from sampler_specs.spec import ModelSpec

DERIVED = ("rotary_emb.inv_freq", "rotary_emb.original_inv_freq")
"""Buffers that follow from the config."""
_EXCERPT = 256


class Piece(NamedTuple):
    """The source's bytes from `start` on fill `targets`, which are parts of live weights."""

    start: int
    targets: tuple[Tensor, ...]
    """uint8, with a row for each of the form's units."""
    form: Form

    @property
    def size(self) -> int:
        """Bytes of the source."""
        return self.targets[0].shape[0] * self.form.unit_bytes


class WeightMap:
    def __init__(self, spec: ModelSpec, weights: Weights, shard: Shard | None = None) -> None:
        self._runs = {run.name: run for run in name_weights(spec, weights)}
        self.shapes = {name: run.shape for name, run in self._runs.items()}
        """Every name that is accepted."""
        self.dtypes = {name: run.form.dtype for name, run in self._runs.items()}
        self.ties: Mapping[str, str] = {HEAD: EMBEDDING} if spec.tied else {}
        """Names that share storage. Either may be sent; if both are, they must be equal."""
        self.lossless = weights.expert_format.lossless
        """Whether the bytes that were written can be read back."""
        self._weight_ids = dict.fromkeys(id(run.stored[0]) for run in self._runs.values())
        self._fixed_pieces: dict[str, list[Piece]] = {}
        self._shard, self._experts = shard, spec.num_experts
        drafts = range(spec.layers, spec.layers + spec.draft_layers)
        self.unused_prefixes = *spec.names.unused, *(f"model.layers.{layer}." for layer in drafts)
        ends = "model.layers.0.", f"model.layers.{spec.layers - 1}."
        self._excerpted = [
            run
            for name, run in self._runs.items()
            if name.startswith(ends) and run.moe_layer is None and len(run.shape) == 2
        ]

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise WeightError unless these tensors set every weight exactly once."""
        given = {name: tuple(shape) for name, shape in shapes.items() if not self._unused(name)}
        known = [name for name in given if name in self.shapes]
        covering: dict[int, list[str]] = {key: [] for key in self._weight_ids}
        for name in known:
            if self.ties.get(name) not in given:
                covering[id(self._runs[name].stored[0])].append(name)
        doubled: list[str] = []
        gaps: dict[int, list[tuple[int, int]]] = {}
        for key, names in covering.items():
            reached, last = 0, ""
            for name in sorted(names, key=lambda name: self._runs[name].start):
                start, end = self._runs[name].start, self._runs[name].end
                if start < reached:
                    doubled.append(f"{last} and {name}")
                elif start > reached:
                    gaps.setdefault(key, []).append((reached, start))
                if end > reached:
                    reached, last = end, name
            if not names or reached < self._runs[last].total:
                gaps.setdefault(key, []).append((reached, 2**63))

        problems = {
            "unknown tensors": [name for name in given if name not in self.shapes],
            "wrong shapes": [
                f"{name} is {list(given[name])}, not {list(self.shapes[name])}"
                for name in known
                if given[name] != self.shapes[name]
            ],
            "missing tensors": self._names_for(gaps) if gaps else [],
            "tensors that set the same weights": doubled,
        }
        if found := [f"{kind}: {_some(names)}" for kind, names in problems.items() if names]:
            raise WeightError("; ".join(found))

    def pieces(self, name: str) -> list[Piece]:
        if self._unused(name):
            return []
        if name not in self._runs:
            raise WeightError(f"unknown tensor: {name}")
        if self._shard:  # Not cached, since experts can move between ranks.
            return self._cut(self._runs[name])
        if name not in self._fixed_pieces:
            self._fixed_pieces[name] = self._cut(self._runs[name])
        return self._fixed_pieces[name]

    def write(self, name: str, tensor: Tensor) -> None:
        for piece in self.pieces(name):
            start, targets, form = piece
            first, end = (at // form.dtype.itemsize for at in (start, start + piece.size))
            source = tensor.reshape(-1)[first:end].to(form.dtype).view(-1, form.unit)
            form.store(source.view(torch.uint8), targets, targets[0].device)

    def smallest_names(self) -> list[str]:
        """Names that set every weight once, per expert wherever the family allows it."""
        smallest = {(id(run.stored[0]), run.start): name for name, run in self._runs.items()}
        return list(smallest.values())

    def excerpts(self) -> dict[str, bytes]:
        """The first values of the first and the last layer's linear weights, in float32."""
        rows = {
            run.name: run.stored[0].view(-1).narrow(0, run.start, min(run.shape[1], _EXCERPT))
            for run in self._excerpted
        }
        parts = torch.cat(list(rows.values())).cpu().float().split([*map(len, rows.values())])
        return {name: part.numpy().tobytes() for name, part in zip(rows, parts, strict=True)}

    def _cut(self, run: Run) -> list[Piece]:
        form, start, end = run.form, run.start, run.end
        size, held = run.total, [(0, run.stored)]
        if self._shard and run.moe_layer is not None:
            size //= self._experts
            slots = self._shard.held(run.moe_layer, range(start // size, -(-end // size)))
            held = [(e * size, tuple(stack[slot] for stack in run.stored)) for e, slot in slots]
        pieces = []
        for first, tensors in held:
            low, high = max(start - first, 0), min(end - first, size)
            units = slice(low // form.unit, high // form.unit)
            targets = (t.view(size // form.unit, -1).view(torch.uint8)[units] for t in tensors)
            pieces.append(Piece((first + low - start) * form.dtype.itemsize, tuple(targets), form))
        return pieces

    def _unused(self, name: str) -> bool:
        return name.endswith(DERIVED) or name.startswith(self.unused_prefixes)

    def _names_for(self, gaps: dict[int, list[tuple[int, int]]]) -> list[str]:
        """Names that would fill the gaps. Stacked ones come first, and so are preferred."""
        names, whole = [], set()
        for name, run in self._runs.items():
            key = id(run.stored[0])
            inside = any(low <= run.start and run.end <= high for low, high in gaps.get(key, ()))
            if inside and key not in whole:
                names.append(name)
                if run.end - run.start == run.total:
                    whole.add(key)
        return names


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(name[:200] for name in names[:5]) + more
