"""One Update call, from begin to commit, as blocking code on the lifecycle's thread."""

import queue
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import grpc
import torch
from torch import Tensor

from sampler.control.lifecycle import Lifecycle, Mode
from sampler.runtime.updates.assembly import Assembly
from sampler.runtime.updates.memory import Staging
from sampler_protos.channels import MAX_MESSAGE_BYTES
from sampler_protos.errors import SamplerError, invalid
from sampler_protos.transfer import chunks, ipc, leases, nccl
from sampler_protos.transfer.threads import cpu_threads
from sampler_protos.v1 import weights_pb2 as pb

_Fetch = Callable[[pb.Chunk, memoryview], Tensor]

_MODES: dict[int, Mode] = {
    pb.ROLLOUT_MODE_WAIT: "wait",
    pb.ROLLOUT_MODE_IN_FLIGHT: "in_flight",
    pb.ROLLOUT_MODE_ABORT: "abort",
}
_STAGINGS: dict[int, Staging] = {
    pb.STAGING_HOST: "host",
    pb.STAGING_KV_POOL: "kv_pool",
    pb.STAGING_GPU: "gpu",
    pb.STAGING_IN_PLACE: "in_place",
}


def parse_mode(mode: int) -> Mode:
    if mode not in _MODES:
        raise invalid(f"unknown rollout mode {mode}")
    return _MODES[mode]


