"""The blocking client."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

import grpc

from sampler_protos import codec
from sampler_protos.errors import sampler_errors
from sampler_protos.types import Rollout, Score, Status
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import arguments, calls
from trainer_bridge.connection import CONTROL_SECONDS, Connection, connection
from trainer_bridge.route_memory import RouteMemory
from trainer_bridge.signatures import takes

if TYPE_CHECKING:
    from trainer_bridge.sync import Source, SyncOptions, SyncReport


class SamplerClient:
    """Talks to one sampler. Threads may share it. Every failure is a `SamplerError`."""

    @takes(connection)
    def __init__(self, connection: Connection) -> None:
        """Connects, and waits until the server has loaded its model."""
        self._connection = connection
        self._route_memory = RouteMemory()
        try:
            connection.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are still open."""
        self._connection.close()

    @takes(calls.generation)
    def generate(self, call: calls.Generation) -> list[list[Rollout]]:
        """Returns one list of `n` rollouts per prompt, in order."""
        return call.groups(self._start(call))

    @takes(calls.generation)
    def stream(self, call: calls.Generation) -> Generator[Rollout, None, None]:
        """Starts at once, and yields each rollout as it ends. Closing it cancels the rest."""
        return self._start(call)

    @takes(calls.resumption)
    def resume(self, call: calls.Resumption) -> list[Rollout]:
        """Returns `rollouts`, with the aborted ones continued from where they stopped."""
        return call.joined(call.generation.groups(self._start(call.generation)))

    @takes(calls.scoring)
    def score(self, call: calls.Scoring) -> list[Score]:
        """Returns the log-probabilities and routes of each sequence, in order."""
        requests = call.messages(self._connection.owner.required)
        return read_scores(self._connection.stub().Score(requests, timeout=call.timeout))

    def status(self, *, timeout: float | None = CONTROL_SECONDS) -> Status:
        return self._connection.status(timeout)

    def abort(self, *, timeout: float | None = CONTROL_SECONDS) -> int:
        """Ends the rollouts of all clients, whose calls return what they have. Returns how many."""
        with sampler_errors():
            return (
                self._connection.stub()
                .Abort(pb.AbortRequest(), timeout=arguments.timeout(timeout))
                .aborted
            )

    def sync_weights(self, source: "Source", **options: "Unpack[SyncOptions]") -> int:
        """Sends a module, a state dict or (name, tensor) pairs. Returns the new version."""
        return self._connection.sender().sync(source, **options)

    def synced_last(self, *, timeout: float | None = CONTROL_SECONDS) -> bool:
        """Whether the server's latest weight update came from this client."""
        return self._connection.raw_status(timeout).weights_owner == self._connection.owner.id

    @property
    def last_sync(self) -> "SyncReport | None":
        """The report of this client's latest `sync_weights`, or None."""
        return self._connection.last_sync

    def sleep(self, **options: Any) -> None:
        """Has the server give up its GPU memory."""
        self._connection.sender().sleep(**options)

    def wake(self, **options: Any) -> None:
        """Has the server take its GPU memory back."""
        self._connection.sender().wake(**options)

    def _start(self, call: calls.Generation) -> Generator[Rollout, None, None]:
        request = call.message(self._connection.owner.required)
        with sampler_errors():
            responses = self._connection.stub().Generate(request, timeout=call.timeout)

        def rollouts() -> Generator[Rollout, None, None]:
            with _reading(responses), self._route_memory.reader(call.request) as reader:
                for response in responses:
                    yield from reader.read(response)

        return rollouts()


def read_scores(responses: Any) -> list[Score]:
    with _reading(responses):
        return codec.read_scores(responses)


@contextmanager
def _reading(responses: grpc.RpcContext) -> Iterator[None]:
    try:
        with sampler_errors():
            yield
    finally:
        responses.cancel()
