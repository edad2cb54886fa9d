"""The replica's side of replica.proto."""

import asyncio
import math
import os
import socket
import threading
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import grpc
import numpy as np
import psutil
import torch
from torch import Tensor

from sampler.control.lifecycle import Lifecycle
from sampler.engine import Job
from sampler.options import EngineOptions
from sampler.runtime.updates.assembly import Assembly
from sampler.serving.backend import EngineBackend
from sampler.serving.limits import QueueLimits
from sampler.serving.requests import group_requests
from sampler.serving.service import Context, explain
from sampler.serving.weights import describe_weights
from sampler_protos import replica_pb2, replica_pb2_grpc
from sampler_protos.errors import SamplerError, shorten
from sampler_protos.transfer import chunks
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1 import weights_pb2

_READ_BYTES = 256 * 2**20
_CHUNK_BYTES = 4 * 2**20


class ReplicaBackend(EngineBackend):
    def __init__(self, options: EngineOptions) -> None:
        # The front end applies the operator's limits, and reads results as they come.
        super().__init__(options, QueueLimits(max_queued_tokens=2**62, max_unread_bytes=2**62))
        self._weights = describe_weights(self._lifecycle)
        self._checksum = _checksum(self._engine.runner.weights.tensors())

    def attach(self, server: grpc.aio.Server) -> None:
        super().attach(server)
        servicer: Any = self
        replica_pb2_grpc.add_ReplicaServicer_to_server(servicer, server)

    async def Introduce(self, _: replica_pb2.Empty, context: Context) -> replica_pb2.Introduction:
        spec, runner, status = self._engine.spec, self._engine.runner, self.status()
        platform = f"torch {torch.__version__}"
        if status.bit_exact:
            platform += f", Triton {version('triton')}, {torch.cuda.get_device_name(runner.device)}"
        return replica_pb2.Introduction(
            status=status,
            weights=self._weights,
            num_experts=spec.num_experts,
            moe_layers=len(spec.moe_layers),
            top_k=spec.top_k,
            seats=runner.limits.draws,
            platform=platform,
            host=socket.gethostname(),
            free_host_bytes=psutil.virtual_memory().available,
            pid=os.getpid(),
            checksum=self._checksum,
        )

    async def Tokenize(
        self, request: pb.GenerateRequest, context: Context
    ) -> replica_pb2.Tokenized:
        try:
            return await asyncio.to_thread(self._tokenize, request)
        except SamplerError as error:
            await context.abort(error.code, shorten(error.message))

    async def Run(self, orders: AsyncIterator[replica_pb2.Order], context: Context) -> None:
        orders = aiter(orders)
        if (first := await anext(orders, None)) is None:  # Cancelled on its way.
            return
        submitted: asyncio.Future[Job] = asyncio.Future()

        async def recall() -> None:
            job = await asyncio.shield(submitted)
            async for order in orders:
                positions = set(order.recall)
                for position, sample in job.unfinished.copy():
                    if position in positions:
                        self._engine.stop(job, position, sample, "abort")

        recalling = asyncio.create_task(recall())
        try:
            async with aclosing(self.generate(first.request, submitted.set_result)) as responses:
                async for response in responses:
                    await context.write(response)
            # The caller hangs up first: gRPC would turn a recall that came too late into an error.
            await recalling
        except grpc.aio.InternalError:  # The caller has gone.
            pass
        except Exception as error:
            code, message = explain(error)
            await context.abort(code, shorten(message))
        finally:
            recalling.cancel()

    async def Export(self, _: replica_pb2.Empty, context: Context) -> None:
        lifecycle = self._lifecycle
        for tensors, size in self._batches():
            reading = lifecycle.submit(partial(_read, lifecycle, tensors, size), threading.Event())
            declared = tensors
            for chunk in (await asyncio.wrap_future(reading)).split(_CHUNK_BYTES):
                request = weights_pb2.UpdateRequest(tensors=declared, data=chunk.numpy().tobytes())
                request.chunk.size, request.chunk.checksum = len(chunk), chunks.checksum(chunk)
                await context.write(request)
                declared = []

    async def TimeRanks(self, _: replica_pb2.Empty, context: Context) -> replica_pb2.RankSpeeds:
        return replica_pb2.RankSpeeds(speeds=await self._placement.rank_speeds())

    def _tokenize(self, request: pb.GenerateRequest) -> replica_pb2.Tokenized:
        tokenizer, vocab_size = self._tokenizer, self._engine.spec.vocab_size
        groups = group_requests(request, tokenizer, frozenset(), vocab_size, self._max_model_len)
        resumed = [
            # Ids outside the vocabulary are the front end's to refuse.
            [max(token, 0) for token in group.prompt[len(group.prompt) - prompt.resumed_tokens :]]
            for group, prompt in zip(groups, request.prompts, strict=True)
        ]
        return replica_pb2.Tokenized(
            token_ids=[np.array(group.prompt, "<i4").tobytes() for group in groups],
            resumed_text=tokenizer.decode(resumed) if tokenizer else [],
        )

    def _batches(self) -> Iterator[tuple[list[weights_pb2.TensorInfo], int]]:
        """Every weight once, under its smallest names, with the bytes that each batch takes."""
        weight_map = self._engine.runner.weight_map
        batch: list[weights_pb2.TensorInfo] = []
        size = 0
        for name in weight_map.smallest_names():
            shape = weight_map.shapes[name]
            if size >= _READ_BYTES:
                yield batch, size
                batch, size = [], 0
            dtype = self._weights.other_dtypes.get(name, self._weights.dtype)
            batch.append(weights_pb2.TensorInfo(name=name, shape=shape, dtype=dtype))
            size += chunks.padded(math.prod(shape) * chunks.DTYPES[dtype].itemsize)
        yield batch, size


def _checksum(weights: list[Tensor]) -> int:
    total = 0
    for weight in weights:
        for part in weight.view(-1).view(torch.uint8).split(2**24):
            # Of a copy: memory that NumPy has once seen can never be freed for sleep.
            own = chunks.checksum(torch.cat([part, part.new_zeros(-len(part) % 8)]))
            total = zlib.crc32(own.to_bytes(4), total)
    return total


def _read(lifecycle: Lifecycle, tensors: list[weights_pb2.TensorInfo], size: int) -> Tensor:
    """Opens an update, which sees the weights of all ranks, and calls it off after a look."""
    seen = []

    def look(assembly: Assembly) -> None:
        for tensor in tensors:
            assembly.declare(tensor.name, tuple(tensor.shape), tensor.dtype)
        seen.append(assembly.read_live(size, torch.device("cpu")))
        raise _CalledOff

    with suppress(_CalledOff), lifecycle.update("in_flight", [], look):
        pass
    return seen.pop()


class _CalledOff(Exception):
    pass
