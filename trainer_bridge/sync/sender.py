"""Runs a weight update as one transaction, and puts the sampler to sleep and wakes it."""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from itertools import chain
from typing import Unpack

import grpc
import torch

from sampler_protos.errors import SamplerError, invalid, sampler_errors
from sampler_protos.transfer import nccl
from sampler_protos.transfer.chunks import checksum
from sampler_protos.v1 import weights_pb2 as pb
from sampler_protos.v1.weights_pb2_grpc import WeightsStub
from trainer_bridge import arguments
from trainer_bridge.generation import needing_adapters
from trainer_bridge.owner import Owner
from trainer_bridge.sync import delta, sources, transports
from trainer_bridge.sync.adapters import Adapter, read_adapter
from trainer_bridge.sync.call import UpdateCall
from trainer_bridge.sync.config_check import check_config
from trainer_bridge.sync.options import AdapterOptions, Mode, Settings, SyncOptions, SyncReport
from trainer_bridge.sync.packing import check_finite, describe_tensor, pack
from trainer_bridge.sync.ranks import sync_sharded


class _CannotConnect(SamplerError):
    """A transport failed before the source was consumed or any weight changed."""


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except SamplerError as error:
        if error.code == grpc.StatusCode.ABORTED:
            raise _CannotConnect(error.code, error.message) from None
        raise


