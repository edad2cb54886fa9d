"""The `WeightStore` of one engine, over all of its ranks."""

import logging
import math
import threading
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from sampler.api import Bucket, Chunk, NcclGroup, Staging, TensorInfo, WeightsInfo
from sampler.errors import AbortedError, InvalidRequestError
from sampler.executor.executor import Executor
from sampler.model.tensor_names import name_weights
from sampler.weight_sync.adapters import EngineAdapters
from sampler.weight_sync.backlog import Backlog, Post
from sampler.weight_sync.rank import RankWeights
from sampler.weight_sync.transports import choose_sources
from sampler_protos.channels import MAX_MESSAGE_BYTES
from sampler_protos.transfer import chunks, nccl
from sampler_protos.transfer.threads import cpu_threads

T = TypeVar("T")

_EXPORT_BYTES = 16 * 2**20

log = logging.getLogger(__name__)


@contextmanager
def plain_memory_errors() -> Iterator[None]:
    """For callers that do not import torch."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


class EngineWeights:
    def __init__(
        self, executor: Executor, post: Post, computation: dict[str, str], adapters: EngineAdapters
    ) -> None:
        """The adapters sleep and wake with the weights."""
        self._adapters = adapters
        self._executor, self._post, self._backlog = executor, post, Backlog(post)
        self._runner = runner = executor.runner
        self._kv_tokens = runner.kv_cache.num_tokens
        self._rank = RankWeights(runner)
        dtype = _name(runner.weights.norm.dtype)
        dtypes = {name: _name(own) for name, own in runner.weight_map.dtypes.items()}
        gpus = executor.collective_rpc(self._rank.receiver.gpus)
        self.info = WeightsInfo(
            dtype=dtype,
            other_dtypes={name: other for name, other in dtypes.items() if other != dtype},
            weight_bytes=runner.decoder.model_bytes(),
            gpu_uuid=gpus[0].uuid,
            nccl_host=gpus[0].nccl_host,
            gpus=gpus,
            nccl_version=nccl.version() if runner.device.type == "cuda" else "",
            computation=computation,
            lossy_format="" if runner.weight_map.lossless else runner.weights.expert_format.name,
            rounded_axes={
                chunks.name_pattern(run.name): -2 if run.form.transposed else -1
                for run in name_weights(runner.decoder.spec, runner.weights)
                if not run.form.format.lossless
            },
            unused_prefixes=runner.weight_map.unused_prefixes,
        )
        self.version, self.asleep, self.updating = 0, False, False
        self.missing: str | None = None
        self.excerpts = self._take_excerpts()
        self._joined: NcclGroup | None = None
        """The communicator that its ranks hold."""
        self._interrupted = threading.Event()
        # One core cannot store chunks as fast as gRPC brings them, and more than two gain nothing.
        self._threads = 2 if runner.device.type == "cuda" and torch.get_num_threads() >= 4 else 1
        self._checker = ThreadPoolExecutor(1, "finite check")
        self._check: Future[None] | None = None

    @plain_memory_errors()
    def begin(self, bucket: Bucket | None, lease: float) -> bool:
        self.updating, self._committed = True, False
        self._interrupted.clear()
        self._staging: Staging | None = None
        # A chunk in a bucket cannot wait: the trainer reuses its memory once it is answered.
        self._queues = self._executor.size > 1 and bucket is None
        self._sources = choose_sources(bucket, self.info.gpus)
        if bucket:
            self._on_ranks(self._rank.receiver.open, bucket, self._sources, lease)
        if self.asleep:
            self._on_ranks(self._rank.storage.load)
        return not self.missing

    def declare(self, tensors: Sequence[TensorInfo], complete: bool = False) -> None:
        if self._queues and not complete:
            rpc = self._executor.collective_rpc
            return self._backlog.add(partial(rpc, self._rank.declare, tensors))
        self._on_ranks(self._rank.declare, tensors)
        if complete:
            self._rank.assembly.check_tensors()

    def stage(self, staging: Staging) -> None:
        self._on_ranks(self._rank.stage, staging)
        self._staging = staging

    def nccl_members(self) -> tuple[int, NcclGroup | None]:
        return self._sources.count("nccl"), self._joined

    def new_nccl_id(self) -> bytes:
        return nccl.new_id(self._runner.device)

    def connect(self, group: NcclGroup, check_cancelled: Callable[[], None] = lambda: None) -> None:
        def check() -> None:
            check_cancelled()
            if self._interrupted.is_set():
                raise AbortedError("the fleet has given up the update")

        receiver = self._rank.receiver
        receiver.check_cancelled = check
        if self._joined == group:
            return
        self._disconnect()
        if "nccl" in self._sources:
            self._joined = group
            if "relay" in self._sources:
                receiver.connect(group)
            else:
                self._on_ranks(receiver.connect, group)

    def interrupt(self) -> None:
        """From any thread: fails this update's waits for NCCL, in which a peer will never come."""
        self._interrupted.set()

    def write(self, chunk: Chunk) -> None:
        if self._queues:
            write = partial(self._write, chunk, self._executor.collective_rpc)
            self._backlog.add(write, max(chunk.size, len(chunk.data)))
        else:
            self._write(chunk, self._on_ranks)

    @plain_memory_errors()
    @cpu_threads(1)
    def _write(self, chunk: Chunk, on_ranks: Callable[..., Any]) -> None:
        self._rank.assembly.check_size(chunk.size)
        start = self._rank.assembly.position
        if chunk.sparse or self._sources[-1] in ("grpc", "relay"):
            content = self._fetch(chunk, on_ranks)
            with cpu_threads(self._threads):
                on_ranks(self._rank.write, chunk.size, chunk=content)
                suspects = self._rank.check(content, chunk.checksum, self._threads)
        else:
            content, suspects = on_ranks(self._rank.receive, replace(chunk, data=b""))
        if chunk.finite:
            return
        check = self._rank.assembly.check_finite
        # A message's memory is not used again, so the next chunk need not wait.
        if content.is_cpu and self._sources[0] == "grpc":
            self._finish_check()
            self._check = self._checker.submit(cpu_threads(1)(check), content, start)
        else:
            for low, high in suspects:
                check(content[low:high], start + low)

    def _fetch(self, chunk: Chunk, on_ranks: Callable[..., Any]) -> Tensor:
        """The chunk's bytes, on rank 0 alone."""
        if not chunk.sparse:
            content = self._rank.receiver.fetch(chunk)
        elif chunk.size <= MAX_MESSAGE_BYTES:
            content = on_ranks(self._rank.read_live, chunk.size)
            chunks.apply_changes(content, chunks.as_tensor(chunk.data))
        else:
            raise InvalidRequestError(
                f"a sparse chunk may stand for at most {MAX_MESSAGE_BYTES} bytes"
            )
        if len(content) != chunk.size:
            raise InvalidRequestError(
                f"a chunk's size is {chunk.size}, but it has {len(content)} bytes"
            )
        return content

    def verify(self) -> None:
        self._backlog.finish()
        self._finish_check()
        self._rank.assembly.verify()

    def commit(self, version: int) -> None:
        self._on_ranks(self._rank.apply)
        self._runner.group.synchronize()
        self.excerpts = self._take_excerpts()
        self.version, self.missing, self._committed = version, None, True

    def end(self) -> None:
        self._backlog.reset()
        self._runner.group.synchronize()  # Queued copies must land before the KV pool is reused.
        if self._rank.overwritten and not self._committed:
            self._lose(
                "an update failed while writing the weights in place; call sync_weights() again"
            )
        self.updating, self._check = False, None
        if "nccl" in self._rank.receiver.sources and not self._committed:
            self._disconnect()  # The trainer may have started a broadcast that we never took.
        self._on_ranks(self._rank.end, self._staging == "gpu" or self._executor.size > 1)
        if self.asleep:
            self._on_ranks(self._rank.offload, bool(self.missing))

    def export(self, offset: int) -> tuple[list[TensorInfo], Chunk] | None:
        tensors, starts = self._export_stream
        if (end := min(offset + _EXPORT_BYTES, starts[-1])) <= offset:
            return None
        first, last = bisect_right(starts, offset) - 1, bisect_left(starts, end)
        skip, size = offset - starts[first], end - offset
        content = self._on_ranks(self._rank.export, tensors[first:last], skip, size)
        data = content.cpu().numpy().data
        chunk = Chunk(size=size, checksum=chunks.checksum(content), data=data)
        return tensors[first + (skip > 0) : last], chunk

    def checksum(self) -> int:
        """Of rank 0's weights, to tell whether two replicas have loaded the same."""
        total = 0
        for weight in self._runner.weights.tensors():
            for part in weight.view(-1).view(torch.uint8).split(2**24):
                own = chunks.checksum(torch.cat([part, part.new_zeros(-len(part) % 8)]))
                total = zlib.crc32(own.to_bytes(4), total)
        return total

    def sleep(self, deep: bool) -> None:
        self._disconnect()
        if not self.asleep:
            self._on_step_loop(self._runner.release)
            self._adapters.sleep()
            self.asleep = True
        if deep:
            self._lose("deep sleep discarded the weights; call sync_weights()")
        self._on_ranks(self._rank.offload, bool(self.missing))

    def wake(self) -> None:
        if not self.asleep:
            return
        try:
            self._on_ranks(self._rank.storage.load)
            self._adapters.wake()
            self._on_step_loop(self._runner.allocate, self._kv_tokens)
        except Exception:  # Most likely the trainer still has the memory; it can try again.
            self._on_step_loop(self._runner.release)
            self._adapters.sleep()
            self._on_ranks(self._rank.offload, bool(self.missing))
            raise
        self._on_ranks(self._rank.storage.drop_backup)
        self.asleep = False

    @cached_property
    def _export_stream(self) -> tuple[list[TensorInfo], list[int]]:
        """Every weight once, and where each begins in the stream. The last offset is its end."""
        weight_map, tensors, sizes = self._runner.weight_map, [], []
        for name in weight_map.smallest_names():
            shape, dtype = weight_map.shapes[name], weight_map.dtypes[name]
            tensors.append(TensorInfo(name, shape, _name(dtype)))
            sizes.append(chunks.padded(math.prod(shape) * dtype.itemsize))
        return tensors, [0, *accumulate(sizes)]

    def _take_excerpts(self) -> dict[str, bytes]:
        """Only an adapter's sync reads them, so other servers' syncs are spared the copy."""
        return self._runner.weight_map.excerpts() if self._runner.adapters else {}

    def _disconnect(self) -> None:
        if self._joined:
            self._joined = None
            self._on_ranks(self._rank.receiver.disconnect)

    def _finish_check(self) -> None:
        if self._check:
            self._check.result()

    def _lose(self, reason: str) -> None:
        log.warning("Not serving: %s", reason)
        self.missing, self.excerpts = reason, {}

    @plain_memory_errors()
    def _on_ranks(self, method: Callable[..., T], *args: Any, **local: Any) -> T:
        """A single rank needs no collective, so its transfers overlap with generation."""
        if self._executor.size == 1:
            return method(*args, **local)
        return self._on_step_loop(method, *args, **local)

    @plain_memory_errors()
    def _on_step_loop(self, method: Callable[..., T], *args: Any, **local: Any) -> T:
        self._runner.group.synchronize()
        rpc = partial(self._executor.collective_rpc, method, *args, **local)
        result: T = self._post(rpc)()
        return result


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
