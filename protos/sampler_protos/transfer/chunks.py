"""The byte stream of weights.proto: padding, checksums, sparse chunks and framing."""

import io
import re
import warnings
import zlib

import torch
from torch import Tensor

from sampler_protos.errors import invalid
from sampler_protos.transfer.framing import DATA_TAG
from sampler_protos.transfer.threads import cpu_threads
from sampler_protos.v1 import weights_pb2 as pb

ALIGNMENT = 16
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Four times a prime: rows stay aligned for vector loads, yet data that moves by a row, an expert
# or any power of two lands in other lanes.
LANES = 4 * 4093
WIDE_LANES = 64 * LANES
"""Summing into these first changes no checksum."""

# Received bytes are only ever read.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def checksum(chunk: Tensor, threads: int = 1) -> int:
    """Reads the uint8 `chunk` once, on its own device, and waits for that device's stream."""
    with cpu_threads(threads):
        # In one step, torch would take an eighth of the chunk as scratch memory on a GPU.
        lanes = fold(fold(chunk.view(torch.int64), WIDE_LANES), LANES)
        # Memory that NumPy has seen can never be resized, as sleep does.
        return zlib.crc32(lanes.to("cpu", copy=True).numpy().data)


def fold(words: Tensor, lanes: int) -> Tensor:
    """The sums of the words that are a multiple of `lanes` apart."""
    rows, rest = divmod(len(words), lanes)
    if not rows:
        return words
    sums = words[: rows * lanes].view(rows, lanes).sum(0)
    if rest:
        sums[:rest] += words[rows * lanes :]
    return sums


def not_finite(name: str, dtype: torch.dtype) -> str:
    return f"{name} holds NaN or infinity as {dtype}"


def name_pattern(name: str) -> str:
    """A tensor's key in `rounded_axes`, which it shares with other layers' and experts'."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def as_tensor(data: bytes | memoryview) -> Tensor:
    """A uint8 view of `data`."""
    return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def find_changes(chunk: Tensor, base: Tensor) -> Tensor | None:
    """The data of a sparse chunk, or None if that would be no shorter than the chunk."""
    words = chunk.view(torch.int16)
    changed = (words ^ base.view(torch.int16)).bool()
    if 6 * int(changed.count_nonzero()) >= len(chunk):
        return None
    if changed.is_cpu:  # NumPy is several times faster on one thread.
        indices = torch.from_numpy(changed.numpy().nonzero()[0])
    else:
        indices = changed.nonzero().flatten()
    return torch.cat([indices.int().view(torch.uint8), words[indices].view(torch.uint8)])


def apply_changes(base: Tensor, changes: Tensor) -> None:
    count, rest = divmod(len(changes), 6)
    if rest:
        raise invalid(f"a sparse chunk has 6 bytes per change, but this one has {len(changes)}")
    if count:
        words, changes = base.view(torch.int16), changes.to(base.device, copy=True)
        indices = changes[: 4 * count].view(torch.int32)
        if indices.min() < 0 or indices.max() >= len(words):
            raise invalid("a sparse chunk has an index beyond its size")
        words[indices] = changes[4 * count :].view(torch.int16)


def serialize(request: pb.UpdateRequest, data: Tensor, buffer: io.BytesIO) -> bytes:
    """The encoding of a chunk's `request` with the uint8 `data`, from any device, set.

    The data is copied once, without the GIL. The result shares the memory of `buffer`, so one that
    is used again after its last result has been dropped touches no fresh pages.
    """
    if not len(data):
        return request.SerializeToString()
    length, head = len(data), bytearray(DATA_TAG)
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    buffer.seek(0)
    start = buffer.write(head)
    end = buffer.seek(start + len(data))
    buffer.write(request.SerializeToString())
    buffer.truncate()
    as_tensor(buffer.getbuffer()[start:end]).copy_(data)
    return buffer.getvalue()
