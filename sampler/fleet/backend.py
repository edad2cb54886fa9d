"""Calls to jobs of a fleet. They are checked here, whole, before any replica starts on them."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress

import grpc

from sampler.errors import NotServingError
from sampler.fleet.launch import FleetOptions, Launch
from sampler.fleet.members import Fleet
from sampler.fleet.replica import POLL_SECONDS, TOTALS, Replica, ReplicaLostError
from sampler.fleet.updates import catch_up
from sampler.fleet.weights import WeightsService
from sampler.fleet.work import Group, Job, Result
from sampler.scheduling.admission import Capacity
from sampler.scheduling.requests import Request
from sampler.serving import limits
from sampler.serving.queue import Call, CallQueue
from sampler.serving.replies import RolloutWriter, write_scores
from sampler.serving.requests import group_requests, score_requests
from sampler_protos import codec
from sampler_protos.replica_pb2 import Empty, Tokenized
from sampler_protos.v1 import sampler_pb2 as pb


class FleetBackend:
    def __init__(
        self, options: FleetOptions, launch: Launch, queue_limits: limits.QueueLimits
    ) -> None:
        self._fleet = Fleet(options, launch)
        self._queue: CallQueue[Result] = CallQueue(queue_limits)

    def attach(self, server: grpc.aio.Server) -> None:
        self._fleet.connect()
        self._facts = self._fleet.replicas[0].facts
        self._max_model_len = self._facts.status.max_model_len
        WeightsService(self._fleet).add_to(server)

    async def run(self) -> BaseException:
        fleet = self._fleet
        duties = [fleet.supervise(index) for index in range(len(fleet.replicas))]
        duties += [fleet.measure(), fleet.dispatcher.run(), catch_up(fleet)]
        tasks = [asyncio.create_task(duty) for duty in duties]
        while not (ended := (await asyncio.wait(tasks, timeout=POLL_SECONDS))[0]):
            self._queue.drop_slow_readers()
        for task in tasks:
            task.cancel()
        error, *_ = [task.exception() for task in ended]
        assert error
        self._queue.fail_all(grpc.StatusCode.INTERNAL, f"the fleet failed: {error!r}")
        return error

    async def generate(
        self, request: pb.GenerateRequest
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        sizes = limits.check_generate(request, self._max_model_len)
        self._check_serving()
        with self._queue.admit(sizes, codec.samples(request)) as call:
            texts = await self._tokenize(request)
            plain = pb.GenerateRequest()
            plain.CopyFrom(request)
            plain.ClearField("stop")  # Stop strings and EOS are the replicas' to find.
            vocab_size = self._facts.status.vocab_size
            groups = await asyncio.to_thread(
                group_requests, plain, None, frozenset(), vocab_size, self._max_model_len
            )
            del plain
            await self._submit(call, groups, request, texts)
            writer = RolloutWriter(request, groups, None)
            while results := await call.take():
                # In batches, so that the client unpacks one while the next is packed.
                for start in range(0, len(results), 16):
                    completions, texts = zip(*results[start : start + 16], strict=True)
                    for response in await asyncio.to_thread(writer.encode, completions, texts):
                        yield response

    async def score(
        self, requests: AsyncIterator[pb.ScoreRequest]
    ) -> AsyncGenerator[pb.ScoreResponse, None]:
        messages, sizes = await limits.read_scores(requests, self._max_model_len)
        with self._queue.admit(sizes, 1) as call:
            sequences = await asyncio.to_thread(score_requests, messages)
            await self._submit(call, sequences, messages, [None] * len(messages))
            while results := await call.take():
                completions = [result.completion for result in results]
                for response in await asyncio.to_thread(write_scores, completions):
                    yield response

    def status(self) -> pb.StatusResponse:
        fleet, status = self._fleet, pb.StatusResponse()
        status.CopyFrom(self._facts.status)
        states = {
            "updating": fleet.updating,
            "asleep": fleet.asleep,
            "needs_weights": fleet.needs_weights,
        }
        status.state = next((state for state, holds in states.items() if holds), "serving")
        status.weight_version, status.last_sync_seconds = fleet.version, fleet.last_sync_seconds
        status.bit_exact &= len({replica.facts.platform for replica in fleet.replicas}) == 1
        living = [replica for replica in fleet.replicas if replica.alive]
        status.running = sum(replica.status.running for replica in living)
        status.waiting = max(self._queue.rollouts - status.running, 0)
        status.queued_tokens, status.unread_bytes = self._queue.tokens, self._queue.unread_bytes
        status.kv_tokens = sum(replica.status.kv_tokens for replica in living)
        status.kv_tokens_used = sum(replica.status.kv_tokens_used for replica in living)
        for name in TOTALS:
            setattr(status, name, sum(replica.history.totals[name] for replica in fleet.replicas))
        status.replicas.extend(map(_replica_status, fleet.replicas))
        return status

    async def abort(self) -> int:
        dispatcher = self._fleet.dispatcher
        jobs = dispatcher.abort()
        while any(map(dispatcher.is_away, jobs)):
            await asyncio.sleep(0.005)
        return sum(job.aborted or 0 for job in jobs)

    async def rank_speeds(self) -> dict[int, Sequence[float]]:
        speeds: dict[int, Sequence[float]] = {}
        for replica in self._fleet.replicas:
            # No deadline: it waits for an update under way, however long that takes.
            with suppress(ReplicaLostError):
                if replica.ready:
                    call = replica.internal.TimeRanks(Empty(), metadata=replica.metadata)
                    speeds[replica.index] = (await replica.ask(call)).speeds
        return speeds

    def close(self) -> None:
        self._fleet.close()

    def _check_serving(self) -> None:
        if self._fleet.asleep or self._fleet.falling_asleep:
            raise NotServingError("the sampler is asleep; call wake()")
        if self._fleet.needs_weights:
            raise NotServingError(
                "no replica has the weights, after a deep sleep, a failed update in place or the "
                "loss of every replica; call sync_weights()"
            )

    async def _tokenize(self, request: pb.GenerateRequest) -> Sequence[str | None]:
        """Puts ids in place of text. Returns the text that each prompt's rollouts start with."""
        blank = ["" if self._facts.status.has_tokenizer else None] * len(request.prompts)
        if not (request.stop and not self._facts.status.has_tokenizer) and not any(
            prompt.resumed_tokens or prompt.WhichOneof("content") in ("text", "chat")
            for prompt in request.prompts
        ):
            return blank
        tokenized: Tokenized | None = None
        while tokenized is None:
            living = [replica for replica in self._fleet.replicas if replica.alive]
            if not (replica := min(living, key=lambda each: each.rollouts, default=None)):
                await asyncio.sleep(POLL_SECONDS)
                continue
            with suppress(ReplicaLostError):
                call = replica.internal.Tokenize(request, metadata=replica.metadata)
                tokenized = await replica.ask(call)
        for prompt, ids in zip(request.prompts, tokenized.token_ids, strict=True):
            prompt.token_ids = ids
        return list(tokenized.resumed_text) or blank

    async def _submit(
        self,
        call: Call[Result],
        requests: Sequence[Request],
        message: pb.GenerateRequest | Sequence[pb.ScoreRequest],
        texts: Sequence[str | None],
    ) -> None:
        facts = self._facts
        capacity = Capacity(
            vocab_size=facts.status.vocab_size,
            max_model_len=self._max_model_len,
            kv_tokens=min(replica.facts.status.kv_tokens for replica in self._fleet.replicas),
            num_experts=facts.num_experts,
            moe_layers=facts.moe_layers,
            top_k=facts.top_k,
        )
        shape = facts.moe_layers, facts.top_k
        job = Job(call=call, requests=requests, message=message, texts=texts, route_shape=shape)

        def prepare() -> list[Group]:
            for index, request in enumerate(requests):
                capacity.check(index, request)
            return job.groups(self._max_model_len)

        groups = await asyncio.to_thread(prepare)
        self._check_serving()
        self._fleet.dispatcher.submit(job, groups)


def _replica_status(replica: Replica) -> pb.ReplicaStatus:
    history = replica.history
    return pb.ReplicaStatus(
        state="ready" if replica.ready else "stale" if replica.alive else "restarting",
        speed=replica.speed,
        rollouts=replica.rollouts,
        generated_tokens=history.totals["generated_tokens"],
        moved_rollouts=history.moved_rollouts,
        restarts=history.restarts,
    )
