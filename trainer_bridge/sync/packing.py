"""Cuts tensors into the chunks of weights.proto, casting them on the way."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from sampler_protos.errors import invalid
from sampler_protos.transfer.chunks import DTYPES, not_finite, padded
from sampler_protos.transfer.threads import cpu_threads
from sampler_protos.v1 import weights_pb2 as pb
from trainer_bridge.sync.sources import Entry


@dataclass
class PackedChunk:
    data: Tensor
    """uint8: the filled part of a slot."""
    declared: list[pb.TensorInfo] = field(default_factory=list)
    """The tensors that begin in this chunk."""
    layout: list[tuple[str, int, int]] = field(default_factory=list)
    """(name, first element, elements) of each run in the chunk."""


def describe_tensor(entry: Entry, sampler: pb.DescribeResponse) -> pb.TensorInfo:
    dtype = sampler.other_dtypes.get(entry.name, sampler.dtype)
    return pb.TensorInfo(name=entry.name, shape=entry.tensor.shape, dtype=dtype)


def check_finite(entries: Iterable[Entry], sampler: pb.DescribeResponse) -> None:
    """Of the tensors that the sampler uses. It waits for a device once, not for every tensor."""
    unused = tuple(sampler.unused_prefixes)
    used = [each for each in entries if each.tensor.numel() and not each.name.startswith(unused)]
    for _, run in groupby(used, lambda entry: entry.tensor.device):
        neighbours = list(run)
        extremes = torch.stack([value for entry in neighbours for value in entry.load().aminmax()])
        # Cast as the tensors will be, since that can overflow.
        pairs = extremes.cpu().view(-1, 2)
        finite = {
            name: pairs.to(dtype).isfinite().all(1).tolist() for name, dtype in DTYPES.items()
        }
        for index, entry in enumerate(neighbours):
            if not finite[dtype := describe_tensor(entry, sampler).dtype][index]:
                raise invalid(not_finite(entry.name, DTYPES[dtype]))


def pack(
    entries: Iterable[Entry], sampler: pb.DescribeResponse, next_slot: Callable[[], Tensor]
) -> Iterator[PackedChunk]:
    """Copies each tensor out before it asks for the next, so the source may reuse its memory."""
    chunk, used = PackedChunk(next_slot()), 0
    room = len(chunk.data)
    for entry in entries:
        info = describe_tensor(entry, sampler)
        chunk.declared.append(info)
        dtype, flat, done = DTYPES[info.dtype], entry.load().reshape(-1), 0
        while done < flat.numel():
            if used == room:
                yield chunk
                chunk, used = PackedChunk(next_slot()), 0
            count = min(flat.numel() - done, (room - used) // dtype.itemsize)
            end = used + count * dtype.itemsize
            with cpu_threads(1):
                chunk.data[used:end].view(dtype).copy_(flat[done : done + count])
            chunk.layout.append((entry.name, done, count))
            done, used = done + count, padded(end)
            if end < used:
                chunk.data[end:used].zero_()
        del flat  # A gathered or merged tensor is freed before the next is made.
    chunk.data = chunk.data[:used]
    yield chunk
