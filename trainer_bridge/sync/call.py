"""The trainer's end of one Update call."""

import queue
import threading
from contextlib import suppress
from typing import Any

import grpc

from sampler_protos.errors import SamplerError, sampler_errors
from sampler_protos.v1 import weights_pb2 as pb

_ROLLBACK_SECONDS = 5


class UpdateCall:
    """Sends without waiting, so the trainer packs one chunk while the sampler stores another."""

    def __init__(self, channel: grpc.Channel, timeout: float) -> None:
        self.sent_bytes = 0
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._unanswered = 0
        self._response = pb.UpdateResponse()
        method: Any = channel.stream_stream(
            "/moe_sampler.v1.Weights/Update", None, pb.UpdateResponse.FromString
        )
        self._call = method(iter(self._outbox.get, None), timeout=timeout)

    def send(self, request: pb.UpdateRequest | bytes) -> None:
        message = request if isinstance(request, bytes) else request.SerializeToString()
        self._outbox.put(message)
        self._unanswered += 1
        self.sent_bytes += len(message)

    def wait(self, unanswered: int = 0) -> pb.UpdateResponse:
        """Returns the latest response once no more than `unanswered` requests lack theirs."""
        with sampler_errors():
            while self._unanswered > unanswered:
                self._response = next(self._call)
                self._unanswered -= 1
        return self._response

    def check(self) -> None:
        """Raises the sampler's reason if it has ended the call."""
        if self._call.done():
            raise SamplerError(self._call.code(), self._call.details())

    def close(self) -> None:
        """Unless it has committed, the update is rolled back; normally before this returns."""
        self._outbox.put(None)
        timer = threading.Timer(_ROLLBACK_SECONDS, self._call.cancel)
        timer.start()
        try:
            with suppress(grpc.RpcError):
                list(self._call)
        finally:
            timer.cancel()
            self._call.cancel()
