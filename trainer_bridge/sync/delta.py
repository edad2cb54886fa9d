"""Makes tensors load as the values that the sampler will hold, since a delta builds on those."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sampler_kernels.formats import EXPERT_FORMATS, format_named
from sampler_kernels.formats.base import ExpertFormat
from sampler_protos.transfer.chunks import DTYPES, name_pattern
from sampler_protos.v1 import weights_pb2 as pb
from trainer_bridge.sync.packing import describe_tensor
from trainer_bridge.sync.sources import Entry


def can_round(sampler: pb.DescribeResponse) -> bool:
    """Whether the sampler rounds its experts, to a format that this release has."""
    return sampler.lossy_format in EXPERT_FORMATS


def as_held(entries: Iterable[Entry], sampler: pb.DescribeResponse) -> Iterator[Entry]:
    """Rounding twice changes nothing, so the sampler ends up as if it had the originals."""
    unused = tuple(sampler.unused_prefixes)
    for entry in entries:
        if entry.name.startswith(unused):  # Not skipped: all ranks of a trainer gather it.
            entry = replace(entry, merges=(*entry.merges, torch.zeros_like))
        elif can_round(sampler) and (axis := sampler.rounded_axes.get(name_pattern(entry.name))):
            dtype = DTYPES[describe_tensor(entry, sampler).dtype]
            rounding = partial(_round, format_named(sampler.lossy_format), dtype, axis)
            entry = replace(entry, merges=(*entry.merges, rounding))
        yield entry


def _round(expert_format: ExpertFormat, dtype: torch.dtype, axis: int, weight: Tensor) -> Tensor:
    if weight.ndim < 2 or not weight.numel() or expert_format.obstacle(weight.shape[axis]):
        return weight  # The sampler refuses its shape by name.
    rounded = weight.to(dtype, memory_format=torch.contiguous_format, copy=True)
    for expert in rounded.view(-1, *weight.shape[-2:]):  # One at a time, to bound scratch memory.
        rows = expert.movedim(axis, -1)
        rows.copy_(expert_format.round(rows.contiguous()))
    return rounded