class WeightSender:
    def __init__(
        self, channel: grpc.Channel, owner: Owner, adapter: pb.Adapter | None = None
    ) -> None:
        """It updates the base, or else that one adapter."""
        self.last_sync: SyncReport | None = None
        self._channel, self._owner, self._adapter = channel, owner, adapter
        self._stub = WeightsStub(channel)
        self._state = transports.State()
        self._unusable: set[tuple[object, ...]] = set()
        """Transports that failed for a lasting cause, each with the two ends that it failed for."""
        self._lock = threading.Lock()

    def sync(self, source: sources.Source, **options: Unpack[SyncOptions]) -> int:
        started = time.monotonic()
        if unknown := options.keys() - {field.name for field in fields(Settings)}:
            raise invalid(f"sync_weights has no option {min(unknown)!r}")
        settings = Settings(**options)
        with self._lock, torch.no_grad():
            return self._sync(source, sources.read(source), settings, started)

    def sync_adapter(self, name: str, model: object, **options: Unpack[AdapterOptions]) -> int:
        started, name = time.monotonic(), arguments.adapter_name(name)
        if unknown := options.keys() - AdapterOptions.__optional_keys__:
            raise invalid(f"sync_adapter has no option {min(unknown)!r}")
        settings = Settings(**options, transport="grpc")
        saved = isinstance(model, Adapter) and model
        adapter = saved or read_adapter(model, name, frozen_base=settings.check_config)
        # A sender of its own waits for no other sync of this client, and spoils no delta's base.
        header = pb.Adapter(name=name, config_json=adapter.config_json)
        sender = WeightSender(self._channel, self._owner, header)
        with needing_adapters(), torch.no_grad():
            version = sender._sync(model, adapter.contents, settings, started, adapter)
        self.last_sync = sender.last_sync
        return version

    def drop_adapter(self, name: str, mode: Mode, timeout: float | None) -> None:
        seconds = Settings(mode=mode, timeout=timeout).seconds
        request = pb.DropAdapterRequest(name=arguments.adapter_name(name), mode=_wire_mode(mode))
        with needing_adapters(), sampler_errors():
            self._stub.DropAdapter(request, timeout=seconds)

    def sleep(
        self, *, deep: bool = False, mode: Mode = "wait", timeout: float | None = None
    ) -> None:
        seconds = Settings(mode=mode, timeout=timeout).seconds
        request = pb.SleepRequest(deep=arguments.flag("deep", deep), mode=_wire_mode(mode))
        with sampler_errors():
            self._stub.Sleep(request, timeout=seconds)

    def wake(self, *, timeout: float | None = None) -> None:
        seconds = Settings(timeout=timeout).seconds
        torch.cuda.empty_cache()  # Give the trainer's cached memory back for the sampler.
        with sampler_errors():
            self._stub.Wake(pb.WakeRequest(), timeout=seconds)

    def close(self) -> None:
        # A sync on another thread ends with the channel, and then closes its own communicator.
        if self._lock.acquire(blocking=False):
            self._state.close_communicator()
            self._state = transports.State()
            self._lock.release()

    def _sync(
        self,
        source: object,
        contents: sources.Contents,
        settings: Settings,
        started: float,
        adapter: Adapter | None = None,
    ) -> int:
        def send(entries: Iterator[sources.Entry]) -> int:
            request = pb.DescribeRequest(excerpts=bool(adapter and adapter.base))
            with sampler_errors():
                sampler = self._stub.Describe(request, timeout=settings.seconds)
            if settings.check_config:
                check_config(source, sampler.computation)
                if adapter:
                    adapter.check_base(sampler.excerpts)
            to_send = replace(contents, entries=entries)
            self.last_sync = self._send(to_send, sampler, settings, started)
            return self.last_sync.version

        if contents.sharded:
            return sync_sharded(contents.entries, send, settings, self._owner)
        return send(contents.entries)

    def _send(
        self,
        contents: sources.Contents,
        sampler: pb.DescribeResponse,
        settings: Settings,
        started: float,
    ) -> SyncReport:
        transport = transports.choose(settings, contents.device, sampler)
        if settings.transport != "auto" or transport == "grpc":
            return self._transact(transport, contents, sampler, settings, started)
        link = transport, contents.device, sampler.gpu_uuid, sampler.nccl_version
        if link not in self._unusable:
            try:
                return self._transact(transport, contents, sampler, settings, started)
            except _CannotConnect as error:
                if lasts := transports.is_lasting(error):
                    self._unusable.add(link)
                span = "from now on" if lasts else "this time"
                warnings.warn(f"{error.message}; syncing over gRPC {span}", stacklevel=5)
            except SamplerError as error:
                # A lost replica breaks the broadcast for all, and must not end the training.
                broken = error.code == grpc.StatusCode.ABORTED and transports.is_fleet(sampler)
                if not (broken and contents.rereadable):
                    raise
                warnings.warn(f"{error.message}; syncing over gRPC this time", stacklevel=5)
        return self._transact("grpc", contents, sampler, settings, started)

    def _transact(
        self,
        name: str,
        contents: sources.Contents,
        sampler: pb.DescribeResponse,
        settings: Settings,
        started: float,
    ) -> SyncReport:
        with ExitStack() as stack:
            with _connecting():
                if name == "nccl":
                    nccl.require_version(sampler.nccl_version)
                size = transports.bucket_size(name, settings, contents.device, sampler)
                kind = transports.TRANSPORTS[name]
                transport = kind(size, contents.device, sampler, settings, self._state, stack)
                left = started + settings.seconds - time.monotonic()
                method = "UpdateAdapter" if self._adapter else "Update"
                call = stack.enter_context(closing(UpdateCall(self._channel, left, method)))
                manifest = [describe_tensor(entry, sampler) for entry in contents.known]
                call.send(pb.UpdateRequest(tensors=manifest, begin=self._begin(transport, sampler)))
                # A source that can be read again is packed while the sampler gets ready.
                rereadable = contents.rereadable
                entries = contents.known if rereadable else contents.entries
                if settings.delta:
                    entries = delta.as_held(entries, sampler)
                chunks = pack(entries, sampler, lambda: transport.next_slot(call))
                first = [next(chunks)] if rereadable else []
                begun = call.wait().begun
                transport.connect(call, begun)

            # Over gRPC, the sampler checks on its host. That costs a tenth of the time, and in
            # place it is too late for the old weights. Behind a GPU transport it is nearly free.
            in_place, on_gpu = begun.staging == pb.STAGING_IN_PLACE, contents.device.type == "cuda"
            if checked := rereadable and name == "grpc" and (in_place or on_gpu):
                check_finite(contents.known, sampler)
            weight_bytes = 0
            for chunk in chain(first, chunks):
                request = pb.UpdateRequest(tensors=() if manifest else chunk.declared)
                request.chunk.size, request.chunk.checksum = len(chunk.data), checksum(chunk.data)
                request.chunk.finite = checked and not settings.delta  # Deltas are rounded later.
                transport.send(call, request, chunk)
                weight_bytes += len(chunk.data)
            transport.flush(call)
            call.send(pb.UpdateRequest(commit=pb.Commit(version=settings.version)))
            committed = call.wait().committed

        if settings.delta:
            self._state.base_id = committed.weights_id
        return SyncReport(
            version=committed.version,
            transport=name,
            staging=pb.Staging.Name(begun.staging).removeprefix("STAGING_").lower(),
            delta=begun.has_base,
            weight_bytes=weight_bytes,
            sent_bytes=call.sent_bytes + transport.bypassed_bytes,
            seconds=time.monotonic() - started,
            paused_seconds=committed.paused_seconds,
        )

    def _begin(self, transport: transports.Transport, sampler: pb.DescribeResponse) -> pb.Begin:
        settings, begin = transport.settings, transport.begin
        begin.mode, begin.lease_seconds = _wire_mode(settings.mode), settings.lease
        begin.staging = pb.Staging.Value(f"STAGING_{settings.staging.upper()}")
        begin.base_id = self._state.base_id if settings.delta else b""
        begin.rounded = settings.delta and delta.can_round(sampler)
        begin.owner = self._owner.id
        if self._adapter:
            begin.adapter.CopyFrom(self._adapter)
        return begin


def _wire_mode(mode: Mode) -> "pb.RolloutMode.ValueType":
    return pb.RolloutMode.Value(f"ROLLOUT_MODE_{mode.upper()}")
