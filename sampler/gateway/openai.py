"""OpenAI's API, with vLLM's fields for token ids and its tokenizer routes."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated, ClassVar, Literal

from fastapi import APIRouter, Response

from sampler.gateway import logprobs
from sampler.gateway.bodies import (
    Body,
    Count,
    Sampling,
    Texts,
    TokenIds,
    TokenLists,
    batch_of,
    body_of,
    one_of,
)
from sampler.gateway.chats import ChatPrompt, Reply, response_template
from sampler.gateway.core import Call, Core, Piece, Served
from sampler.gateway.errors import Refusal
from sampler.gateway.responses import Json, event_stream, json_response
from sampler.gateway.text import id_as_text
from trainer_bridge import Rollout

router = APIRouter()
_STARTED = int(time.time())


class StreamOptions(Body):
    harmless: ClassVar = {"include_obfuscation"}
    include_usage: bool = False


class _Request(Sampling):
    harmless: ClassVar = Sampling.harmless | {"request_id"}
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def token_text(self, core: Core) -> logprobs.TokenText:
        return id_as_text if self.return_tokens_as_token_ids else core.vocabulary.token_text


class CompletionRequest(_Request):
    prompt: Annotated[
        str | TokenIds | Texts | TokenLists, one_of("text, token ids, or a list of either")
    ]
    add_special_tokens: bool = True
    logprobs: Count | None = None
    echo: bool = False


class ChatRequest(_Request, ChatPrompt):
    add_special_tokens: Literal[False] = False
    echo: Literal[False] = False
    logprobs: bool = False
    top_logprobs: Count = 0
    tool_choice: Annotated[
        Literal["auto", "none"], one_of("'auto' or 'none', since sampling is never constrained")
    ] = "auto"


class TokenizeRequest(ChatPrompt):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


@router.get("/v1/models")
async def models(core: Served) -> Response:
    card = {
        "id": core.model,
        "object": "model",
        "created": _STARTED,
        "owned_by": "moe-sampler",
        "root": core.model,
        "max_model_len": core.info.max_model_len,
    }
    adapters = (await core.client.status()).adapters
    cards = [card, *(card | {"id": name, "root": name, "parent": core.model} for name in adapters)]
    return json_response({"object": "list", "data": cards})


@router.post("/v1/completions")
async def completions(
    request: Annotated[CompletionRequest, body_of(CompletionRequest)], core: Served
) -> Response:
    adapter = await core.adapter_named(request.model)
    if request.max_tokens is None:
        request.max_tokens = 16
    scores_echo = request.echo and request.logprobs is not None
    wanted = [request.prompt_logprobs, request.logprobs if scores_echo else None]
    call = Call(
        prompts=await core.encode(batch_of(request.prompt), request.add_special_tokens),
        sampling=request,
        stream=request.stream,
        top_logprobs=request.logprobs or 0,
        prompt_logprobs=max((k for k in wanted if k is not None), default=None),
        adapter=adapter,
    )
    token_text, offsets = request.token_text(core), Counter[int]()

    def choice(piece: Piece) -> Json:
        echoes, text, columns = request.echo and piece.first, piece.text, None
        if echoes:
            text = core.vocabulary.decode(piece.prompt_ids, not request.skip_special_tokens) + text
        if request.logprobs is not None:
            tokens = (logprobs.of_prompt(piece) if echoes else []) + logprobs.of_new_tokens(piece)
            columns = logprobs.as_columns(tokens, token_text, offsets[piece.index])
            offsets[piece.index] += sum(map(len, columns["tokens"]))
        fields = {"text": text, "logprobs": columns, "finish_reason": piece.finish_reason}
        return fields | _prompt_fields(core, request, piece)

    head = {"id": f"cmpl-{call.name}", "object": "text_completion"}
    return await _answer(core, request, call, head, choice)


@router.post("/v1/chat/completions")
async def chat_completions(
    request: Annotated[ChatRequest, body_of(ChatRequest)], core: Served
) -> Response:
    adapter = await core.adapter_named(request.model)
    if request.top_logprobs and not request.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
    [prompt_ids] = await core.encode([request.chat(core)])
    template, prompt = await asyncio.to_thread(_parsing, core, request, prompt_ids)
    if template:  # It finds the parts of a reply by their special tokens.
        request.skip_special_tokens = False
    call = Call(
        prompts=[prompt_ids],
        sampling=request,
        stream=request.stream,
        top_logprobs=request.top_logprobs,
        prompt_logprobs=request.prompt_logprobs,
        adapter=adapter,
    )
    token_text, replies = request.token_text(core), dict[int, Reply]()

    def choice(piece: Piece) -> Json:
        message: Json = {}
        if piece.first:
            replies[piece.index] = Reply(template, prompt, request.tools)
            message = {"role": "assistant", "content": ""}
        reply, reason = replies[piece.index], piece.finish_reason
        message |= reply.add(piece.text, last=reason is not None)
        if "reasoning_content" in message:  # vLLM has had both names.
            message["reasoning"] = message["reasoning_content"]
        if reply.tool_calls and not request.stream:
            message["content"] = message["content"] or None
        tokens = logprobs.of_new_tokens(piece) if request.logprobs else None
        return {
            "delta" if request.stream else "message": message,
            "logprobs": None if tokens is None else logprobs.as_content(tokens, token_text),
            "finish_reason": "tool_calls" if reason == "stop" and reply.tool_calls else reason,
        }

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    head = {"id": f"chatcmpl-{call.name}", "object": kind}
    return await _answer(
        core, request, call, head, choice, lambda piece: _prompt_fields(core, request, piece)
    )


@router.post("/tokenize")
async def tokenize(
    request: Annotated[TokenizeRequest, body_of(TokenizeRequest)], core: Served
) -> Response:
    await core.adapter_named(request.model)
    if (request.prompt is None) != bool(request.messages):
        raise Refusal("give either prompt or messages", param="prompt")
    prompt = request.chat(core) if request.prompt is None else request.prompt
    tokens = await asyncio.to_thread(core.vocabulary.encode, prompt, request.add_special_tokens)
    spell = core.vocabulary.tokenizer.pretrained.convert_ids_to_tokens
    return json_response(
        {
            "tokens": tokens,
            "count": len(tokens),
            "token_strs": spell(tokens) if request.return_token_strs else None,
            "max_model_len": core.info.max_model_len,
        }
    )


@router.post("/detokenize")
async def detokenize(
    request: Annotated[DetokenizeRequest, body_of(DetokenizeRequest)], core: Served
) -> Response:
    await core.adapter_named(request.model)
    return json_response(
        {"prompt": await asyncio.to_thread(core.vocabulary.decode, request.tokens)}
    )


def usage(rollouts: list[Rollout]) -> Json:
    """Each prompt counts once, however many samples it has."""
    leaders = [rollout for rollout in rollouts if rollout.sample_index == 0]
    prompt = sum(len(rollout.prompt_ids) for rollout in leaders)
    completion = sum(len(rollout.token_ids) for rollout in rollouts)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in leaders)},
    }


def _parsing(core: Core, request: ChatRequest, prompt_ids: list[int]) -> tuple[Json | None, str]:
    """The response template for a request, and the prompt's text if there is one."""
    template = response_template(core)
    if request.tools and request.tool_choice == "auto":
        if not template or "tool_calls" not in template["fields"]:
            raise Refusal(
                "transformers cannot parse this model's tool calls: add a response_template to its "
                "tokenizer_config.json, or set tool_choice to 'none' to get them as text",
                param="tools",
            )
    elif template:
        fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
        template = template | {"fields": fields} if fields else None
    return template, core.vocabulary.decode(prompt_ids) if template else ""


