"""What all dialects do with a request: tokenize it, run it over gRPC, and detokenize the result."""

import asyncio
import json
import uuid
from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from sampler.errors import EngineError
from sampler.frontend import limits
from sampler.frontend.chat import Chat
from sampler.gateway.bodies import Sampling
from sampler.gateway.errors import Refusal
from sampler.gateway.gate import Gate, PauseMode, Ticket
from sampler.gateway.text import TextStream, Vocabulary
from sampler.gateway.updates import Updates
from sampler.serving.gateway import GatewaySettings
from trainer_bridge import AsyncSamplerClient, Rollout, Score, Status, TokenDelta
from trainer_bridge.streams import AsyncStream


def new_name() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Call:
    prompts: list[list[int]]
    sampling: Sampling
    name: str = field(default_factory=new_name)
    stream: bool = False
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    """Score the prompts too, with so many of the likeliest tokens."""
    routes_from: int | None = None
    """Return routes, from this row on."""
    adapter: str | list[str | None] | None = None
    """For all prompts, or for each."""

    @property
    def streams_tokens(self) -> bool:
        """The server's deltas lack the likeliest tokens, so samples with those are sent whole."""
        return self.stream and not self.top_logprobs


@dataclass(frozen=True, kw_only=True)
class Piece:
    """The next tokens of one sample; all of them, unless the call streams."""

    index: int
    """Of the sample in its call, counted prompt by prompt."""
    prompt_ids: list[int]
    prompt_score: Score | None
    first: bool
    token_ids: list[int]
    logprobs: list[float]
    text: str
    rollout: Rollout | None
    """In the sample's last piece."""

    @property
    def finish_reason(self) -> str | None:
        return self.rollout.finish_reason if self.rollout else None


class _Progress(NamedTuple):
    sample: int
    """As `Piece.index`."""
    start: int
    """How many of the sample's tokens come before `tokens`."""
    tokens: Rollout | TokenDelta
    result: Rollout | None = None


