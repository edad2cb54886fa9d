"""A call's work, as the front end keeps it: groups, and what their rollouts have so far."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sampler.fleet.replica import Replica
from sampler.scheduling.requests import Completion, FinishReason, GroupRequest, Request
from sampler.serving.queue import Call
from sampler.serving.replies import size_in_memory
from sampler_protos.v1 import sampler_pb2 as pb


class Result(NamedTuple):
    completion: Completion
    text: str | None


@dataclass(eq=False, kw_only=True)
class Job:
    call: Call[Result]
    requests: Sequence[Request]
    message: pb.GenerateRequest | Sequence[pb.ScoreRequest]
    """As the client sent it."""
    texts: Sequence[str | None]
    """For each request, the text that a rollout has before its first token."""
    route_shape: tuple[int, int]
    cancelled: bool = False
    aborted: int | None = None
    """Once the job has been aborted, how many rollouts that has ended."""

    def groups(self, max_model_len: int) -> list["Group"]:
        """Longest first, so that the batch does not end with one long group running alone."""
        groups = []
        for index, request in enumerate(self.requests):
            if isinstance(request, GroupRequest):
                samples = range(request.first_sample, request.first_sample + request.n)
                new = min(request.max_new_tokens, max_model_len - len(request.prompt))
                share = new + -(-len(request.prompt) // request.n)
            else:
                samples, share = range(1), len(request.tokens)
            groups.append(Group(self, index, share, dict.fromkeys(samples)))
        return sorted(groups, key=lambda group: -group.share)


@dataclass(eq=False)
class Group:
    """The samples of one prompt, or one sequence to score. It is on one replica at a time."""

    job: Job
    index: int
    share: int
    """The most KV tokens that one of its samples can take."""
    left: dict[int, Result | None]
    """Its unfinished samples, with what they had when they last came back."""
    away: int = 0
    """Samples that its replica has yet to return."""
    sent_at: float = 0.0
    recalls: list[Callable[[], None]] = field(default_factory=list)
    destination: Replica | None = None
    """Set while it is being moved."""
    lost_on: set[Replica] = field(default_factory=set)

    @property
    def request(self) -> Request:
        return self.job.requests[self.index]

    def recall(self) -> None:
        """Has its replica return its samples now."""
        while self.recalls:
            self.recalls.pop()()

    def record(self, rest: Result) -> None:
        """Takes what a replica made of one sample. An aborted one is kept, to be continued."""
        sample, reason = rest.completion.sample_index, rest.completion.finish_reason
        if start := self.left[sample]:
            rest = Result(_joined(start.completion, rest.completion), rest.text)
        if reason != "abort":
            self._deliver(rest)
        elif len(rest.completion.token_ids):
            self.left[sample] = rest

    def end(self, reason: FinishReason, error: str = "") -> None:
        """Delivers the unfinished samples as they are."""
        blank = self._blank()
        for sample, kept in list(self.left.items()):
            completion, text = kept or blank
            ended = replace(completion, sample_index=sample, finish_reason=reason, error=error)
            self._deliver(Result(ended, text))

    def _deliver(self, result: Result) -> None:
        del self.left[result.completion.sample_index]
        self.job.call.put(result, self.index, size_in_memory(result.completion))

    def _blank(self) -> Result:
        request, shape = self.request, self.job.route_shape
        sizes = routes = prompt_routes = None
        if isinstance(request, GroupRequest) and request.sampling.truncates:
            sizes = np.empty(0, np.int32)
        if isinstance(request, GroupRequest) and request.routes:
            routes = np.empty((0, *shape), np.int16)
            prompt_routes = np.broadcast_to(np.int16(-1), (len(request.prompt) - 1, *shape))
        completion = Completion(
            request_index=self.index,
            sample_index=0,
            token_ids=np.empty(0, np.int32),
            logprobs=np.empty(0, np.float32),
            versions=np.empty(0, np.int64),
            support_sizes=sizes,
            prompt_routes=prompt_routes,
            routes=routes,
            finish_reason="abort",
            cached_tokens=0,
        )
        return Result(completion, self.job.texts[self.index])


def _joined(start: Completion, rest: Completion) -> Completion:
    """`rest` had `start` as part of its prompt. The rows that led to tokens stay as recorded."""
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(start, name), getattr(rest, name)])
        for name in ("token_ids", "logprobs", "versions", "support_sizes", "routes")
        if getattr(start, name) is not None
    }
    return replace(start, finish_reason=rest.finish_reason, error=rest.error, **arrays)