def _prompt_fields(core: Core, request: _Request, piece: Piece) -> Json:
    """vLLM's additions about the prompt, which a stream sends once."""
    fields: Json = {}
    if piece.first and request.return_token_ids:
        fields["prompt_token_ids"] = piece.prompt_ids
    if piece.first and request.prompt_logprobs is not None:
        scored = logprobs.of_prompt(piece)
        fields["prompt_logprobs"] = logprobs.as_ranks(scored, core.vocabulary.token_text)
    return fields


async def _answer(
    core: Core,
    request: _Request,
    call: Call,
    head: Json,
    describe: Callable[[Piece], Json],
    beside_choices: Callable[[Piece], Json] = lambda piece: {},
) -> Response:
    head = head | {"created": int(time.time()), "model": request.model or core.model}
    rollouts: list[Rollout] = []

    def choice(piece: Piece) -> Json:
        rollouts.extend([piece.rollout] if piece.rollout else [])
        token_ids = {"token_ids": piece.token_ids} if request.return_token_ids else {}
        return {"index": piece.index} | describe(piece) | token_ids

    async def chunks() -> AsyncGenerator[Json, None]:
        async with aclosing(core.pieces(call)) as pieces:
            async for piece in pieces:
                yield head | beside_choices(piece) | {"choices": [choice(piece)]}
        if request.stream_options.include_usage:
            yield head | {"choices": [], "usage": usage(rollouts)}

    if request.stream:
        return await event_stream(chunks())
    pieces = await core.generate(call)
    body = head | beside_choices(pieces[0]) | {"choices": [choice(piece) for piece in pieces]}
    return json_response(body | {"usage": usage(rollouts)})
