"""The trainer's end of one Update call."""

import queue
import threading
from contextlib import suppress
from typing import Any

import grpc

from sampler_protos.errors import SamplerError
from sampler_protos.v1 import weights_pb2 as pb

_ROLLBACK_SECONDS = 5


class UpdateCall:
    """Sends without waiting, so the trainer packs one chunk while the sampler stores another."""

    def __init__(self, channel: grpc.Channel, timeout: float, name: str = "Update") -> None:
        self.sent_bytes = 0
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[pb.UpdateResponse | None] = queue.SimpleQueue()
        self._unanswered = 0
        self._response = pb.UpdateResponse()
        method: Any = channel.stream_stream(
            f"/moe_sampler.v1.Weights/{name}", None, pb.UpdateResponse.FromString
        )
        self._call = method(iter(self._outbox.get, None), timeout=timeout)
        # Read on another thread: reading blocks while gRPC writes, which would stall packing.
        self._reader = threading.Thread(target=self._read, name="weight-sync", daemon=True)
        self._reader.start()

    def send(self, request: pb.UpdateRequest | bytes) -> None:
        message = request if isinstance(request, bytes) else request.SerializeToString()
        self._outbox.put(message)
        self._unanswered += 1
        self.sent_bytes += len(message)

    def wait(self, unanswered: int = 0) -> pb.UpdateResponse:
        """Returns the latest response once at most `unanswered` requests are still in flight."""
        while self._unanswered > unanswered:
            if (response := self._inbox.get()) is None:
                self._inbox.put(None)
                raise self._failure()
            self._response, self._unanswered = response, self._unanswered - 1
        return self._response

    def check(self) -> None:
        """Raises the sampler's reason if it has ended the call."""
        if self._call.done():
            raise self._failure()

    def close(self) -> None:
        """Unless it has committed, the update is rolled back; normally before this returns."""
        self._outbox.put(None)
        try:
            self._reader.join(_ROLLBACK_SECONDS)
        finally:
            self._call.cancel()

    def _read(self) -> None:
        try:
            with suppress(grpc.RpcError):
                for response in self._call:
                    self._inbox.put(response)
        finally:
            self._inbox.put(None)

    def _failure(self) -> SamplerError:
        return SamplerError(self._call.code(), self._call.details() or "the call failed")
