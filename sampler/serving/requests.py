"""Requests to plain data. Sizes are checked first, so that a huge message is never unpacked."""

import itertools
import secrets
from collections.abc import AsyncIterator

import grpc
import numpy as np
from google.protobuf.message import Message

from sampler.api import Sampling, ScoreRequest
from sampler.frontend import limits
from sampler.frontend.calls import Content, GenerateCall, NextTurn, Prompt
from sampler.frontend.chat import Chat, ChatMessage
from sampler.serving.handlers import parse
from sampler.serving.wire import split_field, without_field
from sampler_protos import codec
from sampler_protos.errors import SamplerError
from sampler_protos.v1 import sampler_pb2 as pb


def generate_call(
    data: bytes | None, max_model_len: int, strict: bool
) -> tuple[GenerateCall, bool]:
    """Also returns `reuse_prompts`. Prompts are parsed one by one, each once its size is known."""
    settings, parts = split_field(data, 1, "prompts in one call", limits.MAX_PROMPTS)
    request = parse(pb.GenerateRequest, settings)
    if strict:
        _refuse_unknown_fields(request)
    seed = request.seed if request.HasField("seed") else secrets.randbits(64)
    prompts, messages = [], 0
    for index, part in enumerate(parts):
        with limits.naming(f"prompt {index}", SamplerError):
            prompt, next_turn = _parse_prompt(part, max_model_len)
            content = _content(prompt)
        if strict:
            _refuse_unknown_fields(prompt)
        messages += len(prompt.chat.messages) + len(prompt.next_turn.chat.messages)
        limits.at_most("chat messages in one call", messages, limits.MAX_CHAT_MESSAGES_PER_CALL)
        prompts.append(
            Prompt(
                content=content,
                next_turn=next_turn,
                n=codec.samples(request, prompt),
                seed=prompt.seed if prompt.HasField("seed") else codec.prompt_seed(seed, index),
                max_new_tokens=codec.max_new_tokens(request, prompt),
                sampling=Sampling(
                    **codec.sampling(request, prompt),
                    top_logprobs=codec.top_logprobs(request, prompt),
                ),
                first_sample=prompt.first_sample,
                resumed_tokens=prompt.resumed_tokens,
                routes_from=prompt.routes_from,
                adapter=prompt.adapter or None,
            )
        )
    call = GenerateCall(
        prompts=prompts,
        stop=request.stop,
        stop_token_ids=request.stop_token_ids,
        ignore_eos=request.ignore_eos,
        routes=request.routes,
        owner=request.owner,
        call_id=request.call_id,
        stream_tokens=request.stream_tokens,
    )
    return call, request.reuse_prompts


async def score_requests(
    stream: AsyncIterator[bytes], max_model_len: int
) -> AsyncIterator[tuple[ScoreRequest, str]]:
    indices = itertools.count()
    async for data in stream:
        message, routes = parse(pb.ScoreRequest, data), None
        with limits.naming(f"sequence {next(indices)}", SamplerError):
            tokens = codec.view_ids(message.token_ids)
            limits.check_score_length(len(tokens), max_model_len)
            limits.check_top_logprobs(message.top_logprobs)
            if message.HasField("route_shape") or message.routes:
                routes = codec.view_routes(message.route_shape, message.routes).astype(np.int16)
        # Unset and 0 both mean 1: greedy rollouts report temperature-1 values.
        temperature = message.temperature or 1.0
        request = ScoreRequest(
            tokens=tokens.tolist(),
            temperature=temperature,
            forced_routes=routes,
            start=message.start or 1,
            top_logprobs=message.top_logprobs,
            adapter=message.adapter or None,
        )
        yield request, message.owner


def _parse_prompt(data: memoryview, max_model_len: int) -> tuple[pb.Prompt, NextTurn | None]:
    if len(data) > limits.max_prompt_bytes(max_model_len):
        # A tool's output may be of any size, and must end no episode but its own.
        episode = without_field(data, pb.Prompt.NEXT_TURN_FIELD_NUMBER)
        limits.check_prompt_size(len(data if episode is None else episode), max_model_len)
        return parse(pb.Prompt, episode), NextTurn(given=None)
    prompt = parse(pb.Prompt, data)
    if not prompt.HasField("next_turn"):
        return prompt, None
    return prompt, NextTurn(given=_content(prompt.next_turn))


def _content(message: pb.Prompt | pb.NextTurn) -> Content:
    if message.HasField("text"):
        return message.text
    if not message.HasField("chat"):
        return codec.view_ids(message.token_ids)
    limits.at_most("messages in a chat", len(message.chat.messages), limits.MAX_CHAT_MESSAGES)
    messages = [
        ChatMessage(m.role, m.content if m.HasField("content") else None, m.extra_json)
        for m in message.chat.messages
    ]
    return Chat(messages, message.chat.options_json)


def _refuse_unknown_fields(message: Message) -> None:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise SamplerError(
            grpc.StatusCode.UNIMPLEMENTED,
            f"the {type(message).__name__} has a field that this server does not know",
        )
