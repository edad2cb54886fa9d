"""The blocking client."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from sampler_protos import codec
from sampler_protos.errors import sampler_errors
from sampler_protos.types import Rollout, Score, Status, TokenDelta
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge import arguments, calls
from trainer_bridge.connection import CONTROL_SECONDS, Connection, connection
from trainer_bridge.generation import Generation, View, as_it_is, needing_own_abort
from trainer_bridge.progress import progress
from trainer_bridge.route_memory import RouteMemory
from trainer_bridge.signatures import takes
from trainer_bridge.streams import Stream

if TYPE_CHECKING:
    from torch.nn import Module

    from trainer_bridge.sync import AdapterOptions, Mode, Source, SyncOptions, SyncReport

T = TypeVar("T")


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
    def generate(self, call: Generation) -> list[list[Rollout]]:
        """Returns one list of `n` rollouts per prompt, in order."""
        return call.groups(self._start(call, as_it_is))

    @takes(calls.generation)
    def stream(self, call: Generation) -> Stream[Rollout]:
        """Starts at once, and yields each rollout as it ends. Closing it cancels the rest."""
        return self._stream(call, call.rollouts)

    @takes(calls.generation)
    def stream_groups(self, call: Generation) -> Stream[list[Rollout]]:
        """As `stream`, but yields each prompt's group once all of its rollouts have ended."""
        return self._stream(call, call.whole_groups)

    @takes(calls.generation)
    def stream_tokens(self, call: Generation) -> Stream[Rollout | TokenDelta]:
        """As `stream`, but also yields the new tokens of rollouts that have not ended."""
        call.request.stream_tokens = True
        return self._stream(call, call.tokens)

    @takes(calls.resumption)
    def resume(self, call: Generation) -> list[Rollout]:
        """Returns `rollouts`, with the aborted ones continued from where they stopped."""
        return call.flat(self._start(call, as_it_is))

    @takes(calls.extension)
    def extend(self, call: Generation) -> list[Rollout]:
        """Appends `given[i]` to rollout i and generates its next turn. Returns the episodes."""
        return call.flat(self._start(call, as_it_is))

    @takes(calls.scoring)
    def score(self, call: calls.Scoring) -> list[Score]:
        """Returns the log-probabilities and routes of each sequence, in order."""
        requests = call.messages(self._connection.owner.required)
        return read_scores(call, self._connection.stub().Score(requests, timeout=call.timeout))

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

    def sync_adapter(self, name: str, model: "Module", **options: "Unpack[AdapterOptions]") -> int:
        """Serves a PEFT model's LoRA adapter under `name`, unmerged. Returns its new version."""
        return self._connection.sender().sync_adapter(name, model, **options)

    def drop_adapter(
        self, name: str, *, mode: "Mode" = "wait", timeout: float | None = None
    ) -> None:
        """Frees an adapter's room, once its rollouts have finished or, by `mode`, been aborted."""
        self._connection.sender().drop_adapter(name, mode, timeout)

    def synced_last(
        self, *, timeout: float | None = CONTROL_SECONDS, adapter: str | None = None
    ) -> bool:
        """Whether the server's latest weight update came from this client.

        With `adapter`, whether that one's did, and no other client has replaced the base.
        """
        return self._connection.owner.synced_last(self._connection.raw_status(timeout), adapter)

    @property
    def last_sync(self) -> "SyncReport | None":
        """The report of this client's latest `sync_weights` or `sync_adapter`, or None."""
        return self._connection.last_sync

    def sleep(self, **options: Any) -> None:
        """Has the server give up its GPU memory."""
        self._connection.sender().sleep(**options)

    def wake(self, **options: Any) -> None:
        """Has the server take its GPU memory back."""
        self._connection.sender().wake(**options)

    def _stream(self, call: Generation, view: View[T]) -> Stream[T]:
        request = call.abortable()

        def abort(timeout: float | None) -> None:
            with needing_own_abort(), sampler_errors():
                self._connection.stub().AbortCall(request, timeout=arguments.timeout(timeout))

        return Stream(self._start(call, view), abort)

    def _start(self, call: Generation, view: View[T]) -> Generator[T, None, None]:
        request = call.message(self._connection.owner.required)
        with sampler_errors():
            responses = getattr(self._connection.stub(), call.method)(request, timeout=call.timeout)

        def items() -> Generator[T, None, None]:
            with call.reader(self._route_memory) as read, _reading(responses):
                for event in chain(call.unchanged, chain.from_iterable(map(read, responses))):
                    yield from view(event)

        return items()


def read_scores(call: calls.Scoring, responses: Any) -> list[Score]:
    def counted(show: Callable[[int], None]) -> Iterator[pb.ScoreResponse]:
        done = 0
        for response in responses:
            done += sum(not part.more for part in response.parts)
            show(done)
            yield response

    bar = progress("Scores", len(call.requests)) if call.progress else nullcontext()
    with _reading(responses), bar as show:
        return codec.read_scores(call.requests, counted(show) if show else responses)


@contextmanager
def _reading(responses: grpc.RpcContext) -> Iterator[None]:
    try:
        with sampler_errors():
            yield
    finally:
        responses.cancel()