class Exchange:
    """A call's messages, as they cross between the event loop and the lifecycle's thread."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self.inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.lease = leases.DEFAULT_LEASE_SECONDS
        self._send = send

    def next(self, check_cancelled: Callable[[], None]) -> tuple[pb.UpdateRequest, memoryview]:
        deadline = time.monotonic() + self.lease
        while (left := deadline - time.monotonic()) > 0:
            check_cancelled()
            try:
                message = self.inbox.get(timeout=min(left, 0.1))
            except queue.Empty:
                continue
            if message is None:
                raise invalid("the update ended without a commit")
            return chunks.parse(message)
        raise leases.lease_expired(self.lease)

    def reply(self, response: pb.UpdateResponse) -> None:
        self._send(response.SerializeToString())


class Receiver:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._communicator: nccl.Communicator | None = None  # Kept, since connecting is slow.
        # One core cannot store chunks as fast as gRPC brings them, and more than two gain nothing.
        has_spare_cores = lifecycle.device.type == "cuda" and torch.get_num_threads() >= 4
        self._threads = 2 if has_spare_cores else 1

    def close_communicator(self) -> None:
        if self._communicator:
            self._communicator.close()
        self._communicator = None

    def receive(self, exchange: Exchange) -> None:
        lifecycle = self._lifecycle
        first, _ = exchange.next(lifecycle.check_cancelled)
        exchange.lease = leases.read_lease(first)
        begin, mode = first.begin, parse_mode(first.begin.mode)

        def declare(assembly: Assembly) -> None:
            _declare(assembly, first)
            if first.tensors:
                assembly.check_tensors()

        with ExitStack() as stack:
            fetch = stack.enter_context(self._open(begin, exchange.lease))
            update = stack.enter_context(lifecycle.update(mode, _stagings(begin), declare))
            has_base = bool(begin.base_id) and begin.base_id == lifecycle.weights_id
            has_base &= lifecycle.engine.runner.weight_map.lossless
            staging = pb.Staging.Value(f"STAGING_{update.staging.upper()}")
            self._begin(exchange, begin, pb.Begun(staging=staging, has_base=has_base))
            while True:
                request, data = exchange.next(lifecycle.check_cancelled)
                _declare(update.assembly, request)
                match request.WhichOneof("step"):
                    case "chunk" if request.chunk.sparse and not has_base:
                        raise invalid("a sparse chunk needs a base that the sampler holds")
                    case "chunk":
                        self._store(update.assembly, request.chunk, data, fetch)
                    case "verify":
                        update.assembly.verify()
                    case "commit":
                        break
                    case _:
                        raise invalid("after Begin, a request must be a Chunk, Verify or Commit")
                exchange.reply(pb.UpdateResponse())
            version = request.commit.version if request.commit.HasField("version") else None
            if version is not None and version > chunks.MAX_VERSION:
                raise invalid(f"a version must be at most {chunks.MAX_VERSION}")
            lifecycle.commit(update, version)
        committed = pb.Committed(
            version=lifecycle.engine.weight_version,
            weights_id=lifecycle.weights_id,
            paused_seconds=lifecycle.last_pause_seconds,
        )
        exchange.reply(pb.UpdateResponse(committed=committed))

    def _begin(self, exchange: Exchange, begin: pb.Begin, begun: pb.Begun) -> None:
        joining = None
        if begin.HasField("nccl"):
            held = self._communicator.unique_id if self._communicator else b""
            if not held or held != begin.nccl.unique_id:
                self.close_communicator()
                joining = nccl.Communicator(nccl.SAMPLER, self._lifecycle.device)
                self._communicator, held = joining, joining.unique_id
            begun.nccl_unique_id = held
        exchange.reply(pb.UpdateResponse(begun=begun))
        if joining:
            joining.connect(exchange.lease, self._lifecycle.check_cancelled)

    @cpu_threads(1)
    def _store(self, assembly: Assembly, chunk: pb.Chunk, data: memoryview, fetch: _Fetch) -> None:
        assembly.check_size(chunk.size)
        if chunk.sparse:
            if chunk.size > MAX_MESSAGE_BYTES:
                raise invalid(f"a sparse chunk may stand for at most {MAX_MESSAGE_BYTES} bytes")
            content = assembly.read_live(chunk.size, self._lifecycle.device)
            chunks.apply_changes(content, chunks.as_tensor(data))
        else:
            content = fetch(chunk, data)
        if len(content) != chunk.size:
            raise invalid(f"a chunk's size is {chunk.size}, but it has {len(content)} bytes")
        with cpu_threads(self._threads):
            assembly.write(content)
        # Last, so that it also shows whether the trainer touched shared memory during the copy.
        if chunks.checksum(content, self._threads) != chunk.checksum:
            raise SamplerError(grpc.StatusCode.DATA_LOSS, "a chunk does not match its checksum")

    @contextmanager
    def _open(self, begin: pb.Begin, lease: float) -> Iterator[_Fetch]:
        """A function that returns a chunk's bytes, wherever the transport has them."""
        transport, device = begin.WhichOneof("transport"), self._lifecycle.device
        if transport is None:
            yield lambda chunk, data: chunks.as_tensor(data)
        elif device.type != "cuda":
            raise invalid(f"transport {transport!r} needs a sampler on a GPU; use 'grpc'")
        elif transport == "ipc":
            with ipc.import_bucket(begin.ipc.handle, device) as shared:

                def locate(chunk: pb.Chunk, data: memoryview) -> Tensor:
                    start, end = chunk.bucket_offset, chunk.bucket_offset + chunk.size
                    if start % chunks.ALIGNMENT or end > len(shared):
                        raise invalid("a chunk must be aligned and lie within the bucket")
                    return shared[start:end]

                yield locate
        else:
            if begin.nccl.size > 2 * self._lifecycle.weight_bytes:
                raise invalid("the NCCL bucket is larger than any update")
            bucket = torch.empty(begin.nccl.size, dtype=torch.uint8, device=device)

            def receive(chunk: pb.Chunk, data: memoryview) -> Tensor:
                assert self._communicator
                if chunk.size > len(bucket):
                    raise invalid("a chunk must fit in the bucket")
                content = bucket[: chunk.size]
                self._communicator.broadcast(content, lease, self._lifecycle.check_cancelled)
                return content

            try:
                yield receive
            except BaseException:  # The trainer may have started a broadcast that we never took.
                self.close_communicator()
                raise


def _declare(assembly: Assembly, request: pb.UpdateRequest) -> None:
    for tensor in request.tensors:
        assembly.declare(tensor.name, tuple(tensor.shape), tensor.dtype)


def _stagings(begin: pb.Begin) -> list[Staging]:
    """In order of preference."""
    if begin.staging in _STAGINGS:
        return [_STAGINGS[begin.staging]]
    if begin.staging != pb.STAGING_AUTO:
        raise invalid(f"unknown staging {begin.staging}")
    # gRPC is slow enough to be worth overlapping with generation, and the host keeps up with it.
    # Behind a GPU transport the host would be the bottleneck many times over.
    on_gpu: list[Staging] = ["kv_pool", "gpu", "in_place"]
    return on_gpu if begin.WhichOneof("transport") else ["host", *on_gpu]
