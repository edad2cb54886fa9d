"""Turns calls into jobs, and their completions into results. It runs on the event loop."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from sampler.api import Completion, EngineClient, Job, Request, ScoreRequest, TokenDelta
from sampler.engine.adapters import Adapters
from sampler.engine.lifecycle import Lifecycle
from sampler.errors import AbortedError, EngineError, NotServingError
from sampler.frontend import limits
from sampler.frontend.calls import GenerateCall
from sampler.frontend.claims import Claim
from sampler.frontend.prompts import EncodedPrompt, PromptEncoder
from sampler.frontend.queue import Call, CallQueue
from sampler.frontend.stops import OnDeltas, StopFinder, StopWatcher
from sampler.frontend.token_stream import TokenStream
from sampler.frontend.tokenizer import load_tokenizer

T = TypeVar("T")

log = logging.getLogger(__name__)


class Rollout(NamedTuple):
    prompt: EncodedPrompt
    completion: Completion
    text: str | None


class Score(NamedTuple):
    request: ScoreRequest
    completion: Completion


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
        self._encoder = PromptEncoder(self.tokenizer, self.info)
        self.lifecycle = Lifecycle(engine)
        self.adapters = Adapters(self.lifecycle)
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
        self,
        queued: Call,
        call: GenerateCall,
        encode: Callable[[list[Rollout]], T],
        encode_deltas: Callable[[list[TokenDelta]], T],
    ) -> AsyncGenerator[T, None]:
        """Yields rollouts as they end, encoded in a thread. Closing it frees the rest."""
        prompts = await self._admit(queued, call)
        tokenizer, resumed = self.tokenizer, [prompt.resumed for prompt in prompts]
        stops = StopFinder(tokenizer, call.stop, resumed) if tokenizer and call.stop else None
        stream = TokenStream(queued.notify)

        def finish(completion: Completion) -> Rollout:
            index, sample, text = completion.request_index, completion.sample_index, None
            if (prompt := prompts[index]).overflows:
                completion = self.info.empty_completion(prompt.request, index, sample)
                completion = replace(completion, finish_reason="length")
            completion = stream.check(stops.trim(completion) if stops else completion)
            if tokenizer:
                [text] = tokenizer.decode([prompt.resumed + completion.token_ids.tolist()])
            return Rollout(prompt, completion, text)

        def on_clean(_: Job, deltas: list[TokenDelta]) -> None:
            self._call_soon(partial(stream.put, deltas))

        on_deltas: OnDeltas | None = on_clean if call.stream_tokens else None
        if stops:
            on_deltas = partial(self._stops.put, stops, on_deltas)
        self._submit([prompt.for_engine() for prompt in prompts], queued, call.owner, on_deltas)
        while await queued.wait(stream.has_unsent):
            if completions := queued.take():
                stream.end(completions)
                yield await asyncio.to_thread(lambda: encode(list(map(finish, completions))))
            if deltas := stream.take():
                yield encode_deltas(deltas)

    async def score(
        self,
        queued: Call,
        stream: AsyncIterator[tuple[ScoreRequest, str]],
        encode: Callable[[list[Score]], T],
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
            nbytes = _bytes_held(length, 1, max(length - request.start, 0) * request.top_logprobs)
            queued.admit([length], [1], nbytes + (0 if routes is None else routes.nbytes))
            requests.append(request)
            owners.append(owner)
            limits.at_most("sequences in one call", len(requests), limits.MAX_PROMPTS)
        await queued.prepare(check)
        self._submit(requests, queued, owners[0] if owners else "", None)
        while await queued.wait():
            completions = queued.take()
            for each in completions:
                if each.finish_reason == "abort":
                    raise AbortedError(f"sequence {each.request_index} was aborted")
                if each.finish_reason == "error":
                    raise EngineError(f"sequence {each.request_index}: {each.error}")
            scores = [Score(requests[each.request_index], each) for each in completions]
            yield await asyncio.to_thread(encode, scores)

    async def abort(self) -> int:
        aborted = await asyncio.to_thread(self.lifecycle.abort)
        log.info("Aborted %d rollouts; their calls return what they have", aborted)
        return aborted

    def abort_call(self, call_id: str) -> None:
        limits.require(call_id, "call_id is empty")
        limits.check_call_id(call_id)
        self.queue.abort(call_id)

    async def _admit(self, queued: Call, call: GenerateCall) -> list[EncodedPrompt]:
        """Finds the call room in the queue, and only then tokenizes it."""
        lengths = await queued.prepare(limits.check_call, call, self.info)
        if call.call_id:
            self.queue.name(queued, call.call_id)
        sizes = [
            min(length + prompt.max_new_tokens, self.info.max_model_len)
            for length, prompt in zip(lengths, call.prompts, strict=True)
        ]
        counts = [prompt.n for prompt in call.prompts]
        top_logprobs = sum(
            prompt.n * min(prompt.max_new_tokens, size) * prompt.sampling.top_logprobs
            for size, prompt in zip(sizes, call.prompts, strict=True)
        )
        queued.admit(sizes, counts, _bytes_held(sum(lengths), sum(counts), top_logprobs))
        return await queued.prepare(self._encoder.encode, call)

    def _submit(
        self, requests: Sequence[Request], queued: Call, owner: str, on_deltas: OnDeltas | None
    ) -> None:
        lifecycle = self.lifecycle

        def deliver(_: Job, completions: list[Completion]) -> None:
            used = (requests[each.request_index].adapter for each in completions)
            if claim and (breach := claim.breach(used)):
                self._call_soon(partial(queued.fail, NotServingError(breach)))
            else:
                self._call_soon(partial(queued.put, completions))
            if names:
                lifecycle.note_delivered(job, completions)

        names = {request.adapter for request in requests if request.adapter}
        for name in names:
            self.adapters.require(name)
        claim = Claim(owner, names, lifecycle, self.adapters) if owner else None
        job = Job(requests, deliver, on_deltas)
        if queued.aborted:
            lifecycle.abort_unstarted(job)
            return
        lifecycle.submit(job)
        queued.release_work = partial(lifecycle.release, job)
        queued.abort_work = partial(lifecycle.abort_job, job)

    def _call_soon(self, action: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(action)


def _bytes_held(tokens: int, samples: int, top_logprobs: int) -> int:
    requests = tokens * limits.BYTES_PER_TOKEN + samples * limits.BYTES_PER_SAMPLE
    return requests + top_logprobs * limits.BYTES_PER_TOP_LOGPROB
