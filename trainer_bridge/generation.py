"""One call to Generate: the request that it builds, and what it makes of the responses. No I/O."""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeVar

import grpc

from sampler_protos import codec
from sampler_protos.errors import SamplerError
from sampler_protos.types import Rollout, TokenDelta
from sampler_protos.v1 import sampler_pb2 as pb
from trainer_bridge.continuation import Continuation
from trainer_bridge.progress import progress
from trainer_bridge.route_memory import RouteMemory

_LAST_OLD_FIELD = {pb.GenerateRequest: 11, pb.Prompt: 8, pb.Chat: 1, pb.Sampling: 3}
"""A server of release 0.1.0 would silently ignore the fields after these."""
_FEATURE_OF = {
    "adapter": "adapters",
    "next_turn": "episodes",
    "options_json": "chat_options",
    "n": "rollouts beside fresh prompts",
}


class Finished(NamedTuple):
    group: int
    """Which of the call's entries it belongs to."""
    place: int
    """Its index in that group."""
    rollout: Rollout


Event = Finished | TokenDelta
T = TypeVar("T")
View = Callable[[Event], Sequence[T]]
"""What a stream yields for an event."""


def as_it_is(event: Event) -> list[Event]:
    return [event]


class Generation:
    """Each of the caller's entries gives a group: `n` new rollouts, or the rollouts it holds."""

    def __init__(self, request: pb.GenerateRequest, timeout: float | None, progress: bool) -> None:
        self.request, self.timeout, self._progress = request, timeout, progress
        self.sizes: list[int] = []
        """Of each group."""
        self.unchanged: list[Finished] = []
        """The rollouts that came in with nothing left to generate."""
        self._origins: list[tuple[int, int, Continuation | None]] = []
        """For each prompt of the request: its group, its place there, and what it continues."""
        self._names: list[str] = []
        """What the caller knows each prompt of the request as."""
        self._unfinished: dict[int, dict[int, Rollout]] = defaultdict(dict)

    def add_prompt(self, name: str, prompt: pb.Prompt) -> None:
        self._names.append(name)
        self._origins.append((len(self.sizes), 0, None))
        self.request.prompts.append(prompt)
        self.sizes.append(codec.samples(self.request, prompt))

    def add_rollouts(self, name: str, members: Sequence[Rollout | Continuation]) -> None:
        for place, member in enumerate(members):
            if isinstance(member, Rollout):
                self.unchanged.append(Finished(len(self.sizes), place, member))
                continue
            prompt = member.prompt(name)
            if codec.samples(self.request, prompt) != 1:
                prompt.n = 1
            self._names.append(name)
            self._origins.append((len(self.sizes), place, member))
            self.request.prompts.append(prompt)
            self.request.routes |= member.start.routes is not None
        self.sizes.append(len(members))

    def abortable(self) -> pb.AbortCallRequest:
        """Names the call, and returns the request that aborts it."""
        self.request.call_id = uuid.uuid4().hex
        return pb.AbortCallRequest(call_id=self.request.call_id)

    @property
    def method(self) -> str:
        return "GenerateStrict" if self._new_features() else "Generate"

    def message(self, owner: str) -> pb.GenerateRequest:
        self.request.owner = owner
        return self.request

    @contextmanager
    def reader(
        self, memory: RouteMemory
    ) -> Iterator[Callable[[pb.GenerateResponse], Iterator[Event]]]:
        """Yields a function that reads the call's responses. Let the call's errors pass through."""
        bar = progress("Rollouts", sum(self.sizes)) if self._progress else nullcontext()
        done = len(self.unchanged)

        def read(response: pb.GenerateResponse) -> Iterator[Event]:
            nonlocal done
            for delta in map(codec.read_delta, response.deltas):
                yield replace(delta, prompt_index=self._origins[delta.prompt_index][0])
            for rollout in reader.read(response):
                done += 1
                if show:
                    show(done)
                group, place, continuation = self._origins[rollout.prompt_index]
                if continuation:
                    yield Finished(group, place, continuation.join(rollout))
                else:
                    yield Finished(group, rollout.sample_index, rollout)

        with memory.reader(self.request) as reader, bar as show, _needing(self._new_features):
            try:
                yield read
            except SamplerError as error:  # The server numbers only the prompts that it was sent.
                message = re.sub(r"^prompt (\d+)", lambda m: self._names[int(m[1])], error.message)
                raise SamplerError(error.code, message) from None

    def groups(self, events: Iterable[Event]) -> list[list[Rollout]]:
        groups = [group for event in events for group in self.whole_groups(event)]
        return sorted(groups, key=lambda group: group[0].prompt_index)

    def flat(self, events: Iterable[Event]) -> list[Rollout]:
        """For `resume` and `extend`, whose rollouts keep their `prompt_index`."""
        finished = [event for event in events if isinstance(event, Finished)]
        return [event.rollout for event in sorted(finished, key=lambda event: event.group)]

    def rollouts(self, event: Event) -> list[Rollout]:
        """The rollout that the event brings, if any, numbered by its place in this call."""
        if isinstance(event, TokenDelta):
            return []
        group, _, rollout = event
        return [rollout if rollout.prompt_index == group else replace(rollout, prompt_index=group)]

    def tokens(self, event: Event) -> Sequence[Rollout | TokenDelta]:
        return [event] if isinstance(event, TokenDelta) else self.rollouts(event)

    def whole_groups(self, event: Event) -> list[list[Rollout]]:
        """The group that the event completes, if any."""
        if isinstance(event, TokenDelta):
            return []
        members = self._unfinished[event.group]
        [members[event.place]] = self.rollouts(event)
        if len(members) < self.sizes[event.group]:
            return []
        del self._unfinished[event.group]
        return [[members[place] for place in range(len(members))]]

    def _new_features(self) -> set[str]:
        prompts = self.request.prompts
        chats = [prompt.chat for prompt in prompts if prompt.HasField("chat")]
        samplings = [prompt.sampling for prompt in prompts if prompt.HasField("sampling")]
        messages = [self.request, self.request.sampling, *prompts, *chats, *samplings]
        return {
            _FEATURE_OF.get(field.name, field.name)
            for message in messages
            for field, _ in message.ListFields()
            if field.number > _LAST_OLD_FIELD[type(message)] and field.name != "call_id"
        }


def needing_own_abort() -> AbstractContextManager[None]:
    return _needing(lambda: {"a stream's abort()"})


def needing_adapters() -> AbstractContextManager[None]:
    return _needing(lambda: {"adapters"})


@contextmanager
def _needing(features: Callable[[], set[str]]) -> Iterator[None]:
    """Names what the block needs, if the server lacks one of its methods or fields."""
    try:
        yield
    except SamplerError as error:
        if error.code != grpc.StatusCode.UNIMPLEMENTED or not (names := features()):
            raise
        message = f"the server is too old for {' and '.join(sorted(names))}; upgrade it"
        raise SamplerError(error.code, message) from None
