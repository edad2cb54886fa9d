"""The blocking client."""

import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from sampler_protos import channels, codec
from sampler_protos.errors import SamplerError, sampler_errors
from sampler_protos.types import Rollout, Score, Status
from sampler_protos.v1 import sampler_pb2 as pb
from sampler_protos.v1.sampler_pb2_grpc import SamplerStub
from trainer_bridge import calls

if TYPE_CHECKING:
    from trainer_bridge.sync import Source, SyncOptions, SyncReport, WeightSender


class BlockingChannel:
    """A channel and the weight sender on it. Both clients send weights through one of these."""

    def __init__(self, endpoint: channels.Endpoint) -> None:
        self._channel = channels.open_channel(endpoint)
        self.stub = SamplerStub(self._channel)
        self._sender: WeightSender | None = None
        self._lock = threading.Lock()
        self._closed = False

    def check(self) -> None:
        channels.refuse_if_forked()
        if self._closed:
            raise SamplerError(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")

    def sender(self) -> "WeightSender":
        self.check()
        # Imported on first use, so that a process that only generates does not load torch.
        from trainer_bridge.sync import WeightSender

        with self._lock:
            self._sender = self._sender or WeightSender(self._channel)
            return self._sender

    @property
    def last_sync(self) -> "SyncReport | None":
        return self._sender.last_sync if self._sender else None

    def close(self) -> None:
        # The connection of a forked child is its parent's.
        if self._closed or channels.is_forked():
            return
        self._closed = True
        if self._sender:
            self._sender.close()
        self._channel.close()


class SamplerClient:
    """Talks to one sampler. Threads may share it. Every failure is a `SamplerError`."""

    @calls.takes(calls.connection)
    def __init__(self, connection: calls.Connection) -> None:
        """Connects, and waits until the server has loaded its model."""
        self._channel = BlockingChannel(connection.endpoint)
        try:
            self._wait(calls.Readiness(connection))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are still open."""
        self._channel.close()

    @calls.takes(calls.generation)
    def generate(self, call: calls.Generation) -> list[list[Rollout]]:
        """Returns one list of `n` rollouts per prompt, in order."""
        return call.groups(self._start(call))

    @calls.takes(calls.generation)
    def stream(self, call: calls.Generation) -> Generator[Rollout, None, None]:
        """Starts at once, and yields each rollout as it ends. Closing it cancels the rest."""
        return self._start(call)

    @calls.takes(calls.resumption)
    def resume(self, call: calls.Resumption) -> list[Rollout]:
        """Returns `rollouts`, with the aborted ones continued from where they stopped."""
        return call.joined(call.generation.groups(self._start(call.generation)))

    @calls.takes(calls.scoring)
    def score(self, call: calls.Scoring) -> list[Score]:
        """Returns the log-probabilities and routes of each sequence, in order."""
        reader = codec.ScoreReader()
        responses = self._stub().Score(iter(call.requests), timeout=call.timeout)
        with _reading(responses):
            for response in responses:
                reader.read(response)
        return reader.scores()

    def status(self, *, timeout: float | None = calls.CONTROL_SECONDS) -> Status:
        with sampler_errors():
            return codec.read_status(self._stub().Status(pb.StatusRequest(), timeout=timeout))

    def abort(self, *, timeout: float | None = calls.CONTROL_SECONDS) -> int:
        """Ends the rollouts of all clients, whose calls return what they have. Returns how many."""
        with sampler_errors():
            return self._stub().Abort(pb.AbortRequest(), timeout=timeout).aborted

    def sync_weights(self, source: "Source", **options: "Unpack[SyncOptions]") -> int:
        """Sends a module, a state dict or (name, tensor) pairs. Returns the new version."""
        return self._channel.sender().sync(source, **options)

    @property
    def last_sync(self) -> "SyncReport | None":
        """The report of this client's latest `sync_weights`, or None."""
        return self._channel.last_sync

    def sleep(self, **options: Any) -> None:
        """Has the server give up its GPU memory."""
        self._channel.sender().sleep(**options)

    def wake(self, **options: Any) -> None:
        """Has the server take its GPU memory back."""
        self._channel.sender().wake(**options)

    def _stub(self) -> SamplerStub:
        self._channel.check()
        return self._channel.stub

    def _wait(self, readiness: calls.Readiness) -> None:
        while True:
            try:
                state = self.status(timeout=readiness.timeout).state
            except SamplerError as error:
                readiness.tolerate(error)
            else:
                if readiness.is_ready(state):
                    return
            time.sleep(calls.POLL_SECONDS)

    def _start(self, call: calls.Generation) -> Generator[Rollout, None, None]:
        with sampler_errors():
            responses = self._stub().Generate(call.request, timeout=call.timeout)

        def rollouts() -> Generator[Rollout, None, None]:
            reader = codec.RolloutReader(call.request)
            with _reading(responses):
                for response in responses:
                    yield from reader.read(response)

        return rollouts()


@contextmanager
def _reading(responses: grpc.RpcContext) -> Iterator[None]:
    try:
        with sampler_errors():
            yield
    finally:
        responses.cancel()