class Core:
    def __init__(
        self, client: AsyncSamplerClient, settings: GatewaySettings, status: Status
    ) -> None:
        """Blocks while the tokenizer loads."""
        self.client, self.settings, self.info = client, settings, settings.info
        self.model = status.model
        self.model_type: str = json.loads(self.info.weights.computation["model_type"])
        self.vocabulary = Vocabulary(self.info)
        self.gate = Gate()
        self.updates = Updates(settings, self.gate, status.read_only)

    async def pause(self, mode: PauseMode) -> None:
        self.updates.forget_failure()
        await self.gate.pause(mode)

    async def resume(self) -> None:
        """First commits the weights that were broadcast during the pause."""
        try:
            await self.updates.finish()
        finally:
            self.gate.resume()

    async def wake(self, tags: list[str]) -> None:
        """Clients wake the weights alone to update them, which the server can do asleep."""
        if unknown := set(tags) - {"weights", "kv_cache", "cuda_graph", "scheduling"}:
            raise Refusal(f"there is no tag {min(unknown)!r:.100}", param="tags")
        if set(tags) != {"weights"}:
            await self.client.wake()

    async def adapter_named(self, model: str | None) -> str | None:
        """The adapter that a request's `model` stands for; None for the base."""
        if not model or model == self.model:
            return None
        await self.require_adapters([model], "model")
        return model

    async def require_adapters(self, names: Iterable[str], param: str) -> None:
        served = (await self.client.status()).adapters if self.info.max_adapters else {}
        if unknown := set(names) - served.keys():
            adapters = f" and the adapters {sorted(served)}" if served else ""
            message = (
                f"this server has the model {self.model!r}{adapters}, not {min(unknown)!r:.200}"
            )
            raise Refusal(message, param=param, status=404)

    async def encode(
        self, prompts: Sequence[str | Chat | list[int]], add_special_tokens: bool = True
    ) -> list[list[int]]:
        limits.require(prompts, "there is no prompt")
        limits.at_most("prompts in one request", len(prompts), limits.MAX_PROMPTS)

        def encode_one(index: int, prompt: str | Chat | list[int]) -> list[int]:
            with limits.naming(f"prompt {index}"):
                if not isinstance(prompt, list):
                    prompt = self.vocabulary.encode(prompt, add_special_tokens)
                limits.check_room(len(prompt), self.info.max_model_len)  # Before the rest is read.
            return prompt

        def encode_all() -> list[list[int]]:
            return [encode_one(index, prompt) for index, prompt in enumerate(prompts)]

        has_text = not all(isinstance(prompt, list) for prompt in prompts)
        return await asyncio.to_thread(encode_all) if has_text else encode_all()

    async def generate(self, call: Call) -> list[Piece]:
        """One piece per sample, in order, for a call that does not stream."""
        return sorted([piece async for piece in self.pieces(call)], key=lambda piece: piece.index)

    async def pieces(self, call: Call) -> AsyncGenerator[Piece, None]:
        """Closing it frees the call's work."""
        sampling, sent, texts = call.sampling, Counter[int](), dict[int, TextStream]()
        has_routes = call.routes_from is None or self.info.moe_layers
        limits.require(has_routes, "this model has no experts, and so no routes")
        adapters = call.adapter if isinstance(call.adapter, list) else [call.adapter]
        with self.gate.admit(call.name, sum(map(len, call.prompts)), adapters) as ticket:
            scores = await self._score(call, ticket)
            async with aclosing(self._progress(call, ticket)) as progress:
                async for index, start, tokens, rollout in progress:
                    if first := index not in texts:
                        texts[index] = TextStream(self.vocabulary, sampling)
                    new = slice(sent[index] - start, None)
                    token_ids, text = tokens.token_ids[new], texts[index]
                    sent[index] += len(token_ids)
                    stopped = bool(rollout and self.ends_in_stop_token(rollout, sampling))
                    yield Piece(
                        index=index,
                        prompt_ids=call.prompts[index // sampling.n],
                        prompt_score=scores[index // sampling.n] if scores else None,
                        first=first,
                        token_ids=token_ids,
                        logprobs=tokens.logprobs[new].tolist(),
                        text=text.finish(token_ids, stopped) if rollout else text.add(token_ids),
                        rollout=rollout,
                    )

    def ends_in_stop_token(self, rollout: Rollout, sampling: Sampling) -> bool:
        if rollout.finish_reason != "stop":
            return False
        last, eos = rollout.token_ids[-1], self.vocabulary.eos_token_ids
        return last in sampling.stop_token_ids or (last in eos and not sampling.ignore_eos)

    async def _score(self, call: Call, ticket: Ticket) -> list[Score]:
        if call.prompt_logprobs is None:
            return []
        await ticket.wait_for_turn()
        temperature, k = call.sampling.temperature, call.prompt_logprobs
        return await self.client.score(
            call.prompts, temperature, top_logprobs=k, adapter=call.adapter
        )

    async def _progress(self, call: Call, ticket: Ticket) -> AsyncGenerator[_Progress, None]:
        """A pause that keeps its requests aborts their samples, and its end resumes them."""
        suspended: dict[int, Rollout] = {}
        while True:
            await ticket.wait_for_turn()
            if suspended and ticket.aborted:
                for index, rollout in suspended.items():
                    yield _Progress(index, 0, rollout, rollout)
                return
            resumed, suspended = list(suspended.items()), {}
            stream = self._start(call, [rollout for _, rollout in resumed])
            async with ticket.running(stream):
                async for event in stream:
                    index, start = event.prompt_index * call.sampling.n + event.sample_index, 0
                    if resumed:
                        index, earlier = resumed[event.prompt_index]
                        start = len(earlier.token_ids)
                    if isinstance(event, TokenDelta):
                        yield _Progress(index, start + event.start, event)
                    elif event.finish_reason == "error":
                        raise EngineError(f"sample {index} failed: {event.error}")
                    elif event.finish_reason != "abort" or not ticket.suspended:
                        yield _Progress(index, 0, event, event)
                    else:
                        suspended[index] = event
                        if call.streams_tokens:  # Its last tokens may have been in no delta.
                            yield _Progress(index, 0, event)
            if not suspended:
                return

    def _start(self, call: Call, suspended: list[Rollout]) -> AsyncStream[Any]:
        sampling, client = call.sampling, self.client
        options: dict[str, Any] = {
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": sampling.ignore_eos,
        }
        start = client.stream_tokens if call.streams_tokens else client.stream
        if suspended:
            return start(suspended, **options)
        longest = min(self.info.max_model_len, self.info.kv_tokens + 1)
        budgets = [
            max(longest - len(prompt), 1) if sampling.max_tokens is None else sampling.max_tokens
            for prompt in call.prompts
        ]
        return start(
            call.prompts,
            n=sampling.n,
            max_new_tokens=budgets,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=None if sampling.seed == -1 else [sampling.seed % 2**64] * len(call.prompts),
            routes=call.routes_from is not None,
            routes_from=call.routes_from or 0,
            top_logprobs=call.top_logprobs,
            adapter=call.adapter,
            **options,
        )


async def _core(request: Request) -> Core:
    core: Core = request.app.state.core
    return core


Served = Annotated[Core, Depends(_core)]
"""A handler's parameter of this type gets the gateway's core."""
