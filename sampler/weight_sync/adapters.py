"""The `AdapterStore` of one engine, over all of its ranks.

An update is staged on rank 0's host, and stays there after its commit. So sleep only has to free
the slots, and waking writes them again.
"""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from sampler.api import Chunk, TensorInfo
from sampler.errors import ChecksumError, InvalidRequestError, WeightError
from sampler.executor.executor import Executor
from sampler.host_memory import free_host_bytes
from sampler.scheduling.sequence import LoadedAdapter
from sampler.weight_sync.rank_adapters import RankAdapters
from sampler.weight_sync.stream import TensorStream
from sampler_protos.transfer import chunks
from sampler_protos.transfer.threads import cpu_threads

_OUT_OF_MEMORY = MemoryError, torch.OutOfMemoryError


class _Stage(TensorStream):
    def __init__(self, config_json: str, tensors: Sequence[TensorInfo], dtype: str) -> None:
        super().__init__()
        self.config_json, self.tensors = config_json, tensors
        for each in tensors:
            self.check_new(each.name, each.dtype)
            if each.dtype != dtype:
                raise WeightError(f"{each.name} must be sent as {dtype}, not {each.dtype}")
            self.append(each.name, tuple(each.shape), each.dtype)

    def allocate(self) -> None:
        if self.size > free_host_bytes():
            raise MemoryError(f"the host has no room for an adapter of {self.size:,} bytes")
        # NumPy asks for huge pages, which makes the first write several times faster.
        self.data = torch.from_numpy(np.empty(self.size, np.uint8))

    @cpu_threads(1)
    def write(self, chunk: Chunk) -> None:
        self.check_size(chunk.size)
        if len(chunk.data) != chunk.size:
            raise InvalidRequestError(
                f"a chunk's size is {chunk.size}, but it has {len(chunk.data)} bytes"
            )
        content = self.data[self.position : self.position + chunk.size]
        if chunks.checksum(content.copy_(chunks.as_tensor(chunk.data))) != chunk.checksum:
            raise ChecksumError("a chunk does not match its checksum")
        if not chunk.finite:
            self.check_finite(content, self.position)
        self.position += chunk.size


class EngineAdapters:
    def __init__(
        self,
        executor: Executor,
        call: Callable[[Callable[[], Any]], Any],
        announce: Callable[[str, LoadedAdapter | None], None],
    ) -> None:
        """`call` runs a function between two steps, and there `announce` tells the schedulers."""
        self._executor, self._call, self._announce = executor, call, announce
        self._slots, self._rank = executor.runner.adapters, RankAdapters(executor.runner)
        self._dtype = str(executor.runner.weights.norm.dtype).removeprefix("torch.")
        self._staged: dict[str, _Stage] = {}
        self._loaded: dict[str, tuple[int, _Stage]] = {}
        """With each one's slot."""
        self._asleep = False

    def begin(self, name: str, config_json: str, tensors: Sequence[TensorInfo]) -> None:
        assert self._slots
        try:
            stage = _Stage(config_json, tensors, self._dtype)
            self._slots.check(_read_config(config_json), stage.shapes)
        except WeightError as error:
            raise WeightError(f"{name!r}: {error}") from None
        stage.allocate()
        self._staged[name] = stage

    def write(self, name: str, chunk: Chunk) -> None:
        self._staged[name].write(chunk)

    def verify(self, name: str) -> None:
        self._staged[name].verify()

    def commit(self, name: str, version: int) -> float:
        stage, taken = self._staged[name], {slot for slot, _ in self._loaded.values()}
        free = next(slot for slot in itertools.count() if slot not in taken)
        slot, old = self._loaded.get(name, (free, None))

        def switch() -> float:
            started = time.monotonic()
            try:
                self._write(slot, stage)
            except _OUT_OF_MEMORY as error:
                lost = old is not None and not self._restore(name, slot, old)
                outcome = "; its old version is lost, so sync it again" if lost else ""
                message = f"the GPU has no room to load the adapter {name!r}{outcome}: {error}"
                raise MemoryError(message) from None
            self._loaded[name] = slot, stage
            self._announce(name, LoadedAdapter(slot, version))
            return time.monotonic() - started

        return float(self._call(switch))

    def end(self, name: str) -> None:
        self._staged.pop(name, None)

    def drop(self, name: str) -> None:
        self._loaded.pop(name, None)
        self._call(lambda: self._announce(name, None))

    def sleep(self) -> None:
        if self._slots:
            self._asleep = True
            self._call(lambda: self._executor.collective_rpc(self._rank.free))

    def wake(self) -> None:
        """Call `sleep` if it fails."""

        def load() -> None:
            self._executor.collective_rpc(self._rank.allocate)
            for slot, stage in self._loaded.values():
                self._write(slot, stage)

        if self._slots:
            self._asleep = False
            try:
                self._call(load)
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from None

    def _write(self, slot: int, stage: _Stage) -> None:
        if not self._asleep:
            arguments = slot, stage.config_json, stage.tensors
            self._executor.collective_rpc(self._rank.write, *arguments, stream=stage.data)

    def _restore(self, name: str, slot: int, old: _Stage) -> bool:
        """After a write that failed halfway. No rollout may use what that has left."""
        with suppress(*_OUT_OF_MEMORY):
            self._write(slot, old)
            return True
        del self._loaded[name]
        self._announce(name, None)
        return False


def _read_config(config_json: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(config := json.loads(config_json), dict):
            return config
    raise WeightError("the adapter's config is not a JSON object")
