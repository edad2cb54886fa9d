"""Calls to jobs of one engine, and its completions back to responses."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress

import grpc

from sampler.control.rank_lifecycle import lifecycle_for
from sampler.engine import Engine, Job
from sampler.options import EngineOptions
from sampler.scheduling.requests import Completion, Request
from sampler.serving import limits
from sampler.serving.placement import PlacementService
from sampler.serving.queue import Call, CallQueue
from sampler.serving.replies import RolloutWriter, size_in_memory, write_scores
from sampler.serving.requests import group_requests, score_requests
from sampler.serving.stops import StopWatcher
from sampler.serving.text import load_tokenizer
from sampler.serving.weights import add_weights_service
from sampler_protos import codec
from sampler_protos.v1 import sampler_pb2 as pb


class EngineBackend:
    def __init__(self, options: EngineOptions, queue_limits: limits.QueueLimits) -> None:
        self._engine = engine = Engine(options)
        try:
            self._tokenizer = load_tokenizer(engine.folder)
        except BaseException:
            engine.close()
            raise
        eos = self._tokenizer.eos_token_id if self._tokenizer else None
        self._eos_token_ids = frozenset(engine.spec.eos_token_ids).union(
            [] if eos is None else [eos]
        )
        self._max_model_len = engine.status().max_model_len
        self._lifecycle = lifecycle_for(engine)
        self._placement = PlacementService(self._lifecycle)
        self._queue: CallQueue[Completion] = CallQueue(queue_limits)
        self._stops = StopWatcher(engine)

    def attach(self, server: grpc.aio.Server) -> None:
        add_weights_service(server, self._lifecycle)
        self._placement.add_to(server)

    async def run(self) -> BaseException:
        while not self._engine.crashed.done():
            self._queue.drop_slow_readers()
            await asyncio.sleep(0.1)
        error = self._engine.crashed.result()
        self._queue.fail_all(grpc.StatusCode.INTERNAL, f"the engine crashed: {error!r}")
        return error

    async def generate(
        self, request: pb.GenerateRequest, on_submit: Callable[[Job], None] = lambda job: None
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        sizes = limits.check_generate(request, self._max_model_len)
        with self._queue.admit(sizes, codec.samples(request)) as call:
            groups = await asyncio.to_thread(
                group_requests,
                request,
                self._tokenizer,
                self._eos_token_ids,
                self._engine.spec.vocab_size,
                self._max_model_len,
            )
            writer = RolloutWriter(request, groups, self._tokenizer)
            job = await self._submit(groups, call)
            on_submit(job)
            with self._stops.watch(job, writer.stops) if writer.stops else nullcontext():
                while completions := await call.take():
                    # In batches, so that the client unpacks one while the next is packed.
                    for start in range(0, len(completions), 16):
                        batch = completions[start : start + 16]
                        for response in await asyncio.to_thread(writer.write, batch):
                            yield response

    async def score(
        self, requests: AsyncIterator[pb.ScoreRequest]
    ) -> AsyncGenerator[pb.ScoreResponse, None]:
        messages, sizes = await limits.read_scores(requests, self._max_model_len)
        with self._queue.admit(sizes, 1) as call:
            await self._submit(await asyncio.to_thread(score_requests, messages), call)
            messages.clear()
            while completions := await call.take():
                for response in await asyncio.to_thread(write_scores, completions):
                    yield response

    def status(self) -> pb.StatusResponse:
        return pb.StatusResponse(
            **vars(self._engine.status()),
            state=self._lifecycle.state,
            vocab_size=self._engine.spec.vocab_size,
            has_tokenizer=self._tokenizer is not None,
            last_sync_seconds=self._lifecycle.last_sync_seconds or 0.0,
            queued_tokens=self._queue.tokens,
            unread_bytes=self._queue.unread_bytes,
        )

    async def abort(self) -> int:
        # Shielded, because a caller that leaves must not cancel the engine's own future.
        aborted: Future[int] = self._engine.abort()
        return await asyncio.shield(asyncio.wrap_future(aborted))

    async def rank_speeds(self) -> dict[int, Sequence[float]]:
        return {0: await self._placement.rank_speeds()}

    def close(self) -> None:
        self._placement.close()
        self._lifecycle.close()
        self._engine.close()

    async def _submit(self, requests: Sequence[Request], call: Call[Completion]) -> Job:
        loop = asyncio.get_running_loop()

        def put(completions: list[Completion]) -> None:
            for completion in completions:
                call.put(completion, completion.request_index, size_in_memory(completion))

        def deliver(completions: list[Completion]) -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(put, completions)

        def cancel(submitted: asyncio.Future[Job]) -> None:
            if not submitted.exception():
                self._engine.cancel(submitted.result())

        # The thread runs on even if the call ends meanwhile, and its job must not be left behind.
        submitting = loop.run_in_executor(None, self._engine.submit, requests, deliver)
        call.cancel_work = lambda: submitting.add_done_callback(cancel)
        return await asyncio.shield(submitting)
