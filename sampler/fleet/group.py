"""One request of a job, as the fleet keeps it while its samples run on one replica or another."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sampler.api import (
    Completion,
    EngineInfo,
    FinishReason,
    GroupRequest,
    Job,
    Request,
    TokenDelta,
)
from sampler.fleet.prefixes import EMPTY, Match, Prefix
from sampler.fleet.replica import Replica


class Group:
    """The samples of one prompt, or one sequence to score. It is on one replica at a time."""

    def __init__(self, job: Job, index: int, info: EngineInfo) -> None:
        self.job, self.index, self._info = job, index, info
        self.request = request = job.requests[index]
        if isinstance(request, GroupRequest):
            self.limit = min(request.max_new_tokens, info.max_model_len - len(request.prompt))
            self.sample_tokens = self.limit + -(-len(request.prompt) // request.n)
            """The most KV that one of its samples can take."""
            self._reusable = request.prompt
        else:
            self.limit, self.sample_tokens = 1, len(request.tokens)
            self._reusable = request.tokens[
                : request.start - 1 if request.forced_routes is None else 0
            ]
        self.unfinished: dict[int, Completion | None] = dict.fromkeys(request.samples)
        """By sample index, with what each had when it last came back."""
        self.away: dict[int, int] = {}
        """The samples that its replica has yet to return, with their request's index there."""
        self.continues = False
        """Whether it is an episode's later turn. Known once it has been sent."""
        self.sent_at = 0.0
        self.sent_at_step = 0
        """Its replica's count of steps then."""
        self.destination: Replica | None = None
        """Set while it is being moved."""
        self.attempt = 0
        """How often its replica was lost."""
        self.suspicion = 0
        """Rises when a replica is lost while running it, since it may be the cause."""
        self.aborted: int | None = None
        """Once it has been aborted, how many samples that has ended."""

    @cached_property
    def prefix(self) -> Prefix:
        """As much of it as a prefix cache can supply."""
        adapter = self.request.adapter
        return (Prefix([hash(adapter)], []) if adapter else EMPTY) + self._reusable

    @property
    def kept_tokens(self) -> int:
        """What its unfinished samples had generated when they last came back."""
        return sum(len(kept.token_ids) for kept in self.unfinished.values() if kept)

    def match(self, replica: Replica) -> Match:
        return replica.prefixes.match(self.prefix, self._reusable)

    def depart(self, drafts: bool) -> list[Request]:
        """A whole group is one request. Otherwise each sample is one, with its tokens so far."""
        request, started = self.request, any(self.unfinished.values())
        if len(self.unfinished) == len(request.samples) and not started:
            self.away = dict.fromkeys(self.unfinished, 0)
            return [request]
        assert isinstance(request, GroupRequest)
        requests: list[Request] = []
        if drafts and started:
            # Samples draft from each other only on a replica that has seen their bare prompt.
            unused = request.samples.stop
            bare = GroupRequest(
                prompt=request.prompt, seed=0, first_sample=unused, max_new_tokens=0
            )
            requests.append(replace(bare, adapter=request.adapter))
        self.away = {sample: i for i, sample in enumerate(self.unfinished, len(requests))}
        for sample, kept in self.unfinished.items():
            tokens = kept.token_ids.tolist() if kept else []
            prompt, left = request.prompt + tokens, request.max_new_tokens - len(tokens)
            rest = replace(request, prompt=prompt, n=1, first_sample=sample, max_new_tokens=left)
            requests.append(replace(rest, routes_from=len(prompt) - 1) if kept else rest)
        return requests

    def relay(self, delta: TokenDelta) -> TokenDelta:
        """A replica's delta, as one of the whole job."""
        kept = self.unfinished[delta.sample_index]
        start = delta.start + (len(kept.token_ids) if kept else 0)
        return replace(delta, request_index=self.index, start=start, attempt=self.attempt)

    def record(self, rest: Completion) -> Completion:
        """Takes what a replica made of one sample, and returns all that the sample has.

        An aborted one is kept, to be continued.
        """
        sample, whole = rest.sample_index, replace(rest, request_index=self.index)
        if kept := self.unfinished[sample]:
            whole = _join(kept, rest)
        if rest.finish_reason != "abort":
            self._deliver(whole)
        elif len(whole.token_ids) and isinstance(self.request, GroupRequest):
            self.unfinished[sample] = whole
        return whole

    def end(self, reason: FinishReason, error: str = "") -> None:
        """Delivers the unfinished samples as they are."""
        for sample, kept in list(self.unfinished.items()):
            completion = kept or self._info.empty_completion(self.request, self.index, sample)
            self._deliver(replace(completion, finish_reason=reason, error=error))

    def _deliver(self, completion: Completion) -> None:
        del self.unfinished[completion.sample_index]
        self.job.on_completions(self.job, [completion])


def _join(start: Completion, rest: Completion) -> Completion:
    """`rest` was generated with `start`'s tokens appended to the prompt."""
    arrays: dict[str, Any] = {
        name: np.concatenate([array, getattr(rest, name)])
        for name, array in start.per_token.items()
    }
    return replace(start, **arrays, finish_reason=rest.finish_reason, error=rest.error)
