"""Groups to calls on a replica, and its responses back to their groups."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from sampler.fleet.replica import Replica
from sampler.fleet.work import Group, Job, Result
from sampler.scheduling.requests import Completion, GroupRequest
from sampler_protos import codec
from sampler_protos.errors import SamplerError, sampler_errors
from sampler_protos.replica_pb2 import Order
from sampler_protos.v1 import sampler_pb2 as pb

Receive = Callable[[Group, Result], None]

_MESSAGE_BYTES = 32 * 2**20


class Shipment:
    """One call on one replica, for some groups of one job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.task: asyncio.Task[None] | None = None
        self.unreturned: dict[tuple[int, int], Group] = {}
        """By position in this call, and sample index."""

    async def run(self, replica: Replica, receive: Receive) -> None:
        raise NotImplementedError


def shipments(job: Job, groups: Sequence[Group]) -> Iterator[Shipment]:
    if not isinstance(job.message, pb.GenerateRequest):
        yield _Scores(job, groups, [job.message[group.index] for group in groups])
        return
    by_n: dict[int, list[_Rollouts]] = defaultdict(list)  # A call has one `n`.
    for group in groups:
        for prompt, n in _prompts(group, job.message.prompts[group.index].resumed_tokens):
            if not by_n[n] or by_n[n][-1].nbytes > _MESSAGE_BYTES:
                by_n[n].append(_Rollouts(job, job.message, n))
            by_n[n][-1].add(group, prompt)
    for calls in by_n.values():
        yield from calls


def _prompts(group: Group, resumed: int) -> Iterator[tuple[pb.Prompt, int]]:
    """A whole group is one prompt. Otherwise each sample is one, followed by its tokens so far."""
    request = group.request
    assert isinstance(request, GroupRequest)
    whole = len(group.left) == request.n and not any(group.left.values())
    ids = np.array(request.prompt, "<i4").tobytes()
    for sample, start in [(request.first_sample, None)] if whole else group.left.items():
        tokens = start.completion.token_ids if start else np.empty(0, np.int32)
        prompt = pb.Prompt(
            token_ids=ids + codec.pack(tokens, "<i4"),
            seed=request.seed,
            max_new_tokens=request.max_new_tokens - len(tokens),
            sampling=pb.Sampling(**vars(request.sampling)),
            first_sample=sample,
            resumed_tokens=resumed + len(tokens),
        )
        yield prompt, request.n if whole else 1


class _Rollouts(Shipment):
    def __init__(self, job: Job, settings: pb.GenerateRequest, n: int) -> None:
        super().__init__(job)
        self.nbytes = 0
        self._request = pb.GenerateRequest(
            n=n,
            stop=settings.stop,
            stop_token_ids=settings.stop_token_ids,
            ignore_eos=settings.ignore_eos,
            routes=settings.routes,
            reuse_prompts=True,
        )
        self._recalled: asyncio.Queue[int | None] = asyncio.Queue()
        self._prompt_routes: dict[int, Any] = {}
        self._left: list[int] = []

    def add(self, group: Group, prompt: pb.Prompt) -> None:
        position = len(self._left)
        self._request.prompts.append(prompt)
        self._left.append(self._request.n)
        self.nbytes += prompt.ByteSize()
        for sample in range(prompt.first_sample, prompt.first_sample + self._request.n):
            self.unreturned[position, sample] = group
        group.recalls.append(partial(self._recalled.put_nowait, position))

    async def run(self, replica: Replica, receive: Receive) -> None:
        call = replica.internal.Run(self._orders(), metadata=replica.metadata)
        pending: list[pb.Rollout] = []
        try:
            async for response in call:
                for joined in codec.join(pending, response.parts):
                    head = joined.parts[0]
                    group = self.unreturned.pop((head.prompt_index, head.sample_index))
                    receive(group, self._result(group, joined))
                if not self.unreturned:
                    self._recalled.put_nowait(None)
        finally:
            call.cancel()
            self._recalled.put_nowait(None)

    async def _orders(self) -> AsyncIterator[Order]:
        yield Order(request=self._request)
        while True:
            positions = [await self._recalled.get()]
            positions += [self._recalled.get_nowait() for _ in range(self._recalled.qsize())]
            if None in positions:
                return
            yield Order(recall=[position for position in positions if position is not None])

    def _result(self, group: Group, joined: codec.Joined[pb.Rollout]) -> Result:
        head, routes = joined.parts[0], None
        position = head.prompt_index
        if self._request.routes:
            rows, split = joined.routes(), 0
            if not head.reuses_prompt:
                split = len(joined.data("prompt_ids")) // 4 - 1
                self._prompt_routes[position] = rows[:split].astype(np.int16)
            routes = rows[split:].astype(np.int16)
        self._left[position] -= 1
        lookup = self._prompt_routes.get if self._left[position] else self._prompt_routes.pop
        truncated = joined.has("support_sizes")
        completion = Completion(
            request_index=group.index,
            sample_index=head.sample_index,
            token_ids=joined.array("token_ids", "<i4"),
            logprobs=joined.array("logprobs", "<f4"),
            versions=joined.array("versions", "<i8"),
            support_sizes=joined.array("support_sizes", "<i4") if truncated else None,
            prompt_routes=lookup(position, None),
            routes=routes,
            finish_reason=codec.FINISH_NAMES[head.finish_reason],
            cached_tokens=head.cached_tokens,
            error=head.error,
        )
        text = "".join(part.text for part in joined.parts) if joined.has("text") else None
        return Result(completion, text)


class _Scores(Shipment):
    """A score has nothing to keep, so it is recalled only by an abort, which ends the call."""

    def __init__(self, job: Job, groups: Sequence[Group], messages: list[pb.ScoreRequest]) -> None:
        super().__init__(job)
        self._messages, self._indices = messages, [group.index for group in groups]
        for position, group in enumerate(groups):
            self.unreturned[position, 0] = group
            group.recalls.append(self._cancel)

    def _cancel(self) -> None:
        assert self.task
        self.task.cancel()

    async def run(self, replica: Replica, receive: Receive) -> None:
        call = replica.sampler.Score(iter(self._messages), metadata=replica.metadata)
        pending: list[pb.Score] = []
        try:
            with sampler_errors():
                async for response in call:
                    for joined in codec.join(pending, response.parts):
                        group = self.unreturned.pop((joined.parts[0].index, 0))
                        receive(group, Result(_score(group, joined), None))
        except SamplerError as error:
            message = re.sub(
                r"(?<=^sequence )\d+", lambda own: str(self._indices[int(own[0])]), error.message
            )
            raise SamplerError(error.code, message) from None
        finally:
            call.cancel()


def _score(group: Group, joined: codec.Joined[pb.Score]) -> Completion:
    logprobs = joined.array("logprobs", "<f4")
    return Completion(
        request_index=group.index,
        sample_index=0,
        token_ids=np.zeros(len(logprobs), np.int32),  # Only their number is used.
        logprobs=logprobs,
        versions=joined.array("versions", "<i8"),
        support_sizes=None,
        prompt_routes=None,
        routes=joined.routes().astype(np.int16),
        finish_reason="length",
        cached_tokens=0,
    )
