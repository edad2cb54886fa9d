"""Turns calls into jobs, and their completions into results. It runs on the event loop."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from sampler.api import Completion, EngineClient, GroupRequest, Job, Request, ScoreRequest
from sampler.engine.lifecycle import Lifecycle
from sampler.errors import AbortedError, EngineError, InvalidRequestError, NotServingError
from sampler.frontend import limits
from sampler.frontend.calls import GenerateCall, Prompt
from sampler.frontend.queue import Call, CallQueue
from sampler.frontend.stops import StopFinder, StopWatcher
from sampler.frontend.tokenizer import load_tokenizer

T = TypeVar("T")

_TAKEN_OVER = "another client has synced its weights since this one; call sync_weights() again"
_NEVER_SYNCED = "the sampler serves its checkpoint, not this client's weights; call sync_weights()"

log = logging.getLogger(__name__)


class Rollout(NamedTuple):
    request: GroupRequest
    completion: Completion
    text: str | None


class Frontend:
    def __init__(
        self,
        engine: EngineClient,
        queue_limits: limits.QueueLimits,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """Blocks while the tokenizer loads. If that fails, it closes the engine."""
        self.engine, self.info, self._loop = engine, engine.info, loop
        try:
            self.tokenizer = load_tokenizer(Path(self.info.folder))
        except BaseException:
            engine.close()
            raise
        eos = self.tokenizer.eos_token_id if self.tokenizer else None
        self._eos_token_ids = self.info.eos_token_ids.union([] if eos is None else [eos])
        self.lifecycle = Lifecycle(engine)
        self.queue = CallQueue(queue_limits)
        self._stops = StopWatcher(engine)

    async def run(self) -> BaseException:
        """Does its upkeep until the engine crashes; then fails open calls and returns the cause."""
        while not self.engine.crashed.done():
            self.queue.drop_slow_readers()
            await asyncio.sleep(0.1)
        error = self.engine.crashed.result()
        self.queue.fail_all(EngineError(f"the engine crashed: {error!r}"))
        return error

    async def generate(
        self, queued: Call, call: GenerateCall, encode: Callable[[list[Rollout]], T]
    ) -> AsyncGenerator[T, None]:
        """Yields rollouts as they end, encoded in a thread. Closing it frees the rest."""
        lengths = await queued.prepare(limits.check_call, call, self.info)
        sizes = [
            min(length + prompt.max_new_tokens, self.info.max_model_len)
            for length, prompt in zip(lengths, call.prompts, strict=True)
        ]
        queued.admit(sizes, call.n, _bytes_held(sum(lengths), len(lengths) * call.n))
        requests = await queued.prepare(self._tokenize, call)
        resumed = [
            request.prompt[len(request.prompt) - prompt.resumed_tokens :]
            for request, prompt in zip(requests, call.prompts, strict=True)
        ]
        tokenizer = self.tokenizer
        stops = StopFinder(tokenizer, call.stop, resumed) if tokenizer and call.stop else None

        def finish(completion: Completion) -> Rollout:
            index, text = completion.request_index, None
            completion = stops.trim(completion) if stops else completion
            if tokenizer:
                [text] = tokenizer.decode([resumed[index] + completion.token_ids.tolist()])
            return Rollout(requests[index], completion, text)

        self._submit(requests, queued, call.owner, stops)
        while completions := await queued.take():
            yield await asyncio.to_thread(lambda: encode(list(map(finish, completions))))

    async def score(
        self,
        queued: Call,
        stream: AsyncIterator[tuple[ScoreRequest, str]],
        encode: Callable[[list[Completion]], T],
    ) -> AsyncGenerator[T, None]:
        """Takes requests with their owner. Each must find room in the queue as it is read."""
        requests: list[ScoreRequest] = []
        owners = []

        def check() -> None:
            for index, request in enumerate(requests):
                with limits.naming(f"sequence {index}"):
                    limits.check_score(request, self.info)

        async for request, owner in stream:
            length, routes = len(request.tokens), request.forced_routes
            nbytes = _bytes_held(length, 1) + (0 if routes is None else routes.nbytes)
            queued.admit([length], 1, nbytes)
            requests.append(request)
            owners.append(owner)
            limits.at_most("sequences in one call", len(requests), limits.MAX_PROMPTS)
        await queued.prepare(check)
        self._submit(requests, queued, owners[0] if owners else "", None)
        while completions := await queued.take():
            for each in completions:
                if each.finish_reason == "abort":
                    raise AbortedError(f"sequence {each.request_index} was aborted")
                if each.finish_reason == "error":
                    raise EngineError(f"sequence {each.request_index}: {each.error}")
            yield await asyncio.to_thread(encode, completions)

    async def abort(self) -> int:
        aborted = await asyncio.to_thread(self.lifecycle.abort)
        log.info("Aborted %d rollouts; their calls return what they have", aborted)
        return aborted

    def _tokenize(self, call: GenerateCall) -> list[GroupRequest]:
        limits.require(
            self.tokenizer or not call.stop,
            "stop strings need a tokenizer, and this model has none; use stop_token_ids",
        )
        stops = frozenset(call.stop_token_ids).union([] if call.ignore_eos else self._eos_token_ids)
        requests = []
        for index, prompt in enumerate(call.prompts):
            with limits.naming(f"prompt {index}"):
                top_k = min(prompt.sampling.top_k, self.info.vocab_size)
                request = GroupRequest(
                    prompt=self._token_ids(prompt),
                    seed=prompt.seed,
                    n=call.n,
                    first_sample=prompt.first_sample,
                    max_new_tokens=min(prompt.max_new_tokens, self.info.max_model_len),
                    sampling=replace(prompt.sampling, top_k=top_k),
                    stop_token_ids=stops,
                    routes=call.routes,
                )
                limits.check_group(request, self.info)
                if (resumed := prompt.resumed_tokens) >= (length := len(request.prompt)):
                    raise InvalidRequestError(f"{resumed} of its {length} tokens cannot be resumed")
            requests.append(request)
        return requests

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(content := prompt.content, np.ndarray):
            ids: list[int] = content.tolist()
            return ids
        if self.tokenizer is None:
            raise InvalidRequestError("this model has no tokenizer, so it takes only token ids")
        if isinstance(content, str):
            return self.tokenizer.encode(content)
        return self.tokenizer.encode_chat(content)

    def _submit(
        self, requests: Sequence[Request], queued: Call, owner: str, stops: StopFinder | None
    ) -> None:
        lifecycle = self.lifecycle

        def deliver(_: Job, completions: list[Completion]) -> None:
            step = partial(queued.put, completions)
            if owner and lifecycle.ownership is not ownership:
                step = partial(queued.fail, NotServingError(_TAKEN_OVER))
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._loop.call_soon_threadsafe(step)

        if owner and (ownership := lifecycle.ownership).owner != owner:
            raise NotServingError(_TAKEN_OVER if ownership.synced else _NEVER_SYNCED)
        job = Job(requests, deliver, partial(self._stops.put, stops) if stops else None)
        lifecycle.submit(job)
        queued.release_work = partial(lifecycle.release, job)


def _bytes_held(tokens: int, samples: int) -> int:
    return tokens * limits.BYTES_PER_TOKEN + samples * limits.BYTES_PER_SAMPLE
